"""The fixed inputs, made from a seed. RandomState's streams are frozen, so every NumPy makes the same ones."""

import zlib
from typing import Any, Dict, List, Mapping, Sequence

import numpy as np

from portproof_shared.errors import UserError


def make_batch(specs: Sequence[Mapping[str, Any]], seed: int, index: int = 0) -> Dict[str, np.ndarray]:
    """One array for each spec (name, and file or shape, dtype and range). Batch 0 is the fixed batch.

    A file's rows are rotated from one batch to the next, all files alike, so that they stay in step.
    """
    return {
        spec["name"]: _from_file(spec["file"], index) if spec.get("file") else _drawn(spec, seed, index)
        for spec in specs
    }


def padded(specs: Sequence[Mapping[str, Any]]) -> List[Dict[str, Any]]:
    """The specs, asking that the last sequence of integers end in its lowest value.

    That is nearly always the padding token, which a draw from a whole vocabulary would never give. It is a key of the
    spec because a trace without it was recorded on the plain draw.
    """
    return [dict(spec, padded=True) for spec in specs]


def read_array(file: str) -> np.ndarray:
    """A .npy file, in C order and this machine's byte order. Nothing is unpickled."""
    try:
        array = np.load(file, allow_pickle=False)
    except OSError as error:
        raise UserError("Can't read {}: {}.".format(file, error.strerror or error)) from error
    except (ValueError, EOFError) as error:
        raise UserError(
            "{} is not a .npy file of numbers. Save it with numpy.save(file, array).".format(file)
        ) from error
    if not isinstance(array, np.ndarray) or array.dtype.kind not in "biuf":
        raise UserError("{} must hold one array of numbers. Save it with numpy.save(file, array).".format(file))
    return array.astype(array.dtype.newbyteorder("="), order="C", copy=False)


def _from_file(file: str, index: int) -> np.ndarray:
    array = read_array(file)
    return np.roll(array, -index, axis=0) if array.ndim and index else array


def _drawn(spec: Mapping[str, Any], seed: int, index: int) -> np.ndarray:
    random = np.random.RandomState([seed % 2**32, index, zlib.crc32(spec["name"].encode("utf-8"))])
    shape, dtype, bounds = tuple(spec["shape"]), np.dtype(spec.get("dtype") or "float32"), spec.get("range")
    if dtype.kind != "f":
        low, high = bounds or (0, 2)
        values = np.asarray(random.randint(int(low), int(high), shape, dtype=np.int64)).astype(dtype)
        if spec.get("padded") and len(shape) > 1 and shape[-1] > 2:
            values.flat[-1] = low
        return values
    if not bounds:
        return np.asarray(random.standard_normal(shape)).astype(dtype)
    low, high = bounds
    values = np.asarray(random.uniform(low, high, shape)).astype(dtype)
    # Rounding to a narrower type can reach the upper bound, which the range leaves out.
    return np.asarray(np.minimum(values, np.nextafter(dtype.type(high), dtype.type(low))))


def other_batches(specs: Sequence[Mapping[str, Any]]) -> range:
    """The further batches that a loss is compared on. Masks and labels give counts, which may agree by chance."""
    has_counts = any(not spec.get("file") and np.dtype(spec.get("dtype") or "f").kind != "f" for spec in specs)
    return range(1, 4 if has_counts else 1)
