"""Reading an ONNX model: its inputs and outputs, and the layer that each node came from."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import onnx

OUTPUT = "output"  # our exports name an output "output", or "output." and its path
# Scopes that TensorFlow and Keras open inside one layer.
_INNER_SCOPES = re.compile(
    r"(batchnorm|moments|Tensordot|Gelu|Repeat|Cast|MatMul|BiasAdd|Conv[23]D|convolution|depthwise|resize|zeros|ones"
    r"|Reshape|mul|add|while|TensorArray\w*|cond_\w*|\w*PartitionedCall|FusedBatchNorm\w*|(lstm|gru|simple_rnn)_cell)(_\d+)?"
)


def attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {item.name: _decoded(onnx.helper.get_attribute_value(item)) for item in node.attribute}


def inputs(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    """Old models list their weights among their inputs."""
    weights = {tensor.name for tensor in model.graph.initializer}
    return [value for value in model.graph.input if value.name not in weights]


def declared_shape(value: onnx.ValueInfoProto) -> list[int | None]:
    return [dim.dim_value if dim.dim_value > 0 else None for dim in value.type.tensor_type.shape.dim]


def output_paths(model: onnx.ModelProto) -> dict[str, str]:
    """Each output's path in what forward() returns: as it was in TensorFlow, else its place in a tuple."""
    names = [output.name for output in model.graph.output]
    if all(name.partition(".")[0] == OUTPUT for name in names):
        return {name: name.partition(".")[2] for name in names}
    return {name: str(index) if len(names) > 1 else "" for index, name in enumerate(names)}


def graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """The graph, and the bodies of its loops and branches."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from graphs(attribute.g)


class LayerNames:
    """Exporters keep a layer's name only as a scope, in the name of a node or of one of its tensors."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._weights = {tensor.name for tensor in model.graph.initializer if len(tensor.dims) > 1}
        scoped = [scopes for node in model.graph.node if (scopes := _scopes(node.name))]
        roots = Counter(scopes[0] for scopes in scoped if len(scopes) > 1)
        self._model_name = next((root for root, count in roots.items() if count > 0.7 * len(scoped)), None)

    def of(self, node: onnx.NodeProto, previous: str = "") -> str:
        """A node that the exporter added counts towards the `previous` layer, unless it has weights."""
        weights = [name if "/" in name else name.replace(".", "/") for name in node.input if name in self._weights]
        for name in (node.name, *weights, *node.output, *node.input[:1]):
            scopes = _scopes(name)
            if scopes := scopes[scopes[:1] == [self._model_name] :]:
                return "/".join(scopes)
        return previous if previous and not weights else node.op_type.lower()

    def describe(self, node: onnx.NodeProto) -> str:
        return f"{node.op_type} in layer {self.of(node)} (ONNX node {node.name or node.output[0]})"


def _scopes(name: str) -> list[str]:
    return [scope for scope in name.split("/")[:-1] if scope and not _INNER_SCOPES.fullmatch(scope)]


def _decoded(value: Any) -> Any:
    if isinstance(value, list):
        return [_decoded(item) for item in value]
    return value.decode() if isinstance(value, bytes) else value
