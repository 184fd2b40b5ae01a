"""A model as a graph of Python expressions, each with its value, and the source code that it stands for."""

import torch
import torch.nn.functional as F


class Term:
    """`code` is a format string over its operands. A weight has no code, and an input is named by its code."""

    def __init__(self, op, code, *operands, value=None, **facts):
        self.op, self.code, self.operands, self.facts = op, code, operands, facts
        names = {f"v{number}": operand.value for number, operand in enumerate(operands)}
        self.value = eval(code.format(*names), {"torch": torch, "F": F, **names}) if value is None else value
        self.shape = tuple(self.value.shape)

    def on(self, *operands):
        return Term(self.op, self.code, *operands, **self.facts)

    def __add__(self, other):
        return Term("add", "{} + {}", self, other)

    def __mul__(self, other):
        return Term("mul", "{} * {}", self, other)

    def __matmul__(self, other):
        return Term("matmul", "{} @ {}", self, other)


def weight(value, **facts):
    return Term("weight", "", value=value.clone(), **facts)


def call(code, *operands):
    """A term that no identity knows."""
    return Term("call", code, *operands)


def terms(*results):
    """Each once, operands first."""
    found = {}

    def visit(term):
        if term not in found:
            for operand in term.operands:
                visit(operand)
            found[term] = None

    for result in results:
        visit(result)
    return list(found)


def replaced(result, swaps):
    """The program with some terms exchanged. A replacement may read terms that are exchanged too."""
    made = {}

    def remade(term):
        if term not in made:
            source = swaps.get(term, term)
            operands = [operand if operand is term else remade(operand) for operand in source.operands]
            made[term] = source if operands == list(source.operands) else source.on(*operands)
        return made[term]

    return remade(result)


def source(result):
    names, built, lines = {}, [], []
    for term in terms(result):
        if term.op == "weight":
            names[term] = f"self.p{len(built)}"
            built.append(f"{names[term]} = nn.Parameter(torch.randn({term.shape}) * 0.3)")
        elif term.op == "input":
            names[term] = "x"
        else:
            names[term] = f"v{len(lines)}"
            lines.append(f"{names[term]} = {term.code.format(*map(names.get, term.operands))}")
    indent = "\n        "
    return f"""import torch
import torch.nn.functional as F
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__(){indent}{indent.join(built)}

    def forward(self, x):{indent}{indent.join(lines)}
        return {names[result]}


def build():
    return Model()


def losses(model, x):
    return {{"fit": (model(x) - 0.5).square().mean()}}
"""
