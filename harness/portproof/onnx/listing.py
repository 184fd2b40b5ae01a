"""From the statements that the writer wrote down to the source of an nn.Module that a person can read and edit."""

from __future__ import annotations

import ast
import keyword
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from torch import Tensor, nn

from portproof.report.text import as_line

_VARIABLE = re.compile("\0v\\d+\0")  # no repr() holds a NUL, so a model's own text is never taken for a variable
_NUMBER = re.compile(r"(?<![\w.])(\d+)(?![\w.])")
_CHAIN = "out"  # a value that only the next statement reads
_RESERVED = {
    "self",
    "torch",
    "nn",
    "F",
    "batch",
    "device",
    "range",
    "map",
    "float",
    "tuple",
    "model",
    "training",
    _CHAIN,
}
_LONGEST_EXPRESSION = 80
_INDENT = "    "


def variable(number: int) -> str:
    """A placeholder, until the names are chosen."""
    return f"\0v{number}\0"


def identifier(text: str, taken: Iterable[str] = ()) -> str:
    name = re.sub(r"\W+", "_", text, flags=re.ASCII).strip("_") or "value"
    name = f"layer_{name}" if name[0].isdigit() else name
    taken, candidate, number = set(taken), name, 1
    while candidate in taken or candidate in _RESERVED or keyword.iskeyword(candidate):
        number += 1
        candidate = f"{name}_{number}"
    return candidate


@dataclass(frozen=True)
class Statement:
    code: str  # an expression if there is a target, else a whole line
    layer: str
    depth: int = 0
    target: str | None = None
    held: bool = False  # its target is assigned again later, so it keeps a line and a name of its own


@dataclass
class Listing:
    inputs: dict[str, tuple[str, tuple[int, ...]]] = field(default_factory=dict)  # variable -> name, shape
    statements: list[Statement] = field(default_factory=list)
    attributes: dict[str, nn.Module | Tensor] = field(default_factory=dict)
    hints: dict[str, str] = field(default_factory=dict)  # variable -> what to call it
    open_batch: bool = False
    error: float = 0.0  # of the worst node, against onnxruntime

    def attribute(self, layer: str, value: nn.Module | Tensor) -> str:
        for name, known in self.attributes.items():
            if known is value:
                return name
        wanted = layer if isinstance(value, nn.Module) else f"{layer}_weight"
        name = identifier(wanted, [*self.attributes, *dir(nn.Module)])
        self.attributes[name] = value
        return name

    def with_open_batch(self, other: Listing) -> Listing | None:
        """`other` was written at another batch size, so a number that differs is a multiple of it. None if not."""
        sizes = [next(iter(listing.inputs.values()))[1][0] for listing in (self, other)]
        shapes = [[getattr(value, "shape", None) for value in side.attributes.values()] for side in (self, other)]
        if len(self.statements) != len(other.statements) or shapes[0] != shapes[1]:
            return None
        merged = []
        for ours, theirs in zip(self.statements, other.statements, strict=True):
            parts, others = _NUMBER.split(ours.code), _NUMBER.split(theirs.code)
            if parts[::2] != others[::2]:
                return None
            for index in range(1, len(parts), 2):
                if parts[index] != others[index]:
                    factor, rest = divmod(int(parts[index]), sizes[0])
                    if rest or factor * sizes[1] != int(others[index]):
                        return None
                    parts[index] = "batch" if factor == 1 else f"({factor} * batch)"
            merged.append(replace(ours, code="".join(parts)))
        return replace(self, statements=merged, open_batch=True)

    def source(self, class_name: str) -> str:
        names = self._input_names()
        body = list(self._body(names))
        lines = [
            f"class {class_name}(nn.Module):",
            f"{_INDENT}def __init__(self):",
            *(_INDENT * 2 + line for line in ["super().__init__()", *map(_construction, self._used().items())]),
            "",
            f"{_INDENT}def forward(self, {', '.join(names.values())}):",
            *(_INDENT * 2 + line for line in [*self._opening(names, "\n".join(body)), *body]),
        ]
        return "\n".join(lines) + "\n"

    def weights(self) -> dict[str, Tensor]:
        found: dict[str, Tensor] = {}
        for name, value in self._used().items():
            parts = value.state_dict(prefix=f"{name}.") if isinstance(value, nn.Module) else {name: value}
            found |= {key: tensor.detach().contiguous().clone() for key, tensor in parts.items()}
        return found

    def _used(self) -> dict[str, nn.Module | Tensor]:
        named = {name for line in _alive(self.statements) for name in re.findall(r"\bself\.(\w+)", line.code)}
        return {name: value for name, value in self.attributes.items() if name in named}

    def _input_names(self) -> dict[str, str]:
        names: dict[str, str] = {}
        for placeholder, (name, _) in self.inputs.items():
            names[placeholder] = identifier(name, names.values())
        return names

    def _opening(self, names: dict[str, str], body: str) -> Iterator[str]:
        """Paddings and reshapes were worked out for one size, and would be wrong, silently, at another."""
        for placeholder, (_, shape) in self.inputs.items():
            name, fixed = names[placeholder], shape[self.open_batch :]
            wanted = ", ".join(["batch"] * self.open_batch + list(map(str, fixed)))
            yield f"if {name}.shape{'[1:]' * self.open_batch} != {fixed}:"
            yield f'{_INDENT}raise ValueError(f"{name} must have shape ({wanted}), not {{tuple({name}.shape)}}")'
        first = next(iter(names.values()))
        for name, value in (("batch", f"{first}.shape[0]"), ("device", f"{first}.device")):
            if re.search(rf"\b{name}\b", body):
                yield f"{name} = {value}"

    def _body(self, input_names: dict[str, str]) -> Iterator[str]:
        statements = _inlined(_alive(self.statements))
        last_use = {name: index for index, line in enumerate(statements) for name in _VARIABLE.findall(line.code)}
        names = dict(input_names)
        for placeholder, hint in self.hints.items():
            names[placeholder] = identifier(hint, names.values())

        def named(code: str) -> str:
            return _VARIABLE.sub(lambda match: names[match[0]], code)

        for index, line in enumerate(statements):
            targets = _VARIABLE.findall(line.target or "")
            wanted = [target for target in targets if target in last_use]
            names.update(dict.fromkeys(targets, "_"))
            for target in wanted:
                chained = len(wanted) == 1 and not line.held and last_use[target] == index + 1
                hint = "state" if line.held else line.layer.rpartition("/")[2].lower()
                names[target] = _CHAIN if chained else identifier(hint, names.values())
            code = line.code if line.target is None else f"{line.target} = {line.code}"
            rows = _tidy(named(code))
            if "self." not in code and line.layer != statements[index - 1].layer:
                rows[0] += f"  # {as_line(line.layer)}"
            yield from (_INDENT * line.depth + row for row in rows)


