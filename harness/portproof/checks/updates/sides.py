"""Both sides' ways of learning, joined by the weight mapping."""

from __future__ import annotations

import functools
import linecache
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from portproof.checks.updates.lines import receiver_lines
from portproof.checks.updates.trainer import TorchTrainer
from portproof.checks.updates.training import Group, Measured, PortGroup, Training, batch_of, port_groups
from portproof.checks.updates.watch import WriteWatch
from portproof.ir.place import Place
from portproof.ir.reference import WeightSet
from portproof.ledger.entry import Key
from portproof.ledger.ledger import Obligation
from portproof.observe.hooks import hook_lines
from portproof.report.finding import MODEL_CHECKS, Finding, Severity
from portproof.report.text import some_of
from portproof_shared import experiments
from portproof_shared.training_probes import Arrays, pattern, positions, thinned

if TYPE_CHECKING:
    from portproof.checks.comparison import Comparison

CHECK = "updates"
# A weight with no counterpart gets a gradient too small to count in a joint norm.
_NEGLIGIBLE = 1e-3
_FIXES = 3  # that one finding spells out


@dataclass(frozen=True, eq=False)
class GroupPair:
    """The port's weights that are in one group on each side."""

    weights: tuple[str, ...]
    reference: Group
    port: PortGroup


