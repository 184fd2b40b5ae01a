"""How a script is run: its arguments, its crashes, and its checkpoints."""

import json
from pathlib import Path

import pytest

from portproof.app import cli
from portproof.audit.run import audit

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
    return audit(Path("train.py"))


def test_the_command_passes_arguments_on_and_works_with_loader_workers(tmp_path, capsys):
    file = tmp_path / "report.json"
    status = cli.run(["audit", str(CLASSIFIER), "--steps", "12", "--json", str(file), "--", "--workers", "1"])
    assert status == 0
    assert "12 optimizer steps" in capsys.readouterr().out
    assert [len(curve["port"]) for curve in json.loads(file.read_text())["curves"].values()] == [12]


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


def test_a_missing_script_is_named(tmp_path):
    assert "absent.py" in audit(tmp_path / "absent.py").problem


@pytest.mark.parametrize(
    "save",
    [
        "torch.save(model.state_dict(), 'best.pt')\nassert 'weight' in torch.load('best.pt')",
        "with open('best.pt', 'wb') as file:\n    torch.save(model.state_dict(), file)",
        "torch.save(model.state_dict(), 'draft')\nos.replace('draft', 'best.pt')",
        "os.remove('best.pt')\ntorch.save(model.state_dict(), 'best.pt')",
        "os.rename('best.pt', 'older.pt')\ntorch.save(model.state_dict(), 'best.pt')",
        "torch.save(model.state_dict(), 'last.pt')\nassert os.path.exists('last.pt')",
    ],
)
def test_checkpoints_are_as_they_were_afterwards(tmp_path, monkeypatch, save):
    (tmp_path / "best.pt").write_bytes(b"a week of training")
    assert run(tmp_path, monkeypatch, TRAIN + save).verdict == "pass"
    assert (tmp_path / "best.pt").read_bytes() == b"a week of training"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["best.pt", "train.py"]


@pytest.mark.parametrize("first", ["", "open('run/deep/best.pt', 'wb').close()\n"])
def test_checkpoints_in_a_removed_folder_are_put_back(tmp_path, monkeypatch, first):
    (tmp_path / "run" / "deep").mkdir(parents=True)
    (tmp_path / "run" / "deep" / "best.pt").write_bytes(b"a week of training")
    assert run(tmp_path, monkeypatch, f"{first}import shutil\nshutil.rmtree('run')\n{TRAIN}").verdict == "pass"
    assert (tmp_path / "run" / "deep" / "best.pt").read_bytes() == b"a week of training"
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["best.pt", "deep", "run", "train.py"]


def test_the_copy_that_a_killed_audit_left_is_not_overwritten(tmp_path, monkeypatch):
    (tmp_path / "best.pt").write_bytes(b"twenty steps")
    (tmp_path / "best.pt.before-audit").write_bytes(b"a week of training")
    run(tmp_path, monkeypatch, TRAIN + "open('best.pt', 'wb').close()")
    assert {path.read_bytes() for path in tmp_path.glob("best*")} == {b"twenty steps", b"a week of training"}


def test_the_timeline_lists_the_set_up_in_order():
    events = audit(CLASSIFIER.with_name("fine_tune.py"), steps=1).loads
    assert [event.action.split()[0] for event in events] == ["initialise", "load", "initialise"]
    assert events[2].tensors == ("head.weight", "head.bias")
