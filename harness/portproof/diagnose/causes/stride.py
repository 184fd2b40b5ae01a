"""stride: a window moves in other steps, or is dilated differently."""

from __future__ import annotations

from collections.abc import Iterator

from portproof.diagnose import ways, windows
from portproof.diagnose.causes import padding
from portproof.mapping.diagnosis import Diagnosis
from portproof.mapping.segment import Segment


def propose(segment: Segment) -> Iterator[Diagnosis]:
    for found in (each for each in windows.mismatches(segment) if each.setting in ("stride", "dilation")):
        name, ours, theirs = found.setting, found.ours, found.theirs
        used, wanted = (windows.one(getattr(window, name)) for window in (ours, theirs))
        pads_too = (ours.pads, ours.fill) != (theirs.pads, theirs.fill)
        own = {
            **ways.setting(found.node, **{name: wanted}),
            **ways.attribute(found.node, name, str(getattr(theirs, name))),
        }
        yield found.diagnosis(
            "stride",
            f"The {found.noun}'s {name} differs in {{layers}}.",
            f"Use {name}={wanted}." + f" {padding.advice(theirs)}" * pads_too,
            f"has {name} {used}",
            f"has {name} {wanted}",
            group=name,
            confirmed=True,
            ways=ways.together(own, *[ways.first(padding.mended(found))] * pads_too),
        )
