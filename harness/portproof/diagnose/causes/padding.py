"""padding: a window sees other values beyond the border, or a tensor is padded or cropped differently."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence

from portproof.diagnose import ways, windows
from portproof.diagnose.grafting import Difference
from portproof.diagnose.ways import Ways
from portproof.diagnose.windows import Window, WindowPair
from portproof.ir.node import Node
from portproof.ir.vocabulary import PADS
from portproof.mapping.diagnosis import Diagnosis
from portproof.mapping.elements import behind_views
from portproof.mapping.segment import Segment
from portproof.source import reading, values
from portproof.source.edits import Define, Edit, Replace

_FILL_WORDS = {"zeros": "with zeros", "ignored": "", "reflect": "by reflection", "replicate": "by repeating the edge"}
_TOTALS = "totals = [max(-n % s + d * (k - 1) + 1 - s, 0) for n, k, s, d in axes][::-1]"
_PADS = "[n for total in totals for n in (total // 2, total - total // 2)]"
_DOC = "Pad as TensorFlow's SAME does: by the input's size, with any odd element last."
_CONVOLUTION = f'''
class SameConv{{0}}d(nn.Conv{{0}}d):
    def forward(self, x):
        """{_DOC}"""
        {{1}}
        return super().forward(F.pad(x, {_PADS}))
'''
_DILATED = f"axes = zip(x.shape[2:], self.kernel_size, self.stride, self.dilation)\n        {_TOTALS}"
_PLAIN = "totals = [max(-n % s + k - s, 0) for n, k, s in zip(x.shape[2:], self.kernel_size, self.stride)][::-1]"
_POOL = f'''
class Same{{0}}(nn.{{0}}):
    def forward(self, x):
        """{_DOC}"""
        totals = [max(-n % self.stride + self.kernel_size - self.stride, 0) for n in x.shape[:1:-1]]
        pads = {_PADS}
        return {{1}}
'''
_POOLED = {
    "max": 'super().forward(F.pad(x, pads, value=float("-inf")))',
    "average": "super().forward(F.pad(x, pads)) / super().forward(F.pad(torch.ones_like(x), pads))",
}
_FUNCTION = f'''
def same_padded(x, kernel, stride, value=0.0):
    """{_DOC}"""
    totals = [max(-n % stride + kernel - stride, 0) for n in x.shape[:1:-1]]
    return F.pad(x, {_PADS}, value=value)
'''
_HOOK = f'''
def pad_input(conv, inputs):
    """{_DOC}"""
    axes = zip(inputs[0].shape[2:], conv.kernel_size, conv.stride, conv.dilation)
    {_TOTALS}
    return F.pad(inputs[0], {_PADS})
'''


def propose(segment: Segment) -> Iterator[Diagnosis]:
    for found in windows.mismatches(segment):
        ours, theirs = found.ours, found.theirs
        if found.setting == "pads" or (found.setting == "fill" and not only_counts_differently(found)):
            yield found.diagnosis(
                "padding",
                f"The {found.noun} pads differently from the reference in {{layers}}.",
                advice(theirs) + " Do not cut the result." * bool(ours.cropped),
                _in_words(ours) + ", once its result is cut" * bool(ours.cropped),
                _in_words(theirs),
                group=f"{ours.kind} {ours.fill} {theirs.fill} {max(theirs.stride) > 1}",
                confirmed=not _depends_on_size(theirs),
                ways=mended(found),
                beside_diff="Pad as the reference does.",
            )


def explain(difference: Difference) -> Diagnosis | None:
    moves = difference.only_moves()
    sources = difference.ours.inputs
    sources = [*sources, *(item for node in sources if node.op == "add" for item in node.inputs)]
    after_transposed = any(behind_views(node).arguments.get("transposed") for node in sources)
    if not moves or not (after_transposed or any(node.op in PADS for node in moves)):
        return None
    own = tuple(node for node in moves if node.side == "port")
    return Diagnosis("padding", "The tensor is padded or cropped differently in {layers}.", blamed=own, line="call")


def only_counts_differently(found: WindowPair) -> bool:
    """Averages that pad alike, of which one counts the padding."""
    return found.ours.kind == "average" and {found.ours.fill, found.theirs.fill} == {"zeros", "ignored"}


def _depends_on_size(window: Window) -> bool:
    return window.kind != "transposed" and max(window.stride) > 1 and window.is_same


def _in_words(window: Window) -> str:
    pads = [window.pads[axis] for axis in window.busy()] or [(0, 0)]
    verb = "cuts" if window.kind == "transposed" else "pads"
    if not any(map(any, pads)):
        return "keeps the full result" if window.kind == "transposed" else "does not pad"
    if len(set(pads)) > 1:
        amount = f"{' and '.join(map(str, pads))} (before, after)"
    else:
        amount = (
            f"{pads[0][0]} on every side" if pads[0][0] == pads[0][1] else f"{pads[0][0]} before, {pads[0][1]} after"
        )
    size = "x".join(str(window.size[axis]) for axis in window.busy())
    is_plain = window.kind in ("convolution", "transposed") and window.fill == "zeros"
    return f"{verb} {amount} {'' if is_plain else _FILL_WORDS[window.fill]}".strip() + f" (input {size})"


def advice(window: Window) -> str:
    if not _depends_on_size(window):
        return _at_this_size(window)
    rule = "Pad as SAME does, by max(-size % stride + kernel - stride, 0) with the larger half last."
    return f"{rule} For this size only: {_at_this_size(window)}"


def _at_this_size(window: Window) -> str:
    flat = tuple(windows.flat(tuple(window.pads[axis] for axis in window.busy())))
    if window.kind == "transposed":
        crop = ", ".join(f"{low or ''}:{-high or ''}" for low, high in window.pads)
        return "Use padding=0 and output_padding=0, then " + (
            f"crop the result with [..., {crop}]."
            if min(flat) >= 0
            else f"F.pad the result by {tuple(-n for n in flat)}."
        )
    if window.is_symmetric and (window.kind == "convolution" or window.fill == "ignored" or not any(flat)):
        mode = f', padding_mode="{window.fill}"' if window.fill in ("reflect", "replicate") else ""
        mode = ", count_include_pad=False" if window.kind == "average" and any(flat) else mode
        amount = windows.one([window.pads[axis][0] for axis in window.busy()] or [0])
        return f"Use padding={amount}{mode}, and no other padding."
    if (window.kind, window.fill) == ("average", "ignored"):
        return (
            f"Leave the padding out of the average: pool(F.pad(x, {flat})) / pool(F.pad(torch.ones_like(x), {flat}))."
        )
    how = {"zeros": "", "ignored": ', value=float("-inf")'}.get(window.fill, f', mode="{window.fill}"')
    return f"Use padding=0 and call F.pad(x, {flat}{how}) first."


def mended(found: WindowPair) -> Ways:
    """The reference's padding in place of the port's, with none of the port's own calls that pad or crop."""
    node, ours, theirs = found.node, found.ours, found.theirs
    at = ways.settings_of(node)
    if theirs.kind == "transposed":
        own = _transposed(node, theirs)
    else:
        is_explicit = any(call.origin.call != found.counterpart.origin.call for call in theirs.pad_calls)
        fixed, same = _fixed(node, ours, theirs), _same(node, theirs) if theirs.is_same else {}
        is_stated = at is not None and isinstance(ways.given(at, "stride"), ast.Constant)
        is_fixed = (
            theirs.is_symmetric
            or (theirs.kind != "convolution" and max(theirs.kernel) == 2)
            or (is_explicit and is_stated)
            or not _depends_on_size(theirs)
        )
        own = {**fixed, **same} if is_fixed else {**same, **fixed}
    # A helper that pads may serve other layers too, so first the call is left out where this layer is called.
    calls = [ways.removed([call], beside=node) for call in ours.pad_calls if call.origin.number != node.origin.number]
    return ways.together(own, *map(ways.first, calls))


