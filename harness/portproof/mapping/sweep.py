"""One sweep of the port from its inputs: pair units, take cut points, and stop at each segment that fails."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Protocol

import torch

from portproof.ir.node import Node
from portproof.ir.replay import Replay, ReplayError
from portproof.ir.vocabulary import VIEWS
from portproof.mapping import layout as layouts
from portproof.mapping.alignment import Alignment, Goal, Leaves
from portproof.mapping.correspondence import Tracer
from portproof.mapping.diagnosis import Diagnosis
from portproof.mapping.elements import behind_views
from portproof.mapping.layout import Layout
from portproof.mapping.linking import Linker
from portproof.mapping.matching import ROUNDING, Cut, Matcher, closest
from portproof.mapping.pairing import Option
from portproof.mapping.probe import Probe
from portproof.mapping.segment import NEAR_MISS, Segment
from portproof.mapping.solving import Memory, Solver
from portproof.mapping.ties import Choice, Ties, unconfirmed, untried
from portproof.mapping.units import Unit

PATIENCE = 7  # layers that may differ in a row and yet cancel, as a bias does in the next batch norm
FIXES_PER_SEGMENT = 4
# Edits that are tried in one pass, and so many more for each unit. A port that needs more is built otherwise.
TRIALS, TRIALS_PER_UNIT = 1000, 20


class Explainer(Protocol):
    def explain(self, segment: Segment) -> Diagnosis:
        """Always says something, if only that the difference is unexplained."""

    def repeat(self, segment: Segment) -> Diagnosis | None:
        """The same diagnosis as for an earlier segment from the same lines, if it holds here."""


@dataclass(frozen=True)
class _Flow:
    """What a tensor inherits from those that it is made of."""

    suspect: Goal | None = None  # the first result upstream that differs and has not cancelled yet
    depth: int = 0  # layers since then
    unexamined: bool = False
    choices: frozenset[Choice] = frozenset()  # pairings that no later value has confirmed


@dataclass
class _Step:
    """What visiting one node changed, so that it can be undone."""

    links: int
    draws: int
    units: list[Unit] = field(default_factory=list)
    resumed: bool = False


class Sweep:
    def __init__(
        self,
        alignment: Alignment,
        probe: Probe,
        tolerance: float = ROUNDING,
        witness: Callable[[], Probe] | None = None,
    ) -> None:
        self.alignment, self.probe, self.tolerance = alignment, probe, tolerance
        self.leaves = Leaves(alignment, probe)
        self.cuts: dict[Node, Cut] = {}
        self._witness = (lambda: Leaves(alignment, witness())) if witness else None
        port, reference = alignment.port.graph, alignment.reference.graph
        self._nodes = [node for node in port.live if node not in port.static]
        self._position = {node: position for position, node in enumerate(self._nodes)}
        self._first_use = {
            leaf: self._position[node]
            for node in reversed(self._nodes)
            for item in node.inputs
            for leaf in port.static.get(item, ())
        }
        theirs = [node for node in reference.live if node not in reference.static and node not in reference.masks]
        self._matcher = Matcher([node for node in theirs if node.op not in VIEWS], probe.value)
        self._replay = Replay(self._given, alignment.patches)
        self._loose: list[Node] = []  # values in the replay that belong to no step: of weights, and of edits
        self._steps: list[_Step] = []
        self._flows: dict[Node, _Flow] = {}
        self._broken: set[Node] = set()
        self._hints: list[Layout] = []
        self._ties = Ties()
        self._solved = Memory()
        self._ending: dict[Node, Unit] = {unit.end: unit for unit in alignment.port.units}
        self._fixes: dict[Node, int] = {}
        self._given_up: set[Node] = set()

    def value(self, node: Node) -> torch.Tensor:
        """Of either side's node; the port's as computed from the last cut points."""
        return self.probe.value(node) if node.side == "reference" and node.index >= 0 else self._replay.value(node)

    def release(self) -> None:
        """Free every value. One that is asked for later is computed again."""
        self._replay.values.clear()
        self.leaves.release()

    def _given(self, node: Node) -> torch.Tensor | None:
        cut = self.cuts.get(node)
        return self.leaves(node) if cut is None else cut.apply(self.probe.value(cut.reference))

    def is_unexamined(self, node: Node) -> bool:
        return self._flow_into(node).unexamined

    def survey(self, limit: int) -> tuple[bool, list[Node]]:
        """Visit the first nodes, explaining nothing: whether all is well so far, and the cut points."""
        while len(self._steps) < min(limit, len(self._nodes)):
            self._visit(None)
        cuts = [node for node in self.cuts if node.kind != "input"]
        is_well = bool(cuts) and not any(flow.suspect or flow.unexamined for flow in self._flows.values())
        self._undo(0)
        return is_well, cuts

    def run(self, goals: Callable[[Sweep], list[Goal]], explainer: Explainer) -> None:
        alignment = self.alignment
        while True:
            failure, met = self._advance(len(self._nodes), explainer), list[Goal]()
            if failure is None:
                wanted = goals(self)
                failure = self._first_failing(wanted)
                if failure is None:
                    break
                met = wanted[: [goal.end for goal in wanted].index(failure[1])]
            if alignment.diagnoses and alignment.trials > TRIALS + TRIALS_PER_UNIT * len(alignment.port.units):
                alignment.is_cut_short = True
                self._apply(failure[0], None)
            elif not self._pair_otherwise(*failure, met):
                self._explain(failure[0], explainer)
        if not alignment.is_paired:
            alignment.pairer.mark_leftovers(alignment.mapping)
            alignment.is_paired, alignment.cuts, alignment.goals = True, self.cuts, wanted
            alignment.unexamined = {node for node, flow in self._flows.items() if flow.unexamined}

    def segment(self, goal: Goal) -> Segment:
        arguments = (goal.end, goal.reference, self._hints, goal.layouts, self.tolerance, self._witness)
        return Segment(self.alignment, self.leaves, self.cuts, *arguments)

    def _advance(self, stop: int, explainer: Explainer | None) -> tuple[Goal, Node] | None:
        """Visit nodes until a suspect has run out of chances to cancel. Returns it, and where that was."""
        while len(self._steps) < stop:
            node = self._nodes[len(self._steps)]
            if (suspect := self._visit(explainer)) is not None:
                return suspect, node
        return None

    def _first_failing(self, goals: list[Goal]) -> tuple[Goal, Node] | None:
        for goal in goals:
            flow = self._flow_into(goal.end)
            if (
                goal.end not in self._given_up
                and not flow.unexamined
                and self.segment(goal).error()[0] > self.tolerance
            ):
                return flow.suspect or goal, goal.end
        return None

    def _flow_into(self, node: Node) -> _Flow:
        flows = [
            self._flows[item] if item in self._flows else self._flow_into(item)
            for item in self.alignment.sources(node)
            if item in self._flows or item.index < 0
        ]
        if len(flows) < 2:
            return flows[0] if flows else _Flow()
        suspects = [flow.suspect for flow in flows if flow.suspect]
        return _Flow(
            min(suspects, key=lambda goal: goal.end.index, default=None),
            max(flow.depth for flow in flows),
            any(flow.unexamined for flow in flows),
            frozenset().union(*(flow.choices for flow in flows)),
        )

    def _visit(self, explainer: Explainer | None) -> Goal | None:
        alignment = self.alignment
        node = self._nodes[len(self._steps)]
        self._steps.append(_Step(len(alignment.mapping.links), len(alignment.draws.links)))
        flow = self._flow_into(node)
        for unit in alignment.port.starting_at.get(node, ()):
            if not alignment.is_paired:
                flow = replace(flow, choices=flow.choices | self._pair(unit))
                if self._returns_to_first_use():
                    return None
            if unit.kind != "random" and any(not option.fits for option in alignment.pairer.partners.get(unit, ())):
                if flow.suspect and not flow.unexamined:
                    self._flows[node] = flow
                    return flow.suspect
                flow = replace(flow, unexamined=True)
        value = self._compute(node)
        cut = None if value is None else self._match(node, value)
        ending = self._ending.get(node)
        goal = self._goal_of(ending) if ending else None
        if cut is None and goal is not None and (flow.unexamined or value is None):
            cut = self._resume(goal)
        elif cut is None and goal is not None and value is not None:
            if flow.suspect is None and explainer and (again := explainer.repeat(self.segment(goal))):
                self._apply(goal, again)
                return None
            cut = self._near_match(goal, value, NEAR_MISS if flow.suspect is None else 10 * ROUNDING)
        if cut is not None:
            self.cuts[node] = cut
            self._replay.values[node] = cut.apply(self.probe.value(cut.reference))
            self._broken.discard(node)
            self._hints = [cut.layout, *(hint for hint in self._hints[:11] if hint != cut.layout)]
            confirms = goal is not None and ending is not None and ending.kind == "linear"
            flow = _Flow(choices=unconfirmed(flow.choices, ending) if confirms else flow.choices)
        elif value is None or node in self._given_up:
            if flow.suspect and not flow.unexamined and node not in self._given_up:
                self._flows[node] = flow
                return flow.suspect
            flow = _Flow(unexamined=True)
        elif goal is not None and ending is not None and not flow.unexamined:
            flow = replace(flow, suspect=flow.suspect or goal, depth=flow.depth + (ending.kind == "linear"))
        self._flows[node] = flow
        return flow.suspect if flow.depth > PATIENCE and not flow.unexamined else None

    def _goal_of(self, unit: Unit) -> Goal | None:
        """The reference's tensor that a unit's result should equal, if there is one."""
        alignment = self.alignment
        anchor = next((each.reference.end for each in alignment.pairer.partners.get(unit, ()) if each.is_anchor), None)
        if anchor is None:
            return None
        is_plain = unit.site.kind == "convolution" and not unit.site.arguments["transposed"]
        if is_plain and unit.end.size > anchor.size == alignment.port.size_once_cropped(unit):
            return None
        return Goal("", unit.end, anchor)

    def _compute(self, node: Node) -> torch.Tensor | None:
        values = self._replay.values
        known = len(values)
        try:
            if self._broken.isdisjoint(self.alignment.sources(node)):
                return self._replay.value(node)
        except ReplayError:
            pass
        finally:
            new = itertools.islice(reversed(values), len(values) - known)
            self._loose += [item for item in new if item not in self._position]
        self._broken.add(node)
        return None

    def _match(self, node: Node, value: torch.Tensor) -> Cut | None:
        if node in self.alignment.port.graph.masks or not value.is_floating_point():
            return None
        if node.kind == "move" and node not in self.alignment.patches:
            bases = [behind_views(item) for item in node.inputs if item.is_float and item.kind != "constant"]
            if node.op in VIEWS or all(base in self.cuts for base in bases):
                return None
        earlier = self.alignment.cuts.get(node)
        if earlier is not None:
            error, layout = closest(value, self.probe.value(earlier.reference), [earlier.layout])
            if error <= ROUNDING / 5:
                return Cut(earlier.reference, layout, tuple(value.shape), error)
        cut = self._matcher.find(value, self._hints)
        sources = [behind_views(item) for item in node.inputs if item not in self.alignment.port.graph.static]
        held = [self.cuts[source].reference for source in sources if source in self.cuts]
        # An operation with no effect on this probe (a tiny epsilon, a product with ones) is not cleared by that.
        return None if cut and cut.reference in held and node not in self.alignment.patches else cut

    def _near_match(self, goal: Goal, value: torch.Tensor, near: float) -> Cut | None:
        error, layout = closest(value, self.probe.value(goal.reference), self._hints, self.tolerance)
        if self.tolerance < error < near:
            error, layout = self.segment(goal).error()
        return Cut(goal.reference, layout, tuple(value.shape), error) if error <= self.tolerance else None

    def _resume(self, goal: Goal) -> Cut | None:
        """After a fault that no edit repairs, go on from the reference's value at the first tensor that fits."""
        node, theirs = goal.end, goal.reference
        if node.size != theirs.size:
            return None
        layout = layouts.likely(theirs.shape, node.shape, self._hints)[0]
        if not self.alignment.is_paired and node not in self.alignment.patches:
            self.alignment.patches[node] = self.segment(goal).graft(theirs, layout, node.shape, node)
            self._steps[-1].resumed = True
        return Cut(theirs, layout, node.shape, float("nan"))

    def _pair(self, unit: Unit) -> set[Choice]:
        alignment = self.alignment
        tracer = Tracer(alignment.port.graph, alignment.reference.graph, self.cuts, self._hints, self.value)
        linker = Linker(alignment.port, alignment.reference, alignment.mapping, tracer)
        self._steps[-1].units.append(unit)
        choices = set()

        def choose(piece: int, options: list[Option]) -> Option:
            option, choice = self._ties.choose(unit, piece, options)
            self._take(unit, option)
            choices.add(choice)
            return option

        solver = Solver(alignment, self.cuts, self._hints, self._known, self._solved)
        for piece in range(len(unit.pieces)):
            holds = self._held_by(unit)
            options = alignment.pairer.options(unit, piece, linker, holds)
            options = options if piece else solver.with_solutions(unit, options, holds)
            if options and ((option := choose(piece, options)).covers_port or option.is_solved):
                break
        for piece in range(len(unit.pieces), 2 * len(unit.pieces) + 1):
            if not (rest := Solver(alignment, self.cuts, self._hints, self._known, self._solved).for_the_rest(unit)):
                break
            choose(piece, rest)
        return choices

    def _known(self, node: Node) -> torch.Tensor | None:
        is_reached = node.side == "reference" or node in self._flows
        return self.value(node) if is_reached else self.leaves(node)

    def _returns_to_first_use(self) -> bool:
        """A weight may be read before any unit pairs it, as a codebook is by a distance. Go back there with it."""
        mapping, here = self.alignment.mapping, len(self._steps) - 1
        new = mapping.links[self._steps[-1].links :]
        late = [link.port.leaf for link in new if mapping.of(link.port.leaf)[0] is link and link.role == "same"]
        start = min((self._first_use.get(leaf, here) for leaf in late), default=here)
        if start < here:
            self._undo(start)
            for link in new:
                mapping.add(link)
                self.leaves.forget(link.port.leaf.name)
        return start < here

    def _held_by(self, unit: Unit) -> Node | None:
        """The reference's tensor that a unit reads, if values have shown it."""
        path = self.alignment.port.data_path(unit)
        held = next((self.cuts[stage].reference for stage in reversed(path) if stage in self.cuts), None)
        for node in (unit.operand, *path[:1]) if held is None else ():
            if node is not None and node.is_float and node not in self._broken and node in self._flows:
                cut = self.cuts.get(node) or self._matcher.find(self.value(node), self._hints)
                held = held or (cut.reference if cut else None)
        return held

    def _take(self, unit: Unit, option: Option) -> None:
        self.alignment.pairer.take(unit, option)
        for link in option.way():
            if any(earlier.is_given for earlier in self.alignment.mapping.of(link.port.leaf)[:1]):
                continue
            (self.alignment.draws if link.port.leaf.kind == "draw" else self.alignment.mapping).add(link)
            self.leaves.forget(link.port.leaf.name)
        self._forget_loose()

    def _forget_loose(self) -> None:
        for node in self._loose:
            self._replay.values.pop(node, None)
        self._loose.clear()

    def _undo(self, position: int) -> None:
        alignment = self.alignment
        while len(self._steps) > position:
            step = self._steps.pop()
            node = self._nodes[len(self._steps)]
            for table in (self._replay.values, self.cuts, self._flows):
                table.pop(node, None)
            self._broken.discard(node)
            if step.resumed:
                del alignment.patches[node]
            for unit in step.units:
                alignment.pairer.release(unit)
                self._ties.forget(unit)
            for link in alignment.mapping.truncate(step.links):
                self.leaves.forget(link.port.leaf.name)
            alignment.draws.truncate(step.draws)
        self._loose = [node for node in self._replay.values if node not in self._flows]
        self._forget_loose()

    def _pair_otherwise(self, suspect: Goal, noticed: Node, met: list[Goal]) -> bool:
        """Tied units all match until they merge. Try their other pairings, of those that keep the `met` goals."""
        flow = self._flows.get(suspect.end) or self._flows.get(noticed) or self._flow_into(noticed)
        choices = self._ties.open_for(flow.choices)
        if not choices or self._fixes.get(suspect.end, 0) > 1:
            return False
        stop, start = len(self._steps), min(self._position[choice.unit.site] for choice in choices)

        origin = suspect.end.origin

        def clears() -> bool:
            self.alignment.trials += 5 * bool(self.alignment.diagnoses)
            self._undo(start)
            is_clear = self._clears(suspect, stop)
            return is_clear and (suspect.end in self._position or self._first_failing(met) is None)

        if self._ties.settle(choices, clears, (origin.built_at[:1], origin.places[:1], origin.call)):
            self._withdraw(start)
            return True
        self.alignment.undecided += untried(choices)
        self._undo(start)
        while len(self._steps) < stop:
            self._visit(None)
        return False

    def _withdraw(self, start: int) -> None:
        """What was diagnosed under another pairing has to be found again."""
        alignment = self.alignment
        stale = {
            each: each.end for each in alignment.diagnoses if each.end and self._position.get(each.end, start) >= start
        }
        if stale:
            self._undo(start)
        for diagnosis, end in stale.items():
            alignment.diagnoses.remove(diagnosis)
            self._fixes.pop(end, None)
            self._given_up.discard(end)
            for node in diagnosis.patches:
                alignment.patches.pop(node, None)
                self._undo(self._position.get(node, start))

    def _clears(self, suspect: Goal, stop: int) -> bool:
        if suspect.end not in self._position:
            return self._advance(stop, None) is None and self.segment(suspect).error()[0] <= self.tolerance
        position = self._position[suspect.end]
        # The norm after a layer may be the first tensor that can agree.
        while len(self._steps) < min(position + 24, stop):
            self._visit(None)
            node = self._nodes[len(self._steps) - 1]
            if len(self._steps) > position and node in self.cuts and self._follows(node, suspect.end):
                return self.cuts[node].error <= self.tolerance
        return False

    def _follows(self, node: Node, earlier: Node) -> bool:
        flow = self._flow_into(node)
        return node is earlier or (flow.suspect is not None and flow.suspect.end is earlier)

    def _explain(self, suspect: Goal, explainer: Explainer) -> None:
        if suspect.end in self._position:
            self._undo(self._position[suspect.end] + 1)
        if self._fixes.get(suspect.end, 0) >= FIXES_PER_SEGMENT:
            self._apply(suspect, None)
            return
        diagnosis = explainer.explain(self.segment(suspect))
        if not diagnosis.patches and diagnosis.cause == "unexplained" and suspect.end in self._ending:
            # Results of different sizes may be cropped or picked from later, so the next layer decides.
            self._undo(self._position[suspect.end])
            del self._ending[suspect.end]
        else:
            self._apply(suspect, diagnosis)

    def _apply(self, suspect: Goal, diagnosis: Diagnosis | None) -> None:
        """The fix stays in force, so that what merely follows from this fault is not reported again."""
        self._fixes[suspect.end] = self._fixes.get(suspect.end, 0) + 1
        patches = diagnosis.patches if diagnosis else {}
        if diagnosis is not None:
            self.alignment.diagnoses.append(replace(diagnosis, end=suspect.end))
        if not patches:
            self._given_up.add(suspect.end)
        touched = [*patches, suspect.end]
        if any(node not in self._position for node in touched):
            touched += self.segment(suspect).port
        start = min((self._position[node] for node in touched if node in self._position), default=len(self._steps))
        self._undo(start)
        self.alignment.patches.update(patches)
        self._solved.found.clear()
