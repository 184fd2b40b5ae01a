"""Loss terms that only one side has."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import torch

from portproof.checks.comparison import Comparison
from portproof.ir.code import in_words, number
from portproof.ir.lines import interleaved, places_of
from portproof.ir.node import Graph, Node, ancestry
from portproof.ir.place import Place
from portproof.ir.replay import Replay, ReplayError
from portproof.mapping.sweep import Sweep
from portproof.mapping.terms import Addend, Terms, contribution, summed
from portproof.observe.spelling import spelt
from portproof.report.finding import Finding


def naming(graph: Graph) -> Callable[[Sequence[Addend]], str]:
    """Gives the most specific of the user's names that covers some addends."""
    names: dict[Node, tuple[int, str]] = {}
    for name, output in sorted(graph.outputs.items(), key=lambda item: item[1].index):
        inside, boundary = ancestry([output], lambda node: node.size > 1)
        for node in (*inside, *boundary):
            names.setdefault(node, (output.index, name))
    return lambda parts: min((names[part.node] for part in parts if part.node in names), default=(0, "total"))[1]


def idle(sweep: Sweep, terms: Terms) -> Iterator[tuple[str, str]]:
    """The side and the name of each that is 0 on the probe. A hinge, say, may be at rest there, and not in training."""
    for side, parts in (("reference", terms.only_reference), ("port", terms.only_port)):
        graph = getattr(sweep.alignment, side).graph
        for part in parts:
            if part.factor and part.node not in graph.static and contribution(sweep, [part]) == 0:
                yield side, naming(graph)([part])


def findings(comparison: Comparison, sweep: Sweep, terms: Terms) -> Iterator[tuple[Finding, float]]:
    """Each with what its term comes to."""
    alignment = sweep.alignment
    for side, parts in (("reference", terms.only_reference), ("port", terms.only_port)):
        graph = getattr(alignment, side).graph
        name_of = naming(graph)
        groups: dict[tuple[str, bool], list[Addend]] = {}
        for part in parts:
            if contribution(sweep, [part]) != 0 and not (side == "port" and sweep.is_unexamined(part.node)):
                groups.setdefault((name_of([part]), part.node in graph.static), []).append(part)
        for (name, is_penalty), group in groups.items():
            what = (
                "a penalty on the weights"
                if is_penalty
                else in_words(ancestry([group[0].node], lambda node: node.is_leaf)[0][-5:])
            )
            value = number(float(f"{contribution(sweep, group):.3g}"))
            squares = _squares(sweep, group) if is_penalty else {}
            places = [places_of(part.weighted_at) for part in group] if side == "port" else []
            if side == "port":
                message, fix = (
                    f"The port's loss has a term that the reference's lacks: \"{name}\" ({what}).",
                    "Leave it out of the total.",
                )
            else:
                message = f"The reference's loss has a term that the port's lacks: \"{name}\" ({what})."
                fix = f"Add {_as_code(comparison, squares)} to the loss." if squares else "Add it to the total."
            does = (f"adds {value} for it", "has no such term")[:: 1 if side == "port" else -1]
            total = alignment.port.graph.outputs["total"]
            finding = Finding(
                "loss-missing", "error", "losses", message, fix, True,
                port=(name,) * (side == "port"),
                reference=(name,) * (side == "reference"),
                where=interleaved([*places, total.origin.places, [comparison.port.functions.place("losses")]]),
                port_does=does[0],
                reference_does=does[1],
                evidence={"l2": {"side": side, "coefficients": squares}} if squares else {},
                reference_where=_lines(group * (side == "reference"), alignment.reference.graph),
            )  # fmt: skip
            yield comparison.diagnostician.of_term(comparison, finding, name, summed(group)), contribution(sweep, group)


def _squares(sweep: Sweep, parts: Sequence[Addend]) -> dict[str, float]:
    """If the addends are c * sum(w ** 2) for some weights: each one's c."""
    total = summed(parts)
    leaves = ancestry([total], lambda node: node.kind == "weight")[1]
    values = {leaf: sweep.value(leaf).detach().requires_grad_() for leaf in leaves}
    try:
        result = Replay(values.get).value(total)
    except ReplayError:  # it reads a draw too, so it is no plain penalty
        return {}
    if not result.requires_grad:
        return {}
    found = {}
    for (leaf, value), slope in zip(
        values.items(), torch.autograd.grad(result, list(values.values()), materialize_grads=True), strict=True
    ):
        found[leaf.name] = float((slope * value.detach()).sum() / value.detach().square().sum()) / 2
        if not torch.allclose(slope, 2 * found[leaf.name] * value, rtol=1e-3, atol=1e-12):
            return {}
    return found


def _as_code(comparison: Comparison, squares: dict[str, float]) -> str:
    def weight(name: str) -> str:
        links = comparison.mapping.of_reference(name)
        return spelt(comparison.port.model, links[0].port.leaf.name) if links else name

    parts = [f"{number(c)} * {weight(name)}.square().sum()" for name, c in list(squares.items())[:3]]
    return " + ".join(parts) + f" and {len(squares) - 3} more like it" * (len(squares) > 3)


def _lines(parts: Sequence[Addend], graph: Graph) -> tuple[Place, ...]:
    """The nearest of the reference's lines. A regulariser runs none, so the total's stand in."""
    ends = [*(part.node for part in parts), graph.outputs["total"]]
    return interleaved(node.origin.places[:1] for node in ancestry(ends, lambda node: bool(node.origin.places))[1])[:2]