def _unpadded(node: Node, *names: str) -> list[Edit]:
    """Without these arguments, and without a variable that only they read."""
    at, edits = ways.settings_of(node), []
    for name, given in ((name, ways.given(at, name)) for name in names if at):
        if at and given:
            holds_a_position = given in getattr(reading.syntax(at), "args", [])[:-1]
            edits += [
                ways.argument(at, name, "0" if holds_a_position else None),
                *values.unused(reading.read(at.file).place(given)),
            ]
    return edits


def _fixed(node: Node, ours: Window, theirs: Window) -> Ways:
    lows, flat = windows.one([low for low, _ in theirs.pads]), tuple(windows.flat(theirs.pads))
    rank, is_convolution = len(theirs.size), theirs.kind == "convolution"
    found: dict[str, Sequence[Edit]] = {}
    if is_convolution and node.origin.stock and (theirs.is_symmetric or (theirs.is_same and max(theirs.stride) == 1)):
        mode = {"padding_mode": f'"{theirs.fill}"'} if ours.fill != theirs.fill else {}
        changed = ours.pads != theirs.pads or ours.pad_calls
        if theirs.is_symmetric and (max(theirs.dilation) == 1 or not theirs.is_same):
            found |= ways.setting(node, **({"padding": lows} if changed else {}), **mode)
        if theirs.is_same and max(theirs.stride) == 1:
            found |= ways.named("by name", ways.setting(node, padding='"same"', **mode), only=ways.WHERE_USED)
        return found
    if theirs.fill == ("zeros" if is_convolution else "ignored") or not any(flat):
        counts = {"count_include_pad": False} if theirs.kind == "average" and any(flat) else {}
        if theirs.is_symmetric:
            return ways.setting(node, padding=lows, **counts)
        if not is_convolution:
            padding = {"padding": lows} if lows != "0" or any(map(any, ours.pads)) else {}
            found |= ways.named(
                "rounding up", ways.setting(node, **padding, ceil_mode=True, **counts), only=ways.WHERE_USED
            )
    if (theirs.kind, theirs.fill) != ("average", "ignored"):
        how = {"zeros": "", "ignored": ', value=float("-inf")'}.get(theirs.fill, f', mode="{theirs.fill}"')
        layer = {"zeros": "Zero", "reflect": "Reflection", "replicate": "Replication"}.get(theirs.fill)
        before = ways.inserted(
            None, node, f"F.pad({{}}, {flat}{how})", f"nn.{layer}Pad{rank}d({flat})" if layer else ""
        )
        found |= {name: [*_unpadded(node, "padding"), *edits] for name, edits in list(before.items())[:1]}
    return found


