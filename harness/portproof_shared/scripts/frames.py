"""Running an operation again as if from the lines that first ran it, so that whatever reads the stack finds them."""

import ast
import functools
import itertools
import sys
from types import CodeType, FrameType
from typing import Any, Callable, Dict, List, Optional, Sequence, Tuple

from portproof_shared.ownership import owner

Frame = Tuple[CodeType, int, int]  # the code, its instruction and its line
_DEEPEST = 6


def user_frames() -> Tuple[Frame, ...]:
    """The script's own part of the stack, innermost first."""
    found: List[Frame] = []
    frame: Optional[FrameType] = sys._getframe(1)
    while frame is not None and len(found) < _DEEPEST and frame.f_code.co_name != "run_script":
        code = frame.f_code
        if owner(code.co_filename) == "user" and "__autograph_generated" not in code.co_filename:
            found.append((code, frame.f_lasti, frame.f_lineno))
        frame = frame.f_back
    return tuple(found)


def located(frames: Sequence[Frame]) -> List[List[Any]]:
    """As plain data: each one's file, line and span."""
    return [[code.co_filename, line, _span(code, instruction)] for code, instruction, line in frames]


def called_from(frames: Sequence[Frame], function: Callable[[], Any], layer: Any = None) -> Any:
    """Call a function under these frames. The innermost looks like the `__call__` of `layer`."""
    function = functools.partial(_relay("<layer>", (1, 0, 1, 0)), layer, function)  # whose own line comes first
    for code, instruction, line in frames:
        relay = _relay(code.co_filename, _span(code, instruction) or (line, 0, line, 0))
        function = functools.partial(relay, None, function)
    return function()


def _span(code: Any, instruction: int) -> Optional[Tuple[int, int, int, int]]:
    if not hasattr(code, "co_positions"):
        return None
    line, end_line, column, end_column = next(itertools.islice(code.co_positions(), instruction // 2, None))
    return None if column is None else (line, column, end_line, end_column)


@functools.lru_cache(maxsize=4096)
def _relay(file: str, span: Tuple[int, int, int, int]) -> Callable[..., Any]:
    tree = ast.parse("def __call__(self, function): return function()")
    for node in ast.walk(tree):
        vars(node).update(zip(("lineno", "col_offset", "end_lineno", "end_col_offset"), span))
    names: Dict[str, Any] = {}
    exec(compile(tree, file, "exec"), names)
    return names["__call__"]
