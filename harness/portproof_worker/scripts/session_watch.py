"""Watching a script in graph mode: what it builds, and then each Session.run."""

import contextlib
import functools
import sys
import threading
from typing import Any, Callable, Dict, Iterable, Iterator, List, NamedTuple, Optional, Set, Tuple

import numpy as np
import tensorflow as tf
from tensorflow.python.client.session import BaseSession
from tensorflow.python.framework import random_seed
from tensorflow.python.ops import gradients_impl
from tensorflow.python.util import nest

from portproof_shared.errors import UserError
from portproof_shared.operations import WRITES
from portproof_shared.scripts import flow
from portproof_shared.scripts.flow import Op, Value
from portproof_shared.scripts.frames import located, user_frames
from portproof_shared.scripts.script import Enough, mentioned
from portproof_shared.scripts.watch import Phase, Update, Watch, sum_of, witnesses
from portproof_worker import taps, training_optimizers
from portproof_worker.nodes import ancestors, as_array
from portproof_worker.notes import replaced
from portproof_worker.origins import is_random, numpy_state
from portproof_worker.scripts import optimizers
from portproof_worker.scripts.graphs import VARIABLES, GraphFlow, ScriptNotes, awaited, variable_behind
from portproof_worker.versions import tf1

# One call of apply_gradients. `own` are the numbers of the operations that it made.
Applied = NamedTuple("Applied", [("optimizer", Any), ("pairs", Any), ("op", Any), ("rate", Any), ("own", range)])


class SessionRun:
    """What one set of fetches does."""

    def __init__(self, ops: Set[Any], applied: List[Applied], known: List[Applied]) -> None:
        self.applied = applied
        self.writes = [op for op in ops if op.type in WRITES and not any(op._id in each.own for each in known)]
        self.losses: Dict[Any, List[Value]] = {}  # by update
        self.roots: List[Value] = []  # what it computes, if it does not train
        self.contacts: List[Op] = []
        self.data: List[Any] = []  # the tensors that are fetched beside the script's own


