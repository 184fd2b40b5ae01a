"""A reference in graph mode. Each use gets a fresh graph and a fresh build(); variables of one name are one."""

import collections
import contextlib
from typing import Any, Dict, Iterable, Iterator, List, Mapping, Optional

import numpy as np
import tensorflow as tf

from portproof_shared.calling import Functions
from portproof_shared.errors import UserError
from portproof_worker import compiled, taps
from portproof_worker.counters import Counters
from portproof_worker.export import Exported
from portproof_worker.nodes import ancestors, as_array
from portproof_worker.origins import is_random, numpy_state
from portproof_worker.places import noting_constructors
from portproof_worker.side import Batch, Fetches, Pass, Side, WeightInfo, split_build
from portproof_worker.traceable import sizes_as_numbers
from portproof_worker.versions import framework_name, keras_package, tf1


class BuiltGraph:
    """One graph with the reference built in it."""

    def __init__(self, session: Any, built: Any, tensors: Dict[str, Any]) -> None:
        self.session = session
        self.model, self.optimizer, self.scheduler = built
        self.tensors = tensors
        self.held: Dict[str, np.ndarray] = {}

    def variables(self) -> Dict[str, Any]:
        keys = tf1.GraphKeys
        collected = [keys.GLOBAL_VARIABLES, keys.LOCAL_VARIABLES, keys.TRAINABLE_VARIABLES]
        found = [variable for key in collected for variable in self.session.graph.get_collection(key)]
        return collections.OrderedDict((variable.op.name, variable) for variable in found)

    def weights(self) -> Dict[str, bool]:
        """Whether each float variable is trainable. Local variables are metrics, and no weights."""
        trainable, local = (
            {variable.op.name for variable in self.session.graph.get_collection(key)}
            for key in (tf1.GraphKeys.TRAINABLE_VARIABLES, tf1.GraphKeys.LOCAL_VARIABLES)
        )
        floats = [name for name, variable in self.variables().items() if variable.dtype.base_dtype.is_floating]
        return {name: name in trainable for name in floats if name not in local}

    def feed(self, batch: Batch) -> Dict[Any, np.ndarray]:
        return {tensor: batch[name] for name, tensor in self.tensors.items()}

    def load(self, values: Mapping[str, np.ndarray]) -> None:
        """Assign those of the graph's variables whose value here is not the one that they already hold."""
        stale = {name: variable for name, variable in self.variables().items()
                 if name in values and self.held.get(name) is not values[name]}  # fmt: skip
        if stale:
            feed = {variable.initializer.inputs[1]: values[name] for name, variable in stale.items()}
            self.session.run([variable.initializer for variable in stale.values()], feed)
            self.held.update((name, values[name]) for name in stale)


