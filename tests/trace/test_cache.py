"""The cache is never stale, and a stored trace is held to its folder. One reference reads files in many ways."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest

from portproof.app.cli import run
from portproof.errors import UserError
from portproof.frontends.trace import cache
from portproof.frontends.trace.launch import start
from portproof.project.options import Options
from portproof.project.project import Project

REFERENCE = """\
import glob, importlib.util, os
import h5py, numpy as np, tensorflow as tf
from author import helper
try:
    import local_settings
except ImportError:
    pass
spec = importlib.util.spec_from_file_location("config", "config.py")
spec.loader.exec_module(importlib.util.module_from_spec(spec))

class Net(tf.Module):
    def __init__(self):
        self.w = tf.Variable(np.load("data.npy"), name="w")
        self.v = tf.Variable(0.0, name="v")
        with h5py.File(os.path.join("author", "table.h5"), "r") as file:
            self.table = file["table"][()]
        self.text = tf.strings.to_number(tf.io.read_file("author/" + "number.txt"))
        self.extra = len(glob.glob("parts/*")) + os.path.exists("optional.txt") + int(os.environ.get("NET_WIDTH", 0))

    def __call__(self, x):
        return x * self.w * helper.SCALE + self.v + self.table + self.text + self.extra

def build():
    return Net()
"""
SETTINGS = '[reference]\ncheckpoint = "saved"\ndepends = ["*.bin"]\n[inputs.x]\nshape = [2, 3]\n'
WRITE_FILES = """
import h5py, numpy as np, py_compile, tensorflow as tf
py_compile.compile("config.py")
np.save("data.npy", np.ones(3, "float32"))
with h5py.File("author/table.h5", "w") as file:
    file["table"] = np.ones(3, "float32")
net = tf.Module()
net.v = tf.Variable(5.0)
tf.train.Checkpoint(model=net).save("saved/ckpt")
"""
FILES = {
    "reference.py": REFERENCE,
    "port.toml": SETTINGS,
    "port.py": "",
    "author/helper.py": "SCALE = 2.0\n",
    "author/number.txt": "3",
    "config.py": "SLOPE = 0.2",
    "parts/a": "",
    "hidden.bin": "1",
}
READ_FILES = [
    "reference.py",
    "author/helper.py",
    "config.py",
    "data.npy",
    "author/table.h5",
    "author/number.txt",
    "hidden.bin",
    "saved/checkpoint",
    "saved/ckpt-1.index",
    "saved/ckpt-1.data-00000-of-00001",
]
NEW_FILES = ["parts/b", "optional.txt", "more.bin", "local_settings.py", "author/__init__.py", "author.py"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Recorded once, into the cache and into ../stored.trace."""
    folder = tmp_path_factory.mktemp("cached") / "mon modèle"
    for name, text in FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    subprocess.run([sys.executable, "-c", WRITE_FILES], cwd=folder, check=True)
    assert run(["record", str(folder), "-o", str(folder.parent / "stored.trace")]) == 0
    return folder


def is_cached(folder, **options) -> bool:
    pending = start(Project.from_folder(folder), Options(**options))
    pending.cancel()
    return pending.cached


@contextmanager
def changed(path, content: bytes | None = None):
    """By default one byte, with the file's size and time kept."""
    before = (path.read_bytes(), path.stat()) if path.exists() else None
    path.write_bytes(before[0][:-1] + bytes([before[0][-1] ^ 1]) if content is None else content)
    if before:
        os.utime(path, ns=(before[1].st_atime_ns, before[1].st_mtime_ns))
    try:
        yield
    finally:
        path.write_bytes(before[0]) if before else path.unlink()


def stored(folder, original, **options):
    return start(Project.from_folder(folder), Options(trace=original.parent / "stored.trace", **options)).result()


def test_the_checkpoint_was_restored_and_what_it_lacks_is_said(folder):
    trace = start(Project.from_folder(folder), Options()).result()
    assert trace.array("built/v") == 5
    (remark,) = trace.section("remarks")
    assert "did not restore 1 of the reference's 2 variables" in remark and remark.endswith(": w.")


@pytest.mark.parametrize("name", [*READ_FILES, *NEW_FILES])
def test_a_change_to_anything_that_was_read_is_a_miss(folder, name):
    with changed(folder / name, None if name in READ_FILES else b""):
        assert not is_cached(folder)
    assert is_cached(folder)


def test_settings_seed_and_environment_count(folder, monkeypatch):
    assert not is_cached(folder, seed=1)
    assert not is_cached(folder, cache=False)
    with changed(folder / "port.toml", SETTINGS.replace("[2, 3]", "[4, 3]").encode()):
        assert not is_cached(folder)
    for variable in ("NET_WIDTH", "TF_USE_LEGACY_KERAS"):
        with monkeypatch.context() as patch:
            patch.setenv(variable, "1")
            assert not is_cached(folder)


def test_the_ports_side_does_not_count(folder):
    settings = SETTINGS + 'port_axes = [1, 0]\n[[accept]]\ncause = "scale"\nreason = "r"\n'
    with changed(folder / "port.py", b"x = 1"), changed(folder / "port.toml", settings.encode()):
        assert is_cached(folder) and is_cached(folder, checks=("forward",))
        assert stored(folder, folder).has_array("built/w")
    with changed(folder / "report.json", b"{}"):
        assert is_cached(folder)


@pytest.mark.slow
def test_after_each_edit_the_new_value_is_recorded(folder):
    def output():
        return start(Project.from_folder(folder), Options()).result().array("observed/eval/built/outputs/")

    first = output()
    data = folder / "saved" / "ckpt-1.data-00000-of-00001"
    with changed(folder / "author" / "helper.py", b"SCALE = 4.0\n"):
        assert not np.allclose(output(), first)
    with changed(folder / "data.npy"):
        assert not np.allclose(output(), first)
    with changed(data, b""), pytest.raises(UserError, match="Can't read the checkpoint"):
        output()
    np.testing.assert_array_equal(output(), first)


