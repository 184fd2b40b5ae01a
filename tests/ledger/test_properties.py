"""What holds of the gate for any pair. benchmarks/properties.py tries any folders."""

import pytest
from pairs import properties
from pairs.generate import generate

SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 16))]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("broken", properties.ALL)
def test_a_property_holds_for_a_generated_pair(broken, seed, tmp_path):
    assert list(broken(properties.recorded(generate(seed).write(tmp_path)))) == []
