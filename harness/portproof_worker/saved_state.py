"""What `export` may want beside the weights: their moving averages, or the optimizer's state and its next step."""

import contextlib
import math
from typing import Any, Dict, Iterator, Mapping, Tuple

import numpy as np
import tensorflow as tf

from portproof_shared.errors import UserError
from portproof_shared.tracefile import TraceWriter
from portproof_shared.trainer import NEXT_STEP
from portproof_worker import training_optimizers as optimizers
from portproof_worker.checkpoints import AVERAGE
from portproof_worker.training_eager import EagerTrainer
from portproof_worker.training_graph import GraphTrainer
from portproof_worker.versions import tf1

# What each slot holds, by its name in Keras's lists, or in the older optimizers.
_ROLES = {
    "m": "mean", "mg": "mean", "_average_gradients": "mean",
    "v": "square", "rms": "square", "accumulator": "square", "_velocities": "square", "_accumulators": "square",
    "vhat": "largest", "_velocity_hats": "largest",
    "momentum": "velocity", "momentums": "velocity", "_momentums": "velocity",
    "_model_variables_moving_average": "average",
}  # fmt: skip


def use_averages(side: Any) -> None:
    """From here on, the reference's weights as built are their averages."""
    reader = side.checkpoint and side.checkpoint.reader
    keys = {name: name + AVERAGE for name in side.weights}
    found = {name: reader.get(key) for name, key in keys.items() if key in reader.shapes} if reader else {}
    if not found and not side.graph_mode and getattr(_restored(side), "use_ema", False):
        optimizer = _restored(side)
        slots = _slots(optimizer, side.variables) if optimizers.counter(optimizer).numpy() else ()
        found = {name: slot.numpy() for role, name, slot in slots if role == "average"}
    if not found:
        raise UserError(
            "The reference holds no moving averages: neither in a checkpoint, under names that end in {}, nor in a "
            "trained Keras optimizer with use_ema=True.".format(AVERAGE)
        )
    side.set_weights(found)


def record_optimizer(side: Any, writer: TraceWriter) -> None:
    """Write the section "optimizer"."""
    with side.preserved(), contextlib.ExitStack() as stack:
        optimizer = None if side.graph_mode else _restored(side)
        trainer: Any = (GraphTrainer if side.graph_mode else EagerTrainer)(side, stack)
        if len(set(trainer.optimizers)) != 1:
            raise UserError("--optimizer needs a reference with one optimizer, which build() returns or compiles in.")
        if side.graph_mode:
            optimizer = trainer.optimizers[0]
            restored = side.checkpoint.restore(trainer.variables, session=trainer.session) if side.checkpoint else ()
        slots = [slot for slot in _slots(optimizer, trainer.variables) if slot[1] in trainer.start]
        count = _count(trainer, optimizer)
        if not count or (side.graph_mode and any(slot.op.name not in restored for _, _, slot in slots)):
            raise UserError("The reference's optimizer has no saved state. Name a checkpoint that holds it.")
        for role, name, slot in slots:
            writer.add_array("optimizer/{}/{}".format(role, name), trainer.value(slot))
        before, cycle = trainer.look(trainer.start), trainer.call(0, NEXT_STEP)
        for name, after in trainer.look(trainer.start).items():
            writer.add_array("optimizer/move/" + name, after - before[name])
    rate = cycle.arrivals[0].rate if cycle.arrivals else 0.0
    section = {"count": count, "rate": rate, "slots": [slot[:2] for slot in slots], "weights": list(before)}
    writer.put("optimizer", section)


def _restored(side: Any) -> Any:
    """An eager reference's optimizer. A checkpoint reaches its slots only once they exist."""
    if not hasattr(side.optimizer, "apply_gradients") or optimizers.is_tf_train(side.optimizer):
        return None
    outer, optimizer = side.optimizer, optimizers.innermost(side.optimizer)
    if side.checkpoint and not optimizers.counter(optimizer).numpy():
        trainable = getattr(side.model, "trainable_variables", None) or [
            side.variables[name] for name, info in side.weights.items() if info.trainable
        ]
        if not getattr(outer, "built", False):
            getattr(outer, "_create_all_weights", getattr(outer, "build", None))(trainable)  # type: ignore[misc]
        side.checkpoint.restore(side.variables, model=side.model)
        reader = side.checkpoint.reader
        graph = reader and reader.object_graph()
        for key in [each.local_name for each in graph.nodes[0].children if "opt" in each.local_name] if graph else ():
            models = {
                each.local_name: side.model for each in graph.nodes[0].children if each.local_name in ("model", "net")
            }
            tf.train.Checkpoint(**models, **{key: outer}).read(reader.prefix).expect_partial()
    return optimizer


def _slots(optimizer: Any, variables: Mapping[str, Any]) -> Iterator[Tuple[str, str, Any]]:
    """The role, the weight's name and the variable of each."""
    for name, variable in variables.items():
        found: Dict[str, Any] = {}
        with contextlib.suppress(KeyError):  # a weight that the optimizer doesn't hold
            if hasattr(optimizer, "get_slot_names"):
                found = {key: optimizer.get_slot(variable, key) for key in optimizer.get_slot_names()}
            else:
                indices = getattr(optimizer, "_trainable_variables_indices", None) or getattr(
                    optimizer, "_index_dict", {}
                )
                index = indices[optimizer._var_key(variable)]
                lists = {key: held for key, held in vars(optimizer).items() if isinstance(held, list) and held}
                found = {key: held[index] for key, held in lists.items() if key in _ROLES}
        for key, slot in found.items():
            if slot is not None and key in _ROLES:
                yield "mean" if key == "_momentums" and hasattr(optimizer, "beta_1") else _ROLES[key], name, slot


def _count(trainer: Any, optimizer: Any) -> int:
    """tf.train's optimizers keep none, but Adam's power of beta tells it until that underflows."""
    count = optimizers.counter(optimizer)
    if count is None:
        count = tf1.train.get_global_step()
    if count is not None:
        return int(trainer.value(count)) // optimizers.calls_per_update(optimizer)
    powers = [float(trainer.value(each)) for name, each in trainer.variables.items() if name.endswith("beta2_power")]
    return int(np.rint(math.log(max(powers[0], 1e-38), optimizer._beta2))) - 1 if powers else 1
