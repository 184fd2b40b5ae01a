"""Dry steps of the reference: its own step, or the default one, with made-up gradients and no real update."""

import abc
import collections
import contextlib
from typing import Any, Callable, Dict, Iterator, List, Optional, Tuple

import numpy as np
import tensorflow as tf
from tensorflow.python.ops import gradients_impl
from tensorflow.python.util import nest

from portproof_shared.errors import UserError
from portproof_shared.training_probes import MOST_CALLS, Arrays, pattern, schedule_steps, steps_to_watch
from portproof_worker import training_optimizers as optimizers
from portproof_worker.naming import identity
from portproof_worker.nodes import ancestors
from portproof_worker.notes import replaced
from portproof_worker.versions import tf1

Schedule = Dict[str, Any]  # "steps", "rates", "marks", and "whole": whether it was read to the far end


def call_step(side: Any, built: Any, tensors: Dict[str, Any]) -> Any:
    """`built` is whatever holds the model, the optimizer and the scheduler."""
    fixed = {"model": built.model, "optimizer": built.optimizer, "scheduler": built.scheduler}
    names = [spec["name"] for spec in side.input_specs + side.target_specs]
    return side.functions.call("step", fixed, collections.OrderedDict((name, tensors[name]) for name in names))


def apply_default(side: Any, optimizer: Any, pairs: optimizers.Pairs, **arguments: Any) -> Any:
    found = nest.flatten(optimizer)
    if len(found) != 1 or not hasattr(found[0], "apply_gradients"):
        raise UserError(
            "portproof can't tell how the {} that build() in {} returns as its optimizer is applied. "
            "Add `def step(model, optimizer, ...)` there.".format(type(optimizer).__name__, side.functions.label)
        )
    with side.functions.running("The optimizer of " + side.functions.label):
        return found[0].apply_gradients(pairs, **arguments)


def train_op(side: Any, use: Any) -> Any:
    if side.functions.has("step"):
        made = call_step(side, use, use.tensors)
        if made is None:
            raise UserError("step() in {} returned None. Return the train op.".format(side.functions.label))
        return made
    total = side.losses_of(use.model, use.tensors)["total"]
    variables = tf1.trainable_variables()
    pairs = [pair for pair in zip(tf1.gradients(total, variables), variables) if pair[0] is not None]
    counting = {"global_step": tf1.train.get_global_step()} if optimizers.is_tf_train(use.optimizer) else {}
    return [apply_default(side, use.optimizer, pairs, **counting), tf1.get_collection(tf1.GraphKeys.UPDATE_OPS)]


@contextlib.contextmanager
def eagerly() -> Iterator[None]:
    """A step under @tf.function must run its Python each time, or nothing could be put in its way."""
    before = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(True)
    try:
        yield
    finally:
        tf.config.run_functions_eagerly(before)


@contextlib.contextmanager
def gradients_through(change: Callable[[Any, Any], Any]) -> Iterator[None]:
    """Each gradient that a tape or tf.gradients gives becomes `change(source, gradient)`."""
    home = getattr(gradients_impl, "gradients_util", gradients_impl)
    of_tape, of_graph = tf.GradientTape.gradient, home._GradientsHelper

    def changed(sources: Any, gradients: Any) -> Any:
        if isinstance(gradients, dict):
            return {key: changed(sources[key], inner) for key, inner in gradients.items()}
        if isinstance(gradients, (list, tuple)):
            sources = sources if isinstance(sources, (list, tuple)) else [sources]
            return [changed(*pair) for pair in zip(sources, gradients)]
        return None if gradients is None else change(sources, gradients)

    def from_tape(tape: Any, target: Any, sources: Any, *args: Any, **kwargs: Any) -> Any:
        return changed(sources, of_tape(tape, target, sources, *args, **kwargs))

    def from_graph(ys: Any, xs: Any, *args: Any, **kwargs: Any) -> Any:
        return changed(xs, of_graph(ys, xs, *args, **kwargs))

    with replaced(tf.GradientTape, "gradient", from_tape), replaced(home, "_GradientsHelper", from_graph):
        yield


class DrySteps(abc.ABC):
    def __init__(self, side: Any) -> None:
        self.side = side
        self.start = side.get_weights(name for name, info in side.weights.items() if info.trainable)
        self.patterns = {name: pattern(name, values.shape) for name, values in self.start.items()}
        self.calls = 0
        self.updates: Dict[str, float] = collections.defaultdict(float)
        self.owners: Dict[str, Tuple[Any, Any]] = collections.OrderedDict()  # optimizer and variable

    @abc.abstractmethod
    def step(self, gradient: float, written: Optional[float]) -> Tuple[Arrays, Arrays]:
        """A `DryStep`."""

    @abc.abstractmethod
    def schedule(self, optimizer: Any) -> Schedule:
        """The rate at each of the optimizer's updates."""

    @abc.abstractmethod
    def last_rate(self, optimizer: Any) -> float: ...

    @abc.abstractmethod
    def _name(self, variable: Any) -> str: ...

    @abc.abstractmethod
    def _made_up(self, name: str) -> Any: ...

    def _replace(self, source: Any, gradient: Any) -> Any:
        name = self._name(source)
        return tf.cast(self._made_up(name), gradient.dtype) if name in self.patterns else gradient

    def _arriving(self, optimizer: Any, pairs: optimizers.Pairs) -> Iterator[Tuple[str, Any, Any]]:
        for gradient, variable in optimizers.clipped(optimizer, [pair for pair in pairs if pair[0] is not None]):
            name = self._name(variable)
            if name in self.patterns:
                self.owners.setdefault(name, (optimizer, variable))
                self.updates[name] += 1 / optimizers.calls_per_update(optimizer)
                yield name, tf.convert_to_tensor(gradient), variable


