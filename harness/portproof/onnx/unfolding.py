"""Giving an ONNX reference back what its exporter took out, so that a right port is not blamed for having it.

Exporters drop a bias of zero, and fold a batch norm into the layer before it. Where the port has either, the model gets
one that changes nothing. The layers are matched here only by kernel size and order. A wrong guess can add a finding,
but can't hide one, since the model still computes the same.
"""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import NodeProto
from onnx.helper import make_node
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.conv import _ConvNd

from portproof.onnx.runtime import Arrays, Runtime, largest_error

_LINEAR = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_MOVES = ("Transpose", "Reshape", "Identity")
_KERAS_NORM = "/batchnorm/"  # Keras 3 leaves a product and a sum in this scope


@dataclass(frozen=True)
class _Layer:
    has_bias: bool
    norm: _BatchNorm | None  # the module that was defined next, if it is one


def unfold(model: onnx.ModelProto, port: nn.Module, batch: Arrays) -> int:
    """Edits the model. Returns how many batch norms it was given."""
    values = Runtime(model, every_value=True).run(batch)
    graph = _Graph(model, values)
    norms = [module for module in port.modules() if isinstance(module, _BatchNorm)]
    lacking = Counter(norm.num_features for norm in norms)
    lacking -= Counter(values[node.output[0]].shape[1] for node in graph.nodes if node.op_type == "BatchNormalization")
    before = lacking.total()

    for node in graph.nodes:
        scale = graph.per_channel(node, "Mul") if _KERAS_NORM in node.name else None
        if scale is not None and lacking[scale.size]:
            lacking[scale.size] -= 1
            graph.respell_as_norm(node, next(norm.eps for norm in norms if norm.num_features == scale.size))

    layers = _layers_by_kernel(port)
    for node in graph.nodes:
        kernel = graph.stored.get(node.input[1]) if node.op_type in _LINEAR else None
        layer = next(layers[tuple(sorted(kernel.dims))], None) if kernel is not None else None
        if layer is None:
            continue
        end = graph.with_bias(node, wanted=layer.has_bias)
        following = graph.after(end)
        if layer.norm and lacking[layer.norm.num_features] and not (following and graph.is_norm(following)):
            lacking[layer.norm.num_features] -= 1
            graph.add_norm(end, layer.norm.eps)
    graph.finish()
    edited = Runtime(model)
    if largest_error(values, edited.run(batch)) > edited.tolerance(batch):
        raise AssertionError("giving the ONNX model its batch norms back changed what it computes")
    return before - lacking.total()


def _layers_by_kernel(port: nn.Module) -> dict[tuple[int, ...], Iterator[_Layer]]:
    weighted = [module for module in port.modules() if isinstance(module, _ConvNd | nn.Linear | _BatchNorm)]
    found = defaultdict(list)
    for module, following in itertools.zip_longest(weighted, weighted[1:]):
        if not isinstance(module, _BatchNorm) and not nn.parameter.is_lazy(module.weight):
            width = module.out_features if isinstance(module, nn.Linear) else module.out_channels
            norm = following if isinstance(following, _BatchNorm) and following.num_features == width else None
            found[tuple(sorted(module.weight.shape))].append(_Layer(module.bias is not None, norm))
    return defaultdict(lambda: iter(()), {kernel: iter(layers) for kernel, layers in found.items()})


