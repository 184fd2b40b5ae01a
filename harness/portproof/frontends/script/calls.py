"""PyTorch's calls, in the terms of portproof_shared.scripts.flow, and in a form that can be made again."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from portproof_shared.scripts import flow
from portproof_shared.scripts.frames import Frame

_BY_KIND = {
    flow.VIEW: "T as_tensor bool clone contiguous copy cpu cuda data detach double flatten float half int long mT "
    "moveaxis movedim one_hot pack_padded_sequence pad permute pin_memory pixel_unshuffle requires_grad reshape "
    "reshape_as squeeze swapaxes t to transpose type type_as unbind unflatten unfold unsqueeze view view_as",
    flow.SELECT: "chunk flip getitem index_select narrow select split tensor_split",
    flow.JOIN: "cat concat concatenate hstack stack",
    flow.SUM: "add iadd isub radd rsub sub",
    flow.SCALE: "div imul itruediv mul rmul true_divide truediv",
    flow.PRODUCT: "addmm batch_norm bilinear bmm conv1d conv2d conv3d conv_transpose1d conv_transpose2d "
    "conv_transpose3d einsum embedding embedding_bag group_norm gru gru_cell instance_norm layer_norm linear lstm "
    "lstm_cell matmul mm multi_head_attention_forward rnn_relu rnn_relu_cell rnn_tanh rnn_tanh_cell",
    flow.RANDOM: "bernoulli exponential multinomial normal rand rand_like randint randint_like randn randn_like "
    "random randperm uniform",
}
_KINDS = {name: kind for kind, names in _BY_KIND.items() for name in names.split()}
_READ_THE_FIRST = frozenset({"type_as", "to", "expand_as", "view_as", "reshape_as", "pack_padded_sequence"})
_OVERWRITE = frozenset({"fill_", "zero_", "normal_", "uniform_", "random_", "exponential_"})
_IN_PLACE = frozenset({"__setitem__", "__set__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__ipow__"})

Key = tuple[str, str, int, int]  # a function's name, the user's file and line, and how often both came before


@dataclass(frozen=True)
class Hole:
    """Stands for a tensor among a call's arguments."""

    position: int


@dataclass(eq=False)
class ModuleCall:
    """One call of an outermost module or autograd.Function. A replay makes it again, and does not look inside."""

    target: Any
    arguments: Any
    reads: list[flow.Value]
    frames: tuple[Frame, ...]
    modes: list[tuple[nn.Module, bool]]
    buffers: list[tuple[torch.Tensor, torch.Tensor]]  # as it found them, in the first steps
    with_gradient: bool = field(default_factory=torch.is_grad_enabled)
    generator: torch.Tensor = field(default_factory=torch.get_rng_state)
    counts: Counter[Any] = field(default_factory=Counter)
    returned: dict[tuple[int, int], int] = field(default_factory=dict)  # by operation and index, a result's position

    @functools.cached_property
    def training(self) -> float | None:
        """The share of its layers that are in training mode. None if the mode makes no difference to it."""
        modes = [training for module, training in self.modes if _has_modes(module)]
        return sum(modes) / len(modes) if modes else None


@dataclass(frozen=True)
class Recipe:
    function: Callable[..., Any]
    arguments: Any
    frames: tuple[Frame, ...]
    with_gradient: bool
    call: ModuleCall | None = None
    key: Key | None = None
    generator: torch.Tensor | None = None
    shape: tuple[int, ...] | None = None  # of its first result


def name_of(function: Any) -> str:
    """A property goes by its own name."""
    name = getattr(function, "__name__", "")
    return getattr(function.__self__, "__name__", name) if name == "__get__" else name


def kind_of(name: str) -> str:
    return _KINDS.get(name.strip("_"), flow.OTHER)


def is_in_place(name: str) -> bool:
    return name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))


def operands_of(name: str, reads: list[flow.Value]) -> list[flow.Value]:
    if name.endswith("_like") or name.startswith("new") or name in _OVERWRITE:
        return []
    return reads[1:] if name == "copy_" else reads[:1] if name.strip("_") in _READ_THE_FIRST else reads


def key_of(name: str, frames: tuple[Frame, ...], counts: Counter[Any]) -> Key:
    """Names an operation inside a module, whichever mode that runs in."""
    line = (name, frames[0][0].co_filename, frames[0][2]) if frames else (name, "", 0)
    counts[line] += 1
    return (*line, counts[line])


def hollowed(arguments: Any) -> tuple[Any, list[torch.Tensor]]:
    """The arguments with holes in place of their tensors, and those tensors."""
    tensors: list[torch.Tensor] = []

    def hole(item: Any) -> Any:
        if not isinstance(item, torch.Tensor):
            return item
        tensors.append(item)
        return Hole(len(tensors) - 1)

    return mapped(arguments, hole), tensors


def filled(arguments: Any, tensors: list[torch.Tensor]) -> Any:
    return mapped(arguments, lambda item: tensors[item.position] if isinstance(item, Hole) else item)


def mapped(item: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(item, torch.Size) or (isinstance(item, list) and len(item) > 8 and isinstance(item[0], int | float)):
        return item
    if isinstance(item, tuple | list):
        members = [mapped(each, change) for each in item]
        return type(item)._make(members) if hasattr(item, "_make") else type(item)(members)  # type: ignore[union-attr]
    return {key: mapped(each, change) for key, each in item.items()} if type(item) is dict else change(item)


def described(tensor: torch.Tensor) -> tuple[flow.Shape, str]:
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta:
        return (), "other"
    return tuple(tensor.shape), "float" if tensor.is_floating_point() or tensor.is_complex() else "int"


def _has_modes(module: nn.Module) -> bool:
    settings: Mapping[str, Any] = vars(module)
    if type(module).forward.__module__.startswith("torch.nn."):
        drops = any(isinstance(settings.get(name), float) and settings[name] for name in ("p", "dropout", "lower"))
        return drops or bool(settings.get("track_running_stats"))
    return "training" in getattr(getattr(type(module).forward, "__code__", None), "co_names", ())
