"""A script's own graph: its dataflow, and copies of its parts in a fresh graph."""

import json
from typing import Any, Container, Dict, Iterable, List, Mapping, NamedTuple, Optional, Sequence, Set, Tuple

import numpy as np
from tensorflow.core.protobuf import meta_graph_pb2
from tensorflow.python.framework import meta_graph, ops
from tensorflow.python.ops import gen_random_ops

from portproof_shared.scripts import flow
from portproof_shared.scripts.flow import Op, Value
from portproof_shared.scripts.watch import Watch
from portproof_worker.notes import NOTE, Notes
from portproof_worker.scripts import operations
from portproof_worker.versions import tf1

VARIABLES = frozenset(["VariableV2", "Variable", "VarHandleOp"])
_SOURCES = ("Placeholder", "Iterator", "Queue", "PyFunc", "EagerPyFunc", "Unstage", "MultiDeviceIterator")
_PIVOTS = ("_pivot", "_pred", "_pivot_for_pred", "_pivot_for_body", "_maximum_iterations")  # that a context names
_SAMPLERS = {
    "RandomUniform": "random_uniform",
    "RandomStandardNormal": "random_standard_normal",
    "TruncatedNormal": "truncated_normal",
}
_REAL_SAMPLERS = {kind: getattr(gen_random_ops, name) for kind, name in _SAMPLERS.items()}
_CARRIERS = frozenset(["Identity", "ReadVariableOp", "Switch", "RefSwitch", "Enter", "RefEnter"])

Recipe = NamedTuple("Recipe", [("operation", Any), ("frames", Any)])


class ScriptNotes(Notes):
    """A script makes its own graphs. The functions of its input pipeline are no part of the model."""

    def _annotate(self, operation: Any, **given: Any) -> None:
        graph = operation.graph
        if not graph.building_function:
            self.top = graph
        elif not getattr(graph, "is_control_flow_graph", False) or ops.executing_eagerly_outside_functions():
            return
        super()._annotate(operation, **given)


class GraphFlow:
    def __init__(self, watch: Watch) -> None:
        self.frames: Dict[Any, Any] = {}
        self.backward: List[Tuple[Any, range]] = []  # the numbers of the operations that gradients are made of
        self._watch = watch
        self._made: Dict[Any, List[Value]] = {}
        self.variables: Dict[str, Value] = {}  # by name, since an Estimator validates in another graph

    def value(self, tensor: Any, fed: Mapping[Any, Any]) -> Value:
        new, stack = set(), [tensor.op]
        while stack:
            operation = stack.pop()
            if operation not in new and operation not in self._made:
                new.add(operation)
                stack += [each.op for each in _reads(operation)]
        # In the order in which the script wrote them, which tells its inputs apart where nothing else does.
        stack = sorted(new, key=lambda operation: -operation._id)
        while stack:
            waiting = [each.op for each in _reads(stack[-1]) if each.op not in self._made]
            if waiting:
                stack.extend(waiting)
            elif stack[-1] in self._made:
                stack.pop()
            else:
                self._made[stack[-1]] = self._convert(stack[-1], fed)
        return self._made[tensor.op][tensor.value_index]

    def _convert(self, operation: Any, fed: Mapping[Any, Any]) -> List[Value]:
        if operation.type in VARIABLES:
            return [self._variable(operation)]
        outputs = [operations.described(tensor) for tensor in operation.outputs]
        reads = [self._made[each.op][each.value_index] for each in _reads(operation)]
        if operation.type == "TensorArrayScatterV3":  # what a recurrent layer reads its steps from
            outputs = [(reads[0].shape, reads[0].dtype)]
        if reads or _is_random(operation):
            values = flow.results(self._op(operation, reads), outputs)
        else:
            values = [Value(*each) for each in outputs]
        for value, tensor in zip(values, operation.outputs):
            value.content = tensor
            value.held = value.held or (value.op is None and not operation.type.startswith(_SOURCES))
            if tensor.shape.ndims is None and tensor in fed:
                value.shape = np.shape(fed[tensor])
        return values

    def _op(self, operation: Any, reads: List[Value]) -> Op:
        is_table = bool(reads) and variable_behind(_reads(operation)[0].op) is not None
        kind = operations.kind_of(operation.type, is_table)
        if operation.type == "TensorArrayScatterV3":
            kind = flow.VIEW
        op = Op(kind, reads, reads, Recipe(operation, _frames(operation)))
        op.in_backward = any(graph is operation.graph and operation._id in made for graph, made in self.backward)
        return op

    def _variable(self, operation: Any) -> Value:
        if operation.name not in self.variables:
            trainable = {each.op.name for each in operation.graph.get_collection(tf1.GraphKeys.TRAINABLE_VARIABLES)}
            shape = [dimension.size for dimension in operation.get_attr("shape").dim]
            dtype = "float" if operation.get_attr("dtype").is_floating else "int"
            self.variables[operation.name] = self._watch.weight(
                shape, dtype, operation.name, operation.name in trainable
            )
        return self.variables[operation.name]


