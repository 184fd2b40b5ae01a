"""Which weights each side's step updates at all, how often, and whether old gradients are cleared."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from portproof.checks.updates.sides import Sides
from portproof.observe.events.order import not_optimized, order_findings
from portproof.observe.events.steps import parameters_of
from portproof.observe.spelling import spelt
from portproof.report.finding import Finding
from portproof.report.text import some_of
from portproof.source.edits import Insert, Replace
from portproof.source.reading import argument, read, syntax

LEARNING = "which weights are updated"
CLEARING = "gradients are cleared between updates"
PACE = "updates for each call of the step"


def check(sides: Sides) -> list[Finding]:
    order = order_findings(sides.watch.log, sides.port.names, "updates")
    uncleared = [each for each in order if each.cause == "zero-grad"][:1]
    sides.owe(CLEARING).compare(len(uncleared), 0)
    found = [each.explaining(sides.owe(CLEARING)) for each in uncleared]

    theirs = set(sides.reference.measured.learning if sides.reference.measured else sides.reference.weights)
    ours = set(sides.port.learning)
    learns = {name: not theirs.isdisjoint(others) for name, others in sides.pairs.items() if not sides.is_second(name)}
    for earlier in sides.comparison.findings:
        named = [name for name in learns if name in earlier.port or name.rpartition(".")[0] in earlier.port]
        if earlier.cause != "trainable" or not named:
            continue
        if not any(learns[name] or name in ours for name in named):
            # Leaving a weight out of the optimizer freezes it too.
            joint = sides.owe(f"neither step updates {some_of(named)}")
            joint.compare([name in ours for name in named], [learns[name] for name in named])
            joint.stands_for(earlier.explains)
        learns = {name: value for name, value in learns.items() if name not in named}
    learning = sides.owe(LEARNING)
    lacking = [name for name in learns if learns[name] and name not in ours and name in sides.port.patterns]
    extra = [name for name in learns if name in ours and not learns[name]]
    if not learns:
        learning.leave("No weight is left to compare, since none is paired and learns on both sides.")
    elif not learning.compare([name in ours for name in learns], list(learns.values())):
        told = [*_lacking(sides, lacking, uncleared), *_extra(sides, extra)]
        found = [each for each in found if each.cause not in {item.cause for item in told}]
        found += [each.explaining(learning) for each in told]
        learning.follows |= set() if told else sides.upstream
    return found + list(_second_biases(sides, theirs))


def _lacking(sides: Sides, names: list[str], uncleared: list[Finding]) -> Iterator[Finding]:
    port, program = sides.port, sides.comparison.port
    owners = {port.name_of(item): optimizer for optimizer in port.optimizers for item in parameters_of(optimizer)}
    if port.optimizers and (left_out := {name: program.built[name] for name in names if name not in owners}):
        found = not_optimized(left_out, port.optimizers, sides.comparison.build_log, "updates")
        made = sides.optimizer_lines(port.optimizers[0])[0]
        finding = sides.finding(found.cause, left_out, found.message, found.fix, where=(*found.where, made))
        if (given := argument(syntax(made), "params", 0)) and len(set(port.optimizers)) == 1:
            finding = finding.proposing(Replace(read(made.file).place(given), "model.parameters()"))
        group = ", ".join(spelt(program.model, name) for name in left_out)
        yield finding.proposing(Insert(made, f'optimizer.add_param_group({{"params": [{group}]}})', after=True))
        return
    stepped = {each.optimizer for each in sides.watch.log.steps}
    step = (program.functions.place("step"),) if port.own_step else ()
    if port.own_step and (unstepped := [name for name in names if owners.get(name) not in stepped]):
        message = f"step() never {'steps the optimizer of' if owners else 'updates'} {some_of(unstepped)}."
        where = (*sides.watch.updates, *step)
        finding = sides.finding("not-optimized", unstepped, message, "Step it after the backward pass.", where=where)
        yield finding.proposing(*(Insert(call, "optimizer.step()", after=True) for call in sides.watch.backwards[-1:]))
    elif names and any(each.wiped for each in sides.watch.log.steps) and uncleared:
        yield uncleared[0].explaining(sides.owe(CLEARING))
    elif names and not sides.upstream:
        message = f"When its optimizer steps, {some_of(names)} has no gradient, so it never learns."
        fix = "In step(), keep the order zero_grad(), backward(), step(), with a loss that depends on these weights."
        where = (*sides.watch.updates[:1], *sides.watch.backwards, *step)
        yield sides.finding("not-optimized", names, message, fix, where=where)


def _extra(sides: Sides, names: list[str]) -> Iterator[Finding]:
    """A reference's step may freeze weights by leaving them out of its optimizer."""
    if names and not sides.upstream:
        message = f"The port's step updates {some_of(names)}; the reference's leaves those weights out."
        fix = "Leave them out of the optimizer, or call requires_grad_(False) on them."
        arrival = sides.treated.arrivals.get(names[0])
        where = sides.optimizer_lines(arrival.optimizer) if arrival else sides.step_lines()
        frozen = "\n".join(f"{spelt(sides.comparison.port.model, name)}.requires_grad_(False)" for name in names)
        yield sides.finding("trainable", names, message, fix, where=where).proposing(Insert(where[0], frozen))


def pace(sides: Sides) -> list[Finding]:
    paces = {
        name: (sides.treated.weights[name]["pace"], sides.reference.weights[other]["pace"])
        for name, other in sides.updated_pairs()
    }
    ratios = np.array([port / reference for port, reference in paces.values()])
    if sides.owe(PACE).compare(ratios, np.ones(len(ratios)), 1e-3):
        return []
    wrong = [name for name, ratio in zip(paces, ratios, strict=True) if abs(ratio - 1) > 1e-3]
    port, reference = paces[wrong[0]]
    message = (
        f"In each call of step the port updates {some_of(wrong)} {port:.2g} times; the reference, {reference:.2g}."
    )
    fix = "Give each weight to one optimizer, and step it as often as the reference does."
    holding = [each for each in set(sides.port.optimizers) if wrong[0] in map(sides.port.name_of, parameters_of(each))]
    made = sorted((sides.optimizer_lines(each)[0] for each in holding), key=lambda place: -place.line)
    # The condition or the loop that sets the pace is usually the line above the update.
    above = [replace(place, line=place.line - 1, span=None) for place in sides.watch.updates]
    where = (*made * (len(made) > 1), *sides.step_lines()[:1], *above)
    return [sides.finding("optimizer", wrong, message, fix, where=where).explaining(sides.owe(PACE))]


def _second_biases(sides: Sides, theirs: set[str]) -> Iterator[Finding]:
    learning, mapping = sides.port.learning, sides.comparison.mapping
    firsts = {other for name in learning if not sides.is_second(name) for other in sides.pairs.get(name, ())} & theirs
    seconds = [name for name in learning if any(link.role == "second" for link in mapping.of_port(name))]
    if names := [name for name in seconds if not firsts.isdisjoint(sides.pairs[name])]:
        once = sides.owe("each bias is learnt once")
        once.compare(len(names), 0)
        message = (
            f"The port learns two biases where the reference has one ({some_of(names)} is the second). "
            "Both get the whole gradient, so their sum moves twice as fast."
        )
        fix = "Set the second bias to zero and call requires_grad_(False) on it."
        where = sides.comparison.port.constructed(names[0])
        yield sides.finding("framework", names, message, fix, "warning", where=where).explaining(once)
