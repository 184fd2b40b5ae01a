"""Reads a GraphDef into plain nodes, in an order that can be run, with nested calls inlined."""

import json
from typing import Any, Callable, Dict, Iterable, List, Optional, Tuple

import numpy as np
import tensorflow as tf
from tensorflow.python.framework import tensor_util

from portproof_shared.operations import CALLS, NARROW_INTEGERS, OVERFLOWING
from portproof_worker.notes import NOTE

Ref = Tuple[str, int]
_RENAMED = {
    "RefEnter": "Enter",
    "RefExit": "Exit",
    "RefIdentity": "Identity",
    "RefMerge": "Merge",
    "RefNextIteration": "NextIteration",
    "RefSwitch": "Switch",
}
# Of all the type attributes, only these change what an operation computes.
_RESULT_TYPES = ("DstT", "dtype", "out_type", "output_type", "out_idx", "element_dtype", "index_type", "Tout")


class OpNode:
    """One operation. `top` is true if it sits in the traced graph itself, under this name."""

    def __init__(self, name: str, op: str, inputs: List[Ref], attrs: Dict[str, Any]) -> None:
        self.name, self.op, self.inputs, self.attrs = name, op, inputs, attrs
        self.after: List[str] = []
        self.note: Dict[str, Any] = {}
        self.outputs = 1
        self.top = False


class GraphBody:
    """A graph or a function: `returns` may hold None for a gradient that doesn't flow."""

    def __init__(self, arguments: List[str], nodes: List[OpNode], returns: List[Any]) -> None:
        self.arguments, self.nodes, self.returns = arguments, nodes, returns


def as_array(value: Any) -> np.ndarray:
    """The twin computes 16-bit floats in float32."""
    array = np.asarray(value)
    return array.astype(np.float32) if array.dtype.name in ("float16", "bfloat16") else array


def ref_of(tensor: Any) -> Ref:
    return tensor.op.name, tensor.value_index


class GraphReader:
    def __init__(self, graph: Any) -> None:
        self._graph = graph
        self._definition = graph.as_graph_def()
        self._library = {function.signature.name: function for function in self._definition.library.function}
        self._signatures: Dict[str, Any] = {}

    def top(self, returns: List[Ref]) -> GraphBody:
        def locate(text: str) -> Ref:
            name, _, index = text.partition(":")
            return name, int(index or 0)

        nodes = [self._node(definition, locate) for definition in self._definition.node]
        for node in nodes:
            node.top = True
        return self._inlined(GraphBody([], _in_order(nodes), returns))

    def function(self, name: str) -> GraphBody:
        function = self._library[name]
        by_name = {definition.name: definition for definition in function.node_def}

        def locate(text: str) -> Ref:
            parts = text.split(":")
            if len(parts) == 1:
                return text, 0
            start = 0
            for argument, count in self._output_counts(by_name[parts[0]]):
                if argument == parts[1]:
                    break
                start += count
            return parts[0], start + int(parts[2] if len(parts) > 2 else 0)

        nodes = [self._node(definition, locate) for definition in function.node_def]
        returns = [locate(function.ret[output.name]) for output in function.signature.output_arg]
        arguments = [argument.name for argument in function.signature.input_arg]
        return self._inlined(GraphBody(arguments, _in_order(nodes), returns))

    def _signature(self, op: str) -> Any:
        if op in self._library:
            return self._library[op].signature
        if op not in self._signatures:
            look_up = getattr(self._graph, "op_def_for_type", None) or self._graph._get_op_def
            self._signatures[op] = look_up(op)
        return self._signatures[op]

    def _output_counts(self, definition: Any) -> Iterable[Tuple[str, int]]:
        for output in self._signature(definition.op).output_arg:
            if output.number_attr:
                yield output.name, definition.attr[output.number_attr].i
            elif output.type_list_attr:
                yield output.name, len(definition.attr[output.type_list_attr].list.type)
            else:
                yield output.name, 1

    def _node(self, definition: Any, locate: Callable[[str], Ref]) -> OpNode:
        attrs = {}
        for declared in self._signature(definition.op).attr:
            if declared.name in _RESULT_TYPES or "type" not in declared.type:
                given = declared.name in definition.attr
                attrs[declared.name] = _attribute(definition.attr[declared.name] if given else declared.default_value)
        if definition.op in OVERFLOWING and _attribute(definition.attr["T"]) in NARROW_INTEGERS:
            attrs["T"] = _attribute(definition.attr["T"])
        inputs = [locate(text) for text in definition.input if text[0] != "^"]
        node = OpNode(definition.name, _RENAMED.get(definition.op, definition.op), inputs, attrs)
        node.after = [text[1:] for text in definition.input if text[0] == "^"]
        node.outputs = sum(count for _, count in self._output_counts(definition))
        if NOTE in definition.attr:
            node.note = json.loads(definition.attr[NOTE].s.decode())
            node.op, node.inputs = node.note.get("stands_for", node.op), node.inputs[node.note.get("results", 0) :]
        return node

    def _inlined(self, body: GraphBody) -> GraphBody:
        nodes: List[OpNode] = []
        aliases: Dict[Ref, Ref] = {}
        for node in body.nodes:
            if node.op in CALLS or node.op in self._library:
                called = self.function(node.attrs["f"]["function"] if node.op in CALLS else node.op)
                nodes.extend(_moved_into(node, called, aliases))
            elif node.op == "IdentityN" and not node.note.get("backward"):
                aliases.update({(node.name, index): ref for index, ref in enumerate(node.inputs)})
            else:
                nodes.append(node)

        def resolve(ref: Ref) -> Ref:
            while ref in aliases:
                ref = aliases[ref]
            return ref

        for node in nodes:
            node.inputs = [resolve(ref) for ref in node.inputs]
        return GraphBody(body.arguments, nodes, [resolve(ref) for ref in body.returns])