def _is_random(operation: Any) -> bool:
    return operations.kind_of(operation.type, False) == flow.RANDOM and "Queue" not in operation.type


def _reads(operation: Any) -> List[Any]:
    """The tensors whose values an operation depends on. A loop counts as one operation."""
    if operation.type.startswith(_SOURCES) or operation.type in operations.OF_SHAPE or _is_random(operation):
        return []
    if operation.type in ("Exit", "RefExit"):
        entries = _Entries(operation)
        return [op.inputs[0] for op in sorted(awaited([operation], entries), key=lambda op: op._id) if op in entries]
    if operation.type == "TensorArrayScatterV3":
        return [operation.inputs[2]]
    named = operations.arguments(operation.op_def, len(operation.inputs), operation.get_attr)
    return [operation.inputs[at] for at in operations.operand_positions(named)]


class _Entries:
    """The operations that enter the loop which an Exit leaves."""

    def __init__(self, exit: Any) -> None:
        enter = exit
        while enter.type not in ("Enter", "RefEnter"):
            enter = enter.inputs[0].op
        self._frame = enter.get_attr("frame_name")

    def __contains__(self, operation: Any) -> bool:
        return operation.type in ("Enter", "RefEnter") and operation.get_attr("frame_name") == self._frame


def _frames(operation: Any) -> Any:
    """In the form of portproof_shared.scripts.frames, as far as `located` needs it."""
    attributes = operation.node_def.attr
    place = json.loads(attributes[NOTE].s.decode()).get("place") if NOTE in attributes else None
    return ((_Code(place[0]), 0, place[1]),) if place else ()


_Code = NamedTuple("_Code", [("co_filename", str)])


def awaited(roots: Iterable[Any], stops: Container[Any] = ()) -> Set[Any]:
    """The operations that running these would run, as far back as the stops."""
    seen, stack = set(), list(roots)
    while stack:
        operation = stack.pop()
        if operation not in seen:
            seen.add(operation)
            if operation not in stops:
                stack += [tensor.op for tensor in operation.inputs] + list(operation.control_inputs)
    return seen


def variable_behind(operation: Any) -> Optional[Any]:
    while operation.type in _CARRIERS:
        operation = operation.inputs[0].op
    return operation if operation.type in VARIABLES else None


