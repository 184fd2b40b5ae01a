"""The evaluation pass as one graph with its weights as constants, and what it computes: the start of `convert`."""

import collections
from typing import Any, Dict, List, Tuple

import numpy as np
import tensorflow as tf

from portproof_shared.errors import UserError
from portproof_shared.tracefile import TraceWriter
from portproof_worker.side import Batch, Side
from portproof_worker.versions import tf1

Names = Dict[str, str]  # an input's name or an output's path -> its tensor in the graph
Shapes = Dict[str, Tuple[Any, ...]]


def record(side: Side, writer: TraceWriter) -> None:
    names = [spec["name"] for spec in side.input_specs]
    batches = [{name: side.batch(index)[name] for name in names} for index in range(2)]
    freeze = _in_graph_mode if side.graph_mode else _eagerly
    larger = _one_sample_more(*batches)
    frozen = None
    if larger and side.traced_if_possible("eval", larger):
        try:
            frozen = freeze(side, batches[0], {name: (None, *value.shape[1:]) for name, value in larger.items()})
            batches.append(larger)
        except UserError:
            pass  # it needs a batch size that it can read as a number
    graph, inputs, outputs = frozen or freeze(side, batches[0], {name: batches[0][name].shape for name in names})

    writer.add_array("graph", np.frombuffer(graph.SerializeToString(), np.uint8))
    for index, batch in enumerate(batches):
        with side.preserved():
            results = side.run("eval", batch)
        for group, values in (("inputs", batch), ("outputs", results)):
            for name, value in values.items():
                writer.add_array("{}/{}/{}".format(group, index, name), value)
    writer.put(
        "frozen",
        {
            "framework": side.framework,
            "specs": side.input_specs,
            "inputs": list(inputs.items()),
            "outputs": list(outputs.items()),
            "batches": len(batches),
        },
    )


def _one_sample_more(first: Batch, second: Batch) -> Dict[str, np.ndarray]:
    """Empty if the inputs have no batch axis in common."""
    sizes = {value.shape[:1] for value in first.values()}
    if len(sizes) > 1 or () in sizes:
        return {}
    return {name: np.concatenate([second[name], first[name][:1]]) for name in first}


def _eagerly(side: Any, batch: Batch, shapes: Shapes) -> Tuple[Any, Names, Names]:
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    paths: List[str] = []

    def forward(*tensors: Any) -> Any:
        outputs = side.forward(dict(zip(batch, tensors)), False)
        paths[:] = outputs
        return list(outputs.values())

    specs = [tf.TensorSpec(shapes[name], value.dtype) for name, value in batch.items()]
    function = tf.function(forward, autograph=False).get_concrete_function(*specs)
    frozen = convert_variables_to_constants_v2(function, lower_control_flow=False, aggressive_inlining=True)
    graph = frozen.graph.as_graph_def(add_shapes=True)
    return graph, _names(zip(batch, frozen.inputs)), _names(zip(paths, frozen.outputs))


def _in_graph_mode(side: Any, batch: Batch, shapes: Shapes) -> Tuple[Any, Names, Names]:
    with side.use({}) as use:
        use.tensors.update((name, tf1.placeholder(value.dtype, shapes[name])) for name, value in batch.items())
        outputs = side.forward_of(use.model, use.tensors, False)
        outputs = _names((path, tf.identity(tensor)) for path, tensor in outputs.items())
        inputs = _names(use.tensors.items())
        use.tensors.clear()  # start() would feed them, and can't with an open batch size
        side.start(use)
        kept = [name.partition(":")[0] for name in (*inputs.values(), *outputs.values())]
        graph = use.session.graph.as_graph_def(add_shapes=True)
        return tf1.graph_util.convert_variables_to_constants(use.session, graph, kept), inputs, outputs


def _names(tensors: Any) -> Names:
    return collections.OrderedDict((key, tensor.name) for key, tensor in tensors)
