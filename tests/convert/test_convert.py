"""The command, the folder that it writes, and .onnx files as references."""

import re
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import onnx
import pytest
import torch
from convert.onnx_kit import exported, freeze, stirred
from safetensors.torch import load_file, save_file
from torch import nn

import portproof
from portproof.app.cli import run

ROOT = Path(__file__).resolve().parents[2]
IMAGES = np.random.default_rng(0).normal(size=(3, 8, 8, 3)).astype(np.float32)


@pytest.fixture(scope="module")
def model():
    layers = [keras.layers.Conv2D(4, 3, 2, "same", activation="relu", name="stem"), keras.layers.Dropout(0.5)]
    return stirred(keras.Sequential([*layers, keras.layers.Conv2D(2, 1, name="head")]), IMAGES.shape)


@pytest.fixture(scope="module")
def onnx_file(model, tmp_path_factory):
    onnx.save(exported(freeze(model, IMAGES)), file := tmp_path_factory.mktemp("onnx") / "model.onnx")
    return file


def port(pads=(0, 1, 0, 1)) -> nn.Module:
    return nn.Sequential(nn.ZeroPad2d(pads), nn.Conv2d(3, 4, 3, 2), nn.ReLU(), nn.Dropout(0.5), nn.Conv2d(4, 2, 1))


def test_a_port_is_held_to_an_onnx_file(onnx_file):
    report = portproof.compare(onnx_file, port())
    assert report, str(report)
    assert report.checks["losses"] == "skipped" and "ONNX" in report.reasons["losses"]
    wrong = portproof.compare(onnx_file, port((1, 0, 1, 0)))
    assert [found.cause for found in wrong.findings if found.severity == "error"] == ["padding"]


def test_summary_lists_an_onnx_files_weights(onnx_file, capsys):
    assert run(["summary", str(onnx_file)]) == 0
    assert re.search(r"stem(_1)?\.weight", capsys.readouterr().out)  # early Keras 3 numbers every scope


def test_weights_are_exported_from_an_onnx_file(model, onnx_file, tmp_path):
    fresh = port().eval()
    assert portproof.export(onnx_file, tmp_path / "weights.pt", port=fresh)
    fresh.load_state_dict(torch.load(tmp_path / "weights.pt"))
    found = fresh(torch.tensor(IMAGES).permute(0, 3, 1, 2)).permute(0, 2, 3, 1).detach()
    np.testing.assert_allclose(found, model(IMAGES), atol=1e-5)


@pytest.mark.parametrize("is_trained", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_port_keeps_the_norms_and_biases_that_the_exporter_folded_away(tmp_path, is_trained):
    L = keras.layers
    stack = [L.Conv2D(4, 3, use_bias=False), L.BatchNormalization(), L.ReLU(), L.DepthwiseConv2D(3)]
    stack += [L.BatchNormalization(), L.GlobalAveragePooling2D(), L.Dense(5), L.BatchNormalization(), L.Dense(2)]
    model = keras.Sequential([keras.Input(IMAGES.shape[1:]), *stack])
    onnx.save(exported(freeze(stirred(model, IMAGES.shape) if is_trained else model, IMAGES)), tmp_path / "model.onnx")
    fresh = nn.Sequential(
        *(nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 4, 3, groups=4)),
        *(
            nn.BatchNorm2d(4),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(4, 5),
            nn.BatchNorm1d(5),
            nn.Linear(5, 2),
        ),
    ).eval()
    report = portproof.export(tmp_path / "model.onnx", tmp_path / "weights.pt", port=fresh)
    assert report, str(report)
    fresh.load_state_dict(torch.load(tmp_path / "weights.pt"))
    np.testing.assert_allclose(fresh(torch.tensor(IMAGES).permute(0, 3, 1, 2)).detach(), model(IMAGES), atol=1e-5)


@pytest.mark.parametrize("content", [b"", b"not a model"])
def test_a_file_that_is_no_model_is_refused(tmp_path, content):
    (tmp_path / "model.onnx").write_bytes(content)
    report = portproof.compare(tmp_path / "model.onnx", port())
    assert report.exit_status == 2 and "model.onnx" in report.problem


