"""Small changes to the blamed lines, whatever the cause: most mistakes are one token away from the right code.

These are guesses, by the hundred. They change arithmetic and settings only, and never a text that might be a path.
"""

from __future__ import annotations

import ast
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from portproof.ir.place import Place
from portproof.source import reading
from portproof.source.edits import Candidate, Edit, Move, Remove, Replace, SetArgument
from portproof.source.reading import File

# Names that are written for each other by mistake.
_SIBLINGS = """
    sum mean | amax amin | max min | maximum minimum | argmax argmin | floor ceil round | sqrt rsqrt | var std
    abs square | log log1p log10 log2 | sin cos | softmax log_softmax | triu tril | zeros ones | zeros_like ones_like
    new_zeros new_ones | relu tanh sigmoid | mse_loss l1_loss smooth_l1_loss | MSELoss L1Loss SmoothL1Loss
    max_pool1d avg_pool1d | max_pool2d avg_pool2d | MaxPool1d AvgPool1d | MaxPool2d AvgPool2d
    adaptive_max_pool2d adaptive_avg_pool2d | AdaptiveMaxPool2d AdaptiveAvgPool2d | cross_entropy nll_loss
    CrossEntropyLoss NLLLoss | binary_cross_entropy binary_cross_entropy_with_logits | BCELoss BCEWithLogitsLoss
    rand randn | rand_like randn_like | repeat repeat_interleave | train eval | hann_window hamming_window
    INTER_LINEAR INTER_AREA INTER_CUBIC INTER_NEAREST | BILINEAR BICUBIC NEAREST LANCZOS BOX | hflip vflip
    RandomHorizontalFlip RandomVerticalFlip | fliplr flipud | RandomCrop CenterCrop | cat stack
    no_grad enable_grad
"""
_FAMILIES = [family.split() for family in re.split(r"[|\n]", _SIBLINGS)]
_MODES = [
    ["nearest", "nearest-exact", "bilinear", "bicubic", "area"],
    ["constant", "reflect", "replicate"],
    ["zeros", "border", "reflection"],
    ["mean", "sum", "batchmean"],
]
# Settings whose defaults differ between the frameworks, by a pattern of the callee's name.
_SETTINGS = {
    "resize|resized_?crop|interpolate|upsample": [
        "antialias=False", "antialias=True", "align_corners=True", "align_corners=False", 'mode="bilinear"'
    ],
    "grid_sample": ['padding_mode="border"', 'padding_mode="reflection"', "align_corners=True"],
    "pool": ["ceil_mode=True", "count_include_pad=False"],
    "^pad$": ['mode="reflect"', 'mode="replicate"'],
    "stft|spectrogram": ["center=False", 'pad_mode="constant"', "power=1", 'mel_scale="slaney"'],
    "^(var|std)(_mean)?$": ["unbiased=False"],
    "loss|entropy|kl_div": ['reduction="sum"', 'reduction="mean"', 'reduction="batchmean"', "ignore_index=0"],
    "^(lstm|gru|rnn|multiheadattention|transformer.*layer)$": ["batch_first=True"],
    "transformer.*layer": ["norm_first=True", 'activation="gelu"', "dropout=0.0"],
    "scaled_dot_product_attention": ["is_causal=True", "scale=1.0"],
    "^tri[ul]$": ["diagonal=1"],
    "dataloader": ["shuffle=True", "drop_last=True"],
}  # fmt: skip
# By the callee's name.
_REWRITES = {
    "imread": ["$receiver.cvtColor($it, $receiver.COLOR_BGR2RGB)"],
    "crop": ["$receiver.center_crop($0, [$3, $4])"],
    "transpose": ["$receiver.permute(2, 0, 1)"],
    "reshape": ["$receiver.transpose(1, 2).reshape($args)", "$receiver.transpose(0, 1).reshape($args)"],
    "view": ["$receiver.transpose(1, 2).reshape($args)", "$receiver.transpose(0, 1).reshape($args)"],
    "pow": ["$receiver.abs()", "torch.abs($0)"],
    "abs": ["$receiver.square()"],
}
_OPERATORS = {
    ast.Add: "* -", ast.Sub: "+", ast.Mult: "/ +", ast.Div: "*", ast.BitAnd: "|", ast.BitOr: "&",
    ast.Lt: "<= >", ast.LtE: "< >=", ast.Gt: ">= <", ast.GtE: "> <=", ast.Eq: "!=", ast.NotEq: "==",
}  # fmt: skip
_ABOUT_GRADIENTS = ("gradient", "trainable")

Change = tuple[float, str]  # how doubtful it is, and the new code


