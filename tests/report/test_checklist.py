from dataclasses import replace

from report.sample_reports import finding, report_of

from portproof.ir.place import Place
from portproof.ledger.entry import Entry, Omission
from portproof.project.options import Options
from portproof.report.assemble import failed
from portproof.report.checklist import checklist, next_action

CURVES = {"total": {"reference": [2.0, 1.0], "port": [2.0, 1.0]}}


def not_done(report) -> dict[str, str]:
    return {step.step: step.status for step in checklist(report) if step.status != "done" and not step.yours}


def test_a_whole_pass_ticks_all_but_the_users_own_steps():
    report = report_of(curves=CURVES)
    assert [step.step for step in checklist(report) if step.status != "done"] == ["paper", "evaluate"]
    assert "full run" in next_action(report)


def test_a_skipped_check_is_never_ticked():
    report = report_of(curves=CURVES, skipped={"preprocessing": "Define preprocess()."})
    assert not_done(report) == {"preprocessing": "unchecked", "ready": "unchecked"}
    assert next_action(report).endswith("Define preprocess().")


def test_the_first_steps_need_curves():
    assert not_done(report_of()) == dict.fromkeys(("recorded", "first-steps", "ready"), "unchecked")


def test_the_next_thing_is_the_first_failure():
    report = report_of(finding(fix="Pad first.", where=(Place("port.py", 3),)), curves=CURVES)
    assert not_done(report) == {"layers": "failed", "first-steps": "unchecked", "ready": "failed"}
    assert next_action(report) == "Mend padding at port.py:3. Pad first."


def test_an_unfinished_port_is_told_what_comes_next():
    report = report_of(next_layer="block_2", options=Options(partial=True))
    assert not_done(report)["structure"] == not_done(report)["layers"] == "unchecked"
    assert "block_2" in next_action(report)
    assert "matches up to here; next comes block_2" in str(report)


def test_a_reference_that_does_not_run_fails_the_first_step_and_ticks_none():
    report = failed("my_port", "No module named 'slim'.", "reference")
    assert not_done(report)["environment"] == "failed"
    assert all(step.status != "done" for step in checklist(report))


def test_a_step_is_not_ticked_while_a_part_of_it_was_not_measured():
    whole = report_of(curves=CURVES)
    omitted = replace(whole, not_compared=(Omission("init", "the loads", "It was built unwatched."),))
    waived = replace(whole, ledger=(*whole.ledger, Entry("init", "the loads", "waived", reason="It is not needed.")))
    for report in (omitted, waived):
        assert not_done(report) == {"init": "unchecked", "ready": "unchecked"}
        assert "Not compared: the loads" in next_action(report)