@pytest.mark.parametrize("name", READ_FILES)
def test_a_stored_trace_is_refused_once_a_file_differs(folder, name):
    with changed(folder / name), pytest.raises(UserError, match=f"{name} has changed. Renew it with `portproof record"):
        stored(folder, folder)


@pytest.mark.parametrize("name", NEW_FILES)
def test_a_stored_trace_is_refused_once_a_file_that_was_looked_for_appears(folder, name):
    with changed(folder / name, b""), pytest.raises(UserError, match=r"was not there|holds other files"):
        stored(folder, folder)


@pytest.mark.parametrize("name", ["author/helper.py", "data.npy"])
def test_a_stored_trace_is_refused_where_only_some_sources_are_gone(folder, tmp_path, name):
    copy = shutil.copytree(folder, tmp_path / "copy", ignore=shutil.ignore_patterns("saved", "*.bin"))
    (copy / "reference.py").write_bytes(REFERENCE.replace("\n", "\r\n").encode())
    assert stored(copy, folder).array("built/v") == 5
    (copy / name).unlink()
    with pytest.raises(UserError, match=f"{name} is gone"):
        stored(copy, folder)


def test_record_replaces_only_a_trace(folder):
    assert run(["record", str(folder), "-o", str(folder / "data.npy")]) == 2
    assert np.load(folder / "data.npy").shape == (3,)
    assert run(["record", str(folder), "-o", str(folder.parent / "stored.trace")]) == 0


def test_a_stored_trace_is_held_to_the_settings(folder):
    with pytest.raises(UserError, match="recorded with --seed 0"):
        stored(folder, folder, seed=3)
    with changed(folder / "port.toml", SETTINGS.replace("[2, 3]", "[4, 3]").encode()):  # noqa: SIM117
        with pytest.raises(UserError, match=r"`inputs` in port\.toml has changed"):
            stored(folder, folder)


def test_a_stored_trace_works_in_another_checkout_without_the_authors_files(folder, tmp_path):
    shutil.copy(folder / "port.toml", tmp_path)
    pending = start(Project.from_folder(tmp_path), Options(trace=folder.parent / "stored.trace"))
    assert pending.result().array("built/v") == 5
    assert "sources were not checked" in pending.unchecked[0].reason
    content = (folder.parent / "stored.trace").read_bytes()
    assert folder.parent.name.encode() not in content and sys.prefix.encode() not in content


@pytest.fixture
def copied_cache(folder, private_cache, tmp_path, monkeypatch):
    """A cache of this test's own, with only the folder's entries in it."""
    for entry in cache.entries():
        if entry.manifest()["folder"] == str(folder):
            shutil.copytree(entry.path, tmp_path / "cache" / entry.path.relative_to(private_cache))
    monkeypatch.setenv("PORTPROOF_CACHE", str(tmp_path / "cache"))
    assert is_cached(folder)


@pytest.mark.parametrize("name", ["trace", "manifest.json"])
def test_a_damaged_entry_is_a_miss(folder, copied_cache, name):
    for entry in cache.entries():
        os.truncate(entry.path / name, 100)
    assert not is_cached(folder)


@pytest.mark.slow
def test_a_cache_that_cannot_be_written_only_costs_time(folder, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("PORTPROOF_CACHE", str(tmp_path / "file" / "cache"))
    assert start(Project.from_folder(folder), Options()).result().array("built/v") == 5


def test_the_command_shows_and_clears(folder, copied_cache, capsys):
    assert run(["cache"]) == 0
    assert f"reference.py in {folder}" in capsys.readouterr().out
    assert run(["cache", "clear"]) == 0
    assert cache.entries() == [] and not is_cached(folder)


def test_the_least_recently_used_entries_make_room(tmp_path, monkeypatch):
    monkeypatch.setenv("PORTPROOF_CACHE", str(tmp_path))
    monkeypatch.setenv("PORTPROOF_CACHE_GB", "0.0000025")
    for age, (key, size) in enumerate([("a", 1000), ("b", 1000), ("huge", 9000), ("c", 1000)]):
        scratch = cache.new_scratch(cached=True)
        (scratch / "trace").write_bytes(bytes(size))
        if entry := cache.take(key, scratch):
            cache.publish(entry, {})
        for entry in cache.entries(key):
            os.utime(entry.path, (age, age))
    assert [entry.path.name.partition("-")[0] for entry in cache.entries()] == ["c", "b"]


GRAPH_MODE = """
    import numpy as np, tensorflow as tf
    import helper

    def build():
        def network(x):
            w = tf.get_variable("w", initializer=np.load("data.npy"))
            return x * w * helper.SCALE + tf.string_to_number(tf.read_file("number.txt"))
        return network
"""


def test_old_interpreters_see_the_same_reads(make_folder, tf1_python):
    files = {"reference.py": GRAPH_MODE, "helper.py": "SCALE = 2.0", "number.txt": "3"}
    folder = make_folder(files | {"port.toml": "[inputs.x]\nshape = [2, 3]"}, name="vieux modèle")
    np.save(folder / "data.npy", np.ones(3, "float32"))
    options = replace(Options(), reference_python=tf1_python)
    assert start(Project.from_folder(folder), options).result().section("model")["framework"].startswith("TensorFlow 1")
    assert is_cached(folder, reference_python=tf1_python) and not is_cached(folder)
    for name in ("helper.py", "data.npy", "number.txt"):
        with changed(folder / name):
            assert not is_cached(folder, reference_python=tf1_python)
