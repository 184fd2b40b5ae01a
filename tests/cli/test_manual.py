"""The manual says what the product does."""

from __future__ import annotations

import itertools
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from subprocess import PIPE, STDOUT

import pytest
from pydantic import BaseModel

from portproof.app.cli import COMMANDS, group, run
from portproof.project import settings
from portproof.project.toml import settings_from

ROOT = Path(__file__).resolve().parents[2]
DOCS = ROOT / "docs"
PAGES = ["../README.md", "../CONTRIBUTING.md", *sorted(page.name for page in DOCS.glob("*.md"))]
KERAS = """
import keras
def make():
    layers = [keras.layers.Conv2D(4, 3, activation="relu"), keras.layers.Conv2D(2, 1)]
    return keras.Sequential([keras.Input((16, 16, 3)), *layers])
"""
TORCH = """
from torch import nn
def Net():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Conv2d(4, 2, 1))
"""


def blocks(page: str, language: str) -> list[str]:
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


def commands(page: str) -> list[str]:
    return "".join(blocks(page, "sh")).splitlines()


def test_the_example_of_port_toml_is_valid_and_every_key_is_listed():
    (example,) = blocks("port-toml.md", "toml")
    assert settings_from(tomllib.loads(example), "the example").inputs["x"].shape == (2, 32, 32, 3)
    page = (DOCS / "port-toml.md").read_text()
    tables = [item for item in vars(settings).values() if isinstance(item, type) and issubclass(item, BaseModel)]
    keys = {key for table in tables if table is not BaseModel for key in table.model_fields}
    assert [key for key in keys if not re.search(rf"[`.\[]{key}[`.\]]", page)] == []


def test_every_command_and_every_option_of_compare_is_listed():
    page = (DOCS / "commands.md").read_text()
    assert [name for name in COMMANDS if f"`portproof {name}" not in page] == []
    options = [parameter.opts[-1] for parameter in group.get_command(None, "compare").params[1:]]
    assert [option for option in options if f"`{option}" not in page] == []


@pytest.mark.parametrize("page", PAGES)
def test_the_commands_that_are_printed_parse(page):
    for program, *words in (shlex.split(line.partition(" > ")[0], comments=True) for line in commands(page)):
        assert program != "portproof" or group.get_command(None, words[0]).make_context(words[0], words[1:])


def test_every_link_leads_somewhere():
    for page in PAGES:
        for target, _, anchor in (
            link.partition("#") for link in re.findall(r"\]\((\S+?)\)", (DOCS / page).read_text())
        ):
            file = (DOCS / page).parent / target if target else DOCS / page
            assert target.startswith("http") or file.exists(), (page, target)
            titles = re.findall(r"(?m)^#+ (.*)", file.read_text()) if anchor else []
            assert not anchor or anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles], page


def test_contributing_quotes_the_source():
    text = (ROOT / "CONTRIBUTING.md").read_text()
    source = "".join((ROOT / file).read_text() for file in re.findall(r"\]\((harness/\S+\.py)\)", text))
    assert [code for code in blocks("../CONTRIBUTING.md", "python") if code not in source] == []
    homes = (ROOT, ROOT / "harness" / "portproof")
    assert [path for path in re.findall(r"`(\w+/[\w/.]*)`", text) if not any((h / path).exists() for h in homes)] == []


@pytest.fixture(scope="module")
def user_files(tmp_path_factory):
    """What the manual's commands take for granted."""
    import keras

    folder = tmp_path_factory.mktemp("user")
    stripes = {file.name: file.read_text() for file in (ROOT / "ports" / "stripes").glob("*.py")}
    script = stripes["train_torch.py"].replace("ReLU()", "ReLU(0.2)").replace("        halving", "    halving")
    script = script.replace(
        "nn.Conv2d(1, 6, 3, stride=2, padding=1)", "nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(1, 6, 3, 2)"
    )
    files = stripes | dict.fromkeys(("train_torch.py", "train.py", "project/train.py"), script)
    files |= {"my_port/reference.py": KERAS + "build = make", "author/model.py": KERAS, "net.py": TORCH}
    files |= {"my_port/port.py": TORCH + "build = Net", "src/shop/keras_net.py": KERAS + "Net = make"}
    files |= {"src/shop/torch_net.py": TORCH.replace("ReLU", "Tanh")}
    files |= {"old-env/bin/python": f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"'}
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    (folder / "old-env/bin/python").chmod(0o755)
    for name in ("stripes", "spiking_exact"):
        shutil.copytree(ROOT / "ports" / name, folder / "ports" / name)
    exec(KERAS, names := {})
    keras.saving.save_model(names["make"](), folder / "model.keras")
    return folder


def status_of(line):
    program, *words = shlex.split(line, comments=True)
    if program == "cd":
        return os.chdir(*words) or 0
    if program in ("make", "pip"):  # these build environments, and tests/cli/test_installed.py does that once
        dry = ["make", "-n", *words] if program == "make" else [sys.executable, "-m", "pip", *words, "--dry-run"]
        return subprocess.run(dry, cwd=ROOT).returncode
    if "--watch" in words:
        with subprocess.Popen(
            [sys.executable, "-m", "portproof", *words], stdout=PIPE, stderr=STDOUT, text=True
        ) as watch:
            printed = "".join(itertools.takewhile(lambda line: "Watching" not in line, watch.stdout))
            watch.terminate()
        return int("PASS" not in printed)
    if program == "portproof" and ">" not in words:
        return run(words)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    plugin = "-p no:portproof -p portproof.app.pytest_plugin"  # whenever the checkout was installed
    return subprocess.run(line, shell=True, env=os.environ | {"PATH": path, "PYTEST_ADDOPTS": plugin}).returncode


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)])
def test_the_commands_that_are_printed_run(page, user_files, monkeypatch, capfd):
    folder = user_files.with_name("manual")  # one path for all pages, so that they share their traces
    shutil.rmtree(folder, ignore_errors=True)
    monkeypatch.chdir(shutil.copytree(user_files, folder))
    for line in commands(page):
        if "model.onnx" in line:
            shutil.copy("draft/reference.onnx", "model.onnx")
        stated = re.search(r"# exit (\d)", line)
        assert status_of(line) == (int(stated[1]) if stated else 0), line
    printed = " ".join(capfd.readouterr().out.split())
    for shown in blocks(page, "diff") + re.findall(r"(?s)```\n(error.*?)```", (DOCS / page).read_text()):
        lines = [re.sub(r"^fix |\S+e[-+]\d\d.*", "", " ".join(line.split())) for line in shown.splitlines()]
        assert [line for line in lines if line not in printed] == []


def test_the_python_example_runs():
    (example,) = blocks("commands.md", "python")
    names = {}
    exec(example, names)
    assert names["report"].exit_status == 1
