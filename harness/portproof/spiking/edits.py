"""Edits of the port's source that may mend how it counts its steps. Each function gives alternatives."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence

from portproof.checks.init.edits import own_call
from portproof.ir.node import Node
from portproof.source import reading
from portproof.source.edits import Edit, Replace


def bias_once(additions: Sequence[Node], steps: int) -> Iterator[list[Edit]]:
    """By a flag that the function is given, or else spread over the steps."""
    calls = list(dict.fromkeys(filter(None, (own_call(node.origin.places) for node in additions))))
    file = reading.read(calls[0].file) if calls else None
    biases = [
        reading.argument(reading.syntax(at), "bias", 2) or getattr(reading.syntax(at), "right", None) for at in calls
    ]
    if file is None or not all(biases) or any(at.file != file.path for at in calls):
        return
    function = file.function(biases[0])  # type: ignore[arg-type]
    flags = [each.arg for each in function.args.args if each.arg != "self"][1:] if function else []
    for code in (
        *(f"$it if {flag} else None" for flag in flags[-2:]),
        *(f"$it * {flag}" for flag in flags[-1:]),
        f"$it / {steps}",
    ):
        yield [Replace(file.place(bias), code) for bias in biases]


def time_first(reduction: Node, reshape: Node | None) -> Iterator[list[Edit]]:
    """The first two sizes of the reshape change places, and the sum goes over the other axis."""
    split, summed = own_call(reshape.origin.places if reshape else ()), own_call(reduction.origin.places)
    if not split or not summed or split.file != summed.file:
        return
    file = reading.read(split.file)
    sizes, axis = getattr(file.at(split), "args", []), reading.argument(file.at(summed), "dim", 0)
    if len(sizes) > 1 and isinstance(axis, ast.Constant) and axis.value in (0, 1):
        swapped = (Replace(file.place(sizes[at]), file.code(sizes[1 - at]), verbatim=True) for at in (0, 1))
        yield [*swapped, Replace(file.place(axis), str(int(not axis.value)))]


def every_step(outputs: Sequence[Node]) -> Iterator[list[Edit]]:
    """Where one step is picked from a stack of them."""
    picks = [at for node in outputs if node.op == "select" and (at := own_call(node.origin.places))]
    return ([Replace(at, f"$receiver.{name}(0)") for at in picks] for name in ("mean", "sum"))
