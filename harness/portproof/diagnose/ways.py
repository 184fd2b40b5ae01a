"""From the port's nodes to edits of the code that made them.

A mistake can often be mended in several ways: where a value is written, where it is used, or on the built model. Each
function here offers all that might work, by name and best first. A run of the edited port decides.
"""

from __future__ import annotations

import ast
import inspect
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import nn

from portproof.ir.node import Node
from portproof.ir.place import Place
from portproof.source import reading, values
from portproof.source.edits import Define, Edit, Insert, InsertLayer, Remove, RemoveLayer, Replace, SetArgument
from portproof.source.models import once_built, path_code

Ways = Mapping[str, Sequence[Edit]]
WHERE_USED, IN_A_STATEMENT = "where it is used", "in a statement"
_OTHER_NAMES = {
    "eps": "layer_norm_eps",
    "p": "dropout",
    "affine": "elementwise_affine",
    "dim": "axis",
    "num_heads": "nhead",
}
# PyTorch's built-in functions have no signature. After the tensor, these come in this order.
_BUILT_IN = {
    "conv": ["weight", "bias", "stride", "padding", "dilation", "groups"],
    "conv_transpose": ["weight", "bias", "stride", "padding", "output_padding", "groups", "dilation"],
    "avg_pool": ["kernel_size", "stride", "padding", "ceil_mode", "count_include_pad"],
    "max_pool": ["kernel_size", "stride", "padding", "dilation", "ceil_mode"],
    "LSTM": ["hidden_size", "num_layers", "bias", "batch_first"],
    "GRU": ["hidden_size", "num_layers", "bias", "batch_first"],
}


def together(*several: Ways) -> Ways:
    """Each part mended in the same way, or else in its own best one. Nothing, if one part can't be mended."""
    names = dict.fromkeys(name for ways in several for name in ways) if all(several) else {}
    return {name: [edit for ways in several for edit in ways.get(name, next(iter(ways.values())))] for name in names}


def first(ways: Ways, count: int = 1) -> Ways:
    return dict(list(ways.items())[:count])


def named(label: str, ways: Ways, only: str = "") -> Ways:
    """Kept apart from other ways of the same names."""
    return {f"{label}: {name}": edits for name, edits in ways.items() if only in ("", name)}


def call_of(node: Node) -> Place | None:
    """The user's own expression that computed it, which for a module is the call."""
    return next(filter(_is_editable, node.origin.places[:1]), None)


def constructor_of(node: Node) -> Place | None:
    return next(filter(_is_editable, node.origin.built_at[:1]), None)


def _is_editable(place: Place) -> bool:
    return bool(place.span) and not place.library and reading.syntax(place) is not None


def settings_of(node: Node) -> Place | None:
    return constructor_of(node) if node.origin.stock else call_of(node)


def is_method(at: Place) -> bool:
    """x.mean(), as against torch.mean(x) or self.pool(x)."""
    file = reading.read(at.file)
    function = getattr(file.at(at), "func", None)
    is_own = isinstance(function, ast.Attribute) and ast.unparse(function.value).partition(".")[0] not in file.imports
    return is_own and hasattr(torch.Tensor, function.attr) and ast.unparse(function.value) != "self"  # type: ignore[union-attr]


def subject(at: Place) -> str:
    """The part of a call that is the tensor it works on."""
    return "$receiver" if is_method(at) or isinstance(reading.syntax(at), ast.Subscript | ast.Attribute) else "$0"


def _parameters(at: Place) -> list[str]:
    name = reading.called(reading.syntax(at))
    if (family := name.rstrip("d").rstrip("123")) in _BUILT_IN:
        return ["input_size" if family.isupper() else "input", *_BUILT_IN[family]]
    return (_parameters_of(name) or ["input", "dim"] * hasattr(torch, name))[is_method(at) :]


def _parameters_of(name: str) -> list[str]:
    try:
        return list(inspect.signature(getattr(nn, name, None) or getattr(F, name)).parameters)
    except (AttributeError, TypeError, ValueError):
        return []


def argument(at: Place, name: str, code: str | None) -> SetArgument:
    """Under the name and at the position that PyTorch has for it in this call."""
    parameters, other = _parameters(at), _OTHER_NAMES.get(name, "")
    if name == "num_features" and parameters:
        name = "num_channels" if "num_channels" in parameters else parameters[0]
    if (name not in parameters and other in parameters) or reading.argument(reading.syntax(at), other):
        name = other
    return SetArgument(at, name, code, parameters.index(name) if name in parameters else None)


def given(at: Place, name: str) -> ast.expr | None:
    edit = argument(at, name, None)
    return reading.argument(reading.syntax(at), edit.name, edit.position)


