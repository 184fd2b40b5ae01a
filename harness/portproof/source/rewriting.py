"""Applying edits with LibCST, so that comments, quotes and line ends survive."""

from __future__ import annotations

import ast
import functools
import json
import re
import textwrap
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import libcst as cst
from libcst.metadata import MetadataWrapper, ParentNodeProvider, PositionProvider

from portproof.ir.place import Place
from portproof.source import edits as e
from portproof.source import reading
from portproof.source.edits import Edit, EditError
from portproof.source.lists import items_of, with_item, without

_MODULES = {"torch": "torch", "nn": "torch.nn", "F": "torch.nn.functional", "np": "numpy", "math": "math"}
_STATEMENTS = (cst.SimpleStatementLine, cst.BaseCompoundStatement)
_TIGHT = cst.AssignEqual(cst.SimpleWhitespace(""), cst.SimpleWhitespace(""))


def rewritten(text: str, edits: Sequence[Edit]) -> str:
    """One file's text with these edits, all of which refer to `text` as it is. Raises EditError."""
    try:
        rewriter = _Rewriter(text)
        for edit in {repr(edit): edit for edit in edits}.values():  # places on one line are equal, but not alike
            rewriter.plan(edit)
        result = rewriter.module.visit(rewriter).code
        ast.parse(result)
    except (cst.ParserSyntaxError, cst.CSTValidationError, SyntaxError) as problem:
        raise EditError(str(problem)) from problem
    return result


@functools.lru_cache(maxsize=8)
def _parsed(text: str) -> tuple[cst.Module, Any, Any]:
    wrapper = MetadataWrapper(cst.parse_module(text), unsafe_skip_copy=True)
    return wrapper.module, wrapper.resolve(PositionProvider), wrapper.resolve(ParentNodeProvider)