def _same(node: Node, theirs: Window) -> Ways:
    """Right at every size, and so for every layer that the line builds."""
    rank, built, call = len(theirs.size), ways.constructor_of(node), ways.call_of(node)
    unpadded = _unpadded(node, "padding", "ceil_mode")
    found: dict[str, Sequence[Edit]] = {}
    if theirs.fill != ("zeros" if theirs.kind == "convolution" else "ignored") and any(map(any, theirs.pads)):
        return {}
    if node.origin.stock and built:
        totals = _DILATED if ways.given(built, "dilation") else _PLAIN
        name = (
            f"{theirs.kind.replace('average', 'avg').title()}Pool{rank}d" if theirs.kind in _POOLED else f"Conv{rank}d"
        )
        helper = (
            _POOL.format(name, _POOLED[theirs.kind]) if theirs.kind in _POOLED else _CONVOLUTION.format(rank, totals)
        )
        found["by a subclass"] = [Define(built, helper), *unpadded, Replace(built, f"Same{name}($args)")]
    operand = ways.first_operand(call) if call and not ways.is_listed(built if node.origin.stock else None) else None
    if operand and theirs.kind != "average" and len({*theirs.kernel}) == len({*theirs.stride}) == 1:
        fill = ', float("-inf")' * (theirs.kind == "max")
        padded = Replace(operand, f"same_padded($it, {theirs.kernel[0]}, {theirs.stride[0]}{fill})")
        found["by a function"] = [Define(operand, _FUNCTION), *unpadded, padded]
    if node.origin.stock and theirs.kind == "convolution":
        statements = f"{{layer}}.padding = {(0,) * rank}\n{{layer}}.register_forward_pre_hook(pad_input)"
        found |= ways.afterwards(
            node, statements, f"isinstance(layer, nn.Conv{rank}d) and max(layer.stride) > 1", _HOOK
        )
    return found


def _transposed(node: Node, theirs: Window) -> Ways:
    """`padding` cuts both ends and `output_padding` gives some of the far one back. The rest is a crop."""
    lows = [max(low, 0) for low, _ in theirs.pads]
    back = [max(low - high, 0) for low, (_, high) in zip(lows, theirs.pads, strict=True)]
    crop = [max(high - low, 0) for low, (_, high) in zip(lows, theirs.pads, strict=True)]
    at, wanted = ways.settings_of(node), {"padding": lows, "output_padding": back}
    if at is None:
        return {}
    settings = _unpadded(node, *(name for name, amounts in wanted.items() if not any(amounts)))
    settings += [ways.argument(at, name, windows.one(amounts)) for name, amounts in wanted.items() if any(amounts)]
    if not any(crop):
        return {"by its settings": settings}
    sliced = f"{{}}[..., {', '.join(f':{-n or str()}' for n in crop)}]"
    layer = f"nn.ZeroPad{len(crop)}d({tuple(windows.flat(tuple((0, -n) for n in crop)))})"
    return {name: [*settings, *edits] for name, edits in ways.inserted(node, None, sliced, layer).items()}