class _Graph:
    def __init__(self, model: onnx.ModelProto, values: Arrays) -> None:
        self._graph = model.graph
        self._values = values
        self.nodes = [NodeProto.FromString(node.SerializeToString()) for node in model.graph.node]
        self.stored = {tensor.name: tensor for tensor in model.graph.initializer}
        self._readers = defaultdict(list)
        for node in self.nodes:
            for name in node.input if node.op_type != "Shape" else ():
                self._readers[name].append(node)
        self._added: dict[int, list[NodeProto]] = defaultdict(list)  # by the node that they follow
        self._results = {id(node): node.output[0] for node in self.nodes}  # as they were named before any edit

    def after(self, node: NodeProto) -> NodeProto | None:
        """The one node that reads this one's result, past any that only move it."""
        readers = self._readers[self._results[id(node)]]
        if len(readers) != 1:
            return None
        (reader,) = readers
        return self.after(reader) if reader.op_type in _MOVES and not self.is_norm(reader) else reader

    def per_channel(self, node: NodeProto | None, operation: str) -> np.ndarray | None:
        """The stored operand, if `node` is this operation with one number a channel."""
        names = [name for name in node.input if name in self.stored] if node and node.op_type == operation else []
        if len(names) != 1 or sum(size > 1 for size in self.stored[names[0]].dims) > 1:
            return None
        return onnx.numpy_helper.to_array(self.stored[names[0]]) if self.stored[names[0]].dims else None

    def is_norm(self, node: NodeProto) -> bool:
        return any(each.op_type == "BatchNormalization" for each in (node, *self._added[id(node)]))

    def with_bias(self, node: NodeProto, wanted: bool) -> NodeProto:
        """The last node of this layer, after giving it a zero bias if it has none and one is wanted."""
        following = self.after(node)
        if len(node.input) < 3 and following and self.per_channel(following, "Add") is not None:
            return following
        if wanted and len(node.input) < 3:
            zeros = self._store(node, "bias", np.zeros(self._shape(node)[self._channel_axis(node)]))
            if node.op_type == "MatMul":
                self._append(node, "Add", zeros)
            else:
                node.input.append(zeros)
        return node

    def respell_as_norm(self, product: NodeProto, epsilon: float) -> None:
        axis, total = self._channel_axis(product), self.after(product)
        scale, shift = self.per_channel(product, "Mul"), self.per_channel(total, "Add")
        for node in [product] if total is None or shift is None else [product, total]:
            node.op_type, node.input[:] = "Identity", [name for name in node.input if name not in self.stored]
        self._norm(product, axis, epsilon, scale, shift)

    def add_norm(self, node: NodeProto, epsilon: float) -> None:
        self._norm(node, self._channel_axis(node), epsilon, None, None)

    def finish(self) -> None:
        del self._graph.node[:]
        self._graph.node.extend(each for node in self.nodes for each in (node, *self._added[id(node)]))

    def _shape(self, node: NodeProto) -> tuple[int, ...]:
        return self._values[self._results[id(node)]].shape

    def _channel_axis(self, node: NodeProto) -> int:
        rank, operand = len(self._shape(node)), self.per_channel(node, node.op_type)
        if node.op_type in _LINEAR or operand is None:
            return rank - 1 if node.op_type == "MatMul" else 1
        return rank - operand.ndim + int(np.argmax(operand.shape))

    def _norm(
        self, node: NodeProto, axis: int, epsilon: float, scale: np.ndarray | None, shift: np.ndarray | None
    ) -> None:
        shape = self._shape(node)
        ones, order = np.ones(shape[axis]), [0, axis, *(other for other in range(1, len(shape)) if other != axis)]
        values = {
            "scale": ones if scale is None else scale,
            "shift": 0 * ones if shift is None else shift,
            "mean": 0 * ones,
            "variance": ones - epsilon,
        }
        if axis != 1:
            self._append(node, "Transpose", perm=order)
        self._append(
            node, "BatchNormalization", *(self._store(node, *item) for item in values.items()), epsilon=epsilon
        )
        if axis != 1:
            self._append(node, "Transpose", perm=np.argsort(order).tolist())

    def _store(self, node: NodeProto, role: str, values: np.ndarray) -> str:
        result = self._results[id(node)]
        name, dtype = f"{result}_{role}", self._values[result].dtype
        self._graph.initializer.append(onnx.numpy_helper.from_array(values.astype(dtype).ravel(), name))
        return name

    def _append(self, node: NodeProto, operation: str, *operands: str, **attributes: object) -> None:
        """One more step after `node`. The last step's result takes over the name that the readers know."""
        added, result = self._added[id(node)], self._results[id(node)]
        last = added[-1] if added else node
        last.output[0] = f"{result}_{len(added)}"
        name = f"{node.name}_{operation}_{len(added)}"
        added.append(make_node(operation, [last.output[0], *operands], [result], name, **attributes))  # type: ignore[arg-type]
