"""Prove that a PyTorch port computes and learns what its original does.

>>> import portproof
>>> report = portproof.compare("my_port")  # a folder
>>> portproof.assert_parity(keras_model, torch_model, batch)  # live models
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from portproof.app.api import assert_parity, compare, export
    from portproof.report.report import Report

__version__ = "0.1.0"
__all__ = ["Report", "assert_parity", "compare", "export"]

# Imported on first use, so that the command starts fast.
_HOMES = dict.fromkeys(__all__, "portproof.app.api") | {"Report": "portproof.report.report"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'portproof' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
