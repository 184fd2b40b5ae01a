"""Which weights each side's step updates at all, and how often."""

from __future__ import annotations

import math
from collections.abc import Iterator

from portproof.checks.updates.sides import Sides
from portproof.observe.events.order import not_optimized
from portproof.observe.events.steps import parameters_of
from portproof.report.finding import Finding
from portproof.report.text import some_of


def coverage_findings(sides: Sides, wiped: bool) -> Iterator[Finding]:
    """`wiped`: a `zero-grad` finding already says why some optimizer gets no gradients."""
    port, program = sides.port, sides.comparison.port
    learning = [
        name
        for name, others in sides.pairs.items()
        if name in port.patterns
        and not sides.is_second(name)
        and any(other in sides.reference.weights for other in others)
    ]
    owners = {port.names.get(id(item)): optimizer for optimizer in port.optimizers for item in parameters_of(optimizer)}
    left_out = {name: program.built[name] for name in learning if name not in owners}
    if left_out:
        found = not_optimized(left_out, port.optimizers, sides.comparison.build_log, "updates")
        yield sides.finding(found.cause, left_out, found.message, found.fix, where=found.where)

    held = [name for name in learning if name in owners and name not in port.weights]
    step = (program.functions.place("step"),) if port.own_step else ()
    if unstepped := [name for name in held if not port.clocks[owners[name]].seen]:
        message = f"step() never steps the optimizer of {some_of(unstepped)}."
        fix = "Call its step() after the backward pass."
        yield sides.finding("not-optimized", unstepped, message, fix, where=(*port.update_lines, *step))
    elif held and not wiped and not _gradient_blamed(sides):
        message = f"When its optimizer steps, {some_of(held)} has no gradient, so it never learns."
        fix = "In step(), keep the order zero_grad(), backward(), step(), with a loss that depends on these weights."
        backwards = [place for event in port.log.backwards for place in event.places[:1]]
        yield sides.finding("not-optimized", held, message, fix, where=(*port.update_lines[:1], *backwards, *step))

    yield from _only_in_port(sides)
    yield from _paces(sides)
    yield from _second_biases(sides)


def _gradient_blamed(sides: Sides) -> bool:
    """A detach or a missing layer cuts weights off from the loss, and has been reported as itself."""
    errors = [finding for finding in sides.comparison.findings if finding.severity == "error"]
    return any(
        finding.check in ("architecture", "losses", "gradients") or sides.comparison.fails([finding])
        for finding in errors
        if finding.cause != "trainable" and "l2" not in finding.evidence
    )


def _only_in_port(sides: Sides) -> Iterator[Finding]:
    """A reference's step may freeze weights by leaving them out of its optimizer."""
    if not sides.reference.own_step or (not sides.port.own_step and _gradient_blamed(sides)):
        return
    reference = sides.comparison.reference
    observed = reference.observed("losses", "probe") if "losses" in reference.passes else None
    extra = [
        name
        for name in sides.port.weights
        if (others := sides.pairs.get(name))
        and not any(other in sides.reference.weights for other in others)
        and (sides.port.own_step or observed is None or any(other in observed.gradients for other in others))
    ]
    if extra:
        group = next(group for group in sides.port.groups if extra[0] in group.weights)
        message = f"The port's optimizer updates {some_of(extra)}; the reference's step leaves those weights out."
        fix = "Leave them out of the optimizer, or call requires_grad_(False) on them."
        yield sides.finding("trainable", extra, message, fix, where=sides.optimizer_lines(group))


def _paces(sides: Sides) -> Iterator[Finding]:
    paces = {
        name: (sides.port.weights[name]["pace"], sides.reference.weights[other]["pace"])
        for name, other in sides.updated_pairs()
    }
    if wrong := [name for name, pair in paces.items() if not math.isclose(*pair, rel_tol=0.1)]:
        port, reference = paces[wrong[0]]
        message = (
            f"In each call of step the port updates {some_of(wrong)} {port:.2g} times; the reference, {reference:.2g}."
        )
        fix = "Give each weight to one optimizer, and step it as often as the reference does."
        made = [
            place for group in sides.port.groups if wrong[0] in group.weights for place in sides.optimizer_lines(group)
        ]
        where = (*made[::-1], *sides.step_lines()) if len(set(made)) > 1 else sides.step_lines()
        yield sides.finding("optimizer", wrong, message, fix, where=where)


def second_biases(sides: Sides) -> list[str]:
    """Those that learn beside a first bias that also does."""
    firsts = {other for name, other in sides.updated_pairs() if not sides.is_second(name)}
    mapping = sides.comparison.mapping
    return [
        name
        for name, other in dict(sides.updated_pairs()).items()
        if other in firsts and any(link.role == "second" for link in mapping.of_port(name))
    ]


def _second_biases(sides: Sides) -> Iterator[Finding]:
    if names := second_biases(sides):
        message = (
            f"The port learns two biases where the reference has one ({some_of(names)} is the second). "
            "Both get the whole gradient, so their sum moves twice as fast."
        )
        fix = "Set the second bias to zero and call requires_grad_(False) on it."
        where = sides.comparison.port.constructed(names[0])
        yield sides.finding("framework", names, message, fix, "warning", where=where)
