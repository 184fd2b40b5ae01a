"""A layer or a weight as the user would write it, given `model`."""

from __future__ import annotations

import keyword

from torch import nn


def spelt(model: nn.Module, path: str, name: str = "model") -> str:
    """For example, "features.0.weight" is `model.features[0].weight`."""
    code, holder = name, model
    for part in filter(None, path.split(".")):
        if part.isidentifier() and not keyword.iskeyword(part):
            code += f".{part}"
        elif part in _positions(holder):
            code += f"[{part}]"
        else:
            code = f"getattr({code}, {part!r})"
        holder = holder._modules[part] if part in holder._modules else getattr(holder, part)  # type: ignore[assignment]
    return code


def _positions(holder: nn.Module) -> list[str]:
    """The keys that are also indices. A Sequential's may be any text, in any order."""
    if not isinstance(holder, nn.Sequential | nn.ModuleList):
        return []
    return [key for position, key in enumerate(holder._modules) if key == str(position)]