def _construction(item: tuple[str, nn.Module | Tensor]) -> str:
    name, value = item
    if isinstance(value, nn.Module):
        return f"self.{name} = nn.{value!r}"
    dtype = "" if str(value.dtype) == "torch.float32" else f", dtype={value.dtype}"
    zeros = f"torch.zeros({', '.join(map(str, value.shape))}{dtype})"
    return (
        f"self.{name} = nn.Parameter({zeros})"
        if value.is_floating_point()
        else f'self.register_buffer("{name}", {zeros})'
    )


def _alive(statements: list[Statement]) -> list[Statement]:
    """Without the assignments that nothing reads."""
    read: set[str] = set()
    kept = []
    for line in reversed(statements):
        if line.target is None or line.held or read.intersection(_VARIABLE.findall(line.target)):
            read.update(_VARIABLE.findall(line.code))
            kept.append(line)
    return kept[::-1]


def _inlined(statements: list[Statement]) -> list[Statement]:
    """One line a layer, where it fits: a value that only the next statement reads moves into it."""
    reads = Counter(name for line in statements for name in _VARIABLE.findall(line.code))
    merged: list[Statement] = []
    for line in statements:
        while merged and (last := merged[-1]).target is not None and line.target is not None:
            code = line.code.replace(last.target, f"({last.code})")
            fits = len(_tidy(_VARIABLE.sub(_CHAIN, code))[0]) <= _LONGEST_EXPRESSION
            same_place = (last.layer, last.depth) == (line.layer, line.depth)
            if last.held or reads[last.target] != 1 or code == line.code or not (fits and same_place):
                break
            line = replace(line, code=code)
            merged.pop()
        merged.append(line)
    return merged


def _tidy(code: str) -> list[str]:
    """With no more brackets than it needs."""
    if code.endswith(":"):
        return [code]
    return ast.unparse(ast.parse(code)).split("\n")
