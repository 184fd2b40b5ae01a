"""Replaying what portproof_worker.scripts.session_watch saw, in a fresh graph for each use."""

import copy
import re
from typing import Any, Callable, Dict, List, Mapping, Optional, Tuple

import numpy as np
import tensorflow as tf

from portproof_shared.errors import UserError
from portproof_shared.scripts import flow
from portproof_shared.scripts.watch import Phase, Update
from portproof_worker.graphmode import GraphSide
from portproof_worker.scripts import optimizers
from portproof_worker.scripts.graphs import VARIABLES, awaited, copied, variable_behind
from portproof_worker.scripts.replay import UNFOLLOWED_GRADIENTS, Counterpart, Given, PhaseReplay
from portproof_worker.scripts.session_watch import SessionWatch
from portproof_worker.side import WeightInfo
from portproof_worker.versions import tf1

_SCOPE = "replay"
_ASSIGNMENTS = {"Assign": tf1.assign, "AssignAdd": tf1.assign_add, "AssignSub": tf1.assign_sub}


class SessionReplay(PhaseReplay):
    def __init__(self, watch: SessionWatch) -> None:
        super().__init__(watch)
        self._watch, self.ahead = watch, watch.schedules
        self._trained = {
            phase: {each.op.name for u in phase.updates for _, each in u.detail.pairs} for phase in self.phases
        }
        self._evaluation = self._evaluation_settings()
        self._towers = {phase: self._tower(phase) for phase, _, _ in self.groups}
        self.has_evaluation = self._evaluation is not None or all(self._towers.values())

    def _tower(self, phase: Phase) -> Optional[Tuple[Counterpart, Dict[Any, Any]]]:
        """A copy of the model that the script builds for validation, and what it is fed."""
        for run, fed in self._watch.towers.items():
            found = self.counterpart(phase, run.roots)
            if found and [each.weights for each in found[0]] == [each.weights for each in self.outputs[phase]]:
                read = {op.name for op in awaited(each.content.op for each in found[0]) if op.type in VARIABLES}
                if read <= self._read().keys():
                    return found, fed
        return None

    def _read(self) -> Dict[str, str]:
        """The kind of each variable that training reads."""
        roots = [root.content.op for phase in self.phases for root in phase.roots]
        roots += [write for phase in self.phases for write in self._statistics(phase, phase.roots)]
        return {op.name: op.type for op in awaited(roots) if op.type in VARIABLES}

    def _evaluation_settings(self) -> Optional[Dict[Any, Any]]:
        """What the graph's switches are fed outside training: as the script does, or else with each flag false."""
        needed = awaited(self.outputs[phase][at].content.op for phase, _, positions in self.groups for at in positions)
        fed = {
            tensor: value for each in self._watch.fed.values() for tensor, value in each.items() if not np.ndim(value)
        }
        switches = [tensor for tensor in fed if tensor.op in needed and tensor.dtype in (tf.bool, tf.float32)]
        shown = self._watch.evaluation
        if shown is not None and all(each in shown or each.op.inputs for each in switches):
            return {tensor: shown.get(tensor) for tensor in [*switches, *shown]}
        return dict.fromkeys(switches, False) if switches and all(each.dtype == tf.bool for each in switches) else None

    def build(self) -> Any:
        watch, trained, read = self._watch, set().union(*self._trained.values()), self._read()
        model = {
            name: tf1.Variable(watch.initial[name], name in trained, name=name, constraint=variable.constraint,
                               use_resource=read[name] == "VarHandleOp")
            for name, variable in watch.variables().items()
            if name in read
        }  # fmt: skip
        return model, {
            id(each.optimizer): self._fresh(each.optimizer) for phase in self.phases for each in phase.updates
        }

    def _fresh(self, optimizer: Any) -> Any:
        rate = self.rates[id(optimizer)]
        if not optimizers.is_tf_train(optimizer):
            return type(optimizer).from_config(dict(self._watch.configs[id(optimizer)], learning_rate=rate, decay=0.0))
        other = copy.copy(optimizer)
        vars(other).update(_slots={}, _non_slot_dict={})
        vars(other).update((name, {}) for name in vars(optimizer) if name.endswith("_dependency_names"))
        vars(other).update((name, []) for name in vars(optimizer) if name.endswith("_checkpoint_dependencies"))
        optimizers.hold_rate(other, rate)
        return other

    def open(self, functions: Any, job: Mapping[str, Any]) -> Any:
        watch = self._watch

        class Side(GraphSide):
            def layer_of(self, node: Any) -> str:
                return re.sub("^" + _SCOPE + r"(_\d+)?/?", "", super().layer_of(node))

            def _add_weights(self, candidates: List[WeightInfo], overwritten: Callable[[str], bool]) -> None:
                infos = [info._replace(loaded=info.name in watch.loaded) for info in candidates]
                super()._add_weights(infos, watch.assigned.__contains__)

        return Side(functions, job)

    def weight_names(self, side: Any, update: Update) -> List[str]:
        return [variable.op.name for _, variable in update.detail.pairs]

    def scheduled(self, update: Update) -> Optional[Callable[[int], float]]:
        return None

    def _statistics(self, phase: Phase, roots: List[flow.Value]) -> List[Any]:
        """The writes that store something of the way to the roots."""
        ops, found = set(flow.ancestry(roots)), []
        for write in dict.fromkeys(self._watch.writes[phase]):
            variable = variable_behind(write.inputs[0].op)
            made = [op for op in flow.ancestry([self._watch.flow.value(write.inputs[1], {})]) if op.active]
            if (
                variable is not None
                and variable.name in self._watch.initial
                and self._watch.initial[variable.name].ndim
            ):
                found += [write] * (
                    any(op in ops for op in made) and all(op in ops for op in made if op.kind == flow.PRODUCT)
                )
        return found

    def _copy(self, model: Any, roots: List[Any], known: Mapping[Any, Any], frozen: Any = ()) -> List[Any]:
        """`known` has a tensor or an array for each of the script's tensors that is not to be computed."""
        made: Dict[Any, Any] = {}

        def replace(tensor: Any) -> Any:
            if tensor not in made and isinstance(tensor, tf.Tensor):
                variable = variable_behind(tensor.op)
                if known.get(tensor) is not None:
                    made[tensor] = tf.convert_to_tensor(known[tensor], tensor.dtype)
                elif tensor.op.type in VARIABLES:
                    made[tensor] = model[tensor.op.name].op.outputs[0]
                elif variable is not None and _is_plain_read(tensor.op):
                    read = model[variable.name].read_value()
                    made[tensor] = tf.stop_gradient(read) if variable.name in frozen else read
            return made.get(tensor)

        graph = tf1.get_default_graph()
        return copied(roots, replace, graph.unique_name(_SCOPE, mark_as_used=False))

    def _run(
        self, model: Any, phase: Phase, roots: List[flow.Value], known: Dict[Any, Any], stores: bool, frozen: Any = ()
    ) -> List[Any]:
        writes = self._statistics(phase, roots) if stores else []
        made = self._copy(model, [root.content for root in roots] + writes, {**self._watch.fed[phase], **known}, frozen)
        for write in made[len(roots) :]:
            tf1.add_to_collection(tf1.GraphKeys.UPDATE_OPS, write)
        return made[: len(roots)]

    def run_outputs(self, model: Any, phase: Phase, positions: List[int], given: Given, training: bool) -> List[Any]:
        tower = self._towers[phase] if self.has_evaluation and self._evaluation is None and not training else None
        if tower:
            (outputs, places), fed = tower
            known = {**fed, **_by_tensor({places[value]: given[value] for value in places})}
            return self._run(model, phase, [outputs[at] for at in positions], known, False)
        known = {**({} if training else self._evaluation or {}), **_by_tensor(given)}
        return self._run(model, phase, [self.outputs[phase][at] for at in positions], known, training)

    def run_loss(self, model: Any, phase: Phase, given: Given) -> Any:
        frozen = set().union(*self._trained.values()) - self._trained[phase]
        terms = self._run(model, phase, phase.roots, _by_tensor(given), True, frozen)
        terms = [term if term.shape.ndims == 0 else tf.reduce_sum(term) for term in terms]
        return sum(terms[1:], terms[0])

    def step(self, model: Any, optimizer: Any, **batch: Any) -> Any:
        done: List[Any] = []
        for phase in self.phases:
            with tf.control_dependencies(list(done)):
                given = {value: tf.identity(tensor) for value, tensor in self.given(phase, batch).items()}
                loss = self.run_loss(model, phase, given)
            raws = [raw for update in phase.updates for raw in self._watch.raw_gradients(update.detail)]
            names = [self._watch.gradients[raw][1] for raw in raws]
            if len(set(names)) < len(names):
                raise UserError(UNFOLLOWED_GRADIENTS)
            gradients = dict(zip(raws, map(tf.convert_to_tensor, tf1.gradients(loss, [model[name] for name in names]))))
            for update in phase.updates:
                pairs = update.detail.pairs
                treated = self._copy(model, [each for each, _ in pairs], {**self._watch.fed[phase], **gradients})
                variables = [model[variable.op.name] for _, variable in pairs]
                done.append(optimizer[id(update.optimizer)].apply_gradients(list(zip(treated, variables))))
            with tf.control_dependencies(list(done)):
                done += self._constraints(model, phase)
        return [done, tf1.get_collection(tf1.GraphKeys.UPDATE_OPS)]

    def _constraints(self, model: Any, phase: Phase) -> List[Any]:
        """What the script itself writes to the weights after their update."""
        writes = [
            (write, variable.name)
            for write in dict.fromkeys(self._watch.writes[phase])
            for variable in [variable_behind(write.inputs[0].op)]
            if variable is not None and variable.name in self._trained[phase]
        ]
        values = self._copy(model, [write.inputs[1] for write, _ in writes], self._watch.fed[phase])
        return [
            _ASSIGNMENTS[write.type.replace("VariableOp", "")](model[name], value)
            for (write, name), value in zip(writes, values)
        ]


def _is_plain_read(operation: Any) -> bool:
    is_read = operation.type in ("Identity", "ReadVariableOp") and operation.inputs[0].op.type in VARIABLES
    return is_read and operation._get_control_flow_context() is None and operation.outputs[0].dtype != tf.resource


def _by_tensor(given: Given) -> Dict[Any, Any]:
    return {value.content: tensor for value, tensor in given.items()}