def _moved_into(call: OpNode, called: GraphBody, aliases: Dict[Ref, Ref]) -> List[OpNode]:
    """The called function's nodes, renamed to stand where the call stood."""

    def inside(name: Optional[str]) -> Any:
        return name and "{}>{}".format(call.name, name)

    aliases.update({(inside(name), 0): ref for name, ref in zip(called.arguments, call.inputs)})
    aliases.update({(call.name, index): (inside(name), at) for index, (name, at) in enumerate(called.returns)})
    inherited: Dict[str, Any] = {key: call.note[key] for key in ("layer", "place") if key in call.note}
    for node in called.nodes:
        node.name = inside(node.name)
        node.inputs = [(inside(name), index) for name, index in node.inputs]
        node.after = [inside(name) for name in node.after] + call.after
        node.note = dict(inherited, **node.note)
        if node.note.get("backward"):
            node.note["backward"] = {part: list(map(inside, names)) for part, names in node.note["backward"].items()}
    return called.nodes


def _attribute(value: Any) -> Any:
    kind = value.WhichOneof("value")
    if kind == "list":
        items = value.list
        listed = list(items.i) + list(items.f) + list(items.b) + [text.decode("utf-8", "replace") for text in items.s]
        return listed + [{"function": function.name} for function in items.func]
    if kind == "s":
        return value.s.decode("utf-8", "replace")
    if kind == "type":
        return tf.as_dtype(value.type).base_dtype.name
    if kind == "func":
        return {"function": value.func.name}
    if kind == "shape":
        return None if value.shape.unknown_rank else [dimension.size for dimension in value.shape.dim]
    if kind == "tensor":
        dtype = tf.as_dtype(value.tensor.dtype)
        numeric = dtype.is_floating or dtype.is_integer or dtype.is_complex or dtype.is_bool
        return as_array(tensor_util.MakeNdarray(value.tensor)) if numeric else None
    return getattr(value, kind) if kind else None


def _in_order(nodes: List[OpNode]) -> List[OpNode]:
    """As made where that can be run. A TensorFlow 1 loop's results come after all that enters it."""
    by_name = {node.name: node for node in nodes}
    enters: Dict[str, List[str]] = {}
    for node in nodes:
        if node.op == "Enter":
            enters.setdefault(node.attrs["frame_name"], []).append(node.name)

    def earlier(node: OpNode) -> List[OpNode]:
        names = [name for name, _ in node.inputs] + node.after
        if node.op == "Exit":
            enter = node
            while enter.op != "Enter":
                enter = by_name[enter.inputs[0][0]]
            names += enters[enter.attrs["frame_name"]]
        found = [by_name[name] for name in names if name in by_name]
        return [source for source in found if source.op != "NextIteration"]

    ordered, seen = [], set()
    for root in nodes:
        stack = [] if root.name in seen else [(root, iter(earlier(root)))]
        seen.add(root.name)
        while stack:
            node, sources = stack[-1]
            source = next((source for source in sources if source.name not in seen), None)
            if source is None:
                ordered.append(stack.pop()[0])
            else:
                seen.add(source.name)
                stack.append((source, iter(earlier(source))))
    return ordered


def ancestors(operation: Any) -> List[Any]:
    """One of TensorFlow's operations, and all that it reads."""
    seen: Dict[Any, None] = {}
    stack = [operation]
    while stack:
        operation = stack.pop()
        if operation not in seen:
            seen[operation] = None
            stack.extend(tensor.op for tensor in operation.inputs)
    return list(seen)
