"""Records the reference's passes: their graphs, and what TensorFlow computes with built and with probe weights."""

import collections
import contextlib
from typing import Any, Dict, Iterator, Mapping, Optional, Set, Tuple

import numpy as np
import tensorflow as tf

from portproof_shared.batches import make_batch, padded
from portproof_shared.errors import UserError
from portproof_shared.memory import Room
from portproof_shared.operations import DRAWS, tap_key
from portproof_shared.probes import sample_cells
from portproof_shared.tracefile import TraceWriter
from portproof_worker import compiled, taps
from portproof_worker.nodes import as_array
from portproof_worker.origins import is_plain
from portproof_worker.roles import loud_kernels, recipe_for
from portproof_worker.side import Batch, Fetches, Pass, Side
from portproof_worker.storing import store_graph

# Above this root mean square, a softmax or a tanh further on saturates and hides what came before it.
_LOUDEST = 6.0
_CALIBRATION_ROUNDS = 8
_NO_TRAINING = "The reference's forward takes no `training`, so its training mode can't be called."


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
        _store_observation(side, writer, "eval", "built", *passes["eval"])
        with side.preserved():
            side.set_weights(side.probe_weights())
            # The passes that come first settle the weights that they use.
            settled: Set[str] = set()
            for name, (traced, batch) in list(passes.items()):
                try:
                    _store_observation(side, writer, name, "probe", traced, batch, settled)
                except UserError as error:
                    if name == "eval":
                        raise
                    del passes[name]
                    if name != "resized":
                        failed[name] = str(error)
                settled.update(traced.uses)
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
    resized = _resized_batch(side, passes["eval"][0], batch) if "forward" in checks else None
    traced = side.traced_if_possible("eval", resized) if resized else None
    if resized and traced:
        passes["resized"] = (traced, resized)
    return passes


def _resized_batch(side: Side, traced: Pass, batch: Batch) -> Optional[Batch]:
    """Each spatial axis one longer: padding that is right at one parity may be wrong at the other."""
    nodes = list(traced.exported.nodes())
    first = next((at for at, node in enumerate(nodes) if "strides" in node.attrs or "Resize" in node.op), None)
    # A saved graph is made for its own sizes, even where it would run on others.
    is_saved_graph = side.job.get("reference", {}).get("saved") and not side.framework.startswith("Keras")
    if first is None or is_saved_graph:
        return None
    # A transpose on the way to the first window means that the input has the other layout.
    transposes = sum(node.op == "Transpose" for node in nodes[:first])
    channels_first = nodes[first].attrs.get("data_format", "").startswith("NC") != (transposes % 2 == 1)
    rank = max(batch[spec["name"]].ndim for spec in side.input_specs)
    specs = []
    for spec in side.input_specs:
        shape = list(batch[spec["name"]].shape)
        if len(shape) >= max(3, min(rank, 4)) and not spec.get("file") and batch[spec["name"]].dtype.kind in "fu":
            fixed = compiled.fixed_axes(side.notes.layers.values(), shape)
            for axis in range(2, len(shape)) if channels_first else range(1, len(shape) - 1):
                shape[axis] += axis not in fixed
        specs.append(dict(spec, shape=shape))
    resized = make_batch(padded(specs + side.target_specs), side.job["seed"], 0)
    return resized if any(resized[name].shape != batch[name].shape for name in batch) else None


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
        if fixed or name in side.constants.values or name in state or not built.size:
            side.recipes[name] = {"kind": "built"}
        else:
            side.recipes[name] = recipe_for(name, built, info.trainable, uses, index)
        if built.dtype == np.float64:
            doubles.add(name)
    return doubles


def _store_batch(side: Side, writer: TraceWriter, name: str, batch: Batch) -> None:
    """Only what came from files: the rest is made again from its seed."""
    writer.put("shapes/" + name, {key: value.shape for key, value in batch.items()})
    for spec in side.input_specs + side.target_specs:
        if spec.get("file") and not writer.has_array("batch/" + spec["name"]):
            writer.add_array("batch/" + spec["name"], batch[spec["name"]])


def _run(side: Side, traced: Pass, batch: Batch) -> Fetches:
    """What one run fetched, tapped and wrote. The variables come back as they were."""
    taps.drain()
    with side.preserved(traced.exported.written):
        fetched = traced.run(batch)
        fetched["updated"] = side.get_weights(name for name in side.weights if name in traced.exported.written)
    fetched["taps"] = taps.drain()
    return fetched


def _calibrated(side: Side, traced: Pass, batch: Batch, settled: Set[str]) -> Fetches:
    """Run, turning down the kernels that no earlier pass uses until nothing is too loud or non-finite."""
    kernels = {
        name: {use.node.name for use in uses}
        for name, uses in traced.uses.items()
        if name not in settled and side.recipes.get(name, {}).get("kind") == "kernel"
    }
    products = {product for names in kernels.values() for product in names}
    fetched = _run(side, traced, batch)
    for _ in range(_CALIBRATION_ROUNDS):
        loudness = {name: level for name, level in fetched["loudness"].items() if name in products}
        loud = loud_kernels(traced.exported, loudness, _LOUDEST)
        divisors = {name: max(loud.get(product, 1.0) for product in kernels[name]) for name in kernels}
        if not loud and not all(np.isfinite(value).all() for value in fetched["outputs"].values()):
            divisors = dict.fromkeys(kernels, 1.5)
        quieter = [name for name, divisor in divisors.items() if divisor > 1]
        if not quieter:
            break
        for name in quieter:
            # Rounded, so that another machine's last digits give the same weights.
            side.recipes[name]["spread"] /= float("{:.2g}".format(divisors[name]))
        probe = side.probe_weights()
        side.set_weights({name: probe[name] for name in quieter})
        fetched = _run(side, traced, batch)
    return fetched


def tapped(traced: Pass, log: Mapping[str, Any]) -> Dict[str, Dict[str, np.ndarray]]:
    """One run's "draws" and "opaque" results, by the twin's keys."""
    groups: Dict[str, Any] = {"draws": collections.OrderedDict(), "opaque": collections.OrderedDict()}
    for node in traced.exported.nodes():
        key = node.note.get("tap", "")
        for count, results in enumerate(log.get(key, ())):
            for position, value in results.items():
                groups["draws" if node.op in DRAWS else "opaque"][tap_key(key, position, count)] = value
    return groups


def _store_observation(
    side: Side, writer: TraceWriter, name: str, weights: str, traced: Pass, batch: Batch, settled: Any = None
) -> None:
    fetched = _run(side, traced, batch) if settled is None else _calibrated(side, traced, batch, settled)
    gradients = {key: value.reshape(-1)[sample_cells(value.size)] for key, value in fetched["gradients"].items()}
    groups = {"outputs": fetched["outputs"], "updated": fetched["updated"], "gradients": gradients}
    groups.update(tapped(traced, fetched["taps"]))
    prefix = "observed/{}/{}".format(name, weights)
    writer.put(prefix, {group: list(values) for group, values in groups.items()})
    for group, values in groups.items():
        for key, value in values.items():
            writer.add_array("{}/{}/{}".format(prefix, group, key), as_array(value))
