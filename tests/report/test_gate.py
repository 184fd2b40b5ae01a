"""The GitHub action and the GitLab snippet: linted, and their scripts run in a real shell."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).resolve().parents[2]
MODEL = "from torch import nn\ndef build():\n    return nn.Sequential(nn.Linear(4, 3), nn.{}())\n"
FILES = {
    "reference.py": MODEL.format("ReLU"),
    "port.py": MODEL.format("Tanh"),
    "port.toml": "[inputs.x]\nshape = [2, 4]\n",
}


def shell(script: str, cwd: Path, **variables: str) -> subprocess.CompletedProcess[str]:
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    command = ["bash", "-eo", "pipefail", "-c", script]
    return subprocess.run(command, cwd=cwd, env=os.environ | {"PATH": path} | variables, capture_output=True, text=True)


def test_actionlint_accepts_the_workflow_with_our_action(program, tmp_path):
    (tmp_path / ".git").mkdir()
    (tmp_path / ".github" / "workflows").mkdir(parents=True)
    shutil.copy(ROOT / "action.yml", tmp_path)
    workflow = (ROOT / "docs" / "ci" / "github.yml").read_text().replace("OWNER/portproof@main", "./")
    (tmp_path / ".github" / "workflows" / "port.yml").write_text(workflow)
    # actionlint reads only an action's interface, so its steps are linted as a reusable workflow's.
    action = yaml.safe_load((ROOT / "action.yml").read_text())
    as_workflow = {
        "on": {"workflow_call": {"inputs": {name: {"type": "string"} for name in action["inputs"]}}},
        "jobs": {"action": {"runs-on": "ubuntu-latest", "steps": action["runs"]["steps"]}},
    }
    (tmp_path / ".github" / "workflows" / "action.yml").write_text(yaml.safe_dump(as_workflow))
    linted = subprocess.run([program("actionlint")], cwd=tmp_path, capture_output=True, text=True)
    assert linted.returncode == 0, linted.stdout + linted.stderr


def test_the_actions_script_gates_two_folders(make_folder, tmp_path):
    make_folder(FILES, "wrong port")
    make_folder(FILES | {"port.py": FILES["reference.py"]}, "right")
    (step,) = [
        s for s in yaml.safe_load((ROOT / "action.yml").read_text())["runs"]["steps"] if s.get("id") == "compare"
    ]
    inputs = {"FOLDERS": "right\nwrong port\n", "ARGUMENTS": "--seed 1", "REPORTS": "out"}
    runner = {"GITHUB_ACTIONS": "true", "GITHUB_WORKSPACE": str(tmp_path), "GITHUB_OUTPUT": "outputs"}
    done = shell(step["run"], tmp_path, **inputs, **runner, GITHUB_STEP_SUMMARY="summary")
    assert done.returncode == 1, done.stdout + done.stderr
    assert "::error file=wrong port/port.py,line=3," in done.stdout
    assert (tmp_path / "outputs").read_text() == "verdict=fail\n"
    assert "1 of 2 ports passed" in (tmp_path / "summary").read_text()
    reports = json.loads((tmp_path / "out" / "report.json").read_text())["reports"]
    assert [report["verdict"] for report in reports] == ["pass", "fail"]


@pytest.mark.slow
def test_the_action_and_the_hook_use_the_lock(tmp_path):
    shutil.copytree(ROOT / "fixtures" / "lock1", tmp_path, dirs_exist_ok=True)
    (tmp_path / "reference.py").unlink()
    steps = yaml.safe_load((ROOT / "action.yml").read_text())["runs"]["steps"]
    (script,) = [step["run"] for step in steps if step.get("id") == "compare"]
    inputs = {"FOLDERS": ".", "ARGUMENTS": "", "LOCKED": "true", "REPORTS": "out"}
    assert shell(script, tmp_path, **inputs, GITHUB_OUTPUT="outputs", GITHUB_STEP_SUMMARY="summary").returncode == 0
    (hook,) = yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_text())
    assert shell(" ".join([hook["entry"], *hook["args"]]), tmp_path).returncode == 0


@pytest.mark.slow
def test_the_gitlab_script_writes_the_artifacts_that_it_names(make_folder, tmp_path):
    make_folder(FILES)
    job = yaml.safe_load((ROOT / "docs" / "ci" / "gitlab.yml").read_text())["parity"]
    assert shell("\n".join(job["script"]), tmp_path).returncode == 1
    assert all(
        (tmp_path / name).exists() for name in [*job["artifacts"]["paths"], job["artifacts"]["reports"]["junit"]]
    )


@pytest.mark.slow
def test_assert_parity_reads_well_under_xdist(make_folder, tmp_path):
    make_folder(FILES)
    make_folder(FILES | {"port.py": FILES["reference.py"]}, "right")
    tests = [f"def test_{name}():\n    portproof.assert_parity({name!r})\n" for name in ("my_port", "right")]
    (tmp_path / "test_port.py").write_text("\n".join(["import portproof", *tests]))
    printed = shell("python -m pytest -n 2 -q test_port.py", tmp_path).stdout
    assert "1 failed, 1 passed" in printed and "error[activation]" in printed
    assert "api.py" not in printed
