"""What each weight is for, read from the operations that consume it, and so which probe value hides nothing."""

import collections
from typing import Any, Dict, Iterator, List, NamedTuple, Sequence, Set, Tuple

import numpy as np

from portproof_shared.operations import BRANCHES, LOOPS, WRITES
from portproof_shared.probes import Recipe
from portproof_worker.export import Exported, called_functions
from portproof_worker.nodes import GraphBody, OpNode

CONVOLUTIONS = ("Conv2D", "Conv3D", "Conv", "DepthwiseConv2dNative", "Conv2DBackpropInput", "Conv3DBackpropInputV2")
PRODUCTS = ("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3", "Einsum")
# These hand their first input on, rearranged at most.
MOVES = ("ReadVariableOp", "Identity", "StopGradient", "Cast", "Reshape", "Transpose", "ExpandDims", "Squeeze")
_ALSO_PASSING = ("Enter", "Switch", "StridedSlice", "Slice", "Unpack", "Tile", "BroadcastTo", "ReverseV2")
_SIZES_ONLY = ("Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike", "VariableShape")
_NEED_POSITIVE = ("Sqrt", "Rsqrt", "Log", "Pow", "Reciprocal")
# Between 1, which keeps the size of a linear layer's signal, and the square root of 2, which keeps a ReLU's.
_GAIN = 1.3
# Lower in a loop, where a recurrence must not amplify rounding.
_LOOP_GAIN = 0.8


class Reading(NamedTuple):
    node: OpNode
    position: int
    in_loop: bool
    following: Tuple[str, ...]  # the types of the operations that read its result

    @property
    def is_kernel(self) -> bool:
        return self.node.op in PRODUCTS or (self.node.op in CONVOLUTIONS and self.position == 1)


def consumers(body: GraphBody) -> Dict[str, List[Tuple[OpNode, int]]]:
    found: Dict[str, List[Tuple[OpNode, int]]] = collections.defaultdict(list)
    for node in body.nodes:
        for position, (name, _) in enumerate(node.inputs):
            found[name].append((node, position))
    return found


def weight_uses(exported: Exported) -> Dict[str, List[Reading]]:
    """By variable, the first operations that compute with it."""
    readers = {id(body): consumers(body) for body in [exported.body, *exported.functions.values()]}

    def follow(body: GraphBody, name: str, in_loop: bool) -> Iterator[Reading]:
        for node, position in readers[id(body)][name]:
            if node.op in LOOPS or node.op in BRANCHES:
                at = position - (node.op in BRANCHES)
                for inner in (exported.functions[function] for function in called_functions(node) if at >= 0):
                    yield from follow(inner, inner.arguments[at], in_loop or node.op in LOOPS)
            elif (node.op in MOVES + _ALSO_PASSING and position == 0) or node.op in ("Split", "SplitV", "ConcatV2"):
                yield from follow(body, node.name, in_loop or node.op == "Enter")
            elif node.op not in _SIZES_ONLY and node.op not in WRITES:
                yield Reading(node, position, in_loop, tuple(after.op for after, _ in readers[id(body)][node.name]))

    return {node.attrs["name"]: list(follow(exported.body, node.name, False)) for node in exported.variables()}


def recipe_for(name: str, built: np.ndarray, trainable: bool, uses: Sequence[Reading], index: int) -> Recipe:
    shape = built.shape
    if any(use.node.op.startswith("FakeQuant") and use.position for use in uses):
        return {"kind": "built"}  # the ends of a range, which must stay in order
    kernel = next((use for use in uses if use.is_kernel), None)
    if kernel is not None and shape:
        gain = _LOOP_GAIN if kernel.in_loop else _GAIN
        return {"kind": "kernel", "spread": gain / max(_fan_in(kernel, shape), 1) ** 0.5, "index": index}
    if any("Gather" in use.node.op for use in uses):
        return {"kind": "kernel", "spread": 1.0, "index": index}
    is_matrix = sum(size > 1 for size in shape) > 1
    if is_matrix and not built.min() > 0 and not all(use.node.op in ("Add", "AddV2", "BiasAdd") for use in uses):
        # A kernel that is normalised, masked or standardised before its use.
        return {"kind": "kernel", "spread": _GAIN / np.prod(shape[:-1]).item() ** 0.5, "index": index}
    return {"kind": "scale" if _is_scale(name, built, trainable, uses) else "offset", "index": index}


def _fan_in(use: Reading, shape: Tuple[int, ...]) -> float:
    node, size = use.node, float(np.prod(shape))
    if node.op == "DepthwiseConv2dNative":
        return float(np.prod(shape[:-2]))
    if "BackpropInput" in node.op and len(shape) > 2:
        return size / shape[-2] / float(np.prod(node.attrs["strides"]))
    if node.op == "Einsum":
        return _contracted(node.attrs["equation"], use.position, shape)
    if node.op in PRODUCTS and len(shape) > 1:
        flipped = any(map(node.attrs.get, (("transpose_a", "adj_x"), ("transpose_b", "adj_y"))[use.position]))
        if flipped == bool(use.position):
            return shape[-1]
    return size / shape[-1] if len(shape) > 1 else size


def _contracted(equation: str, position: int, shape: Tuple[int, ...]) -> float:
    operands, _, result = equation.partition("->")
    letters = operands.split(",")[position]
    if len(letters) != len(shape) or "." in letters:
        return shape[0]
    return float(np.prod([size for letter, size in zip(letters, shape) if letter not in result]))


def _is_scale(name: str, built: np.ndarray, trainable: bool, uses: Sequence[Reading]) -> bool:
    """Whether a vector multiplies or must be positive, as against being added."""
    for use in uses:
        if use.node.op.startswith("FusedBatchNorm"):
            return use.position in (1, 4)
        if use.node.op in _NEED_POSITIVE or set(use.following) & set(_NEED_POSITIVE):
            return True
        if use.node.op == "RealDiv" and use.position == 1:
            return True
    if "mean" in name.rpartition("/")[2].lower():
        return False
    if any(use.node.op == "Mul" for use in uses):
        # A running mean is multiplied too, where a norm is folded into one scale and one shift.
        return trainable or bool(built.min() > 0)
    return bool(built.size) and bool((built == 1).all())


def loud_kernels(exported: Exported, loudness: Dict[str, Any], limit: float) -> Dict[str, float]:
    """The root mean square of each product that is too loud though no product before it is."""
    found, after_loud = {}, set()
    for node in exported.body.nodes:
        if any(name in after_loud for name, _ in node.inputs):
            after_loud.add(node.name)
        elif node.name in loudness:
            level = float(loudness[node.name]) ** 0.5
            if limit < level < float("inf"):
                found[node.name] = level
                after_loud.add(node.name)
    return found


def first_kernels(exported: Exported, kernels: Dict[str, List[Reading]]) -> Set[str]:
    """Those with no other before them. Scaled together with the biases, they set how large every later result is."""
    sites = {use.node.name for uses in kernels.values() for use in uses}
    later: Set[str] = set()
    for node in exported.body.nodes:
        if any(name in sites or name in later for name, _ in node.inputs):
            later.add(node.name)
    return {name for name, uses in kernels.items() if not any(use.in_loop or use.node.name in later for use in uses)}
