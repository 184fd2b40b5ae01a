"""Both sides' ways of learning, joined by the weight mapping."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from portproof.checks.updates.dry_steps import DrySteps, ParameterGroup
from portproof.checks.updates.lines import receiver_lines
from portproof.checks.updates.training import Group, Training
from portproof.ir.place import Place
from portproof.report.finding import Finding, Severity
from portproof.report.text import some_of
from portproof_shared.training_probes import cells, pattern

if TYPE_CHECKING:
    from portproof.checks.comparison import Comparison

_FIXES = 3  # that one finding spells out


@dataclass(frozen=True, eq=False)
class GroupPair:
    """The port's weights that are in one group on each side."""

    weights: tuple[str, ...]
    reference: Group
    port: ParameterGroup


@dataclass(frozen=True)
class Sides:
    comparison: Comparison
    reference: Training
    port: DrySteps
    pairs: Mapping[str, tuple[str, ...]]  # without the weights that an earlier finding blames

    def group_pairs(self) -> Iterator[GroupPair]:
        groups_of: dict[str, list[Group]] = {}
        for group in self.reference.groups:
            for other in group.weights:
                groups_of.setdefault(other, []).append(group)
        for port in self.port.groups:
            members: dict[Group, dict[str, None]] = {}
            for name in port.weights:
                for group in (group for other in self.pairs.get(name, ()) for group in groups_of.get(other, ())):
                    members.setdefault(group, {})[name] = None
            yield from (GroupPair(tuple(names), reference, port) for reference, names in members.items())

    def updated_pairs(self) -> Iterator[tuple[str, str]]:
        """(the port's weight, the reference's) wherever both steps gave theirs to an optimizer."""
        for name in self.port.weights:
            yield from ((name, other) for other in self.pairs.get(name, ()) if other in self.reference.weights)

    def is_second(self, name: str) -> bool:
        """Whether this is the second of two biases that the reference keeps as one."""
        return all(link.role == "second" for link in self.comparison.mapping.of_port(name))

    def finding(
        self, cause: str, weights: Iterable[str], message: str, fix: str, severity: Severity = "error", **fields: Any
    ) -> Finding:
        port = tuple(dict.fromkeys(weights))
        reference = tuple(dict.fromkeys(other for name in port for other in self.pairs.get(name, ())))
        fields["where"] = tuple(dict.fromkeys(fields.get("where", ())))
        fields.setdefault("confirmed", True)
        return Finding(cause, severity, "updates", message, fix, port=port, reference=reference, **fields)

    def optimizer_lines(self, group: ParameterGroup) -> tuple[Place, ...]:
        made = self.comparison.build_log.made(group.clock.optimizer)
        return made.places if made and made.places else (self.comparison.port.functions.place("build"),)

    def step_lines(self) -> tuple[Place, ...]:
        """For what a step leaves out: the optimizer's step, else the line that made the optimizer."""
        return tuple(self.port.update_lines) or self.optimizer_lines(self.port.groups[0])

    def backward_lines(self) -> tuple[Place, ...]:
        """Each call of backward(), after the line that made its loss."""
        calls = [place for event in self.port.log.backwards for place in event.places[:1]]
        return tuple(line for call in dict.fromkeys(calls) for line in (*receiver_lines(call), call))

    def in_port_layout(self, name: str, values: Callable[[str], np.ndarray]) -> np.ndarray:
        return self.comparison.mapping.value(name, lambda other: torch.as_tensor(values(other))).numpy()

    def reference_pattern(self, name: str) -> np.ndarray:
        return pattern(name, self.comparison.reference.weights[name].shape)

    def stored_gap(self, name: str, port: np.ndarray, stored: Callable[[str], Sequence[float]]) -> float:
        """The port's array against the few cells that the trace keeps of the reference's."""

        def spread(other: str) -> np.ndarray:
            full = np.full(self.comparison.reference.weights[other].shape, np.nan, dtype=np.float32)
            kept = stored(other)
            full.reshape(-1)[cells(full.size, len(kept))] = kept
            return full

        wanted = self.in_port_layout(name, spread)
        known = ~np.isnan(wanted)
        size = max(float(np.linalg.norm(wanted[known])), float(np.linalg.norm(port[known])), 1e-30)
        return float(np.nan_to_num(np.linalg.norm(port[known] - wanted[known]) / size, nan=1.0))


def folded(findings: Iterable[Finding], key: Callable[[Finding], Any]) -> list[Finding]:
    """One finding for each key: the first, with the others' weights, lines and fixes."""
    groups: dict[Any, list[Finding]] = {}
    for finding in findings:
        groups.setdefault(key(finding), []).append(finding)
    return [_merged(group) for group in groups.values()]


def _merged(group: Sequence[Finding]) -> Finding:
    names: dict[str, list[str]] = {}
    for finding in group:
        names.setdefault(finding.fix, []).extend(finding.port)
    first, *others = names
    fixes = [first, *(f"For {some_of(names[fix])}: {fix}" for fix in others[: _FIXES - 1])]
    rest = [name for fix in others[_FIXES - 1 :] for name in names[fix]]
    return replace(
        group[0],
        port=tuple(dict.fromkeys(name for finding in group for name in finding.port)),
        reference=tuple(dict.fromkeys(name for finding in group for name in finding.reference)),
        where=tuple(dict.fromkeys(place for finding in group for place in finding.where)),
        fix=" ".join(fixes + [f"Likewise for {some_of(rest)}."] * bool(rest)),
    )


def number(value: float) -> str:
    """As one would type it; float32's last digits are dropped."""
    return repr(float(f"{value:.6g}")).replace("e-0", "e-")
