"""What a pass leaves in the weights that no gradient trains: running statistics, codebooks, class centres."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch

from portproof.checks.comparison import Comparison
from portproof.checks.passes import AlignedPass
from portproof.checks.real import RealRun, held, nudged, plain
from portproof.frontends.reference import tensors
from portproof.ir.lines import interleaved
from portproof.ir.node import Node
from portproof.ir.place import Place
from portproof.ir.reference import PassName
from portproof.ledger.distance import distance, root_mean_square
from portproof.ledger.ledger import Ledger, Obligation
from portproof.mapping.alignment import Alignment
from portproof.mapping.elements import Elements
from portproof.mapping.mapping import Link
from portproof.report.finding import Finding, Outcome
from portproof.report.text import some_of

TOLERANCE = 2e-3  # of the change
_OF_THE_VALUE = 1e-3  # a smaller change is judged as if it were this large: the stored value is rounded too
_MOST_TRIALS = 24
_BESSEL = "running variances, divided by n or by n - 1"


def subject(name: str) -> str:
    return f"what training stores in {name}"


def written(comparison: Comparison, name: PassName) -> list[str]:
    """The reference's weights that this pass writes to, and no pass before it."""
    reference = comparison.reference
    earlier = {*_updated(comparison, "eval"), *(_updated(comparison, "train") if name == "losses" else ())}
    return [key for key in _updated(comparison, name) if key not in earlier and not reference.weights[key].trainable]


def _updated(comparison: Comparison, name: PassName) -> Iterable[str]:
    observed = comparison.reference.observed(name, "probe") if name in comparison.reference.passes else None
    return observed.updated if observed else ()


class StoredState:
    """Measures on construction."""

    def __init__(self, run: RealRun, check: str, ledger: Ledger) -> None:
        self.comparison, self.run, self.check, self.ledger = run.comparison, run, check, ledger
        self.owed: dict[str, Obligation] = {}  # by the port's weight
        self.biased: dict[str, int] = {}  # variances that agree but for the divisor, and their n
        comparison, mapping = run.comparison, run.comparison.mapping
        self._updated = tensors(run.observed.updated)
        theirs = written(comparison, run.name)
        done = {*_updated(comparison, "eval"), *(_updated(comparison, "train") if run.name == "losses" else ())}
        names = [link.port.leaf.name for name in theirs for link in mapping.of_reference(name)]
        for name in dict.fromkeys([*names, *run.result(0).state]):
            sources = mapping.pairs.get(name)
            if sources and done.isdisjoint(sources):
                self.owed[name] = ledger.owe(check, subject(sources[0]))
                self._measure(name)
        self.unpaired = [name for name in theirs if not mapping.of_reference(name)]

    @property
    def agrees(self) -> bool:
        return not self.unpaired and all(each.agrees for each in self.owed.values())

    def _measure(self, name: str) -> None:
        comparison, run, old = self.comparison, self.run, plain(self.run.weights[name])

        def source(key: str) -> torch.Tensor:
            return self._updated[key].float() if key in self._updated else comparison.passes.recordings.weight(key)

        def change(way: int) -> torch.Tensor:
            state = run.result(way).state
            return (
                state[name] - plain(nudged(run.weights, way, comparison.precision)[name]) if name in state else 0 * old
            )

        expected = comparison.mapping.value(name, source) - old
        rounding = torch.finfo(comparison.precision).eps / torch.finfo(torch.float32).eps
        scale = _OF_THE_VALUE * rounding * root_mean_square(old.numpy())
        limit = max(TOLERANCE, comparison.settings.tolerance.get("forward", 0))
        if distance(change(0).numpy(), expected.numpy(), scale) > limit:
            for share, spread, count in self._divisors(name):
                corrected = _with_other_divisor(old, change(0), expected, share)
                if distance(corrected.numpy(), expected.numpy(), scale) <= limit + spread:
                    self.biased[name] = count
                    self.owed[name].compare(corrected.numpy(), expected.numpy(), limit + spread, scale=scale)
                    return
        held(comparison, self.owed[name], change, expected, limit, scale)

    def _divisors(self, name: str) -> Iterator[tuple[float, float, int]]:
        """For a running variance: the ratio of the two divisors either way, how far it varies among calls, and n."""
        sides = [aligned.alignment.port for aligned in self.comparison.passes.aligned.values()]
        # In training mode a norm reads no variance, and is known by its other weights.
        names = [key for key in self.comparison.port.built if key.rpartition(".")[0] == name.rpartition(".")[0]]
        own = [unit for side in sides for key in names for unit in side.using.get(key, ()) if unit.kind == "affine"]
        is_variance = any(
            role == "variance" and leaf.name == name for each in own for leaf, role in each.leaves.items()
        )
        counts = {unit.end.size // self.run.weights[name].numel() for unit in own if is_variance and unit.operand} - {
            0,
            1,
        }
        shares = [(count - 1) / count for count in counts]
        for power in (1, -1) if counts else ():
            yield (sum(shares) / len(shares)) ** power, 2 * (max(shares) - min(shares)), min(counts)

    def explain(self, aligned: AlignedPass | None, outcome: Outcome) -> None:
        comparison, port = self.comparison, self.comparison.port
        for name in self.unpaired:
            self.ledger.skip(self.check, subject(name), "No result reads it, and the port stores nothing like it.")
        if self.biased:
            outcome.observed(self.ledger.owe(self.check, _BESSEL), [self._other_divisor()])
        wrong = {name: owed for name, owed in self.owed.items() if owed.differs}
        upstream = comparison.differing("architecture", "forward", "losses") - {each.key for each in self.owed.values()}
        if wrong and aligned:
            for finding, names in comparison.diagnostician.of_stored_state(
                aligned, _of_norms(aligned.alignment, wrong)
            ).items():
                outcome.findings.append(replace(finding, check=self.check).explaining(*(wrong[name] for name in names)))
            told = {key for finding in outcome.findings for key in finding.explains}
            wrong = {name: owed for name, owed in wrong.items() if owed.key not in told}
        for owed in wrong.values():
            owed.follows |= upstream
        if wrong and not upstream:
            still = [name for name in wrong if name not in self.run.result(0).state]
            how = "leaves {} as it is" if still else "stores other values in {}"
            outcome.findings.append(
                Finding(
                    "averaging",
                    "error",
                    self.check,
                    f"In training, the port {how.format(some_of(still or list(wrong), 2))}, unlike the reference.",
                    "Update it in training mode by the reference's rule, under torch.no_grad().",
                    confirmed=True,
                    port=tuple(wrong),
                    where=(*_writes(aligned, wrong), *interleaved(port.made_at(port.built[name]) for name in wrong)),
                    error=max(owed.entry.error or 0.0 for owed in wrong.values()),
                ).explaining(*wrong.values())
            )

    def _other_divisor(self) -> Finding:
        port, count = self.comparison.port, min(self.biased.values())
        layers = tuple(dict.fromkeys(port.weights[name].layer for name in self.biased))
        return Finding(
            "framework",
            "warning",
            self.check,
            f"The running variance of {some_of(layers, 2)} is unbiased on one side only: "
            f"{1 / (count - 1):.2%} apart at {count} values a channel.",
            "Nothing, in most cases: it fades as batches grow. Only a batch norm of your own can store the other.",
            confirmed=True,
            port=layers,
            where=interleaved(dict.fromkeys(port.constructed(layer) for layer in layers)),
        )


