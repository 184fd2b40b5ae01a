"""resize: another method, or another place for the pixels' centres, inside a network."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch.nn.functional as F

from portproof.diagnose import ways
from portproof.diagnose.editing import applied, port_nodes, reference_nodes
from portproof.diagnose.grafting import Difference
from portproof.diagnose.ways import Ways
from portproof.ir.node import Node
from portproof.mapping.diagnosis import Diagnosis
from portproof.mapping.segment import Segment
from portproof.source import reading
from portproof.source.edits import Define, Replace

_CENTRES = {"half_pixel": "half-pixel centres", "corners": "aligned corners", "asymmetric": "index x scale"}
_PROBLEM = "The resizing differs from the reference's in {layers}."
_LEGACY = '''
def resize_bilinear(x, size):
    """TensorFlow 1's default: output i reads the input at i * old / new, with no half-pixel shift."""
    axes = [torch.arange(new).to(x) * old / new / max(old - 1, 1) * 2 - 1 for old, new in zip(x.shape[2:], size)]
    grid = torch.stack(torch.meshgrid(axes[::-1], indexing="xy"), -1).expand(len(x), -1, -1, -1)
    return F.grid_sample(x, grid, padding_mode="border", align_corners=True)
'''
_LEGACY_LAYER = '''
class BilinearUpsample(nn.Upsample):
    def forward(self, x):
        """TensorFlow 1's default: output i reads the input at i / scale, and the last row and column repeat."""
        size = [int(n * self.scale_factor) + 1 for n in x.shape[2:]]
        x = F.interpolate(F.pad(x, (0, 1, 0, 1), mode="replicate"), size, mode="bilinear", align_corners=True)
        return x[..., :-1, :-1]
'''


def propose(segment: Segment) -> Iterator[Diagnosis]:
    for node, other in itertools.product(port_nodes(segment, "resize"), reference_nodes(segment, "resize")):
        source, found = segment.now(node).inputs[0], None
        for settings in _stock(other):
            call = functools.partial(F.interpolate, size=other.shape[2:], **settings)
            yield (found := _diagnosis(node, other, settings, applied(call, node, source)))
        exact = _diagnosis(node, other, {}, other.rewired({other.inputs[0]: source}))
        yield replace(exact, ways=found.ways) if found else exact


def _diagnosis(node: Node, other: Node, settings: Mapping[str, Any], patch: Node) -> Diagnosis:
    spelt = {name: repr(value).replace("'", '"') for name, value in settings.items()}
    if settings:
        size = f"the size {other.shape[2:]} and " if node.shape[2:] != other.shape[2:] else ""
        fix = f"Pass {size}{', '.join(f'{name}={code}' for name, code in spelt.items())} to F.interpolate."
    elif _settings(other)[:2] == ("bilinear", "asymmetric"):
        fix = "F.interpolate has no such mode. `portproof explain resize` has a function for TensorFlow 1's."
    else:
        fix = "F.interpolate has no mode that does the same. Write out the reference's resizing."
    own = _stock_ways(node, spelt) if settings else _legacy_ways(node, other)
    does = _in_words(node), _in_words(other)
    return Diagnosis(
        "resize",
        _PROBLEM,
        fix,
        *does,
        (node,),
        (other,),
        {node: patch},
        bool(settings),
        group=str(_settings(other)),
        ways=own,
    )


def _stock(node: Node) -> Iterator[dict[str, Any]]:
    """The settings of F.interpolate that may do the same. Some do so only for whole factors, which a trial shows."""
    method, centres, antialias = _settings(node)
    if method == "nearest" and centres != "corners":
        yield {"mode": "nearest-exact" if centres == "half_pixel" else "nearest"}
    elif method == "area":
        yield {"mode": "area"}
    elif method in ("bilinear", "linear", "trilinear", "bicubic") and centres != "asymmetric":
        settings = {"mode": method, "align_corners": centres == "corners"}
        yield {**settings, "antialias": True} if antialias else settings
        if method == "bicubic" and not antialias:
            yield {**settings, "antialias": True}  # which has TensorFlow 2's cubic


def _stock_ways(node: Node, settings: Mapping[str, str]) -> Ways:
    if (at := ways.settings_of(node)) is None:
        return {}
    stale = [name for name in ("align_corners", "antialias") if name not in settings and ways.given(at, name)]
    needed = {name: code for name, code in settings.items() if code != "False" or ways.given(at, name)}
    edits = [ways.argument(at, name, code) for name, code in (*needed.items(), *dict.fromkeys(stale).items())]
    factor = node.shape[-1] / node.inputs[0].shape[-1]
    layer = f"nn.Upsample(scale_factor={factor:g}, {', '.join(f'{name}={code}' for name, code in needed.items())})"
    return {ways.WHERE_USED: edits, **ways.replaced(node, "", layer)}


def _legacy_ways(node: Node, other: Node) -> Ways:
    at, factor = ways.settings_of(node), node.shape[-1] / node.inputs[0].shape[-1]
    if at is None or _settings(other)[:2] != ("bilinear", "asymmetric"):
        return {}
    if node.origin.stock:
        return {"by a helper": [Define(at, _LEGACY_LAYER), Replace(at, f"BilinearUpsample(scale_factor={factor:g})")]}
    given = ways.given(at, "size")
    size = reading.read(at.file).code(given) if given else f"[int(n * {factor:g}) for n in $0.shape[2:]]"
    return {"by a helper": [Define(at, _LEGACY), Replace(at, f"resize_bilinear($0, {size})")]}


def explain(difference: Difference) -> Diagnosis | None:
    """One side resizes in one operation, and the other in several, or not at all."""
    ours, theirs = (next(iter(part.having("resize")), None) for part in (difference.ours, difference.theirs))
    if not (ours or theirs) or not difference.has_same_inputs:
        return None
    repeats = difference.theirs.having("expand", "repeat", "cat", "index_select")
    settings = next(_stock(theirs), {}) if theirs else {"mode": "nearest"} if repeats else {}
    spelt = {name: repr(value).replace("'", '"') for name, value in settings.items()}
    listed = ", ".join(f"{name}={code}" for name, code in spelt.items())
    fix = f"Use F.interpolate with {listed}." if listed else ""
    does = [_in_words(node) if node else "" for node in (ours, theirs)]
    return Diagnosis(
        "resize", _PROBLEM, fix, does[0], does[1], group=listed, ways=_stock_ways(ours, spelt) if ours and spelt else {}
    )


def _settings(node: Node) -> tuple[str, str, bool]:
    given = node.arguments
    if node.op == "resize":
        return given["method"], given["centres"], given["antialias"]
    method = next(name for name in ("nearest", "bicubic", "bilinear", "trilinear", "linear", "") if name in node.op)
    if method == "nearest":
        return method, "half_pixel" if "exact" in node.op else "asymmetric", False
    return method, "corners" if given.get("align_corners") else "half_pixel", node.op.endswith("_aa")


def _in_words(node: Node) -> str:
    method, centres, antialias = _settings(node)
    return f"resizes to {node.shape[2:]}, {method}, by {_CENTRES[centres]}{', antialiased' * antialias}"
