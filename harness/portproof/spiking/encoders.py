"""Random encoders, such as Poisson's: spikes that stand for a rate."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from portproof.ir.node import Graph, Node, ancestry
from portproof.ir.replay import Replay
from portproof.observe.record import draws
from portproof.spiking.terms import Unfoldable

TRIAL_SIZE = 400_000  # so that a rate is measured to 0.001


@dataclass(frozen=True)
class Encoder:
    """Fires with probability gain * source + offset."""

    source: Node
    gain: float
    offset: float


def _ends(node: Node) -> list[Node]:
    return ancestry(node.inputs, lambda item: item.kind != "elementwise")[1]


def encoded_values(node: Node, graph: Graph) -> Node | None:
    """If the node is random spikes: the values that they encode."""
    if node.op not in ("cast", "to") or not node.is_float or not any(end.kind == "draw" for end in _ends(node)):
        return None
    sources = [end for end in _ends(node) if end not in graph.static]
    return sources[0] if len(sources) == 1 else None


def measure(node: Node, source: Node) -> Encoder:
    generator = torch.Generator().manual_seed(0)

    def rate(value: float) -> float:
        def given(item: Node) -> torch.Tensor | None:
            if item.kind == "draw":
                return draws.sample(item.op, (TRIAL_SIZE,), generator)
            return torch.tensor(value) if item is source else None

        return float(Replay(given).value(node).mean())

    low, middle, high = map(rate, (0.05, 0.25, 0.45))
    if abs((low + high) / 2 - middle) > 0.005:
        raise Unfoldable(node, "the random encoder's rate is not proportional to its input")
    gain = (high - low) / 0.4
    return Encoder(source, 1.0 if abs(gain - 1) < 0.02 else round(gain, 2), round(middle - 0.25 * gain, 2))
