"""Runs the reference's script, and turns its first steps into a side and the trace's section "script"."""

import builtins
import contextlib
import os
import random
import sys
from typing import Any, Callable, Dict, Iterator, List, Mapping, Optional, Tuple

import numpy as np

from portproof_shared.calling import Functions
from portproof_shared.errors import UserError
from portproof_shared.ownership import owner
from portproof_shared.scripts.script import mentioned, no_step, run_script
from portproof_shared.tracefile import TraceWriter

_FRAMEWORKS = ("tensorflow", "keras", "tf_keras")


class _Watching:
    """The script imports TensorFlow itself, once it has chosen its Keras. The watchers follow each such import."""

    def __init__(self, job: Mapping[str, Any]) -> None:
        self._job = job
        self._stack = contextlib.ExitStack()
        self._imported: Tuple[bool, ...] = ()
        self.watches: List[Any] = []
        self.fit: Any = None

    @property
    def watch(self) -> Any:
        import tensorflow as tf

        trained = [watch for watch in self.watches if watch.order]
        return trained[0] if trained else self.watches[-1 if tf.executing_eagerly() else 0]

    def steps(self) -> int:
        return sum(len(watch.order) for watch in self.watches)

    @contextlib.contextmanager
    def imports(self) -> Iterator[None]:
        real_import = builtins.__import__
        depth: List[str] = []

        def import_and_follow(name: str, *args: Any, **kwargs: Any) -> Any:
            if depth or name.partition(".")[0] not in _FRAMEWORKS or not _is_from_user():
                return real_import(name, *args, **kwargs)
            depth.append(name)
            try:
                module = real_import(name, *args, **kwargs)
                self._follow()
                return module
            finally:
                depth.pop()

        builtins.__import__ = import_and_follow  # type: ignore[assignment]
        try:
            yield
        finally:
            builtins.__import__ = real_import
            self._stack.close()

    def _follow(self) -> None:
        import tensorflow as tf

        from portproof_worker.layouts import allow_channels_first
        from portproof_worker.places import noting_constructors
        from portproof_worker.scripts import fit, optimizers, session_watch

        with contextlib.suppress(ImportError):
            tf.keras.layers  # noqa: B018 (it is imported on first use)
        imported = tuple(name in sys.modules for name in _FRAMEWORKS)
        if imported == self._imported:
            return
        self._imported = imported
        self._stack.close()
        if not self.watches:
            allow_channels_first()
            kinds: List[Any] = [session_watch.SessionWatch]
            if not tf.__version__.startswith("1."):
                from portproof_worker.scripts.eager_watch import EagerWatch

                tf.random.set_seed(self._job["seed"] % 2**32)
                kinds.append(EagerWatch)
            self.watches = [kind(self._job["watch"], self._progress) for kind in kinds]
            self.fit = fit.Fit(lambda: self.watch)
        for watcher in (*self.watches, self.fit):
            watcher.install(self._stack)
        optimizers.install(self._stack, self._apply)
        self._stack.enter_context(noting_constructors())

    def _apply(self, *update: Any) -> Any:
        import tensorflow as tf

        if tf.executing_eagerly() and len(self.watches) == 1:
            raise UserError(
                "A script that trains eagerly under TensorFlow 1 can't be followed. Run it with TensorFlow 2."
            )
        return self.watches[-1 if tf.executing_eagerly() else 0].apply(*update)

    def _progress(self, steps: int) -> None:
        if self._job.get("progress"):
            with open(self._job["progress"], "w") as file:
                file.write(str(steps))


def _is_from_user() -> bool:
    frame = sys._getframe(2)
    while owner(frame.f_code.co_filename) == "ours" and frame.f_back:
        frame = frame.f_back
    return owner(frame.f_code.co_filename) in ("user", "library") and not any(
        name in frame.f_globals.get("__name__", "") for name in ("tensorflow", "keras")
    )


def open_script(functions: Functions, job: Dict[str, Any], writer: TraceWriter) -> Any:
    """The side. The job's inputs become the script's own first batch."""
    random.seed(job["seed"])
    np.random.seed(job["seed"] % 2**32)
    watching = _Watching(job)
    with watching.imports():
        ended = run_script(functions, job["reference"]["words"], watching.steps)
    if not watching.steps():
        raise UserError(no_step(functions, ended, sum(watch.passes for watch in watching.watches)))
    watch = watching.watch
    watch.finish()
    section = watch.described(writer.add_array)
    if watch is watching.watches[0]:
        from portproof_worker.scripts.session_replay import SessionReplay as Replay
    else:
        from portproof_worker.scripts.eager_replay import EagerReplay as Replay  # type: ignore[assignment]
    with functions.running("Calling the model of {} in evaluation mode".format(functions.label)):
        replay = Replay(watch)
    schedules = {
        id(update): _rates(replay, watching.fit, phase, update) for phase in watch.phases for update in phase.updates
    }
    job["inputs"] = _first_batch(replay, job)
    functions.table.update(replay.functions())
    side = replay.open(functions, job)
    for phase, described, names in zip(watch.phases, section["phases"], replay.names):
        described["names"] = names
        described["rates"] = [dict(schedules[id(u)], weights=replay.weight_names(side, u)) for u in phase.updates]
    groups = [[watch.phases.index(phase), read] for phase, read, _ in replay.groups]
    fit = watching.fit
    section.update(ended=ended, outputs=groups, has_evaluation=replay.has_evaluation, plateau=fit.plateau())
    writer.put("script", dict(section, total_steps=fit.total_steps()))
    return side


def _first_batch(replay: Any, job: Mapping[str, Any]) -> List[Dict[str, Any]]:
    folder = os.path.dirname(job["progress"])  # the worker's scratch folder
    specs: List[Dict[str, Any]] = []
    for number, (phase, names) in enumerate(zip(replay.phases, replay.names)):
        for at, name in zip(phase.kept, names):
            # Two losses may share a batch, and equal values would hide which layer belongs to which.
            file = os.path.join(folder, "{}.npy".format(len(specs)))
            np.save(file, np.roll(phase.first[at], number, axis=0))
            specs.append({"name": name, "file": file, "shape": None, "dtype": None, "range": None})
    return specs


def _rates(replay: Any, fit: Any, phase: Any, update: Any) -> Dict[str, Any]:
    """Those that were seen, and those ahead if they can be foreseen. A forecast must first give what was seen."""
    from portproof_worker.scripts.optimizers import SETS_A_RATE, read_ahead

    seen = [rates[0] for rates in phase.rates[id(update.optimizer)]]
    rate: Optional[Callable[[int], float]] = replay.scheduled(update) or fit.rate_by_step(seen[0])
    if rate is None and len(set(seen)) == 1 and not fit.sets_rates() and not mentioned(SETS_A_RATE + "|placeholder"):
        rate = lambda step: seen[0]  # noqa: E731
    ahead = replay.ahead.get(id(update.optimizer)) or (rate and read_ahead(rate, fit.total_steps())) or []
    holds = all(np.isclose(value, seen[step], rtol=1e-4, atol=0) for step, value in ahead if step < len(seen))
    return {"seen": seen, "ahead": ahead if holds else [], "held": replay.rates[id(update.optimizer)]}
