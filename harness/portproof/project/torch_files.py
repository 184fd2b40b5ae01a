"""PyTorch models and weights that come from files or from the caller. No pickled code runs unasked."""

from __future__ import annotations

import copy
import functools
import pickle
import tarfile
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from portproof.errors import UserError

_NESTING_KEYS = ("state_dict", "model_state_dict", "model", "net", "weights", "params")
_NAMES_SHOWN = 3


def read_weights(path: Path) -> dict[str, torch.Tensor]:
    """The state dict in a .pt, .pth or .safetensors file, also where a training checkpoint wraps it."""
    try:
        if path.suffix.lower() == ".safetensors":
            from safetensors.torch import load_file

            return load_file(path)
        # Before PyTorch 2.6, weights_only does not hold for these two formats.
        if _is_program(path) or tarfile.is_tarfile(path):
            raise pickle.UnpicklingError(path)
        stored = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise UserError(
            f"{path.name} holds more than tensors, and portproof does not run pickled code. "
            "Save the weights alone: torch.save(model.state_dict(), file)."
        ) from error
    except Exception as error:  # each format's reader has exceptions of its own
        raise UserError(
            f"Can't read weights from {path}: {str(error).splitlines()[0] if str(error) else 'it is empty'}"
        ) from error
    while isinstance(stored, Mapping) and (
        inner := next((stored[key] for key in _NESTING_KEYS if isinstance(stored.get(key), Mapping)), None)
    ):
        stored = inner
    if not isinstance(stored, Mapping) or not any(isinstance(value, torch.Tensor) for value in stored.values()):
        raise UserError(f"{path.name} holds no state dict. Save one with torch.save(model.state_dict(), file).")
    return {name: value for name, value in stored.items() if isinstance(value, torch.Tensor)}


def loading_weights(build: Callable[[], Any], path: Path) -> Callable[[], Any]:
    """`build`, followed by a strict load of the file's weights."""

    @functools.wraps(build)
    def build_and_load() -> Any:
        built = build()
        model = built[0] if isinstance(built, tuple) else built
        weights, expected = read_weights(path), model.state_dict()
        if weights.keys().isdisjoint(expected):  # saved from DataParallel or torch.compile
            weights = {name.removeprefix("module.").removeprefix("_orig_mod."): weights[name] for name in weights}
        absent, extra = expected.keys() - weights.keys(), weights.keys() - expected.keys()
        if absent or extra:
            raise UserError(
                f"{path.name} holds the weights of another model. "
                f"It lacks {_some(absent)}, and has {_some(extra)} that the port lacks."
            )
        model.load_state_dict(weights)
        return built

    return build_and_load


def load_model(path: Path, trust_model_code: bool) -> torch.nn.Module:
    """A whole model: pickled, TorchScript or exported. All three can carry code."""
    if holds_only_weights(path):
        raise UserError(
            f"{path.name} holds weights but no architecture. "
            f"Name the code that builds the model (`file.py:callable`) and add --port-weights {path.name}."
        )
    if not trust_model_code:
        raise UserError(f"Loading {path.name} runs code stored in it. If you trust the file, add --trust-model-code.")
    if path.suffix.lower() == ".pt2":
        return torch.export.load(path).module()
    if _is_program(path):
        return torch.jit.load(path, map_location="cpu")
    return torch.load(path, map_location="cpu", weights_only=False)


def copy_of(live: Any) -> Any:
    """A deep copy of a live model, or of a model with its optimizer, so that the caller's is never touched."""
    parts = live if isinstance(live, tuple) else (live,)
    # Out of sight of the watch on build(), which would take the copying for a load.
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        # Weight norm and stateful layers keep computed tensors as attributes, which deepcopy refuses.
        computed = {
            id(value): value.detach().clone()
            for part in parts
            if isinstance(part, torch.nn.Module)
            for module in part.modules()
            for value in (*vars(module).values(), *module.buffers(recurse=False))
            if isinstance(value, torch.Tensor) and not value.is_leaf
        }
        copied = copy.deepcopy(live, computed)
        model = copied[0] if isinstance(live, tuple) else copied
        if isinstance(model, torch.nn.Module):
            model.cpu()
    return copied


def holds_only_weights(path: Path) -> bool:
    try:
        read_weights(path)
    except UserError as error:
        if isinstance(error.__cause__, pickle.UnpicklingError):
            return False
        raise
    return True


def _is_program(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return path.suffix.lower() == ".pt2" or any(name.endswith("/constants.pkl") for name in archive.namelist())


def _some(names: set[str]) -> str:
    if not names:
        return "nothing"
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(sorted(names)[:_NAMES_SHOWN]) + more
