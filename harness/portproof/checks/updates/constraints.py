"""What each side's step does to the weights once its optimizer has moved them."""

from __future__ import annotations

import numpy as np
import torch

from portproof.checks.updates.lines import one_of, setting_lines, without_loop
from portproof.checks.updates.sides import Sides, folded, number, side_by_side
from portproof.ledger.distance import distance
from portproof.observe.spelling import spelt
from portproof.report.finding import Finding
from portproof.source.edits import Edit, Insert, Remove
from portproof_shared.training_probes import LOUD_WEIGHT, QUIET_WEIGHT, Description, constrained, constraint, pattern

SUBJECT = "constraints"
_LIMIT = 3e-3


def check(sides: Sides) -> list[Finding]:
    owed = sides.owe(SUBJECT)
    wrong: dict[str, None] = {}
    limited = {
        name
        for name, other in sides.updated_pairs()
        if sides.treated.weights[name]["constraint"] or sides.reference.weights[other]["constraint"]
    }
    for size in ("quiet", "loud"):
        reference = sides.stored(size)
        # Where neither side has a constraint, a decay may have shrunk the weights, and that is the rule's matter.
        port = {
            name: values for name, values in sides.treated.samples[size].items() if name in limited & reference.keys()
        }
        if not owed.compare(*side_by_side(port, reference, 0.0), _LIMIT):
            wrong |= {name: None for name in port if distance(port[name], reference[name]) > _LIMIT}
    if unsampled := sorted(name for name in limited - reference.keys() if not sides.is_second(name)):
        owed.leave(f"The constraint on {unsampled[0]} could not be held to the reference's element by element.")
    wanted = {name: _in_port_layout(sides, name) for name in wrong}
    found = folded((SUBJECT, _finding(sides, name, limit).explaining(owed)) for name, limit in wanted.items())
    return [each.proposing(*_edits(sides, wanted)) for each in found]


def _finding(sides: Sides, name: str, wanted: Description | None) -> Finding:
    port = sides.treated.weights[name]["constraint"]
    limits = [limit for limit in _limits(port) if not one_of(_limits(wanted))(limit)]
    lines = setting_lines(sides.watch.weights.get(name, []), (), one_of(map(abs, limits)))
    weight = spelt(sides.comparison.port.model, name)
    fix = f"Leave {weight} alone after optimizer.step()."
    if wanted is not None:
        code = _code(sides, name, wanted)
        fix = "After optimizer.step(), under torch.no_grad(), " + (
            f"run `{code}`." if code else f"constrain {weight} as the reference does."
        )
    return sides.finding(
        "constraint", [name],
        f"After each update the reference {_words(wanted, sides.pairs[name][0])}; the port {_words(port, name)}.", fix,
        where=(*lines, *sides.step_lines()), port_does=_words(port, "the weight"),
        reference_does=_words(wanted, "the weight"),
        error=sides.owe(SUBJECT).entry.error,
    )  # fmt: skip


def _edits(sides: Sides, wanted: dict[str, Description | None]) -> list[Edit]:
    lines = "".join(f"\n    {_code(sides, name, limit)}" for name, limit in wanted.items() if limit)
    added: list[Edit] = [
        Insert(at, "with torch.no_grad():" + lines, after=True) for at in sides.watch.updates[-1:] if lines
    ]
    written = dict.fromkeys(without_loop(places[0]) for name in wanted if (places := sides.watch.weights.get(name)))
    return [*added, *map(Remove, written)]


def _limits(limit: Description | None) -> list[float]:
    return [limit[key] for key in ("low", "high") if limit and limit.get(key) is not None]


def _in_port_layout(sides: Sides, name: str) -> Description | None:
    """The reference's constraint with the port's axes: apply it, convert the result, and describe that."""
    limits = {other: sides.reference.weights.get(other, {}).get("constraint") for other in sides.pairs[name]}
    if any(limit and limit["kind"] == "other" for limit in limits.values()):
        return {"kind": "other"}

    def converted(size: float) -> np.ndarray:
        def result(other: str) -> torch.Tensor:
            values, limit = size * pattern(other, sides.comparison.reference.weights[other].shape), limits.get(other)
            return torch.as_tensor(constrained(values, limit) if limit else values)

        return sides.comparison.mapping.value(name, result).numpy()

    return constraint(sides.port.patterns[name], converted(QUIET_WEIGHT), converted(LOUD_WEIGHT))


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


def _code(sides: Sides, weight: str, limit: Description) -> str:
    if limit["kind"] == "other":
        return ""
    name, ends = spelt(sides.comparison.port.model, weight), {"min": limit["low"], "max": limit["high"]}
    bounds = ", ".join(f"{end}={number(value)}" for end, value in ends.items() if value is not None)
    if limit["kind"] == "range":
        return f"{name}.clamp_({bounds})"
    kept = [axis for axis in range(sides.port.patterns[weight].ndim) if axis not in limit["axes"]]
    if len(kept) == 1 and limit["low"] is None:
        return f"{name}.renorm_(2, {kept[0]}, {number(limit['high'])})"
    norms = f"torch.linalg.vector_norm({name}, dim={tuple(limit['axes'])}, keepdim=True)"
    return f"norms = {norms}; {name}.mul_(norms.clamp({bounds}) / norms)"
