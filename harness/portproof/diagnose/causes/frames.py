"""padding and scale, in torch.stft: where its frames start and end, and the window that weights them."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from portproof.diagnose import ways
from portproof.diagnose.editing import applied, port_nodes
from portproof.mapping.diagnosis import Diagnosis
from portproof.mapping.segment import Segment
from portproof.observe.record import stft


def _transform(settings: Mapping[str, Any], changes: Sequence[stft.Change], x: torch.Tensor) -> torch.Tensor:
    window = settings["window"]
    return stft.changed({**settings, "input": x, "window": None if window is None else window.to(x.dtype)}, changes)


def propose(segment: Segment) -> Iterator[Diagnosis]:
    theirs = tuple(node for node in segment.reference if "fft" in node.op)[:1]
    for node in (node for node in port_nodes(segment, "other") if theirs and segment.now(node).op == "short_time"):
        given = segment.now(node).arguments
        settings = {**given["settings"], "window": given["window"] and segment.value(given["window"])}
        for changes in stft.alternatives(settings):
            if all(change.arguments for change in changes):
                is_framed = changes[0].subject == "frames"
                what = "cut into other frames" if is_framed else "weighted by another window"
                edits = [edit for change in changes for edit in change.edits(ways.call_of(node))]
                yield Diagnosis(
                    "padding" if is_framed else "scale",
                    f"The signal is {what} in {{layers}} than in the reference.",
                    *stft.in_words(changes),
                    (node,),
                    theirs,
                    {node: applied(functools.partial(_transform, settings, changes), node, given["x"])},
                    confirmed=True,
                    line="call",
                    ways={"as the reference": edits} if edits else {},
                )
