"""Random encoders, such as Poisson's: spikes that stand for a rate."""

from __future__ import annotations

import torch

from portproof.graph.node import Graph, Node, ancestry
from portproof.record import draws
from portproof.record.replay import Replay

TRIAL_CELLS = 200_000


def encoded_rate(node: Node, graph: Graph) -> tuple[Node, float] | None:
    """If the node is random spikes: the values that they encode, and the firing rate for a value of 1."""
    if node.op != "cast" or not node.is_float:
        return None
    random = {item for item in ancestry([node], lambda item: item.kind != "elementwise")[1] if item.kind == "draw"}
    if not random:
        return None
    ends = ancestry([node], lambda item: item.kind != "elementwise")[1]
    sources = [item for item in ends if item not in graph.static]
    if len(sources) != 1:
        return None
    generator = torch.Generator().manual_seed(0)

    def rate(value: float) -> float:
        def given(item: Node) -> torch.Tensor | None:
            if item in random:
                return draws.sample(item.op, (TRIAL_CELLS,), generator)
            return torch.tensor(value) if item is sources[0] else None

        return float(Replay(given).value(node).mean())

    # The rate is measured to about 1%, so a gain that near to 1 is 1.
    gain = rate(0.4) / 0.4
    if abs(rate(0.2) - 0.2 * gain) > 0.01:
        return None
    return sources[0], 1.0 if abs(gain - 1) < 0.02 else round(gain, 2)