def setting(node: Node, **settings: object) -> Ways:
    """Other settings for the call or the module that made a node. Each value is code."""
    return together(*(_setting(node, name, str(code)) for name, code in settings.items())) if settings_of(node) else {}


def _setting(node: Node, name: str, code: str) -> Ways:
    """In the call, or in any call above it through which the value is handed down."""
    stack = node.origin.built_at if node.origin.stock else node.origin.places
    found, edit = dict(literal(node, given(stack[0], name), code)), argument(stack[0], name, code)
    for level, caller in enumerate((*stack[1:], None)):
        file = reading.read(edit.at.file)
        function = file.function(call) if (call := file.at(edit.at)) else None
        parameters = [each.arg for each in function.args.args if each.arg != "self"] if function else []
        passed = reading.argument(call, edit.name, edit.position)
        way = f"{level} calls up" if level else WHERE_USED
        if passed is None and name in parameters:  # the function is given the value, and ignores it
            return {**found, way: [replace(edit, code=name)], f"{way}, as a number": [edit]}
        found[way] = [edit]
        if getattr(passed, "id", "") not in parameters or caller is None or caller.library:
            break
        edit = SetArgument(caller, passed.id, code, parameters.index(passed.id))  # type: ignore[union-attr]
    return found


def literal(node: Node, expression: ast.expr | None, code: str, was: object = None) -> Ways:
    """Another value for an expression in the call that made a node, put where that value is written."""
    at, origin = settings_of(node), node.origin
    stack = origin.built_at if origin.stock else origin.places
    found = at and expression and values.written_at(reading.read(at.file), expression, stack[1:], origin.built_at)
    is_it = found and (was is None or getattr(reading.syntax(found), "value", None) == was)
    return {"where it is written": [Replace(found, code)]} if found and is_it else {}


def attribute(node: Node, name: str, code: str, kind: str = "") -> Ways:
    """For a module that a library builds, or one of several that a line builds. `kind` is its class."""
    statement = f"{{layer}}.{name} = {code}"
    return afterwards(node, statement, f"isinstance(layer, {kind})" if kind else "") if node.origin.stock else {}


def class_of_norm(node: Node) -> str:
    names = {"batch_norm": f"nn.BatchNorm{max(len(node.shape) - 2, 1)}d", "layer_norm": "nn.LayerNorm"}
    return {**names, "group_norm": "nn.GroupNorm"}.get(node.origin.call, "")


def afterwards(node: Node, statements: str, condition: str = "", helper: str = "") -> Ways:
    """Statements on the built model, in which {layer} is the node's module, or each that meets a condition."""
    inside = "".join(f"        {line}\n" for line in statements.replace("{layer}", "layer").splitlines())
    codes = (
        {"on all such layers": f"for layer in {{model}}.modules():\n    if {condition}:\n{inside}"} if condition else {}
    )
    codes["on that layer"] = statements.replace("{layer}", path_code("{model}", node.origin.layer))
    found = {name: once_built(node.origin.built_at, code) for name, code in codes.items()}
    return {name: [*[Define(edits[0].at, helper)] * bool(helper), *edits] for name, edits in found.items() if edits}


def is_listed(at: Place | None) -> bool:
    """Whether a module is constructed as one of a sequence of layers."""
    holder = reading.read(at.file).parents.get(reading.syntax(at)) if at else None
    return isinstance(holder, ast.List) or reading.called(holder) in ("Sequential", "append")


def replaced(node: Node, function: str, module: str = "") -> Ways:
    """Another operation in a node's place. `function` has {} for the tensor."""
    call, built = call_of(node), constructor_of(node) if node.origin.stock else None
    ways: dict[str, Sequence[Edit]] = {}
    if built and module:
        callee = getattr(reading.syntax(built), "func", None)
        # A class that is handed down is called with `inplace`, which not every class takes.
        ways |= literal(node, callee, module[:-2]) if module.endswith("()") and isinstance(callee, ast.Name) else {}
        keeps = given(built, "inplace") and "inplace" in _parameters_of(module[3:].partition("(")[0])
        ways["in its place"] = [
            Replace(built, f"{module[:-1]}, inplace=$inplace)".replace("(, ", "(") if keeps else module)
        ]
    if call and function and not is_listed(built):
        ways["at its call" if ways else "in its place"] = [Replace(call, function.format(subject(call)))]
    return {**ways, **(afterwards(node, f"{{layer}} = {module}") if module and node.origin.stock else {})}


