"""loss-missing: the edits for a term that only one side has. The losses check finds it."""

from __future__ import annotations

import ast

from portproof.checks.comparison import Comparison
from portproof.diagnose.transplant import Transplants
from portproof.ir.code import number
from portproof.ir.node import Node
from portproof.report.finding import Finding
from portproof.source import reading
from portproof.source.edits import Replace, SetArgument
from portproof.source.models import path_code


def with_edits(comparison: Comparison, transplants: Transplants, finding: Finding, name: str, term: Node) -> Finding:
    place = comparison.port.functions.place("losses")
    file = reading.read(place.file)
    definitions = (node for node in file.parents if isinstance(node, ast.FunctionDef) and node.name == "losses")
    result = next((getattr(each.body[-1], "value", None) for each in definitions), None)
    if result is None:
        return finding
    at, is_named = file.place(result), isinstance(result, ast.Dict)
    if finding.port:
        return finding.proposing(SetArgument(at, name, None)) if is_named else finding
    codes = [*(([], code) for code in _penalties(comparison, finding)), *transplants.term(at, term)]
    for edits, code in codes:
        total = reading.argument(result, "total")
        if is_named:
            edits = [*edits, SetArgument(at, name if name != "total" else "penalty", code)]
        if total is not None or not is_named:
            edits = [*edits, Replace(file.place(total or result), f"$it + {code}")]
        finding = finding.proposing(*edits)
    return finding


def _penalties(comparison: Comparison, finding: Finding) -> list[str]:
    """One coefficient on many weights is better written as a rule than as a list."""
    squares = finding.evidence.get("l2", {}).get("coefficients", {})
    names = [link.port.leaf.name for name in squares for link in comparison.mapping.of_reference(name)[:1]]
    if 0 < len(names) == len(squares) < 3:
        pairs = zip(squares.values(), names, strict=True)
        return [" + ".join(f"{number(each)} * {path_code('model', name)}.square().sum()" for each, name in pairs)]
    if len(names) < 3 or len({number(float(f"{each:.4g}")) for each in squares.values()}) > 1:
        return []
    learnt = [name for name, weight in comparison.port.weights.items() if weight.trainable]
    if set(names) == {name for name in learnt if len(comparison.port.weights[name].shape) > 1}:
        weights = "model.parameters() if weight.dim() > 1"
    else:
        weights = (
            "model.parameters()"
            if set(names) == set(learnt)
            else f"({', '.join(path_code('model', name) for name in names)})"
        )
    return [f"{number(float(f'{max(squares.values()):.5g}'))} * sum(weight.square().sum() for weight in {weights})"]