class _Rewriter(cst.CSTTransformer):
    def __init__(self, text: str) -> None:
        self.module, self.ranges, self.parents = _parsed(text)
        self.file = reading.parsed("", text)
        self.changes: dict[cst.CSTNode, list[Callable[[Any], Any]]] = defaultdict(list)
        self.beside: dict[cst.CSTNode, tuple[list[Any], list[Any]]] = defaultdict(lambda: ([], []))
        self.removed: set[cst.CSTNode] = set()
        self.on_the_way: set[cst.CSTNode] = set()
        self.imports: dict[str, None] = {}

    def on_visit(self, node: cst.CSTNode) -> bool:
        return node in self.on_the_way

    def on_leave(self, original_node: Any, updated_node: Any) -> Any:
        for change in self.changes.get(original_node, ()):
            updated_node = change(updated_node)
        if isinstance(original_node, cst.Module):
            return self._with_imports(updated_node)
        if original_node in self.on_the_way and self._is_idle(updated_node) and not self._is_idle(original_node):
            self.removed.add(original_node)
        if original_node not in self.beside and original_node not in self.removed:
            return updated_node
        before, after = self.beside[original_node]
        if original_node in self.removed:
            return cst.FlattenSentinel([*before, *after])
        if before and isinstance(before[0], cst.SimpleStatementLine):  # a paragraph's blank line stays above it
            lines = updated_node.leading_lines
            blank = next((number for number, line in enumerate(lines) if line.comment), len(lines))
            before = [before[0].with_changes(leading_lines=[*lines[:blank], *before[0].leading_lines]), *before[1:]]
            updated_node = updated_node.with_changes(leading_lines=lines[blank:])
        return cst.FlattenSentinel([*before, updated_node, *after])

    def _is_idle(self, node: Any) -> bool:
        """x = x, which is what is left of a statement whose call is taken out."""
        first = node.body[0] if isinstance(node, cst.SimpleStatementLine) and len(node.body) == 1 else None
        return isinstance(first, cst.Assign) and [self._code(each.target) for each in first.targets] == [
            self._code(first.value)
        ]

    def plan(self, edit: Edit) -> None:
        match edit:
            case e.SetArgument():
                self._change(self._expression(edit.at), functools.partial(self._with_argument, edit))
            case e.Replace():
                self._replace(self._expression(edit.at), edit.code, edit.verbatim)
            case e.Insert():
                code = self._filled(edit.code, self._expression(edit.at) if "$" in edit.code else None)
                self.beside[self._statement(edit.at, edit.outside)][edit.after].extend(self._statements(code))
            case e.Remove():
                self.removed.add(self._statement(edit.at))
            case e.Move():
                self.removed.add(moved := self._statement(edit.at))
                comments = [line for line in moved.leading_lines if line.comment]
                moved = moved.with_changes(leading_lines=comments)
                self.beside[self._statement(edit.to, edit.outside)][edit.after].append(moved)
            case e.InsertLayer() | e.RemoveLayer():
                self._among_layers(edit)
            case e.Define():
                self._define(edit)

    def _around(self, node: cst.CSTNode) -> list[Any]:
        path = [node]
        while path[-1] in self.parents:
            path.append(self.parents[path[-1]])
        self.on_the_way.update(path)
        return path

    def _change(self, node: cst.CSTNode, change: Callable[[Any], Any]) -> None:
        self._around(node)
        self.changes[node].append(change)

    def _node(self, syntax: Any) -> Any:
        """LibCST's node for one of Python's own, which counts columns in bytes."""
        if syntax is None:
            raise EditError("there is no code at that place")
        line, column, end_line, end_column = reading.span_of(syntax)
        start = line, len(self.file.lines[line - 1][:column].decode())
        end = end_line, len(self.file.lines[end_line - 1][:end_column].decode())
        is_expression = isinstance(syntax, ast.expr)
        kinds = cst.BaseExpression if is_expression else (cst.BaseSmallStatement, cst.BaseCompoundStatement)
        inside = [
            ((at.start.line, at.start.column), (-at.end.line, -at.end.column), number, node)
            for number, (node, at) in enumerate(self.ranges.items())
            if line <= at.start.line <= end_line and isinstance(node, kinds)
            if start <= (at.start.line, at.start.column) and (not is_expression or (at.end.line, at.end.column) <= end)
        ]
        if not inside:
            raise EditError("there is no code at that place")
        return min(inside)[-1]

    def _expression(self, at: Place) -> Any:
        syntax = self.file.at(at)
        if isinstance(syntax, ast.stmt) and not (isinstance(syntax, ast.AugAssign) and at.span):
            syntax = getattr(syntax, "value", None)
        return self._node(syntax)

    def _statement(self, at: Place, outside: int = 0) -> Any:
        syntax = self.file.at(at)
        path = self._around(self._node(syntax and self.file.statement(syntax)))
        is_shared = isinstance(path[0], cst.BaseSmallStatement) and len(path[1].body) > 1
        # An `elif` is a statement too, but stands in no block.
        blocks = (cst.IndentedBlock, cst.Module)
        holders = [node for node in path if isinstance(node, _STATEMENTS) and isinstance(self.parents[node], blocks)]
        if is_shared or isinstance(path[1], cst.SimpleStatementSuite) or outside >= len(holders):
            raise EditError("the statement has no line of its own")
        return holders[outside]

    def _code(self, node: cst.CSTNode) -> str:
        return self.module.code_for_node(node)

    def _parse(self, code: str) -> Any:
        node = cst.parse_expression(f"({code})", self.module.config_for_parsing)
        keeps = isinstance(node, cst.GeneratorExp) and len(node.lpar) == 1
        return node if keeps else node.with_changes(lpar=node.lpar[1:], rpar=node.rpar[:-1])

    def _statements(self, code: str) -> list[Any]:
        """With the file's own indentation and line ends, which LibCST supplies as it writes."""
        return list(cst.parse_module(textwrap.dedent(code).strip() + "\n").body)

    def _filled(self, code: str, node: Any) -> str:
        """A template's code in the file's names, with its parts filled in."""
        code = re.sub(rf"(?<![\w.$])({'|'.join(_MODULES)})(?=\.[A-Za-z_])", lambda found: self._name(found[1]), code)
        parts = self._parts(node) if "$" in code else {}

        def part(found: re.Match[str]) -> str:
            if found[1] not in parts:
                raise EditError(f"the code has no {found[0]}")
            text = parts[found[1]]
            before, after = (re.sub(r"\$\w+", "_", side) for side in (code[: found.start()], code[found.end() :]))
            is_plain = found[1] == "args" or _same(f"{before}{text}{after}", f"{before}({text}){after}")
            return text if is_plain else f"({text})"

        return re.sub(r"\$(\w+)", part, code)

    def _parts(self, node: Any) -> dict[str, str]:
        parts: dict[str, Any] = {"it": node}
        if isinstance(node, cst.Call):
            parts = {arg.keyword.value: arg.value for arg in node.args if arg.keyword} | parts
            parts |= {str(n): arg.value for n, arg in enumerate(node.args) if not arg.keyword and not arg.star}
            parts |= {"callee": node.func, "receiver": getattr(node.func, "value", None)}
        elif isinstance(node, cst.BinaryOperation):
            parts |= {"0": node.left, "1": node.right}
        elif isinstance(node, cst.UnaryOperation):
            parts["0"] = node.expression
        elif isinstance(node, cst.Subscript | cst.Attribute):
            parts["receiver"] = node.value
        texts = {name: self._code(part) for name, part in parts.items() if isinstance(part, cst.CSTNode)}
        if isinstance(node, cst.Call):
            texts["args"] = self._code(node.with_changes(func=cst.Name("f"), lpar=(), rpar=()))[2:-1]
        return texts

    def _name(self, usual: str) -> str:
        """What the file calls a module, by the longest name that it has imported."""
        wanted = _MODULES[usual]
        known = [(path, name) for name, path in self.file.imports.items() if f"{wanted}.".startswith(f"{path}.")]
        root = wanted.partition(".")[0]
        if not known:
            self.imports["import numpy as np" if usual == "np" else f"import {root}"] = None
            return usual if usual == "np" else wanted
        path, name = max(known)
        return name + wanted[len(path) :]

    def _with_imports(self, module: cst.Module) -> cst.Module:
        body = list(module.body)
        starts = [self._code(statement).lstrip() for statement in body] if self.imports else []
        first = next((n for n, start in enumerate(starts) if not start.startswith(('"', "'", "from __future__"))), 0)
        added = [statement for line in self.imports for statement in self._statements(line)]
        if added:
            added[0] = added[0].with_changes(leading_lines=body[first].leading_lines)
            body[first : first + 1] = [*added, body[first].with_changes(leading_lines=())]
        return module.with_changes(body=body)

    def _replace(self, old: Any, code: str, verbatim: bool = False) -> None:
        def change(node: Any) -> Any:
            if isinstance(node, cst.AugAssign):
                value = self._filled(f"$0 {self._code(node.operator).strip()[:-1]} $1", _pair(node.target, node.value))
                new = code if verbatim else self._filled(code, self._parse(value))
                return cst.Assign([cst.AssignTarget(node.target)], self._parse(new))
            if isinstance(old, cst.AugAssign):
                return node.with_changes(value=self._parse(self._filled(code, node.value)))
            bare = node if isinstance(node, cst.GeneratorExp) else node.with_changes(lpar=(), rpar=())
            text = code if verbatim else self._filled(code, bare)
            holder = next(each for each in self._around(old)[1:] if not isinstance(each, cst.ComparisonTarget))
            if not isinstance(holder, cst.BaseExpression):
                is_broken = "\n" in text and not _same(text, f"({text})")
                return self._parse(f"({text})" if is_broken and not isinstance(holder, cst.Arg) else text)
            around = self._code(holder.deep_replace(old, cst.Name("__here__")))  # type: ignore[arg-type]
            is_plain = _same(*(f"({around.replace('__here__', each)})" for each in (text, f"({text})")))
            return self._parse(text if is_plain else f"({text})")

        self._change(old, change)

    def _with_argument(self, edit: e.SetArgument, call: Any) -> Any:
        if isinstance(call, cst.Dict):
            return self._with_entry(edit, call)
        if not isinstance(call, cst.Call):
            raise EditError("there is no call at that place")
        args = list(call.args)
        at = next((n for n, arg in enumerate(args) if arg.keyword and arg.keyword.value == edit.name), None)
        if at is None and edit.position is not None and edit.position < len(args):
            at = None if any(arg.keyword or arg.star for arg in args[: edit.position + 1]) else edit.position
        if edit.code is None:
            if at is not None and not args[at].keyword and any(not arg.keyword for arg in args[at + 1 :]):
                raise EditError("later arguments depend on its position")
            return call if at is None else without(call, at)
        value = self._parse(self._filled(edit.code, call))
        if at is None:
            return with_item(call, len(args), cst.Arg(value, cst.Name(edit.name), _TIGHT))
        return call.with_changes(args=[*args[:at], args[at].with_changes(value=value), *args[at + 1 :]])

    def _with_entry(self, edit: e.SetArgument, table: Any) -> Any:
        keys = [getattr(getattr(each, "key", None), "evaluated_value", None) for each in table.elements]
        at = keys.index(edit.name) if edit.name in keys else len(keys)
        table = without(table, at) if at < len(keys) else table
        if edit.code is None:
            return table
        return with_item(
            table, at, cst.DictElement(self._parse(json.dumps(edit.name)), self._parse(self._filled(edit.code, table)))
        )

    def _among_layers(self, edit: e.InsertLayer | e.RemoveLayer) -> None:
        layer = self._expression(edit.at)
        item, holder = self._around(layer)[1:3]
        name = self._code(holder.func).rpartition(".")[2] if isinstance(holder, cst.Call) else ""
        if name == "append" and isinstance(self.parents[holder], cst.Expr):
            if isinstance(edit, e.RemoveLayer):
                return self.plan(e.Remove(edit.at))
            return self.plan(e.Insert(edit.at, f"{self._code(holder.func)}({edit.code})", edit.after))
        if not isinstance(holder, cst.List) and name != "Sequential":
            if isinstance(edit, e.RemoveLayer):
                return self._replace(layer, "nn.Identity()")
            return self._replace(layer, f"nn.Sequential({', '.join([edit.code, '$it'][:: -1 if edit.after else 1])})")
        current: list[Any] = []  # the item, once the edits inside it are made
        self._change(item, lambda node: current.append(node) or node)  # type: ignore[func-returns-value]

        def change(node: Any) -> Any:
            items = items_of(node)
            at = next((n for n, each in enumerate(items) if each.value is current[0].value), None)
            if at is None:
                raise EditError("another edit has removed the layer")
            if isinstance(edit, e.RemoveLayer):
                return without(node, at)
            new = type(item)(self._parse(self._filled(edit.code, items[at].value)))
            return with_item(node, at + edit.after, new)

        return self._change(holder, change)

    def _define(self, edit: e.Define) -> None:
        code = self._filled(textwrap.dedent(edit.code).strip(), None)
        new = ast.parse(code).body[0]
        for old in self.file.tree.body:
            if getattr(old, "name", None) == getattr(new, "name", ""):
                if ast.dump(old) != ast.dump(new):
                    raise EditError("the file has something else of that name")
                return
        first = self._around(self._node(self.file.at(edit.at)))[-2]
        gap = [cst.EmptyLine()] * 2
        helper = self._statements(code)[0].with_changes(leading_lines=gap)
        # Of several users, the first gets it.
        for other in (node for node in self.module.body if node in self.beside and node is not first):
            if held := [each for each in self.beside[other][0] if helper.deep_equals(each)]:
                if self.module.body.index(other) < self.module.body.index(first):
                    return
                self.beside[other][0].remove(held[0])
        if not any(helper.deep_equals(each) for each in self.beside[first][0]):
            self.beside[first][0].append(helper)
        self._change(first, lambda node: node if node.leading_lines else node.with_changes(leading_lines=gap))


def _pair(left: Any, right: Any) -> cst.BinaryOperation:
    return cst.BinaryOperation(left, cst.Add(), right)


def _same(first: str, second: str) -> bool:
    """Whether two texts are the same program, so that the parentheses of one are needless."""
    try:
        return ast.dump(ast.parse(textwrap.dedent(first))) == ast.dump(ast.parse(textwrap.dedent(second)))
    except SyntaxError:
        return False
