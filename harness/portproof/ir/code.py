"""Operations in words and as PyTorch code."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from portproof.ir.node import Node
from portproof.ir.vocabulary import VIEWS, number_in

MAX_STATEMENTS = 9
_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "pow": "**", "mm": "@", "bmm": "@"}
_OPERATORS |= {"ge": ">=", "gt": ">", "le": "<=", "lt": "<", "eq": "==", "ne": "!="}
_SPELLINGS = {"_softmax": "softmax", "_safe_softmax": "softmax", "_log_softmax": "log_softmax", "cast": "to"}
_SPELLINGS |= {"constant_pad_nd": "pad", "max_pool2d_with_indices": "max_pool2d", "hardtanh": "clamp"}
_SPELLINGS |= {"native_layer_norm": "layer_norm", "native_group_norm": "group_norm", "nll_loss_forward": "nll_loss"}
_FUNCTIONAL = {"pad", "gelu", "silu", "elu", "leaky_relu", "softplus", "mish", "max_pool2d", "avg_pool2d", "mse_loss"}
_UNSAID = {"alpha": 1, "keepdim": False, "half_to_float": False, "step": 1, "sparse_grad": False}


def number(value: float) -> str:
    """Short, and as people write it: 1e-3, 0.05, 127.5."""
    if value and abs(value) < 2e-3:
        mantissa, exponent = f"{value:.4e}".split("e")
        return f"{mantissa.rstrip('0').rstrip('.')}e{int(exponent)}"
    return f"{value:.6g}"


def spelling(node: Node) -> str:
    return _SPELLINGS.get(node.op, node.op).strip("_")


def in_words(nodes: Iterable[Node]) -> str:
    """The operations in order, such as "sub, abs, mean". Views are named only if there is nothing else."""
    nodes = [node for node in nodes if node.op != "layout"]
    names = [spelling(node) for node in [node for node in nodes if node.op not in VIEWS] or nodes]
    shown = [name for name, previous in zip(names, [None, *names], strict=False) if name != previous]
    return ", ".join(shown[:10]) + (", ..." if len(shown) > 10 else "") if shown else "passes the tensor on"


def as_code(nodes: Sequence[Node], describe: Callable[[Node], str]) -> str:
    """Code that computes the last of `nodes`, and what its names stand for. In words, if it is too long to read."""
    names: dict[Node, str] = {}
    inputs: list[Node] = []

    def text(argument: Any) -> str:
        if isinstance(argument, Node):
            if argument not in names and (constant := number_in(argument)) is not None:
                return number(constant)
            if argument not in names:
                inputs.append(argument)
                names[argument] = "xyzuvw"[len(inputs) - 1] if len(inputs) <= 6 else f"x{len(inputs)}"
            return names[argument]
        if isinstance(argument, list | tuple):
            return f"({', '.join(map(text, argument))}{',' * (len(argument) == 1)})"
        return number(argument) if isinstance(argument, float) else repr(argument)

    statements: list[str] = []
    for position, node in enumerate(nodes):
        expression = _expression(node, {key: text(value) for key, value in _stated(node).items()})
        readers = sum(node in later.inputs for later in nodes[position + 1 :])
        if node is nodes[-1]:
            statements.append(expression)
        elif readers == 1 and len(expression) < 48:
            names[node] = f"({expression})" if node.op in (*_OPERATORS, "rsub") else expression
        else:
            names[node] = f"t{len(statements) + 1}"
            statements.append(f"{names[node]} = {expression}")
    if not 0 < len(statements) <= MAX_STATEMENTS:
        return in_words(nodes)
    legend = ", ".join(f"{names[node]} is {describe(node)}" for node in inputs)
    return f"`{'; '.join(statements)}`" + f", where {legend}" * bool(inputs)


def _stated(node: Node) -> dict[str, Any]:
    return {key: value for key, value in node.arguments.items() if value is not None and _UNSAID.get(key, ()) != value}


def _expression(node: Node, arguments: dict[str, str]) -> str:
    values, name = list(arguments.values()), spelling(node)
    if node.op in _OPERATORS and len(values) == 2:
        return f" {_OPERATORS[node.op]} ".join(values)
    if node.op == "rsub":
        return f"{values[1]} - {values[0]}"
    if node.op == "slice":
        start, end = int(arguments.get("start", 0)), int(arguments.get("end", 2**62))
        axis = node.arguments["dim"] % len(node.shape)
        return f"{values[0]}[{':, ' * axis}{start or ''}:{end if end < 2**31 else ''}]"
    listed = [value if position < 2 else f"{key}={value}" for position, (key, value) in enumerate(arguments.items())]
    if name in _FUNCTIONAL or next(iter(arguments), "") != "self":
        return f"{'F' if name in _FUNCTIONAL or node.kind == 'norm' else 'torch'}.{name}({', '.join(listed)})"
    return f"{listed[0]}.{name}({', '.join(listed[1:])})"
