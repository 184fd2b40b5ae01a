"""A whole comparison that runs out of room or is interrupted, or is given files as people save them."""

from __future__ import annotations

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from portproof.app.cli import run
from portproof.atomic import replacing
from portproof.errors import UserError

ROOT = Path(__file__).resolve().parents[2]
NET = "from torch import nn\ndef build(): return nn.Linear(3, 2)\n"
PAIR = {"reference.py": NET, "port.py": NET, "port.toml": "[inputs.x]\nshape = [2, 3]"}
OLD = "<!doctype html><title>PASS: old \N{MIDDLE DOT} portproof</title>"


@pytest.fixture
def old_report(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "report").write_text(OLD)
    return tmp_path / "out" / "report"


def assert_untouched(report):
    assert {path.name: path.read_text() for path in report.parent.iterdir()} == {"report": OLD}


def test_a_report_that_does_not_fit_leaves_the_old_one(old_report):
    """A limit on file size stands in for a full disk, which a test can't make without being root."""
    done = subprocess.run(
        [sys.executable, "-B", "-m", "portproof", "compare", "absent", "--html", old_report],
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000)),
    )
    assert done.returncode == 2 and f"Can't write {old_report}" in done.stderr and "absent does not" in done.stdout
    assert_untouched(old_report)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="this system has no /dev/full")
@pytest.mark.parametrize("name", ["compare", "checklist"])
def test_a_full_disk_under_the_log_is_named_and_the_files_are_still_written(tmp_path, name):
    command = [sys.executable, "-m", "portproof", name, "absent", "--json", tmp_path / "report.json"]
    with open("/dev/full", "w") as full:
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 2 and "No space left on device" in done.stderr and "Traceback" not in done.stderr
    assert json.loads((tmp_path / "report.json").read_text())["verdict"] == "error"


def test_ctrl_c_in_the_ports_code_leaves_the_old_report(make_folder, old_report, capsys):
    port = NET + "import signal\ndef forward(model, x):\n    signal.raise_signal(signal.SIGINT)\n    return model(x)"
    before = signal.signal(signal.SIGINT, signal.default_int_handler), os.getcwd()
    try:
        assert run(["compare", str(make_folder(PAIR | {"port.py": port})), "--html", str(old_report)]) == 130
    finally:
        signal.signal(signal.SIGINT, before[0])
    assert "Stopped at" in capsys.readouterr().err and os.getcwd() == before[1]
    assert_untouched(old_report)


def test_a_folder_that_fails_to_be_replaced_is_still_there(old_report, monkeypatch):
    def refuse(path, target):
        raise OSError("no room")

    monkeypatch.setattr(Path, "replace", refuse)
    with pytest.raises(UserError, match="no room"), replacing(old_report.parent) as draft:
        draft.mkdir()
        (draft / "report").write_text("new")
    assert_untouched(old_report)


def test_a_damaged_stored_trace_is_never_a_pass(tmp_path, capsys):
    folder = Path(shutil.copytree(ROOT / "fixtures" / "format1", tmp_path / "checkout"))
    data = bytearray((folder / "reference.trace").read_bytes())
    data[len(data) // 2] ^= 1
    (folder / "reference.trace").write_bytes(data)
    assert run(["compare", str(folder), "--trace", str(folder / "reference.trace")]) == 2
    assert "is corrupt" in capsys.readouterr().out


SIDES = {
    "reference.py": """
        import tensorflow as tf
        from helper import WIDTH
        def build():
            return {"kernel": tf.Variable(tf.random.normal([3, WIDTH]))}
        def forward(model, x):
            return tf.nn.relu(tf.reduce_mean(x, [1, 2]) @ model["kernel"])
        def preprocess(path):
            return tf.cast(tf.io.decode_jpeg(tf.io.read_file(path), dct_method="INTEGER_ACCURATE"), tf.float32) / 255
    """,
    "port.py": """
        import numpy as np
        from PIL import Image
        from torch import nn
        from helper import WIDTH
        def build():
            return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, WIDTH, bias=False), nn.Tanh())
        def preprocess(path):
            return np.asarray(Image.open(path), np.float32).transpose(2, 0, 1) / 255
    """,
    "helper.py": "WIDTH = 4",
}


@pytest.mark.slow
def test_a_folder_from_windows_gives_the_clean_folders_report(make_folder, tmp_path):
    batch = np.random.RandomState(0).rand(2, 8, 8, 3).astype(np.float32)
    picture = Image.fromarray((batch[0] * 255).astype(np.uint8))
    clean, saved = make_folder(SIDES, "clean/net"), make_folder(SIDES, "Mes modèles [2]/net")
    for folder, photo, array in ((clean, "a.jpg", batch), (saved, "a.JPG", np.asfortranarray(batch.astype(">f4")))):
        (folder / "data").mkdir()
        picture.save(folder / "data" / photo)
        np.save(folder / "data" / "batch.npy", array)
    (clean / "port.toml").write_text('samples = ["data/*.jpg"]\n[inputs.x]\nfile = "data/batch.npy"\n')
    settings = 'Samples = "Data\\*.jpg"\r\n[Inputs.x]\r\nFile = "data\\batch.npy"\r\n'
    (saved / "Port.toml").write_bytes(settings.encode("utf-16"))
    for name in SIDES:
        (saved / name).write_bytes((saved / name).read_text().replace("\n", "\r\n").encode("utf-8-sig"))

    def report(folder):
        assert run(["compare", str(folder), "--json", str(tmp_path / "report.json")]) == 1
        return json.loads((tmp_path / "report.json").read_text().replace("a.JPG", "a.jpg"))

    before = sorted(saved.rglob("*"))
    saved.chmod(0o555)  # which does not stop root, so the listing is compared too
    try:
        found = report(saved)
    finally:
        saved.chmod(0o755)
    assert sorted(saved.rglob("*")) == before
    assert found == report(clean) and found["checks"]["preprocessing"] in ("pass", "warn") and found["samples"]
    assert [finding["cause"] for finding in found["findings"] if finding["severity"] == "error"] == ["activation"]
