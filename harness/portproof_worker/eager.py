"""A reference that runs eagerly: Keras 2 or 3, tf.Module, plain functions. Each pass is one tf.function."""

import collections
import contextlib
import itertools
from typing import Any, Callable, Dict, Iterable, Iterator, List, Mapping, Optional, Set, Tuple

import numpy as np
import tensorflow as tf

from portproof_shared.calling import Functions
from portproof_shared.errors import UserError
from portproof_worker import compiled, taps
from portproof_worker.export import Exported
from portproof_worker.naming import Named, Names, identity
from portproof_worker.nodes import as_array
from portproof_worker.origins import Origins
from portproof_worker.places import noting_constructors
from portproof_worker.side import Batch, Fetches, Pass, Side, WeightInfo, split_build, takes_training
from portproof_worker.traceable import (
    attributes_kept,
    in_training_mode,
    sizes_as_numbers,
    with_autograph,
    without_gpu_twins,
)
from portproof_worker.versions import framework_name, keras_package, tf1

# What a trace is tried with, in turn, when plain tracing fails on code that runs eagerly.
_AIDS = ("none", "sizes", "autograph")
_UNTRACEABLE = (
    "The reference runs eagerly, but TensorFlow can't trace it into a graph, and portproof reads the graph. Keep "
    "tensors as tensors on the way from inputs to outputs: replace .numpy(), float() and NumPy calls with tf "
    "operations (or wrap them in tf.numpy_function).\n"
)


