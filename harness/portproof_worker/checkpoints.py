"""Finding a checkpoint, restoring it into a reference, and saying what it left out."""

import collections
import os
import re
from typing import Any, Dict, List, Mapping, Optional, Sequence

import numpy as np
import tensorflow as tf
from tensorflow.python.lib.io import file_io

from portproof_shared.errors import UserError
from portproof_shared.probes import abridged
from portproof_worker.origins import is_plain
from portproof_worker.versions import keras_package, tf1

OBJECT_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"
AVERAGE = "/ExponentialMovingAverage"
KERAS_SUFFIXES = (".h5", ".hdf5", ".keras")
_PART = re.compile(r"\.(index|meta|data-\d+-of-\d+)$")
_MODEL_KEYS = ("model", "net", "network", "module")
_OTHER_KEYS = re.compile(r"optim|^opt$|_opt$|step|epoch|counter|iterator|signatures|ema|average")


def find_prefix(path: str) -> str:
    """A checkpoint's prefix, given that, its folder or any one of its files."""
    if os.path.basename(path) == "checkpoint" and os.path.isfile(path):
        path = os.path.dirname(path)
    if file_io.file_exists(path + ".index"):
        return path
    if os.path.isdir(path):
        return _newest_in(path)
    prefix = _PART.sub("", path)
    if file_io.file_exists(prefix + ".index") or os.path.isfile(prefix):  # the latter: the old one-file format
        return prefix
    missing = prefix + ".index" if os.path.isfile(path) else path
    raise UserError("There is no checkpoint {}. Name its prefix, its folder or one of its files.".format(missing))


def _newest_in(folder: str) -> str:
    names = sorted(file_io.list_directory(folder))
    if "saved_model.pb" in names:
        return find_prefix(os.path.join(folder, "variables", "variables"))
    prefixes = [name[: -len(".index")] for name in names if name.endswith(".index")]
    prefixes += [name for name in names if re.search(r"\.ckpt(-\d+)?$", name) and name not in prefixes]
    # Only the base name is of use: the rest is often a path on the author's machine.
    state = tf.train.get_checkpoint_state(folder)
    stated = re.split(r"[\\/]", state.model_checkpoint_path)[-1] if state else ""
    if stated in prefixes or len(prefixes) == 1:
        return os.path.join(folder, stated if stated in prefixes else prefixes[0])
    if not prefixes:
        raise UserError("There is no checkpoint in the folder {}.".format(folder))
    raise UserError("{} holds several checkpoints ({}). Name one of them.".format(folder, some(prefixes)))


class CheckpointReader:
    """A TensorFlow checkpoint's arrays, by key."""

    def __init__(self, path: str) -> None:
        self.prefix = find_prefix(path)
        self._reader = self._guarded(tf1.train.NewCheckpointReader, self.prefix)
        self.shapes = {key: tuple(shape) for key, shape in self._reader.get_variable_to_shape_map().items()}

    def get(self, key: str) -> Any:
        return self._guarded(self._reader.get_tensor, key)

    def object_graph(self) -> Optional[Any]:
        """How the objects were nested, unless the checkpoint goes by variables' names."""
        if OBJECT_GRAPH not in self.shapes:
            return None
        try:
            from tensorflow.core.protobuf.trackable_object_graph_pb2 import TrackableObjectGraph as Graph
        except ImportError:
            from tensorflow.core.protobuf.checkpointable_object_graph_pb2 import CheckpointableObjectGraph as Graph
        return Graph.FromString(self.get(OBJECT_GRAPH))

    def keys_by_name(self) -> Dict[str, str]:
        """The key of each variable whose own name is known and unique."""
        graph = self.object_graph()
        if graph is None:
            return {key: key for key in self.shapes}
        pairs = [(item.full_name, item.checkpoint_key) for node in graph.nodes for item in node.attributes]
        counts = collections.Counter(name for name, _ in pairs)
        return {name: key for name, key in pairs if counts[name] == 1 and key in self.shapes}

    def _guarded(self, function: Any, argument: str) -> Any:
        try:
            return function(argument)
        except (tf.errors.OpError, ValueError, IndexError, RuntimeError) as error:
            problem = str(error).strip().splitlines()[0]
            raise UserError("Can't read the checkpoint {}: {}".format(self.prefix, problem)) from error


