"""What the worker stored for `convert`: the frozen graph, and what the real reference computed."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from portproof.frontends.trace.file import Trace


@dataclass(frozen=True)
class FrozenSample:
    inputs: dict[str, np.ndarray]
    outputs: dict[str, np.ndarray]  # by path


@dataclass(frozen=True)
class Frozen:
    framework: str
    graph: bytes
    specs: list[dict[str, Any]]
    inputs: dict[str, str]  # name -> tensor of the graph
    outputs: dict[str, str]  # path -> tensor of the graph
    samples: list[FrozenSample]  # two of the fixed size, and a larger one if the batch size is open

    @classmethod
    def of(cls, trace: Trace) -> Frozen:
        section = trace.section("frozen")
        inputs, outputs = dict(section["inputs"]), dict(section["outputs"])
        samples = [
            FrozenSample(
                {name: trace.array(f"inputs/{index}/{name}") for name in inputs},
                {path: trace.array(f"outputs/{index}/{path}") for path in outputs},
            )
            for index in range(section["batches"])
        ]
        return cls(section["framework"], trace.array("graph").tobytes(), section["specs"], inputs, outputs, samples)
