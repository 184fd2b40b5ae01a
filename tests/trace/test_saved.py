"""Saved references and checkpoints, in files that the real libraries wrote."""

from __future__ import annotations

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from portproof.app.cli import run
from portproof.errors import UserError
from portproof.frontends.trace.job import make_job
from portproof.frontends.trace.launch import start
from portproof.frontends.trace.live import record_live
from portproof.frontends.twin.reference import TracedReference
from portproof.project.options import Options
from portproof.project.project import Project

KERNEL = np.sin(np.arange(12, dtype="float32")).reshape(3, 4)
BIAS = np.array([0.5, -0.25, 0.1, 0.3], "float32")
OPTIONS = {"checks": ("forward",), "cache": False}
NETWORKS = """
def keras2(width=4, name="dense"):
    import tf_keras
    return tf_keras.Sequential([tf_keras.layers.Dense(width, activation="relu", name=name, input_shape=(3,))])

def keras3(width=4):
    import keras
    return keras.Sequential([keras.Input((3,)), keras.layers.Dense(width, activation="relu", name="dense")])

def graph():
    import tensorflow as tf
    return lambda x: tf.layers.dense(x, 4, tf.nn.relu) + tf.get_variable("extra", initializer=0.0)
"""


def write(folder: Path, python: str) -> Path:
    subprocess.run([python, Path(__file__).with_name("write_saved.py"), folder], check=True, capture_output=True)
    (folder / "nets.py").write_text(NETWORKS)
    return folder


@pytest.fixture(scope="module")
def new_files(tmp_path_factory):
    return write(tmp_path_factory.mktemp("new"), sys.executable)


@pytest.fixture(scope="module")
def old_files(tmp_path_factory, tf112_python):
    """Moved after they were written, as a download is: the path in `checkpoint` leads nowhere."""
    folder = write(tmp_path_factory.mktemp("old"), tf112_python)
    return folder.rename(folder.with_name("downloaded"))


@pytest.fixture
def record(monkeypatch):
    def record(folder, reference, checkpoint=None, inputs=(), worker=False, **options):
        """In this process, unless the reference needs graph mode or another interpreter."""
        monkeypatch.chdir(folder)
        project = Project.from_specs(reference, "port:build", inputs, {"reference": {"checkpoint": checkpoint}})
        chosen = Options(**OPTIONS, **options)
        return start(project, chosen).result() if worker else record_live(project, make_job(project, chosen))

    return record


def assert_is_the_network(trace):
    reference = TracedReference(trace)
    (x,) = reference.batch("eval").values()
    (y,) = reference.observed("eval", "built").outputs.values()
    np.testing.assert_allclose(y, np.maximum(x @ KERNEL + BIAS, 0), atol=1e-6)
    assert {w.shape for w in reference.weights.values() if w.shape and w.loaded} == {(3, 4), (4,)}


@pytest.mark.parametrize(
    "name",
    ["keras3.keras", "keras3.h5", "keras2.keras", "keras2.h5", "keras2_saved_model", "tf2_saved_model/saved_model.pb"],
)
def test_a_saved_model_of_tensorflow_2(record, new_files, name):
    assert_is_the_network(record(new_files, name))


def test_an_old_h5_file_loads_through_keras_2(record, old_files):
    trace = record(old_files, "old.h5")
    assert_is_the_network(trace)
    assert trace.section("model")["framework"].startswith("Keras 2")