def test_the_draft_is_readable_honest_and_a_gate_for_its_own_edits(onnx_file, tmp_path, capsys):
    draft = tmp_path / "draft"
    assert run(["convert", str(onnx_file), "-o", str(draft), "--json", str(tmp_path / "r.json")]) == 0
    assert '"each node in PyTorch, against onnxruntime"' in (tmp_path / "r.json").read_text()
    (tmp_path / "r.json").unlink()
    assert sorted(p.name for p in draft.iterdir()) == ["port.py", "port.toml", "reference.onnx", "weights.safetensors"]
    source = (draft / "port.py").read_text()
    assert re.search(r"self\.stem(_1)? = nn\.Conv2d\(3, 4", source) and "onnx2torch" not in source
    assert "for inference only" in source and "for inference only" in capsys.readouterr().out

    (draft / "port.py").write_text(source.replace("F.relu(", "F.elu("))
    assert [finding.cause for finding in portproof.compare(draft).findings] == ["activation"]
    (draft / "port.py").write_text(source)
    save_file({key: 2 * value for key, value in load_file(draft / "weights.safetensors").items()}, tmp_path / "twice")
    (tmp_path / "twice").replace(draft / "weights.safetensors")
    assert [finding.cause for finding in portproof.compare(draft).findings] == ["weights-differ"]

    assert run(["convert", str(onnx_file), "-o", str(draft)]) == 2
    (draft / "train.py").write_text("mine")
    assert run(["convert", str(onnx_file), "-o", str(draft), "--overwrite"]) == 0
    assert (draft / "train.py").read_text() == "mine" and portproof.compare(draft)
    assert [path.name for path in tmp_path.iterdir()] == ["draft"]


def test_overwrite_replaces_nothing_but_a_draft(onnx_file, tmp_path, capsys):
    for name in ("thesis.tex", "port.py", "reference.onnx"):
        (tmp_path / name).write_text("precious")
    assert run(["convert", str(onnx_file), "-o", str(tmp_path), "--overwrite"]) == 2
    assert "not an earlier draft" in capsys.readouterr().out and (tmp_path / "thesis.tex").exists()


def test_without_the_extra_the_message_gives_the_install_command(onnx_file, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "onnx2torch", None)
    assert run(["convert", str(onnx_file), "-o", str(tmp_path / "draft")]) == 2
    assert "pip install 'portproof[onnx]'" in capsys.readouterr().out


_WITHOUT_TENSORFLOW = """
import sys
sys.modules.update(dict.fromkeys(["tensorflow", "keras", "onnx", "onnx2torch", "portproof"]))
import torch, port
print(*port.build()(torch.rand(5, {})).shape)
"""
LSTM = """
import keras
def build():
    return keras.Sequential([keras.Input((6, 3)), keras.layers.LSTM(8), keras.layers.Dense(2)])
"""
FREEZE = """
import tensorflow as tf
x = tf.placeholder(tf.float32, (None, 6, 6, 3), "x")
tf.identity(tf.image.resize_bilinear(tf.layers.conv2d(x, 4, 3, 2, "same"), (9, 9)), "y")
with tf.Session() as session:
    session.run(tf.global_variables_initializer())
    frozen = tf.graph_util.convert_variables_to_constants(session, session.graph_def, ["y"])
open("frozen.pb", "wb").write(frozen.SerializeToString())
"""


def run_alone(draft: Path, sizes: str) -> str:
    command = [sys.executable, "-c", _WITHOUT_TENSORFLOW.format(sizes)]
    return subprocess.run(command, cwd=draft, capture_output=True, text=True, check=True).stdout.strip()


@pytest.mark.slow
def test_an_lstm_draft_runs_with_pytorch_alone(make_folder, portproof_command, tmp_path):
    done = portproof_command("convert", make_folder({"reference.py": LSTM}), "-o", tmp_path / "draft")
    assert done.returncode == 0, done.stdout
    assert run_alone(tmp_path / "draft", "6, 3") == "5 2"


@pytest.mark.slow
def test_a_frozen_tensorflow_1_graph_with_bilinear_resizing(tf115_python, portproof_command, tmp_path):
    # Importing TensorFlow 2 here set TF2_BEHAVIOR, which TensorFlow 1 would obey.
    subprocess.run([tf115_python, "-c", FREEZE], cwd=tmp_path, env={}, capture_output=True, check=True)
    done = portproof_command("convert", "frozen.pb", "-o", "draft", cwd=tmp_path)
    assert done.returncode == 0, done.stdout
    assert run_alone(tmp_path / "draft", "6, 6, 3") == "5 9 9 4"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mobilenet_v2", "torchvision_resnet50", "timm_efficientnet_b0"])
def test_a_keras_application(name, portproof_command, tmp_path):
    done = portproof_command("convert", ROOT / "ports" / name, "-o", tmp_path / "draft")
    assert done.returncode == 0, done.stdout
