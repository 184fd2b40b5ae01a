"""Operations that rearrange elements without looking at them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from portproof.frontends.twin.call import Call
from portproof.frontends.twin.registry import rule


def torch_pads(pairs: Sequence[Sequence[int]]) -> list[int]:
    """(before, after) for each axis, as F.pad lists them: the last axis first."""
    return [amount for pair in reversed(pairs) for amount in pair]


@rule(
    "Identity",
    "ReadVariableOp",
    "Snapshot",
    "CheckNumerics",
    "EnsureShape",
    "PlaceholderWithDefault",
    "Print",
    "LoopCond",
    "DeepCopy",
    direct=True,
)
def identity(call: Call) -> Any:
    return call.values[0]


@rule("IdentityN", direct=True)
def identities(call: Call) -> list[Any]:
    return list(call.values)


@rule("Reshape")
def reshape(call: Call) -> torch.Tensor:
    return call.tensor().reshape(call.ints(1))


@rule("Transpose")
def transpose(call: Call) -> torch.Tensor:
    return call.tensor().permute(call.ints(1))


@rule("ExpandDims")
def expand_dims(call: Call) -> torch.Tensor:
    return call.tensor().unsqueeze(call.integer(1))


@rule("Squeeze")
def squeeze(call: Call) -> torch.Tensor:
    return call.tensor().squeeze(call["squeeze_dims"]) if call["squeeze_dims"] else call.tensor().squeeze()


@rule("BroadcastTo")
def broadcast(call: Call) -> torch.Tensor:
    return call.tensor().expand(call.ints(1))


@rule("Tile")
def tile(call: Call) -> torch.Tensor:
    return call.tensor().repeat(call.ints(1))


@rule("ConcatV2")
def concatenate(call: Call) -> torch.Tensor:
    parts = call.tensors(slice(-1))
    return torch.cat([torch.atleast_1d(part) if not part.ndim else part for part in parts], call.integer(-1))


@rule("Concat")
def concatenate_axis_first(call: Call) -> torch.Tensor:
    return torch.cat(call.tensors(slice(1, None)), call.integer(0))


@rule("Pack")
def stack(call: Call) -> torch.Tensor:
    return torch.stack(call.tensors(), call["axis"])


@rule("Unpack")
def unstack(call: Call) -> list[torch.Tensor]:
    return list(call.tensor().unbind(call["axis"]))


@rule("Split")
def split(call: Call) -> list[torch.Tensor]:
    return list(call.tensor(1).chunk(call["num_split"], call.integer(0)))


@rule("SplitV")
def split_by_sizes(call: Call) -> list[torch.Tensor]:
    x, sizes, axis = call.tensor(), call.ints(1), call.integer(2)
    rest = x.shape[axis] - sum(size for size in sizes if size >= 0)
    return list(x.split([rest if size < 0 else size for size in sizes], axis))


@rule("ReverseV2")
def reverse(call: Call) -> torch.Tensor:
    return call.tensor().flip(call.ints(1))


@rule("Roll")
def roll(call: Call) -> torch.Tensor:
    return call.tensor().roll(call.ints(1), call.ints(2))


@rule("Pad", "PadV2")
def pad(call: Call) -> torch.Tensor:
    x, pairs = call.tensor(), call.plain(1)
    value = call.plain(2) if call.operation.type == "PadV2" else 0
    if not _pads_only_space(pairs):
        return F.pad(x, torch_pads(pairs), value=value)
    return call.as_given(F.pad(call.channels_first(x), torch_pads(pairs[1:-1]), value=value))


@rule("MirrorPad")
def mirror(call: Call) -> torch.Tensor:
    x, pairs = call.tensor(), call.plain(1)
    reflect = call["mode"] == "REFLECT"
    # Mirroring one element with the edge included repeats the edge.
    if x.is_floating_point() and (reflect or max(map(max, pairs)) <= 1):
        mode = "reflect" if reflect else "replicate"
        if _pads_only_space(pairs):
            return call.as_given(F.pad(call.channels_first(x), torch_pads(pairs[1:-1]), mode))
        if 3 <= x.ndim <= 5 and not any(pairs[0] + pairs[1]):
            return F.pad(x, torch_pads(pairs[2:]), mode)
    for axis, (before, after) in enumerate(pairs):
        if before or after:
            head = x.narrow(axis, int(reflect), before).flip(axis)
            tail = x.narrow(axis, x.shape[axis] - int(reflect) - after, after).flip(axis)
            x = torch.cat([head, x, tail], axis)
    return x


def _pads_only_space(pairs: list[list[int]]) -> bool:
    """As of a channels-last image, which a port pads channels first."""
    return 3 <= len(pairs) <= 5 and not any(pairs[0] + pairs[-1]) and any(pairs[1])


@rule("DepthToSpace")
def depth_to_space(call: Call) -> torch.Tensor:
    x, block = call.channels_first(call.tensor()), call["block_size"]
    batch, channels, height, width = x.shape
    x = x.reshape(batch, block, block, channels // block**2, height, width).permute(0, 3, 4, 1, 5, 2)
    return call.as_given(x.reshape(batch, -1, height * block, width * block))


@rule("SpaceToDepth")
def space_to_depth(call: Call) -> torch.Tensor:
    x, block = call.channels_first(call.tensor()), call["block_size"]
    batch, channels, height, width = x.shape
    x = x.reshape(batch, channels, height // block, block, width // block, block).permute(0, 3, 5, 1, 2, 4)
    return call.as_given(x.reshape(batch, -1, height // block, width // block))


@rule("SpaceToBatchND")
def space_to_batch(call: Call) -> torch.Tensor:
    x, blocks = call.tensor(), call.ints(1)
    rank = len(blocks)
    rest = x.shape[1 + rank :]
    x = F.pad(x, torch_pads(call.plain(2) + [[0, 0]] * len(rest)))
    sizes = [size // block for size, block in zip(x.shape[1:], blocks, strict=False)]
    x = x.reshape(x.shape[0], *(n for pair in zip(sizes, blocks, strict=True) for n in pair), *rest)
    x = x.permute(*range(2, 2 * rank + 1, 2), 0, *range(1, 2 * rank, 2), *range(2 * rank + 1, x.ndim))
    return x.reshape(-1, *sizes, *rest)


@rule("BatchToSpaceND")
def batch_to_space(call: Call) -> torch.Tensor:
    x, blocks = call.tensor(), call.ints(1)
    rank = len(blocks)
    sizes, rest = x.shape[1 : 1 + rank], x.shape[1 + rank :]
    batch = x.shape[0] // math.prod(blocks)
    x = x.reshape(*blocks, batch, *sizes, *rest)
    x = x.permute(rank, *(n for axis in range(rank) for n in (rank + 1 + axis, axis)), *range(2 * rank + 1, x.ndim))
    x = x.reshape(batch, *(size * block for size, block in zip(sizes, blocks, strict=True)), *rest)
    return F.pad(x, [-amount for amount in torch_pads(call.plain(2) + [[0, 0]] * len(rest))])
