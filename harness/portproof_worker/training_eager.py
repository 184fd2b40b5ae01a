"""The step of an eager reference: its step(), its Keras model's own train_step, or the default one."""

import collections
import contextlib
from typing import Any, Callable, Dict, Iterable, Iterator, List, Mapping, Optional, Tuple

import numpy as np
import tensorflow as tf

from portproof_shared.operations import DRAWS
from portproof_shared.reachable import Reachable
from portproof_shared.trainer import Arrival, Cycle, StepTrial, Trainer
from portproof_shared.training_probes import Arrays, Description, pattern, schedule_steps, walk_length, walked_schedule
from portproof_worker import compiled, taps
from portproof_worker import training_hooks as hooks
from portproof_worker import training_optimizers as optimizers
from portproof_worker.naming import identity, is_layer, raw_variable
from portproof_worker.nodes import as_array
from portproof_worker.notes import replaced
from portproof_worker.traceable import without_gpu_twins
from portproof_worker.versions import is_frameworks


class EagerTrainer(Trainer):
    def __init__(self, side: Any, stack: contextlib.ExitStack) -> None:
        start = side.get_weights(name for name, info in side.weights.items() if info.trainable)
        patterns = {name: pattern(name, values.shape) for name, values in start.items()}
        own_step = side.functions.has("step") or compiled.own_train_step(side.model) is not None
        super().__init__(start, patterns, own_step, bool(side.losses_source))
        self.side = side
        self.variables: Dict[str, Any] = side.variables
        self._names = {identity(variable): name for name, variable in side.variables.items()}
        self._code = [side.functions.table.get("step") or compiled.own_train_step(side.model), side.scheduler]
        self._roots = [*self._code, side.model, side.optimizer, side.functions.table.get("losses")]
        self._built = self._reach(self._roots)
        known = [*self._built.tensors.values(), *map(raw_variable, side.variables.values())]
        self._first = {id(item): (item, item.read_value()) for item in known if isinstance(item, tf.Variable)}
        own = vars(side.model).values() if is_layer(side.model) and not side.functions.has("step") else ()
        self._marks = self._reach([*self._code, [value for value in own if type(value) is int]]).marks()
        self._reached: Optional[List[str]] = None  # the weights that the losses depend on
        self._sparse: Dict[str, bool] = {}
        self._trial, self._cycle = StepTrial(), Cycle(1, [], {})
        held = [each for each in tf.nest.flatten(side.optimizer) if hasattr(each, "apply_gradients")]
        self.optimizers = [each for each in map(optimizers.innermost, held) if optimizers.has_rate(each)]
        for each in {*held, *self.optimizers}:
            stack.enter_context(optimizers.left_unbuilt(each))
        stack.callback(self._restore, dict(self._first))
        self._forget_training()
        self._graph = self._losses_graph()

    @staticmethod
    def _reach(roots: List[Any]) -> Reachable:
        def is_tensor(thing: Any) -> bool:
            return isinstance(thing, (tf.Variable, tf.Tensor, tf.Graph, tf.DType, tf.TensorShape))

        def is_plain(thing: Any) -> bool:
            return not is_layer(thing) and not any(map(is_frameworks, type(thing).__mro__))

        return Reachable(roots, is_tensor, is_plain)

    def _forget_training(self) -> None:
        """An optimizer that was saved, or is live, may have trained before."""
        for optimizer in self.optimizers:
            count = optimizers.counter(optimizer)
            if count is not None and count.numpy():
                self.is_unused = False
                first = getattr(optimizer, "initial_accumulator_value", 0)
                held = optimizer.variables() if callable(optimizer.variables) else optimizer.variables
                for item in [raw_variable(each) for each in held if each.shape or each is count]:
                    self._first[id(item)] = item, tf.fill(item.shape, tf.cast(first * bool(item.shape), item.dtype))

    def _restore(self, values: Mapping[int, Tuple[Any, Any]]) -> None:
        self._built.restore()
        for variable, value in {**self._first, **values}.values():
            variable.assign(value)

    def restart(self) -> None:
        self._restore({})
        self.load(self.start)

    def load(self, values: Mapping[str, np.ndarray]) -> None:
        self.side.set_weights(values)

    def read(self, names: Iterable[str]) -> Arrays:
        return self.side.get_weights(names)

    def state(self) -> Dict[str, Any]:
        variables = {str(key): variable for key, (variable, _) in self._first.items()}
        numeric = {path: item for path, item in variables.items() if item.dtype.is_floating or item.dtype.is_integer}
        return dict(self._reach(self._roots).numbers if self.own_step else {}, **numeric)

    def shape(self, tensor: Any) -> Any:
        return tuple(tensor.shape.as_list()) if tensor.shape.ndims is not None else None

    def value(self, tensor: Any) -> np.ndarray:
        return as_array(tensor.numpy())

    def assign(self, tensor: Any, number: float) -> None:
        tensor.assign(tf.fill(tensor.shape, tf.cast(tf.constant(number, tf.float64), tensor.dtype)))

    def name_of(self, tensor: Any) -> str:
        is_variable = hasattr(tensor, "assign") and hasattr(raw_variable(tensor), "handle")
        return self._names.get(identity(tensor), "") if is_variable else ""

    def marks(self) -> List[int]:
        return self._marks

    def losses(self, batch: int) -> Dict[str, float]:
        with self._running(), self.side.preserved():
            arrays = self.side.batch(batch)
            terms = self._graph.run(arrays)["outputs"] if self._graph else self.side.losses(self.side.tensors(arrays))
        return collections.OrderedDict((term, float(value)) for term, value in terms.items())

    def losses_gradient(self, batch: int) -> Arrays:
        self._trial = StepTrial()
        with self._running():
            found = self._default_gradients(batch)
        return {name: self.take(name, self._dense(gradient)) for name, gradient in found.items()}

    def call(self, batch: int, trial: StepTrial) -> Cycle:
        if not self.own_step and self._reached is None:
            with self._running():
                found = self._default_gradients(batch) if self.has_losses else self.start
            self._reached = list(found)
            self._sparse = {name: isinstance(gradient, tf.IndexedSlices) for name, gradient in found.items()}
        self._trial, self._cycle = trial, Cycle(1, [], {})
        with self._running(), optimizers.intercepted(self._update), hooks.gradients_through(self._changed):
            if self.own_step:
                self._own_step(self.side.tensors(self.side.batch(batch)))
            else:
                self._default_step(batch)
        return self._cycle

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        def keep_first_value(create: Callable[..., Any], **settings: Any) -> Any:
            variable = create(**settings)
            if tf.executing_eagerly():
                self._first[id(variable)] = variable, variable.read_value()
            return variable

        with hooks.uncompiled(), hooks.fixed_randomness(), without_gpu_twins():
            with tf.variable_creator_scope(keep_first_value):
                yield
        self.side.reset()
        taps.drain()

    def _own_step(self, tensors: Dict[str, Any]) -> None:
        side = self.side
        if side.functions.has("step"):
            hooks.call_step(side, side, tensors)
            return
        inputs, targets = ({spec["name"]: tensors[spec["name"]] for spec in specs}
                           for specs in (side.input_specs, side.target_specs))  # fmt: skip
        with side.functions.running("train_step() in " + side.functions.label):
            side.model.train_step(compiled.as_data(side.model, inputs, targets))

    def _losses_graph(self) -> Any:
        """The losses as already traced, which run many times faster, unless their random numbers need fixing."""
        if self.own_step or not self.has_losses:
            return None
        traced = self.side.traced("losses", self.side.batch())
        return None if traced.gradient_failure or any(node.op in DRAWS for node in traced.exported.nodes()) else traced

    def _default_gradients(self, batch: int, scale: Any = 1.0) -> Dict[str, Any]:
        if self._graph and self._reached is not None:
            values = self._graph.run(self.side.batch(batch))["gradients"]
            found = {name: tf.constant(values[name]) for name in self._reached if name in values}
            return {
                name: self._changed(self.variables[name], each * tf.cast(scale, each.dtype))
                for name, each in found.items()
            }
        with tf.GradientTape() as tape:
            total = self.side.losses(self.side.tensors(self.side.batch(batch)))["total"]
        with self.side.functions.running("The gradient of the reference's losses"):
            sources = {name: self.variables[name] for name in self.start}
            found = tape.gradient(total, sources, tf.cast(scale, total.dtype))
        return collections.OrderedDict((name, found[name]) for name in self.start if found[name] is not None)

    def _default_step(self, batch: int) -> None:
        """As fit() would, Keras 3 gets a scaled loss, since its optimizer divides."""
        optimizer = hooks.only_optimizer(self.side, self.side.optimizer)
        scale = optimizer.scale_loss(tf.constant(1.0)) if optimizers.is_keras_3(optimizer) else 1.0
        if self._trial.size is None and self.has_losses:
            found = self._default_gradients(batch, scale)
        else:
            found = {name: self._changed(self.variables[name], None) for name in self._reached or ()}
        with self.side.functions.running("The optimizer of " + self.side.functions.label):
            optimizer.apply_gradients([(gradient, self.variables[name]) for name, gradient in found.items()])

    @staticmethod
    def _dense(gradient: Any) -> np.ndarray:
        return as_array(tf.convert_to_tensor(gradient).numpy())

    def _changed(self, source: Any, gradient: Any) -> Any:
        """Always dense: whether an optimizer skips rows is measured on the stub."""
        name, trial = self.name_of(source), self._trial
        if name not in self.start or not tf.executing_eagerly():
            return gradient
        self._sparse.setdefault(name, isinstance(gradient, tf.IndexedSlices))
        if trial.size is None and gradient is not None:
            gradient = tf.convert_to_tensor(gradient) * trial.factor
        else:
            gradient = tf.cast(self.made_up(name, trial.size or 0.0), raw_variable(source).dtype)
        if not self.optimizers:
            self._cycle.computed[name] = self._cycle.computed.get(name, 0) + self.take(name, self._dense(gradient))
        return gradient

    def _update(self, optimizer: Any, pairs: optimizers.Pairs, global_step: Any, proceed: Callable[[], Any]) -> Any:
        trial, rate = self._trial, float(optimizers.current_rate(optimizer))
        named = [
            (self.name_of(variable), gradient, variable) for gradient, variable in optimizers.clipped(optimizer, pairs)
        ]
        named = [item for item in named if item[0] in self.start]
        for name, gradient, _ in named:
            values = self.take(name, self._dense(gradient))
            self._cycle.arrivals.append(Arrival(name, values, rate, optimizer, self._sparse.get(name, False)))
        if trial.keep is None:
            return proceed()
        for name, _, variable in named:
            raw = raw_variable(variable)
            if trial.keep != 1:
                raw.assign(
                    tf.cast(trial.written * self.patterns[name], raw.dtype) if trial.written else trial.keep * raw
                )
            if getattr(variable, "constraint", None) is not None and not optimizers.is_keras_3(optimizer):
                raw.assign(variable.constraint(raw))
        return self._counted(optimizer, global_step)

    @staticmethod
    def _counted(optimizer: Any, global_step: Any) -> Any:
        count = optimizers.counter(optimizer) if global_step is None else global_step
        return None if count is None or optimizers.is_keras_3(optimizer) else count.assign_add(1)

    def schedule(self, optimizer: Any, total_steps: Optional[int]) -> Description:
        """The rate at the optimizer's updates."""
        source, count = optimizers.rate_source(optimizer), optimizers.counter(optimizer)
        self.restart()
        if self.own_step and not optimizers.is_schedule(source) and self._may_set(source):
            rates = self._walk(optimizer, total_steps or walk_length(self.marks(), self.is_small))
            return walked_schedule(rates, self.marks())
        marks = optimizers.numbers_in(source) if optimizers.is_schedule(source) else []
        steps = schedule_steps([*marks, total_steps or 0])
        rates = [float(optimizers.current_rate(optimizer))] * len(steps)
        if count is not None and (callable(source) or getattr(optimizer, "_initial_decay", False)):
            every = optimizers.calls_per_update(optimizer)
            for position, step in enumerate(steps):
                count.assign(step * every + every - 1)
                rates[position] = float(optimizers.current_rate(optimizer))
        return {"steps": steps, "rates": rates, "marks": marks, "whole": True}

    def _may_set(self, rate: Any) -> bool:
        """Whether the step's code can get at the rate."""
        code = self._reach(self._code)
        is_named = not {"lr", "learning_rate"}.isdisjoint(name.strip("_") for name in code.names)
        return is_named or callable(rate) or any(each is rate for each in code.tensors.values())

    def _walk(self, optimizer: Any, updates: int) -> List[float]:
        """Run the step with its work stubbed out: the losses, the model's call and the gradients keep their results."""
        rates: List[float] = []
        tensors = self.side.tensors(self.side.batch())

        def update(used: Any, pairs: optimizers.Pairs, global_step: Any, proceed: Callable[[], Any]) -> Any:
            if used is optimizer:
                rates.append(float(optimizers.current_rate(used)))
            return self._counted(used, global_step)

        def zeros(tape: Any, target: Any, sources: Any, *args: Any, **kwargs: Any) -> Any:
            return tf.nest.map_structure(blanks, sources)

        blanks = _remembering(lambda source: tf.zeros(source.shape, source.dtype))
        with self._running(), optimizers.intercepted(update), contextlib.ExitStack() as stack:
            stack.enter_context(replaced(tf.GradientTape, "gradient", zeros))
            models = [each for each in tf.nest.flatten(self.side.model) if is_layer(each) and callable(each)]
            for cls in {type(each) for model in models for each in [model, *getattr(model, "layers", ())]}:
                stack.enter_context(replaced(cls, "__call__", _remembering(cls.__call__)))
            for _ in range(updates * self.length):
                self._own_step(tensors)
                if len(rates) >= updates:
                    break
        return rates


def _remembering(function: Callable[..., Any]) -> Callable[..., Any]:
    """Computes once for each first argument, and shapes of the others."""
    results: Dict[Any, Any] = {}

    def call(first: Any, *args: Any, **kwargs: Any) -> Any:
        key = (id(first), *(tuple(each.shape) for each in args if isinstance(each, tf.Tensor)))
        if key not in results:
            results[key] = first, function(first, *args, **kwargs)
        return results[key][1]

    return call
