"""Three properties of the gate. Each takes a function that compares one pair, and yields the ways in which it fails."""

import contextlib
import functools
from unittest import mock

import portproof
from portproof.checks.diagnostician import Diagnostician

# One function in each stage, from recording to the verdict.
STAGES = [
    "portproof.checks.passes.record_program",
    "portproof.frontends.twin.reference.record_twin",
    "portproof.mapping.sweep.Sweep.run",
    "portproof.mapping.mapping.WeightMapping.value",
    "portproof.ir.replay.compute",
    "portproof.checks.real.RealRun.run",
    "portproof.checks.forward.weights.measure",
    "portproof.checks.losses.check.check",
    "portproof.checks.losses.gradients.check",
    "portproof.checks.init.check.check",
    "portproof.checks.preprocessing.check.check",
    "portproof.checks.state.check.check",
    "portproof.checks.updates.check.check",
    "portproof.ledger.ledger.distance",
]


def recorded(folder, **options):
    """The reference is recorded once, whichever checks are asked for afterwards."""
    portproof.compare(folder, **options)
    return functools.partial(portproof.compare, folder, **options)


def without_diagnosis(compare):
    """Diagnosis may turn "not decided" into "fails", and a waiver may rest on its causes. It changes nothing else."""
    full = compare()
    with mock.patch("portproof.app.pipeline.ByCause", Diagnostician):
        plain = compare()
    if bool(full) != bool(plain) and not any(finding.accepted for finding in full.findings):
        yield f"{full.verdict} becomes {plain.verdict}"


def with_failures(compare):
    """A stage that raises, whatever it raises, or a check that returns at once, never leaves a pass."""
    from portproof.errors import UserError
    from portproof.ir.replay import ReplayError
    from portproof.report.finding import Outcome

    ran = compare().checks
    for stage in STAGES:
        failures = [{"side_effect": error("injected")} for error in (UserError, ReplayError, RuntimeError)]
        check = stage.split(".")[2]
        if stage.endswith(("check.check", "updates.check")) and ran[check] != "skipped":
            failures.append({"return_value": Outcome()})
        for failure in failures:
            with mock.patch(stage, **failure) as injected, contextlib.suppress(Exception):
                if compare() and injected.called:
                    yield f"passes with {failure} in {stage}"


def with_fewer_checks(compare):
    full = compare()
    for check, status in full.checks.items():
        for name, alone in compare(checks=check).checks.items() if status != "skipped" else ():
            if alone in ("pass", "warn") and full.checks[name] not in ("pass", "warn"):
                yield f"--checks {check} passes {name}, which the full run calls {full.checks[name]}"


ALL = [without_diagnosis, with_failures, with_fewer_checks]
