"""Building both sides, and running the checks in order."""

from __future__ import annotations

import importlib
import traceback
from collections.abc import Callable
from dataclasses import replace

import torch

from portproof.checks.comparison import Comparison
from portproof.checks.forward.weights import coverage
from portproof.checks.passes import Passes
from portproof.diagnose.diagnostician import ByCause
from portproof.errors import UserError
from portproof.frontends.pytorch import TorchReference, build_program
from portproof.frontends.reference import Reference
from portproof.frontends.trace.launch import Pending
from portproof.frontends.twin.reference import TracedReference
from portproof.project.options import Options
from portproof.project.project import Project
from portproof.report.assemble import assemble
from portproof.report.finding import ANY_CHECK, CHECKS, MODEL_CHECKS, SCRIPT_CHECKS, Finding, Outcome
from portproof.report.report import Report
from portproof.spiking.passes import FoldedPasses

# Below this many weights more threads gain nothing, and on a busy machine their waiting makes a run ten times slower.
SMALL_MODEL = 500_000
# In order: a module with check(comparison), the checks that it answers for, those that need it, and its progress text.
_AT_ONCE = ("checks.forward.check", MODEL_CHECKS, ANY_CHECK, "Comparing layers")
_IN_TIME_STEPS = ("spiking.check", MODEL_CHECKS, CHECKS, "Comparing layers and neurons")
_STAGES = (
    ("checks.losses.check", ("losses", "gradients"), ("updates", "init"), "Comparing loss terms"),
    ("checks.init.check", ("init",), (), "Checking the initialisation"),
    ("checks.preprocessing.check", ("preprocessing",), (), "Comparing preprocessing"),
    ("checks.state.check", ("state",), (), "Checking for state"),
    ("checks.data.check", ("data",), ("loop",), "Comparing batches"),
    ("checks.loop.check", ("loop",), ("updates",), "Comparing the loops"),
    ("checks.updates.check", ("updates",), (), "Comparing optimizers and first steps"),
)
_RESTS_ON = {
    **dict.fromkeys((*MODEL_CHECKS, "losses", "state"), MODEL_CHECKS),
    "gradients": (*MODEL_CHECKS, "losses"),
    "updates": (*MODEL_CHECKS, "losses", "gradients"),
}


def prepare(project: Project, options: Options, pending: Pending | None) -> Comparison:
    """Both sides, ready to be aligned. The port is built while the worker still records."""
    if project.port.words:
        return _of_scripts(project, options, pending)
    options.progress("Building the port")
    port, log = build_program(project, "port", options.seed, tuple(project.settings.targets))
    options.progress("Recording the reference")
    reference: Reference = TracedReference(pending.result()) if pending else TorchReference(project, options.seed)
    port.target_names = reference.target_names
    if port.size < SMALL_MODEL:
        torch.set_num_threads(1)
    passes = FoldedPasses if project.settings.time else Passes
    return Comparison(project, options, reference, port, log, ByCause(), passes)


def _of_scripts(project: Project, options: Options, pending: Pending | None) -> Comparison:
    from portproof.frontends.script import port as script

    label = project.port.label
    if not options.unprotected or pending is None:  # `compare` and `fix` get here inside the sandbox
        raise UserError(f"{label} is a training script, and this needs a port that is written as functions.")
    options.progress(f"Starting {label}")
    ran = script.run(
        project.port,
        options.seed,
        project.settings.train.watch,
        lambda n: options.progress(f"{label}, step {n}"),
        pending.result,
    )
    options.progress(f"{label} has run")
    port = script.ScriptPort(ran, pending.result(), options.seed)
    if port.size < SMALL_MODEL:
        torch.set_num_threads(1)
    comparison = Comparison(project, options, TracedReference(pending.result()), port, ran.watch.build, ByCause())
    comparison.passes.axes = port.axes
    port.settle_accumulation(comparison.port_batch(comparison.reference.batch("eval")))
    return comparison


def report_on(comparison: Comparison) -> Report:
    project, options, ledger = comparison.project, comparison.options, comparison.ledger
    stages, kinds = [], set(SCRIPT_CHECKS if project.port.words else CHECKS)
    for module, checks, needed_by, progress in (_IN_TIME_STEPS if project.settings.time else _AT_ONCE, *_STAGES):
        if set(options.checks).isdisjoint((*checks, *needed_by)) or checks[0] not in kinds:
            continue
        if options.partial and checks != MODEL_CHECKS:
            for check in checks:
                ledger.skip(check, "", "--partial checks the model alone.")
            continue
        stages.append((importlib.import_module(f"portproof.{module}"), checks, progress))
    # Everything is listed before anything is measured.
    for step in ("declare", "prepare"):
        for stage, checks, _ in stages:
            _guarded(comparison, checks, getattr(stage, step, lambda comparison: None))
    outcomes = []
    for stage, checks, progress in stages:
        options.progress(progress)
        outcome = _guarded(comparison, checks, stage.check)
        if outcome is not None:
            comparison.findings += outcome.findings
            outcomes.append(replace(outcome, findings=[]))
    bugs = [
        f"A bug in portproof kept it from naming a cause. Please report it.\n{each}"
        for each in comparison.diagnostician.failures[:1]
    ]
    outcomes += [coverage(comparison), Outcome(_asked_for(comparison), remarks=bugs)]
    return assemble(project.name, project.folder, ledger, outcomes, project.settings, options)


def _guarded(
    comparison: Comparison, checks: tuple[str, ...], step: Callable[[Comparison], Outcome | None]
) -> Outcome | None:
    """What stops a check leaves its entries unmeasured, and the others go on. They all need the models' mapping."""
    try:
        return step(comparison)
    except Exception as problem:
        if checks == MODEL_CHECKS:
            raise
        bug = f"This is a bug in portproof, and no fault of the port. Please report it.\n{traceback.format_exc()}"
        for check in checks:
            reason = str(problem) if isinstance(problem, UserError) else bug
            comparison.ledger.leave(check, reason)
            for each in comparison.ledger.of(check):  # what would have waived or explained a difference is lost
                each.doubt(reason)
        return None
    finally:
        comparison.port.restore()


def _asked_for(comparison: Comparison) -> list[Finding]:
    """A check may have run only for another's sake. If that one rests on it, what it finds amiss still counts."""
    asked, ledger = set(comparison.options.checks), comparison.ledger
    counts = asked.union(*(_RESTS_ON.get(check, ()) for check in asked))
    amiss = {each.key[0] for each in ledger if each.key[0] in counts and each.entry.status in ("differs", "unmeasured")}
    ledger.forget(each.key for each in ledger if each.key[0] not in asked and (each.key[0] not in amiss or each.agrees))
    ledger.omissions[:] = [each for each in ledger.omissions if each.check in asked]
    return [each for each in comparison.findings if each.check in asked | amiss]
