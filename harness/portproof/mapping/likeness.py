"""How alike two units look by their names and surroundings. This only orders trials; values decide."""

from __future__ import annotations

import difflib
import functools
import re

from portproof.mapping.structure import Structure
from portproof.mapping.units import Unit


def likeness(port: Structure, unit: Unit, reference: Structure, other: Unit) -> float:
    path = difflib.SequenceMatcher(None, _path(port, unit), _path(reference, other)).ratio()
    turned = _runs_backwards(port, unit) != _runs_backwards(reference, other)
    return 0.3 * path + 0.1 * _of_names(port.name(unit), reference.name(other)) - turned


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z]+|\d+", name.lower())


def fused_position(name: str) -> int | None:
    """Where a projection of this name usually lies in a fused one."""
    positions = {"q": 0, "query": 0, "wq": 0, "k": 1, "key": 1, "wk": 1, "v": 2, "value": 2, "wv": 2}
    return next((positions[word] for word in reversed(_words(name)) if word in positions), None)


@functools.lru_cache(maxsize=4096)
def _of_names(ours: str, theirs: str) -> float:
    if (position := fused_position(ours)) is not None and fused_position(theirs) is not None:
        return 3.0 * (position == fused_position(theirs))
    return difflib.SequenceMatcher(None, " ".join(_words(ours)[-3:]), " ".join(_words(theirs)[-3:])).ratio()


def _runs_backwards(side: Structure, unit: Unit) -> bool:
    if unit.kind != "cell":
        return False
    named = {word for leaf in unit.weights for word in _words(leaf.name)}
    return bool(unit.site.arguments.get("reverse")) or not named.isdisjoint({"backward", "reverse", "bw", "bwd"})


def _path(side: Structure, unit: Unit) -> list[str]:
    """What a unit's result meets next, with its position at each merge."""
    node = unit.end
    steps: list[str] = []
    outputs = {output: path for path, output in side.graph.outputs.items()}
    while len(steps) < 6 and (readers := side.graph.consumers[node]):
        previous, node = node, readers[0]
        if node.op == "cat" or (node.kind == "matmul" and node not in side.owner):
            steps.append(f"{node.op} {node.inputs.index(previous)}")
        elif node.kind not in ("move", "norm") and node.op not in ("mul", "add", "div", "sub"):
            steps.append(node.kind if node.kind != "elementwise" else node.op)
    return [*steps, *(f"output {outputs[node]}" for _ in range(3) if node in outputs)]