def variations(places: Sequence[Place], numbers: Sequence[float], cause: str) -> Iterator[Candidate]:
    """`numbers` are the reference's constants nearby."""
    for distance, file, statement in _statements(places[:5]):
        alike: dict[object, list[Edit]] = {}
        for node in _expressions(statement):
            at, old = file.place(node), file.code(node)
            for doubt, new in _changes(file, node, numbers, cause):
                edit = Replace(at, new, verbatim=True)
                yield Candidate((edit,), f"Write `{new}` for `{old}`.", distance + doubt)
                if isinstance(node, ast.Call | ast.Constant | ast.BinOp | ast.Attribute) and doubt < 2:
                    outlines = _outline(node), _outline(ast.parse(new, mode="eval").body)
                    alike.setdefault(outlines, []).append(edit)
            yield from _other_calls(file, node, distance)
        # The same slip, made twice in one formula.
        for edits in (edits for edits in alike.values() if len({edit.at.span for edit in edits}) == len(edits) > 1):
            doubt = distance + (-4 if cause == "loss-formula" else 0.7)
            yield Candidate(tuple(edits), "Write the formula as the reference does.", doubt)
        yield from _other_positions(file, statement, distance + 1)


def numbers_in(code: str) -> list[float]:
    return [float(each) for each in re.findall(r"(?<![\w.])(?:\d+\.?\d*|\.\d+)(?:e-?\d+)?", code)]


def literal(number: float) -> str:
    return re.sub(r"e(-?)\+?0*", r"e\1", f"{number:.7g}") if math.isfinite(number) else f'float("{number}")'


def _statements(places: Sequence[Place]) -> Iterator[tuple[float, File, ast.stmt]]:
    """The blamed statements, and those that set the names that they read."""
    found: dict[ast.stmt, tuple[float, File]] = {}
    for rank, place in enumerate(places):
        file = reading.read(place.file)
        if (node := file.at(place)) is None:
            continue
        statement = file.statement(node)
        blamed = statement.body[-6:] if isinstance(statement, ast.FunctionDef) else [statement]
        for each in blamed:
            found[each] = min(rank / 2, found.get(each, (9,))[0]), file
        read = {name.id for each in blamed for name in _expressions(each) if isinstance(name, ast.Name)}
        for name in _stores(file, statement, with_module=True):
            if name.id in read:
                found.setdefault(file.statement(name), (rank / 2 + 1.5, file))
    return ((distance, file, statement) for statement, (distance, file) in found.items())


def _stores(file: File, statement: ast.stmt, with_module: bool = False) -> list[ast.Name]:
    """The names that are set before a statement, the latest first."""
    scopes = (file.function(statement), *[None] * with_module)
    names = (n for n in file.parents if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store))
    earlier = [n for n in names if file.function(n) in scopes and n.lineno < statement.lineno]
    return sorted(earlier, key=lambda name: -name.lineno)


def _expressions(statement: ast.stmt) -> Iterator[Any]:
    if isinstance(statement, ast.While | ast.Assert | ast.Raise):
        return
    if isinstance(statement, ast.AugAssign):
        yield statement
    pending = [child for child in ast.iter_child_nodes(statement) if isinstance(child, ast.expr)]
    for node in pending:
        if isinstance(node, ast.JoinedStr) or isinstance(getattr(node, "ctx", None), ast.Store):
            continue
        pending += ast.iter_child_nodes(node)  # type: ignore[arg-type]
        if isinstance(node, ast.expr) and not isinstance(node, ast.Slice | ast.Starred):
            yield node


def _outline(node: Any) -> object:
    """What two sites have in common if one change suits both."""
    own = node.value if isinstance(node, ast.Constant) else reading.called(node) or getattr(node, "attr", None)
    return own, type(getattr(node, "op", None))


def _operand(file: File, node: Any) -> str:
    is_atom = isinstance(node, ast.Name | ast.Call | ast.Attribute | ast.Subscript | ast.Constant)
    return file.code(node) if is_atom else f"({file.code(node)})"


def _tidy(code: str) -> str:
    """Without needless parentheses, unless that would change the user's quotes or numbers too."""
    plain = ast.unparse(ast.parse(code, mode="eval"))
    return plain if re.sub(r"[\s()]", "", plain) == re.sub(r"[\s()]", "", code) else code


