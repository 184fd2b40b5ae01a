"""The first step: the frozen graph through tf2onnx, held to what TensorFlow computed.

This is the one module of the package that imports TensorFlow. The command runs it in a process of its own:
    python -m portproof.onnx.exporter TRACE MODEL RESULT
"""

from __future__ import annotations

import dataclasses
import json
import logging
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import tensorflow as tf
import tf2onnx

from portproof.errors import UserError
from portproof.frontends.trace.file import Trace
from portproof.ledger.distance import root_mean_square
from portproof.onnx import runtime
from portproof.onnx.frozen import Frozen, FrozenSample
from portproof.onnx.nodes import OUTPUT, LayerNames, output_paths
from portproof.onnx.steps import WrongConversion, WrongNode
from portproof.onnx.validity import make_valid

OPSET = 17
_TELLING = 100 * runtime.TOLERANCE  # how far two batches must be apart for agreement to mean something


def export(frozen: Frozen) -> onnx.ModelProto:
    graph = tf.compat.v1.GraphDef.FromString(frozen.graph)
    _allow_inlining(graph)
    names = {tensor: name for name, tensor in frozen.inputs.items()}
    names |= {tensor: f"{OUTPUT}.{path}".rstrip(".") for path, tensor in frozen.outputs.items()}
    try:
        model, _ = tf2onnx.convert.from_graph_def(
            graph,
            input_names=list(frozen.inputs.values()),
            output_names=list(frozen.outputs.values()),
            opset=OPSET,
            tensors_to_rename=names,
        )
    except Exception as error:  # tf2onnx has no exception of its own
        raise UserError(f"The export to ONNX failed. tf2onnx says: {type(error).__name__}: {error}") from error
    make_valid(model)
    return model


def check(model: onnx.ModelProto, frozen: Frozen) -> tuple[float, float]:
    """The largest error and its limit. Raises unless onnxruntime computes what TensorFlow did."""
    session, paths = runtime.Runtime(model), output_paths(model)
    tolerance = session.tolerance(frozen.samples[0].inputs)
    errors = []
    for sample in frozen.samples:
        found = {paths[name]: value for name, value in session.run(sample.inputs).items()}
        errors.append(error := runtime.largest_error(found, sample.outputs))
        if error > tolerance:
            wrong = _wrong_node(model, frozen, sample, tolerance)
            raise WrongConversion([wrong or WrongNode("export", "", "the outputs", error)])
    # Untrained networks often end in a uniform softmax, which any wrong model would give as well.
    first, second = frozen.samples[:2]
    if runtime.largest_error(first.outputs, second.outputs) < _TELLING and (
        wrong := _wrong_node(model, frozen, first, tolerance)
    ):
        raise WrongConversion([wrong])
    return max(errors), tolerance


def _wrong_node(model: onnx.ModelProto, frozen: Frozen, sample: FrozenSample, tolerance: float) -> WrongNode | None:
    """The first node that differs from the TensorFlow tensor of its name, with none that agrees downstream."""
    ours = runtime.Runtime(model, every_value=True).run(sample.inputs)
    theirs = _tensorflow_values(frozen, sample, list(ours))
    theirs |= {name: sample.outputs[path] for name, path in output_paths(model).items()}
    # tf2onnx sometimes keeps a name for a value that it changed, and makes up for it later.
    cleared: set[str] = set()
    found = None
    for node in reversed(model.graph.node):
        compared = [name for name in node.output if name in ours and name in theirs]
        errors = [error for name in compared if (error := _error_in_any_layout(ours[name], theirs[name])) is not None]
        telling = any(_varies(theirs[name]) for name in compared)
        if cleared.intersection(node.output) or (errors and telling and max(errors) <= tolerance):
            cleared.update(node.input)
        elif errors and max(errors) > tolerance:
            found = node, max(errors)
    if found is None:
        return None
    layers = LayerNames(model)
    return WrongNode("export", layers.of(found[0]), layers.describe(found[0]), found[1])


def _varies(values: np.ndarray) -> bool:
    return values.dtype.kind == "f" and root_mean_square(values - values.mean()) > _TELLING * root_mean_square(values)


def _error_in_any_layout(ours: np.ndarray, theirs: np.ndarray) -> float | None:
    layouts = [theirs, np.moveaxis(theirs, -1, 1)] if theirs.ndim > 2 else [theirs]
    return min((runtime.error(ours, layout) for layout in layouts if layout.shape == ours.shape), default=None)


def _tensorflow_values(frozen: Frozen, sample: FrozenSample, names: list[str]) -> dict[str, np.ndarray]:
    with tf.Graph().as_default() as graph, tf.compat.v1.Session() as session:
        tf.import_graph_def(tf.compat.v1.GraphDef.FromString(frozen.graph), name="")
        fetchable = {
            tensor.name
            for operation in graph.get_operations()
            if "/while/" not in operation.name and "/cond/" not in operation.name
            for tensor in operation.outputs
            if tensor.dtype.is_floating
        }
        feed = {frozen.inputs[name]: value for name, value in sample.inputs.items()}
        values = session.run({name: name for name in names if name in fetchable}, feed)
    return {name: np.asarray(value) for name, value in values.items()}


def _allow_inlining(graph: Any) -> None:
    """Keras wraps a grouped convolution in a call for XLA, which tf2onnx can't see into."""
    functions = graph.library.function
    for owner in (*graph.node, *functions, *(node for function in functions for node in function.node_def)):
        for key in ("_XlaMustCompile", "_noinline"):
            if key in owner.attr:
                del owner.attr[key]


def main(trace: Path, model_file: Path, result_file: Path) -> None:
    logging.disable()
    frozen = Frozen.of(Trace.open(trace, Path.cwd()))
    result: dict[str, Any] = {}
    try:
        model = export(frozen)
        result["export"] = check(model, frozen)
        onnx.save(model, model_file)
    except WrongConversion as error:
        result["wrong_nodes"] = [dataclasses.asdict(wrong) for wrong in error.nodes]
    except UserError as error:
        result["error"] = str(error)
    result_file.write_text(json.dumps(result))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
    os._exit(0)  # TensorFlow's teardown takes a second
