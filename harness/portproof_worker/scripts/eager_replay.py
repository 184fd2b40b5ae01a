"""Replaying what portproof_worker.scripts.eager_watch saw, eagerly or into a graph."""

import contextlib
import functools
from typing import Any, Callable, Dict, Iterable, List, Mapping, Optional, Sequence

import tensorflow as tf
from tensorflow.python.ops.resource_variable_ops import variable_accessed

from portproof_shared.errors import UserError
from portproof_shared.scripts import flow
from portproof_shared.scripts.flow import Op, Value
from portproof_shared.scripts.frames import called_from
from portproof_shared.scripts.replay import replay
from portproof_shared.scripts.watch import Phase, Update
from portproof_worker import training_optimizers
from portproof_worker.eager import EagerSide
from portproof_worker.naming import identity, raw_variable
from portproof_worker.scripts import optimizers
from portproof_worker.scripts.eager_watch import EagerWatch
from portproof_worker.scripts.replay import UNFOLLOWED_GRADIENTS, Counterpart, Given, PhaseReplay
from portproof_worker.side import WeightInfo


class EagerReplay(PhaseReplay):
    def __init__(self, watch: EagerWatch) -> None:
        super().__init__(watch)
        self._watch = watch
        self._rewind()
        self._evaluation = {phase: self._in_evaluation_mode(phase) for phase, _, _ in self.groups}
        self.has_evaluation = all(self._evaluation.values())

    def _rewind(self) -> None:
        for handle, value in self._watch.initial.items():
            if value is not None and handle in self._watch.variables:
                self._watch.variables[handle].assign(value)

    def build(self) -> Any:
        self._rewind()
        updates = [update for phase in self.phases for update in phase.updates]
        for update in updates:
            optimizers.hold_rate(update.optimizer, self.rates[id(update.optimizer)])
        ops = flow.ancestry(root for phase in self.phases for root in phase.roots)
        networks = {id(op.recipe.call.layer): op.recipe.call.layer for op in ops if op.recipe.call}
        variables = {value: value.content for op in ops for value in op.reads if value.op is None and value.weights}
        return [*networks.values(), *variables.values()], [update.optimizer for update in updates]

    def open(self, functions: Any, job: Mapping[str, Any]) -> Any:
        watch, learnt = self._watch, self.learnt

        class Side(EagerSide):
            def _add_weights(self, candidates: List[WeightInfo], overwritten: Callable[[str], bool]) -> None:
                def as_watched(info: WeightInfo) -> WeightInfo:
                    variable = self._raw[info.name]
                    trainable = bool(watch.value(variable.handle).weights & learnt)
                    return info._replace(trainable=trainable, loaded=watch.origins.came_from_outside(variable))

                infos = list(map(as_watched, candidates))
                super()._add_weights(infos, lambda name: watch.origins.was_overwritten(self._raw[name]))

        return Side(functions, job)

    def weight_names(self, side: Any, update: Update) -> List[str]:
        own = {identity(variable) for _, variable in update.detail.pairs}
        return [name for name, variable in side.variables.items() if identity(variable) in own]

    def scheduled(self, update: Update) -> Optional[Callable[[int], float]]:
        self._rewind()
        count = training_optimizers.counter(update.optimizer)
        return None if count is None else optimizers.scheduled(update.optimizer, int(count.numpy()))

    def run_outputs(self, model: Any, phase: Phase, positions: List[int], given: Given, training: bool) -> List[Any]:
        evaluation = self._evaluation[phase] if self.has_evaluation and not training else None
        outputs, places = evaluation or (self.outputs[phase], {value: value for value in given})
        roots = [outputs[at] for at in positions]
        writes = _writes(phase, roots) if training else ()
        return _run(roots, {places[value]: given[value] for value in places}, writes)

    def run_loss(self, model: Any, phase: Phase, given: Given) -> Any:
        terms = _run(phase.roots, given, _writes(phase, phase.roots), self.learnt & ~phase.weights)
        # A tape sums a loss that is no scalar.
        terms = [tf.reduce_sum(term) if term.shape.ndims else term for term in terms]
        return sum(terms[1:], terms[0])

    def step(self, model: Any, optimizer: Any, **batch: Any) -> None:
        for phase in self.phases:
            given = [value for update in phase.updates for value, _ in update.detail.pairs]
            read = dict.fromkeys([*given, *(value for op in flow.ancestry(given) for value in op.reads)])
            computed = {value: self._watch.gradients[value] for value in read if value in self._watch.gradients}
            if (phase.repeats > 1 and computed.keys() != set(given)) or not computed:
                raise UserError(UNFOLLOWED_GRADIENTS)
            with tf.GradientTape() as tape:
                loss = self.run_loss(model, phase, self.given(phase, batch))
            gradients = dict(zip(computed, map(tf.convert_to_tensor, tape.gradient(loss, list(computed.values())))))
            for update in phase.updates:
                treated = _run([value for value, _ in update.detail.pairs], gradients)
                update.optimizer.apply_gradients(list(zip(treated, (each for _, each in update.detail.pairs))))
                _run([], {}, update.detail.after)

    def _in_evaluation_mode(self, phase: Phase) -> Optional[Counterpart]:
        """Call the Keras layers again with training=False. Gives the outputs, and where each input enters then."""
        watch, outputs = self._watch, self.outputs[phase]
        ops = [op for op in flow.ancestry(outputs) if op.active]
        if any(op.recipe.call is None for op in ops if any(value.held for value in op.operands)):
            return None
        calls = dict.fromkeys(op.recipe.call for op in ops if op.recipe.call)
        made: Dict[Any, Any] = {}
        roots = []

        def tensor(value: Value) -> Any:
            if value.op is None or not (value.active or value.held):
                return watch.tagged(_leaf(value), value)
            if (value.op.serial, value.index) not in made:
                results = _run_one(value.op, list(map(tensor, value.op.reads)))
                made.update(((value.op.serial, index), result) for index, result in enumerate(results))
            return made[value.op.serial, value.index]

        with contextlib.ExitStack() as stack:
            watch.install(stack)
            for call in calls:
                args, kwargs = call.arguments(tensor)
                args = (*args[:1], *(False if each is True else each for each in args[1:]))
                kwargs = dict(kwargs, training=False) if "training" in kwargs else kwargs
                results = tf.nest.flatten(called_from(call.frames, functools.partial(call.layer, *args, **kwargs)))
                made.update(zip(call.returned, results))
                roots += [watch.value(each) for each in results if hasattr(each, "_numpy")]
        self._rewind()
        return self.counterpart(phase, roots)