class EagerSide(Side):
    def __init__(self, functions: Functions, job: Mapping[str, Any]) -> None:
        super().__init__(functions, job)
        self.variables: Dict[str, Any] = collections.OrderedDict()
        self._names = Names()
        self._origins = Origins()
        self._owned: Set[str] = set()
        self._raw: Dict[str, Any] = {}
        self._at_creation: Dict[int, Any] = {}
        self._aid = _AIDS[0]
        with self._origins.watching(), without_gpu_twins(), noting_constructors():
            self.model, self.optimizer, self.scheduler = split_build(functions.call("build"), functions.label)
        self.input_specs = self.input_specs or compiled.input_specs(self.model)
        self._require_inputs()
        has_forward = functions.has("forward")
        self._is_told = functions.takes("forward", "training") if has_forward else takes_training(self.model)
        if self.optimizer is None and compiled.is_compiled(self.model):
            self.optimizer = self.model.optimizer
        self._adopt_compiled_loss(self.model)
        self._own(self.model)
        # A functional model has all its weights already.
        if has_forward or not compiled.declared_inputs(self.model):
            self._warm_up("eval", self.batch())
        self._own(self.model)
        if self.checkpoint:
            for name in self._owned:
                self.checkpoint.keep_initial(
                    name, self.read(name), not self._origins.came_from_outside(self._raw[name])
                )
            with self._origins.watching():
                self.checkpoint.restore(self._owned_variables(), model=self.model)
        self._add_variables([])
        self.framework = framework_name(self._layers())
        self.takes_training = self._is_told or any(map(keras_package, self._layers()))

    def tensors(self, batch: Batch) -> Dict[str, Any]:
        return {name: tf.constant(value) for name, value in batch.items()}

    def forward(self, tensors: Mapping[str, Any], training: bool) -> Dict[str, Any]:
        untold = self._layers() if training and not self._is_told else []
        with without_gpu_twins(), in_training_mode(self.model, untold):
            return self.forward_of(self.model, tensors, training)

    def losses(self, tensors: Mapping[str, Any]) -> Dict[str, Any]:
        with without_gpu_twins():
            return self.losses_of(self.model, tensors)

    def run(self, kind: str, batch: Batch) -> Dict[str, np.ndarray]:
        # Eagerly, which is quicker than a trace for other shapes, and shows state that is kept in Python.
        with tf.variable_creator_scope(_refuse_to_create):
            outputs = self._call(kind, self.tensors(batch))
        taps.drain()
        return collections.OrderedDict((path, as_array(tensor.numpy())) for path, tensor in outputs.items())

    def reset(self) -> None:
        if self.functions.has("reset"):
            self.functions.call("reset", {"model": self.model})

    def read(self, name: str) -> np.ndarray:
        with tf.init_scope():
            return as_array(self._raw[name].numpy())

    def layer_of(self, node: Any) -> str:
        return self._names.layer_name(node.note.get("layer")) or node.name.rpartition(">")[2].rpartition("/")[0]

    def layer_kind(self, node: Any) -> Optional[str]:
        known = self._names.layers.get(node.note.get("layer", 0))
        return type(known[1]).__name__ if known else None

    @contextlib.contextmanager
    def preserved(self, only: Optional[Iterable[str]] = None) -> Iterator[None]:
        variables = self._all_variables() if only is None else [self._raw[name] for name in only]
        with _restoring(variables), attributes_kept(self._layers() if only is None else ()):
            yield

    def _all_variables(self) -> List[Any]:
        return [named.raw for named in self._names.variables.values()] + self._keras_state()

    def _write(self, name: str, value: np.ndarray) -> None:
        variable = self._raw[name]
        variable.assign(value.astype(variable.dtype.as_numpy_dtype, copy=False))

    def _own(self, root: Any) -> None:
        for named in self._names.walk(root):
            if named.raw.dtype.is_floating and identity(named.raw) not in self._names.bookkeeping:
                self._owned.add(named.name)
            self._raw[named.name] = named.raw

    def _owned_variables(self) -> Dict[str, Any]:
        return {named.name: named.held for named in self._names.variables.values() if named.name in self._owned}

    def _keras_state(self) -> List[Any]:
        """Seeds, metrics and recurrent states, which are no weights."""
        layers = [layer for layer in self._layers() if keras_package(layer)]
        generators = [generator for layer in layers for generator in vars(layer).get("_seed_generators", ())]
        held = [generator.state for generator in generators]
        held += tf.nest.flatten([getattr(layer, "states", None) for layer in layers if hasattr(layer, "cell")])
        held += [variable for layer in layers if hasattr(layer, "train_step") for metric in layer.metrics
                 for variable in metric.variables]  # fmt: skip
        return [variable for variable in held if hasattr(variable, "assign")]

    def _add_variables(self, read: List[str]) -> None:
        """The model's own float variables are weights, and so are any others that a pass reads."""
        state = {identity(variable) for variable in self._keras_state()} | self._names.bookkeeping
        wanted = self._owned.union(read)
        chosen = [
            named
            for key, named in self._names.variables.items()
            if named.name in wanted and named.raw.dtype.is_floating and key not in state
        ]
        self.variables.update((named.name, named.held) for named in chosen)
        self._add_weights(
            [self._describe(named) for named in chosen], lambda name: self._origins.was_overwritten(self._raw[name])
        )

    def _describe(self, named: Named) -> WeightInfo:
        shape = tuple(int(size) for size in named.raw.shape)
        return WeightInfo(named.name, named.layer, shape, named.trainable, self._origins.came_from_outside(named.raw))

    def _call(self, kind: str, tensors: Mapping[str, Any]) -> Dict[str, Any]:
        return self.losses(tensors) if kind == "losses" else self.forward(tensors, kind == "train")

    def _warm_up(self, kind: str, batch: Batch) -> None:
        """One eager call, so that whatever is made on first use is made outside any graph."""
        known = set(self._names.variables)

        def keep_first_value(create: Callable[..., Any], **settings: Any) -> Any:
            variable = create(**settings)
            if tf.executing_eagerly() and identity(variable) not in known:
                self._at_creation[identity(variable)] = variable.read_value()
            return variable

        with _restoring(self._all_variables()), self.notes.taking(), self._origins.watching():
            with tf.variable_creator_scope(keep_first_value):
                self._call(kind, self.tensors(batch))
        self.reset()
        taps.drain()

    def _trace(self, kind: str, batch: Batch) -> Pass:
        warm = kind == "losses" and self.losses_source == "function"
        if warm:
            self._warm_up(kind, batch)
        failures: List[UserError] = []
        first_aid = self._aid
        for aid in [first_aid] if self._trying else _AIDS[_AIDS.index(first_aid) :]:
            self._aid = aid
            try:
                return self._trace_once(kind, batch)
            except UserError as error:
                failures.append(error)
            if not warm and not self._trying:
                # The eager call tells a mistake, which it raises itself, from code that only a graph can't hold.
                self._warm_up(kind, batch)
                warm = True
        self._aid = first_aid
        raise UserError(_UNTRACEABLE + str(failures[0])) from failures[0]

    def _trace_once(self, kind: str, batch: Batch) -> Pass:
        names = sorted(batch)
        creator = _refuse_to_create if self._trying else _create_outside
        planned: List[Pass] = []

        def body(*arguments: Any) -> Fetches:
            graph = self.notes.top = tf1.get_default_graph()
            with self.notes.taking(), tf.variable_creator_scope(creator), self._aided(type(arguments[0])):
                outputs = self._call(kind, dict(zip(names, arguments)))
            sources = {tensor.op.name: ("Input", {"name": name}) for name, tensor in zip(names, graph.inputs)}
            sources.update(self._captured(graph))
            exported = Exported(graph, outputs, sources, lambda name: name in self._owned)
            read = [node.attrs["name"] for node in exported.variables()]
            self._add_variables(read)
            learning = [name for name in read if kind == "losses" and name in self.weights]
            trainable = {name: self._raw[name] for name in learning if self.weights[name].trainable}
            planned.append(self._plan(graph, exported, outputs, trainable))
            return planned[-1].fetches

        specs = [tf.TensorSpec(batch[name].shape, batch[name].dtype) for name in names]
        function = tf.function(body, autograph=False).get_concrete_function(*specs)
        traced = planned[-1]
        for name in traced.exported.written & set(self._raw):
            # Undo what the first call did to a variable that it had only just made.
            variable = self._raw[name]
            first_value = self._at_creation.pop(identity(variable), None)
            loaded = self._origins.came_from_outside(variable) and self._origins.was_overwritten(variable)
            if first_value is not None and not (name in self.weights and (loaded or self.checkpoint)):
                variable.assign(first_value)

        def run(values: Batch) -> Fetches:
            with self.functions.running("Running the reference"):
                fetched = function(*[tf.constant(values[name]) for name in names])
            fetched = tf.nest.map_structure(lambda tensor: as_array(tensor.numpy()), fetched)
            fetched["outputs"] = collections.OrderedDict((p, fetched["outputs"][p]) for p in traced.exported.paths)
            return fetched

        traced.fetch = run
        return traced

    def _captured(self, graph: Any) -> Iterator[Tuple[str, Tuple[str, Dict[str, Any]]]]:
        for layer in list(self.notes.layers.values()):
            if id(layer) not in self._names.layers:
                self._own(layer)
        self._own(self.model)
        # `graph.variables` is filled only once the tracing is over.
        watched = itertools.chain(graph._watched_variables, self._keras_state())
        used = {identity(variable): variable for variable in watched}
        for outside, inside in graph.captures:
            if inside.op.type == "Const":
                continue
            if id(outside) in self._names.variables or id(outside) in used:
                named = self._names.variables.get(id(outside)) or self._names.name_variable(used[id(outside)])
                self._raw[named.name] = named.raw
                yield inside.op.name, ("Variable", {"name": named.name, "resource": True})
            else:
                numeric = outside.dtype not in (tf.resource, tf.variant, tf.string)
                yield inside.op.name, ("Const", {"value": as_array(outside.numpy()) if numeric else None})

    def _layers(self) -> List[Any]:
        return [layer for _, layer in self._names.layers.values()]

    @contextlib.contextmanager
    def _aided(self, symbolic: type) -> Iterator[None]:
        model = self.model
        with contextlib.ExitStack() as stack:
            stack.enter_context(attributes_kept(self._layers()))
            if self._aid == "sizes":
                stack.enter_context(sizes_as_numbers(symbolic))
            elif self._aid == "autograph":
                self.model = stack.enter_context(with_autograph(self.functions.table, model, self._layers()))
            try:
                yield
            finally:
                self.model = model


def _refuse_to_create(create: Callable[..., Any], **settings: Any) -> Any:
    raise UserError("The reference makes new weights for inputs of another size.")


def _create_outside(create: Callable[..., Any], **settings: Any) -> Any:
    """A compiled loss makes its metrics on first use. Made inside, they would cost a second trace."""
    names = ("initial_value", "trainable", "name", "dtype", "shape", "constraint")
    with tf.init_scope():
        return tf.Variable(**{name: settings.get(name) for name in names})


@contextlib.contextmanager
def _restoring(variables: List[Any]) -> Iterator[None]:
    # A read shares its buffer with the variable until either is written.
    before = [tf.convert_to_tensor(variable) for variable in variables]
    try:
        yield
    finally:
        for variable, value in zip(variables, before):
            variable.assign(value)
