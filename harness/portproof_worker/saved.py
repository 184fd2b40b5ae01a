"""A saved model as a reference: each format becomes the functions that a reference.py would define."""

import collections
import importlib
import json
import os
import re
import zipfile
from typing import Any, Callable, Dict, List, Mapping, Optional, Set

import tensorflow as tf
from google.protobuf import message, text_format
from tensorflow.core.protobuf import saved_model_pb2

from portproof_shared.calling import Functions
from portproof_shared.errors import UserError
from portproof_worker.versions import tf1

_BATCH = 2
# Keras stores a lambda as marshalled bytecode, under one of these spellings.
_STORED_CODE = re.compile(
    r'__lambda__|function_type\\*":\s*\\*"lambda|output_shape_type\\*":\s*\\*"lambda|TorchModuleWrapper'
)
_REACHING_OUT = {"PyFunc", "PyFuncStateless", "EagerPyFunc", "WriteFile"}
# How a model was loaded, for `portproof init` to write out. "by" is "keras", "signature", "meta_graph" or "frozen".
Loading = Dict[str, Any]
_NO_OUTPUTS = {"Const", "NoOp", "Assert", "Placeholder", "PlaceholderWithDefault"}


def kind_of(path: str) -> str:
    """One of "keras", "h5", "saved_model", "graph" and "checkpoint". The content decides, where it can."""
    if os.path.isfile(os.path.join(path, "saved_model.pb")) or os.path.basename(path) == "saved_model.pb":
        return "saved_model"
    if not os.path.isfile(path):
        return "checkpoint"
    with open(path, "rb") as file:
        start = file.read(4)
    if start in (b"\x89HDF", b"PK\x03\x04"):
        return "h5" if start == b"\x89HDF" else "keras"
    suffix = os.path.splitext(path)[1].lower()
    if suffix in (".keras", ".h5", ".hdf5"):
        raise UserError("{} is no Keras file; it may be empty, or a Git LFS pointer.".format(path))
    return "graph" if suffix in (".pb", ".pbtxt") else "checkpoint"


def supply(functions: Functions, job: Dict[str, Any]) -> Loading:
    """Fill in the functions, and the job's inputs if it has none."""
    path = job["reference"]["saved"]
    kind = kind_of(path)
    with functions.running("Loading " + functions.label):
        if kind in ("keras", "h5"):
            return _supply_keras_file(functions, path, kind, job)
        if kind == "saved_model":
            return _supply_saved_model(functions, path if os.path.isdir(path) else os.path.dirname(path), job)
        if kind == "graph":
            return _supply_frozen_graph(functions, path, job)
    raise _only_weights(path)


def _only_weights(path: str) -> UserError:
    return UserError(
        "{0} holds weights but no model that can be called. Name the code that builds the model (`file.py:callable`) "
        "and add --checkpoint {0}; `portproof summary` lists what it holds.".format(os.path.basename(path))
    )


def _require_trust(path: str, job: Mapping[str, Any], what: str) -> None:
    if not job["trust_model_code"]:
        raise UserError(
            "Loading {} would run code stored in it ({}). If you trust the file, add --trust-model-code.".format(
                os.path.basename(path), what
            )
        )


def keras_file_header(path: str, kind: str) -> Any:
    """The version of Keras that wrote a file, and the model's configuration as text, or None."""
    if kind == "keras":
        with zipfile.ZipFile(path) as archive:
            if "config.json" not in archive.namelist():
                raise UserError("{} is a zip file, but no Keras model.".format(path))
            return json.loads(archive.read("metadata.json").decode())["keras_version"], archive.read(
                "config.json"
            ).decode()
    import h5py

    with h5py.File(path, "r") as file:
        found = [file.attrs.get(name) for name in ("keras_version", "model_config")]
    return [value.decode() if isinstance(value, bytes) else value for value in found]


def _supply_keras_file(functions: Functions, path: str, kind: str, job: Mapping[str, Any]) -> Loading:
    version, config = keras_file_header(path, kind)
    if config is None:
        raise _only_weights(path)
    # Parsed and written again, so that no escape in the JSON hides a name.
    if _STORED_CODE.search(json.dumps(json.loads(config))):
        _require_trust(path, job, "a Lambda layer")
    keras = _keras(3 if str(version).startswith("3") else 2)
    if keras is None:
        package = "keras" if str(version).startswith("3") else "tf-keras"
        raise UserError(
            "{} was written by Keras {}, which {} reads. Install that, or name an interpreter that has it with "
            "--reference-python.".format(os.path.basename(path), version, package)
        )
    unsafe = job["trust_model_code"] and (kind == "keras" or str(version).startswith("3"))
    return _supply_keras(functions, keras, path, {"safe_mode": False} if unsafe else {})


