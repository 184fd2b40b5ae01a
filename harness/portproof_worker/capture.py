"""Records the reference's passes: which there are, their graphs, and the weights that they are to be run with."""

import collections
import contextlib
import functools
import operator
from typing import Any, Dict, Iterator, Mapping, Set, Tuple

import numpy as np
import tensorflow as tf

from portproof_shared.batches import make_batch, padded
from portproof_shared.errors import UserError
from portproof_shared.memory import Room
from portproof_shared.tracefile import TraceWriter
from portproof_worker import compiled
from portproof_worker.observing import observe
from portproof_worker.origins import is_plain
from portproof_worker.roles import first_kernels, recipe_for
from portproof_worker.side import Batch, Pass, Side
from portproof_worker.storing import store_graph

_NO_TRAINING = "The reference is no Keras model, and takes no `training`. Give its forward() that parameter."


def record(side: Side, job: Mapping[str, Any], writer: TraceWriter) -> None:
    """Write the section "model", and one for each pass. The built weights are in place afterwards."""
    absent: Dict[str, str] = {}
    failed: Dict[str, str] = {}
    with _unoptimised(side):
        passes = _trace_passes(side, set(job["checks"]), absent, failed)
        Room().require_weights("The reference", side.weight_count())
        doubles = _plan_probes(side, passes, writer)
        for name, (traced, batch) in passes.items():
            store_graph(writer, name, traced.exported, side)
            _store_batch(side, writer, name, batch)
        observe(side, passes, writer, failed)
    model = {
        "framework": side.framework,
        "seed": job["seed"],
        "inputs": padded(side.input_specs),
        "targets": padded(side.target_specs),
        "weights": [
            dict(info._asdict(), probe=side.recipes[name], double=name in doubles)
            for name, info in side.weights.items()
        ],
        "constants": list(side.constants.values),
        "passes": list(passes),
        "absent": absent,
        "failed": failed,
        "losses_source": side.losses_source,
        "gradient_failure": passes["losses"][0].gradient_failure if "losses" in passes else None,
    }
    writer.put("model", model)


@contextlib.contextmanager
def _unoptimised(side: Side) -> Iterator[None]:
    """Each graph runs once or twice, so optimising it costs more than it saves."""
    if side.graph_mode:
        yield
        return
    before = tf.config.optimizer.get_experimental_options().get("disable_meta_optimizer", False)
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
    try:
        yield
    finally:
        tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": before})


def _trace_passes(
    side: Side, checks: Set[str], absent: Dict[str, str], failed: Dict[str, str]
) -> Dict[str, Tuple[Pass, Batch]]:
    batch = side.batch()
    passes: Dict[str, Tuple[Pass, Batch]] = collections.OrderedDict(eval=(side.traced("eval", batch), batch))
    wanted = []
    if not side.takes_training:
        absent["train"] = _NO_TRAINING
    elif checks - {"init", "preprocessing"}:
        wanted.append("train")
    if side.losses_source is None:
        absent["losses"] = side.no_losses
    # A losses function may load weights of its own, which is a matter for `init`.
    elif checks & {"losses", "gradients", "updates"} or ("init" in checks and side.losses_source == "function"):
        wanted.append("losses")
    for name in wanted:
        try:
            passes[name] = (side.traced(name, batch), batch)
        except UserError as error:
            failed[name] = str(error)
    for resized in _other_sizes(side, passes["eval"][0], batch, absent) if "forward" in checks else ():
        traced = side.traced_if_possible("eval", resized)
        if traced:
            passes["resized"] = (traced, resized)
            del absent["resized"]
            break
    return passes


