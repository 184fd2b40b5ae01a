"""Writes an exported graph into the trace, as JSON with its larger constants beside it."""

import hashlib
import linecache
from typing import Any, Dict, List

import numpy as np

from portproof_shared.ownership import short_name
from portproof_shared.tracefile import TraceWriter
from portproof_worker.export import Exported
from portproof_worker.nodes import GraphBody, OpNode
from portproof_worker.side import Side

_INLINE_ELEMENTS = 16


def store_graph(writer: TraceWriter, name: str, exported: Exported, side: Side) -> None:
    def constant(value: Any) -> Any:
        if not isinstance(value, np.ndarray):
            return value
        if value.size <= _INLINE_ELEMENTS and value.dtype.kind in "biuf":
            return {"cells": value.reshape(-1).tolist(), "dtype": value.dtype.name, "shape": value.shape}
        key = "constant/{}{}/{}".format(value.dtype.name, value.shape, hashlib.sha1(value.tobytes()).hexdigest())
        if not writer.has_array(key):
            writer.add_array(key, value)
        return {"array": key}

    def place(file: str, line: int) -> List[Any]:
        """With its text, since the trace may be read where the file is not."""
        text = linecache.getline(file, line).strip()
        return [short_name(file, side.functions.surroundings.folder), line, False, text]

    def stored(node: OpNode) -> Dict[str, Any]:
        attrs = dict(node.attrs)
        if node.op == "Variable" and attrs["name"] not in side.weights:
            value = side.read(attrs["name"])
            attrs["value"] = value if value.dtype.kind in "biufc" else None
        entry = {
            "name": node.name,
            "op": node.op,
            "inputs": node.inputs,
            "after": node.after,
            "attrs": {key: constant(value) for key, value in attrs.items()},
            "outputs": node.outputs,
            "layer": side.layer_of(node),
            "place": "place" in node.note and place(*node.note["place"]),
            "tap": node.note.get("tap"),
            "tapped": node.note.get("tapped"),
        }
        return {key: value for key, value in entry.items() if value}

    def body(of: GraphBody) -> Dict[str, Any]:
        return {"arguments": of.arguments, "nodes": [stored(node) for node in of.nodes], "returns": of.returns}

    functions = {function: body(inner) for function, inner in exported.functions.items()}
    trainable = [weight for weight, info in side.weights.items() if info.trainable and weight in exported.written]
    graph = {"paths": exported.paths, "body": body(exported.body), "functions": functions, "trainable": trainable}
    writer.put("graph/" + name, graph)
