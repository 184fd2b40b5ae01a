"""How one run was asked for, on the command line or in Python."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from portproof.report.finding import CHECKS


@dataclass(frozen=True)
class Options:
    checks: tuple[str, ...] = CHECKS
    seed: int = 0
    strict: bool = False
    partial: bool = False
    cache: bool = True
    trace: Path | None = None
    reference_python: str | None = None
    device: str = "cpu"
    timeout: float = 1800.0  # seconds that the reference's worker may take
    trust_model_code: bool = False  # allow loading that runs code stored in a model file
    pictures: bool = False  # keep the histograms and maps that only HTML and TensorBoard show
    progress: Callable[[str], None] = lambda stage: None