def _other_sizes(side: Side, traced: Pass, batch: Batch, absent: Dict[str, str]) -> Iterator[Batch]:
    """Each spatial axis one longer: padding that is right at one parity may be wrong at the other. Failing that, as
    much longer as the strides come to, which a network with skips takes."""
    nodes = list(traced.exported.nodes())
    windows = [at for at, node in enumerate(nodes) if "strides" in node.attrs or "Resize" in node.op]
    # A saved graph is made for its own sizes, even where it would run on others.
    is_saved_graph = side.job.get("reference", {}).get("saved") and not side.framework.startswith("Keras")
    if not windows:
        return
    is_from_files = any(spec.get("file") for spec in side.input_specs)
    absent["resized"] = (
        "The inputs are real data, of one size." if is_from_files else "The reference takes no other size."
    )
    # A transpose on the way to the first window means that the input has the other layout.
    transposes = sum(node.op == "Transpose" for node in nodes[: windows[0]])
    channels_first = nodes[windows[0]].attrs.get("data_format", "").startswith("NC") != (transposes % 2 == 1)
    rank = max(batch[spec["name"]].ndim for spec in side.input_specs)
    strides = [max(nodes[at].attrs.get("strides", [1])) for at in windows if "Backprop" not in nodes[at].op]
    for more in () if is_saved_graph else sorted({1, functools.reduce(operator.mul, strides, 1)}):
        specs = []
        for spec in side.input_specs:
            shape = list(batch[spec["name"]].shape)
            if len(shape) >= max(3, min(rank, 4)) and not spec.get("file") and batch[spec["name"]].dtype.kind in "fu":
                fixed = compiled.fixed_axes(side.notes.layers.values(), shape)
                for axis in range(2, len(shape)) if channels_first else range(1, len(shape) - 1):
                    shape[axis] += 0 if axis in fixed else min(more, shape[axis])
            specs.append(dict(spec, shape=shape))
        resized = make_batch(padded(specs + side.target_specs), side.job["seed"], 0)
        if any(resized[name].shape != batch[name].shape for name in batch):
            yield resized


def _plan_probes(side: Side, passes: Mapping[str, Tuple[Pass, Batch]], writer: TraceWriter) -> Set[str]:
    """Store the built weights, and choose each one's recipe while its value is at hand. Returns those in float64."""
    doubles = set()
    state = passes["eval"][0].exported.written
    written = {name for traced, _ in passes.values() for name in traced.exported.written}
    for index, (name, info) in enumerate(side.weights.items()):
        built = side.get_weights([name])[name]
        writer.add_array("built/" + name, built)
        uses = [use for traced, _ in passes.values() for use in traced.uses.get(name, ())]
        # A table or a frozen network can never hold other values, and the port may spell it as a constant.
        fixed = info.loaded and not info.trainable and name not in written and not is_plain(built)
        # Such as the state of an optimizer that is made along with the network.
        is_idle = not (uses or info.trainable or name in written)
        if fixed or is_idle or name in side.constants.values or name in state or not built.size:
            side.recipes[name] = {"kind": "built"}
        else:
            side.recipes[name] = recipe_for(name, built, info.trainable, uses, index)
        if built.dtype == np.float64:
            doubles.add(name)
    drawn = {name: recipe for name, recipe in side.recipes.items() if recipe["kind"] != "built"}
    traced = passes["eval"][0]
    kernels = {name: traced.uses.get(name, []) for name in drawn if drawn[name]["kind"] == "kernel"}
    first = first_kernels(traced.exported, kernels)
    for name, recipe in drawn.items():
        is_variance = recipe["kind"] == "scale" and not side.weights[name].trainable
        recipe["power"] = 2 if is_variance else int(name in first or name not in kernels)
    return doubles


def _store_batch(side: Side, writer: TraceWriter, name: str, batch: Batch) -> None:
    """Only what came from files: the rest is made again from its seed."""
    writer.put("shapes/" + name, {key: value.shape for key, value in batch.items()})
    for spec in side.input_specs + side.target_specs:
        if spec.get("file") and not writer.has_array("batch/" + spec["name"]):
            writer.add_array("batch/" + spec["name"], batch[spec["name"]])
