"""How a side behaves over several calls and on other batches. Both processes ask in the same way."""

from typing import Callable, Dict, List, Mapping, NamedTuple, Optional, Sequence

import numpy as np

from portproof_shared.errors import UserError

Arrays = Mapping[str, np.ndarray]
# Runs the batches in turn, from the state as built and with the user's reset() between them, and leaves no trace.
Calls = Callable[[Sequence[Arrays]], List[Dict[str, np.ndarray]]]

NOISE = 1e-4  # of an output's largest value; another batch size takes other kernels, which round differently
# `history` is the outputs for history_batches(), kept only if they depend on earlier calls.
# `mixes` is None if it can't be told; `takes_one` is whether a single sample gives what it gives in a batch.
Behaviour = NamedTuple(
    "Behaviour", [("history", List[Dict[str, np.ndarray]]), ("mixes", Optional[bool]), ("takes_one", bool)]
)


def batch_size(batch: Arrays) -> int:
    return next((len(array) for array in batch.values() if array.ndim), 0)


def _each(batch: Arrays, change: Callable[[str, np.ndarray], np.ndarray]) -> Dict[str, np.ndarray]:
    size = batch_size(batch)
    return {
        name: np.ascontiguousarray(change(name, array)) if array.ndim and len(array) == size else array
        for name, array in batch.items()
    }


def other_batch(batch: Arrays) -> Dict[str, np.ndarray]:
    """Other data that is as valid: the samples move round, and only free-ranging floats are reordered and shrunk."""

    def change(name: str, array: np.ndarray) -> np.ndarray:
        moved = np.roll(array, 1, axis=0)
        if array.dtype.kind != "f" or len(np.unique(array.ravel()[:256])) <= 2:
            return moved
        return (0.8 * moved[..., ::-1] + 0.2 * array.mean()).astype(array.dtype)

    return _each(batch, change)


def history_batches(batch: Arrays) -> List[Arrays]:
    return [batch, other_batch(batch), batch]


def first_samples(batch: Arrays, count: int) -> Dict[str, np.ndarray]:
    return _each(batch, lambda name, array: array[:count])


def neighbour_batches(batch: Arrays) -> List[Arrays]:
    """A batch of two or more, the same with its first sample changed, and the same with all the others changed."""
    if batch_size(batch) == 1:
        second = other_batch(other_batch(batch))
        batch = _each(batch, lambda name, array: np.concatenate([array, second[name]]))
    other = other_batch(batch)
    first_changed = _each(batch, lambda name, array: np.concatenate([other[name][:1], array[1:]]))
    rest_changed = _each(batch, lambda name, array: np.concatenate([array[:1], other[name][1:]]))
    return [batch, first_changed, rest_changed]


def moved(before: np.ndarray, after: np.ndarray, noise: float = NOISE) -> np.ndarray:
    before, after = (np.nan_to_num(array.astype(np.float64), False) for array in (before, after))
    return np.abs(after - before) > noise * (np.abs(before).max() if before.size else 0)


def differ(first: Arrays, second: Arrays) -> bool:
    if {path: array.shape for path, array in first.items()} != {path: array.shape for path, array in second.items()}:
        return True
    return any(moved(first[path], second[path]).any() for path in first)


def mixed(base: np.ndarray, first_changed: np.ndarray, rest_changed: np.ndarray, *, noise: float = NOISE) -> bool:
    """An element that answers to the first sample and also to the others belongs to neither, whatever the layout."""
    if not base.shape == first_changed.shape == rest_changed.shape:
        return False
    return bool((moved(base, first_changed, noise) & moved(base, rest_changed, noise)).any())


def mixes(calls: Calls, batch: Arrays, known: Arrays, noise: float = NOISE) -> Optional[bool]:
    """`known` is the outputs for `batch`."""
    try:
        outputs = [known if each is batch else calls([each])[0] for each in neighbour_batches(batch)]
    except UserError:
        return None
    return any(mixed(*(output[path] for output in outputs), noise=noise) for path in outputs[0])


def share_of(whole: np.ndarray, part: np.ndarray, size: int, count: int) -> Optional[np.ndarray]:
    """What the output for a batch of `size` holds for its first `count` samples; None if `part` isn't shaped so."""
    axes = [axis for axis in range(whole.ndim) if part.ndim == whole.ndim and part.shape[axis] != whole.shape[axis]]
    if len(axes) != 1 or whole.shape[axes[0]] * count != part.shape[axes[0]] * size:
        return None
    return whole.take(range(part.shape[axes[0]]), axes[0])


def observe(calls: Calls, batch: Arrays) -> Behaviour:
    history = calls(history_batches(batch))
    first, changes = history[0], differ(history[0], history[-1])
    is_random = changes and differ(first, calls([batch])[0])
    try:
        alone = calls([first_samples(batch, 1)])[0]
        shares = {path: share_of(first[path], alone[path], batch_size(batch), 1) for path in first}
        takes_one = all(share is not None for share in shares.values())
    except UserError:
        takes_one = False
    keeps_state = changes and not is_random
    # Fainter than counts against a port, so that two sides that mix alike can't fall on either side of one limit.
    is_mixed = None if is_random else mixes(calls, batch, first, NOISE / 50)
    return Behaviour(history if keeps_state else [], is_mixed, takes_one)
