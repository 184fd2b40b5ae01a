"""Conversion has two hops, the export to ONNX and the import into PyTorch. A difference is laid at one or neither."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from portproof.errors import UserError
from portproof.report.finding import Finding
from portproof.report.text import error_text

_BY_HAND = "Write that layer with other operations in the reference, or port it by hand."


@dataclass(frozen=True)
class Departure:
    hop: Literal["export", "import", "neither"]
    layer: str
    node: str  # as LayerNames.describe words it
    error: float

    def finding(self) -> Finding:
        cause, message, fix = {
            "export": ("onnx-export", "The export broke: onnxruntime differs from TensorFlow at {}.", _BY_HAND),
            "import": ("onnx-import", "The import broke: PyTorch differs from onnxruntime at {}.", _BY_HAND),
            "neither": (
                "unexplained",
                "Neither hop broke: the export agrees with TensorFlow, and each imported node with onnxruntime. "
                "Yet the draft differs from the reference at {}.",
                "Look for shapes or branches that depend on the data, which a draft fixes. Port those by hand.",
            ),
        }[self.hop]
        layers = (self.layer,) if self.layer else ()
        return Finding(
            cause, "error", "forward", message.format(self.node), fix, bool(layers), reference=layers, error=self.error
        )


class WrongConversion(UserError):
    """The converted model computes something else."""

    def __init__(self, departures: list[Departure]) -> None:
        first = departures[0]
        super().__init__(f"{first.finding().message} The error is {error_text(first.error)}.")
        self.departures = departures
