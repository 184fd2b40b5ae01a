"""Hearing of each call of an optimizer, and holding one still for a replay."""

import contextlib
import functools
import sys
from typing import Any, Callable, Dict, List, Optional, Set, Tuple

import numpy as np
import tensorflow as tf

from portproof_shared.scripts.frames import user_frames
from portproof_worker import training_optimizers
from portproof_worker.notes import replaced
from portproof_worker.versions import tf1

Pairs = List[Tuple[Any, Any]]  # (gradient, variable)
# (optimizer, pairs, global step, the call itself) -> its result
Handler = Callable[[Any, Pairs, Any, Callable[[], Any]], Any]

SETS_A_RATE = r"\.(learning_rate|lr) *[*/]?=[^=]|(rate|lr)\w*\.(assign|load)|(assign|set_value)\(.*(rate|lr)"
_BASES = ("BaseOptimizer", "_BaseOptimizer", "OptimizerV2")
_LAST_STEP = 10**6
_MOST_LEVELS = 30


def install(stack: contextlib.ExitStack, handle: Handler) -> None:
    """Only the outermost call is heard: a wrapper's step calls that of the optimizer inside it."""
    depth: List[Any] = []

    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def apply(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            if depth or not user_frames():
                return original(optimizer, *args, **kwargs)
            first = list(args[0] if args else kwargs.pop("grads_and_vars", None) or kwargs.pop("grads"))
            pairs, rest = first, args[1:]
            if original.__name__ == "apply":
                variables = rest[0] if rest else kwargs.get("trainable_variables") or optimizer._trainable_variables
                pairs = list(zip(first, variables))
            step = kwargs.get("global_step", rest[0] if rest else None) if is_tf_train(optimizer) else None
            depth.append(optimizer)
            try:
                given = [pair for pair in pairs if pair[0] is not None]
                return handle(optimizer, given, step, lambda: original(optimizer, first, *rest, **kwargs))
            finally:
                depth.pop()

        return apply

    for cls in classes():
        for name in {"apply", "apply_gradients"}.intersection(vars(cls)):
            stack.enter_context(replaced(cls, name, wrap(vars(cls)[name])))


def classes() -> Set[Any]:
    modules = [vars(module) for name, module in list(sys.modules.items()) if "keras" in name and "optimizer" in name]
    bases = {tf1.train.Optimizer} | {module[name] for module in modules for name in _BASES if name in module}
    return bases | {child for base in bases for child in _descendants(base)}


def _descendants(cls: Any) -> List[Any]:
    return [each for child in cls.__subclasses__() for each in (child, *_descendants(child))]


def is_tf_train(optimizer: Any) -> bool:
    return isinstance(optimizer, tf1.train.Optimizer)


def innermost(optimizer: Any) -> Any:
    """Without the wrappers that scale the loss or clip, which hold no rate."""
    for name in ("inner_optimizer", "_optimizer", "_opt"):
        if hasattr(vars(optimizer).get(name), "apply_gradients"):
            return innermost(vars(optimizer)[name])
    return optimizer


def hold_rate(optimizer: Any, rate: float) -> None:
    """The rate and any averaging are compared on the script's own run, so the replay does without their changes."""
    own = vars(optimizer)
    if "_hyper" in own:
        own["_hyper"]["learning_rate"], own["_initial_decay"] = rate, 0.0
    elif is_tf_train(optimizer):
        own["_lr" if "_lr" in own else "_learning_rate"] = rate
    else:
        own.update(_learning_rate=tf.Variable(rate, trainable=False), use_ema=False, gradient_accumulation_steps=None)


def scheduled(optimizer: Any, first: int) -> Optional[Callable[[int], float]]:
    """The rate of a Keras optimizer by its step, where that follows from its own count, which began at `first`."""
    count, source = training_optimizers.counter(optimizer), training_optimizers.rate_source(optimizer)
    if count is None or not (training_optimizers.is_schedule(source) or getattr(optimizer, "_initial_decay", False)):
        return None

    def rate(step: int) -> float:
        count.assign(first + step * (getattr(optimizer, "gradient_accumulation_steps", None) or 1))
        return float(training_optimizers.current_rate(optimizer))

    return rate


def read_ahead(rate: Callable[[int], float], total: Optional[int]) -> List[Tuple[int, float]]:
    """The rate at a ladder of steps, and on both sides of each drop if it has only a few."""
    last = (total or _LAST_STEP) - 1
    rates: Dict[int, float] = {
        int(step): rate(int(step)) for step in np.unique(np.geomspace(1, max(last, 1), 150) // 1)
    }
    steps = sorted(rates)
    for low, high in zip([steps[0], *steps], steps) if len(set(rates.values())) < _MOST_LEVELS else ():
        if rates[low] != rates[high]:
            while high - low > 1:
                middle = (low + high) // 2
                rates[middle] = rate(middle)
                low, high = (middle, high) if rates[middle] == rates[low] else (low, middle)
    return sorted(rates.items())
