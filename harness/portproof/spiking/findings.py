"""The wording and the lines of what the spiking check finds."""

from __future__ import annotations

import inspect
import itertools
import linecache
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from torch import nn

from portproof.checks.init.edits import offering, own_call
from portproof.ir.lines import interleaved, places_of
from portproof.ir.node import Node
from portproof.ir.place import Place
from portproof.observe.record.program import Program
from portproof.report.finding import Finding
from portproof.report.text import some_of
from portproof.source.edits import Edit, Move, SetArgument
from portproof.spiking import edits
from portproof.spiking.folding import Folded, NeuronLayer
from portproof.spiking.response import Flaw
from portproof.spiking.terms import Clock, Unfoldable
from portproof_shared.ownership import owner


def of_neurons(
    flaws: Mapping[NeuronLayer, Flaw], names: Mapping[NeuronLayer, str], port: Program
) -> Iterator[tuple[Finding, list[NeuronLayer]]]:
    """Neurons with one fix between them are one finding. `names` are the reference's."""
    groups: dict[str, list[NeuronLayer]] = {}
    fixes: dict[type, str] = {}  # a guess joins a confirmed flaw in the same class of neuron
    for site, flaw in sorted(flaws.items(), key=lambda item: not item[1].confirmed):
        known = fixes.setdefault(type(port.model.get_submodule(site.module)), flaw.fix)
        groups.setdefault(flaw.fix if flaw.confirmed else known, []).append(site)
    for sites in groups.values():
        flaw, modules = flaws[sites[0]], tuple(dict.fromkeys(site.module for site in sites))
        neuron = port.model.get_submodule(modules[0])
        lines = [*flaw.where, *_lines_like(neuron, flaw.words)[:2], *port.constructed(modules[0])]
        finding = Finding(
            flaw.cause,
            "error",
            "state" if flaw.cause == "state-not-reset" else "forward",
            f"The neurons of {some_of(modules, 2)} {flaw.problem}",
            flaw.fix,
            flaw.confirmed,
            modules,
            tuple(names[site] for site in sites if site in names),
            interleaved([[*lines, *sites[0].spikes.origin.places[:1]]]),
            flaw.port_does,
            flaw.reference_does,
            max(flaws[site].error for site in sites),
            flaw.error_after_fix,
        )
        built = {own_call(port.constructed(module)) for module in modules}
        settings: list[Edit] = [SetArgument(at, *each) for at in built if at for each in flaw.settings]
        yield offering(finding, [settings, *([Move(at, at, outside=1)] for at in flaw.where[:2])]), sites


def _lines_like(neuron: nn.Module, words: str) -> list[Place]:
    """The user's lines, in the classes of the neuron and its parts, that match a pattern."""
    classes = dict.fromkeys(cls for part in neuron.modules() for cls in type(part).__mro__)
    codes = [item.__code__ for cls in classes for item in vars(cls).values() if inspect.isfunction(item)]
    lines = [
        Place(code.co_filename, line)
        for code in codes
        if owner(code.co_filename) == "user"
        for line in sorted({line for *_, line in code.co_lines() if line and line > code.co_firstlineno})
    ]
    patterns = words.split("\n")  # the likeliest first
    texts = {place: linecache.getline(place.file, place.line) for place in lines}
    return list(dict.fromkeys(place for word in patterns for place in lines if re.search(word, texts[place])))


def obstacle(problem: Exception) -> str:
    if not isinstance(problem, Unfoldable):
        return (
            "[time] is set, but no module of the port acts as a spiking neuron. Give each layer of neurons an "
            "nn.Module that takes the current and returns spikes of the same shape."
        )
    at = "".join(f" at {Path(place.file).name}:{place.line}" for place in problem.node.origin.places[:1])
    return f"The sum over time can't be followed{at}: {problem}."


def of_counting(folded: Folded, steps: int, confirmed: bool) -> Iterator[Finding]:
    """What folding the steps has shown by itself."""
    for nodes in folded.scrambled[:1]:
        yield _scrambled_steps(*nodes, confirmed)
    for is_too_often in (True, False):
        if added := [node for node, times in folded.miscounted.items() if (times > 1) == is_too_often]:
            names = tuple(dict.fromkeys(node.origin.layer for node in added if node.origin.layer))
            how = f"is added at every step, so it counts {steps} times" if is_too_often else f"counts 1/{steps} as much"
            finding = Finding(
                "bias",
                "error",
                "architecture",
                f"The bias of {some_of(names, 2) if names else 'a layer'} {how} in the total over time.",
                f"Add it at the first step only, or divide it by {steps}." if is_too_often else "Add it at every step.",
                confirmed,
                names,
                where=interleaved([places_of(node, "call") for node in added]),
            )
            yield offering(finding, edits.bias_once(added, steps) if is_too_often else ())