class SessionWatch(Watch):
    def __init__(self, steps: Optional[int], progress: Callable[[int], None]) -> None:
        super().__init__(steps, progress)
        self.graph: Any = None
        self.flow = GraphFlow(self)
        self.gradients: Dict[Any, Tuple[List[Any], Any, Any]] = {}  # by tensor: the losses, the variable, the frames
        self.initial: Dict[str, np.ndarray] = {}
        self.loaded: Set[str] = set()
        self.assigned: Set[str] = set()
        self.fed: Dict[Phase, Dict[Any, Any]] = {}  # all that its first run was fed, or drew from an iterator
        self.writes: Dict[Phase, List[Any]] = {}  # that its first run made, or the runs before the next update
        self.evaluation: Optional[Dict[Any, Any]] = None  # the scalars that the same graph is fed in validation
        self.towers: Dict[SessionRun, Dict[Any, Any]] = {}  # runs of another copy of the model, with what they were fed
        self.schedules: Dict[int, List[Tuple[int, float]]] = {}
        self.configs: Dict[int, Dict[str, Any]] = {}  # of Keras's optimizers, whose settings are variables later
        self._applied: List[Applied] = []
        self._runs: Dict[Any, SessionRun] = {}
        self._values: Dict[Any, Any] = {}
        self._ask: Any = None  # runs in the first session that trained, until its rates have been read
        self._latest: Optional[Phase] = None
        self._numpy = numpy_state()
        self._notes = ScriptNotes()

    def install(self, stack: contextlib.ExitStack) -> None:
        home = getattr(gradients_impl, "gradients_util", gradients_impl)
        for holder, name, wrapper in (
            (BaseSession, "run", self._run),
            (BaseSession, "close", self._close),
            (BaseSession, "_make_callable_from_options", _callable),
            (random_seed, "get_seed", _fresh_in_pipelines),
            (home, "_GradientsHelper", self._gradients),
        ):
            stack.enter_context(replaced(holder, name, _wrapping(getattr(holder, name), wrapper)))
        stack.enter_context(self._notes.taking())

    def array(self, value: Value) -> np.ndarray:
        return as_array(self._values[value.content])

    def numbers(self, value: Value) -> Any:
        return self._values.get(value.content, 0)

    def apply(self, optimizer: Any, pairs: optimizers.Pairs, step: Any, proceed: Callable[[], Any]) -> Any:
        graph, inner = tf1.get_default_graph(), optimizers.innermost(optimizer)
        first, frames = graph.version + 1, user_frames()
        if hasattr(inner, "get_config") and id(inner) not in self.configs:
            self.configs[id(inner)] = inner.get_config()
        made = proceed()
        with tf.control_dependencies(None):
            rate = training_optimizers.current_rate(inner)
        # An Estimator builds its graph anew for each round of training.
        earlier = [
            each.optimizer
            for each in self._applied
            if each.op.graph is self.graph is not graph and _names(each.pairs) == _names(pairs)
        ]
        applied = Applied([*earlier, inner][0], pairs, getattr(made, "op", made), rate, range(first, graph.version + 1))
        self._applied.append(applied)
        self.flow.frames[applied.op] = frames
        return made

    def _gradients(self, compute: Callable[..., Any], ys: Any, xs: Any, *args: Any, **kwargs: Any) -> Any:
        graph = tf1.get_default_graph()
        first, found = graph.version + 1, list(compute(ys, xs, *args, **kwargs))
        self.flow.backward.append((graph, range(first, graph.version + 1)))
        for at, source in enumerate(nest.flatten(xs)):
            variable = variable_behind(source.op)
            if variable is not None and found[at] is not None and not graph.building_function:
                found[at] = tf.identity(tf.convert_to_tensor(found[at]))
                self.gradients[found[at]] = nest.flatten(ys), variable.name, user_frames()
        return found

    def raw_gradients(self, applied: Applied) -> List[Any]:
        tensors = [tf.convert_to_tensor(gradient) for gradient, _ in applied.pairs]
        reached = awaited([tensor.op for tensor in tensors], {tensor.op for tensor in self.gradients})
        return [tensor for tensor in self.gradients if tensor.op in reached]

    def _run(
        self, run: Callable[..., Any], session: Any, fetches: Any, feed_dict: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        if threading.current_thread() is not threading.main_thread():
            return run(session, fetches, feed_dict, *args, **kwargs)
        fed = _by_tensor(session.graph, feed_dict or {})
        plan = self._plan(session.graph, fetches, fed)
        ask = functools.partial(run, session, feed_dict=feed_dict)
        if not self.order:
            self._note_loading(plan, fed)
        if plan.applied and self.has_enough():
            raise Enough
        if plan.applied and self.graph is None:
            self.graph, self._ask = session.graph, functools.partial(run, session)
        before = self._before_updates(plan, session.graph, ask) if plan.applied else {}
        is_wanted = plan.applied or (self.order and not self.has_validation)
        result, found = run(session, [fetches, plan.data if is_wanted else []], feed_dict, *args, **kwargs)
        self._values = {**fed, **dict(zip(plan.data, found))}
        taps.drain()
        for applied in plan.applied:
            self._note_update(applied, plan, before)
        if not plan.applied and self._latest is not None and session.graph is self.graph:
            self.writes[self._latest] += plan.writes
        if not plan.applied and is_wanted and plan.contacts:
            self._note_validation(plan, fed)
        if plan.applied and self.has_enough():
            raise Enough
        return result

    def _close(self, close: Callable[..., Any], session: Any) -> None:
        if self._ask is not None and self._ask.args[0] is session:
            self._read_schedules()
        close(session)

    def finish(self) -> None:
        if self._ask is not None:
            self._read_schedules()
        super().finish()

    def _plan(self, graph: Any, fetches: Any, fed: Dict[Any, Any]) -> SessionRun:
        named = [item for item in _leaves(fetches) if isinstance(item, str) or hasattr(item, "graph")]
        elements = [
            graph.as_graph_element(getattr(item, "values", item) if _is_composite(item) else item) for item in named
        ]
        key = tuple(map(id, elements))
        if key not in self._runs:
            ops = awaited([getattr(each, "op", each) for each in elements], {tensor.op for tensor in fed})
            plan = self._runs[key] = SessionRun(ops, [each for each in self._applied if each.op in ops], self._applied)
            for applied in plan.applied:
                losses = [loss for raw in self.raw_gradients(applied) for loss in self.gradients[raw][0]]
                plan.losses[applied.op] = [self.flow.value(loss, fed) for loss in dict.fromkeys(losses)]
            roots = [root for losses in plan.losses.values() for root in losses]
            if not plan.applied:
                roots = plan.roots = [self.flow.value(each, fed) for each in _tensors_of(elements)]
            plan.contacts = [op for op in flow.ancestry(roots) if op.active]
            slots = [slot.value for each in plan.losses.values() or [roots] for slot in flow.slots(flow.ancestry(each))]
            leaves = [leaf for value in slots for leaf in flow.sources(value) if leaf.op is None and leaf.is_data]
            plan.data = list(dict.fromkeys(value.content for value in slots + leaves))
        return self._runs[key]

    def _note_loading(self, plan: SessionRun, fed: Dict[Any, Any]) -> None:
        for write in plan.writes:
            variable, makers = variable_behind(write.inputs[0].op), ancestors(write.inputs[1].op)
            types = {op.type for op in makers}
            if variable is not None:
                is_given = "RestoreV2" in types or any(op.outputs[0] in fed for op in makers if op.outputs)
                is_first = write.name == variable.name + "/Assign" and not is_given
                is_made = any(map(is_random, types)) or not types.isdisjoint(VARIABLES)
                is_made = is_made or (is_first and numpy_state() != self._numpy)
                (self.loaded.discard if is_made and not is_given else self.loaded.add)(variable.name)
                (self.assigned.discard if is_first else self.assigned.add)(variable.name)

    def variables(self, graph: Any = None) -> Dict[str, Any]:
        keys = (tf1.GraphKeys.GLOBAL_VARIABLES, tf1.GraphKeys.TRAINABLE_VARIABLES, tf1.GraphKeys.LOCAL_VARIABLES)
        return {each.op.name: each for key in keys for each in (graph or self.graph).get_collection(key)}

    def _before_updates(self, plan: SessionRun, graph: Any, ask: Callable[..., Any]) -> Dict[Any, Any]:
        """The rates, and the variables in which an average may be kept."""
        variables = self.variables(graph)
        read = {op.name for applied in plan.applied for op in awaited([applied.op])} if len(self.order) < 50 else set()
        self.initial.update(ask({name: variables[name] for name in read.intersection(variables) - set(self.initial)}))
        wanted: Dict[Any, Any] = {"rates": {applied.op.name: applied.rate for applied in plan.applied}, "tables": {}}
        for applied in plan.applied:
            shapes = {variable.op.name: tuple(variable.shape.as_list()) for _, variable in applied.pairs}
            alike = {shapes[name] for name in witnesses(shapes)}
            wanted["tables"].update((n, each) for n, each in variables.items() if tuple(each.shape.as_list()) in alike)
        try:
            return ask(wanted)
        except tf.errors.FailedPreconditionError:  # a variable that the script never initialises
            return ask(dict(wanted, tables={}))

    def _note_update(self, applied: Applied, plan: SessionRun, before: Dict[Any, Any]) -> None:
        weights = sum_of(self.flow.value(variable.op.outputs[0], {}).weights for _, variable in applied.pairs)
        frames = self.flow.frames[applied.op]
        for number, root in enumerate(plan.losses[applied.op]):
            self.gradient(root, weights, frames + frames[-1:] * number)
        if len(self.order) < 10:
            makers = ancestors(applied.rate.op)
            is_assigned = any(op.type in VARIABLES and op.get_attr("dtype").is_floating for op in makers)
            is_fed = any(op.outputs[0] in self._values for op in makers)
            self.sets_rates_by_hand |= is_fed or (is_assigned and mentioned(optimizers.SETS_A_RATE))
        update = Update(applied.optimizer, weights, user_frames() + frames, applied)
        phase = self.update(update, [float(before["rates"][applied.op.name])])
        if self.phase_of(update) is None:
            raise UserError("The reference's optimizer is given gradients that tf.gradients did not compute.")
        self._latest = phase if phase is not None and phase not in self.fed else None
        if self._latest is not None:
            self.fed[self._latest], self.writes[self._latest] = self._values, list(plan.writes)
        if phase is not None and {each.name for each in self._values} - {each.name for each in self.fed[phase]}:
            phase.irregular.setdefault("feeds more than at first", located(update.frames[:1]))
        tables = before["tables"]
        trained = {variable.op.name for each in self._applied for _, variable in each.pairs}
        for name in witnesses({each.op.name: tuple(each.shape.as_list()) for _, each in applied.pairs}):
            for other, table in tables.items() if phase is not None and name in tables else ():
                if other not in trained and table.shape == tables[name].shape:
                    self.follow(phase, other, table, tables[name], (), self.flow.variables.get(other))  # type: ignore[arg-type]

    def _note_validation(self, plan: SessionRun, fed: Dict[Any, Any]) -> None:
        shares_graph = any(op.in_training for op in plan.contacts)
        settings = [_scalars(fed), *(_scalars(each) for each in self.fed.values())]
        is_as_trained = shares_graph and any(
            all(each.get(key) == value for key, value in settings[0].items()) and _flags(each) <= set(settings[0])
            for each in settings[1:]
        )
        if shares_graph and not is_as_trained and self.evaluation is None:
            self.evaluation = settings[0]
        if not shares_graph:
            self.towers.setdefault(plan, self._values)
        self.validated(plan.contacts, len(self.order), is_as_trained)

    def _read_schedules(self) -> None:
        """As the session ends. Each count that a rate reads is set to what it would be by then."""
        variables, ask, self._ask = self.variables(), self._ask, None
        for phase in self.phases:
            for update in phase.updates:
                rate, taken = update.detail.rate, len(phase.rates[id(update.optimizer)])
                makers = ancestors(rate.op)
                names = [op.name for op in makers if op.name in variables and op.name in self.initial]
                now = ask({name: variables[name] for name in names})
                paces = {name: (now[name] - self.initial[name]) / taken for name in names}
                is_fed = any(op.outputs[0] in self.fed[phase] for op in makers)
                if not is_fed and all(
                    variables[name].dtype.base_dtype.is_integer or pace == 1 for name, pace in paces.items()
                ):
                    at = functools.partial(self._rate_at, ask, rate, paces)
                    self.schedules[id(update.optimizer)] = optimizers.read_ahead(at, None)

    def _rate_at(self, ask: Any, rate: Any, paces: Dict[str, float], step: int) -> float:
        for name, pace in paces.items():
            start = self.variables()[name].initializer
            ask(start, feed_dict={start.inputs[1]: self.initial[name] + round(pace * step)})
        return float(ask(rate, feed_dict=None))


def _wrapping(original: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    return functools.wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs))


