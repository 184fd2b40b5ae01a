"""tf2onnx copies an operation that it does not know into the model, and does not raise. Mend those, or name them."""

from __future__ import annotations

from collections.abc import MutableSequence

import onnx
import onnx.inliner
from onnx.helper import make_node

from portproof.errors import UserError
from portproof.onnx.nodes import LayerNames, graphs
from portproof.report.text import some_of


def make_valid(model: onnx.ModelProto) -> None:
    if model.functions:
        model.CopyFrom(onnx.inliner.inline_local_functions(model))
    for graph in list(graphs(model.graph)):
        _rewrite_erfc(graph)
        _rewrite_negative_pads(graph)
    layers = LayerNames(model)
    nodes = (node for graph in graphs(model.graph) for node in graph.node)
    # Another domain's operations are valid. Whether onnxruntime and the import know them shows later.
    standard = (node for node in nodes if node.domain in ("", "ai.onnx"))
    if unknown := [layers.describe(node) for node in standard if not onnx.defs.has(node.op_type)]:
        raise UserError(
            f"The model has an operation that ONNX does not have: {some_of(unknown, 3)}. "
            "Write that layer with other operations in the reference, or port it by hand."
        )
    try:
        onnx.checker.check_model(model)
    except (onnx.checker.ValidationError, ValueError) as error:
        raise UserError(f"The ONNX model is invalid. onnx.checker says: {error}") from error


def _rewrite_erfc(graph: onnx.GraphProto) -> None:
    """Exact GELU is written with Erfc, which is 1 - Erf."""
    for index in reversed(range(len(graph.node))):
        node = graph.node[index]
        if node.op_type != "Erfc":
            continue
        result = node.output[0]
        node.op_type, node.output[0] = "Erf", f"{result}_erf"
        one = onnx.helper.make_tensor("", onnx.TensorProto.FLOAT, [], [1.0])
        graph.node.insert(index + 1, make_node("Constant", [], [f"{result}_one"], f"{node.name}_one", value=one))
        graph.node.insert(index + 2, make_node("Sub", [f"{result}_one", node.output[0]], [result], f"{node.name}_sub"))


def _rewrite_negative_pads(graph: onnx.GraphProto) -> None:
    """A transposed convolution whose kernel is narrower than its stride grows at the end, which is `output_padding`."""
    for node in graph.node:
        pads: MutableSequence[int] = next((item.ints for item in node.attribute if item.name == "pads"), [])
        if node.op_type == "ConvTranspose" and min(pads, default=0) < 0:
            rank = len(pads) // 2
            growth = [max(-before - after, 0) for before, after in zip(pads[:rank], pads[rank:], strict=True)]
            pads[:] = [max(size, 0) for size in pads]
            node.attribute.append(onnx.helper.make_attribute("output_padding", growth))
