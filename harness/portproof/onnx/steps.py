"""Conversion has two steps, the export to ONNX and the import into PyTorch. A difference is laid at one or neither."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from portproof.errors import UserError
from portproof.report.finding import Finding
from portproof.report.text import error_text

SUBJECTS = {  # in the ledger
    "export": "the export to ONNX, against TensorFlow",
    "import": "each node in PyTorch, against onnxruntime",
    "neither": "the draft as loaded from its files, against the reference",
}
_BY_HAND = "Write that layer with other operations in the reference, or port it by hand."


@dataclass(frozen=True)
class WrongNode:
    step: Literal["export", "import", "neither"]
    layer: str
    node: str  # as LayerNames.describe words it
    error: float

    def finding(self) -> Finding:
        cause, message, fix = {
            "export": ("onnx-export", "The export broke: onnxruntime differs from TensorFlow at {}.", _BY_HAND),
            "import": ("onnx-import", "The import broke: PyTorch differs from onnxruntime at {}.", _BY_HAND),
            "neither": (
                "unexplained",
                "Neither step broke: the export agrees with TensorFlow, and each imported node with onnxruntime. "
                "Yet the draft differs from the reference at {}.",
                "Look for shapes or branches that depend on the data, which a draft fixes. Port those by hand.",
            ),
        }[self.step]
        layers = (self.layer,) if self.layer else ()
        return Finding(
            cause, "error", "forward", message.format(self.node), fix, bool(layers), reference=layers, error=self.error
        )


class WrongConversion(UserError):
    """The converted model computes something else."""

    def __init__(self, nodes: list[WrongNode]) -> None:
        first = nodes[0]
        super().__init__(f"{first.finding().message} The error is {error_text(first.error)}.")
        self.nodes = nodes
