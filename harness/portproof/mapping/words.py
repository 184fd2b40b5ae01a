"""What people call a unit."""

from __future__ import annotations

from portproof.mapping.units import Unit


def kind_in_words(unit: Unit) -> str:
    roles = set(unit.leaves.values())
    if unit.kind == "linear":
        return {"convolution": "convolution", "move": "embedding"}.get(unit.site.kind, "dense layer")
    if unit.kind == "affine":
        if "mean" in roles or unit.site.origin.call == "batch_norm":
            return "batch norm"
        return (
            "normalisation"
            if unit.site.kind == "norm" or len(roles) > 1
            else f"learnt {min(roles)}".replace("other", "weight")
        )
    return (
        "recurrent layer" if unit.kind == "cell" else "dropout" if next(iter(unit.leaves)).op == "uniform" else "noise"
    )