def _scrambled_steps(reduction: Node, assembled: Node, confirmed: bool) -> Finding:
    reshapes = list(itertools.takewhile(lambda node: node.op == "reshape", _upstream(reduction.inputs[0])))
    finding = Finding(
        "layout",
        "error",
        "forward",
        f"The sum over time reads steps and samples in another order than `{assembled.origin.call}` put them, "
        "so it adds up different samples.",
        "Split the folded axis as it was joined: after torch.cat or repeat, that is `view(T, batch, ...)` and a sum "
        "over axis 0.",
        confirmed,
        where=interleaved([places_of(node, "call") for node in (*reshapes, reduction, assembled)]),
    )
    return offering(finding, edits.time_first(reduction, next(iter(reshapes), None)))


def _upstream(node: Node) -> Iterator[Node]:
    while node.inputs:
        yield node
        node = node.inputs[0]


def steps_left_out(problem: Unfoldable, port: Program) -> Finding:
    finding = Finding(
        "wiring",
        "error",
        "forward",
        f"The port's result is no sum over its time steps: {problem}.",
        "Return the sum or the mean of every step's output, as `reduce` under [time] says.",
        confirmed=True,
        where=interleaved([*(places_of(node, "call") for node in problem.outputs), [_forward_place(port)]]),
    )
    return offering(finding, edits.every_step(problem.outputs))


def _forward_place(port: Program) -> Place:
    code = getattr(type(port.model).forward, "__code__", None)
    if port.functions.has("forward") or code is None or owner(code.co_filename) != "user":
        return port.functions.place("forward" if port.functions.has("forward") else "build")
    return Place(code.co_filename, code.co_firstlineno)


def nonlinear_on_spikes(nodes: list[Node], error: float) -> Finding:
    is_pool = nodes[0].kind == "pool"
    fix = "Apply it after the sum over time; or to the totals so far, passing on the change since the last step."
    return Finding(
        "pooling" if is_pool else "layer-order",
        "error",
        "forward",
        f"`{nodes[0].origin.call}` is applied to each step's spikes, and the sum of its results is not its result "
        "for the summed spikes. More steps don't help.",
        fix + " Or train the reference with average pooling." * is_pool,
        confirmed=True,
        port=tuple(dict.fromkeys(node.origin.layer for node in nodes if node.origin.layer)),
        where=interleaved([places_of(node) for node in nodes[:3]]),
        error=error,
    )


def sampled_once(error: float, port: Program) -> Finding:
    message = "The encoder's random spikes are the same at every step, so they never average to their rate."
    fix = "Sample anew at each step: repeat the input over time first, and encode that."
    return on_the_whole(message, fix, "wiring", min(error, 1e9), port)


def biased_encoder(low: float, high: float, error: float, port: Program) -> Finding:
    message = (
        f"The encoder's random spikes do not average to the values that it is given, which run from {low:.3g} to "
        f"{high:.3g}. More steps don't help."
    )
    fix = "A rate lies between 0 and 1. Scale the input to that on both sides, and give its `range` in port.toml."
    return on_the_whole(message, fix, "value-range", error, port)


def on_the_whole(message: str, fix: str, cause: str, error: float, port: Program) -> Finding:
    shown = error if math.isfinite(error) else None
    return Finding(cause, "error", "forward", message, fix, confirmed=True, where=(_forward_place(port),), error=shown)


def in_time_terms(finding: Finding, clock: Clock) -> Finding:
    """A stray factor is most often T or 1/T."""
    if finding.cause != "scale":
        return finding
    hint = (
        'With reduce = "sum", inputs and biases count once in all (give them at the first step, or divide them by '
        f"{clock.steps}), and the output is the sum of the steps."
        if clock.unit == 1
        else 'With reduce = "mean", inputs and biases are given at every step, and the output is the mean of the steps.'
    )
    return replace(finding, fix=f"{finding.fix} {hint}")
