"""Turning a graft into edits: the port's expression gives way to the reference's formula, in the port's own names."""

from __future__ import annotations

import ast
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from portproof.diagnose.scopes import Scope, Scopes
from portproof.diagnose.transcript import ATOM, SUM, Axes, Expression, Transcript, Unspeakable
from portproof.errors import UserError
from portproof.ir.node import Node, ancestry
from portproof.ir.place import Place
from portproof.ir.replay import Patches, Replay, ReplayError
from portproof.mapping.diagnosis import Diagnosis
from portproof.mapping.elements import behind_views
from portproof.mapping.layout import Layout
from portproof.mapping.matching import relative_error
from portproof.mapping.sweep import Sweep
from portproof.observe.record.program import Program
from portproof.source import reading, values
from portproof.source.edits import Edit, Insert, Replace

_CLOSE = 1e-4
_GUARDS = ("maximum", "minimum", "clamp", "clamp_min", "clamp_max", "hardtanh", "relu")
# An operation with arguments that the transcript does not expect costs one guess, and must not cost the report.
_NO_CODE = (Unspeakable, ReplayError, LookupError, TypeError, ValueError)


@dataclass(frozen=True)
class _Name:
    """Code that gives one of the port's tensors."""

    code: str
    held: Node | torch.Tensor
    binds: int = ATOM
    needs: tuple[Edit, ...] = ()  # to keep a value whose variable is overwritten


