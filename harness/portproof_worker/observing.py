"""Runs the reference's passes on each set of weights, and stores what TensorFlow computes."""

import collections
import contextlib
from typing import Any, Dict, Mapping, Set, Tuple

import numpy as np

from portproof_shared.batches import other_batches
from portproof_shared.errors import UserError
from portproof_shared.operations import DRAWS, tap_key
from portproof_shared.probes import sample_elements
from portproof_shared.tracefile import TraceWriter
from portproof_worker import taps
from portproof_worker.nodes import as_array
from portproof_worker.roles import loud_kernels
from portproof_worker.side import Batch, Fetches, Pass, Side

# Above this root mean square, a softmax or a tanh further on saturates and hides what came before it.
_LOUDEST = 6.0
_CALIBRATION_ROUNDS = 8
_MOST_MAGNIFIED = 1000  # past this, rounding errors would hide real ones
_AFFORDABLE = 50000000  # weights; a larger model gets no runs that it is unlikely to need


def observe(side: Side, passes: Dict[str, Tuple[Pass, Batch]], writer: TraceWriter, failed: Dict[str, str]) -> None:
    """A pass that raises is taken out of `passes`. The built weights are in place afterwards."""

    def each_pass(which: str) -> None:
        settled: Set[str] = set()  # the passes that come first settle the weights that they use
        for name, (traced, batch) in list(passes.items()):
            try:
                if which == "probe":
                    _store(writer, name, which, traced, _calibrated(side, traced, batch, settled))
                elif name != "resized":
                    _store(writer, name, which, traced, _run(side, traced, batch))
            except UserError as error:
                if name == "eval":
                    raise
                del passes[name]
                failed[name] = str(error)
            settled.update(traced.uses)

    each_pass("built")
    traced, batch = passes["eval"]
    with side.preserved():
        side.set_weights(side.probe_weights())
        each_pass("probe")
        for index in other_batches(side.input_specs + side.target_specs) if _is_affordable(side) else ():
            if "losses" in passes:
                losses, fixed = passes["losses"]
                files = {
                    spec["name"]: fixed[spec["name"]]
                    for spec in side.input_specs + side.target_specs
                    if spec.get("file")
                }
                with contextlib.suppress(UserError):
                    fetched = _run(side, losses, dict(side.batch(index), **files))
                    _store(
                        writer,
                        "losses",
                        "probe.{}".format(index),
                        losses,
                        dict(fetched, gradients=_of_tables(losses, fetched)),
                    )
        # The twin makes its own quiet and loud probes. These are for when it can't follow the reference.
        is_opaque = any("tap" in node.note and node.op not in DRAWS for node in traced.exported.nodes())
        for which in ("quiet", "loud") if is_opaque or _is_affordable(side) else ():
            side.set_weights(side.probe_weights(which))
            with contextlib.suppress(UserError):  # its own assertions may refuse such values
                _store(writer, "eval", which, traced, _run(side, traced, batch))


def _of_tables(traced: Pass, fetched: Fetches) -> Dict[str, np.ndarray]:
    """The gradients of the weights that are looked up, of which each batch reaches other rows."""
    tables = {name for name, uses in traced.uses.items() if any("Gather" in use.node.op for use in uses)}
    return {name: gradient for name, gradient in fetched["gradients"].items() if name in tables}


def _is_affordable(side: Side) -> bool:
    return side.weight_count() <= _AFFORDABLE


def _run(side: Side, traced: Pass, batch: Batch) -> Fetches:
    """What one run fetched, tapped and wrote. The variables come back as they were."""
    taps.drain()
    with side.preserved(traced.exported.written):
        fetched = traced.run(batch)
        fetched["updated"] = side.get_weights(name for name in side.weights if name in traced.exported.written)
    fetched["taps"] = taps.drain()
    return fetched


def _calibrated(side: Side, traced: Pass, batch: Batch, settled: Set[str]) -> Fetches:
    """Run, turning down the kernels that no earlier pass uses until nothing is too loud, non-finite or chaotic."""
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
        elif not loud and not settled and _is_affordable(side) and _magnifies_rounding(side, traced, batch, fetched):
            divisors = dict.fromkeys(kernels, 2.0)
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


def _magnifies_rounding(side: Side, traced: Pass, batch: Batch, fetched: Fetches) -> bool:
    if tapped(traced, fetched["taps"])["draws"]:
        return False
    step = 1e-6
    moved = {
        name: np.asarray(value * (1 + step), value.dtype) for name, value in batch.items() if value.dtype.kind == "f"
    }
    # Whole numbers may be ids, which a cast would move to their neighbours.
    moved = {name: value for name, value in moved.items() if (batch[name] % 1).any()}
    again = _run(side, traced, dict(batch, **moved))["outputs"] if moved else {}
    pairs = [(fetched["outputs"][path], value) for path, value in again.items() if value.dtype.itemsize > 2]
    pairs = [(first, second) for first, second in pairs if first.dtype.kind == "f" and first.shape == second.shape]
    # The median: a threshold that one element crosses is no chaos.
    return any(np.median(np.abs(a - b)) > _MOST_MAGNIFIED * step * np.median(np.abs(a)) for a, b in pairs if a.size)


def tapped(traced: Pass, log: Mapping[str, Any]) -> Dict[str, Dict[str, np.ndarray]]:
    """One run's "draws" and "opaque" results, by the twin's keys."""
    groups: Dict[str, Any] = {"draws": collections.OrderedDict(), "opaque": collections.OrderedDict()}
    for node in traced.exported.nodes():
        key = node.note.get("tap", "")
        for count, results in enumerate(log.get(key, ())):
            for position, value in results.items():
                groups["draws" if node.op in DRAWS else "opaque"][tap_key(key, position, count)] = value
    return groups


def _store(writer: TraceWriter, name: str, weights: str, traced: Pass, fetched: Fetches) -> None:
    gradients = {key: value.reshape(-1)[sample_elements(value.size)] for key, value in fetched["gradients"].items()}
    groups = {"outputs": fetched["outputs"], "updated": fetched["updated"], "gradients": gradients}
    groups.update(tapped(traced, fetched["taps"]))
    prefix = "observed/{}/{}".format(name, weights)
    writer.put(prefix, {group: list(values) for group, values in groups.items()})
    for group, values in groups.items():
        for key, value in values.items():
            writer.add_array("{}/{}/{}".format(prefix, group, key), as_array(value))
    writer.put(prefix + "/texts", {path: _decoded(value) for path, value in fetched["texts"].items()})


def _decoded(strings: Any) -> Any:
    return np.char.decode(np.asarray(strings).astype(bytes), "utf-8", "replace").tolist()
