"""Inputs that are stated outside port.toml's own tables: on the command line, as arrays, or in a file."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from portproof.errors import UserError
from portproof.project.settings import InputSpec, check_size


def parse_input(text: str) -> tuple[str, dict[str, Any]]:
    """`x=2,32,32,3[:dtype[:low..high]]` or `x=batch.npy`, as a name and a table of port.toml."""
    name, equals, value = (part.strip() for part in text.partition("="))
    if not (name and equals and value):
        raise UserError(f"--input {text}: write NAME=SHAPE[:DTYPE[:LOW..HIGH]], such as x=2,32,32,3, or NAME=FILE.npy.")
    if value.lower().endswith(".npy"):
        return name, {"file": value}
    shape, *details = value.split(":")
    table: dict[str, Any] = {"shape": shape}
    for detail in details:
        table.update({"range": detail.split("..")} if ".." in detail else {"dtype": detail})
    return name, table


def check_input_file(name: str, spec: InputSpec, path: Path) -> None:
    """Refuse from its header a file that is too large or contradicts its table. A stored trace needs no file."""
    if not path.is_file():
        return
    import numpy as np

    from portproof_shared.batches import read_array

    try:
        array: np.ndarray = np.lib.format.open_memmap(path, mode="r")
    except (OSError, ValueError):
        array = read_array(str(path))  # says what is wrong
    try:
        check_size(array.shape)
    except ValueError as error:
        raise UserError(f"{name}: {spec.file}: {error}") from error
    if not array.size:
        raise UserError(f"{name}: {spec.file} holds no values.")
    stated_shape = spec.shape is not None and spec.shape != array.shape
    if stated_shape or ("dtype" in spec.model_fields_set and spec.dtype != array.dtype.name):
        raise UserError(
            f"{name}: {spec.file} holds {array.dtype.name} {list(array.shape)}, and fixed data is never converted. "
            "Remove `shape` and `dtype`, or save the array as the model needs it."
        )
    if spec.port_axes is not None and len(spec.port_axes) != array.ndim:
        raise UserError(f"{name}: `port_axes` has {len(spec.port_axes)} axes, but {spec.file} has {array.ndim}.")


def live_inputs(inputs: Any, targets: Any) -> tuple[dict[str, Any], tempfile.TemporaryDirectory[str]]:
    """Arrays, tensors, shapes or tables (one, a sequence or a dict of them) as port.toml's tables."""
    scratch = tempfile.TemporaryDirectory(prefix="portproof-")
    tables = {
        role: {
            name: _table(value, Path(scratch.name, f"{role}{index}.npy"))
            for index, (name, value) in enumerate(_named(given, stem).items())
        }
        for role, given, stem in (("inputs", inputs, "x"), ("targets", targets, "y"))
        if given is not None
    }
    return tables, scratch


def _is_shape(value: Any) -> bool:
    return isinstance(value, tuple | list) and all(size is None or isinstance(size, int) for size in value)


def _named(given: Any, stem: str) -> Mapping[str, Any]:
    if isinstance(given, Mapping):
        return given
    if isinstance(given, tuple | list) and not _is_shape(given):
        return {stem + str(index + 1) * bool(index): value for index, value in enumerate(given)}
    return {stem: given}


def _table(value: Any, file: Path) -> Mapping[str, Any]:
    if isinstance(value, Mapping):
        return dict(value)
    if _is_shape(value):
        return {"shape": list(value)}
    import numpy as np

    if "bfloat16" in str(getattr(value, "dtype", "")):
        raise UserError("NumPy has no bfloat16. Give the input as float32, and cast it in forward().")
    array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    if array.dtype.kind not in "biuf":
        raise UserError(f"An input must be an array, a tensor or a shape, not {type(value).__name__}.")
    # Both frameworks' layers default to float32, and np.random's arrays are float64.
    np.save(file, array.astype(np.float32) if isinstance(value, np.ndarray) and array.dtype == np.float64 else array)
    return {"file": str(file)}
