"""Edits that clear what a port keeps from one call to the next."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence

import torch

from portproof.ir.place import Place
from portproof.observe import slots
from portproof.observe.slots import Attribute, Snapshot
from portproof.project.functions import Functions
from portproof.source import reading
from portproof.source.edits import Candidate, Define, Insert

_RESET = '''
def reset(model):
    """Forget the last sample."""
    for module in model.modules():
        if isinstance(module, {}):
            {}
'''


def candidates(functions: Functions, culprits: Sequence[Attribute], start: Snapshot) -> Iterator[Candidate]:
    """At the top of each of the holder's methods that might do it, or in a reset() of the port's."""
    holder = culprits[0].holder
    values = {
        slot.name: start.get(slot) for slot in culprits if slot.holder is holder and slot.kind != "global variable"
    }
    if not values or not all(
        value is None or isinstance(value, int | float | list | torch.Tensor) for value in values.values()
    ):
        return

    def statements(owner: str) -> list[str]:
        return [_cleared(f"{owner}.{name}", value) for name, value in values.items()]

    port = functions.place("build")
    file = reading.read(slots.users_file(holder) or port.file)
    own = [node for node in file.parents if isinstance(node, ast.ClassDef) and node.name == holder.__name__]
    methods = [node for each in own for node in each.body if isinstance(node, ast.FunctionDef)]
    clears = (
        [each for each in methods if "reset" in each.name or "clear" in each.name] if functions.has("reset") else []
    )
    for method in (*clears, *(each for each in methods if each.name == "forward")):
        first = method.body[len(method.body) > 1 and ast.get_docstring(method) is not None]
        yield Candidate((Insert(Place(file.path, first.lineno), "\n".join(statements("self"))),))
    if not functions.has("reset"):
        body = "\n            ".join(statements("module"))
        yield Candidate((Define(port, _RESET.format(holder.__name__, body)),))


def _cleared(target: str, value: object) -> str:
    if isinstance(value, torch.Tensor):
        return f"{target} = torch.full_like({target}, {float(value.flatten()[:1].sum())})"
    return f"{target} = {[] if isinstance(value, list) else value}"