class GraphSide(Side):
    graph_mode = True

    def __init__(self, functions: Functions, job: Mapping[str, Any]) -> None:
        super().__init__(functions, job)
        self._values: Dict[str, np.ndarray] = {}
        # TensorFlow 1 with eager execution switched on: the code may loop over tensors and read their sizes.
        self._aid: Any = sizes_as_numbers if tf.executing_eagerly() else _unaided
        self._counters = Counters()
        self.framework = framework_name([])
        if not self.input_specs:
            with self.use({}) as use:
                self.input_specs = compiled.input_specs(use.model)
        self._require_inputs()
        self.traced("eval", self.batch())

    @contextlib.contextmanager
    def use(self, batch: Batch) -> Iterator[BuiltGraph]:
        graph = tf.Graph()
        config = tf1.ConfigProto(allow_soft_placement=True, device_count={"GPU": 0})
        config.graph_options.rewrite_options.disable_meta_optimizer = True
        config.graph_options.optimizer_options.opt_level = tf1.OptimizerOptions.L0
        session = tf1.Session(graph=graph, config=config)
        with graph.as_default(), session.as_default(), self._aid(tf.Tensor):
            tf1.set_random_seed(self.job["seed"])
            self._counters.rewind()
            with noting_constructors():
                built = split_build(self.functions.call("build"), self.functions.label)
            tensors = {name: tf1.placeholder(value.dtype, value.shape) for name, value in batch.items()}
            use = BuiltGraph(session, built, tensors)
            yield use
            self._counters.notice(use.variables())

    def start(self, use: BuiltGraph) -> None:
        """Give each variable the side's current value of that name, or else its first one."""
        use.load(self._values)
        fresh = [variable for name, variable in use.variables().items() if name not in self._values]
        with self.functions.running("Initialising the reference's variables"):
            # Keras initialises and loads as it builds.
            ready = use.session.run([tf1.is_variable_initialized(variable) for variable in fresh])
            pending = [variable.initializer for variable, done in zip(fresh, ready) if not done]
            feed = use.feed(_fitting(self.batch(), use))
            try:
                use.session.run(pending, feed)
            except tf.errors.FailedPreconditionError:  # one's first value is another's
                for initializer in pending:
                    use.session.run(initializer, feed)
            use.session.run(tf1.tables_initializer())

    def run(self, kind: str, batch: Batch) -> Dict[str, np.ndarray]:
        traced = self.traced_if_possible(kind, batch)
        if traced is None:
            raise UserError("The reference takes no batch of this size.")
        outputs = traced.run(batch)["outputs"]
        taps.drain()
        return outputs

    def reset(self) -> None:
        """State in graph mode is in variables, which no Python function of the user's can reach between runs."""

    def read(self, name: str) -> np.ndarray:
        return as_array(self._values[name])

    def layer_of(self, node: Any) -> str:
        return node.name.partition(">")[0].rpartition("/")[0]

    @contextlib.contextmanager
    def preserved(self, only: Optional[Iterable[str]] = None) -> Iterator[None]:
        before = dict(self._values)
        try:
            yield
        finally:
            self._values.update(before)

    def _write(self, name: str, value: np.ndarray) -> None:
        self._values[name] = value.astype(self._values[name].dtype, copy=False)

    def _trace(self, kind: str, batch: Batch) -> Pass:
        numpy_before = numpy_state()
        self.notes.layers.clear()
        with self.notes.taking() as stop_taking, self.use(batch) as use:
            graph = self.notes.top = use.session.graph
            if kind == "losses":
                outputs = self.losses_of(use.model, use.tensors)
            else:
                outputs = self.forward_of(use.model, use.tensors, kind == "train")
            stop_taking()
            updates = [] if kind == "eval" else graph.get_collection(tf1.GraphKeys.UPDATE_OPS)
            if kind != "eval":
                updates += _keras_updates(self.notes.layers.values(), list(use.tensors.values()))
            variables = use.variables()
            self._adopt_compiled_loss(use.model)
            if self._trying and not all(self._holds(name, variable) for name, variable in variables.items()):
                raise UserError("The reference makes other weights for inputs of another size.")
            weights = use.weights()
            sources = {tensor.op.name: ("Input", {"name": name}) for name, tensor in use.tensors.items()}
            for name, variable in variables.items():
                sources[name] = ("Variable", {"name": name, "resource": variable.op.type == "VarHandleOp"})
            exported = Exported(graph, outputs, sources, weights.__contains__, updates)
            _refuse_unfed(exported)
            learning = [node.attrs["name"] for node in exported.variables() if kind == "losses"]
            traced = self._plan(graph, exported, outputs, {n: variables[n] for n in learning if weights.get(n)})
            # Last, because a gradient rewires loops, and a session ignores changes to what it has already seen.
            self._meet(use, numpy_drew=numpy_state() != numpy_before)
        written = {name: variables[name] for name in exported.written}

        def run(values: Batch) -> Fetches:
            with self.functions.running("Running the reference"):
                use.load(self._values)
                fetched, _ = use.session.run((traced.fetches, updates), use.feed(values))
                use.held.update(use.session.run(written))
            self._values.update((name, use.held[name]) for name in written)
            fetched["outputs"] = collections.OrderedDict((p, as_array(fetched["outputs"][p])) for p in exported.paths)
            return fetched

        traced.fetch = run
        return traced

    def _holds(self, name: str, variable: Any) -> bool:
        return name in self._values and self._values[name].shape == tuple(variable.shape.as_list())

    def _meet(self, use: BuiltGraph, numpy_drew: bool) -> None:
        """Take in the variables that no earlier graph had."""
        new = {name: variable for name, variable in use.variables().items() if name not in self._values}
        assigned = {name for name, variable in new.items() if hasattr(variable, "_assign_placeholder")}
        self.start(use)
        makers = {name: {op.type for op in ancestors(new[name].initializer.inputs[1].op)} for name in new}
        assigned.update(name for name in new if "RestoreV2" in makers[name])
        random = {name for name in new if numpy_drew or any(map(is_random, makers[name]))} - assigned
        if new and self.checkpoint:
            for name, value in use.session.run(new).items():
                self.checkpoint.keep_initial(name, as_array(value), name in random)
            assigned.update(self.checkpoint.restore(new, session=use.session))
        use.held.update(use.session.run(new))
        self._values.update((name, use.held[name]) for name in new)
        weights = use.weights()
        infos = []
        for name in new:
            if name in weights:
                loaded = name in assigned or name not in random
                layer = name.rpartition("/")[0] or name
                infos.append(WeightInfo(name, layer, self._values[name].shape, weights[name], loaded))
        self._add_weights(infos, assigned.__contains__)


def _unaided(symbolic: type) -> Any:
    return contextlib.ExitStack()


def _keras_updates(layers: Iterable[Any], inputs: List[Any]) -> List[Any]:
    """Keras keeps its updates to itself. Those of tf.layers, which have a scope, are in the graph's collection."""
    keeping = [layer for layer in layers if keras_package(layer) and not hasattr(type(layer), "scope_name")]
    return [update for layer in keeping if layer.updates for update in layer.get_updates_for(inputs)]


def _fitting(batch: Batch, use: BuiltGraph) -> Dict[str, np.ndarray]:
    """The fixed batch, for initialisers that depend on data, in the shapes of this graph."""
    return {name: np.resize(batch[name], tensor.shape.as_list()) for name, tensor in use.tensors.items()}


def _refuse_unfed(exported: Exported) -> None:
    for node in exported.body.nodes:
        if node.op == "Placeholder":
            place = " (made at {}:{})".format(*node.note["place"]) if "place" in node.note else ""
            raise UserError(
                "The reference needs a value for its own placeholder `{}`{}. Build the network on the tensors that "
                "portproof passes in, and use tf.placeholder_with_default for settings.".format(node.name, place)
            )
