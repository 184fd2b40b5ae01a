"""padding and resize, in grid_sample: what it reads beyond the border, and where it takes the pixels to be."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from portproof.diagnose import ways
from portproof.diagnose.editing import port_nodes
from portproof.mapping.diagnosis import Diagnosis
from portproof.mapping.segment import Segment

# By ATen's argument: its name in F.grid_sample, and for each value its code and what it does.
_SETTINGS: dict[str, tuple[str, dict[object, tuple[str, str]]]] = {
    "padding_mode": (
        "padding_mode",
        {
            0: ('"zeros"', "reads zeros beyond the border"),
            1: ('"border"', "repeats the border"),
            2: ('"reflection"', "mirrors the image at its border"),
        },
    ),
    "align_corners": (
        "align_corners",
        {
            False: ("False", "has -1 and 1 at the outer edges of the corner pixels"),
            True: ("True", "has -1 and 1 at the centres of the corner pixels"),
        },
    ),
    "interpolation_mode": (
        "mode",
        {0: ('"bilinear"', "interpolates linearly"), 1: ('"nearest"', "takes the nearest pixel")},
    ),
}


def propose(segment: Segment) -> Iterator[Diagnosis]:
    theirs = [node for node in segment.reference if node.op in ("index", "gather", "projective_transform")]
    for node in port_nodes(segment, "other"):
        now = segment.now(node)
        if not now.op.startswith("grid_sampler"):
            continue
        options = (
            dict(zip(_SETTINGS, each, strict=True)) for each in itertools.product(*(v for _, v in _SETTINGS.values()))
        )
        changes = [{key: value for key, value in each.items() if value != now.arguments[key]} for each in options]
        for change in sorted(filter(None, changes), key=len):
            codes = {_SETTINGS[key][0]: _SETTINGS[key][1][value][0] for key, value in change.items()}
            ours, wanted = (
                "; ".join(_SETTINGS[key][1].get(side[key], ("", "interpolates by cubics"))[1] for key in change)
                for side in (now.arguments, change)
            )
            is_border = list(change) == ["padding_mode"]
            fix = f"Pass {', '.join(map('='.join, codes.items()))} to grid_sample."
            yield Diagnosis(
                "padding" if is_border else "resize",
                f"The image is sampled differently {'beyond its border ' * is_border}in {{layers}}.",
                fix,
                ours,
                wanted,
                (node,),
                tuple(theirs[:1]),
                {node: now.changed(**change)},
                confirmed=True,
                group=fix,
                line="call",
                ways=ways.setting(node, **codes),
            )