def _fresh_in_pipelines(get_seed: Callable[..., Any], op_seed: Any) -> Any:
    """Under a graph's seed, an iterator repeats its order and its draws at each start, which no port would copy."""
    caller = sys._getframe(2).f_globals.get("__name__", "")
    in_pipeline = ".data." in caller or tf1.get_default_graph().building_function
    return (None, None) if op_seed is None and in_pipeline and not tf.executing_eagerly() else get_seed(op_seed)


def _callable(_: Any, session: Any, options: Any) -> Callable[..., Any]:
    """Keras runs its graph through a callable, which would pass Session.run by."""
    links = {link.to_tensor: link.from_tensor for link in options.tensor_connection}

    def call(*arrays: Any, **_: Any) -> Any:
        fed = dict(zip(options.feed, arrays))
        fed.update(session.run(links, fed) if links else {})
        return session.run([list(options.fetch), list(options.target)], fed)[0]

    return call


def _leaves(fetches: Any) -> List[Any]:
    """A monitored session's are in a dict by hook, which TensorFlow's own `flatten` would try to sort."""
    if isinstance(fetches, (dict, list, tuple)):
        return [leaf for each in (fetches.values() if isinstance(fetches, dict) else fetches) for leaf in _leaves(each)]
    return [fetches]


def _names(pairs: optimizers.Pairs) -> List[str]:
    return [variable.op.name for _, variable in pairs]


