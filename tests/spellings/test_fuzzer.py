"""A quick sample of the spelling fuzzer. benchmarks/fuzzed_spellings.py makes the long run."""

import pytest

from spellings.fuzzer import compare, generate


@pytest.mark.parametrize("seed", [*range(12), 100, 146, 268, 296, 330])
def test_a_right_port_passes_however_it_is_spelt_and_a_fault_does_not(seed, tmp_path):
    pair = generate(seed)
    report = compare(pair, tmp_path)
    assert (report.verdict == "pass") == (not pair.fault), f"{pair.rewrites} {pair.fault}\n{report}"