def copied(roots: Sequence[Any], replace: Any, scope: str) -> List[Any]:
    """Copy what makes these tensors into the default graph. `replace(tensor)` gives one's substitute there, or None."""
    substitutes: Dict[str, Any] = {}
    names: Dict[str, str] = {}
    kept: Dict[Any, Any] = {}
    stack = [getattr(root, "op", root) for root in roots if replace(root) is None]
    definition = tf1.GraphDef()
    while stack:
        operation = stack.pop()
        if operation in kept:
            continue
        node = kept[operation] = definition.node.add()
        node.CopyFrom(operation.node_def)
        node.device = ""
        node.attr.pop("_class", None)
        del node.input[:]
        for tensor in operation.inputs:
            if tensor.name not in names:
                substitute = replace(tensor)
                names[tensor.name] = tensor.name if substitute is None else "given_{}:0".format(len(substitutes))
                if substitute is not None:
                    substitutes[names[tensor.name]] = substitute
                    stub = definition.node.add(name=names[tensor.name][:-2], op="Placeholder")
                    stub.attr["dtype"].type = tensor.dtype.base_dtype.as_datatype_enum
            node.input.append(names[tensor.name])
            stack += [tensor.op] * (names[tensor.name] == tensor.name)
        context = operation._get_control_flow_context()
        stack += [each.op for each in (getattr(context, name, None) for name in _PIVOTS) if each is not None]
        # A loop's gradient needs every result of it, used or not; but not those that an earlier gradient has added.
        stack += [each.op for each in getattr(context, "loop_exits", ()) if "gradients" not in each.name]
        if "_output_shapes" not in node.attr:
            node.attr["_output_shapes"].list.shape.extend(each.shape.as_proto() for each in operation.outputs)
        for earlier in operation.control_inputs:
            if all(replace(tensor) is None for tensor in earlier.outputs):
                node.input.append("^" + earlier.name)
                stack.append(earlier)
    if kept:
        _import(roots[0].graph, definition, {op.name for op in kept}, substitutes, scope)
    graph = tf1.get_default_graph()
    for operation in (each for each in kept if each.type in _SAMPLERS):
        _sample_again(graph.get_operation_by_name(scope + "/" + operation.name))
    return [
        graph.as_graph_element(scope + "/" + root.name) if replace(root) is None else replace(root) for root in roots
    ]


def _sample_again(operation: Any) -> None:
    """Where a check has put fixed samples in the place of TensorFlow's function, a copied operation must use them."""
    sample, graph = getattr(gen_random_ops, _SAMPLERS[operation.type]), operation.graph
    if sample is _REAL_SAMPLERS[operation.type]:
        return
    result, outer = operation.outputs[0], graph._get_control_flow_context()
    readers = result.consumers()
    graph._set_control_flow_context(operation._get_control_flow_context())
    try:
        fixed = sample(operation.inputs[0], result.dtype)
    finally:
        graph._set_control_flow_context(outer)
    for reader in readers:
        for at in [at for at, each in enumerate(reader.inputs) if each is result]:
            reader._update_input(at, fixed)


def _import(source: Any, definition: Any, names: Set[str], substitutes: Dict[str, Any], scope: str) -> None:
    """With the loops and conditions that the operations belong to, without which they would have no gradient."""
    definition.versions.CopyFrom(source.graph_def_versions)
    for function in source._functions.values():
        definition.library.function.extend([getattr(function, "cached_definition", None) or function.definition])
    packed = meta_graph_pb2.MetaGraphDef(graph_def=definition)
    for key in (tf1.GraphKeys.COND_CONTEXT, tf1.GraphKeys.WHILE_CONTEXT):
        for context in source.get_collection(key):
            proto = context.to_proto()
            if context.outer_context is None and _trimmed(proto, names):
                packed.collection_def[key].bytes_list.value.append(proto.SerializeToString())
    meta_graph.import_scoped_meta_graph(packed, import_scope=scope, input_map=substitutes or None)


def _trimmed(proto: Any, names: Set[str]) -> bool:
    """Leave out of a context all that was not copied. False if nothing of it is left."""

    def is_kept(name: str) -> bool:
        return name.partition(":")[0] in names

    lists = [proto.values_def.values] + [getattr(proto, key, []) for key in ("loop_exit_names", "loop_enter_names")]
    for values in lists:
        values[:] = list(filter(is_kept, values))
    outside = proto.values_def.external_values
    for name in [name for name in outside if not is_kept(name) or not is_kept(outside[name])]:
        del outside[name]
    for at, nested in reversed(list(enumerate(proto.nested_contexts))):
        if not _trimmed(getattr(nested, nested.WhichOneof("ctxt")), names):
            del proto.nested_contexts[at]
    return bool(proto.values_def.values)
