"""The step of a reference in graph mode: the train op that its step() returns, or the default one."""

import collections
import contextlib
from typing import Any, Callable, Dict, Iterable, List, Mapping, Optional, Set

import numpy as np
import tensorflow as tf
from tensorflow.python.util import nest

from portproof_shared.errors import UserError
from portproof_shared.trainer import Arrival, Cycle, StepTrial, Trainer
from portproof_shared.training_probes import Arrays, Description, pattern, schedule_steps, walk_length, walked_schedule
from portproof_worker import training_hooks as hooks
from portproof_worker import training_optimizers as optimizers
from portproof_worker.nodes import ancestors, as_array
from portproof_worker.versions import tf1


class GraphTrainer(Trainer):
    """One graph holds the step. What is fed at each call decides whether an update stands or is overwritten."""

    def __init__(self, side: Any, stack: contextlib.ExitStack) -> None:
        start = side.get_weights(name for name, info in side.weights.items() if info.trainable)
        patterns = {name: pattern(name, values.shape) for name, values in start.items()}
        super().__init__(start, patterns, side.functions.has("step"), bool(side.losses_source))
        self.side = side
        stack.enter_context(hooks.fixed_randomness())
        if self.has_losses:
            with side.use(side.batch()) as self._plain:
                self._terms = side.losses_of(self._plain.model, self._plain.tensors)
                self._plain_weights = [each for each in tf1.trainable_variables() if each.op.name in start]
                found = zip(self._plain_weights, tf1.gradients(self._terms["total"], self._plain_weights))
                self._plain_gradients = {a.op.name: tf.convert_to_tensor(b) for a, b in found if b is not None}
                side.start(self._plain)

        self._use = use = stack.enter_context(side.use(side.batch()))
        self._factor, self._keep, self._is_real = (tf1.placeholder_with_default(each, []) for each in (1.0, 1.0, True))
        self._awaiting: Set[Any] = set()  # the gradients made so far
        self._written = {name: tf1.placeholder_with_default(0.0, None) for name in start}
        self._gradients: Dict[str, List[Any]] = collections.defaultdict(list)
        self._sparse: Dict[str, bool] = {}
        self._rates: Dict[int, Any] = {}
        self._updates: List[Any] = []
        self._arrivals: List[Arrival] = []
        with hooks.gradients_through(self._changed), optimizers.intercepted(self._update):
            self._train = self._train_op()
        side.start(use)
        self.variables, self.session = use.variables(), use.session
        self._first = use.session.run({name: each for name, each in self.variables.items() if name not in start})

    def _train_op(self) -> Any:
        side, use = self.side, self._use
        if self.own_step:
            made = hooks.call_step(side, use, use.tensors)
            if made is None:
                raise UserError("step() in {} returned None. Return the train op.".format(side.functions.label))
            # Only its effects: a loss among the results would have the model run where gradients are fed.
            return [each for each in nest.flatten(made) if self._has_effect(getattr(each, "op", each))]
        optimizer, total = hooks.only_optimizer(side, use.optimizer), side.losses_of(use.model, use.tensors)["total"]
        variables = tf1.trainable_variables()
        pairs = [pair for pair in zip(tf1.gradients(total, variables), variables) if pair[0] is not None]
        counting = {"global_step": tf1.train.get_global_step()} if optimizers.is_tf_train(optimizer) else {}
        with side.functions.running("The optimizer of " + side.functions.label):
            return [optimizer.apply_gradients(pairs, **counting), tf1.get_collection(tf1.GraphKeys.UPDATE_OPS)]

    @staticmethod
    def _has_effect(operation: Any) -> bool:
        writes = ("Assign", "Apply", "Scatter", "PyFunc", "If")
        return isinstance(operation, tf.Operation) and any(
            word in each.type for each in _awaited(operation) for word in writes
        )

    def _changed(self, source: Any, gradient: Any) -> Any:
        """Always dense: whether an optimizer skips rows is measured on the stub."""
        name = source.op.name
        if name not in self.start:
            return gradient
        self._sparse.setdefault(name, isinstance(gradient, tf.IndexedSlices))
        dense = tf.convert_to_tensor(gradient) * tf.cast(self._factor, gradient.dtype)
        dense.set_shape(source.shape)
        self._gradients[name].append(dense)
        return dense

    def _update(self, optimizer: Any, pairs: optimizers.Pairs, global_step: Any, proceed: Callable[[], Any]) -> Any:
        with tf.control_dependencies(None):
            rate = self._rates[id(optimizer)] = optimizers.current_rate(optimizer)
        self.optimizers.append(optimizer)
        arriving = [pair for pair in optimizers.clipped(optimizer, pairs) if pair[1].op.name in self.start]
        names = [variable.op.name for _, variable in arriving]
        gradients = [tf.convert_to_tensor(gradient) for gradient, _ in arriving]
        if self._updates and self.is_ordered:
            earlier = {operation for each in gradients for operation in _awaited(each.op)}
            made_before = {each.op for name in names for each in self._gradients[name]} <= self._awaiting
            self.is_ordered = made_before or self._updates[-1] in earlier
        self._awaiting = {each.op for made in self._gradients.values() for each in made if _is_plain(each)}

        def note(rate: float, *values: np.ndarray) -> bool:
            for name, gradient in zip(names, values):
                arrival = Arrival(
                    name, self.take(name, gradient), float(rate), optimizer, self._sparse.get(name, False)
                )
                self._arrivals.append(arrival)
            return True

        def overwrite() -> Any:
            writes = []
            for (_, variable), values in zip(arriving, instead):
                # In place, as an optimizer writes: operations that follow may hold the variable's buffer.
                with tf.control_dependencies([tf1.assign_sub(variable, variable * 1)]):
                    write = tf1.assign_add(variable, values)
                if getattr(variable, "constraint", None) is not None:
                    write = tf1.assign(variable, variable.constraint(write))
                writes.append(write)
            return tf.group(*writes)

        instead = [
            variable * tf.cast(self._keep, gradient.dtype) + tf.cast(self._written[name], gradient.dtype)
            for name, (gradient, variable) in zip(names, arriving)
        ]
        # A Python call works inside the user's own conditions, where nothing can be fetched.
        with tf.control_dependencies([tf1.py_func(note, [rate, *gradients], tf.bool), *instead, *self._awaiting]):
            real = proceed()
        with tf.control_dependencies([tf.group(real)]):
            self._updates.append(tf.group(tf.cond(tf.identity(self._is_real), tf.no_op, overwrite)))
        return self._updates[-1]

    def restart(self) -> None:
        self.load(dict(self._first, **self.start))

    def load(self, values: Mapping[str, np.ndarray]) -> None:
        self._use.held.clear()
        self._use.load(values)

    def read(self, names: Iterable[str]) -> Arrays:
        return {
            name: self.value(self.variables[name]) if name in self.variables else self.start[name] for name in names
        }

    def call(self, batch: int, trial: StepTrial) -> Cycle:
        feed = self._use.feed(self.side.batch(batch))
        feed.update({self._factor: trial.factor, self._is_real: trial.keep is None, self._keep: trial.keep or 0.0})
        for name, tensors in self._gradients.items() if trial.size is not None else ():
            feed.update((each, self.made_up(name, trial.size or 0.0)) for each in tensors if _is_plain(each))
        for name, tensor in self._written.items() if trial.written else ():
            feed[tensor] = trial.written * self.patterns[name]
        self._arrivals = []
        with self.side.functions.running("The train op of " + self.side.functions.label):
            _, found = self._use.session.run((self._train, {} if self.optimizers else dict(self._gradients)), feed)
        # Operations run in any order, and the weights are listed in the model's.
        order = {name: position for position, name in enumerate(self.start)}
        arrivals = sorted(self._arrivals, key=lambda each: order[each.name])
        return Cycle(1, arrivals, {name: self.take(name, np.sum(values, 0)) for name, values in found.items()})

    def _of_losses(self, fetches: Any, batch: int) -> Any:
        plain = self._plain
        shared = {name: self.variables[name] for name in plain.variables() if name in self.variables}
        plain.held.clear()
        plain.load(self._use.session.run(shared))
        with self.side.functions.running("Running the reference"):
            return plain.session.run(fetches, plain.feed(self.side.batch(batch)))

    def losses(self, batch: int) -> Dict[str, float]:
        found = self._of_losses(dict(self._terms), batch)
        return collections.OrderedDict((term, float(found[term])) for term in self._terms)

    def losses_gradient(self, batch: int) -> Arrays:
        return {name: self.take(name, values) for name, values in self._of_losses(self._plain_gradients, batch).items()}

    def state(self) -> Dict[str, Any]:
        kinds = {name: each.dtype.base_dtype for name, each in self.variables.items()}
        return {name: self.variables[name] for name, kind in kinds.items() if kind.is_floating or kind.is_integer}

    def shape(self, tensor: Any) -> Any:
        return tuple(tensor.shape.as_list()) if tensor.shape.ndims is not None else None

    def value(self, tensor: Any) -> np.ndarray:
        return as_array(self._use.session.run(tensor))

    def assign(self, tensor: Any, number: float) -> None:
        self.load({tensor.op.name: np.full(self.shape(tensor), number).astype(tensor.dtype.base_dtype.as_numpy_dtype)})

    def name_of(self, tensor: Any) -> str:
        return tensor.op.name if tensor.op.name in self.side.weights else ""

    def marks(self) -> List[int]:
        """The constants that a count is compared with or divided by."""
        tests = [op for op in self._use.session.graph.get_operations() if op.type in ("FloorMod", "Mod", "Equal")]
        counted = [op for op in tests if any(each.name in self.counters for each in ancestors(op))]
        return [int(number) for op in counted for number in _constants(each.op for each in op.inputs) if number >= 2]

    def schedule(self, optimizer: Any, total_steps: Optional[int]) -> Description:
        """Winds the counters that the rate depends on. If it depends on any other variable that moves, walks."""
        rate = self._rates[id(optimizer)]
        makers = ancestors(rate.op)
        read = [name for name, each in self.variables.items() if each.op in makers]
        self.restart()
        every = len(_rates_in(self.cycle(StepTrial(0.0)), optimizer))
        paces = {name: self.counters[name] / every for name in read if name in self.counters}
        fastest = max(map(abs, paces.values()), default=1)
        marks = sorted({mark / fastest for mark in _constants(makers)})
        if not _is_plain(rate) or any(name not in paces and self._is_written(name) for name in read):
            last = total_steps or walk_length(marks + self.marks(), self.is_small)
            self.restart()
            walked = [
                each for _ in range(last * self.length) for each in _rates_in(self.call(0, StepTrial(0.0)), optimizer)
            ]
            return walked_schedule(walked[:last], marks)
        steps, rates = schedule_steps([*marks, total_steps or 0]), []
        self.restart()
        for step in steps if paces else steps[:1]:
            for name, pace in paces.items():
                self.assign(self.variables[name], self._first[name] + pace * step)
            rates.append(float(self._use.session.run(rate)))
        return {"steps": steps, "rates": rates if paces else rates * len(steps), "marks": marks, "whole": True}

    def _is_written(self, name: str) -> bool:
        run = {each for item in nest.flatten(self._train) for each in _awaited(getattr(item, "op", item))}
        return any("Assign" in op.type and self.variables[name].op in ancestors(op.inputs[0].op) for op in run)


def _rates_in(cycle: Cycle, optimizer: Any) -> List[float]:
    own = [each for each in cycle.arrivals if each.optimizer is optimizer]
    return [each.rate for each in own if each.name == own[0].name]


def _is_plain(tensor: Any) -> bool:
    """Outside every loop and condition, so that it can be fed and fetched."""
    return tensor.op._get_control_flow_context() is None and tensor.graph is tf1.get_default_session().graph


def _awaited(operation: Any) -> Set[Any]:
    """An operation, and all that must run before it."""
    seen, stack = set(), [operation]
    while stack:
        operation = stack.pop()
        if operation not in seen:
            seen.add(operation)
            stack += [tensor.op for tensor in operation.inputs] + list(operation.control_inputs)
    return seen


def _constants(operations: Iterable[Any]) -> List[float]:
    values = [tf.make_ndarray(op.get_attr("value")) for op in operations if op.type == "Const"]
    return [float(number) for value in values if value.dtype.kind in "fi" for number in np.ravel(value)[:32]]
