"""Resizing inside a network: the method, and where it takes the pixels' centres to be."""

from __future__ import annotations

from collections.abc import Iterator

from portproof.diagnose.editing import port_nodes, reference_nodes
from portproof.ir.node import Node
from portproof.mapping.diagnosis import Diagnosis
from portproof.mapping.segment import Segment

_CENTRES = {"half_pixel": "half-pixel centres", "corners": "aligned corners", "asymmetric": "index x scale"}


def propose(segment: Segment) -> Iterator[Diagnosis]:
    for node in port_nodes(segment, "resize"):
        for other in reference_nodes(segment, "resize"):
            edit = other.rewired({other.inputs[0]: segment.now(node).inputs[0]})
            problem = "The resizing differs from the reference's in {layers}."
            words = (fix_for(other), in_words(node), in_words(other))
            yield Diagnosis("resize", problem, *words, (node,), (other,), {node: edit}, alike=in_words(other))


def _settings(node: Node) -> tuple[str, str, bool]:
    given = node.arguments
    if node.op == "resize":
        return given["method"], given["centres"], given["antialias"]
    method = next(name for name in ("nearest", "bicubic", "bilinear", "trilinear", "linear", "") if name in node.op)
    if method == "nearest":
        return method, "half_pixel" if "exact" in node.op else "asymmetric", False
    return method, "corners" if given.get("align_corners") else "half_pixel", node.op.endswith("_aa")


def in_words(node: Node) -> str:
    method, centres, antialias = _settings(node)
    return f"resizes to {node.shape[2:]}, {method}, by {_CENTRES[centres]}{', antialiased' * antialias}"


def fix_for(node: Node) -> str:
    method, centres, antialias = _settings(node)
    call = f"F.interpolate(x, size={node.shape[2:]}, mode="
    if method == "nearest" and centres != "corners":
        return f'Use {call}"{"nearest-exact" if centres == "half_pixel" else "nearest"}").'
    is_stock = method in ("bilinear", "linear", "trilinear") or (
        method == "bicubic" and (antialias or node.op != "resize")
    )
    if is_stock and centres != "asymmetric":
        return f'Use {call}"{method}", align_corners={centres == "corners"}{", antialias=True" * antialias}).'
    if method == "bilinear":
        return (
            "F.interpolate has no such mode. Along each axis take at = torch.arange(new) * old / new, "
            "and blend x[at.floor()] with x[(at.floor() + 1).clamp(max=old - 1)] by at.frac()."
        )
    return f"F.interpolate has no mode that {in_words(node)}; `portproof explain resize` gives the recipe."
