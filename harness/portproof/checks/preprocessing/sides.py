"""Running a PyTorch side's `preprocess`, and reading what the worker made of a TensorFlow one."""

from __future__ import annotations

import contextlib
import functools
import itertools
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

from portproof.errors import UserError
from portproof.frontends.trace.file import Trace
from portproof.project.functions import Functions
from portproof_shared.pictures import encode_png
from portproof_shared.survey import Plan, Run, Survey, Unusable, as_numbers, make_plan, survey


def preprocess(functions: Functions, path: str) -> np.ndarray:
    try:
        result = functions.call("preprocess", {"path": path})
    except UserError as error:
        raise Unusable(str(error)) from error
    if isinstance(result, torch.Tensor):
        result = (result.float() if result.dtype == torch.bfloat16 else result).numpy(force=True)
    return as_numbers(result)


def live_survey(functions: Functions, samples: list[str], input_shape: Sequence[int]) -> tuple[Plan, Survey]:
    run = functools.partial(preprocess, functions)
    plan = make_plan(run, samples, input_shape)
    return plan, survey(run, samples, plan)


def stored_survey(trace: Trace, training: bool) -> tuple[Plan, Survey]:
    section = trace.section("preprocessing")["training"] if training else trace.section("preprocessing")
    sizes, sample_sizes, grey = section["plan"]
    outputs, draws = (
        {
            name: trace.array(f"preprocessing/{'training/' * training}{part}/{index}")
            for index, name in enumerate(section[part])
        }
        for part in ("outputs", "draws")
    )
    plan = Plan([(rows, columns) for rows, columns in sizes], sample_sizes, grey)
    return plan, Survey(outputs, dict(section["failures"]), draws)


def in_reference_layout(functions: Functions, axes: Sequence[int]) -> Run:
    """The port's `preprocess`, whose axes are the reference's in the order `axes`."""

    def run(path: str) -> np.ndarray:
        output = preprocess(functions, path)
        return output.transpose(np.argsort(axes)) if output.ndim == len(axes) else output

    return run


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