class EagerSteps(DrySteps):
    def __init__(self, side: Any, learning: List[str], stack: contextlib.ExitStack) -> None:
        """`learning` names the weights that the default step trains."""
        super().__init__(side)
        self._learning = learning
        self._names = {identity(variable): name for name, variable in side.variables.items()}
        self._tensors = side.tensors(side.batch())
        self._stack = stack
        self._rates: Dict[int, List[float]] = {}
        self._arrived: Arrays = {}
        self._gradient = 0.0
        self._written: Optional[float] = None
        # Optimizers may take turns, so that one call doesn't show them all.
        self._expected = {id(item) for item in nest.flatten(side.optimizer) if hasattr(item, "apply_gradients")}

    def step(self, gradient: float, written: Optional[float]) -> Tuple[Arrays, Arrays]:
        self._gradient, self._written, self._arrived = gradient, written, {}
        self.side.set_weights(self.start)
        waiting = set(self._expected)
        for _ in range(MOST_CALLS):
            before = {key: len(rates) for key, rates in self._rates.items()}
            self._call()
            waiting -= {key for key, rates in self._rates.items() if len(rates) > before.get(key, 0)}
            if self._arrived and not waiting:
                break
        self._expected -= waiting
        return self._arrived, self.side.get_weights(self._arrived)

    def _call(self) -> None:
        self.calls += 1
        with optimizers.intercepted(self._update):
            if self.side.functions.has("step"):
                with eagerly(), gradients_through(self._replace):
                    call_step(self.side, self.side, self._tensors)
                self.side.reset()
            else:
                pairs = [(tf.constant(self._made_up(name)), self.side.variables[name]) for name in self._learning]
                apply_default(self.side, self.side.optimizer, pairs)

    def _update(self, optimizer: Any, pairs: optimizers.Pairs, global_step: Any, proceed: Callable[..., Any]) -> Any:
        count = optimizers.counter(optimizer) if global_step is None else global_step
        if id(optimizer) not in self._rates:
            self._rates[id(optimizer)] = []
            if count is not None:
                self._stack.callback(count.assign, count.numpy())
                count.assign(0)
        self._rates[id(optimizer)].append(float(optimizers.current_rate(optimizer)))
        for name, gradient, variable in self._arriving(optimizer, pairs):
            self._arrived.setdefault(name, gradient.numpy())
            if self._written is not None:
                variable.assign(tf.cast(self._written * self.patterns[name], variable.dtype))
                if getattr(variable, "constraint", None) is not None:
                    variable.assign(variable.constraint(variable))
        return None if count is None else count.assign_add(1)

    def last_rate(self, optimizer: Any) -> float:
        return self._rates[id(optimizer)][-1]

    def schedule(self, optimizer: Any) -> Schedule:
        source, count = optimizers.rate_source(optimizer), optimizers.counter(optimizer)
        every = optimizers.calls_per_update(optimizer)
        if self._set_by_hand(optimizer, source):
            self._gradient, self._written = 0.0, None
            seen = self._rates[id(optimizer)]
            for _ in range(steps_to_watch(self.start) - len(seen)):
                self._call()
            rates = seen[every - 1 :: every]
            return {"steps": list(range(len(rates))), "rates": rates, "marks": [], "whole": False}
        marks = optimizers.numbers_in(source) if optimizers.is_schedule(source) else []
        steps = schedule_steps(marks)
        rates = [self.last_rate(optimizer)] * len(steps)
        if count is not None and (optimizers.is_schedule(source) or getattr(optimizer, "_initial_decay", False)):
            now = count.numpy()
            for position, step in enumerate(steps):
                count.assign(step * every + every - 1)
                rates[position] = float(optimizers.current_rate(optimizer))
            count.assign(now)
        return {"steps": steps, "rates": rates, "marks": marks, "whole": True}

    def _set_by_hand(self, optimizer: Any, source: Any) -> bool:
        if not self.side.functions.has("step") or optimizers.is_schedule(source):
            return False
        if not hasattr(source, "assign"):
            return callable(source)
        seen = self._rates[id(optimizer)]
        if len(set(seen)) > 1 and not getattr(optimizer, "_initial_decay", False):
            return True
        # The first rates of a hand-written schedule may all be alike; it still overwrites what it finds.
        before, count = source.numpy(), len(seen)
        source.assign(before * 2)
        self._call()
        overwritten = bool(source.numpy() != before * 2)
        if not overwritten:
            source.assign(before)
        seen[count:] = [rate / 2 if rate == 2 * seen[count - 1] else rate for rate in seen[count:]]
        return overwritten

    def _name(self, variable: Any) -> str:
        return self._names.get(identity(variable), "") if hasattr(variable, "assign") else ""

    def _made_up(self, name: str) -> Any:
        return self._gradient * self.patterns[name]


