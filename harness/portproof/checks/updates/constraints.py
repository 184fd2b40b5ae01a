"""What each side's step does to the weights once its optimizer has moved them."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from portproof.checks.updates.lines import one_of, setting_lines
from portproof.checks.updates.sides import Sides, folded, number
from portproof.observe.spelling import spelt
from portproof.report.finding import Finding
from portproof_shared.training_probes import LOUD_WEIGHT, QUIET_WEIGHT, Description, constrained, constraint, sampled

_SIZES = (QUIET_WEIGHT, LOUD_WEIGHT)
_TOLERANCE = 2e-3


def constraint_findings(sides: Sides) -> list[Finding]:
    return folded(_differences(sides), lambda finding: finding.cause)


def _differences(sides: Sides) -> Iterator[Finding]:
    for name, other in dict(sides.updated_pairs()).items():
        port = sides.port.weights[name]["constraint"]
        stated = [sides.reference.weights.get(theirs, {}).get("constraint") for theirs in sides.pairs[name]]
        if sides.is_second(name) or (port is None and not any(stated)):
            continue
        pattern = sides.port.patterns[name]
        error = _gap(sides, name, [sides.port.after[size].get(name, size * pattern) for size in _SIZES])
        if error < _TOLERANCE:
            continue
        wanted = _in_port_layout(sides, name) if any(stated) else None
        after = None
        if wanted is None or wanted["kind"] != "other":
            after = _gap(sides, name, [constrained(s * pattern, wanted) if wanted else s * pattern for s in _SIZES])
        limits = [limit for limit in _limits(port) if not one_of(_limits(wanted))(limit)]
        lines = setting_lines(sides.port.writes.weights.get(name, []), (), one_of(map(abs, limits)))
        yield sides.finding(
            "constraint",
            [name],
            f"After each update the reference {_words(wanted, other)}; the port {_words(port, name)}.",
            _fix(wanted, spelt(sides.comparison.port.model, name), pattern.ndim),
            where=(*lines, *sides.step_lines()),
            port_does=_words(port, "it"),
            reference_does=_words(wanted, "it"),
            error=error,
            error_after_fix=after,
        )


def _limits(limit: Description | None) -> list[float]:
    return [limit[key] for key in ("low", "high") if limit and limit.get(key) is not None]


def _gap(sides: Sides, name: str, port: list[np.ndarray]) -> float:
    def stored(other: str, probe: int) -> list[float]:
        limit = sides.reference.weights.get(other, {}).get("constraint")
        return (
            limit["cells"][probe] if limit else (_SIZES[probe] * sampled(sides.reference_pattern(other), 32)).tolist()
        )

    quiet = sides.stored_gap(name, port[0], lambda other: stored(other, 0))
    return max(quiet, sides.stored_gap(name, port[1], lambda other: stored(other, 1)))


def _in_port_layout(sides: Sides, name: str) -> Description | None:
    """The reference's constraint with the port's axes: apply it, convert the result, and describe that."""
    limits = {other: sides.reference.weights.get(other, {}).get("constraint") for other in sides.pairs[name]}
    if any(limit and limit["kind"] == "other" for limit in limits.values()):
        return {"kind": "other"}

    def converted(size: float) -> np.ndarray:
        def result(other: str) -> np.ndarray:
            values, limit = size * sides.reference_pattern(other), limits.get(other)
            return constrained(values, limit) if limit else values

        return sides.in_port_layout(name, result)

    return constraint(sides.port.patterns[name], *map(converted, _SIZES))


def _words(limit: Description | None, name: str) -> str:
    if limit is None:
        return f"leaves {name} as it is"
    if limit["kind"] == "other":
        return f"changes {name} in a way of its own"
    low, high = (None if limit[key] is None else number(limit[key]) for key in ("low", "high"))
    bounds = f"at most {high}" if low is None else f"at least {low}" if high is None else f"from {low} to {high}"
    if limit["kind"] == "range":
        return f"keeps the values of {name} {bounds}"
    return f"keeps the norms of {name} over the port's axes {tuple(limit['axes'])} {bounds}"


def _fix(limit: Description | None, name: str, rank: int) -> str:
    when = "After optimizer.step(), under torch.no_grad(), "
    if limit is None:
        return f"Leave {name} alone after optimizer.step()."
    if limit["kind"] == "other":
        return f"{when}constrain {name} as the reference does."
    ends = {"min": limit["low"], "max": limit["high"]}
    bounds = ", ".join(f"{end}={number(value)}" for end, value in ends.items() if value is not None)
    if limit["kind"] == "range":
        return f"{when}call {name}.clamp_({bounds})."
    kept = [axis for axis in range(rank) if axis not in limit["axes"]]
    if len(kept) == 1 and limit["low"] is None:
        return f"{when}call {name}.renorm_(2, {kept[0]}, {number(limit['high'])})."
    norms = f"torch.linalg.vector_norm({name}, dim={tuple(limit['axes'])}, keepdim=True)"
    return f"{when}run `norms = {norms}; {name}.mul_(norms.clamp({bounds}) / norms)`."