def removed(nodes: Iterable[Node], beside: Node | None = None) -> Ways:
    """Without the calls that made these nodes, or without the one module of the user's that makes them all.

    `beside` is a neighbour: the call is then left out in the function that calls both.
    """
    calls = list({node.origin.number: node for node in nodes}.values())
    if beside and not calls[0].origin.stock:
        return _without(calls[0], max(len(calls[0].origin.places) - len(beside.origin.places), 0), is_module=False)
    each = (
        together(*(_without(node, 0, node.origin.stock) for node in calls if node.origin.stock or len(calls) < 3))
        if calls
        else {}
    )
    is_one_module = calls and len({(node.origin.layer, node.origin.stock) for node in calls}) == 1
    whole = _without(calls[-1], 1, True) if is_one_module and not calls[0].origin.stock else {}
    return {**each, **{f"{name}, whole": edits for name, edits in whole.items()}}


def _without(node: Node, level: int, is_module: bool) -> Ways:
    call = next((place for place in node.origin.places[level : level + 1] if _is_editable(place)), None)
    built = constructor_of(node) if is_module else None
    ways: dict[str, Sequence[Edit]] = {}
    if built and is_listed(built):
        ways["taken out"] = [RemoveLayer(built)]
    elif call and built:
        ways["taken out"] = [Replace(call, "$0"), Remove(built)]
    if call and not is_listed(built):
        ways["not called" if ways else "taken out"] = [Replace(call, subject(call))]
    if built:
        ways["made idle"] = [Replace(built, "nn.Identity()")]
    return {**ways, **(afterwards(node, "{layer} = nn.Identity()") if node.origin.stock else {})}


def inserted(after: Node | None, before: Node | None, function: str, module: str, name: str = "layer") -> Ways:
    """One more operation between two nodes. With no `function`, the module becomes an attribute of this name."""
    listed: dict[str, Sequence[Edit]] = {}
    called: dict[str, Sequence[Edit]] = {}
    for side, node in (("after", after), ("before", before)):
        if node is None or node.op == "result":
            continue
        built = constructor_of(node) if node.origin.stock else None
        if built and module:
            (listed if is_listed(built) else called)[f"beside the layer {side}"] = [
                InsertLayer(built, module, side == "after")
            ]
        for level, place in enumerate(place for place in node.origin.places[:2] if _is_editable(place)):
            at = place if side == "after" else first_operand(place)
            made = _as_attribute(place, name, module) if not function else []
            if at and (function or made):
                code = (function or f"self.{name}({{}})").format("$it")
                called[f"{side} the call {level}"] = [*made, Replace(at, code)]
                if isinstance(variable := reading.syntax(at), ast.Name):
                    called[f"{IN_A_STATEMENT} {level}"] = [
                        *made,
                        Insert(at, f"$it = {code}".replace("$it", variable.id)),
                    ]
    # Code in a function that others call too is the last to change.
    is_deeper = after and before and len(after.origin.places) > len(before.origin.places)
    ranks = ("in", "before", "after", "beside") if is_deeper else ("after", "in", "before", "beside")
    order = sorted(called, key=lambda way: (way.endswith("1"), ranks.index(way.split()[0])))
    return {**listed, **{way: called[way] for way in order}}


def first_operand(call: Place) -> Place | None:
    file = reading.read(call.file)
    node = file.at(call)
    if not isinstance(node, ast.Call):
        return None
    operands = [node.func.value] if is_method(call) else node.args  # type: ignore[attr-defined]
    return file.place(operands[0]) if operands else None


def _as_attribute(call: Place, name: str, module: str) -> list[Edit]:
    """Construct a module in the class whose method holds a call, after the others."""
    file = reading.read(call.file)
    owner = next((each for each in file.around(file.at(call) or file.tree) if isinstance(each, ast.ClassDef)), None)
    methods = [each for each in owner.body if isinstance(each, ast.FunctionDef)] if owner else []
    bodies = [each.body for each in methods if each.name == "__init__"]
    if not bodies or any(getattr(each, "attr", "") == name for method in methods for each in ast.walk(method)):
        return []
    last = next((each for each in reversed(bodies[0]) if isinstance(each, ast.Assign)), bodies[0][0])
    return [Insert(Place(call.file, last.lineno), f"self.{name} = {module}", after=True)]


def moved(node: Node, after: Node, before: Node | None) -> Ways:
    """A module's call, or a function's, taken out and put between two other nodes."""
    call, built = call_of(node), constructor_of(node) if node.origin.stock else None
    if built and is_listed(built):
        module = reading.code(built)
        return together({"": [RemoveLayer(built)]}, inserted(after, before, "", module))
    syntax = reading.syntax(call)
    if not call or not isinstance(syntax, ast.Call):
        return {}
    code = f"{{}}.{reading.called(syntax)}()" if is_method(call) else f"{ast.unparse(syntax.func)}({{}})"
    return together(inserted(after, before, code, ""), {"": [Replace(call, subject(call))]})
