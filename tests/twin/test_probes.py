"""Probe weights, which two processes must regenerate alike."""

from __future__ import annotations

import subprocess
from pathlib import Path

import numpy as np
import pytest

import portproof_worker
from portproof_shared.probes import POOL_SIZE, SAMPLED_ELEMENTS, probe_value, sample_elements

KERNEL = {"kind": "kernel", "spread": 0.02, "index": 5}


def test_a_kernel_larger_than_the_pool_has_its_spread_and_no_two_rows_alike() -> None:
    kernel = probe_value(KERNEL, (1024, 1024), seed=0)
    assert kernel.size > POOL_SIZE and kernel.dtype == np.float32
    assert kernel.std() == pytest.approx(0.02, rel=0.02)
    assert len(np.unique(kernel[:, :4], axis=0)) == 1024


def test_each_weight_and_each_seed_has_values_of_its_own() -> None:
    values = [probe_value({"kind": "offset", "index": index}, (3,), seed) for index in range(500) for seed in (0, 1)]
    assert len(np.unique(values, axis=0)) == 1000


@pytest.mark.parametrize("size", [0, 1, SAMPLED_ELEMENTS, SAMPLED_ELEMENTS + 1, 4096, 10**9])
def test_sampled_elements_are_distinct_and_in_range(size: int) -> None:
    elements = sample_elements(size)
    assert len(set(elements)) == min(size, SAMPLED_ELEMENTS) and (elements < size).all()


def test_old_numpy_makes_the_same_values(tf112_python: str) -> None:
    code = f"from portproof_shared.probes import *; print(probe_value({KERNEL}, (9,), 3).tobytes().hex())"
    source_root = Path(portproof_worker.__file__).parent.parent
    printed = subprocess.run([tf112_python, "-B", "-c", code], cwd=source_root, capture_output=True, text=True).stdout
    assert printed.strip() == probe_value(KERNEL, (9,), 3).tobytes().hex()