def _tensors_of(elements: Iterable[Any]) -> Iterator[Any]:
    """Metrics are updated by a group of operations, which gives no tensor itself."""
    for each in elements:
        if isinstance(each, tf.Tensor):
            yield each
        elif each.type == "NoOp":
            yield from _tensors_of(each.control_inputs)
        elif not each.type.startswith("Save"):
            yield from each.outputs or each.inputs


def _is_composite(item: Any) -> bool:
    return isinstance(item, (tf.IndexedSlices, tf.SparseTensor))


def _by_tensor(graph: Any, feed: Any) -> Dict[Any, Any]:
    fed = {}
    for key, value in nest.flatten_dict_items(feed).items():
        parts: Iterable[Tuple[Any, Any]] = [(key, value)]
        if isinstance(key, tf.SparseTensor):
            parts = zip((key.indices, key.values, key.dense_shape), value)
        for tensor, array in parts:
            tensor = graph.as_graph_element(tensor)
            fed[tensor] = (
                array if tensor.dtype == tf.string else np.asarray(array, tensor.dtype.base_dtype.as_numpy_dtype)
            )
    return fed


def _scalars(fed: Dict[Any, Any]) -> Dict[Any, Any]:
    return {tensor: value for tensor, value in fed.items() if np.ndim(value) == 0 and tensor.dtype != tf.string}


def _flags(scalars: Iterable[Any]) -> Set[Any]:
    return {tensor for tensor in scalars if tensor.op.type == "PlaceholderWithDefault"}
