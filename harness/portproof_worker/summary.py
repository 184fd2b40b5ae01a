"""The layers and variables of a reference or a checkpoint, as plain data for `portproof summary`."""

import collections
import os
import re
from typing import Any, Dict, Iterator, List, Mapping, Optional, Set, Tuple

import numpy as np

from portproof_shared.errors import UserError


def variable_row(name: str, value: Any, trainable: Optional[bool]) -> Dict[str, Any]:
    """Also describes the port's tensors, so that both sides are measured alike."""
    value = np.asarray(value)
    numeric = value.size and value.dtype.kind not in "OSU"
    elements = value.astype(np.float64) if numeric else None
    return {
        "name": name,
        "shape": list(value.shape),
        "trainable": trainable,
        "mean": None if elements is None else float(elements.mean()),
        "deviation": None if elements is None else float(elements.std()),
    }


def of_side(side: Any) -> Dict[str, Any]:
    traced = side.traced("eval", side.batch())
    parameters: Any = collections.Counter()
    for info in side.weights.values():
        parameters[info.layer] += int(np.prod(info.shape))
    return {
        "framework": side.framework,
        "inputs": side.input_specs,
        "layers": [dict(row, parameters=parameters[row["name"]]) for row in _layers(side, traced)],
        "variables": [
            variable_row(name, side.get_weights([name])[name], info.trainable) for name, info in side.weights.items()
        ],
    }


def _layers(side: Any, traced: Any) -> List[Dict[str, Any]]:
    """A layer's output is that of its last operation on the way from the inputs."""
    rows: Dict[str, Dict[str, Any]] = collections.OrderedDict()
    live: Set[str] = set()
    for node in traced.exported.body.nodes:
        if node.op == "Input" or (node.op != "Shape" and any(name in live for name, _ in node.inputs)):
            live.add(node.name)
        if node.name not in live or node.op == "Input":
            continue
        name = side.layer_of(node) or node.name
        kind = side.layer_kind(node)
        row = rows.setdefault(name, {"name": name, "kind": kind or node.op, "shape": None})
        # An operation inside a nested call has the shape of that call.
        outputs = side.notes.top.get_operation_by_name(node.name.partition(">")[0]).outputs
        if outputs and outputs[0].shape.ndims is not None and (node.top or kind):
            row["shape"] = outputs[0].shape.as_list()
    return list(rows.values())


def of_checkpoint(job: Mapping[str, Any]) -> Optional[Dict[str, Any]]:
    """None unless the reference is a file of weights with no model."""
    path = job["reference"]["saved"]
    if not path:
        return None
    from portproof_worker import checkpoints, saved

    kind = saved.kind_of(path)
    if kind == "h5" and saved.keras_file_header(path, kind)[1] is None:
        rows = [variable_row(name, value, None) for name, value in _h5_arrays(path)]
        return {"framework": "Keras weights", "inputs": [], "layers": [], "variables": rows}
    if kind != "checkpoint":
        return None
    reader = checkpoints.CheckpointReader(path)
    keys = sorted(set(reader.shapes) - {checkpoints.OBJECT_GRAPH}, key=_natural)
    rows = [variable_row(key.replace("/.ATTRIBUTES/VARIABLE_VALUE", ""), reader.get(key), None) for key in keys]
    averages = [key for key in keys if key.endswith(checkpoints.AVERAGE) and key[: -len(checkpoints.AVERAGE)] in keys]
    remark = "It holds moving averages beside raw weights: {}.".format(checkpoints.some(averages))
    return {
        "framework": "TensorFlow checkpoint " + os.path.basename(reader.prefix),
        "inputs": [],
        "layers": [],
        "variables": rows,
        "remarks": [remark] if averages else [],
    }


def _h5_arrays(path: str) -> Iterator[Tuple[str, Any]]:
    import h5py

    names: List[str] = []
    try:
        with h5py.File(path, "r") as file:
            file.visit(names.append)
            for name in sorted(names, key=_natural):
                if isinstance(file[name], h5py.Dataset):
                    yield name, file[name][()]
    except OSError as error:
        raise UserError("Can't read {}: {}".format(path, error)) from error


def _natural(name: str) -> List[Any]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", name))]
