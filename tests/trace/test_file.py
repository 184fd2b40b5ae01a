"""The trace's container: what goes in comes out, and damage is refused."""

from __future__ import annotations

import io
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from portproof.errors import UserError
from portproof.frontends.trace.file import Trace
from portproof_shared.tracefile import FORMAT, HEADER, MAGIC, TraceWriter


def written(folder: Path | None = None, section: object = None, **content: np.ndarray) -> bytes:
    stream = io.BytesIO()
    writer = TraceWriter(stream, folder and str(folder))
    writer.put("section", section)
    for key, array in content.items():
        writer.add_array(key, array)
    writer.finish()
    return stream.getvalue()


def opened(data: bytes, folder: Path = Path("/elsewhere")) -> Trace:
    return Trace(io.BytesIO(data), folder)


WHOLE = written(section={"a": [1, 2.5]}, x=np.arange(12.0))
POSITIONS = st.integers(0, len(WHOLE) - 1)
quick = settings(max_examples=150, deadline=None, database=None)


@quick
@given(
    arrays.arrays(
        arrays.floating_dtypes() | arrays.integer_dtypes() | arrays.boolean_dtypes(),
        arrays.array_shapes(min_dims=0, min_side=0, max_side=3),
    )
)
def test_any_array_comes_back(array):
    trace = opened(written(x=array.T))
    back = trace.array("x")
    assert back.shape == array.T.shape and back.dtype == array.dtype.newbyteorder("=")
    np.testing.assert_array_equal(back, array.T)
    assert back.flags.writeable and not trace.has_array("y") and trace.section("other") is None


@quick
@given(POSITIONS, st.integers(1, 255))
def test_any_changed_byte_is_refused(position, mask):
    damaged = bytearray(WHOLE)
    damaged[position] ^= mask
    with pytest.raises(UserError):
        opened(bytes(damaged))


@quick
@given(POSITIONS | st.just(len(WHOLE)), st.integers(0, 40), st.binary(max_size=40))
def test_any_splice_is_refused(position, removed, inserted):
    damaged = WHOLE[:position] + inserted + WHOLE[position + removed :]
    if damaged != WHOLE:
        with pytest.raises(UserError):
            opened(damaged)


@quick
@given(POSITIONS, POSITIONS)
def test_any_join_of_two_traces_is_refused(end, start):
    """As an interrupted copy over an older trace leaves."""
    other = written(section={"a": [3, 4.5]}, x=np.arange(12.0) + 1)
    damaged = other[:end] + WHOLE[start:]
    if damaged not in (WHOLE, other):
        with pytest.raises(UserError):
            opened(damaged)


def test_every_truncation_is_called_one():
    for size in range(len(WHOLE)):
        with pytest.raises(UserError, match=r"is truncated.*portproof record"):
            opened(WHOLE[:size])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (HEADER.pack(MAGIC, FORMAT + 1) + WHOLE[HEADER.size :], "format 2, newer than the format 1"),
        (WHOLE.replace(b"\n", b"\r\n"), "changed as if it were text"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_the_refusal_names_the_cause(data, message):
    with pytest.raises(UserError, match=message):
        opened(data)


def test_paths_follow_the_folder(make_folder, tmp_path):
    folder = make_folder({"reference.py": "", "../author/net.py": ""}, name='é "1"')
    places = [str(folder / "reference.py"), str(tmp_path / "author" / "net.py"), np.__file__, "/device:CPU:0"]
    data = written(folder, places)
    assert str(tmp_path).encode() not in data
    assert opened(data, Path("/new/port")).section("section") == [
        "/new/port/reference.py",
        "/new/author/net.py",
        "site-packages/numpy/__init__.py",
        "/device:CPU:0",
    ]