def _with_other_divisor(old: torch.Tensor, change: torch.Tensor, expected: torch.Tensor, share: float) -> torch.Tensor:
    """A change is momentum * (variance - old). This is that with the variance times `share`; one number is fitted."""
    momentum = (((expected - share * change) * old).sum() / ((share - 1) * old.square().sum())).clamp(0, 1)
    return share * change + (share - 1) * momentum * old


def _of_norms(alignment: Alignment, names: Iterable[str]) -> list[str]:
    """Those that are a norm's. One in the wrong mode or the wrong place stores other statistics for that reason."""
    port = alignment.port
    moved = [each for each in alignment.diagnoses if each.cause in ("mode", "wiring", "layer-order", "extra-layer")]
    variances = {leaf.name for unit in port.units for leaf, role in unit.leaves.items() if role == "variance"}
    norms = {
        weight.layer for name, weight in port.weights.items() if name in variances or "var" in name.rpartition(".")[2]
    }
    layers = norms - {port.node_name(node) for each in moved for node in each.blamed}
    return [name for name in names if port.weights[name].layer in layers]


def _writes(aligned: AlignedPass | None, names: Iterable[str]) -> list[Place]:
    updated = aligned.alignment.port.graph.updated if aligned else {}
    written = sorted((updated[name] for name in names if name in updated), key=lambda node: node.index)
    return [place for node in written for place in node.origin.places[:1]]  # a later write may only follow


def pair_by_trial(run: RealRun, alignment: Alignment) -> None:
    """State that no output reads, such as a codebook's counts, is paired by what a pass makes of it."""
    comparison, mapping = run.comparison, run.comparison.mapping
    theirs, ours = (
        [leaf for leaf in side.graph.leaves("weight") if leaf.name in side.graph.updated and not mapping.of(leaf)]
        for side in (alignment.reference, alignment.port)
    )
    choices = [[way for leaf in ours for way in _ways(leaf, other)] for other in theirs]
    trials = itertools.product(*filter(None, choices))
    distinct = (links for links in trials if links and len({link.port.leaf for link in links}) == len(links))
    known, best = len(mapping.links), (math.inf, list[Link]())
    for links in itertools.islice(distinct, _MOST_TRIALS):
        for link in links:
            mapping.add(link)
        state = StoredState(RealRun(comparison, run.name, "probe", run.observed), "", Ledger())
        wrong = sum(not each.agrees for each in state.owed.values())
        best = min(best, (wrong, list(links)), key=lambda trial: trial[0])
        mapping.truncate(known)
        if not wrong:
            break
    for link in best[1]:
        mapping.add(link)


def _ways(ours: Node, theirs: Node) -> Iterator[Link]:
    if [n for n in ours.shape if n != 1] == [n for n in theirs.shape if n != 1]:
        yield Link(Elements.whole(ours), Elements.whole(theirs).arranged(lambda positions: positions.view(ours.shape)))
    if len(ours.shape) == 2 and ours.shape == theirs.shape[::-1] and min(ours.shape) > 1:
        yield Link(Elements.whole(ours), Elements.whole(theirs).arranged(lambda positions: positions.t()))
