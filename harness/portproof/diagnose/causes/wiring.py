"""wiring: another tensor is passed on, joined or merged in."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from portproof.diagnose import ways
from portproof.diagnose.editing import port_nodes
from portproof.diagnose.grafting import Difference, as_the_reference
from portproof.diagnose.places import returning
from portproof.diagnose.ways import Ways
from portproof.ir.code import in_words
from portproof.ir.node import Node
from portproof.mapping.alignment import Alignment
from portproof.mapping.diagnosis import Diagnosis
from portproof.mapping.matching import relative_error
from portproof.mapping.segment import Segment
from portproof.mapping.units import Unit
from portproof.source import reading
from portproof.source.edits import Replace

SWAPPED_OUTPUTS = "outputs"  # the `group` of that mistake


def propose(segment: Segment) -> Iterator[Diagnosis]:
    for node in port_nodes(segment, "move"):
        now = segment.now(node)
        parts = now.arguments["tensors"] if now.op in ("cat", "stack") else []
        if 1 < len(parts) <= 4 and not node.origin.stock and node not in segment.alignment.port.graph.static:
            for order in itertools.islice(itertools.permutations(range(len(parts))), 1, None):
                names = ["abcd"[position] for position in order]
                does = [f"joins ({', '.join(each)})" for each in (sorted(names), names)]
                fix = (
                    f"For torch.{now.op}(({', '.join(sorted(names))}), ...) write "
                    f"torch.{now.op}(({', '.join(names)}), ...)."
                )
                theirs = tuple(other for other in segment.reference if other.op == now.op)[-1:]
                edit = {node: now.changed(tensors=[parts[position] for position in order])}
                problem = "Tensors are joined in another order than the reference's in {layers}."
                own = _reordered(node, order)
                yield Diagnosis(
                    "wiring", problem, fix, does[0], does[1], (node,), theirs, edit, True, line="call", ways=own
                )


def _reordered(node: Node, order: Sequence[int]) -> Ways:
    at = ways.call_of(node)
    listed = getattr(at and reading.argument(reading.syntax(at), "tensors", 0), "elts", ())
    if not at or len(listed) != len(order):
        return {}
    file = reading.read(at.file)
    return {
        "reordered": [
            Replace(file.place(old), file.code(listed[new]), True) for old, new in zip(listed, order, strict=True)
        ]
    }


def propose_outputs(segment: Segment) -> Iterator[Diagnosis]:
    outputs = segment.alignment.port.graph.outputs
    if segment.end.op != "result" or segment.alignment.pass_name == "losses":
        return
    given = segment.end.inputs[0]
    for path, other in outputs.items():
        if other is not given and other.shape == given.shape:
            yield Diagnosis(
                "wiring",
                "The outputs come in another order than the reference's.",
                "Return them in the reference's order.",
                f'returns as output "{path}" what the reference returns in another place',
                f'returns as output "{path}" another of the same shape',
                (given,),
                (segment.goal,),
                {segment.end: segment.end.rewired({given: other})},
                group=SWAPPED_OUTPUTS,
                confirmed=True,
                places=returning(max(outputs.values(), key=lambda node: node.index)),
            )


def explain_reused(difference: Difference) -> Diagnosis | None:
    """A layer whose weights were paired at another use, where the reference has a layer of its own."""
    alignment = difference.segment.alignment
    missing = difference.unpaired()[1]
    for unit in (unit for unit in difference.ours.units if unit.weights):
        linked = {link.reference.leaf.name for leaf in unit.weights for link in alignment.mapping.of(leaf)}
        partners = [option.reference for option in alignment.pairer.partners.get(unit, ()) if option.is_linked]
        if unit not in alignment.pairer.partners:
            partners = [other for other in missing if other.kind == unit.kind]
        if linked and partners and linked.isdisjoint(leaf.name for leaf in partners[0].weights):
            problem = (
                f"The weights of {{layers}} are used where the reference uses {alignment.reference.name(partners[0])}."
            )
            does = ("uses one layer in two places", "has a layer for each")
            fix = "Call the layer that belongs here."
            return Diagnosis("wiring", problem, fix, *does, (unit.site,), group="reused", line="call")
    return None


def explain_moves(difference: Difference) -> Diagnosis | None:
    ours, theirs, moves = difference.ours, difference.theirs, difference.only_moves()
    if moves is None:
        return None
    is_reshaped = ours.having("reshape") or theirs.having("reshape")
    if any(node.op == "cat" for node in moves) and len(ours.inputs) > 1 and not is_reshaped:
        return Diagnosis("wiring", "Tensors are joined differently from the reference's in {layers}.", line="call")
    if any(node.op in ("slice", "select") for node in moves) and not _same_elements(difference):
        return Diagnosis("wiring", "Another part of the tensor is passed on in {layers}.", line="call")
    if not moves and difference.values() is not None and not _same_elements(difference):
        # An earlier fix stands between the two, as where a block's input is mended and its skip is not.
        return Diagnosis("wiring", "The wrong tensor is passed on at {layers}.", line="call")
    return None


def _same_elements(difference: Difference) -> bool:
    values = difference.values()
    return values is not None and relative_error(*(value.flatten().sort()[0] for value in values)) < 1e-5


def explain(difference: Difference) -> Diagnosis | None:
    ours, theirs = difference.ours, difference.theirs
    if any(part.having("opaque", "other", "custom") for part in (ours, theirs)):
        return None
    if difference.has_same_inputs:
        if len(ours.inputs) < 2 or max(len(ours.steps), len(theirs.steps)) > 2:
            return None
        return Diagnosis("wiring", "The same tensors are combined in another way in {layers}.", line="call")
    side = difference.segment.alignment.reference
    sources = [side.node_name(node) if node.kind != "input" else node.name for node in theirs.inputs]
    does = f"{in_words(theirs.dynamic) if theirs.dynamic else 'passes on the result'} of {' and '.join(sources)}"
    if len(theirs.inputs) > len(ours.inputs):
        problem = "A tensor that the reference merges in, such as a skip connection, is lost at {layers}."
    elif len(theirs.inputs) < len(ours.inputs):
        problem = "A tensor is merged in at {layers} that the reference leaves out."
    else:
        problem = "The wrong tensor is passed on at {layers}."
    fix = as_the_reference(theirs) if theirs.dynamic else f"Pass the counterpart of {sources[0]}'s result."
    return Diagnosis("wiring", problem, fix, reference_does=does, line="call", group=problem + in_words(theirs.dynamic))


def untied(alignment: Alignment) -> Iterator[Diagnosis]:
    """Two layers of the port that stand for one of the reference agree now, and drift apart in training."""
    seen: dict[object, Unit] = {}
    for unit in alignment.port.units:
        for leaf in filter(alignment.port.is_trainable, unit.weights):
            for link in alignment.mapping.of(leaf):
                if link.role == "same" and link.is_whole:
                    other = seen.setdefault(link.reference.leaf.name, unit)
                    if leaf not in other.weights and alignment.reference.is_trainable(link.reference.leaf):
                        problem = (
                            f"The reference shares one weight between {alignment.port.name(other)} and "
                            f"{{layers}}; the port has two."
                        )
                        does = ("has a weight for each use", f"uses {link.reference.leaf.name} for both")
                        theirs = (alignment.pairer.partners[unit][0].reference.site,)
                        yield Diagnosis(
                            "wiring",
                            problem,
                            "Call one layer twice, or tie the weights.",
                            *does,
                            (unit.site, other.site),
                            theirs,
                            confirmed=True,
                            group="tied",
                        )
