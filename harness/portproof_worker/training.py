"""Records how the reference learns: its step, its optimizers' rules and rates, and its first steps."""

import collections
import contextlib
from typing import Any, Dict, List, Mapping

from portproof_shared.errors import UserError
from portproof_shared.memory import Room
from portproof_shared.tracefile import TraceWriter
from portproof_shared.training_probes import SMALL_MODEL, around_optimizer, examine_step, rule_rates, run_batches
from portproof_worker import training_optimizers as optimizers
from portproof_worker.training_curves import first_steps
from portproof_worker.training_steps import DrySteps, EagerSteps, GraphSteps


def record(side: Any, job: Mapping[str, Any], writer: TraceWriter) -> None:
    """Write the section "training"."""
    has_step = side.functions.has("step")
    if not has_step and not _has_optimizer(side):
        writer.put("training", {"absent": True})
        return
    if side.graph_mode and not has_step and side.losses_source is None:
        raise UserError("In graph mode the optimizer needs something to minimise. Define losses() or step().")
    Room().require_training(side.weight_count())
    with side.preserved():
        side.set_weights(side.probe_weights())
        with side.preserved(), contextlib.ExitStack() as stack:
            steps = GraphSteps(side, stack) if side.graph_mode else EagerSteps(side, _learning(side), stack)
            section = _examine(steps, writer)
        section.update(own_step=has_step, runs=[])
        if side.losses_source and job["steps"]:
            small = sum(values.size for values in steps.start.values()) < SMALL_MODEL
            del steps
            section["runs"] = [_run(side, job["steps"], number, writer) for number in range(2 if small else 1)]
    writer.put("training", section)


def _has_optimizer(side: Any) -> bool:
    if not side.graph_mode:
        return side.optimizer is not None
    with side.use({}) as use:
        return use.optimizer is not None


def _learning(side: Any) -> List[str]:
    """The weights that the default step trains: those with a gradient, or with no losses, all that may have one."""
    if side.losses_source and not side.functions.has("step"):
        traced = side.traced("losses", side.batch())
        if traced.gradient_failure:
            raise UserError(traced.gradient_failure)
        return list(traced.gradients.shapes)
    return [name for name, info in side.weights.items() if info.trainable]


def _examine(steps: DrySteps, writer: TraceWriter) -> Dict[str, Any]:
    label = steps.side.functions.label
    weights = examine_step(steps.step, steps.patterns, steps.start)
    if not weights:
        raise UserError("The training step of {} gives no weight of the model to an optimizer.".format(label))
    members: Dict[Any, List[str]] = collections.OrderedDict()
    for name, seen in weights.items():
        optimizer, variable = steps.owners[name]
        seen["pace"] = steps.updates[name] / steps.calls
        around = around_optimizer(seen, steps.last_rate(optimizer))
        key = (optimizer, optimizers.decays(optimizer, variable), tuple(sorted(around.items())))
        members.setdefault(key, []).append(name)

    groups: List[Dict[str, Any]] = []
    schedules: Dict[int, Any] = {}
    for (optimizer, decayed, items), names in members.items():
        with steps.side.functions.running("The optimizer of " + label):
            if id(optimizer) not in schedules:
                schedules[id(optimizer)] = steps.schedule(optimizer)
            schedule = schedules[id(optimizer)]
            moves = optimizers.stand_in_moves(optimizer, decayed, rule_rates(schedule["rates"]), dict(items))
            settings = dict(optimizers.settings(optimizer), **({} if decayed else {"weight_decay": 0.0}))
        writer.add_array("training/moves/{}".format(len(groups)), moves)
        kind = type(optimizer).__name__
        groups.append({"kind": kind, "settings": settings, "around": dict(items), "weights": names, **schedule})
    return {"weights": weights, "groups": groups}


def _run(side: Any, count: int, number: int, writer: TraceWriter) -> Dict[str, Any]:
    run = first_steps(side, run_batches(count, number))
    for step, draws in enumerate(run.draws):
        for key, values in draws.items():
            writer.add_array("training/draws/{}/{}/{}".format(number, step, key), values)
    return {"curves": run.curves, "draws": [list(draws) for draws in run.draws], "shared": run.shared}
