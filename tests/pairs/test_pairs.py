"""A quick run of generated pairs. benchmarks/generated_pairs.py makes the long one."""

import tomllib

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pairs.generate import generate
from pairs.judge import compare, load, mark


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(st.integers(0, 10**6))
def test_a_fault_changes_the_port_and_nothing_else(seed):
    correct, faulty = generate(seed, faulty=False).files, generate(seed, faulty=True).files
    assert correct["port.py"] != faulty["port.py"]
    assert (correct["reference.py"], correct["port.toml"]) == (faulty["reference.py"], faulty["port.toml"])


@pytest.mark.filterwarnings("ignore:Using a target size")
def test_generated_ports_run_and_can_be_trained(tmp_path):
    for seed in range(150):
        pair = generate(seed)
        built = load(pair.write(tmp_path / str(seed)) / "port.py").build()
        model = built[0] if isinstance(built, tuple) else built
        shape = tomllib.loads(pair.files["port.toml"])["inputs"]["x"]["shape"]
        x = torch.randint(20, shape) if "Embedding" in pair.files["port.py"] else torch.randn(shape)
        out = model(x.permute(0, 3, 1, 2) if x.ndim == 4 else x)
        assert out.shape[0] == shape[0], seed
        if out.requires_grad:
            out.sum().backward()


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 24))])
def test_a_correct_pair_passes_and_a_fault_is_named(seed, tmp_path):
    pair = generate(seed)
    report = compare(pair, tmp_path)
    assert mark(pair, report) == ("named" if pair.fault else "clean"), f"{pair.fault}\n{report}"
