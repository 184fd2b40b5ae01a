"""Adding and removing a call's arguments, or the elements of a list or a dict, in the layout that they have."""

from __future__ import annotations

from typing import Any

import libcst as cst

_BROKEN = cst.ParenthesizedWhitespace  # white space that ends a line; its `first_line` holds that line's comment
_NONE = cst.SimpleWhitespace("")


def items_of(holder: Any) -> list[Any]:
    return list(holder.args if isinstance(holder, cst.Call) else holder.elements)


def with_item(holder: Any, at: int, new: Any) -> Any:
    items, gaps = items_of(holder), _gaps(holder)
    usual = gaps[len(items) > 1] if items else _NONE
    gap = _ending(usual, _NONE) if isinstance(usual, _BROKEN) else cst.SimpleWhitespace(" ")
    if at == len(items):  # the last line's comment stays with its item
        gaps[-1:] = [_ending(gap, gaps[-1]), _ending(gaps[-1], _NONE)] if items else [_NONE, _NONE]
    else:
        gaps.insert(at + 1, gap)
    return _laid_out(holder, [*items[:at], new, *items[at:]], gaps)


def without(holder: Any, at: int) -> Any:
    items, gaps = items_of(holder), _gaps(holder)
    gaps[at : at + 2] = [_ending(gaps[-1], gaps[-2]) if at == len(items) - 1 else gaps[at]]
    return _laid_out(holder, [*items[:at], *items[at + 1 :]], gaps)


def _ending(gap: Any, like: Any) -> Any:
    """`gap`, with the comment of `like`."""
    if not isinstance(gap, _BROKEN):
        return like if isinstance(like, _BROKEN) and like.first_line.comment else gap
    return gap.with_changes(first_line=getattr(like, "first_line", cst.TrailingWhitespace()), empty_lines=())


def _gaps(holder: Any) -> list[Any]:
    """The white space before each item, and after the last."""
    after = [getattr(i.comma, "whitespace_after", getattr(i, "whitespace_after_arg", _NONE)) for i in items_of(holder)]
    if isinstance(holder, cst.Call):
        return [holder.whitespace_before_args, *after]
    opening, closing = (getattr(holder, name) for name in _brackets(holder))
    return [opening.whitespace_after, *after[:-1], closing.whitespace_before]


def _brackets(holder: Any) -> tuple[str, str]:
    return ("lbrace", "rbrace") if isinstance(holder, cst.Dict) else ("lbracket", "rbracket")


def _laid_out(holder: Any, items: list[Any], gaps: list[Any]) -> Any:
    is_call, old = isinstance(holder, cst.Call), items_of(holder)
    trailing = cst.Comma() if old and isinstance(old[-1].comma, cst.Comma) else cst.MaybeSentinel.DEFAULT
    commas = [*(cst.Comma(whitespace_after=gap) for gap in gaps[1:-1]), trailing]
    items = [item.with_changes(comma=comma) for item, comma in zip(items, commas, strict=False)]
    if not is_call:
        opening, closing = _brackets(holder)
        brackets = {
            opening: getattr(holder, opening).with_changes(whitespace_after=gaps[0]),
            closing: getattr(holder, closing).with_changes(whitespace_before=gaps[-1]),
        }
        return holder.with_changes(elements=items, **brackets)
    items = [item.with_changes(whitespace_after_arg=gaps[-1] if item is items[-1] else _NONE) for item in items]
    if items and isinstance(trailing, cst.Comma):
        items[-1] = items[-1].with_changes(comma=cst.Comma(whitespace_after=gaps[-1]), whitespace_after_arg=_NONE)
    return holder.with_changes(args=items, whitespace_before_args=gaps[0])