class Checkpoint:
    """The checkpoint that port.toml names. In graph mode it is restored bit by bit, as variables appear."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._label = os.path.basename(path)
        self.reader = None if path.lower().endswith(KERAS_SUFFIXES) else CheckpointReader(path)
        self._restored: List[str] = []
        self._missed: List[str] = []
        self._averaged: List[str] = []
        self.initial: Dict[str, np.ndarray] = {}  # by variable, some of what its initialiser gave

    def keep_initial(self, name: str, value: np.ndarray, is_random: bool) -> None:
        """Call before `restore`. A value that build() loaded itself is no initialiser's."""
        if value.size and value.dtype.kind == "f" and (is_random or is_plain(value)):
            self.initial[name] = abridged(value)

    def restore(self, variables: Mapping[str, Any], model: Any = None, session: Any = None) -> List[str]:
        """Returns the names of the variables that got a value. Give `session` in graph mode."""
        if self.reader is None:
            restored = self._load_keras(variables, model)
        else:
            by_object = session is None and self.reader.object_graph() is not None
            restored = self._by_object(self.reader, variables, model) if by_object else []
            restored = restored or self._by_name(self.reader, variables, session)
        self._restored += restored
        self._missed += [name for name in variables if name not in restored and "float" in str(variables[name].dtype)]
        return restored

    def remarks(self) -> List[str]:
        """What the user should know, once all variables have been seen. Raises if nothing was restored."""
        if not self._restored:
            held = sorted(set(self.reader.shapes) - {OBJECT_GRAPH}) if self.reader else []
            raise UserError(
                "The checkpoint {} is of another model: it has none of the reference's variables ({}). "
                "It holds {}.".format(self._label, some(self._missed), some(held))
            )
        remarks = []
        if self._missed:
            remarks.append(
                "The checkpoint {} did not restore {} of the reference's {} variables, which keep their initial "
                "values: {}.".format(
                    self._label, len(self._missed), len(self._missed + self._restored), some(self._missed, 10)
                )
            )
        if self._averaged:
            remarks.append(
                "The checkpoint {} holds moving averages ({}) beside the raw weights. The raw weights were "
                "restored; published results often use the averages, which `export --averaged` writes.".format(
                    self._label, some(self._averaged)
                )
            )
        return remarks

    def _by_name(self, reader: CheckpointReader, variables: Mapping[str, Any], session: Any) -> List[str]:
        keys = reader.keys_by_name()
        restored = []
        for name, variable in variables.items():
            spellings = (name, getattr(variable, "path", ""), variable.name.partition(":")[0])
            key = next((keys[spelling] for spelling in spellings if spelling in keys), None)
            if key is None:
                continue
            shape = tuple(int(size) for size in variable.shape)
            if reader.shapes[key] != shape:
                raise self._mismatch("{} has shape {} there and {} here".format(name, reader.shapes[key], shape))
            value = np.asarray(reader.get(key))
            if session is None:
                variable.assign(tf.cast(value, variable.dtype))
            else:
                session.run(variable.initializer, {variable.initializer.inputs[1]: value})
            restored.append(name)
            if key + AVERAGE in reader.shapes and key + AVERAGE not in variables:
                self._averaged.append(key + AVERAGE)
        return restored

    def _by_object(self, reader: CheckpointReader, variables: Mapping[str, Any], model: Any) -> List[str]:
        children = [child.local_name for child in reader.object_graph().nodes[0].children]  # type: ignore[union-attr]
        self._averaged += [child for child in children if re.search(r"(^|_)ema($|_)|average", child)]
        for root in self._roots(model, children):
            try:
                status = root.read(reader.prefix).expect_partial()
            except (ValueError, tf.errors.OpError) as error:
                raise self._mismatch(str(error).strip().splitlines()[0]) from error
            reached = {id(thing) for thing in status._checkpoint.object_by_proto_id.values()}
            restored = [
                name
                for name, variable in variables.items()
                if not reached.isdisjoint(map(id, (variable, vars(variable).get("_value", variable))))
            ]
            if restored:
                return restored
        return []

    def _roots(self, model: Any, children: List[str]) -> List[Any]:
        """The ways in which the model may have been saved: by itself, or as an attribute of a tf.train.Checkpoint."""
        if isinstance(model, dict) and not set(model).isdisjoint(children):
            return [tf.train.Checkpoint(**{key: model[key] for key in children if key in model})]
        if not isinstance(model, (list, dict)) and not hasattr(model, "_maybe_initialize_trackable"):
            return []
        keys = [key for key in _MODEL_KEYS if key in children]
        keys = keys or [key for key in children if not _OTHER_KEYS.search(key)]
        alone = [] if isinstance(model, (list, dict)) else [tf.train.Checkpoint(root=model)]
        return alone + ([tf.train.Checkpoint(**{keys[0]: model})] if len(keys) == 1 else [])

    def _load_keras(self, variables: Mapping[str, Any], model: Any) -> List[str]:
        if not os.path.isfile(self._path):
            raise UserError("There is no checkpoint {}.".format(self._path))
        if not keras_package(model):
            raise UserError("{} holds Keras weights, but build() returns no Keras model.".format(self._label))
        try:
            model.load_weights(self._path)
        except (ValueError, KeyError, OSError, tf.errors.OpError) as error:
            raise self._mismatch(" ".join(str(error).split())[:400]) from error
        return list(variables)

    def _mismatch(self, detail: str) -> UserError:
        return UserError(
            "The checkpoint {} is of another model, or damaged: {}. Check `checkpoint` under [reference], "
            "and the sizes that build() uses.".format(self._label, detail.rstrip("."))
        )


def some(names: Sequence[str], shown: int = 3) -> str:
    more = " and {} more".format(len(names) - shown) if len(names) > shown else ""
    return (", ".join(names[:shown]) or "none") + more
