"""The real port's outputs against the real reference's."""

from __future__ import annotations

import functools

import torch

from portproof.checks.judging import MODES, WEIGHTS, tolerance_of
from portproof.checks.real import RealRun, held, in_port_layout
from portproof.frontends.reference import tensors
from portproof.ir.reference import Observation, PassName, WeightSet
from portproof.ledger.ledger import Ledger, Obligation
from portproof.mapping.inputs import paired_paths
from portproof.report.text import some_of


def owed(ledger: Ledger, name: PassName, which: WeightSet, observed: Observation) -> dict[str, Obligation]:
    """By the reference's path."""
    paths = (*observed.outputs, *observed.texts)
    return {path: ledger.owe("forward", f"{_called(path)}, {MODES[name]}, {WEIGHTS[which]}") for path in paths}


def measure(run: RealRun, ledger: Ledger) -> list[Obligation]:
    comparison, result = run.comparison, run.result(0)
    obligations, expected = owed(ledger, run.name, run.which, run.observed), tensors(run.observed.outputs)
    paths, limit = (
        paired_paths(result.outputs, expected, comparison.input_axes),
        tolerance_of(comparison, run.name, run.which),
    )

    def output(path: str, way: int) -> torch.Tensor:
        return run.result(way).outputs[path]

    for path, theirs in expected.items():
        if path in paths:
            theirs = in_port_layout(comparison, result.outputs[paths[path]], theirs)
            held(comparison, obligations[path], functools.partial(output, paths[path]), theirs, limit)
        else:
            obligations[path].compare([], theirs.numpy())
    texts = paired_paths(result.texts, run.observed.texts, {})
    for path, text in run.observed.texts.items():
        if path in texts:
            obligations[path].compare(result.texts[texts[path]].ravel(), text.ravel())
        else:
            ledger.skip(*obligations.pop(path).key, "It is text. Return it from the port too, as a list of strings.")
    if extra := [path for path in (*result.outputs, *result.texts) if path not in (*paths.values(), *texts.values())]:
        names = some_of(list(map(_called, extra)), 3)
        ledger.skip("forward", f"the port's {names}", "The reference has no such output. Return it there too.")
    return list(obligations.values())


def _called(path: str) -> str:
    return f"output {path}".strip()
