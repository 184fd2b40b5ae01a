import pytest
from report.sample_reports import finding, full_report, report_of

from portproof.ir.place import Place
from portproof.ledger.ledger import Ledger
from portproof.project.options import Options
from portproof.project.settings import Settings
from portproof.project.toml import read_settings
from portproof.report.assemble import assemble, assemble_audit, failed
from portproof.report.finding import CHECKS, Outcome

WARNING = finding("init-distribution", "warning", "init")
PADDING = finding(port=("features.0", "head"))


def accepting(*globs: str, cause: str = "padding") -> dict:
    return {"accept": [{"cause": cause, "at": at, "reason": "Known."} for at in globs]}


@pytest.mark.parametrize(
    ("report", "status"),
    [
        (report_of(), 0),
        (report_of(WARNING, finding("reparametrised", "note")), 0),
        (report_of(skipped={"losses": "None."}), 0),
        (report_of(PADDING), 1),
        (report_of(PADDING, incomplete={"losses": "One side only."}), 1),
        (report_of(PADDING, options=Options(checks=("state",))), 1),
        (report_of(WARNING, options=Options(strict=True)), 1),
        (report_of(incomplete={"losses": "One side only."}), 2),
        (report_of(skipped={"losses": "None."}, options=Options(checks=("losses",))), 2),
        (report_of(skipped={"losses": "None."}, settings={"require": ["losses"]}), 2),
        (report_of(options=Options(checks=("forward",)), settings={"require": ["losses"]}), 2),
        (report_of(options=Options(partial=True)), 2),
        (failed("my_port", "No port.py."), 2),
    ],
)
def test_the_exit_status(report, status):
    assert (report.exit_status, report.verdict, bool(report)) == (status, ("pass", "fail", "error")[status], not status)


def test_every_skipped_or_incomplete_check_has_a_reason():
    report = report_of(incomplete={"state": "It raised."}, options=Options(checks=("forward", "state")))
    assert set(report.reasons) == set(CHECKS) - {"forward"}
    assert (report.checks["state"], report.checks["losses"]) == ("incomplete", "skipped")


def test_two_reasons_for_one_check_are_both_kept():
    ledger = Ledger()
    for subject, reason in enumerate(("First.", "Second.", "First.")):
        ledger.owe("forward", str(subject)).leave(reason)
    assert assemble("p", None, ledger, [], Settings(), Options()).reasons["forward"] == "First. Second."


def test_a_check_that_measured_nothing_has_not_passed():
    ledger = Ledger()
    ledger.owe("forward", "output")
    report = assemble("p", None, ledger, [], Settings(), Options())
    assert (report.verdict, set(report.checks.values())) == ("error", {"incomplete"})


def forward_only(port, *findings, settings=None):
    ledger = Ledger()
    output = ledger.owe("forward", "output")
    output.compare(port, 1.0, 1e-5)
    outcome = Outcome([each.explaining(output) if each.check == "forward" else each for each in findings])
    return assemble("p", None, ledger, [outcome], Settings(**settings or {}), Options(checks=("forward",)))


def test_a_finding_that_no_measurement_bears_out_accuses_nobody():
    assert forward_only(1.0, PADDING).verdict == "error"


def test_a_difference_fails_with_no_finding_to_explain_it():
    report = forward_only(2.0)
    assert (report.verdict, [each.cause for each in report.findings]) == ("fail", ["unexplained"])


def test_an_accepted_finding_waives_only_what_it_explains():
    elsewhere = finding(check="losses", port=("head",))
    assert forward_only(2.0, elsewhere, settings=accepting("*")).verdict == "fail"
    assert [entry.status for entry in forward_only(2.0, PADDING, settings=accepting("*")).ledger] == ["waived"]


def test_an_accepted_error_keeps_its_severity_and_passes_even_under_strict():
    report = report_of(PADDING, settings=accepting("features.*", "head"), options=Options(strict=True))
    assert (report.verdict, report.checks["forward"]) == ("pass", "warn")
    assert [(found.severity, found.accepted) for found in report.findings] == [("error", "Known.")]


def test_an_accept_that_covers_only_some_layers_hides_nothing():
    report = report_of(PADDING, settings=accepting("features.*"))
    assert (report.verdict, len(report.findings)) == ("fail", 1)
    assert "does not cover head" in report.remarks[0]


def test_a_missing_layer_is_accepted_by_the_references_name():
    missing = finding("missing-layer", reference=("rescaling",))
    assert report_of(missing, settings=accepting("rescal*", cause="missing-layer")).verdict == "pass"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_an_unused_accept_is_a_warning_on_its_line(tmp_path, encoding):
    entries = (f'[[accept]]\ncause = "padding"\nat = "{at}"\nreason = "Known."\n' for at in ("*", "tail"))
    (tmp_path / "port.toml").write_text("".join(entries), encoding)
    settings = read_settings(tmp_path / "port.toml")
    unused, _ = report_of(PADDING, folder=tmp_path, settings=settings).findings
    assert (unused.cause, unused.severity) == ("unused-accept", "warning")
    assert unused.where == (Place("port.toml", 5, source="[[accept]]"),)


def test_a_mistyped_cause_gets_a_suggestion():
    assert "Did you mean padding" in report_of(settings=accepting("*", cause="pading")).findings[0].fix
    unfinished = dict.fromkeys(CHECKS, "Not done.")
    assert report_of(settings=accepting("*", cause="pading"), incomplete=unfinished).findings


def test_an_accept_for_a_check_that_did_not_run_is_not_unused():
    assert not report_of(settings=accepting("*", cause="optimizer"), options=Options(checks=("forward",))).findings


def test_errors_come_first_and_the_users_places_before_a_librarys(tmp_path):
    report = full_report(tmp_path)
    assert [f.cause for f in report.findings] == ["padding", "init-after-load", "init-distribution", "norm-momentum"]
    first, second, third = report.findings[0].where
    assert first == Place("port.py", 4, False, "    return nn.Conv2d(cin, cout, 3, stride, padding=1)")
    assert (second.line, third.library) == (7, True)


def test_an_audit_has_its_own_checks_and_no_checklist():
    ledger, outcome = Ledger(), Outcome()
    outcome.observed(ledger.owe("init", "the first weights"), [WARNING])
    outcome.observed(ledger.owe("updates", "the steps"), [])
    report = assemble_audit("train.py", None, ledger, outcome, ["init", "updates"])
    assert report.checks == {"init": "warn", "updates": "pass"}
    assert report.to_dict()["checklist"] == []
