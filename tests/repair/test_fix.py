"""`portproof fix`, and the diffs of `compare`, on one small Keras network whose trace all tests share."""

import json
import os
import subprocess

import numpy as np
import pytest
from PIL import Image

import portproof
from portproof.app import session
from portproof.app.cli import run
from portproof.errors import UserError
from portproof.project.options import Options
from portproof.project.project import Project
from portproof.report import html, markdown

REFERENCE = """\
import keras
import tensorflow as tf
from keras import layers

import sizes


def build():
    image = keras.Input((None, None, 3))
    x = layers.Conv2D(sizes.WIDTH, 3, strides=2, padding="same")(image)
    x = layers.BatchNormalization(epsilon=1e-3)(x)
    x = x + layers.Conv2D(4, 1, activation="tanh")(x)
    x = layers.BatchNormalization(epsilon=1e-2)(x)
    return keras.Model(image, layers.Dense(2)(layers.GlobalAveragePooling2D()(x)))


def losses(model, image, target, counted):
    each = tf.reduce_sum(tf.abs(model(image, training=True) - target), 1) * counted
    penalty = 0.01 * tf.reduce_sum(model.layers[-1].kernel ** 2)
    return {"fit": tf.reduce_sum(each) / tf.reduce_sum(counted), "penalty": penalty}


def preprocess(path):
    return tf.cast(tf.io.decode_png(tf.io.read_file(path), 3), tf.float32) / 127.5 - 1
"""
PORT = """\
import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn

import sizes


def norm(eps):
    return nn.BatchNorm2d(4, eps=eps, momentum=0.01)  # as in Keras


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, sizes.WIDTH, 3, stride=2, padding=0)
        self.first = norm(1e-3)
        self.mix = nn.Conv2d(4, 4, 1)
        self.second = norm(1e-2)
        self.head = nn.Linear(4, sizes.CLASSES)

    def forward(self, x):
        x = F.pad(x, (x.size(3) % 2, 1, x.size(2) % 2, 1))
        x = self.first(self.stem(x))
        x = x + torch.tanh(self.mix(x))
        x = self.second(x)
        return self.head(x.mean((2, 3)))


def build():
    return Net()


def losses(model, image, target, counted):
    each = (model(image) - target).abs().sum(1) * counted
    return {"fit": each.sum() / counted.sum(), "penalty": 0.01 * model.head.weight.square().sum()}


def preprocess(path):
    pixels = torch.tensor(np.array(Image.open(path).convert("RGB"))).permute(2, 0, 1)
    return pixels / 127.5 - 1
"""
SIZES = "WIDTH, CLASSES = 4, 2\n"
SETTINGS = """\
samples = ["sample.png"]
[inputs.image]
shape = [3, 8, 8, 3]
[targets.target]
shape = [3, 2]
[targets.counted]
shape = [3]
range = [0.5, 1]
"""
SYMMETRIC = [("padding=0", "padding=1"), ("        x = F.pad(x, (x.size(3) % 2, 1, x.size(2) % 2, 1))\n", "")]
RELU = [("torch.tanh(", "torch.relu(")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repair")
    for name, text in {"reference.py": REFERENCE, "sizes.py": SIZES, "port.toml": SETTINGS, "port.py": PORT}.items():
        (folder / name).write_text(text)
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (8, 8, 3), np.uint8)).save(folder / "sample.png")
    return folder


def broken(folder, *faults, newline="\n"):
    text = PORT
    for old, new in (edit for fault in faults for edit in fault):
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    (folder / "port.py").write_bytes(text.replace("\n", newline).encode())
    return text


def errors(report):
    return [finding for finding in report.findings if finding.severity == "error"]


