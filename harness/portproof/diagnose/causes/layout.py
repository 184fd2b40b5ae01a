"""layout: the right values in another order, as where heads are split or pixels are shuffled."""

from __future__ import annotations

import ast
import functools
import math
from collections.abc import Iterator
from dataclasses import replace

import torch

from portproof.diagnose import ways
from portproof.diagnose.editing import applied, port_nodes, reference_nodes
from portproof.diagnose.grafting import Difference
from portproof.ir.code import in_words
from portproof.ir.node import Node
from portproof.ir.vocabulary import VIEWS
from portproof.mapping.diagnosis import Diagnosis
from portproof.mapping.segment import Segment
from portproof.source import reading
from portproof.source.edits import Replace

HEAD_COUNT = "heads"  # the `group` of that mistake


def propose(segment: Segment) -> Iterator[Diagnosis]:
    """A reshape alone, where the heads also have to change places with time."""
    if not any(node.op == "bmm" for node in port_nodes(segment, "matmul")):
        return
    for node in port_nodes(segment, "move"):
        now = segment.now(node)
        if (
            now.op != "reshape"
            or node.origin.stock
            or node.origin.call not in ("view", "reshape", "unflatten", "flatten")
        ):
            continue
        source, shape = now.inputs[0], now.shape
        if len(source.shape) < len(shape) == 4:
            edit = applied(functools.partial(_split_heads, shape), node, source)
            problem = "The features are split into heads without a transpose in {layers}."
            fix = "Reshape to (batch, time, heads, width), and then call .transpose(1, 2)."
            code = "$receiver.reshape($0, $2, $1, $3).transpose(1, 2)"
        elif len(shape) < len(source.shape) == 4:
            edit = applied(functools.partial(_join_heads, shape), node, source)
            problem = "The heads are joined without a transpose in {layers}."
            fix = "Call .transpose(1, 2) before the reshape."
            code = f"$receiver.transpose(1, 2).{node.origin.call.replace('view', 'reshape')}($args)"
        else:
            continue
        does = (f"reshapes {source.shape} to {shape}", "also lets the heads and time change places")
        theirs = tuple(reference_nodes(segment, "softmax")[:1])
        own = {"transposed": [Replace(at, code)]} if (at := ways.call_of(node)) else {}
        yield Diagnosis(
            "layout", problem, fix, *does, (node,), theirs, {node: edit}, True, group=fix, line="call", ways=own
        )


def _split_heads(shape: tuple[int, ...], x: torch.Tensor) -> torch.Tensor:
    return x.reshape(shape[0], shape[2], shape[1], shape[3]).transpose(1, 2)


def _join_heads(shape: tuple[int, ...], x: torch.Tensor) -> torch.Tensor:
    return x.transpose(1, 2).reshape(shape)


def explain_head_count(difference: Difference) -> Diagnosis | None:
    parts = (difference.ours, difference.theirs)
    if not all(part.having("matmul") and part.having("softmax") for part in parts):
        return None
    ours, theirs = (part.having("softmax")[0] for part in parts)
    if ours.size == theirs.size or ours.shape[-2:] != theirs.shape[-2:]:
        return None
    # The axes before the last two are the samples and the heads, in any grouping.
    samples = max((node.shape[0] for node in parts[1].side.graph.leaves("input") if node.shape), default=1)
    used, wanted = (math.prod(node.shape[:-2]) / samples for node in (ours, theirs))
    if used.is_integer() and wanted.is_integer():
        fix = f"Use {wanted:g} head{'s' * (wanted > 1)}, not {used:g}."
    else:
        fix = f"Use {wanted / used:g} times as many heads."
    does = [f"makes attention weights of shape {node.shape}" for node in (ours, theirs)]
    splits = [node for node in parts[0].dynamic if node.op == "reshape" and node not in parts[0].side.graph.masks]
    problem = "The features are split into other heads in {layers}."
    own = ways.setting(ours, num_heads=f"{wanted:g}") if ours.origin.stock else {}
    for node in splits[:1] if not own else ():
        call = reading.syntax(ways.call_of(node))
        sizes = [each for each in ast.walk(call) if isinstance(each, ast.expr)] if call else []
        own = next(filter(None, (ways.literal(node, each, f"{wanted:g}", was=used) for each in sizes)), {})
    return Diagnosis("layout", problem, fix, does[0], does[1], (*splits[:1], ours), group=HEAD_COUNT, ways=own)


