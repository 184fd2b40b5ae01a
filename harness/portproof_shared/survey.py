"""What one side's `preprocess` makes of the samples and the probes. Both processes survey in the same way."""

import copy
import functools
import inspect
import os
import tempfile
from typing import Any, Callable, Dict, List, NamedTuple, Optional, Sequence

import numpy as np

from portproof_shared.pictures import ODD_FILES, Size, probe_files, probe_name, read_header

MAX_SAMPLES = 32
DRAWS = 128
_RAMP_DRAWS, _RAMP_PIXELS = 2048, 2**25  # a crop shows on the ramps, and takes many samples to tell from another
_REPEATS = 24
RANDOM_PROBES = ("black", "white", "orange", "across", "down", "texture")
STATISTICS = ("mean", "deviation", "roughness", "rise down", "rise across")  # then each channel's middle value


class Unusable(Exception):
    """`preprocess` gave no array for a file. The message says why."""


Run = Callable[[str], np.ndarray]  # from a path to the reference's layout; raises Unusable
# `sizes` are those of the probes, of which the first `sample_sizes` are also the sizes of samples.
Plan = NamedTuple("Plan", [("sizes", List[Size]), ("sample_sizes", int), ("grey", bool)])
# All by file: a sample's path or a probe's name. Only a random side has draws: one row of statistics each.
Survey = NamedTuple(
    "Survey", [("outputs", Dict[str, np.ndarray]), ("failures", Dict[str, str]), ("draws", Dict[str, np.ndarray])]
)


def in_mode(functions: Any, training: bool) -> Any:
    """A side's functions, with `training` filled in if its preprocess() takes that."""
    if not functions.takes("preprocess", "training"):
        return functions
    bound: Any = functools.partial(functions.table["preprocess"], training=training)
    bound.__signature__, bound.__wrapped__ = inspect.signature(bound), bound.func
    functions = copy.copy(functions)
    functions.table = dict(functions.table, preprocess=bound)
    return functions


def chosen_samples(paths: Sequence[str]) -> List[str]:
    """At most MAX_SAMPLES, evenly spread, with every file extension among them."""
    one_of_each = list({os.path.splitext(path)[1].lower(): path for path in paths}.values())[: MAX_SAMPLES // 2]
    spread = paths[:: -(-len(paths) // (MAX_SAMPLES - len(one_of_each)))] if len(paths) > MAX_SAMPLES else paths
    kept = set(one_of_each) | set(spread)
    return [path for path in paths if path in kept]


def as_picture(array: np.ndarray) -> Optional[np.ndarray]:
    """The array as (rows, columns, channels) of float64, if it has an image's shape."""
    if array.dtype.kind not in "fiub" or array.ndim not in (2, 3) or not array.size:
        return None
    if array.ndim == 2:
        array = array[..., None]
    elif array.shape[2] > 4:
        array = np.moveaxis(array, 0, 2)
    return array.astype(np.float64) if array.shape[2] <= 4 and min(array.shape[:2]) > 4 else None


def make_plan(run: Run, samples: Sequence[str], input_shape: Sequence[int]) -> Plan:
    """Probes of the samples' sizes and of two odd ones near them; none if the samples are not images."""
    if not samples:
        side = min(max([32, *input_shape[1:]]), 1024)
        return Plan(_odd_sizes((side * 5 // 4, side * 5 // 4)), 0, False)
    headers = [header for header in map(read_header, samples) if header]
    try:
        output = run(samples[0])
    except Unusable:
        headers = []
    if not headers:
        return Plan([], 0, False)
    picture = as_picture(output)
    # Large samples are compared as they are, but their probes need only be larger than the model's input.
    follows_file = picture is None or picture.shape[:2] == headers[0].size
    enough = 384 if follows_file else max(384, max(output.shape) * 3 // 2)
    sizes = sorted({_shrunk(header.size, enough) for header in headers}, key=lambda size: (-size[0] * size[1], size))
    one_channel = picture is None or picture.shape[2] == 1
    return Plan(sizes[:3] + _odd_sizes(sizes[0]), len(sizes[:3]), one_channel and all(h.grey for h in headers))


def _shrunk(size: Size, enough: int) -> Size:
    shorter = min(size)
    return size if shorter <= enough * 3 // 2 else (size[0] * enough // shorter, size[1] * enough // shorter)


def _odd_sizes(near: Size) -> List[Size]:
    """A landscape and a portrait whose sides leave each remainder by 4, since crops differ in how they round."""
    short, long = max(near) // 4 * 4 + 4, max(near) // 3 * 4 + 8
    return [(short + 1, long + 2), (long + 3, short)]


def statistics(array: np.ndarray) -> np.ndarray:
    """STATISTICS of one output, by which random sides are compared."""
    picture = as_picture(array)
    if picture is None:
        return np.array([array.mean(), array.std(), 0, 0, 0], np.float64)
    grey = picture.mean(axis=2)
    rows, columns = grey.shape
    down = grey[-(rows // 2) :].mean() - grey[: rows // 2].mean()
    across = grey[:, -(columns // 2) :].mean() - grey[:, : columns // 2].mean()
    roughness = np.abs(np.diff(grey, axis=0)).mean() / 2 + np.abs(np.diff(grey, axis=1)).mean() / 2
    middle = np.median(picture.reshape(rows * columns, -1), axis=0)
    return np.concatenate([[grey.mean(), grey.std(), roughness, down, across], middle])


def survey(run: Run, samples: Sequence[str], plan: Plan) -> Survey:
    found = Survey({}, {}, {})
    with tempfile.TemporaryDirectory() as folder:
        paths = {sample: sample for sample in samples}
        for name, contents in probe_files(plan.sizes, plan.grey).items():
            paths[name] = os.path.join(folder, name)
            with open(paths[name], "wb") as file:
                file.write(contents)
        is_random = False
        telling = probe_name("texture", plan.sizes[0]) if plan.sizes else next(iter(samples), None)
        for name, path in paths.items():
            try:
                found.outputs[name] = run(path)
                # Most probes look the same flipped or cropped, so one that shows any change is run many times.
                repeats = 0 if name in ODD_FILES else _REPEATS if name == telling else 1
                is_random = is_random or not all(_same(run(path), found.outputs[name]) for _ in range(repeats))
            except Unusable as problem:
                found.failures[name] = str(problem)
        if is_random:
            probes = [probe_name(kind, size) for size in plan.sizes[:1] for kind in RANDOM_PROBES]
            for name in [name for name in probes + list(samples[: 1 if probes else 3]) if name in found.outputs]:
                count = DRAWS
                if probes and name in (probe_name(kind, plan.sizes[0]) for kind in ("across", "down")):
                    count = min(max(_RAMP_PIXELS // int(np.prod(plan.sizes[0])), 4 * DRAWS), _RAMP_DRAWS)
                try:
                    found.draws[name] = np.stack([statistics(run(paths[name])) for _ in range(count)])
                except Unusable as problem:
                    found.failures[name] = str(problem)
    return found


def _same(first: np.ndarray, second: np.ndarray) -> bool:
    return first.shape == second.shape and bool(np.allclose(first, second, rtol=1e-6, atol=0, equal_nan=True))


def as_numbers(result: object) -> np.ndarray:
    """A copy of what `preprocess` returned, which must be one array of numbers."""
    try:
        array = np.array(result)
    except (TypeError, ValueError):
        array = np.array(None)
    if array.dtype.kind not in "fiubc" or not array.size:
        raise Unusable("preprocess() returned {}, not an array of numbers.".format(type(result).__name__))
    return np.stack([array.real, array.imag], axis=-1) if array.dtype.kind == "c" else array