def _writes(phase: Phase, roots: Sequence[Value]) -> List[Op]:
    """The statistics that were stored on the way to the roots."""
    ops = set(flow.ancestry(roots))
    has_layers = any(op.recipe.call for op in ops)
    return [
        write
        for write in phase.updates[0].detail.before
        if (write.recipe.call or not has_layers)
        and all(op in ops for op in flow.ancestry(write.reads) if op.kind == flow.PRODUCT)
        and any(op in ops for op in flow.ancestry(write.reads) if op.active)
    ]


def _leaf(value: Value) -> Any:
    if value.held:
        variable_accessed(raw_variable(value.content))
        return value.content.handle
    return value.content if value.dtype == "other" else tf.constant(value.content)


def _run(roots: Sequence[Value], given: Given, writes: Iterable[Op] = (), frozen: int = 0) -> List[Any]:
    def run(op: Op, tensors: List[Any]) -> Sequence[Any]:
        for at, value in enumerate(op.reads):
            if op.recipe.taped and value.active and value.op and not value.op.recipe.taped and value.dtype == "float":
                tensors[at] = tensors[at] if value.op.recipe.type == "StopGradient" else tf.stop_gradient(tensors[at])
        results = _run_one(op, tensors)
        is_frozen = any(value.op is None and value.weights & frozen for value in op.reads)
        return [tf.stop_gradient(each) for each in results] if is_frozen else results

    return replay(roots, given, _leaf, run, writes)


def _run_one(op: Op, tensors: List[Any]) -> Sequence[Any]:
    recipe = op.recipe
    return called_from(recipe.frames, functools.partial(recipe.run, tensors), recipe.layer)
