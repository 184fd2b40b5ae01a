"""Running a model that was built on the CPU on another device."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """Without TF32. Once anybody has set `fp32_precision`, PyTorch refuses to show the older switches."""
    backends: Any = torch.backends
    is_new = hasattr(backends, "fp32_precision")
    name, off = ("fp32_precision", "ieee") if is_new else ("allow_tf32", False)
    cudnn = [backends.cudnn.conv, backends.cudnn.rnn] if is_new else [backends.cudnn]
    with contextlib.ExitStack() as stack:
        for switch in (backends.cuda.matmul, *cudnn):
            stack.callback(setattr, switch, name, getattr(switch, name))
            setattr(switch, name, off)
        yield


class Following(TorchFunctionMode):
    """`.cuda()` did nothing while the model was built, and `.to()` misses the tensors in lists and globals. Those
    follow when a call fails because of them, since some arguments, such as a sequence's lengths, must stay behind."""

    def __init__(self, device: str) -> None:
        super().__init__()
        self._device = device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return func(*args, **(kwargs or {}))
        except RuntimeError:
            devices = {item.device for item in tree_leaves((args, kwargs)) if isinstance(item, torch.Tensor)}
            writes = func.__name__ == "__setitem__" or func.__name__.endswith("_") != func.__name__.endswith("__")
            if len(devices) < 2 or (writes and args[0].is_cpu):  # a write to a copy would be lost
                raise
            args, kwargs = tree_map_only(torch.Tensor, lambda item: item.to(self._device), (args, kwargs or {}))
            return func(*args, **kwargs)