def _changes(file: File, node: Any, numbers: Sequence[float], cause: str) -> Iterator[Change]:
    parent = file.parents[node]
    found: Iterable[Change] = ()
    if isinstance(node, ast.Call):
        found = _of_call(file, node)
    elif isinstance(node, ast.BinOp | ast.AugAssign | ast.Compare):
        found = [*_of_operator(file, node), *(_clamped(file, node) if cause == "schedule" else ())]
    elif isinstance(node, ast.Subscript):
        found = _of_slice(file, node, cause)
    elif isinstance(node, ast.UnaryOp):
        found = [(0, file.code(node.operand))]
    elif isinstance(node, ast.Constant):
        found = _of_constant(node.value, numbers)
    elif isinstance(node, ast.Tuple | ast.List) and 1 < len(node.elts) < 5 and not isinstance(parent, ast.Subscript):
        ends = "()" if isinstance(node, ast.Tuple) else "[]"
        orders = itertools.islice(itertools.permutations(map(file.code, node.elts)), 1, None)
        found = [(len(node.elts) - 1, ends[0] + ", ".join(order) + ends[1]) for order in orders]
    elif isinstance(node, ast.Attribute):
        found = [(0, f"{_operand(file, node.value)}.{name}") for name in _others(node.attr, _FAMILIES)]
        found += [(1, file.code(node.value))] * (node.attr in ("data", "T"))
    is_callee = isinstance(parent, ast.Call) and parent.func is node
    if isinstance(node, ast.Name | ast.Call | ast.Subscript | ast.BinOp) and not is_callee:
        found = itertools.chain(found, _of_value(file, node, numbers, cause))
    for cost, code in found:
        try:
            yield cost, _tidy(code)
        except SyntaxError:
            continue


def _others(name: Any, families: Sequence[Sequence[str]]) -> list[str]:
    return [other for family in families if name in family for other in family if other != name]


def _is_module(file: File, node: Any) -> bool:
    while isinstance(node, ast.Attribute):
        node = node.value
    return isinstance(node, ast.Name) and (node.id in file.imports or node.id == "self")


def _of_call(file: File, node: ast.Call) -> Iterator[Change]:
    name, receiver = reading.called(node), getattr(node.func, "value", None)
    is_method = isinstance(node.func, ast.Attribute) and not _is_module(file, receiver)
    subject = receiver if is_method else node.args[0] if node.args else None
    arguments = [*map(file.code, node.args), *map(file.code, node.keywords)]
    if subject is not None and not isinstance(file.parents[node], ast.Expr) and not isinstance(subject, ast.Starred):
        yield 0, file.code(subject)
    for position in range(min(len(node.args), 4) - 1):
        swapped = [*arguments[:position], arguments[position + 1], arguments[position], *arguments[position + 2 :]]
        yield 1 + position, f"{file.code(node.func)}({', '.join(swapped)})"
    if re.search("loss|entropy", name) and reading.argument(node, "reduction") is None:
        yield 1, f"""{file.code(node.func)}({", ".join(arguments)}, reduction="none").mean()"""


def _of_operator(file: File, node: Any) -> Iterator[Change]:
    if isinstance(node, ast.Compare):
        left, operator, right = node.left, node.ops[0], node.comparators[0]
    else:
        left, right = (node.left, node.right) if isinstance(node, ast.BinOp) else (node.target, node.value)
        operator = node.op
    first, second = _operand(file, left), _operand(file, right)
    yield from ((0, f"{first} {other} {second}") for other in _OPERATORS.get(type(operator), "").split())
    if not isinstance(node, ast.Compare):
        yield from ((0, file.code(left)), (1, file.code(right)))
    if isinstance(operator, ast.Sub | ast.Div):
        yield 1, f"{second} {'-' if isinstance(operator, ast.Sub) else '/'} {first}"
    if isinstance(operator, ast.Pow):
        yield 0, f"{first}.abs()"


def _clamped(file: File, node: Any) -> Iterator[Change]:
    """A warm-up that goes on rising, or a decay that goes below zero."""
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div | ast.Sub):
        yield -3, ("min({}, 1)" if isinstance(node.op, ast.Div) else "max({}, 0)").format(file.code(node))


def _of_slice(file: File, node: ast.Subscript, cause: str) -> Iterator[Change]:
    """A sequence that is shifted the wrong way, or a few samples that were kept for a quick try."""
    whole = _operand(file, node.value)
    parts = [ast.unparse(each) for each in (node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice])]
    for at, part in enumerate(parts):
        for other in _others(part, [[":-1", "1:"]]):
            yield -3 if cause == "labels" else 1, f"{whole}[{', '.join([*parts[:at], other, *parts[at + 1 :]])}]"
    if isinstance(node.slice, ast.Slice):
        yield -3 if cause == "dataset" else 2, whole


