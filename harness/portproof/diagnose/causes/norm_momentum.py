"""norm-momentum: the running statistics that a training pass leaves behind."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from portproof.diagnose import ways
from portproof.ir.code import number
from portproof.ir.node import Node, ancestry
from portproof.ir.replay import Replay, ReplayError
from portproof.ir.vocabulary import number_in
from portproof.mapping.diagnosis import Diagnosis
from portproof.mapping.matching import magnitude
from portproof.mapping.sweep import Sweep
from portproof.mapping.units import Unit

_TOLERANCE = 2e-3  # of the change; the stored value itself is rounded to float32


def differences(sweep: Sweep, names: Sequence[str]) -> Iterator[tuple[str, Diagnosis]]:
    """For those of the port's weights that are a norm's stored means and variances."""
    alignment = sweep.alignment
    norms = {alignment.port.name(unit): unit for unit in reversed(alignment.port.units) if unit.kind == "affine"}
    for name in names:
        links = [link for link in alignment.mapping.of_port(name) if link.role == "same"]
        ours = alignment.port.graph.updated.get(name)
        theirs = alignment.reference.graph.updated.get(links[0].reference.leaf.name) if links else None
        unit = norms.get(alignment.port.weights[name].layer) or (Unit("affine", ours, None, ours) if ours else None)
        if not links or (ours is None and theirs is None) or unit is None or (ours and sweep.is_unexamined(ours)):
            continue
        try:
            yield from ((name, each) for each in _Update(sweep, name, ours, theirs, unit).compare())
        except ReplayError:
            continue  # an earlier fault changed the shape, and is reported


class _Update:
    def __init__(self, sweep: Sweep, name: str, ours: Node | None, theirs: Node | None, unit: Unit) -> None:
        self.sweep, self.ours, self.theirs, self.unit = sweep, ours, theirs, unit
        updated = sweep.alignment.reference.graph.updated
        self.old = sweep.leaves.weight(name)
        self.expected = sweep.alignment.mapping.value(
            name, lambda key: sweep.probe.value(updated[key]) if key in updated else sweep.probe.weight(key)
        )
        self.steps = self._own_steps(ours, "port")

    def _own_steps(self, node: Node | None, side: str) -> list[Node]:
        graph = getattr(self.sweep.alignment, side).graph
        return ancestry([node] if node else [], lambda item: item.is_leaf or bool(graph.consumers.get(item)))[0]

    def error(self, momentum: float | None = None, biased: bool = False) -> float:
        patches = {}
        for node in self.steps:
            if node.op == "running_statistic":
                patches[node] = node.changed(
                    momentum=momentum or node.arguments["momentum"], correction=int(not biased)
                )
        replay = Replay(lambda node: None if node in self.steps else self.sweep.value(node), patches)
        value = self.old if self.ours is None else replay.value(self.ours)
        floor = 1e-6 * magnitude(self.old) / _TOLERANCE
        return magnitude(value - self.expected) / (magnitude(self.expected - self.old) + floor)

    def compare(self) -> Iterator[Diagnosis]:
        before = self.error()
        if before <= _TOLERANCE:
            return
        stock = next((node for node in self.steps if node.op == "running_statistic"), None)
        momentum = None
        if self.error(biased=True) > _TOLERANCE and stock is not None:
            fitting = (m for m in self._constants() if min(self.error(m), self.error(m, biased=True)) <= _TOLERANCE)
            momentum = next(fitting, None)
        if momentum is not None and stock is not None:
            does = [f"moves {number(m)} of the way to each batch" for m in (stock.arguments["momentum"], momentum)]
            fix = f"Use momentum={number(momentum)}: PyTorch's momentum is 1 minus TensorFlow's."
            after = min(self.error(momentum), self.error(momentum, biased=True))
            problem, site, code = (
                "The running statistics move at another rate in {layers}.",
                self.unit.site,
                number(momentum),
            )
            own = {
                **ways.setting(site, momentum=code),
                **ways.attribute(site, "momentum", code, ways.class_of_norm(site)),
            }
            yield replace(self._diagnosis("norm-momentum", problem, fix, does, before, after), confirmed=True, ways=own)
        elif self.error(biased=True) > _TOLERANCE:
            yield self._by_ratio(before)

    def _constants(self) -> list[float]:
        found = [
            number_in(argument)
            for node in self._own_steps(self.theirs, "reference")
            for argument in node.arguments.values()
        ]
        return [
            float(f"{each:.5g}")
            for value in dict.fromkeys(found)
            if value and 0 < value < 1
            for each in (value, 1 - value)
        ]

    def _by_ratio(self, before: float) -> Diagnosis:
        if self.ours is None or self.theirs is None:
            does = ["leaves its running statistics alone", "updates its running statistics"][
                :: 1 if self.ours is None else -1
            ]
            fix = (
                "Use track_running_stats=True, in training mode."
                if self.ours is None
                else "Call .eval() on the layer in train()."
            )
            return self._diagnosis(
                "mode", "Only one side updates the running statistics of {layers} in training.", fix, does, before, None
            )
        moved, wanted = self.sweep.value(self.ours) - self.old, self.expected - self.old
        ratio = float(torch.dot(moved.flatten(), wanted.flatten()) / moved.square().sum())
        after = magnitude(moved * ratio - wanted) / magnitude(wanted)
        does = ["moves them towards each batch", f"moves them {number(round(ratio, 4))} times as far"]
        if after <= 10 * _TOLERANCE:
            fix = f"Multiply the weight of the new batch by {number(round(ratio, 4))}."
            return self._diagnosis(
                "norm-momentum", "The running statistics move at another rate in {layers}.", fix, does, before, None
            )
        problem = "The running statistics of {layers} are updated by another rule than the reference's."
        return self._diagnosis(
            "norm-statistic", problem, "Store the statistics that the reference stores.", ["", ""], before, None
        )

    def _diagnosis(
        self, cause: str, problem: str, fix: str, does: list[str], before: float, after: float | None
    ) -> Diagnosis:
        theirs = tuple(option.reference.site for option in self.sweep.alignment.pairer.partners.get(self.unit, ()))
        return Diagnosis(
            cause,
            problem,
            fix,
            does[0],
            does[1],
            (self.unit.site,),
            theirs,
            error=before,
            error_after_fix=after,
            group=fix,
        )