class Transplants:
    def __init__(self, program: Program, sweep: Sweep) -> None:
        self._program, self._sweep, self._alignment = program, sweep, sweep.alignment
        self._graph = sweep.alignment.port.graph

    @functools.cached_property
    def _scopes(self) -> Scopes | None:
        alignment = self._alignment
        try:
            return Scopes(self._program, alignment.pass_name, alignment.inputs, self._graph)
        except UserError:
            return None

    def ways(self, diagnosis: Diagnosis) -> dict[str, list[Edit]]:
        graft, found = diagnosis.graft, {}
        if graft is None or self._scopes is None:
            return {}
        value = self._values(diagnosis.patches)
        wanted = {node: (cut.reference, cut.layout) for node, cut in self._alignment.cuts.items()}
        wanted |= {
            goal.end.inputs[0]: (goal.reference, Layout.of(())) for goal in self._alignment.goals if goal.end.size == 1
        }
        if self._alignment.pass_name == "losses":
            wanted[self._graph.outputs["total"]] = self._alignment.reference.graph.outputs["total"], Layout.of(())
        wanted[graft.ours] = graft.theirs, graft.layout
        for number, (anchor, scope, at, result) in enumerate(self._targets(graft.ours, graft.reader)):
            with contextlib.suppress(*_NO_CODE):
                if graft.template:
                    if (graft.edits and not number) or (not graft.edits and result is graft.ours):
                        edits = self._edits(anchor, scope, at, graft.theirs, None, value, graft.template)
                        found[f"from a template {number}"] = [*graft.edits, *edits]
                elif result in wanted:
                    theirs, layout = wanted[result]
                    axes = _axes(theirs.shape, tuple(value(result).shape), layout)
                    found[f"as the reference {number}"] = self._edits(anchor, scope, at, theirs, axes, value)
        return found

    def term(self, at: Place, theirs: Node) -> Iterator[tuple[list[Edit], str]]:
        """Code for one of the reference's loss terms, to stand at `at` in losses(), and the edits that it needs."""
        last = max(self._graph.live, key=lambda node: (bool(node.origin.places), node.origin.number))
        stack = self._scopes.at.get(last.origin.number, ()) if self._scopes else ()
        later = (self._scopes.at[number] for number in sorted(self._scopes.at, reverse=True)) if self._scopes else ()
        for scope in [each for each in stack or next(filter(None, later), ()) if each.frame.f_code.co_name == "losses"]:
            with contextlib.suppress(*_NO_CODE):
                *first, new = self._edits(last, scope, at, theirs, (), self._values({}), keeps=True)
                yield first, getattr(new, "code", "")

    def _values(self, without: Patches) -> Callable[[Node], torch.Tensor]:
        """The port's tensors, with every fix in force but one."""
        alignment, sweep = self._alignment, self._sweep
        first = min((node.index for node in without if node.index >= 0), default=len(self._graph.nodes) * 9)

        def given(node: Node) -> torch.Tensor | None:
            cut = alignment.cuts.get(node) if node.index < first else None
            return cut.apply(sweep.probe.value(cut.reference)) if cut else sweep.leaves(node)

        return Replay(given, {node: edit for node, edit in alignment.patches.items() if node not in without}).value

    def _targets(self, ours: Node, reader: Node | None) -> Iterator[tuple[Node, Scope, Place, Node]]:
        """Expressions that might be replaced, the smallest first: a node of its call, its scope, and its result."""
        assert self._scopes is not None
        for anchor in (node for node in (reader, ours) if node is not None and node.index >= 0):
            for scope in self._scopes.at.get(anchor.origin.number, ())[:3]:
                file = reading.read(scope.place.file)
                if (call := file.at(scope.place)) is None:
                    continue
                results = self._results(scope, anchor, file.statement(call))
                if anchor is reader:
                    for operand in (each for each in ast.walk(call) if isinstance(each, ast.expr) and each is not call):
                        held = results.get(operand) or scope.tensors.get(file.code(operand))
                        if held is ours and isinstance(getattr(operand, "ctx", ast.Load()), ast.Load):
                            yield anchor, scope, file.place(operand), ours
                else:
                    yield from ((anchor, scope, file.place(e), results[e]) for e in file.around(call) if e in results)
        for node in self._downstream(reader or ours)[:6]:
            for scope in self._scopes.at.get(node.origin.number, ())[:1]:
                yield node, scope, scope.place, node

    def _downstream(self, start: Node) -> list[Node]:
        """The later results of whole calls in the same function, for a formula that takes several statements."""
        reached, last = {start}, {}
        for node in self._graph.live:
            if not reached.isdisjoint(node.inputs):
                reached.add(node)
                last[node.origin.number] = node
        depth = len(start.origin.places)
        return [
            n for n in last.values() if not n.origin.stock and 0 < len(n.origin.places) <= depth and n.kind != "move"
        ]

    def _results(self, scope: Scope, anchor: Node, statement: ast.stmt) -> dict[ast.AST, Node]:
        """The tensor that each expression of a statement gave, in the run of it that holds `anchor`."""
        assert self._scopes is not None
        file, found = reading.read(scope.place.file), {}

        def running(number: int) -> ast.AST | None:
            own = (each.place for each in self._scopes.at.get(number, ()) if each.frame is scope.frame)  # type: ignore[union-attr]
            node = next(map(file.at, own), None)
            return node if node is not None and file.statement(node) is statement else None

        during = {anchor.origin.number: running(anchor.origin.number)}
        for step in (-1, 1):
            seen, number = [during[anchor.origin.number]], anchor.origin.number + step
            # An expression that comes again after another belongs to the next turn of a loop.
            while (node := running(number)) is not None and (node is seen[-1] or node not in seen):
                during[number], number = node, number + step
                seen.append(node)
        for each in self._graph.nodes:
            if each.origin.number in during and not each.is_leaf:
                found[during[each.origin.number]] = each
        return found  # type: ignore[return-value]

    def _names(self, anchor: Node, scope: Scope, at: Place) -> list[_Name]:
        """The plainest first."""
        assert self._scopes is not None
        file = reading.read(at.file)
        whole = file.at(at) or file.tree
        results = self._results(scope, anchor, file.statement(whole))
        names = [_Name(code, held) for code, held in sorted(scope.tensors.items(), key=lambda item: len(item[0]))]
        for node in (each for each in ast.walk(whole) if each in results):
            code = (
                ast.unparse(ast.BinOp(node.target, node.op, node.value))
                if isinstance(node, ast.AugAssign)
                else file.code(node)
            )
            names.append(_Name(code, results[node], ATOM if isinstance(node, ast.Call | ast.Subscript) else SUM - 2))
        names += (_Name(code, held) for code, held in self._scopes.weights(scope))
        for number in range(anchor.origin.number - 1, max(anchor.origin.number - 200, -1), -1):
            for earlier in (each for each in self._scopes.at.get(number, ()) if each.frame is scope.frame):
                for code, held in earlier.tensors.items():
                    if code.isidentifier() and not any(held is name.held for name in names):
                        kept = "shortcut" if "shortcut" not in scope.frame.f_code.co_varnames else f"{code}_before"
                        names.append(_Name(kept, held, needs=(Insert(earlier.place, f"{kept} = {code}"),)))
        return names

    def _edits(
        self,
        anchor: Node,
        scope: Scope,
        at: Place,
        theirs: Node,
        axes: Axes | None,
        value: Callable[[Node], torch.Tensor],
        template: str = "{}",
        keeps: bool = False,
    ) -> list[Edit]:
        """The last of them replaces the expression at `at`. With no `axes`, the result's may be in any order."""
        reference, names = self._alignment.reference, self._names(anchor, scope, at)
        edits: list[Edit] = []
        matched: set[Node] = set()

        def known(node: Node) -> Expression | None:
            expected = self._sweep.probe.value(node)
            for name in names:
                held = name.held
                if (held.size if isinstance(held, Node) else held.numel()) != node.size:
                    continue
                with contextlib.suppress(ReplayError):
                    found = _matching(value(held) if isinstance(held, Node) else held.detach(), expected)
                    if found is not None and _keeps_guard(node, held):
                        edits.extend(name.needs)
                        matched.add(node)
                        return Expression(name.code, found, name.binds)
            return None

        constants = {v: k for k, v in scope.frame.f_globals.items() if k.isupper() and type(v) is float}
        batch = next((node.shape[0] for node in reference.graph.leaves("input") if node.shape), 1)
        taken = (*scope.frame.f_code.co_varnames, *scope.frame.f_globals)
        transcript = Transcript(known, constants, taken, max(batch, 2))
        term = transcript.of(theirs)
        term = term if axes is None else term.arranged(axes)
        written = ancestry([theirs], lambda node: node in matched or node.is_leaf)[0]
        if any(node.kind in ("matmul", "convolution", "norm") and reference.owner.get(node) for node in written):
            raise Unspeakable  # a layer is to be called, and not written out beside its module
        edits += [Insert(at, "\n".join(transcript.statements))] if transcript.statements else []
        unused = [] if keeps or template != "{}" else values.unused(at, " ".join([*transcript.statements, term.code]))
        return [
            *edits,
            *unused,
            Replace(at, template.format(term.code if "{0}" not in template else term.within(ATOM))),
        ]


