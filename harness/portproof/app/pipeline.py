"""Building both sides, and running the checks in order."""

from __future__ import annotations

import importlib
from dataclasses import replace

import torch

from portproof.checks.comparison import Comparison
from portproof.checks.forward.check import coverage
from portproof.checks.references import Reference, TorchReference, build_program
from portproof.errors import UserError
from portproof.frontends.trace.launch import Pending
from portproof.frontends.twin.reference import TracedReference
from portproof.project.options import Options
from portproof.project.project import Project
from portproof.report.assemble import assemble, by_complaint
from portproof.report.finding import CHECKS, MODEL_CHECKS, Outcome
from portproof.report.report import Report

# Below this many weights more threads gain nothing, and on a busy machine their waiting makes a run ten times slower.
SMALL_MODEL = 500_000
# In order: a module with check(comparison), the checks that it answers for, those that need it, and its progress text.
_STAGES = (
    ("checks.forward.check", MODEL_CHECKS, CHECKS, "Comparing layers"),
    ("checks.losses.check", ("losses", "gradients"), ("updates", "init"), "Comparing loss terms"),
    ("checks.init.check", ("init",), (), "Checking the initialisation"),
    ("checks.preprocessing.check", ("preprocessing",), (), "Comparing preprocessing"),
    ("checks.state.check", ("state",), (), "Checking for state"),
    ("checks.updates", ("updates",), (), "Comparing optimizers and first steps"),
)
# What stands in for a stage when the port runs in time steps.
_IN_TIME_STEPS = {
    "checks.forward.check": "spiking.check",
    "checks.losses.check": "spiking.training",
    "checks.updates": "spiking.training",
}


def prepare(project: Project, options: Options, pending: Pending | None) -> Comparison:
    """Both sides, ready to be aligned. The port is built while the worker still records."""
    options.progress("Building the port")
    port, log = build_program(project, "port", options.seed, tuple(project.settings.targets))
    options.progress("Recording the reference")
    reference: Reference = TracedReference(pending.result()) if pending else TorchReference(project, options.seed)
    port.target_names = reference.target_names
    if port.size < SMALL_MODEL:
        torch.set_num_threads(1)
    return Comparison(project, options, reference, port, log)


def run(project: Project, options: Options, pending: Pending | None) -> Report:
    return report_on(prepare(project, options, pending))


def report_on(comparison: Comparison) -> Report:
    project, options, ledger = comparison.project, comparison.options, comparison.ledger
    stages = []
    for module, checks, needed_by, progress in _STAGES:
        if set(options.checks).isdisjoint((*checks, *needed_by)):
            continue
        if options.partial and checks != MODEL_CHECKS:
            for check in checks:
                ledger.skip(check, "", "--partial checks the model alone.")
            continue
        chosen = _IN_TIME_STEPS.get(module, module) if project.settings.time else module
        stages.append((importlib.import_module(f"portproof.{chosen}"), checks, progress))
    for stage, _, _ in stages:
        if hasattr(stage, "declare"):
            stage.declare(comparison)

    outcomes = []
    for stage, checks, progress in stages:
        options.progress(progress)
        try:
            outcome = stage.check(comparison)
        except UserError as problem:
            if checks == MODEL_CHECKS:
                raise
            for check in checks:
                ledger.leave(check, str(problem))
            continue
        finally:
            comparison.port.restore()
        comparison.findings += outcome.findings
        outcomes.append((replace(outcome, findings=[]), () if hasattr(stage, "declare") else checks))
    outcomes.append((coverage(comparison), ()))
    told = [
        by_complaint(_asked_for(each, options), set(checks) & set(options.checks), ledger) for each, checks in outcomes
    ]
    told.append(Outcome([each for each in comparison.findings if each.explains]))
    rest = Outcome([each for each in comparison.findings if not each.explains])
    told.append(by_complaint(_asked_for(rest, options), (), ledger))
    return assemble(project.name, project.folder, ledger, told, project.settings, options)


def _asked_for(outcome: Outcome, options: Options) -> Outcome:
    """A stage may have run only for another's sake. One sweep answers for the model's three checks together."""
    model = [check for check in MODEL_CHECKS if check in options.checks]
    findings = [
        replace(finding, check=model[-1])
        if model and finding.check in MODEL_CHECKS and finding.check not in model
        else finding
        for finding in outcome.findings
    ]
    return replace(
        outcome,
        findings=[finding for finding in findings if finding.check in options.checks],
        incomplete={check: why for check, why in outcome.incomplete.items() if check in options.checks},
    )
