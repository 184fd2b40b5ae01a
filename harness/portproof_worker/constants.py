"""Weights held as constants, as in a frozen graph or a VGG read from a .npy file."""

import hashlib
from typing import Any, Dict, Iterator, List, Optional, Tuple

import numpy as np

from portproof_shared.probes import sample_elements
from portproof_worker.export import Exported
from portproof_worker.naming import unique
from portproof_worker.nodes import OpNode
from portproof_worker.roles import CONVOLUTIONS, MOVES, PRODUCTS, consumers

_SMALLEST_KERNEL = 10
# What may stand between a kernel's product and the next layer, taking vectors that were learned with it.
_AFFINE = ("BiasAdd", "Add", "AddV2", "Sub", "Mul", "FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3")
_AROUND_VECTORS = ("Add", "AddV2", "Sub", "Mul", "Rsqrt", "Sqrt", "RealDiv", "Neg", *MOVES)


class ConstantWeights:
    """The same array in two passes, or twice in one, is one weight."""

    def __init__(self) -> None:
        self.values: Dict[str, np.ndarray] = {}
        self._names: Dict[Any, str] = {}

    def promote(self, exported: Exported) -> List[Tuple[str, str, np.ndarray]]:
        """Turn learned-looking constants into variables. Returns the name, layer and value of each new one."""
        by_name = {node.name: node for node in exported.body.nodes}
        readers = consumers(exported.body)
        found: Dict[str, Tuple[Any, str, str]] = {}
        for node in exported.body.nodes:
            kernel = _constant_kernel(node, by_name)
            if kernel is None or not _looks_learned(kernel.attrs["value"]):
                continue
            key, layer = _digest(kernel), node.name.rpartition(">")[2].rpartition("/")[0] or node.name
            found.setdefault(kernel.name, (key, layer, "kernel"))
            for ordinal, vector in enumerate(_vectors_after(node, readers, by_name)):
                found.setdefault(vector.name, ((key, ordinal, _digest(vector)), layer, "vector"))
        new = []
        for node in exported.body.nodes:
            if node.name in found:
                key, layer, role = found[node.name]
                if key not in self._names:
                    name = self._names[key] = unique(_name(node, layer, role), self.values)
                    self.values[name] = node.attrs["value"]
                    new.append((name, name.rpartition("/")[0], self.values[name]))
                node.op, node.attrs = "Variable", {"name": self._names[key], "resource": False}
        return new


def _name(node: OpNode, layer: str, role: str) -> str:
    """A frozen variable keeps its name; an array that was passed in has none worth showing."""
    own = node.name.rpartition(">")[2].replace("/ReadVariableOp", "").replace("/resource", "")
    nameless = "/" not in own or own.rpartition("/")[2].startswith(("Const", "y", "b_", "filter_"))
    return "{}/{}".format(layer, role) if nameless else own


def _digest(node: OpNode) -> Any:
    value = node.attrs["value"]
    return value.shape, hashlib.sha1(value.flat[sample_elements(value.size)].tobytes()).hexdigest()


def _is_float_constant(node: Optional[OpNode]) -> bool:
    return node is not None and node.op == "Const" and getattr(node.attrs["value"], "dtype", np.dtype(int)).kind == "f"


def _constant_kernel(product: OpNode, by_name: Dict[str, OpNode]) -> Optional[OpNode]:
    if product.op not in CONVOLUTIONS + PRODUCTS + ("GatherV2",):
        return None
    node = by_name[product.inputs[0 if product.op == "GatherV2" else min(1, len(product.inputs) - 1)][0]]
    while node.op in MOVES:
        node = by_name[node.inputs[0][0]]
    return node if _is_float_constant(node) else None


def _looks_learned(value: np.ndarray) -> bool:
    """Blur, Sobel, Fourier and mel matrices repeat their values; a colour matrix is tiny."""
    elements = np.abs(value.flat[sample_elements(value.size)])
    return value.ndim > 1 and value.size >= _SMALLEST_KERNEL and len(np.unique(elements)) > 0.97 * elements.size


def _vectors_after(
    product: OpNode, readers: Dict[str, List[Tuple[OpNode, int]]], by_name: Dict[str, OpNode]
) -> Iterator[OpNode]:
    node = product
    while len(readers[node.name]) == 1:
        node, position = readers[node.name][0]
        if node.op not in _AFFINE + MOVES + ("BatchToSpaceND",):
            return
        for at, (name, _) in enumerate(node.inputs):
            if at != position and node.op in _AFFINE:
                yield from _vectors_behind(by_name[name], by_name, 6) or ()


def _vectors_behind(node: OpNode, by_name: Dict[str, OpNode], depth: int) -> Optional[List[OpNode]]:
    """The constant vectors that a value is computed from, or None if anything else goes into it."""
    if node.op == "Const":
        is_vector = _is_float_constant(node) and node.attrs["value"].ndim > 0
        return [node] if is_vector and node.attrs["value"].size == max(node.attrs["value"].shape) else []
    if node.op not in _AROUND_VECTORS or depth == 0:
        return None
    parts = [_vectors_behind(by_name[name], by_name, depth - (node.op not in MOVES)) for name, _ in node.inputs]
    return None if None in parts else [vector for part in parts for vector in part or ()]
