"""The reference's operations as PyTorch code, in the port's own names and order of axes."""

from __future__ import annotations

import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F

from portproof.ir.code import spelling
from portproof.ir.node import Node, ancestry
from portproof.ir.vocabulary import number_in
from portproof.source.variations import literal, numbers_in

Axes = tuple[int | None, ...]  # for each axis of a tensor in the code: which of the reference's it is, if any
ATOM, POWER, SIGN, PRODUCT, SUM, BITS, TEST = range(7, 0, -1)  # how tightly code binds
_OPERATORS = {"add": ("+", SUM), "sub": ("-", SUM), "mul": ("*", PRODUCT), "div": ("/", PRODUCT), "pow": ("**", POWER)}
_OPERATORS |= {name: (sign, TEST) for name, sign in {"ge": ">=", "gt": ">", "le": "<=", "lt": "<"}.items()}
_OPERATORS |= {"eq": ("==", TEST), "ne": ("!=", TEST), "logical_and": ("&", BITS), "logical_or": ("|", BITS)}
_UNSAID = {"alpha": 1, "keepdim": False, "half_to_float": False, "sparse_grad": False, "dtype": None}
_NOUNS = {"sub": "difference", "sum": "total", "mul": "product", "_log_softmax": "log_p", "_softmax": "p"}
_NOUNS |= {"mean": "mean", "cast": "mask", "ne": "mask", "eq": "mask", "div": "ratio", "sigmoid": "p"}
_LONGEST, _MOST_STATEMENTS = 72, 7


class Unspeakable(Exception):
    """The port's code has no name for something, or the code would hold for the probe's sizes only."""


@dataclass(frozen=True)
class Expression:
    code: str
    axes: Axes = ()
    binds: int = ATOM
    is_number: bool = False

    def within(self, binds: int) -> str:
        return self.code if self.binds >= binds else f"({self.code})"

    def then(self, suffix: str, axes: Sequence[int | None]) -> Expression:
        if self.is_number:
            raise Unspeakable
        return Expression(self.within(ATOM) + suffix, tuple(axes))

    def arranged(self, wanted: Sequence[int | None], broadcasts: bool = False) -> Expression:
        """With these axes. Whatever is dropped or added has length one."""
        term, wanted = self, list(wanted)
        while broadcasts and wanted and (wanted[0] is None or wanted[0] not in self.axes):
            del wanted[0]
        kept = [axis if axis in wanted else None for axis in self.axes]
        if self.is_number or kept == [axis if axis in kept else None for axis in wanted]:
            return replace(self, axes=tuple(wanted))
        for position in reversed([n for n, axis in enumerate(kept) if axis is None]):
            term = term.then(f".squeeze({position})", ())
        kept = [axis for axis in kept if axis is not None]
        order = [kept.index(axis) for axis in wanted if axis in kept]
        if moved := [position for position, axis in enumerate(order) if position != axis]:
            term = term.then(f".transpose{tuple(moved)}" if len(moved) == 2 else f".permute{tuple(order)}", ())
        if len(order) < len(wanted):
            term = term.then(
                f"[{', '.join(':' if axis in kept else 'None' for axis in wanted)}]".replace(", :]", "]"), ()
            )
        return replace(term, axes=tuple(wanted))