class SampledElements:
    """Which elements of the port's weights are those that the reference's samples hold."""

    def __init__(self, comparison: Comparison, names: Iterable[str], most: int = Measured.most) -> None:
        shapes = {name: weight.shape for name, weight in comparison.reference.weights.items()}
        kept = {name: thinned(positions(int(np.prod(shape))), most) for name, shape in shapes.items()}
        self._sizes = {name: len(each) for name, each in kept.items()}
        starts = dict(zip(shapes, np.cumsum([0, *self._sizes.values()]), strict=False))
        self.positions: dict[str, np.ndarray] = {}
        self._sources: dict[str, np.ndarray] = {}

        def labelled(name: str, label: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
            def spread(other: str) -> torch.Tensor:
                full = np.full(shapes[other], np.nan, dtype=np.float32)
                full.reshape(-1)[kept[other]] = label(starts[other] + np.arange(self._sizes[other]))
                return torch.as_tensor(full)

            return comparison.mapping.value(name, spread).numpy().reshape(-1)

        for name in names:
            labels = labelled(name, lambda index: index)
            found = np.flatnonzero(np.isfinite(labels))
            # Only an element that is one of the reference's, perhaps shifted, has the same gradient.
            halves = (labels[found] - labelled(name, lambda index: -index - 1)[found] - 1) / 2
            is_same = (halves == np.round(halves)) & (halves >= 0) & (halves < sum(self._sizes.values()))
            is_same &= labelled(name, lambda index: index + 1)[found] == labels[found] + 1
            if is_same.any():
                self.positions[name], self._sources[name] = found[is_same], halves[is_same].astype(int)

    def in_port_layout(self, samples: Arrays) -> Arrays:
        """For the port's weights whose every source is among the samples."""
        parts = [samples.get(name, np.full(size, np.inf)) for name, size in self._sizes.items()]
        known = np.concatenate([np.full(size, name in samples) for name, size in self._sizes.items()])
        whole = np.concatenate(parts)
        return {name: whole[sources] for name, sources in self._sources.items() if known[sources].all()}


class Sides:
    def __init__(self, comparison: Comparison, reference: Training, port: TorchTrainer) -> None:
        self.comparison, self.reference, self.port = comparison, reference, port
        self.pairs = comparison.mapping.pairs
        paired = [name for name in port.patterns if self.pairs.get(name) and not self.is_second(name)]
        self.samples = SampledElements(comparison, paired, (reference.measured or Measured).most)
        port.positions.update(self.samples.positions)
        self.treated = experiments.treatment(port)
        self.groups = port_groups(port, self.treated)

    @functools.cached_property
    def watch(self) -> WriteWatch:
        return WriteWatch(self.port)

    @functools.cached_property
    def upstream(self) -> set[Key]:
        """The differences that change the port's gradients. An L2 term, a hook or a frozen weight is weighed here."""
        harmless = [
            each
            for each in self.comparison.findings
            if each.severity != "error" or each.cause == "trainable" or {"l2", "weight_hooks"} & each.evidence.keys()
        ]
        differing = self.comparison.differing(*MODEL_CHECKS, "losses", "gradients")
        return differing - {key for each in harmless for key in each.explains}

    def hook_lines(self, name: str) -> list[Place]:
        return hook_lines(self.comparison.port.tensor(name))

    def loosened(self, limit: float) -> float:
        """By the user's tolerance for this check, or for one that it rests on."""
        return max(
            [limit, *(each for key, each in self.comparison.settings.tolerance.items() if key != "preprocessing")]
        )

    def owe(self, subject: str) -> Obligation:
        return self.comparison.ledger.owe(CHECK, subject)

    def skip(self, subject: str, reason: str) -> None:
        self.comparison.ledger.skip(CHECK, subject, reason)

    def stored(self, key: str) -> Arrays:
        """One of the reference's samples, by the port's weights."""
        assert self.reference.measured is not None
        return self.samples.in_port_layout(self.reference.measured.samples(key))

    def group_pairs(self) -> Iterator[GroupPair]:
        groups_of = {other: group for group in self.reference.groups for other in group.weights}
        for port in self.groups:
            members: dict[Group, dict[str, None]] = {}
            for name in port.weights:
                for group in (groups_of[other] for other in self.pairs.get(name, ()) if other in groups_of):
                    members.setdefault(group, {})[name] = None
            yield from (GroupPair(tuple(names), reference, port) for reference, names in members.items())

    def updated_pairs(self) -> Iterator[tuple[str, str]]:
        """(the port's weight, the reference's) wherever both steps gave theirs to an optimizer."""
        for name in self.treated.weights:
            yield from ((name, other) for other in self.pairs.get(name, ()) if other in self.reference.weights)

    def is_second(self, name: str) -> bool:
        """Whether this is the second of two biases that the reference keeps as one."""
        return {link.role for link in self.comparison.mapping.of_port(name)} == {"second"}

    def finding(
        self, cause: str, weights: Iterable[str], message: str, fix: str, severity: Severity = "error", **fields: Any
    ) -> Finding:
        """Confirmed, unless told otherwise: what this check reports, it has seen the real step do."""
        port = tuple(dict.fromkeys(weights))
        reference = tuple(dict.fromkeys(other for name in port for other in self.pairs.get(name, ())))
        fields["where"] = tuple(dict.fromkeys(fields.get("where", ())))
        fields.setdefault("confirmed", True)
        return Finding(cause, severity, CHECK, message, fix, port=port, reference=reference, **fields)

    def optimizer_lines(self, optimizer: Any) -> tuple[Place, ...]:
        made = self.comparison.build_log.made(optimizer)
        places = made.places if made else next(iter(self.watch.made), ())
        # A subclass's own constructor is not where its settings are given.
        outside = [place for place in places if "super(" not in linecache.getline(place.file, place.line)]
        return tuple(outside) or (self.comparison.port.functions.place("build"),)

    def step_lines(self) -> tuple[Place, ...]:
        """For what a step leaves out: the optimizer's step, else the line that made the optimizer."""
        if self.port.own_step:
            return self.watch.updates or (self.comparison.port.functions.place("step"),)
        return self.optimizer_lines(self.port.optimizers[0])

    def backward_lines(self) -> tuple[Place, ...]:
        """Each call of backward(), after the line that made its loss."""
        return tuple(line for call in self.watch.backwards for line in (*receiver_lines(call), call))


def port_trainer(comparison: Comparison, which: WeightSet) -> TorchTrainer:
    def batch(index: int) -> dict[str, torch.Tensor]:
        return comparison.port_batch(batch_of(comparison, index))

    return TorchTrainer(comparison.port, comparison.weights(which), _patterns(comparison), batch)


def _patterns(comparison: Comparison) -> Arrays:
    """The reference's made-up values in the port's layout, so that both sides' results can be compared by element."""
    mapping, weights = comparison.mapping, comparison.reference.weights
    patterns = {}
    for name, weight in comparison.port.weights.items():
        if not weight.trainable:
            continue
        values = np.zeros(1)
        if mapping.of_port(name):
            values = mapping.value(name, lambda other: torch.as_tensor(pattern(other, weights[other].shape))).numpy()
            if any(link.offset for link in mapping.of_port(name)):
                values = values - mapping.value(name, lambda other: torch.zeros(weights[other].shape)).numpy()
        if not values.all():
            values = np.where(values == 0, _NEGLIGIBLE * pattern(name, weight.shape), values).reshape(weight.shape)
        patterns[name] = np.asarray(values, dtype=np.float32, order="C")
    return patterns


def folded(findings: Iterable[tuple[Any, Finding]]) -> list[Finding]:
    """One finding for each key: the first, with the others' weights, lines and fixes."""
    groups: dict[Any, list[Finding]] = {}
    for key, finding in findings:
        groups.setdefault(key, []).append(finding)
    return [_merged(group) for group in groups.values()]


def _merged(group: Sequence[Finding]) -> Finding:
    names: dict[str, list[str]] = {}
    for finding in group:
        names.setdefault(finding.fix, []).extend(finding.port)
    first, *others = names
    fixes = [first, *(f"For {some_of(names[fix])}: {fix}" for fix in others[: _FIXES - 1])]
    rest = [name for fix in others[_FIXES - 1 :] for name in names[fix]]

    def joined(field: str) -> Any:
        return tuple(dict.fromkeys(item for finding in group for item in getattr(finding, field)))

    fields = {field: joined(field) for field in ("port", "reference", "where", "explains", "candidates")}
    return replace(group[0], fix=" ".join(fixes + [f"Likewise for {some_of(rest)}."] * bool(rest)), **fields)


def side_by_side(port: Mapping[str, np.ndarray], reference: Mapping[str, np.ndarray], floor: float) -> tuple[Any, Any]:
    """Two sets of samples as one array each, with every weight's in units of its own size.

    A weight's counts as no smaller than `floor` times the usual one, since it may be zero in theory.
    """
    names = [name for name in reference if name in port]
    sizes = np.array([np.sqrt(np.mean(np.nan_to_num(reference[name]) ** 2)) for name in names])
    sizes = np.maximum(sizes, floor * np.quantile(sizes, 0.75) if names else 0.0)
    sizes[sizes == 0] = sizes.max(initial=0.0) or 1.0
    pieces = [[side[name] / size for name, size in zip(names, sizes, strict=True)] for side in (port, reference)]
    return np.concatenate([np.zeros(0), *pieces[0]]), np.concatenate([np.zeros(0), *pieces[1]])


def number(value: float) -> str:
    """As one would type it; float32's last digits are dropped."""
    return repr(float(f"{value:.6g}")).replace("e-0", "e-")