def _keras(major: int) -> Optional[Any]:
    for name in ("keras",) if major == 3 else ("tf_keras", "tensorflow.keras"):
        try:
            keras = importlib.import_module(name)
        except ImportError:
            continue
        if hasattr(keras, "ops") == (major == 3):
            return keras
    return None


def _supply_keras(functions: Functions, keras: Any, path: str, settings: Dict[str, Any]) -> Loading:
    settings["compile"] = tf.executing_eagerly()

    def build() -> Any:
        try:
            return keras.models.load_model(path, **settings)
        except (
            ValueError,
            TypeError,
        ) as error:  # a custom loss or an old optimizer need not keep the layers from loading
            settings["compile"] = False
            loading["uncompiled"] = str(error).partition("\n")[0][:200]
            return keras.models.load_model(path, **settings)

    functions.table["build"] = build
    package = "tensorflow.keras" if keras.__name__.startswith("tensorflow") else keras.__name__.partition(".")[0]
    loading = {"by": "keras", "package": package, "settings": settings}
    return loading


def _supply_saved_model(functions: Functions, folder: str, job: Dict[str, Any]) -> Loading:
    graphs = _parse(saved_model_pb2.SavedModel(), os.path.join(folder, "saved_model.pb")).meta_graphs
    if not graphs:
        raise UserError("{} holds no graph.".format(folder))
    meta = next((graph for graph in graphs if "serve" in graph.meta_info_def.tags), graphs[0])
    _refuse_reaching_out(meta.graph_def, folder, job)
    if tf.executing_eagerly() and _is_plain_keras(folder, job):
        return _supply_keras(functions, _keras(2), folder, {})
    names = sorted(name for name in meta.signature_def if not name.startswith("__"))
    key = "serving_default" if "serving_default" in names else names[0] if len(names) == 1 else None
    if key is None:
        raise UserError(
            "{} has no default signature (it has: {}). Load it in a reference.py with tf.saved_model.load, "
            "and call it in forward().".format(functions.label, ", ".join(names) or "none")
        )
    signature = meta.signature_def[key]
    declared = [(name, signature.inputs[name]) for name in sorted(signature.inputs)]
    order = _match_inputs([(name, info.dtype, info.tensor_shape) for name, info in declared], job)
    if hasattr(meta, "object_graph_def") and meta.HasField("object_graph_def") and tf.executing_eagerly():
        functions.table["build"] = lambda: tf.saved_model.load(folder, list(meta.meta_info_def.tags))
        functions.table["forward"] = lambda model, *inputs: _one_or_all(
            model.signatures[key](**dict(zip(order, inputs)))
        )
        return {"by": "signature", "signature": key, "inputs": order, "outputs": sorted(signature.outputs)}

    def network(*inputs: Any) -> Any:
        fed = {signature.inputs[name].name: tensor for name, tensor in zip(order, inputs)}
        tf1.train.import_meta_graph(meta, clear_devices=True, input_map=fed)
        graph = tf1.get_default_graph()
        outputs = {name: graph.get_tensor_by_name(info.name) for name, info in signature.outputs.items()}
        _forget_unused_variables(graph, list(outputs.values()))
        return _one_or_all(outputs)

    if os.path.isfile(os.path.join(folder, "variables", "variables.index")):
        job["checkpoint"] = job["checkpoint"] or folder
    _in_graph_mode(functions, network)
    return {
        "by": "meta_graph",
        "tags": list(meta.meta_info_def.tags),
        "inputs": [signature.inputs[name].name for name in order],
        "outputs": [signature.outputs[name].name for name in sorted(signature.outputs)],
    }


def _is_plain_keras(folder: str, job: Mapping[str, Any]) -> bool:
    """Keras 2 revives its own SavedModels with their layers and their training mode."""
    metadata = os.path.join(folder, "keras_metadata.pb")
    if not os.path.isfile(metadata):
        return False
    with open(metadata, "rb") as file:
        text = file.read().decode("utf-8", "replace")
    # With a Lambda layer, the signature still serves, and runs no stored Python.
    safe = job["trust_model_code"] or not (_STORED_CODE.search(text) or "\\u00" in text)
    return safe and '"InputLayer"' in text and _keras(2) is not None