class Transcript:
    """`known` gives the port's own code for a node of the reference, if it has any."""

    def __init__(
        self,
        known: Callable[[Node], Expression | None],
        constants: Mapping[float, str],
        taken: Collection[str],
        batch: int,
    ) -> None:
        self._known, self._constants, self._taken, self._batch = known, constants, set(taken), batch
        self.statements: list[str] = []
        self._terms: dict[Node, Expression] = {}
        self._first: Expression | None = None  # a tensor that is as long as the batch

    def of(self, result: Node) -> Expression:
        def is_given(node: Node) -> bool:
            if number_in(node) is None and (term := self._known(node)) is not None:
                self._terms[node] = term
            return node in self._terms or node.is_leaf

        inside, boundary = ancestry([result], is_given)
        if len(inside) > 60:
            raise Unspeakable
        uses = Counter(item for node in inside for item in _operands(node))
        for node in (*sorted(boundary, key=lambda node: node not in self._terms), *inside):
            term = self._terms.get(node) or (self._leaf(node) if node.is_leaf else self._operation(node))
            is_simple = term.is_number or re.fullmatch(r"[\w.]+(\[[^()]*\])?", term.code)
            if not is_simple and node is not result and (uses[node] > 1 or len(term.code) > _LONGEST * 0.6):
                term = self._hoisted(term, node)
            if self._first is None and term.axes[:1] == (0,) and node.shape[:1] == (self._batch,) and is_simple:
                self._first = term
            self._terms[node] = term
        if len(self.statements) > _MOST_STATEMENTS:
            raise Unspeakable
        return self._terms[result]

    def _hoisted(self, term: Expression, node: Node) -> Expression:
        noun = _NOUNS.get(node.op, "value")
        name = next(name for n in itertools.count(1) if (name := f"{noun}{n if n > 1 else ''}") not in self._taken)
        self._taken.add(name)
        self.statements.append(f"{name} = {term.code}")
        return Expression(name, term.axes)

    def _leaf(self, node: Node) -> Expression:
        if node.kind != "constant":
            raise Unspeakable
        if (value := number_in(node)) is not None:
            return Expression(repr(value), is_number=True)
        busy = tuple(axis for axis, length in enumerate(node.shape) if length > 1)
        device = f", device={self._first.code}.device" if self._first else ""
        if len(busy) == 1 and node.value.flatten().tolist() == list(range(node.size)):
            return Expression(f"torch.arange({node.size}{device})", busy)
        if node.size > 8:
            raise Unspeakable
        values = re.sub(r"[\d.e-]*\d", lambda found: literal(float(found[0])), str(node.value.squeeze().tolist()))
        return Expression(f"torch.tensor({values}{device})", busy)

    def _number(self, value: float, reader: Node) -> Expression:
        """A number that the reference's line does not hold may be a size, which another batch would change."""
        written = {each for place in reader.origin.places for each in numbers_in(place.source)}
        count = abs(1 / value if 0 < abs(value) < 1 else value)
        is_size = math.isfinite(count) and count > 1.5 and abs(count / self._batch - round(count / self._batch)) < 1e-6
        name = next((name for each, name in self._constants.items() if math.isclose(each, value, rel_tol=1e-6)), "")
        if (
            is_size
            and reader.op in ("mul", "div")
            and not any(math.isclose(abs(value), each, rel_tol=1e-6) for each in written)
        ):
            if value == self._batch and self._first:
                return Expression(f"len({self._first.code})", is_number=True)
            if not name and value > 1:
                raise Unspeakable
        return Expression(name or literal(value), binds=ATOM if name or value >= 0 else SIGN, is_number=True)

    def _term(self, argument: Any, reader: Node) -> Expression:
        term = self._terms[argument] if isinstance(argument, Node) else None
        if term is None or (term.is_number and re.fullmatch(r"-?(inf|[\d.e+-]+)", term.code)):
            return self._number(float(term.code if term else argument), reader)
        return term

    def _text(self, argument: Any, reader: Node, axes: Axes | None = None) -> str:
        """An argument, with the reference's own axes unless it is to broadcast against `axes`."""
        if isinstance(argument, list | tuple):
            return f"({', '.join(self._text(each, reader, axes) for each in argument)}{',' * (len(argument) == 1)})"
        if isinstance(argument, Node) and axes is None and self._terms[argument].is_number:
            return f"torch.full({argument.shape}, {self._term(argument, reader).code} * 1.0)"
        if isinstance(argument, Node):
            return self._against(argument, reader, axes).code if axes is not None else self._plain(argument).code
        return self._number(argument, reader).code if isinstance(argument, float) else repr(argument).replace("'", '"')

    def _plain(self, node: Node) -> Expression:
        return self._terms[node].arranged(range(len(node.shape)))

    def _against(self, argument: Any, reader: Node, axes: Axes) -> Expression:
        term = self._term(argument, reader)
        shift = len(reader.shape) - len(getattr(argument, "shape", ()))
        own = tuple(None if axis is None else axis + shift for axis in term.axes)
        return replace(term, axes=own).arranged(axes, broadcasts=True)

    def _operation(self, node: Node) -> Expression:
        source = node.inputs[0] if node.inputs else node
        if node.op in ("permute", "transpose", "t", "reshape", "squeeze", "unsqueeze", "expand", "alias"):
            return self._viewed(node, source, self._terms[source])
        if node.kind == "elementwise" or node.op == "detach":
            return self._elementwise(node)
        if node.kind == "reduce" and len(node.inputs) == 1 and not node.result and node.op not in ("max", "min"):
            return self._reduced(node, node.op)
        if isinstance(node.arguments.get("dim"), int) and node.op != "stack" and not node.result:
            return self._along(node)
        if node.op in ("mm", "bmm"):
            left, right = (self._plain(item) for item in node.arguments.values())
            return Expression(f"{left.within(PRODUCT)} @ {right.within(SIGN)}", _all(node), PRODUCT)
        if node.op == "convolution" and not node.arguments["transposed"]:
            settings = {
                key: node.arguments[key] for key in ("input", "weight", "stride", "padding", "dilation", "groups")
            }
            return self._call(node, f"conv{len(node.shape) - 2}d", settings, None)
        return self._call(node, spelling(node), node.arguments, None)

    def _viewed(self, node: Node, source: Node, term: Expression) -> Expression:
        if term.is_number:
            return term
        rank = len(source.shape)
        if node.op in ("permute", "transpose", "t"):
            order = [axis % rank for axis in node.arguments.get("dims", range(rank))]
            if node.op != "permute":
                first, second = node.arguments.get("dim0", 0), node.arguments.get("dim1", -1)
                order[first], order[second] = order[second], order[first]
            return replace(term, axes=tuple(None if axis is None else order.index(axis) for axis in term.axes))
        if node.op == "expand":
            return replace(term, axes=tuple(None if a is None else a + len(node.shape) - rank for a in term.axes))
        old, new = ([axis for axis, length in enumerate(each.shape) if length != 1] for each in (source, node))
        lengths, wanted = [source.shape[axis] for axis in old], [node.shape[axis] for axis in new]
        if lengths == wanted:
            return replace(term, axes=tuple(new[old.index(axis)] if axis in old else None for axis in term.axes))
        # Only forms that name no size of a batch or an image.
        more = len(lengths) - len(wanted)
        for start in range(min(len(lengths), len(wanted))):
            long, short = (lengths, wanted) if more > 0 else (wanted, lengths)
            run = long[start : start + abs(more) + 1]
            if [*long[:start], math.prod(run), *long[start + abs(more) + 1 :]] == short:
                sizes = f"({', '.join(map(str, [-1, *run[1:]]))})"
                view = f".flatten({start}, {start + more})" if more > 0 else f".unflatten({start}, {sizes})"
                return term.arranged(old).then(view, new)
        raise Unspeakable

    def _elementwise(self, node: Node) -> Expression:
        def shifted(item: Node) -> Axes:
            return tuple(None if a is None else a + len(node.shape) - len(item.shape) for a in self._terms[item].axes)

        tensors = [item for item in node.inputs if not self._terms[item].is_number]
        axes = max(map(shifted, tensors), key=lambda each: sum(a is not None for a in each), default=())
        if any(a is not None and a not in axes and node.shape[a] > 1 for item in tensors for a in shifted(item)):
            axes = _all(node)
        stated = _stated(node.arguments)
        if node.op == "div" and (mean := self._mean(node)):
            return mean
        if node.op in (*_OPERATORS, "rsub") and len(stated) == 2:
            sign, binds = _OPERATORS[node.op.removeprefix("r")]
            left, right = [self._against(each, node, axes) for each in stated.values()][
                :: -1 if node.op == "rsub" else 1
            ]
            if (
                sign == "*"
                and re.fullmatch(r"0\.\d{7,}", right.code)
                and len(over := f"{1 / float(right.code):.6g}") < 6
            ):
                sign, right = "/", replace(right, code=over)  # x / 255
            if (sign, right.code) in (("*", "1"), ("/", "1"), ("+", "0")):
                return replace(left, axes=axes)
            tight = binds + (binds in (POWER, TEST, BITS))
            return Expression(f"{left.within(tight)} {sign} {right.within(binds + 1)}", axes, binds, not tensors)
        first = self._against(next(iter(stated.values())), node, axes)
        if node.op in ("neg", "logical_not", "bitwise_not"):
            return Expression(f"{'-' if node.op == 'neg' else '~'}{first.within(SIGN)}", axes, SIGN, not tensors)
        if node.op == "cast":
            dtype = node.arguments["dtype"]
            name = "float" if dtype.is_floating_point else "bool" if dtype == torch.bool else "long"
            return first if first.is_number else first.then(f".{name}()", axes)
        if node.op in ("maximum", "minimum", "fmax", "fmin") and len(tensors) == 1:
            bound = next(self._term(each, node) for each in stated.values() if each is not tensors[0])
            return self._against(tensors[0], node, axes).then(
                f".clamp({'min' if 'max' in node.op else 'max'}={bound.code})", axes
            )
        return self._call(node, spelling(node), stated, axes)

    def _mean(self, quotient: Node) -> Expression | None:
        """A sum that is divided by its count."""
        total = quotient.arguments["self"]
        is_sum = isinstance(total, Node) and total.op == "sum" and total.inputs[0] in self._terms
        if is_sum and number_in(quotient.arguments["other"]) == total.inputs[0].size / total.size:
            return self._reduced(total, "mean")
        return None

    def _reduced(self, node: Node, op: str) -> Expression:
        source, given = node.inputs[0], node.arguments.get("dim")
        term, rank = self._terms[source], len(source.shape)
        over = {axis % rank for axis in ([given] if isinstance(given, int) else given or range(rank))}
        dims = [position for position, axis in enumerate(term.axes) if axis in over]
        keeps = len(node.shape) == rank and node.size > 1
        others = {key: value for key, value in _stated(node.arguments).items() if key not in ("self", "dim", "keepdim")}
        rest = [f"{key}={value}" for key, value in others.items()]
        if node.size == 1:
            return term.then(f".{spelling(replace(node, op=op))}({', '.join(rest)})", ())
        left = [axis for axis in range(rank) if keeps or axis not in over]
        axes = [left.index(a) if a in left and a not in over else None for a in term.axes if keeps or a not in over]
        if not dims:
            return replace(term, axes=tuple(axes))
        settings = [str(dims[0] if len(dims) == 1 else tuple(dims)), *["keepdim=True"] * keeps, *rest]
        return term.then(f".{op}({', '.join(settings)})", axes)

    def _along(self, node: Node) -> Expression:
        """An operation along one axis works in any layout."""
        source = node.inputs[0]
        axis, own = node.arguments["dim"] % len(source.shape), self._terms[source].axes
        axes = own if len(own) == len(source.shape) and None not in own else _all(source)
        term, dim, length = self._terms[source].arranged(axes), axes.index(axis), source.shape[axis]
        if node.op == "select":
            index = node.arguments["index"]
            rest = [each - (each > axis) for each in axes if each is not None and each != axis]
            return term.then(f"[{':, ' * dim}{-1 if index == length - 1 > 0 else index}]", rest)
        if node.op == "slice":
            start, end, step = slice(*(node.arguments[key] for key in ("start", "end", "step"))).indices(length)
            stop = "" if end == length else end - length if length - end <= end else end
            return term.then(f"[{':, ' * dim}{start or ''}:{stop}{f':{step}' * (step > 1)}]", axes)
        if node.op == "cat":
            parts = ", ".join(self._terms[item].arranged(axes).code for item in node.arguments["tensors"])
            return Expression(f"torch.cat([{parts}], {dim})", axes)
        if len(node.inputs) == 1:
            return self._call(node, spelling(node), {**node.arguments, "dim": dim}, axes)
        return self._call(node, spelling(node), node.arguments, None)

    def _call(self, node: Node, name: str, arguments: Mapping[str, Any], axes: Axes | None) -> Expression:
        stated, result = _stated(arguments), _all(node) if axes is None else axes
        texts = [self._text(value, node, axes) for value in stated.values()]
        # By position for as long as none is left out.
        plain = len(list(itertools.takewhile(lambda key: key in stated, arguments)))
        texts[min(plain, 3) :] = [f"{key}={text}" for key, text in zip(stated, texts, strict=True)][min(plain, 3) :]
        first = next(iter(stated.values()), None)
        if hasattr(torch.Tensor, name) and isinstance(first, Node) and name != "where" and not node.result:
            term = self._plain(first) if axes is None else self._against(first, node, axes)
            return term.then(f".{name}({', '.join(texts[1:])})", result)
        if node.result or not (hasattr(F, name) or hasattr(torch, name)):
            raise Unspeakable
        return Expression(f"{'F' if hasattr(F, name) else 'torch'}.{name}({', '.join(texts)})", result)


def _all(node: Node) -> Axes:
    return tuple(range(len(node.shape)))


def _stated(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in arguments.items() if value is not None and _UNSAID.get(key, ()) != value}


def _operands(node: Node) -> list[Node]:
    """With repeats, as in x * x."""
    flat = (item for each in node.arguments.values() for item in (each if isinstance(each, list) else [each]))
    return [item for item in flat if isinstance(item, Node)]
