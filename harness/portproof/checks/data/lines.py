"""The port's lines that make its batches, and the edits to try there.

Much of a loader runs in NumPy, Pillow or another process, where no call is seen. So these lines are found in the
source: all that the names on the batch's own lines lead back to.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Sequence

import numpy as np

from portproof.checks.data.causes import Reason
from portproof.frontends.script.history import Lines
from portproof.ir.place import Place
from portproof.source import reading
from portproof.source.edits import Edit, Replace, SetArgument

# By topic, what such lines say: the surest sign first.
_SIGNS = {
    "channels": (r"cvtColor|::-1|BGR", r"imread|imdecode|Image\.open|read_image|decode_"),
    "scaling": (r"\b(25[56]|127|128)\b|Normalize", r"(?i)mean|std|ToTensor|ToDtype", r"float"),
    "flips": (r"(?i)flip|::-1|rot90", r"transpose|permute", r"(?i)random"),
    "crops": (
        r"(?i)crop|randint|randrange|jitter|affine|rotat|noise",
        r"(?i)random|\brand|\bpad|\b(top|left)\b",
        r"(?i)aug|transform",
    ),
    "size": (r"(?i)resize|interpolate", r"(?i)crop|\bpad|length"),
    "files": (
        r"\[[^\]]*\d+ *:|\[ *: *\d|[sS]plit|Subset|train *=",
        r"""\(.*["'][\w./*-]+["']""",
        r"load|glob|open|read|Folder",
    ),
    "labels": (r"(?i)label|target|class|mask|\by\b|_y\b", r"^\s*(return|yield)\b"),
    "order": (r"(?i)shuffle|sampler|randperm|permutation", r"DataLoader|range\("),
    "batch": (r"(?i)batch_?size|\bbatch\b *[,=]|\bbs\b", r"DataLoader"),
}
_MOST_STATEMENTS = 1000  # in a large project, common names lead everywhere
_SIMPLE = (ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Return, ast.Expr)


def blamed(lines: Lines, topic: str, files: Sequence[str], loader_first: bool = False) -> tuple[Place, ...]:
    seeds = (*lines.loader[:1], *lines.made_at, *lines.called_at[:1])
    statements = _leading_to(seeds, files)
    found = [
        Place(file.path, line)
        for sign in _SIGNS[topic]
        for file, statement in statements
        for line in range(statement.lineno, (statement.end_lineno or 0) + 1)
        if re.search(sign, file.lines[line - 1].decode().partition("#")[0])
    ]
    # The line that calls the model names the batch, and makes none of it.
    found.sort(key=lambda place: any(place.line == call.line for call in lines.called_at[:1]))
    first = lines.loader[:1] if loader_first or topic in ("order", "batch") else ()
    first = (*lines.made_at[:1], *lines.taken_at[:1]) if topic == "labels" and lines.made_at else first
    if topic == "batch":
        rows = ((path, *row) for path in files for row in enumerate(reading.read(path).lines, 1))
        found[:0] = [Place(path, line) for path, line, text in rows if re.search(rb"(?i)accum\w* *= *\d", text)][:1]
    return tuple(dict.fromkeys((*first, *found[:4], *seeds[:2], *lines.taken_at[:1])))


def _leading_to(seeds: Sequence[Place], paths: Sequence[str]) -> list[tuple[reading.File, ast.stmt]]:
    """Nearest first. Names are not told apart by scope, but no model or optimizer is followed."""
    sources: dict[str, list[tuple[reading.File, ast.stmt]]] = {}
    for file in map(reading.read, paths):
        for node in file.parents:
            for name, statement in _gives(node):
                sources.setdefault(name, []).append((file, statement))
    files = [(reading.read(place.file), place) for place in seeds]
    found = [(file, file.statement(seed)) for file, place in files if (seed := file.at(place))]
    for _, statement in found:
        if len(found) > _MOST_STATEMENTS:
            break
        names = [getattr(node, "id", None) or getattr(node, "attr", None) for node in _read_by(statement)]
        found += [each for name in dict.fromkeys(names) for each in sources.pop(name or "", ()) if each not in found]
    return [(file, statement) for file, statement in found if isinstance(statement, _SIMPLE)]


def _gives(node: ast.AST) -> Iterator[tuple[str, ast.stmt]]:
    """The names that a node defines, each with the statements that go into it."""
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        is_model = any(getattr(each, "name", "") == "forward" for each in node.body) and "Module" in ast.dump(node)
        is_loop = any(getattr(each, "attr", "") == "backward" for each in ast.walk(node))
        if not is_model and not is_loop and node.name not in ("forward", "__init__"):
            yield from ((node.name, each) for each in ast.walk(node) if isinstance(each, _SIMPLE))
    elif isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign | ast.For):
        for target in getattr(node, "targets", None) or [node.target]:  # type: ignore[union-attr]
            stored = [each for each in ast.walk(target) if isinstance(getattr(each, "ctx", None), ast.Store)]
            yield from (
                (name, node) for each in stored if (name := getattr(each, "id", None) or getattr(each, "attr", None))
            )
    elif isinstance(node, ast.Expr) and reading.called(node.value) in ("append", "add_argument"):
        call: ast.Call = node.value  # type: ignore[assignment]
        flags = [str(each.value).lstrip("-").replace("-", "_") for each in call.args if isinstance(each, ast.Constant)]
        yield from ((name, node) for name in flags or [getattr(call.func.value, "id", "")])  # type: ignore[attr-defined]


def _read_by(statement: ast.stmt) -> Iterator[ast.AST]:
    return (
        ast.walk(statement.iter if isinstance(statement, ast.For) else statement)
        if isinstance(statement, (*_SIMPLE, ast.For))
        else iter(())
    )


def edits(reason: Reason, where: Sequence[Place]) -> Iterator[Edit]:
    """Each is a candidate by itself."""
    for place in where[:3]:
        file = reading.read(place.file)
        node = file.at(Place(place.file, place.line))
        for each in ast.walk(node) if isinstance(node, _SIMPLE) else ():
            name = reading.called(each)
            if reason.topic == "channels" and name in ("imread", "imdecode"):
                yield Replace(file.place(each), "$it[..., ::-1].copy()")
            elif reason.topic == "channels" and name == "cvtColor":
                yield Replace(file.place(each), "$0")
            elif reason.topic == "flips" and name == "flip":
                yield Replace(file.place(each), "$receiver.flip(-1)")
                yield Replace(file.place(each), "$receiver.flip(-2)")
            elif reason.topic == "flips" and name in ("RandomVerticalFlip", "RandomHorizontalFlip"):
                other = "RandomVerticalFlip" if "Horizontal" in name else "RandomHorizontalFlip"
                yield Replace(file.place(each), file.code(each).replace(name, other), verbatim=True)
            elif reason.cause == "augmentation" and isinstance(each, ast.Call):
                flags = [word for word in each.keywords if isinstance(getattr(word.value, "value", None), bool)]
                for word in (word for word in flags if re.search("aug|train|flip|random", word.arg or "")):
                    yield SetArgument(file.place(each), word.arg or "", str(not word.value.value))  # type: ignore[attr-defined]
            elif reason.scaling and isinstance(each, ast.BinOp) and not isinstance(file.parents[each], ast.BinOp):
                gain, offset = (np.unique(np.round(part.astype(float), 3)) for part in reason.scaling)
                if len(gain) == len(offset) == 1:
                    yield Replace(
                        file.place(each),
                        f"($it) * {gain[0]:g}" + f" {'+-'[int(offset[0] < 0)]} {abs(offset[0]):g}" * bool(offset[0]),
                    )