class GraphSteps(DrySteps):
    def __init__(self, side: Any, stack: contextlib.ExitStack) -> None:
        super().__init__(side)
        self._batch = side.batch()
        self._use = stack.enter_context(side.use(self._batch))
        self._gradient, self._written, self._kept = (tf1.placeholder(tf.float32, []) for _ in range(3))
        self._inputs = {name: tf1.placeholder(tf.float32, values.shape) for name, values in self.patterns.items()}
        self._arrived: Dict[str, Any] = {}
        self._rates: Dict[int, Any] = {}
        self._applied: Dict[int, int] = collections.Counter()
        self._last: Dict[int, float] = {}
        with gradients_through(self._replace), optimizers.intercepted(self._update):
            self._train = train_op(side, self._use)
        side.start(self._use)
        self._each_call = dict(self.updates)
        self.updates.clear()
        scalars = [variable for variable in self._use.variables().values() if variable.shape.ndims == 0]
        self._counters = {variable: self._use.session.run(variable) for variable in scalars}

    def _update(self, optimizer: Any, pairs: optimizers.Pairs, global_step: Any, proceed: Callable[..., Any]) -> Any:
        with tf.control_dependencies(None):
            self._rates[id(optimizer)] = optimizers.current_rate(optimizer)
        self._applied[id(optimizer)] += 1
        writes = []
        for name, gradient, variable in list(self._arriving(optimizer, pairs)):
            self._arrived.setdefault(name, gradient)
            dtype = variable.dtype.base_dtype
            # In place, as an optimizer writes: operations that follow may hold the variable's buffer.
            with tf.control_dependencies([pair[0] for pair in pairs if isinstance(pair[0], tf.Tensor)]):
                cleared = tf1.assign_sub(variable, variable * tf.cast(1 - self._kept, dtype))
            with tf.control_dependencies([cleared]):
                write = tf1.assign_add(variable, tf.cast(self._written * self._inputs[name], dtype))
            if getattr(variable, "constraint", None) is not None:
                write = tf1.assign(variable, variable.constraint(write))
            writes.append(write)
        count = optimizers.counter(optimizer) if global_step is None else global_step
        with tf.control_dependencies(writes):
            return tf.no_op() if count is None else tf.group(tf1.assign_add(count, 1))

    def step(self, gradient: float, written: Optional[float]) -> Tuple[Arrays, Arrays]:
        use = self._use
        use.held.clear()
        use.load(self.start)
        feed = use.feed(self._batch)
        feed.update((self._inputs[name], values) for name, values in self.patterns.items())
        feed.update({self._gradient: gradient, self._written: written or 0.0, self._kept: float(written is None)})
        with self.side.functions.running("The train op of " + self.side.functions.label):
            self._last = use.session.run(self._rates)
            arrived, _ = use.session.run((self._arrived, self._train), feed)
        self.calls += 1
        self.updates.update((name, count * self.calls) for name, count in self._each_call.items())
        variables = use.variables()
        return arrived, use.session.run({name: variables[name] for name in arrived})

    def last_rate(self, optimizer: Any) -> float:
        return float(self._last[id(optimizer)])

    def schedule(self, optimizer: Any) -> Schedule:
        """Winds forward each variable that the rate depends on, at the pace that the dry steps showed."""
        rate, session = self._rates[id(optimizer)], self._use.session
        makers = ancestors(rate.op)
        values = [tf.make_ndarray(op.get_attr("value")) for op in makers if op.type == "Const"]
        marks = [float(number) for value in values if value.dtype.kind in "fi" for number in np.ravel(value)[:32]]
        now = {variable: session.run(variable) for variable in self._counters if variable.op in makers}
        updates = self.calls * self._applied[id(optimizer)]
        paces = {variable: (value - self._counters[variable]) / updates for variable, value in now.items()}
        fastest = max([abs(pace) for pace in paces.values()] + [0]) or 1
        marks = sorted({mark / fastest for mark in marks})
        steps, rates = schedule_steps(marks), []
        for step in steps:
            for variable, pace in paces.items():
                variable.load(self._counters[variable] + pace * step, session)
            rates.append(float(session.run(rate)))
        for variable, value in now.items():
            variable.load(value, session)
        # A variable that is no whole-number counter, such as the rate itself, need not move in a straight line.
        whole = all(pace == int(pace) for pace in paces.values())
        kept = len(steps) if whole else 1
        return {"steps": steps[:kept], "rates": rates[:kept], "marks": marks, "whole": whole}

    def _name(self, variable: Any) -> str:
        return variable.op.name

    def _made_up(self, name: str) -> Any:
        return self._gradient * self._inputs[name]
