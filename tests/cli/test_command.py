"""The command, as far as it goes without TensorFlow: PyTorch references keep these tests quick."""

from __future__ import annotations

import json
import os
import pty
import subprocess
import sys

import pytest
import torch

from portproof.app import pipeline
from portproof.app.cli import COMMANDS, run

NET = "from torch import nn\n\n\ndef build():\n    return nn.Sequential(nn.Linear(3, 4), nn.{}(), nn.Linear(4, 2))\n"
INPUT = "[inputs.x]\nshape = [2, 3]\n"


@pytest.fixture
def pair(make_folder):
    def pair(name, activation="ReLU"):
        files = {"reference.py": NET.format("ReLU"), "port.py": NET.format(activation), "port.toml": INPUT}
        return make_folder(files, name)

    return pair


def status_and_report(tmp_path, *arguments):
    file = tmp_path / "report.json"
    return run(["compare", *map(str, arguments), "--json", str(file)]), json.loads(file.read_text())


def test_the_exit_status_is_the_verdict(pair, tmp_path):
    for folder, status, verdict in [
        (pair("right"), 0, "pass"),
        (pair("wrong", "Tanh"), 1, "fail"),
        ("none", 2, "error"),
    ]:
        found, report = status_and_report(tmp_path, folder)
        assert (found, report["verdict"]) == (status, verdict)


def test_several_folders_give_one_status(pair, capsys):
    right, wrong = str(pair("a/net")), str(pair("b/net", "Tanh"))
    assert run(["compare", right, wrong, "missing"]) == 1
    assert "1 of 3 ports passed" in capsys.readouterr().out
    assert run(["compare", right, "missing"]) == 2


def test_two_sides_with_no_folder(pair, tmp_path, monkeypatch):
    monkeypatch.chdir(pair("sides", "Tanh"))
    assert run(["compare", "reference:build", "reference.py:build", "--input", "x=2,3:float32:0..1"]) == 0
    status, report = status_and_report(tmp_path, "reference.py:build", "port:build", "--input", "x=2,3")
    assert status == 1 and report["findings"][0]["where"][0]["file"] == "port.py"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--checks", "foward"], "Did you mean `forward`?"),
        (["--trace", "absent.trace"], "Can't read the trace"),
        (["--device", "abacus"], "abacus"),
    ],
)
def test_what_cannot_run_still_writes_its_report(pair, tmp_path, arguments, message):
    status, report = status_and_report(tmp_path, pair("net"), *arguments)
    assert status == 2 and message in report["reasons"]["forward"] and "Traceback" not in json.dumps(report)


def test_chosen_checks_run_alone(pair, tmp_path):
    status, report = status_and_report(tmp_path, pair("net"), "--checks", "Forward, weights")
    assert status == 0
    assert {check for check, result in report["checks"].items() if result != "skipped"} == {"weights", "forward"}


def test_an_unwritable_output_is_refused_before_the_work(make_folder, tmp_path, capsys):
    folder = make_folder({"reference.py": "import torch\nopen('ran', 'w').close()", "port.py": ""})
    assert run(["compare", str(folder), "--html", str(tmp_path / "absent" / "report.html")]) == 2
    assert "Can't write" in capsys.readouterr().err and not (folder / "ran").exists()


def test_our_own_bug_is_labelled_as_one(pair, tmp_path, monkeypatch, capsys):
    monkeypatch.delattr(pipeline, "report_on")
    status, report = status_and_report(tmp_path, pair("net"))
    printed = capsys.readouterr().out
    assert (status, report["verdict"]) == (2, "error") and "bug in portproof" in printed and "Traceback" in printed


def test_a_read_only_folder_is_not_written_to(pair):
    folder = pair("lecture seule é")
    before = sorted(folder.rglob("*"))
    folder.chmod(0o555)
    try:
        assert run(["compare", str(folder)]) == 0
    finally:
        folder.chmod(0o755)
    assert sorted(folder.rglob("*")) == before


@pytest.mark.parametrize("command", ["compare", "export", "convert"])
def test_an_input_beside_a_folder_is_refused_not_ignored(pair, tmp_path, capsys, command):
    output = ["-o", str(tmp_path / "out.pt")] * (command != "compare")
    assert run([command, str(pair("net")), "--input", "x=4,3", *output]) == 2
    assert "A folder has port.toml" in capsys.readouterr().err


def test_a_mistyped_command_gets_a_suggestion(capsys):
    assert run(["compair", "."]) == 2
    assert "Did you mean `compare`?" in capsys.readouterr().err


def test_the_quick_commands_import_no_framework():
    calls = [["--help"], ["explain", "padding"], *([name, "--help"] for name in COMMANDS)]
    code = f"""
import sys
from portproof.app.cli import run
assert not any(map(run, {calls!r}))
assert not {{"numpy", "torch", "tensorflow", "pydantic"}} & set(sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr == ""


def test_summary_shows_both_sides_and_a_file_of_weights(pair, tmp_path, capsys):
    assert run(["summary", str(pair("net", "Tanh"))]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["1", "ReLU", "2x4"] in rows and ["1", "Tanh", "2x4"] in rows and ["0", "Linear", "2x4", "16"] in rows
    torch.save({"w": torch.tensor([1.0, 3.0])}, tmp_path / "w.pt")
    assert run(["summary", str(tmp_path / "w.pt")]) == 0
    assert capsys.readouterr().out.splitlines()[-1].split() == ["w", "2", "-", "2", "1"]


def test_progress_shows_on_a_terminal_only(make_folder, tmp_path):
    folder = make_folder({"reference.py": "import time\ntime.sleep(0.6)\n1 / 0"})
    command = [sys.executable, "-m", "portproof", "record", folder, "-o", tmp_path / "trace"]
    assert "Recording" not in subprocess.run(command, capture_output=True, text=True).stderr
    ours, theirs = pty.openpty()
    subprocess.run(command, stderr=theirs, env=os.environ | {"TERM": "xterm"})
    assert b"Recording the reference" in os.read(ours, 65536)
    os.close(ours)
    os.close(theirs)
