"""pooling: another kind of pool, another window, or an average that counts its padding."""

from __future__ import annotations

from collections.abc import Iterator

from portproof.diagnose import ways, windows
from portproof.diagnose.causes import padding
from portproof.diagnose.grafting import Difference
from portproof.diagnose.windows import WindowPair
from portproof.mapping.diagnosis import Diagnosis
from portproof.mapping.segment import Segment


def propose(segment: Segment) -> Iterator[Diagnosis]:
    for found in windows.mismatches(segment):
        if found.setting in ("kind", "kernel"):
            yield _other_pool(found)
        elif found.setting == "fill" and padding.only_counts_differently(found):
            counts = found.theirs.fill == "zeros"
            does = [
                f"{'counts' if each else 'leaves out'} the padding in each average" for each in (not counts, counts)
            ]
            problem, fix = "Averages at the borders differ in {layers}.", padding.advice(found.theirs)
            own = {**ways.setting(found.node, count_include_pad=counts), **ways.named("padded", padding.mended(found))}
            yield found.diagnosis("pooling", problem, fix, *does, group="count", confirmed=not counts, ways=own)


def _other_pool(found: WindowPair) -> Diagnosis:
    ours, theirs, one = found.ours, found.theirs, windows.one
    does = [
        f"takes the {w.kind} of {one(w.kernel)} elements an axis, with stride {one(w.stride)}" for w in (ours, theirs)
    ]
    kind, rank = "max" if theirs.kind == "max" else "avg", len(theirs.size)
    settings = f"{one(theirs.kernel)}" + f", stride={one(theirs.stride)}" * (theirs.stride != theirs.kernel)
    if any(map(any, theirs.pads)):
        lows = one([low for low, _ in theirs.pads])
        settings += f", padding={lows}" * (lows != "0") + ", ceil_mode=True" * (not theirs.is_symmetric)
        settings += ", count_include_pad=False" * (theirs.kind == "average" and theirs.fill == "ignored")
    function, module = f"F.{kind}_pool{rank}d({{}}, {settings})", f"nn.{kind.title()}Pool{rank}d({settings})"
    problem, fix = "The pooling differs from the reference's in {layers}.", f"Use {function.format('x')}."
    own = ways.replaced(found.node, function, module)
    return found.diagnosis("pooling", problem, fix, *does, group="kind", confirmed=theirs.is_symmetric, ways=own)


def explain(difference: Difference) -> Diagnosis | None:
    ours, theirs = parts = difference.ours, difference.theirs
    for pools, picks in (parts, parts[::-1]):
        is_picked = not picks.steps and picks.having("select", "slice", "index", "index_select")
        if is_picked and pools.having("pool", "reduce") and not pools.is_norm:
            return Diagnosis("pooling", "One side pools where the other picks a position, in {layers}.", line="call")
    pooling = [part.having("pool", "reduce", "softmax") for part in (ours, theirs)]
    if not all(pooling) or any(part.having("convolution") for part in parts):
        return None
    return Diagnosis("pooling", "The pooling differs from the reference's in {layers}.", blamed=tuple(pooling[0]))
