"""Running a PyTorch side's `preprocess`."""

from __future__ import annotations

import contextlib
import itertools
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

from portproof.errors import UserError
from portproof.project.functions import Functions
from portproof_shared.pictures import encode_png
from portproof_shared.survey import Run, Unusable, as_numbers


def run(functions: Functions, path: str) -> np.ndarray:
    try:
        result = functions.call("preprocess", {"path": path})
    except UserError as error:
        raise Unusable(str(error)) from error
    if isinstance(result, torch.Tensor):
        result = (result.float() if result.dtype == torch.bfloat16 else result).numpy(force=True)
    return as_numbers(result)


def in_reference_layout(functions: Functions, axes: Sequence[int]) -> Run:
    """The port's `preprocess`, whose axes are the reference's in the order `axes`."""

    def laid_out(path: str) -> np.ndarray:
        output = run(functions, path)
        return output.transpose(np.argsort(axes)) if output.ndim == len(axes) else output

    return laid_out


def channel_layouts(port: tuple[int, ...], reference: tuple[int, ...]) -> list[tuple[int, ...]]:
    """The orders of an image's axes that keep rows before columns and put the channels where the port has them."""
    if len(port) != 3 or len(reference) != 3 or min(port) != min(reference) or sorted(reference)[1] <= 4:
        return []
    channels = int(np.argmin(reference))
    rows, columns = (axis for axis in range(3) if axis != channels)
    orders = (order for order in itertools.permutations(range(3)) if order.index(rows) < order.index(columns))
    return [order for order in orders if order.index(channels) == np.argmin(port)]


@contextlib.contextmanager
def as_file(pixels: np.ndarray) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "probe.png")
        path.write_bytes(encode_png(pixels))
        yield str(path)