def _keeps_guard(theirs: Node, ours: Node | torch.Tensor) -> bool:
    """A floor that no probe reaches changes no value, and must be written all the same."""
    is_guard = theirs.op == "detach" or behind_views(theirs).op in _GUARDS
    return (
        not is_guard
        or theirs.op == getattr(ours, "op", "") == "detach"
        or not isinstance(ours, Node)
        or behind_views(ours).op in _GUARDS
    )


def _orders(reference: tuple[int, ...], port: tuple[int, ...]) -> Iterator[tuple[Axes, tuple[int, ...]]]:
    """Each way in which the port's axes may be the reference's, and the permutation that it stands for."""
    busy = [axis for axis, length in enumerate(reference) if length != 1]
    idle = [axis for axis, length in enumerate(reference) if length == 1]
    for order in itertools.islice(itertools.permutations(busy), 120):
        if [reference[axis] for axis in order] == [length for length in port if length != 1]:
            rest, spare = iter(order), iter(idle if len(port) == len(reference) else ())
            yield tuple(next(rest) if length != 1 else next(spare, None) for length in port), (*order, *idle)


def _axes(reference: tuple[int, ...], port: tuple[int, ...], layout: Layout) -> Axes:
    found = [axes for axes, order in _orders(reference, port) if Layout.of(reference, order) == layout]
    return next(iter(found or (axes for axes, _ in _orders(reference, port))), tuple(range(len(reference))))


def _matching(port: torch.Tensor, reference: torch.Tensor) -> Axes | None:
    if (port.is_floating_point(), port.dtype == torch.bool) != (
        reference.is_floating_point(),
        reference.dtype == torch.bool,
    ):
        return None
    for axes, order in _orders(tuple(reference.shape), tuple(port.shape)):
        if relative_error(port, reference.permute(order).reshape(port.shape)) <= _CLOSE:
            return axes
    return None
