"""Records how the reference learns: the experiments on its step, and each optimizer's rule and rates."""

import collections
import contextlib
from typing import Any, Dict, List, Mapping, Optional

import numpy as np

from portproof_shared import experiments
from portproof_shared.errors import UserError
from portproof_shared.memory import Room
from portproof_shared.tracefile import TraceWriter
from portproof_shared.training_probes import Description, stub_rates
from portproof_worker import compiled
from portproof_worker import training_optimizers as optimizers
from portproof_worker.training_eager import EagerTrainer
from portproof_worker.training_graph import GraphTrainer


def record(side: Any, job: Mapping[str, Any], writer: TraceWriter) -> None:
    """Write the section "training"."""
    if not side.functions.has("step") and not _has_optimizer(side):
        writer.put("training", {"absent": True})
        return
    if side.graph_mode and not side.functions.has("step") and side.losses_source is None:
        raise UserError("In graph mode the optimizer needs something to minimise. Define losses() or step().")
    Room().require_training(side.weight_count())
    with side.preserved(), contextlib.ExitStack() as stack:
        built = side.get_weights()
        side.set_weights(side.probe_weights())
        trainer = (GraphTrainer if side.graph_mode else EagerTrainer)(side, stack)
        treated = experiments.treatment(trainer)
        if not trainer.learning:
            raise UserError("The training step of {} updates no weight of the model.".format(side.functions.label))
        measured, samples = experiments.record(trainer, treated, built, job["steps"])
        with side.functions.running("The optimizer of " + side.functions.label):
            groups = _groups(trainer, treated, job.get("total_steps"))
    for index, group in enumerate(groups):
        writer.add_array("training/moves/{}".format(index), group.pop("moves"))
    for key, values in samples.items():
        writer.add_array("training/samples/" + key, np.concatenate([np.zeros(0), *values.values()]).astype(np.float32))
    measured["samples"] = {key: list(values) for key, values in samples.items()}
    section = {"weights": treated.weights, "groups": groups, "own_step": trainer.own_step, "measured": measured}
    is_compiled = not side.functions.has("step") and getattr(side, "optimizer", 0) is getattr(
        getattr(side, "model", 0), "optimizer", 1
    )
    writer.put("training", dict(section, compiled=is_compiled))


def _has_optimizer(side: Any) -> bool:
    if not side.graph_mode:
        return side.optimizer is not None or compiled.own_train_step(side.model) is not None
    with side.use({}) as use:
        return use.optimizer is not None


def _groups(trainer: Any, treated: experiments.Treatment, total_steps: Optional[int]) -> List[Description]:
    """The weights that one optimizer moves by one rule."""
    schedules: Dict[int, Description] = {}
    moves: Dict[Any, np.ndarray] = {}
    groups: Dict[Any, Description] = collections.OrderedDict()
    for name in treated.weights:
        optimizer, around = treated.arrivals[name].optimizer, experiments.around(treated, name)
        if id(optimizer) not in schedules:
            schedules[id(optimizer)] = trainer.schedule(optimizer, total_steps)
        schedule = schedules[id(optimizer)]
        weight = optimizers.StubWeight.of(optimizer, trainer.variables[name], treated.arrivals[name].is_sparse)
        key = (id(optimizer), weight, tuple(sorted(around.items())))
        if key not in moves:
            moves[key] = optimizers.stub_moves(
                optimizer, weight, stub_rates(schedule["rates"]), around, treated.renewed
            )
        settings = dict(optimizers.settings(optimizer), **({} if weight.is_decayed else {"weight_decay": 0.0}))
        group = dict(schedule, kind=type(optimizer).__name__, settings=settings, around=around, moves=moves[key])
        groups.setdefault((id(optimizer), moves[key].tobytes()), dict(group, weights=[]))["weights"].append(name)
    return list(groups.values())