def _supply_frozen_graph(functions: Functions, path: str, job: Dict[str, Any]) -> Loading:
    graph = _parse(tf1.GraphDef(), path)
    _refuse_reaching_out(graph, path, job)
    if any(node.op in ("Variable", "VariableV2", "VarHandleOp") for node in graph.node):
        raise UserError(
            "{} is not frozen: it has variables, but not their values. Freeze it, or import it in a reference.py "
            "and name its checkpoint in port.toml.".format(functions.label)
        )
    used = {name.lstrip("^").partition(":")[0] for node in graph.node for name in node.input}
    outputs = [node.name for node in graph.node if node.name not in used and node.op not in _NO_OUTPUTS]
    placeholders = [node for node in graph.node if node.op == "Placeholder" and node.name in used]
    # A scalar bool is the switch for training.
    switches = [
        node for node in placeholders if node.attr["dtype"].type == tf.bool and not node.attr["shape"].shape.dim
    ]
    declared = [(n.name, n.attr["dtype"].type, n.attr["shape"].shape) for n in placeholders if n not in switches]
    if not outputs or not declared:
        raise UserError("{} is no frozen graph with inputs and outputs.".format(functions.label))
    order = _match_inputs(declared, job)
    for node in graph.node:
        node.device = ""

    def network(*inputs: Any) -> Any:
        fed = dict(zip(order, inputs), **{node.name: tf.constant(False) for node in switches})
        results = tf.import_graph_def(graph, fed, [name + ":0" for name in outputs], name="")
        return _one_or_all(dict(zip(outputs, results)))

    _in_graph_mode(functions, network)
    return {
        "by": "frozen",
        "inputs": order,
        "outputs": [name + ":0" for name in sorted(outputs)],
        "switches": [node.name for node in switches],
    }


def _in_graph_mode(functions: Functions, network: Callable[..., Any]) -> None:
    if tf.executing_eagerly():
        tf1.disable_eager_execution()
    functions.table["build"] = lambda: network


def _parse(proto: Any, path: str) -> Any:
    with open(path, "rb") as file:
        data = file.read()
    try:
        text_format.Parse(data, proto) if path.endswith(".pbtxt") else proto.ParseFromString(data)
    except (message.DecodeError, text_format.ParseError, UnicodeDecodeError) as error:
        raise UserError("{} is truncated, or no {}.".format(path, type(proto).__name__)) from error
    return proto


def _refuse_reaching_out(graph: Any, path: str, job: Mapping[str, Any]) -> None:
    nodes = list(graph.node) + [node for function in graph.library.function for node in function.node_def]
    for operation in sorted(_REACHING_OUT.intersection(node.op for node in nodes)):
        _require_trust(path, job, "the operation " + operation)


def _match_inputs(declared: List[Any], job: Dict[str, Any]) -> List[str]:
    """The model's own names for the job's inputs, which come from `declared` (name, type, shape) if none is stated."""
    names = [name for name, _, _ in declared]
    job["inputs"] = job["inputs"] or [_spec(*item) for item in declared]
    stated = [spec["name"] for spec in job["inputs"]]
    if len(stated) != len(names):
        raise UserError("The saved model takes these inputs: {}. State each, or none.".format(", ".join(names)))
    return stated if set(stated) == set(names) else names


def _spec(name: str, type_number: int, shape: Any) -> Dict[str, Any]:
    dtype, sizes = tf.as_dtype(type_number), [dimension.size for dimension in shape.dim]
    if not (dtype.is_floating or dtype.is_integer or dtype.is_bool):
        raise UserError(
            "The saved model's input `{}` is a {}, and only numbers can be compared. Call the part of the model "
            "that takes numbers from a reference.py.".format(name, dtype.name)
        )
    if not sizes or any(size < 0 for size in sizes[1:]):
        known = ",".join(str(size) if size > 0 else "?" for size in sizes) or "?"
        raise UserError(
            "The saved model leaves the shape of `{0}` open ({1}). State it, as in --input {0}=2,32,32,3:{2}.".format(
                name, known, dtype.name
            )
        )
    span = [0, 256] if dtype == tf.uint8 else None
    shape = [sizes[0] if sizes[0] > 0 else _BATCH, *sizes[1:]]
    return {"name": name, "shape": shape, "dtype": dtype.name, "range": span, "file": None}


def _one_or_all(outputs: Mapping[str, Any]) -> Any:
    return next(iter(outputs.values())) if len(outputs) == 1 else collections.OrderedDict(sorted(outputs.items()))


def _forget_unused_variables(graph: Any, outputs: List[Any]) -> None:
    """A graph that was saved while training has its optimizer's variables too."""
    reached: Set[Any] = set()
    stack = [tensor.op for tensor in outputs]
    while stack:
        operation = stack.pop()
        if operation not in reached:
            reached.add(operation)
            stack.extend([tensor.op for tensor in operation.inputs] + list(operation.control_inputs))
    for key in (tf1.GraphKeys.GLOBAL_VARIABLES, tf1.GraphKeys.LOCAL_VARIABLES, tf1.GraphKeys.TRAINABLE_VARIABLES):
        variables = graph.get_collection_ref(key)
        variables[:] = [variable for variable in variables if variable.op in reached]
