"""How a script is run: its arguments, its crashes, its files, and what counts as watched."""

import json
from pathlib import Path

import pytest

from portproof import Report, sandbox
from portproof.app import cli
from portproof.audit.run import audit
from portproof.observe.script import Script

CLASSIFIER = Path(__file__).parent / "scripts" / "classifier.py"
TRAIN = """
import os, torch
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
model(torch.ones(2)).sum().backward()
optimizer.step()
"""


def run(tmp_path, monkeypatch, source):
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text(source)
    return audit(Script("train.py"))


@pytest.mark.slow
def test_the_command_passes_arguments_on_and_works_with_loader_workers(tmp_path, capsys):
    file = tmp_path / "report.json"
    status = cli.run(["audit", str(CLASSIFIER), "--steps", "12", "--json", str(file), "--", "--workers", "1"])
    assert status == 0
    assert "12 optimizer steps" in capsys.readouterr().out
    assert [len(curve["port"]) for curve in json.loads(file.read_text())["curves"].values()] == [12]


@pytest.mark.slow
def test_strict_fails_on_a_rate_that_moves_nothing():
    assert cli.run(["audit", str(CLASSIFIER), "--strict", "--", "--rate", "1e-8"]) == 1


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("import torch\n1 / 0", "ZeroDivisionError"),
        ("print('nothing to do')", "ended before any"),
        ("import argparse\np = argparse.ArgumentParser()\np.add_argument('data')\np.parse_args()", "after `--`"),
        (TRAIN + "raise KeyError('late')", "after 1 step"),
    ],
)
def test_a_script_that_does_not_train_gives_status_2_and_the_reason(tmp_path, monkeypatch, source, reason):
    report = run(tmp_path, monkeypatch, source)
    assert report.exit_status == 2
    assert reason in str(report)


def test_a_missing_script_is_named(tmp_path, capsys):
    assert cli.run(["audit", str(tmp_path / "absent.py")]) == 2
    assert "There is no file" in capsys.readouterr().out


@pytest.mark.parametrize("method", ["overlay", pytest.param("mirror", marks=pytest.mark.slow)])
def test_a_module_runs_in_the_sandbox_and_its_lines_are_the_users(make_folder, monkeypatch, method):
    files = {"project/__init__.py": "", "project/sizes.py": "", "best.pt": "a week of training"}
    source = "from . import sizes\n" + TRAIN + "torch.save(model, 'best.pt'); torch.save(model, 'last.pt')\n"
    folder = make_folder(files | {"project/train.py": source + "model(torch.ones(2)).backward()\noptimizer.step()"})
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sandbox, "METHODS", (method,))
    before = set(folder.rglob("*"))
    status = cli.run(["audit", "-m", "project.train", "--json", "../report.json"])
    report = Report.load("../report.json")
    if "has no way to keep" in (report.problem or ""):
        pytest.skip(report.problem)
    assert (status, [each.where[0].file for each in report.findings]) == (1, ["project/train.py"])
    assert set(folder.rglob("*")) == before and (folder / "best.pt").read_text() == "a week of training"


def test_only_what_was_watched_passes(tmp_path, monkeypatch):
    source = TRAIN.replace("torch.ones(2))", "torch.ones(2, 2)).mT.to_sparse().mm(torch.ones(2, 1)).to_dense()")
    report = run(tmp_path, monkeypatch, source)
    assert report.verdict == "pass"
    assert {report.checks[check] for check in ("preprocessing", "losses", "state")} == {"skipped"}
    unseen = {each.subject for each in report.not_compared}
    assert {"the mode of validation passes", "the loss falls", "calls on sparse, nested or vmapped tensors"} <= unseen
    assert set(audit(Script(str(CLASSIFIER))).checks.values()) == {"pass"}


def test_the_timeline_lists_the_set_up_in_order():
    events = audit(Script(str(CLASSIFIER.with_name("fine_tune.py"))), steps=1).loads
    assert [event.action.split()[0] for event in events] == ["initialise", "load", "initialise"]
    assert events[2].tensors == ("head.weight", "head.bias")
