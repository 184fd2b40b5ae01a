"""A worker that fails, hangs, dies or is interrupted leaves a message, and nothing else."""

from __future__ import annotations

import json
import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import portproof
from portproof.errors import UserError
from portproof.frontends.trace import cache
from portproof.frontends.trace.launch import start
from portproof.project.options import Options
from portproof.project.project import Project

# Starts a child too, and writes both process ids when it is ready to be stopped.
HANGS = """
    import os, subprocess, sys, time
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    print("downloading the data set")
    with open("pids.new", "w") as file:
        file.write(f"{os.getpid()} {child.pid}")
    os.rename("pids.new", "pids")
    time.sleep(600)
"""
TINY = "import tensorflow as tf\ndef build():\n    w = tf.Variable(tf.ones([300, 300]))\n    return lambda x: x @ w"


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PORTPROOF_CACHE", str(tmp_path / "cache"))


def record(folder, **options):
    return start(Project.from_folder(folder), Options(**options)).result()


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_running(pid: str) -> bool:
    try:
        return Path("/proc", pid, "stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def assert_nothing_is_left(folder):
    wait_until(lambda: not any(map(is_running, (folder / "pids").read_text().split())))
    assert not list(cache.folder().glob("*/*"))


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("print('halfway')\n1 / 0", r"(?s)ZeroDivisionError.*--> reference.py:2.*\| halfway"),
        ("input()", "EOFError"),
        ("import os\nprint('last words')\nos.kill(os.getpid(), 9)", r"(?s)killed by SIGKILL.*memory.*\| last words"),
        ("import os\nos.write(2, b'from C')\nos._exit(0)", r"(?s)ended with status 0 before it had a trace.*from C"),
    ],
)
def test_a_failure_has_a_cause_and_is_not_cached(make_folder, code, message):
    with pytest.raises(UserError, match=message):
        record(make_folder({"reference.py": code}))
    assert not list(cache.folder().glob("*/*"))


def test_a_wrong_interpreter_is_named(make_folder, tmp_path):
    folder = make_folder({"reference.py": "import keras", "port.toml": '[reference]\npython = "old/bin/python"'})
    with pytest.raises(UserError, match=r"old/bin/python does not exist. Set `python` under \[reference\]"):
        record(folder)
    with pytest.raises(UserError, match="is not executable"):
        record(folder, reference_python=str(folder / "port.toml"))
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    with pytest.raises(UserError, match=r"(?s)No module named 'numpy'.*needs TensorFlow and NumPy"):
        record(folder, reference_python=str(tmp_path / "bare"))


def test_a_hung_worker_is_ended(make_folder):
    folder = make_folder({"reference.py": HANGS})
    pending = start(Project.from_folder(folder), Options(timeout=0.1))
    wait_until((folder / "pids").exists)
    with pytest.raises(UserError, match=r"(?s)still running after 0.1 s.*--timeout.*downloading the data set"):
        pending.result()
    assert_nothing_is_left(folder)


@pytest.mark.parametrize(("how", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 130), (signal.SIGKILL, -9)])
def test_stopping_the_command_stops_the_worker(make_folder, tmp_path, how, status):
    folder = make_folder({"reference.py": HANGS})
    (tmp_path / "out").mkdir()
    command = [sys.executable, "-m", "portproof", "record", folder, "-o", tmp_path / "out" / "trace"]
    # A shell starts its background jobs with SIGINT ignored, and children inherit that.
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    ) as process:
        wait_until((folder / "pids").exists)
        process.send_signal(how)
        assert "Traceback" not in process.communicate()[1]
    assert process.returncode == status
    assert_nothing_is_left(folder)
    assert os.listdir(tmp_path / "out") == []


@pytest.mark.slow
def test_a_write_that_fails_leaves_no_entry(make_folder, tmp_path):
    """A limit on file size stands in for a full disk, which a test can't make without being root."""
    folder = make_folder({"reference.py": TINY, "port.toml": "[inputs.x]\nshape = [2, 300]"})
    done = subprocess.run(
        [sys.executable, "-m", "portproof", "record", folder, "-o", tmp_path / "trace"],
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000)),
    )
    assert done.returncode == 2 and "Can't write the reference's trace" in done.stderr
    assert not list(cache.folder().glob("*/*")) and not (tmp_path / "trace").exists()


@pytest.mark.slow
def test_eight_runs_at_once_agree_and_leave_a_sound_cache(make_folder, tmp_path, tf112_python):
    reference = """
        import tensorflow as tf
        def build():
            return lambda x: tf.layers.dense(x, 2)
    """
    port = "from torch import nn\ndef build(): return nn.Linear(3, 2)"
    folder = make_folder({"reference.py": reference, "port.py": port, "port.toml": "[inputs.x]\nshape = [2, 3]"})
    command = [sys.executable, "-m", "portproof", "compare", folder, "--reference-python", tf112_python]
    processes = [subprocess.Popen([*command, "--json", tmp_path / "report.json"]) for _ in range(8)]
    assert [process.wait() for process in processes] == [0] * 8
    assert json.loads((tmp_path / "report.json").read_text())["verdict"] == "pass"
    assert start(Project.from_folder(folder), Options(reference_python=tf112_python)).cached
    assert not list(cache.folder().glob("recording/*"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "remedy"),
    [
        ("slim = tf.contrib.slim", "needs TensorFlow 1"),
        ("import keras.engine.topology", "an old Keras 2"),
    ],
)
def test_old_code_on_a_new_tensorflow_gets_the_remedy(make_folder, monkeypatch, line, remedy):
    monkeypatch.delenv("TF_USE_LEGACY_KERAS", raising=False)  # transformers sets it when another test imports that
    with pytest.raises(UserError, match=rf"(?s)reference.py:2.*{remedy}.*--reference-python"):
        record(make_folder({"reference.py": f"import tensorflow as tf\n{line}"}))


@pytest.mark.slow
@pytest.mark.parametrize("keras", ["from tensorflow import keras", "import keras.layers"])
def test_a_reference_that_needs_keras_2_gets_it(make_folder, monkeypatch, keras):
    monkeypatch.delenv("TF_USE_LEGACY_KERAS", raising=False)
    reference = f"""
        import tensorflow as tf
        {keras}
        def build():
            x = keras.Input((4,))
            return keras.Model(x, tf.tanh(keras.layers.Dense(3)(x)))
    """
    port = "from torch import nn\ndef build():\n    return nn.Sequential(nn.Linear(4, 3), nn.Tanh())"
    report = portproof.assert_parity(make_folder({"reference.py": reference, "port.py": port}))
    assert any("Keras 2" in remark for remark in report.remarks)
