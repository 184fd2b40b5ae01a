"""portproof away from the checkout: in an environment with no TensorFlow, and from its wheel."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import portproof

ROOT = Path(__file__).resolve().parents[2]
PACKAGES = Path(sysconfig.get_paths()["purelib"])


def environment_without(folder: Path, *words: str) -> Path:
    """A new virtual environment that links to our packages, less those with one of these words in their name."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    (packages,) = folder.glob("lib/*/site-packages")
    for entry in PACKAGES.iterdir():
        if not any(word in entry.name for word in words):
            (packages / entry.name).symlink_to(entry)
    return folder / "bin" / "python"


def findings(python: Path | str, folder: Path, *arguments: str) -> tuple[int, list[dict]]:
    command = [python, "-m", "portproof", "compare", ".", "--json", "report.json", *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode != 2, done.stdout + done.stderr
    return done.returncode, json.loads((folder / "report.json").read_text())["findings"]


@pytest.fixture
def checkout(tmp_path):
    return Path(shutil.copytree(ROOT / "fixtures" / "format1", tmp_path / "checkout"))


def break_port(folder: Path) -> None:
    port = folder / "port.py"
    port.write_text(port.read_text().replace("(0, 1, 0, 1)", "(1, 0, 1, 0)"))


def test_a_format_1_trace_gates_with_no_tensorflow(checkout, tmp_path):
    python = environment_without(tmp_path / "env", "tensorflow", "keras")
    assert subprocess.run([python, "-c", "import tensorflow"], capture_output=True).returncode == 1
    assert findings(python, checkout, "--trace", "reference.trace") == (0, [])
    break_port(checkout)
    status, found = findings(python, checkout, "--trace", "reference.trace")
    assert status == 1 and [finding["cause"] for finding in found] == ["padding"]


@pytest.mark.slow
def test_a_trace_gives_the_findings_of_a_live_run(checkout):
    break_port(checkout)
    live, stored = (portproof.compare(checkout, trace=trace) for trace in (None, checkout / "reference.trace"))
    assert live.findings and live.checks == stored.checks
    assert [(f.cause, f.port, f.where) for f in live.findings] == [(f.cause, f.port, f.where) for f in stored.findings]


@pytest.mark.slow
def test_the_wheel_works_from_another_directory(checkout, tmp_path, tf112_python):
    python = environment_without(tmp_path / "env", "portproof")
    subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path, ROOT], check=True, capture_output=True)
    (wheel,) = tmp_path.glob("*.whl")
    subprocess.run([python, "-m", "pip", "install", "--no-deps", wheel], check=True, capture_output=True)
    home = subprocess.check_output([python, "-c", "import portproof; print(portproof.__file__)"], cwd=checkout)
    assert home.startswith(bytes(tmp_path))

    assert findings(python, checkout, "--html", "report.html") == (0, [])
    assert subprocess.run([python.with_name("portproof"), "explain", "padding"], cwd=checkout).returncode == 0
    assert b"--ports" in subprocess.check_output([python, "-m", "pytest", "--help"], cwd=checkout)
    # An old interpreter must not be shown the packages that lie beside the installed worker.
    (checkout / "reference.py").write_text("import tensorflow as tf\ndef build(): return tf.layers.Dense(2)")
    command = [python, "-m", "portproof", "summary", "reference:build", "--input", "x=2,3"]
    printed = subprocess.check_output([*command, "--reference-python", tf112_python], cwd=checkout, text=True)
    assert "TensorFlow 1.12" in printed or "Keras 2.1" in printed


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_compares_fixes_and_gates(checkout, tmp_path, source):
    python = environment_without(tmp_path / "env", "portproof")
    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        subprocess.run([sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT], check=True)
        (package,) = tmp_path.glob("*.whl")
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    subprocess.run([python, "-m", "pip", "install", "--no-deps", package], check=True, env=variables)
    break_port(checkout)
    for words, status in (("compare .", 1), ("fix .", 0), ("lock .", 0), ("compare . --locked", 0)):
        done = subprocess.run([python.with_name("portproof"), *words.split()], cwd=checkout, env=variables)
        assert done.returncode == status, words
