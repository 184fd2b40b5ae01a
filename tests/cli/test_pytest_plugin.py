"""`pytest --ports`, in a pytest of its own."""

import subprocess
import sys
from xml.etree import ElementTree

import pytest

from portproof.report.finding import CHECKS

NET = "from torch import nn\ndef build():\n    return nn.Sequential(nn.Linear(4, 3), nn.{}())\n"
RIGHT = {"reference.py": NET.format("ReLU"), "port.py": NET.format("ReLU"), "port.toml": "inputs.x.shape = [2, 4]"}
# The plug-in is named, so that this does not depend on when the checkout was installed.
PYTEST = [sys.executable, "-m", "pytest", "-p", "no:portproof", "-p", "portproof.app.pytest_plugin", "--junitxml=j.xml"]


def outcomes(folder, *arguments):
    printed = subprocess.run([*PYTEST, *arguments], cwd=folder, capture_output=True, text=True).stdout
    cases = ElementTree.parse(folder / "j.xml").iter("testcase")
    return {(case.get("classname"), case.get("name")): [each.tag for each in case] for case in cases}, printed


def test_unasked_it_collects_nothing_and_imports_nothing(make_folder, tmp_path):
    make_folder(RIGHT)
    (tmp_path / "test_light.py").write_text(
        "import sys\ndef test(): assert not {'portproof.report', 'pydantic', 'numpy'} & set(sys.modules)"
    )
    assert outcomes(tmp_path)[0] == {("test_light", "test"): []}


@pytest.mark.slow
def test_each_check_is_a_test_and_each_port_is_compared_once_under_xdist(make_folder, tmp_path):
    counting = f"import os\nopen({str(tmp_path / 'runs')!r}, 'a').write(str(os.getpid()) + ' ')\n"
    make_folder(RIGHT | {"port.py": counting + NET.format("ReLU")}, "ports/right")
    make_folder(RIGHT | {"port.py": NET.format("Tanh")}, "ports/wrong")
    found, printed = outcomes(tmp_path, "--ports", "ports", "-n", "2")
    assert len(found) == 2 * len(CHECKS) and "--> ports/wrong/port.py:3" in printed
    right = {check: found["ports.right.port.toml", check] for check in CHECKS}
    assert right["forward"] == [] and right["losses"] == ["skipped"] and ["failure"] not in right.values()
    assert found["ports.wrong.port.toml", "forward"] == ["failure"]
    assert len(set((tmp_path / "runs").read_text().split())) == 1


@pytest.mark.slow
@pytest.mark.parametrize("options", ["--checks losses", "--no-such-option"])
def test_a_run_that_proves_nothing_is_red(make_folder, tmp_path, options):
    make_folder(RIGHT)
    found, _ = outcomes(tmp_path, "--ports", f"--ports-args={options}")
    assert list(found.values()) == [["failure"]] * len(CHECKS)
