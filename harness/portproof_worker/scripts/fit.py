"""What Keras's `fit` knows of a run: its epochs, and the callbacks that set its rate."""

import contextlib
import functools
import sys
from typing import Any, Callable, Dict, List, Optional

from portproof_shared.scripts.watch import Watch
from portproof_worker.notes import replaced

_MOST_EPOCHS = 5000


def keras_packages() -> List[Any]:
    names = ("keras", "tf_keras", "tensorflow.python.keras", "tensorflow_core.python.keras")
    return [sys.modules[name] for name in names if hasattr(sys.modules.get(name), "callbacks")]


class Fit:
    def __init__(self, watch: Callable[[], Watch]) -> None:
        self._watch = watch
        self._callbacks: List[Any] = []
        self._params: Dict[str, Any] = {}
        self._first_epoch: Optional[int] = None

    def install(self, stack: contextlib.ExitStack) -> None:
        for module in {sys.modules[package.callbacks.Callback.__module__] for package in keras_packages()}:
            holder = getattr(module, "CallbackList", None) or sys.modules["keras"].callbacks.CallbackList
            for name, note in (("on_epoch_begin", self._began), ("on_epoch_end", self._ended)):
                stack.enter_context(replaced(holder, name, _noting(getattr(holder, name), note)))
        for plateau in {package.callbacks.ReduceLROnPlateau for package in keras_packages()}:
            # When it acts is a matter of chance, so only its settings can be compared.
            stack.enter_context(replaced(plateau, "on_epoch_end", lambda *args, **kwargs: None))

    def _began(self, callbacks: Any, epoch: int) -> None:
        if self._first_epoch is None:
            self._first_epoch, self._callbacks = epoch, callbacks.callbacks
            self._params = getattr(callbacks, "params", None) or {}
            self._watch().epoch_length = self._params.get("steps") or float("inf")

    def _ended(self, callbacks: Any, epoch: int) -> None:
        self._watch().epochs.append(len(self._watch().order))

    def _of_kind(self, name: str) -> List[Any]:
        return [each for each in self._callbacks if any(base.__name__ == name for base in type(each).__mro__)]

    def total_steps(self) -> Optional[int]:
        epochs = self._watch().epochs
        return epochs[0] * (self._params["epochs"] - self._first_epoch) if epochs and self._params else None

    def plateau(self) -> Optional[Dict[str, float]]:
        for each in self._of_kind("ReduceLROnPlateau"):
            return {"factor": each.factor, "patience": each.patience, "min_lr": each.min_lr}
        return None

    def sets_rates(self) -> bool:
        return bool(self._of_kind("LearningRateScheduler"))

    def rate_by_step(self, first: float) -> Optional[Callable[[int], float]]:
        """The rates that a LearningRateScheduler would set, given the one that it set first."""
        schedulers, epochs = self._of_kind("LearningRateScheduler"), self._watch().epochs
        if len(schedulers) != 1 or not epochs or self._first_epoch is None:
            return None
        rates = [first]
        for epoch in range(self._first_epoch + 1, min(self._params["epochs"], _MOST_EPOCHS)):
            try:
                rates.append(float(schedulers[0].schedule(epoch, rates[-1])))
            except TypeError:  # as in Keras, which still takes a function of the epoch alone
                rates.append(float(schedulers[0].schedule(epoch)))
        return lambda step: rates[min(step // epochs[0], len(rates) - 1)]


def _noting(method: Callable[..., Any], note: Callable[[Any, int], None]) -> Callable[..., Any]:
    @functools.wraps(method)
    def noting(callbacks: Any, epoch: int, *args: Any, **kwargs: Any) -> Any:
        note(callbacks, epoch)
        return method(callbacks, epoch, *args, **kwargs)

    return noting