def propose_shuffle(segment: Segment) -> Iterator[Diagnosis]:
    """TensorFlow keeps a pixel's channels together in depth; PyTorch keeps a channel's pixels together."""
    for node in port_nodes(segment, "move"):
        now = segment.now(node)
        if now.op not in ("pixel_shuffle", "pixel_unshuffle"):
            continue
        is_up, source = now.op == "pixel_shuffle", now.inputs[0]
        regroup = functools.partial(lambda sizes, x: x.unflatten(1, sizes).transpose(1, 2).flatten(1, 2), _sizes(now))
        patch = (
            now.rewired({source: applied(regroup, source, source)}) if is_up else applied(regroup, node, now.changed())
        )
        theirs = tuple(other for other in reference_nodes(segment, "move") if other.op == "permute")[-1:]
        yield replace(_shuffled(node), counterparts=theirs, patches={node: patch}, confirmed=True)


def _sizes(shuffle: Node) -> tuple[int, int]:
    """Into which the channels are split, to change places."""
    if shuffle.op == "pixel_shuffle":
        return shuffle.arguments["upscale_factor"] ** 2, -1
    return -1, shuffle.arguments["downscale_factor"] ** 2


def _shuffled(node: Node) -> Diagnosis:
    is_up, sizes = node.op == "pixel_shuffle", _sizes(node)
    code = f".unflatten(1, {sizes}).transpose(1, 2).flatten(1, 2)"
    layer = f"nn.ChannelShuffle({sizes[0] if is_up else node.shape[1] // sizes[1]})"
    return Diagnosis(
        "layout",
        f"{node.op} orders the channels differently from the reference in {{layers}}.",
        f"Regroup the channels {'before' if is_up else 'after'} it, with {code}.",
        "orders depth as (channel, row, column)",
        "orders depth as (row, column, channel)",
        (node,),
        group=node.op,
        line="call",
        ways=ways.inserted(None if is_up else node, node if is_up else None, "{}" + code, layer),
    )


def explain(difference: Difference) -> Diagnosis | None:
    ours, theirs = difference.ours, difference.theirs
    if difference.only_moves() is None:
        return None
    blamed = [node for node in ours.dynamic if not node.origin.stock or node.op not in VIEWS] or _earlier_moves(
        difference
    )
    blamed.sort(key=lambda node: node.op not in ("reshape", "pixel_shuffle", "pixel_unshuffle", "channel_shuffle"))
    if blamed and blamed[0].op in ("pixel_shuffle", "pixel_unshuffle") and not theirs.dynamic:
        return _shuffled(blamed[0])  # it was taken for a cut point, in an order that the result may not have
    problem, fix = "The same values arrive in another order in {layers}.", "Order them as the reference does."
    does = ours.as_code, theirs.as_code
    if not (ours.dynamic or theirs.dynamic):
        does = f"orders them by {in_words(blamed)}", "orders them otherwise"
    fix = "" if theirs.dynamic else fix
    return Diagnosis("layout", problem, fix, *does, tuple(blamed), line="call", group=in_words(blamed))


def _earlier_moves(difference: Difference) -> list[Node]:
    """A pointwise operation agrees in any order, so the move at fault may lie before the last cut point."""
    node, moves = difference.ours.inputs[0], []
    while node.inputs and node.kind in ("elementwise", "move", "norm"):
        moves += [node] if node.kind == "move" else []
        node = node.inputs[0]
    return moves
