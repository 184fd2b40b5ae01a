"""mask: truth values from the inputs, or a fixed pattern, hide other positions or none."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from portproof.diagnose import ways
from portproof.diagnose.causes import recurrent
from portproof.diagnose.grafting import Difference, Part, as_the_reference
from portproof.diagnose.ways import Ways
from portproof.ir.node import Node, ancestry
from portproof.ir.vocabulary import number_in
from portproof.mapping.diagnosis import Diagnosis, Graft
from portproof.mapping.layout import Layout
from portproof.mapping.segment import Segment
from portproof.source.edits import Define, SetArgument

_SENSE = (
    "Check its bounds, and its sense: true means attend in scaled_dot_product_attention, and block in "
    "nn.MultiheadAttention. "
)
_PADDED_LAST = '''
def run_masked(rnn, x, mask):
    """Run a recurrent layer over each sequence's real steps only, as Keras does under a mask."""
    packed = nn.utils.rnn.pack_padded_sequence(x, mask.sum(1).cpu(), rnn.batch_first, enforce_sorted=False)
    y, state = rnn(packed)
    return nn.utils.rnn.pad_packed_sequence(y, rnn.batch_first, total_length=mask.size(1))[0], state
'''
_PADDED_ANYWHERE = '''
def run_masked(rnn, x, mask):
    """Run a batch-first recurrent layer over the real steps only, wherever the padding is, as Keras does."""
    rows, order = torch.arange(len(x))[:, None], (~mask).int().argsort(dim=1, stable=True)
    y, state = rnn(nn.utils.rnn.pack_padded_sequence(x[rows, order], mask.sum(1).cpu(), True, False))
    return nn.utils.rnn.pad_packed_sequence(y, True, total_length=x.size(1))[0][rows, order.argsort(1)], state
