"""The second step: each ONNX node through onnx2torch, held to onnxruntime, and written down as PyTorch source."""

from __future__ import annotations

import math
import sys
import warnings
from collections import ChainMap
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor

from portproof.errors import UserError
from portproof.ledger.distance import root_mean_square
from portproof.onnx import nodes, runtime
from portproof.onnx.listing import Listing
from portproof.onnx.repairs import REPAIRS, NodeCall
from portproof.onnx.runtime import Arrays
from portproof.onnx.steps import WrongConversion, WrongNode
from portproof.onnx.writer import SourceWriter

Values = MutableMapping[str, Tensor]


def transcribe(model: onnx.ModelProto, batch: Arrays) -> Listing:
    """The model as PyTorch statements, for inputs of these shapes. Raises unless every node agrees with onnxruntime."""
    listing = _Importer(model, runtime.Runtime(model, every_value=True).run(batch)).written(batch)
    leading = [nodes.declared_shape(value)[:1] for value in nodes.inputs(model)]
    if any(size != [None] for size in leading) or len({len(value) for value in batch.values()}) > 1:
        return listing
    larger = {name: np.concatenate([value, value[:1]]) for name, value in batch.items()}
    try:
        return listing.with_open_batch(_Importer(model, {}).written(larger)) or listing
    except UserError:  # the model declares an open batch size, and yet takes only one
        return listing


class _Importer:
    """Each node starts from onnxruntime's values, so that a wrong one is blamed alone."""

    def __init__(self, model: onnx.ModelProto, expected_values: Arrays) -> None:
        self.model = model
        self.expected_values = expected_values
        self.layers = nodes.LayerNames(model)
        self.opset = next(item.version for item in model.opset_import if item.domain in ("", "ai.onnx"))
        self.writer = SourceWriter()
        self.wrong_nodes: list[WrongNode] = []

    def written(self, batch: Arrays) -> Listing:
        values: Values = {}
        for name, array in batch.items():
            values[name] = torch.tensor(array)
            self.writer.take_input(name, values[name])
        with torch.no_grad(), torch.random.fork_rng([]), self.writer, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            outputs = self._graph(self.model.graph, values, judged=True)
            self.writer.finish(_nested(dict(zip(nodes.output_paths(self.model).values(), outputs, strict=True))))
        if self.wrong_nodes:
            raise WrongConversion(self.wrong_nodes)
        return self.writer.listing

    def _graph(self, graph: onnx.GraphProto, values: Values, judged: bool = False) -> list[Tensor]:
        for stored in graph.initializer:
            values[stored.name] = torch.tensor(onnx.numpy_helper.to_array(stored))
            self.writer.note_stored(values[stored.name])
        for node in graph.node:
            self.writer.layer = self.layers.of(node, self.writer.layer)
            try:
                results = self._node(node, values)
            except UserError:
                raise
            except Exception as error:  # onnx2torch raises whatever its converters run into
                raise UserError(
                    f"The import into PyTorch can't convert {self.layers.describe(node)}: {error}. "
                    "Write that layer with other operations, or port it by hand."
                ) from error
            values.update(zip(node.output, [results] if isinstance(results, Tensor) else results, strict=False))
            if judged:
                with self.writer.paused():
                    self._judge(node, values)
        return [values[output.name] for output in graph.output]

    def _node(self, node: onnx.NodeProto, values: Values) -> Tensor | Sequence[Tensor]:
        call = NodeCall(node, [values[name] if name else None for name in node.input], self.opset, self.writer)
        if node.op_type == "If":
            branch = call.attributes["then_branch" if call.input(0) else "else_branch"]
            return self._graph(branch, ChainMap({}, values))
        if node.op_type == "Loop":
            return self._loop(call, values)
        return REPAIRS.get(node.op_type, NodeCall.by_onnx2torch)(call)

    def _loop(self, call: NodeCall, outside: Values) -> list[Tensor]:
        graph, limit, go_on = call.attributes["body"], call.input(0), call.input(1)
        step_name, go_on_name, *names = (value.name for value in graph.input)
        first = {name: call.input(index) for index, name in enumerate(names, start=2)}
        # TensorFlow's loops carry their weights too, and hand them on unchanged.
        copies = {node.output[0]: node.input[0] for node in graph.node if node.op_type == "Identity"}
        handed_on = [copies.get(output.name, output.name) for output in graph.output[1:]]
        changing = [name for name, later in zip(names, handed_on, strict=False) if name != later]

        def body(step: Tensor, state: list[Tensor]) -> tuple[Tensor, list[Tensor], list[Tensor]]:
            given = {step_name: step, go_on_name: torch.tensor(True), **dict(zip(changing, state, strict=True))}
            going, *results = self._graph(graph, ChainMap(given, first, outside))
            return going, [results[names.index(name)] for name in changing], results[len(names) :]

        count = sys.maxsize if limit is None else int(limit)
        last, stacks = self.writer.loop(body, [first[name] for name in changing], count, go_on)
        return [*(first | dict(zip(changing, last, strict=True))).values(), *stacks]

    def _judge(self, node: onnx.NodeProto, values: Values) -> None:
        terms = [root_mean_square(values[name].numpy()) for name in node.input[:1] if name]
        scale = max((size for size in terms if math.isfinite(size)), default=0.0)
        for name in filter(self.expected_values.__contains__, node.output):
            expected, found = self.expected_values[name], values.get(name)
            if found is None:
                continue  # an optional output that nothing reads, or the next node will say so
            is_float = expected.dtype.kind == "f"
            if is_float and np.isnan(expected).any():
                raise UserError(
                    f"{self.layers.describe(node)} gives NaN on these inputs, so nothing after it can be verified. "
                    "Give the inputs a `range` or a `file` in port.toml."
                )
            error = runtime.error(found.detach().numpy(), expected, scale if is_float else 0.0)
            self.writer.listing.error = max(self.writer.listing.error, error)
            if error > runtime.TOLERANCE:
                self.wrong_nodes.append(WrongNode("import", self.layers.of(node), self.layers.describe(node), error))
            if self.writer.is_live(found):
                values[name] = torch.from_numpy(expected)
                self.writer.substitute(found, values[name])


def _nested(by_path: Mapping[str, Tensor]) -> Any:
    """The tensors in the tuples and dicts that their paths describe."""
    if "" in by_path:
        return by_path[""]
    groups: dict[str, dict[str, Tensor]] = {}
    for path, tensor in by_path.items():
        head, _, rest = path.partition(".")
        groups.setdefault(head, {})[rest] = tensor
    members = {head: _nested(group) for head, group in groups.items()}
    return tuple(members.values()) if list(members) == [str(index) for index in range(len(members))] else members
