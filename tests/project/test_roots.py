"""Source roots: `path` in port.toml, and the hint that leads to it."""

import re

import pytest

import portproof

NET = "from torch import nn\ndef build():\n    return nn.Sequential(nn.Linear(4, 3), nn.{}())\n"
INPUT = "inputs.x.shape = [2, 4]\n"


@pytest.fixture
def folder(make_folder):
    files = {"old/net.py": NET.format("ReLU"), "new/src/net.py": NET.format("Tanh"), ".git/HEAD": ""}
    files |= {f"ports/one/{name}": "from net import build" for name in ("reference.py", "port.py")}
    return make_folder(files) / "ports" / "one"


def compared(folder, settings):
    (folder / "port.toml").write_text(INPUT + settings)
    return portproof.compare(folder)


def test_each_side_imports_from_its_own_root(folder):
    report = compared(folder, "reference.path = ['../../old']\nport.path = '..\\..\\new\\src'")
    (finding,) = report.findings
    assert (finding.cause, finding.where[0].file) == ("activation", "../../new/src/net.py")


def test_a_failed_import_names_a_root_that_works(folder):
    problem = compared(folder, "reference.path = ['../../old']").problem
    line, table = re.search(r"`(path = .*?)` under (\S+)", problem).groups()
    assert table == "[port]" and compared(folder, f"reference.path = ['../../old']\nport.{line}")


def test_a_root_that_does_not_exist_is_named(folder):
    assert "../../odl" in compared(folder, "reference.path = ['../../old']\nport.path = ['../../odl']").problem