@pytest.mark.parametrize("interpreter", ["old", pytest.param("new", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ["frozen.pb", "tf1_saved_model"])
def test_a_saved_graph_of_tensorflow_1(record, old_files, tf112_python, name, interpreter):
    trace = record(old_files, name, worker=True, reference_python=tf112_python if interpreter == "old" else None)
    assert_is_the_network(trace)
    assert TracedReference(trace).input_names == ("features",) and "train" in TracedReference(trace).absent


@pytest.mark.parametrize("name", ["lambda.keras", "lambda.h5"])
def test_stored_code_needs_the_flag(record, new_files, name):
    with pytest.raises(UserError, match=r"would run code stored in it .* --trust-model-code"):
        record(new_files, name)
    assert_is_the_network(record(new_files, name, trust_model_code=True))


@pytest.mark.parametrize(
    ("network", "checkpoint"),
    [
        ("keras3", "keras3.weights.h5"),
        ("keras3", "keras3.keras"),
        ("keras2", "keras2.h5"),
        ("keras2", "keras2_weights"),
        ("keras2", "keras2_saved_model"),
    ],
)
def test_a_checkpoint_of_tensorflow_2(record, new_files, network, checkpoint):
    trace = record(new_files, f"nets:{network}", checkpoint)
    assert_is_the_network(trace)
    assert trace.section("remarks") == []


@pytest.mark.parametrize(
    "checkpoint",
    [
        "run",
        "run/checkpoint",
        "run/model.ckpt-7",
        "run/model.ckpt-7.index",
        "run/model.ckpt-7.meta",
        "run/model.ckpt-7.data-00000-of-00001",
        "one_file.ckpt",
    ],
)
def test_a_checkpoint_by_prefix_folder_or_any_file(record, old_files, checkpoint):
    assert_is_the_network(record(old_files, "nets:keras2", checkpoint))


def test_what_a_checkpoint_lacks_and_its_averages_are_said(record, old_files, tf112_python):
    trace = record(old_files, "nets:graph", "run", ["x=2,3"], worker=True, reference_python=tf112_python)
    assert_is_the_network(trace)
    missed, averages = trace.section("remarks")
    assert missed.endswith("keep their initial values: extra.")
    assert "moving averages (dense/kernel/ExponentialMovingAverage" in averages


def test_a_checkpoint_of_another_model_is_refused(record, new_files, old_files):
    for folder, network, checkpoint in [
        (new_files, "keras3(5)", "keras3.weights.h5"),
        (new_files, "keras2(5)", "keras2_weights"),
        (old_files, "keras2(5)", "run"),
    ]:
        with pytest.raises(UserError, match="is of another model"):
            record(folder, f"nets:{network}", checkpoint)
    with pytest.raises(UserError, match=r"none of the reference's variables \(head/kernel.* It holds beta1_power"):
        record(old_files, "nets:keras2(name='head')", "run")


def test_what_is_no_model_is_refused(record, new_files, old_files, tmp_path):
    (tmp_path / "cut.pb").write_bytes((old_files / "frozen.pb").read_bytes()[:50])
    (tmp_path / "empty.keras").touch()
    for folder, name, message in [
        (new_files, "keras3.weights.h5", "holds weights but no model"),
        (old_files, "run", "holds weights but no model"),
        (old_files, "unfrozen.pb", "is not frozen"),
        (tmp_path, "cut.pb", "is truncated"),
        (tmp_path, "empty.keras", "is no Keras file"),
    ]:
        with pytest.raises(UserError, match=message):
            record(folder, name)


@pytest.mark.slow
def test_summary_lists_a_checkpoint(old_files, tf112_python, capsys):
    assert run(["summary", str(old_files / "run"), "--reference-python", tf112_python]) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["dense/kernel", "3x4", "-", f"{KERNEL.mean():.3g}", f"{KERNEL.std():.3g}"] in lines
    assert any("averages" in line for line in lines)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["keras3.keras", "keras2.h5", "tf2_saved_model", "frozen.pb", "tf1_saved_model"])
def test_init_writes_a_folder_that_runs_the_saved_model(new_files, old_files, tmp_path, name):
    source = new_files / name if (new_files / name).exists() else old_files / name
    (shutil.copytree if source.is_dir() else shutil.copy)(source, tmp_path / name)
    assert run(["init", str(tmp_path / "new"), str(tmp_path / name)]) == 0
    project = Project.from_folder(tmp_path / "new")
    assert [spec.shape for spec in project.settings.inputs.values()] == [(2, 3)]
    assert_is_the_network(start(project, Options(**OPTIONS)).result())
