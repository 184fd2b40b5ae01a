"""Running a training script, unmodified, for its first steps."""

from __future__ import annotations

import builtins
import io
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from portproof.audit.batches import Batches
from portproof.audit.learning import Learning
from portproof.audit.losses import Losses
from portproof.audit.modes import Modes
from portproof.audit.nonfinite import NonFinite
from portproof.audit.progress import Progress
from portproof.audit.relay import MAX_PASSES_A_STEP, Relay
from portproof.audit.scene import Scene, Watched
from portproof.audit.schedules import Schedules
from portproof.audit.start import StartObserver
from portproof.audit.state import State
from portproof.audit.time_axis import TimeAxis
from portproof.checks.init.timeline import timeline
from portproof.ledger.ledger import Ledger
from portproof.observe.events.build import watching
from portproof.observe.events.patching import wrapped
from portproof.observe.script import Script
from portproof.report.assemble import assemble_audit, failed
from portproof.report.finding import Outcome
from portproof.report.report import Report
from portproof.report.text import counted
from portproof_shared import blame

CHECKS = ("init", "preprocessing", "forward", "losses", "gradients", "updates", "state")
# Causes that can stop a script, so that its crash needs no other explanation.
_CRASHING = frozenset({"non-finite", "state-not-reset", "loss-logits", "axis"})
_ARRAYS = (".pt", ".pth", ".ckpt", ".bin", ".tar", ".pkl", ".pickle", ".npy", ".npz", ".mat", ".weights")
_UNSEEN_READERS = frozenset({"h5py", "safetensors"})  # they open files without telling Python


def audit(script: Script, steps: int = 20, strict: bool = False) -> Report:
    """Run `script` in this process, unprotected, until its optimizers have taken `steps` steps, and report."""
    unimported = _UNSEEN_READERS - sys.modules.keys()
    with watching() as build:
        scene = Scene(build)
        start, modes, progress, finite = StartObserver(scene), Modes(scene), Progress(scene), NonFinite(scene)
        observers = [start, Batches(scene), finite, modes, Losses(scene), TimeAxis(scene), Learning(scene, start)]
        observers += [Schedules(scene), State(scene), progress]

        def opening(open_file: Callable[..., Any], file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
            start.read_arrays |= "r" in mode and str(file).endswith(_ARRAYS)
            return open_file(file, mode, *args, **kwargs)

        with (
            Relay(scene, observers, steps).relaying(),
            wrapped(torch.nn.Module, "train", modes.switch),
            wrapped(builtins, "open", opening),
            wrapped(io, "open", opening),
            finite.mode,
        ):
            crash = script.run()
    start.read_arrays |= bool(unimported & sys.modules.keys())

    ledger, outcome = Ledger(), Outcome(loads=timeline(start.setup()))
    for watch in (each for observer in observers for each in observer.watches(crash)):
        _enter(watch, ledger, outcome)
    # A symptom, worth telling only when nothing explains it.
    if not outcome.findings:
        _enter(progress.falling_loss(), ledger, outcome)
    for what in scene.hidden:
        ledger.skip("forward", what, f"The audit can't see {what}, so mistakes there are not found.")
    for places, losses in progress.curves().items():
        outcome.curves[f"loss at line {places[0].line}" if places else "loss"] = {"port": losses}
    outcome.remarks.append(f"The script ran for {counted(len(scene.steps.steps), 'optimizer step')}.")

    if problem := _problem(script, scene, crash):
        if not outcome.findings:
            return failed(script.name, problem)
        if any(finding.cause in _CRASHING for finding in outcome.findings):
            outcome.remarks.append(problem)
        else:
            ledger.leave("updates", problem)
    return assemble_audit(script.name, script.folder, ledger, outcome, CHECKS, strict)


def _enter(watch: Watched, ledger: Ledger, outcome: Outcome) -> None:
    if (findings := list(watch.findings)) or watch.seen:
        outcome.observed(ledger.owe(watch.check, watch.subject), findings)
    else:
        ledger.skip(watch.check, watch.subject, watch.otherwise)


def _problem(script: Script, scene: Scene, crash: BaseException | None) -> str | None:
    log, name = scene.steps, Path(script.name).name
    if crash is not None:
        when = f"after {counted(len(log.steps), 'step')}" if log.steps else "before its first step"
        hint = "\nThe script's own arguments go after `--`." if getattr(crash, "code", None) == 2 else ""
        return blame.describe(crash, f"{name}, {when},", str(script.folder)) + hint
    if len(log.backwards) >= MAX_PASSES_A_STEP and not log.steps:
        return f"{name} made {len(log.backwards)} backward passes and no step of a torch.optim optimizer."
    if not log.steps:
        return (
            f"{name} ended before any torch.optim optimizer took a step. "
            "If it needs arguments in order to train, give them after `--`."
        )
    return None
