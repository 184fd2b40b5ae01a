"""mode: a norm that uses its stored statistics on one side, and the batch's on the other."""

from __future__ import annotations

from portproof.diagnose import ways
from portproof.diagnose.grafting import Difference, Part
from portproof.mapping.diagnosis import Diagnosis


def explain(difference: Difference) -> Diagnosis | None:
    """One side normalises with its stored statistics, and the other with the batch's."""
    parts = (difference.ours, difference.theirs)
    stored = [any("variance" in unit.leaves.values() for unit in part.units) for part in parts]
    if stored[0] == stored[1] or not _uses_batch(parts[stored[0]]):
        return None
    does = [f"normalises with {'its stored' if each else 'the batch'} statistics" for each in stored]
    fix = (
        "Let the layer follow model.train(): do not call .eval() on it, or pass training=self.training."
        if stored[0]
        else (
            "Keep the layer in evaluation mode here, with track_running_stats=True; if it is frozen, call "
            ".eval() on it in train()."
        )
    )
    norms = parts[0].having("norm")[:1]
    own = ways.together(
        *(
            ways.setting(node, **{"track_running_stats": True} if node.origin.stock else {"training": "self.training"})
            for node in norms
        )
    )
    return Diagnosis("mode", "Batch norm is in the wrong mode in {layers}.", fix, does[0], does[1], group=fix, ways=own)


def _uses_batch(part: Part) -> bool:
    nodes = [*part.nodes, *(item for node in part.inputs for item in (node, *node.inputs))]
    fused = any(
        node.op == "batch_norm" and node.arguments["training"] and node.inputs[0].shape[0] > 1 for node in nodes
    )
    return fused or any(
        node.kind == "reduce" and 0 in (node.arguments.get("dim") or [0])
        for node in nodes
        if not isinstance(node.arguments.get("dim"), int)
    )
