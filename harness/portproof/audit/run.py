"""Running a training script, unmodified, for its first steps."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from portproof.audit.batches import Batches
from portproof.audit.learning import Learning
from portproof.audit.losses import Losses
from portproof.audit.modes import Modes
from portproof.audit.nonfinite import NonFinite
from portproof.audit.progress import Progress
from portproof.audit.relay import MAX_PASSES_A_STEP, Relay
from portproof.audit.saves import guarding
from portproof.audit.scene import Scene
from portproof.audit.script import run_script
from portproof.audit.start import Start
from portproof.audit.state import State
from portproof.checks.init.timeline import timeline
from portproof.ledger.ledger import Ledger
from portproof.observe.events.build import watching
from portproof.observe.events.order import order_findings
from portproof.observe.events.patching import wrapped
from portproof.report.assemble import assemble_audit, by_complaint, failed
from portproof.report.finding import Outcome
from portproof.report.report import Report
from portproof.report.text import counted
from portproof_shared import blame

CHECKS = ("init", "preprocessing", "forward", "losses", "gradients", "updates", "state")
# Causes that can stop a script, so that its crash needs no other explanation.
_CRASHING = frozenset({"non-finite", "state-not-reset", "loss-logits"})
_UNSEEN_READERS = frozenset({"h5py", "safetensors"})  # they open files without telling Python


def audit(script: Path, arguments: Sequence[str] = (), steps: int = 20, strict: bool = False) -> Report:
    """Run `script` in this process until its optimizers have taken `steps` steps, and report on what it did."""
    if not script.is_file():
        return failed(str(script), f"There is no file {script}. Give the path of a PyTorch training script.")
    path = script.resolve()
    unimported = _UNSEEN_READERS - sys.modules.keys()
    with watching() as build:
        scene = Scene(build)
        start, modes, progress = Start(scene), Modes(scene), Progress(scene)
        observers = [start, Batches(scene), NonFinite(scene), modes, Losses(scene), Learning(scene, start)]
        observers += [progress, State(scene)]
        with (
            Relay(scene, observers, steps).relaying(),
            wrapped(torch.nn.Module, "train", modes.switch),
            guarding(lambda: bool(scene.steps.steps)) as saves,
        ):
            crash = run_script(path, arguments)
    start.read_arrays = saves.read_arrays or bool(unimported & sys.modules.keys())

    log = scene.steps
    outcome = Outcome(loads=timeline(start.setup()))
    outcome.findings += [finding for observer in observers for finding in observer.findings(crash)]
    outcome.findings += order_findings(log, {id(tensor): name for name, tensor in scene.tensors().items()}, "updates")
    if not outcome.findings:
        outcome.findings += progress.stalled()
    for places, losses in progress.curves().items():
        outcome.curves[f"loss at line {places[0].line}" if places else "loss"] = {"port": losses}
    outcome.remarks.append(f"The script ran for {counted(len(log.steps), 'optimizer step')}.")
    outcome.remarks += [f"{file} was left as it was before the audit." for file in saves.protected]

    if problem := _problem(path, scene, crash):
        if not outcome.findings:
            return failed(str(script), problem)
        if any(finding.cause in _CRASHING for finding in outcome.findings):
            outcome.remarks.append(problem)
        else:
            outcome.incomplete["updates"] = problem
    ledger = Ledger()
    return assemble_audit(str(script), path.parent, ledger, by_complaint(outcome, CHECKS, ledger), CHECKS, strict)


def _problem(path: Path, scene: Scene, crash: BaseException | None) -> str | None:
    log = scene.steps
    if crash is not None:
        when = f"after {counted(len(log.steps), 'step')}" if log.steps else "before its first step"
        hint = "\nThe script's own arguments go after `--`." if getattr(crash, "code", None) == 2 else ""
        return blame.describe(crash, f"{path.name}, {when},", str(path.parent)) + hint
    if len(log.backwards) >= MAX_PASSES_A_STEP and not log.steps:
        return f"{path.name} made {len(log.backwards)} backward passes and no step of a torch.optim optimizer."
    if not log.steps:
        return (
            f"{path.name} ended before any torch.optim optimizer took a step. "
            "If it needs arguments in order to train, give them after `--`."
        )
    return None
