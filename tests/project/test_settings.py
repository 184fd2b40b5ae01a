"""port.toml as people write and save it."""

from __future__ import annotations

import codecs
import unicodedata

import numpy as np
import pytest

from portproof.errors import UserError
from portproof.project.project import Project
from portproof_shared.batches import make_batch

CLEAN = """\
samples = ["images/test/*.jpg"]
require = ["losses"]

[reference]
checkpoint = "new/model.ckpt"

[inputs.x]
shape = [2, 8, 8, 3]
dtype = "float32"
range = [0, 255]

[[accept]]
cause = "norm-momentum"
reason = "Für die Inferenz."
"""


@pytest.fixture
def load(tmp_path):
    def load(content: str | bytes) -> Project:
        (tmp_path / "port.toml").write_bytes(content.encode() if isinstance(content, str) else content)
        return Project.from_folder(tmp_path)

    return load


@pytest.mark.parametrize(
    "content",
    [
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        CLEAN.encode("utf-16-be"),
        CLEAN.replace("/", "\\"),  # \t and \m: one is an escape in TOML, the other an error
        CLEAN.replace("/", "\\\\"),
        CLEAN.replace('"new/model.ckpt"', "'new\\model.ckpt'"),
        CLEAN.replace("shape", "Shape").replace("[inputs", "[Inputs").replace("losses", "Losses"),
        CLEAN.replace("float32", "float"),
        CLEAN.replace("float32", "tf.Float32"),
        CLEAN.replace("[2, 8, 8, 3]", "[-1, 8, 8, 3]"),
        CLEAN.replace("[2, 8, 8, 3]", "[null, 8, 8, 3]"),
        CLEAN.replace("[2, 8, 8, 3]", "(None, 8, 8, 3)"),
        CLEAN.replace('["losses"]', '"losses"'),
        CLEAN.replace("[[accept]]", "[accept]"),
        CLEAN.replace('[reference]\ncheckpoint = "new/model.ckpt"', 'reference.checkpoint = "new\\model.ckpt"'),
        CLEAN.replace('[reference]\ncheckpoint = "new/model.ckpt"', 'reference = {checkpoint = "new\\model.ckpt"}'),
        CLEAN.replace('["images/test/*.jpg"]', '[  # see [1]\n  "images\\test\\*.jpg",\n]'),
    ],
)
def test_other_spellings_give_the_clean_files_settings(load, content):
    assert load(content).settings.model_dump() == load(CLEAN).settings.model_dump()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("shape =", "shap =", r"port.toml:8: inputs.x: there is no key `shap` here. Did you mean `shape`\?"),
        ("[inputs.x]", "[input.x]", r"port.toml:7: .*Did you mean `inputs`\?"),
        ("[inputs.x]", "[inputs]", r"port.toml:8: .*such as \[inputs.x\]"),
        ("[inputs.x]", "[inputs.model]", "portproof fills itself"),
        ('"losses"', '"loses"', r"port.toml:2: .*Did you mean `losses`\?"),
        ("float32", "flaot32", r"port.toml:9: .*Did you mean `float32`\?"),
        ('"float32"', "float32", "port.toml:9: .*Put text in quotes"),
        ('"float32"', "\u201cfloat32\u201d", "straight quotes"),
        ("8, 8, 3", "-1, 8, 3", "only the batch size may be left open"),
        ("8, 8, 3", "8.5, 8, 3", "whole number"),
        ("2, 8, 8", "4096, 1024, 1024", "past the limit of 134,217,728 .* Reduce the batch"),
        ("[0, 255]", "[255, 0]", "holds nothing"),
        ("[0, 255]", "[0, nan]", "two finite numbers"),
        ("[0, 255]", "[0]", "two finite numbers"),
        ('"float32"', '"int8"', "past what int8 holds"),
        ("range = [0, 255]", "port_axes = [0, 3, 1]", "each of 0 to 3 once"),
        ("range = [0, 255]", 'samples = ["a"]', "belongs at the top"),
        ("range = [0, 255]", "[tolerance]\nforward = -1", "tolerance.forward: should be greater than 0"),
        ("range = [0, 255]", "[tolerance]\nforward = true", "tolerance.forward: should be a number, not true"),
        ('reason = "Für die Inferenz."', "", "`reason` is missing"),
    ],
)
def test_a_mistake_is_named_with_its_line(load, old, new, message):
    with pytest.raises(UserError, match=message):
        load(CLEAN.replace(old, new))