@pytest.mark.parametrize(
    ("fault", "written"),
    [
        (SYMMETRIC, "self.stem = SameConv2d(3, sizes.WIDTH, 3, stride=2)"),
        ([("norm(1e-2)", "norm(1e-3)")], "self.second = norm(0.01)"),
        ([("x = x + torch", "x = torch")], " + "),
        (
            [("        x = self.second(x)\n", ""), ("        self.second = norm(1e-2)\n", "")],
            "nn.BatchNorm2d(4, eps=0.01",
        ),
        ([("each.sum() / counted.sum()", "each.mean()")], "/ counted.sum()"),
        ([(', "penalty": 0.01 * model.head.weight.square().sum()', "")], "model.head.weight"),
        ([("x.mean((2, 3))", "x.mean((2, 3)).detach()")], "self.head(x.mean((2, 3)))"),
        ([("pixels / 127.5 - 1", "pixels / 255")], "pixels"),
    ],
    ids=["padding", "one of two", "skip", "missing norm", "divisor", "penalty", "detach", "range"],
)
def test_a_fault_is_mended_in_the_ports_own_names(folder, fault, written):
    before = broken(folder, fault)
    done = session.repair(Project.from_folder(folder), Options())
    assert done.report.verdict == "pass", str(done.report)
    added = [line for line in done.draft.diff(context=0).splitlines() if line.startswith("+")]
    assert any(written in line for line in added), done.draft.diff()
    assert (folder / "port.py").read_text() == before


def test_fix_writes_a_port_that_passes_and_keeps_its_line_ends_and_mode(folder, capsys):
    broken(folder, RELU, [("momentum=0.01", "momentum=0.99")], newline="\r\n")
    (folder / "port.py").chmod(0o750)
    assert run(["fix", str(folder)]) == 0
    assert (folder / "port.py").read_bytes() == PORT.replace("\n", "\r\n").encode()
    assert (folder / "port.py").stat().st_mode & 0o777 == 0o750
    assert "error[activation]" in capsys.readouterr().out

    stamp = (folder / "port.py").stat().st_mtime_ns
    assert run(["fix", str(folder)]) == 0
    assert (folder / "port.py").stat().st_mtime_ns == stamp


def test_diff_writes_nothing_and_prints_a_patch(folder, capfd):
    before = broken(folder, RELU)
    assert run(["fix", str(folder), "--diff"]) == 0
    assert (folder / "port.py").read_text() == before
    subprocess.run(["git", "apply"], input=capfd.readouterr().out.encode(), cwd=folder, check=True)
    assert (folder / "port.py").read_text() == PORT


def test_compare_shows_the_edit_that_it_ran_and_both_sides_lines(folder):
    before = broken(folder, SYMMETRIC)
    report = portproof.compare(folder)
    (finding,) = errors(report)
    assert finding.confirmed and finding.error_after_fix < 1e-5
    assert [(place.file, place.line) for place in finding.reference_where] == [("reference.py", 10)]
    for view in (str(report), markdown.render([report]), html.render([report]), json.dumps(report.to_dict())):
        assert "self.stem = SameConv2d(3, sizes.WIDTH, 3, stride=2)" in view
        assert "x = layers.Conv2D(sizes.WIDTH, 3, strides=2" in view
    assert (folder / "port.py").read_text() == before


def test_a_file_that_the_reference_imports_is_never_edited(folder):
    from portproof.app.repair.ownership import editable

    may_edit = editable(Project.from_folder(folder))
    os.symlink(np.__file__, folder / "linked.py")
    assert may_edit(str(folder / "port.py"))
    assert not any(may_edit(str(folder / name)) for name in ("sizes.py", "reference.py", "port.toml", "linked.py"))


def test_a_file_that_changed_meanwhile_is_left_alone(folder):
    before = broken(folder, RELU)
    done = session.repair(Project.from_folder(folder), Options(checks=("forward",)))
    (folder / "port.py").write_text(f"{before}# mine\n")
    with pytest.raises(UserError, match=r"port\.py changed"):
        done.draft.write()
    assert (folder / "port.py").read_text() == f"{before}# mine\n"
    assert not list(folder.glob(".portproof*"))