'''


def propose(segment: Segment) -> Iterator[Diagnosis]:
    """Whether a recurrent layer holds its state over padding."""
    for nodes, theirs in recurrent.calls(segment):
        first, at = segment.now(nodes[0]), ways.call_of(nodes[0])
        if first.arguments["mask"] is not None:
            words = ("Padding is skipped in {layers}, but not in the reference.", "Do not pack the sequences.")
            patches = {node: segment.now(node).changed(mask=None) for node in nodes}
            does = ("skips padded steps", "runs over them")
            yield Diagnosis("mask", *words, *does, (nodes[0],), theirs, patches, True, group="skipped", line="call")
            continue
        for source, mask in _step_masks(segment, first):
            is_last = bool((mask.value[:-1] >= mask.value[1:]).all())
            fix = "Pack the sequences with pack_padded_sequence before the layer, and unpack them after it."
            fix += " Packing needs the padding last, so first move each sequence's real steps to its front." * (
                not is_last
            )
            helper = (Define(at, _PADDED_LAST if is_last else _PADDED_ANYWHERE),) if at else ()
            yield Diagnosis(
                "mask",
                "The recurrence runs over the padding in {layers}.",
                fix,
                "updates its state on padded steps",
                "holds its state over padded steps",
                (nodes[0],),
                theirs,
                {node: segment.now(node).changed(mask=mask) for node in nodes},
                group="overrun",
                line="call",
                graft=Graft(nodes[0], None, source, Layout.of(()), "run_masked($callee, $0, {})", helper)
                if at
                else None,
            )


def _step_masks(segment: Segment, layer: Node) -> Iterator[tuple[Node, Node]]:
    """The reference's truth values that have one element for each step of each sequence; and those, time first."""
    steps, batch = layer.arguments["input"].shape[:2]
    seen: list[torch.Tensor] = []
    for node in segment.reference:
        if not node.is_float and node.size == steps * batch and (value := segment.value(node)).dtype == torch.bool:
            for mask in (value.reshape(batch, steps).t(), value.reshape(steps, batch)):
                if len(seen) < 4 and not any(torch.equal(mask, other) for other in seen):
                    seen.append(mask)
                    yield node, Node("port", "constant", "constant", (steps, batch), False, value=mask)


def explain(difference: Difference) -> Diagnosis | None:
    segment, reader = difference.segment, difference.site.reader or difference.site.node
    ours, theirs = (_applying(segment, part, part.dynamic) for part in (difference.ours, difference.theirs))
    if not (ours or theirs or difference.site.node in segment.alignment.port.graph.masks):
        return None
    if all(_scales_numbers(segment, part) for part in (difference.ours, difference.theirs)):
        return None
    tests = [node for node in (*ours, *theirs) if node.op in ("ne", "eq")]
    if not reader.origin.in_model and all(number_in(node.arguments["other"]) is None for node in tests):
        return None  # labels in a loss are no mask
    # A mask that hides too little is mended by adding the reference's before it.
    ours = ours or (_applying(segment, difference.ours, [reader]) if reader.index >= 0 else [])
    if bool(ours) == bool(theirs):
        problem = "The mask hides other positions than the reference's does in {layers}."
    elif ours:
        problem = "A mask is applied in {layers}, but not in the reference."
    else:
        problem = "The reference's mask is not applied in {layers}."
    fix = _SENSE * bool(ours and theirs and reader.origin.in_model) + as_the_reference(difference.theirs)
    blamed = (*ours[:1], *_tests_behind(difference.ours, ours)[:1], *ours[1:])
    return Diagnosis(
        "mask", problem, fix, blamed=blamed, line="call", group=problem, ways=_causal(difference) if not ours else {}
    )


def _causal(difference: Difference) -> Ways:
    """The mask that is most often left out of PyTorch's own attention."""
    reader = difference.site.reader or difference.site.node
    if not (at := ways.call_of(reader)) or "attention" not in reader.origin.call:
        return {}
    future = "torch.ones($0.size(1), $0.size(1), dtype=torch.bool, device=$0.device).triu(1)"
    return {"causal": [SetArgument(at, *(("attn_mask", future) if reader.origin.stock else ("is_causal", "True")))]}


def _scales_numbers(segment: Segment, part: Part) -> bool:
    """Integers times a table, as in the embedding of a time step, are no mask."""
    graph = part.side.graph
    products = [node for node in part.having("mul", "div") if not graph.masks.isdisjoint(node.inputs)]
    tables = [item for node in products for item in node.inputs if item in graph.static and item.is_float]
    return any(len(segment.value(table).unique()) > 2 for table in tables)


def _tests_behind(part: Part, applying: list[Node]) -> list[Node]:
    """The comparisons and the fixed patterns that a mask is made of."""
    graph = part.side.graph
    given = [item for node in applying for item in node.inputs if item in graph.masks or item in graph.static]
    made = ancestry(given, lambda node: node not in graph.masks and node not in graph.static)[0]
    tests = [node for node in made if node.op in ("lt", "le", "gt", "ge", "eq", "ne") and node not in applying[:1]]
    return tests or [node for node in made if node.origin.made_at and node.size > 1 and node.kind == "constant"]


def _applying(segment: Segment, part: Part, nodes: list[Node]) -> list[Node]:
    """The operations among `nodes` that compute or apply a mask."""
    elementwise = [node for node in nodes if node.kind == "elementwise"]
    return [node for node in elementwise if any(_is_mask(segment, part, item) for item in node.inputs)]


def _is_mask(segment: Segment, part: Part, node: Node) -> bool:
    graph = part.side.graph
    if node in graph.masks and not segment.value(node).is_complex():
        # As in where(x > 0, ...), a test of an activation is part of a formula.
        sources = ancestry([node], lambda item: item not in graph.masks)[1]
        return all(item in graph.static or item.kind == "input" for item in sources)
    leaves = graph.static.get(node)
    if leaves is None or any(leaf.kind == "draw" or part.side.is_trainable(leaf) for leaf in leaves):
        return False
    values = segment.value(node).unique()
    return len(values) == 2 and bool(((values == 0) | (values == 1) | (values < -999)).all())