def test_a_legacy_encoding_is_not_guessed(load):
    with pytest.raises(UserError, match=r"port\.toml:14: .*Save the file as UTF-8"):
        load(CLEAN.encode("cp1252"))


def test_samples_are_found_whatever_their_case_and_accents(load, tmp_path):
    folder = tmp_path / unicodedata.normalize("NFD", "Mes Été")
    folder.mkdir()
    for name in ("b.JPG", "a [1].jpg", "._a.jpg", "c.png"):
        (folder / name).touch()
    assert [file.name for file in load('samples = ["mes été/*.jpg"]').sample_files()] == ["a [1].jpg", "b.JPG"]
    assert [file.name for file in load('samples = ["**/*.png"]').sample_files()] == ["c.png"]


def test_a_name_may_start_with_a_tilde(load, tmp_path):
    np.save(tmp_path / "~draft.npy", np.ones(2))
    project = load('samples = "~draft*"\n[inputs.x]\nfile = "~draft.npy"')
    assert project.sample_files() == [tmp_path / "~draft.npy"]
    assert make_batch(project.input_specs(), seed=0)["x"].tolist() == [1, 1]


def test_a_file_in_fortran_order_and_another_byte_order_is_read_as_it_is(load, tmp_path):
    array = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    np.save(tmp_path / "Batch.npy", np.asfortranarray(array.astype(">f4")))
    specs = load('[inputs.x]\nfile = "batch.npy"').input_specs()
    read = make_batch(specs, seed=0)["x"]
    assert read.dtype == np.float32 and read.flags.c_contiguous
    np.testing.assert_array_equal(read, array)
    np.testing.assert_array_equal(make_batch(specs, seed=0, index=1)["x"], array[::-1])


def test_a_file_is_neither_unpickled_nor_converted(load, tmp_path):
    np.save(tmp_path / "objects.npy", np.array([{}], dtype=object))
    with pytest.raises(UserError, match=r"not a \.npy file of numbers"):
        load('[inputs.x]\nfile = "objects.npy"')
    np.save(tmp_path / "batch.npy", np.zeros((2, 3)))
    with pytest.raises(UserError, match=r"holds float64 \[2, 3\], and fixed data is never converted"):
        load('[inputs.x]\nfile = "batch.npy"\nshape = [2, 4]')


def test_batches_keep_to_their_range_and_never_change():
    half = {"name": "x", "shape": [4096], "dtype": "float16", "range": [255, 256]}
    labels = {"name": "y", "shape": [6], "dtype": "int64", "range": [0, 10]}
    batch = make_batch([half, labels], seed=0)
    assert batch["x"].min() >= 255 and batch["x"].max() < 256
    # A stored trace holds only the seed, so these values are part of its format.
    assert batch["y"].tolist() == [2, 1, 6, 0, 0, 3]
    assert make_batch([labels], seed=0, index=1)["y"].tolist() != batch["y"].tolist()


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("samples = " + "[" * 5000 + "]" * 5000, "nested too deeply"),
        ("samples = " + "[" * 200 + "]" * 200, "nested too deeply"),
        ("[inputs" + ".x" * 3000 + "]", "nested too deeply"),
        ("[train]\nsteps = " + "9" * 5000, "too many digits"),
        ("[train]\nsteps = 0x" + "f" * 5000, "too many digits"),
        (f'[inputs.x]\nshape = "2,{"9" * 5000}"', "too many digits"),
        (f"[inputs.x]\nshape = {[1] * 100}", "100 axes"),
    ],
    ids=range(7),
)
def test_excess_is_refused_in_one_short_line(load, text, reason):
    with pytest.raises(UserError, match=reason) as refusal:
        load(text)
    assert "\n" not in str(refusal.value) and len(str(refusal.value)) < 200
