"""What a repair is given, and the table of repairs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import onnx
from onnx2torch.node_converters import get_converter
from onnx2torch.onnx_graph import OnnxGraph
from torch import Tensor, nn

from portproof.onnx import nodes
from portproof.onnx.writer import SourceWriter


@dataclass(frozen=True)
class NodeCall:
    """One ONNX node about to be run."""

    node: onnx.NodeProto
    inputs: Sequence[Tensor | None]
    opset: int
    writer: SourceWriter

    @property
    def attributes(self) -> dict[str, Any]:
        return nodes.attributes(self.node)

    def input(self, index: int) -> Any:
        """None if it is left out."""
        return self.inputs[index] if index < len(self.inputs) else None

    def by_onnx2torch(self, *inputs: Tensor | None, **changed: Any) -> Any:
        """Run onnx2torch's module for this node, or for one with other inputs and attributes (None removes one)."""
        given = {f"input_{index}": value for index, value in enumerate(inputs or self.inputs) if value is not None}
        names = [f"input_{i}" if value is not None else "" for i, value in enumerate(inputs or self.inputs)]
        while names and not names[-1]:
            names.pop()
        node = onnx.helper.make_node(self.node.op_type, names, self.node.output, "node", **changed)
        node.attribute.extend(attribute for attribute in self.node.attribute if attribute.name not in changed)
        with self.writer.paused():
            graph = self._graph_of(node, given)
            module, mapping = self._converter()(graph.nodes["node"], graph)
        for part in module.eval().modules():
            if type(part).__module__.startswith("torch.nn.") and next(part.parameters(recurse=False), None) is not None:
                self.writer.keep_whole(part)
        return module(*(given.get(name) for name in mapping.inputs))

    def stock(self, module: nn.Module, weights: dict[str, Tensor]) -> nn.Module:
        """A module of torch.nn with these weights, to be written as a layer of the draft."""
        module.load_state_dict(weights, assign=True)
        self.writer.keep_whole(module.eval())
        return module

    def _graph_of(self, node: onnx.NodeProto, given: dict[str, Tensor]) -> OnnxGraph:
        """The node alone, with its real shapes, and with every input that is not live as a stored weight."""
        described = [
            onnx.helper.make_tensor_value_info(name, onnx.TensorProto.UNDEFINED, value.shape)
            for name, value in given.items()
        ]
        stored = [
            onnx.numpy_helper.from_array(value.detach().numpy(), name)
            for name, value in given.items()
            if not self.writer.is_live(value)
        ]
        return OnnxGraph(onnx.helper.make_graph([node], "", [], [], stored, value_info=described))

    def _converter(self) -> Any:
        """Most new versions of an operation only add types. If one means more, onnxruntime will tell."""
        for version in range(self.opset, 0, -1):
            try:
                return get_converter(self.node.op_type, version, self.node.domain)
            except NotImplementedError:
                continue
        raise NotImplementedError("onnx2torch has no converter for it")


Repair = Callable[[NodeCall], Tensor | Sequence[Tensor]]
REPAIRS: dict[str, Repair] = {}


def repairs(*operations: str) -> Callable[[Repair], Repair]:
    def register(repair: Repair) -> Repair:
        if taken := REPAIRS.keys() & operations:
            raise ValueError(f"{taken} already has a repair")
        REPAIRS.update(dict.fromkeys(operations, repair))
        return repair

    return register


def torch_pads(before: Sequence[int], after: Sequence[int]) -> list[int]:
    """ONNX lists the first axis first; F.pad wants the last first."""
    return [int(size) for pair in reversed(list(zip(before, after, strict=True))) for size in pair]