def _of_constant(value: Any, numbers: Sequence[float]) -> Iterator[Change]:
    if isinstance(value, bool):
        yield 0, str(not value)
    elif isinstance(value, str):
        yield from ((0, f'"{other}"') for other in _others(value, _MODES))
    elif isinstance(value, int | float):
        yield from ((1, literal(number)) for number in numbers if number != value)
        if isinstance(value, int):
            yield from ((2, str(other)) for other in (value + 1, value - 1, -1) if abs(value) < 8)
        yield from ((2, literal(other)) for other in (1 - value, 0.5, 0.0) if isinstance(value, float) and value < 1.5)
        yield from ((4, literal(value * factor)) for factor in (10, 0.1, 2, 0.5) if value)


def _of_value(file: File, node: Any, numbers: Sequence[float], cause: str) -> Iterator[Change]:
    """Taking the expression for a tensor."""
    statement, parent, code = file.statement(node), file.parents[node], _operand(file, node)
    function = file.function(node)
    parameters = [each.arg for each in function.args.args if each.arg != "self"] if function else []
    names = list(dict.fromkeys([*(name.id for name in _stores(file, statement)), *parameters]))[:8]
    if isinstance(node, ast.Name) and node.id not in names:
        return
    if cause in _ABOUT_GRADIENTS:
        yield 0.5, f"{code}.detach()"
        return
    near = -1 if cause == "wiring" else 1
    if isinstance(node, ast.Name):
        yield from ((2 + near, name) for name in names if name != node.id)
    if (
        parent is statement
        or (isinstance(parent, ast.Call) and node in parent.args[:1])
        or isinstance(parent, ast.Dict)
    ):
        yield from ((2 + near, f"{code} + {name}") for name in names)
        yield from ((3, f"{code} {operator} {literal(n)}") for n in numbers if n not in (0, 1) for operator in "*/")
        yield from ((3, f"-{code}"), (3, f"~{code}"))


def _other_calls(file: File, node: Any, doubt: float) -> Iterator[Candidate]:
    if not isinstance(node, ast.Call):
        return
    at, name = file.place(node), reading.called(node)
    for keyword in (keyword.arg for keyword in node.keywords if keyword.arg):
        yield Candidate((SetArgument(at, keyword, None),), f"Leave out `{keyword}` in the call of `{name}`.", doubt)
    for setting in (each for key, settings in _SETTINGS.items() if re.search(key, name.lower()) for each in settings):
        keyword, _, code = setting.partition("=")
        yield Candidate((SetArgument(at, keyword, code),), f"Pass `{setting}` to `{name}`.", doubt)
    for code in _REWRITES.get(name, ()):
        yield Candidate((Replace(at, code),), "", doubt)
    # A layer or a function that is applied too early or too late.
    if len(node.args) == 1 and not node.keywords and _is_module(file, node.func):
        code, inside = file.code(node.func), set(ast.walk(node.func))
        values = (each for each in _expressions(file.statement(node)) if each not in inside and each is not node)
        for other in (each for each in values if isinstance(each, ast.Name | ast.Call | ast.BinOp)):
            if other is not node.args[0] and not isinstance(file.parents[other], ast.Attribute):
                edits = (Replace(at, "$0"), Replace(file.place(other), f"{code}($it)"))
                yield Candidate(edits, f"Apply `{code}` at another point.", doubt + 1)
    holder = file.parents[node]
    layers = getattr(holder, "elts", None) or (holder.args if reading.called(holder) == "Sequential" else [])  # type: ignore[attr-defined]
    for other in layers[layers.index(node) + 1 :][:1] + layers[: layers.index(node)][-1:] if node in layers else ():
        edits = (Replace(at, file.code(other), True), Replace(file.place(other), file.code(node), True))
        yield Candidate(edits, f"Exchange `{file.code(node)}` and `{file.code(other)}`.", doubt + 1)


def _other_positions(file: File, statement: ast.stmt, doubt: float) -> Iterator[Candidate]:
    holder = file.parents[statement]
    block = getattr(holder, "body", [])
    if not isinstance(statement, ast.Expr | ast.Assign | ast.AugAssign) or statement not in block:
        return
    at, code, position = Place(file.path, statement.lineno), file.code(statement), block.index(statement)
    if isinstance(holder, ast.If) and len(block) == 1 and not holder.orelse:
        yield Candidate((Remove(Place(file.path, holder.lineno)),), f"Remove `{code}`.", doubt)
    yield Candidate((Remove(at),), f"Remove `{code}`.", doubt)
    for step in (1, -1):
        if 0 <= position + step < len(block):
            move = Move(at, Place(file.path, block[position + step].lineno), after=step > 0)
            yield Candidate((move,), f"Move `{code}` {'down' if step > 0 else 'up'} by one statement.", doubt)
