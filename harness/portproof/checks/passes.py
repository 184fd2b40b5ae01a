"""Aligning one pass of both sides: the inputs' layouts by trial, then a sweep on each probe."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from portproof.checks import conversion
from portproof.checks.conversion import Conversion
from portproof.checks.recordings import Recordings
from portproof.errors import UserError
from portproof.frontends.probe_values import probe_value
from portproof.frontends.reference import Reference, tensors
from portproof.ir.node import Graph, Node
from portproof.ir.reference import PassName, WeightSet
from portproof.mapping import doubt, guesses, inputs, probe
from portproof.mapping.alignment import Alignment, Goal, result_of
from portproof.mapping.diagnosis import Diagnosis
from portproof.mapping.effects import drop_what_cancels
from portproof.mapping.mapping import Link, WeightMapping, Weights
from portproof.mapping.matching import ROUNDING, relative_error
from portproof.mapping.probe import Probe
from portproof.mapping.proposals import FromFunction, from_equal_values
from portproof.mapping.structure import Structure
from portproof.mapping.sweep import Explainer, Sweep
from portproof.mapping.terms import Terms
from portproof.observe.record.passes import record_program
from portproof.observe.record.program import Program
from portproof.observe.record.recorder import Recorder
from portproof.project.settings import Settings
from portproof.project.spelling import suggest

# The quiet and loud probes are there to make faint faults large, so a small error on them is no fault:
# an epsilon of 1.001e-5 for 1e-5 gives 5e-5 when quiet.
EXTREME_TOLERANCE = 1e-3
_SURVEYED = 48
_WHAT_QUIET_SHOWS = frozenset({"sqrt", "rsqrt", "pow", "std", "linalg_vector_norm", "reciprocal", "log"})
_SCALE_FREE = frozenset({"add", "sub", "mul", "relu", "leaky_relu", "neg", "cast", "rsqrt", "sqrt", "div"})


@dataclass
class AlignedPass:
    alignment: Alignment
    sweep: Sweep  # on the first probe
    goals: Callable[[Sweep], list[Goal]]
    tolerance: float
    cancelled: list[Diagnosis] = field(default_factory=list)  # differences inside that no output shows
    is_replayable: bool = True  # false if values leave PyTorch, so that the graph holds for one probe only
    lacks_extremes: bool = False  # the quiet or the loud probe makes the reference give NaN


class Passes:
    def __init__(
        self, reference: Reference, port: Program, settings: Settings, seed: int, explainer: Explainer
    ) -> None:
        self.reference, self.port, self.settings, self.seed = reference, port, settings, seed
        self.recordings = Recordings(reference, seed)
        self.mapping = WeightMapping()
        specs = {**settings.inputs, **settings.targets}
        self.axes = {name: tuple(spec.port_axes) for name, spec in specs.items() if spec.port_axes is not None}
        self.aligned: dict[PassName, AlignedPass] = {}
        self._search = explainer
        self.conversion = Conversion(port, reference) if port.functions.has(conversion.NAME) else None
        # What the port's preprocess() does to a batch and the reference's does not, where its model makes up for that.
        self.feed: Callable[[Mapping[str, np.ndarray]], Mapping[str, np.ndarray]] = lambda batch: batch
        self._silent: set[str] = set()  # biases that a batch norm takes out again; unpaired, they count as zero

    def port_batch(self, batch: Mapping[str, np.ndarray], axes: inputs.Axes | None = None) -> dict[str, torch.Tensor]:
        specs, axes = {**self.settings.inputs, **self.settings.targets}, self.axes if axes is None else axes
        precision = next((value.dtype for value in self.port.built.values()), torch.float32)
        made = {}
        for name, tensor in tensors(self.feed(batch)).items():
            stated = specs[name].port_dtype if name in specs else None
            tensor = tensor.to(
                getattr(torch, stated) if stated else precision if tensor.is_floating_point() else tensor.dtype
            )
            made[name] = tensor.permute(axes[name]).contiguous() if name in axes else tensor
        return made

    def align(self, name: PassName) -> AlignedPass:
        """Raises UserError if the port can't run this pass."""
        if name not in self.aligned:
            theirs = Structure(self.recordings.graph(name), self.reference.weights)
            first = self._first_probe(name, theirs)
            attempt = functools.partial(self._attempt, name, theirs, first)
            aligned = attempt() if self.aligned else self._best_proposal(attempt)
            alignment = aligned.alignment
            self.aligned[name] = aligned
            if name == "eval" and aligned.is_replayable and first.level is not None:
                for level in _levels_that_matter(alignment):
                    if (extreme := self._probe(name, theirs, level)).first_nan() is None:
                        self.sweep_again(aligned, extreme, EXTREME_TOLERANCE)
                    else:
                        aligned.lacks_extremes = True
            aligned.lacks_extremes |= first.level is None and not theirs.graph.leaves("opaque")
        return self.aligned[name]

    def _attempt(self, name: PassName, theirs: Structure, first: Probe) -> AlignedPass:
        links = len(self.mapping.links)
        alignment = self._with_best_layout(name, theirs, first)
        if alignment.port.graph.discarded and _kernel_count(alignment.port) < _kernel_count(theirs):
            whole = self._with_discarded(alignment)
            if _kernel_count(whole.port) == _kernel_count(theirs):
                if _mistakes((aligned := self._sweep(whole, first)).alignment):
                    return aligned
                self.mapping.truncate(links)
        aligned = self._sweep(alignment, first)
        if not _is_clean(alignment) and (alignment.port.graph.escapes or not alignment.diagnoses):
            return self._with_one_probe(name, theirs, links)
        if alignment.port.graph.discarded and _mistakes(alignment) > 1:
            return self._with_discarded_layers(aligned, first, links)
        return aligned

    def _best_proposal(self, attempt: Callable[[], AlignedPass]) -> AlignedPass:
        """The first mapping under which all agrees, or else the one that leaves the fewest mistakes."""
        stated, axes = self._stated_links(), self.axes
        tried: list[tuple[int, AlignedPass, list[Link], inputs.Axes]] = []

        def proposals() -> Iterator[list[Link]]:
            yield stated
            if stated:
                yield []
                # The function may be wrong about a weight that we can map, and needed for one that we can't.
                paired = {link.port.leaf.name for link in tried[-1][2]}
                if 0 < len(needed := [link for link in stated if link.port.leaf.name not in paired]) < len(stated):
                    yield needed
            elif equal := from_equal_values(
                self.port.weights,
                lambda key: self.port.built[key].detach(),
                self.reference.weights,
                self._values("built"),
            ):
                yield equal
            best = min(tried, key=lambda each: each[0])
            self.mapping.restart(best[2])
            if doubt.could_be_mapped(best[1].alignment):
                for guess in list(guesses.guesses(best[1].alignment)):
                    yield [*(link for link in best[2] if link.is_given), *guess]
                    if guesses.is_confirmed(tried[-1][1].alignment, guess):
                        return
                    tried.pop()

        for links in proposals():
            self.mapping.restart(links)
            self.axes = axes
            aligned = attempt()
            tried.append((_disagreement(aligned.alignment), aligned, self.mapping.links[:], self.axes))
            if not tried[-1][0]:
                break
        _, aligned, links, self.axes = min(tried, key=lambda each: each[0])
        self.mapping.restart(links)
        if self.conversion and aligned is not tried[0][1]:
            probe_weights = self._values("probe")
            self.conversion.wrong = [
                key
                for key, value in self.conversion(probe_weights).items()
                if self.mapping.of_port(key)
                and relative_error(value, self.mapping.value(key, probe_weights)) > ROUNDING
            ]
        return aligned

    def _values(self, which: WeightSet) -> Weights:
        return lambda key: self.recordings.weight(key, which).float()

    def _stated_links(self) -> list[Link]:
        if self.conversion is None:
            return []
        samples = [self._values("probe"), self._values("built")]
        return FromFunction(self.conversion, self.port.weights, self.reference.weights).links(samples)

    def align_until_it_raises(self, name: PassName) -> Alignment:
        """A pass on which the port raises, as far as its last layer that ran."""
        recorder, batch = Recorder("port"), self.port_batch(self.reference.batch(name))
        with contextlib.suppress(UserError):
            record_program(self.port, name, batch, recorder=recorder)
        theirs = Structure(self.recordings.graph(name), self.reference.weights)
        alignment = self._alignment(name, theirs, self.axes, recorder.builder.so_far())
        ends = {unit: result_of(unit.end) for unit in alignment.port.units}

        def goals(sweep: Sweep) -> list[Goal]:
            partners = alignment.pairer.partners.items()
            return [Goal("", ends[unit], first.reference.end) for unit, (first, *_) in partners if first.is_anchor]

        Sweep(alignment, self._first_probe(name, theirs)).run(goals, self._search)
        return alignment

    def sweep_again(self, aligned: AlignedPass, on: Probe, tolerance: float = ROUNDING) -> None:
        known = len(aligned.alignment.diagnoses)
        Sweep(aligned.alignment, on, max(tolerance, aligned.tolerance)).run(aligned.goals, self._search)
        if not known:
            aligned.cancelled += drop_what_cancels(aligned.alignment, on)

    def _first_probe(self, name: PassName, theirs: Structure) -> Probe:
        """Probe weights may leave the domain of a root or a logarithm where the reference's own do not."""
        for level in (probe.NORMAL, None):
            if (found := self._probe(name, theirs, level)).first_nan() is None:
                return found
        observed = self.reference.observed(name, "probe")
        if observed and not any(np.isnan(value).any() for value in observed.outputs.values()):
            return found  # the NaN is the twin's own, which judging reports
        if theirs.graph.leaves("opaque"):
            raise _nothing_to_compare(theirs, found)
        found = Probe(theirs, self.recordings.givens(name, which="built").jittered(theirs))
        if found.first_nan() is not None:
            raise _nothing_to_compare(theirs, found)
        return found

    def _probe(self, name: PassName, theirs: Structure, level: float | None) -> Probe:
        if level is None or theirs.graph.leaves("opaque"):
            # Only the real framework can run an opaque operation, so its own probe is the only one.
            return Probe(theirs, self.recordings.givens(name, self.reference.observed(name, "probe")))
        norms = [unit for unit in theirs.units if unit.kind == "affine" and len(unit.leaves) > 2]
        free = {leaf.name for unit in norms for leaf in unit.leaves}
        held = frozenset(key for key, weight in theirs.weights.items() if not weight.trainable and key not in free)
        return Probe(theirs, replace(self.recordings.givens(name), held=held), level)

    def _witness(self, name: PassName, theirs: Structure) -> Probe:
        """A second probe, on which a constant that was fitted to the first must hold too."""
        givens = self._probe(name, theirs, probe.WITNESS).givens
        return Probe(theirs, givens.jittered(theirs), probe.WITNESS)

    def port_graph(self, name: PassName, batch: Mapping[str, torch.Tensor]) -> Graph:
        graph = record_program(self.port, name, batch)
        tables = self._fixed_tables(graph)
        return record_program(self.port, name, batch, constants=tables) if tables else graph

    def _fixed_tables(self, graph: Graph) -> set[str]:
        """Buffers that a layer is applied to, such as positions or a graph's edges, and that the reference computes.

        As weights, they would make the layer seem a mere preparation of its kernel.
        """
        stored = {math.prod(weight.shape) for weight in self.reference.weights.values() if not weight.trainable}

        def is_fixed(leaf: Node) -> bool:
            is_buffer = not isinstance(self.port.tensor(leaf.name), torch.nn.Parameter)
            return is_buffer and leaf.name not in graph.updated and leaf.size not in stored

        found: set[str] = set()
        for node in (node for node in graph.static if node.kind in ("matmul", "convolution")):
            read = [[leaf for leaf in graph.static[item] if leaf.kind == "weight"] for item in node.inputs]
            fixed = [leaves for leaves in read if all(map(is_fixed, leaves))]
            # Spectral norm's buffers are vectors.
            if len(fixed) == 1 and all(sum(length > 1 for length in item.shape) > 1 for item in node.inputs):
                found.update(leaf.name for leaf in fixed[0])
        return found

    def _alignment(self, name: PassName, theirs: Structure, axes: inputs.Axes, graph: Graph | None = None) -> Alignment:
        batch = self.port_batch(self.reference.batch(name), axes)
        ours = Structure(graph or self.port_graph(name, batch), self.port.weights)
        self._silent |= {elements.leaf.name for unit in ours.units if ours.norm_after(unit) for elements in unit.bias}

        @functools.cache
        def unpaired(key: str) -> torch.Tensor:
            built = self.port.built[key].detach().float()
            # Where the port lacks the batch norm, that is the one mistake, and the bias in its place is no other.
            biased = (
                unit for unit in ours.using.get(key, ()) if any(elements.leaf.name == key for elements in unit.bias)
            )
            partners = (option.reference for unit in biased for option in alignment.pairer.partners.get(unit, ()))
            if key in self._silent or any(map(theirs.norm_after, partners)):
                self._silent.add(key)  # in training mode, a batch norm is not known by its stored mean
                return torch.zeros_like(built)
            return probe_value(key, built, self.seed) if ours.weights[key].trainable else built

        # A replay runs in float32, so a port in half precision gets its inputs unrounded there.
        exact = {
            key: value.permute(tuple(axes.get(key, range(value.dim()))))
            for key, value in tensors(self.feed(self.reference.batch(name))).items()
        }
        batch |= {
            key: value.float()
            for key, value in exact.items()
            if value.is_floating_point() and batch[key].is_floating_point()
        }
        alignment = Alignment(
            name, ours, theirs, batch, self.mapping, unpaired, self._forced(ours, theirs), self.settings.port.inference
        )
        # Another pass would spend its trials on the same differences.
        alignment.trials = sum(each.alignment.trials for each in self.aligned.values() if each.alignment.is_cut_short)
        return alignment

    def _forced(self, ours: Structure, theirs: Structure) -> dict[str, list[str]]:
        """[pairs] names the reference's layer first; the pairing asks from the port's side."""
        forced: dict[str, list[str]] = {}
        for reference_layer, port_layers in self.settings.pairs.items():
            for side, label, layers in ((theirs, "reference", [reference_layer]), (ours, "port", port_layers)):
                known = sorted({weight.layer for weight in side.weights.values()})
                for layer in (layer for layer in layers if layer not in known):
                    raise UserError(
                        f'[pairs] in port.toml: the {label} has no layer with weights named "{layer}".'
                        f"{suggest(layer, known)} "
                        'Write "reference layer" = "port layer"; `portproof summary` lists the names.'
                    )
            for layer in port_layers:
                forced.setdefault(layer, []).append(reference_layer)
        return forced

    def _with_best_layout(self, name: PassName, theirs: Structure, first: Probe) -> Alignment:
        batch = self.reference.batch(name)
        shapes = {
            key: array.shape for key, array in batch.items() if name == "losses" or key in self.reference.input_names
        }
        is_torch = self.reference.channels_first
        options = list(inputs.candidate_axes(shapes, self.reference.target_names, self.axes, theirs.graph, is_torch))
        best: tuple[tuple[bool, int], inputs.Axes, Alignment] | None = None
        problems: list[UserError] = []
        for number, axes in enumerate(options):
            # A port that forgot batch_first runs rightly on a transposed batch, so that is the last resort.
            if best is not None and inputs.moves_batch(axes) != inputs.moves_batch(best[1]):
                break
            try:
                alignment = self._alignment(name, theirs, axes)
            except UserError as problem:
                problems.append(problem)
                continue
            rivals = [other for other in options[number + 1 :] if inputs.moves_batch(other) == inputs.moves_batch(axes)]
            score = self._score(alignment, first) if rivals or best else (True, 0)
            if best is None or score > best[0]:
                best = (score, axes, alignment)
            if score[0]:
                break
        if best is None:
            tried = f"\n{len(options)} layouts of the inputs were tried; `port_axes` in port.toml states one." * (
                len(options) > 1
            )
            raise UserError(f"{_most_telling(problems)}{tried}") from problems[0].__cause__
        self.axes = {**self.axes, **best[1]}
        return best[2]

    def _score(self, alignment: Alignment, first: Probe) -> tuple[bool, int]:
        graph = alignment.port.graph
        if alignment.pass_name != "losses":
            is_well, cuts = Sweep(alignment, first).survey(_SURVEYED)
            return is_well, len(cuts)
        # Targets are read last, so only the loss itself tells their layout.
        cuts = Sweep(alignment, first).survey(len(graph.nodes))[1]
        return graph.outputs["total"] in cuts, len(cuts)

    def _sweep(self, alignment: Alignment, first: Probe) -> AlignedPass:
        name, port, reference = alignment.pass_name, alignment.port.graph, alignment.reference.graph
        tolerance = max(ROUNDING, self.settings.tolerance.get("losses" if name == "losses" else "forward", 0))
        tolerance = max(tolerance, self.settings.tolerance.get("forward", 0))
        outputs = inputs.output_goals(port, reference, self.axes)
        goals = Terms(port, reference) if name == "losses" else lambda sweep: outputs
        witness = functools.cache(lambda: self._witness(name, alignment.reference))
        sweep = Sweep(alignment, first, tolerance, witness if first.level else None)
        sweep.run(goals, self._search)
        return AlignedPass(alignment, sweep, goals, tolerance, drop_what_cancels(alignment, first))

    def _with_discarded_layers(self, plain: AlignedPass, first: Probe, links: int) -> AlignedPass:
        """Where the wrong tensor is passed on, the layers that made the right one seem to be missing, and their
        neighbours take their partners. If pairing them too tells a shorter story, that is the one."""
        before, earlier = plain.alignment, self.mapping.truncate(links)
        aligned = self._sweep(self._with_discarded(before), first)
        if 0 < _mistakes(aligned.alignment) < _mistakes(before):
            return aligned
        self.mapping.restart([*self.mapping.links[:links], *earlier])
        return plain

    def _with_discarded(self, plain: Alignment) -> Alignment:
        ours = Structure(plain.port.graph.with_discarded(), plain.port.weights)
        given = (plain.inputs, self.mapping, plain.unpaired, plain.pairer.forced, plain.pairer.inference)
        return Alignment(plain.pass_name, ours, plain.reference, *given)

    def _with_one_probe(self, name: PassName, theirs: Structure, links: int) -> AlignedPass:
        """A value taken out with .item(), or a shape that depends on data, is right only for the weights that it
        was recorded with. So record with the probe's own weights, until the pairing stops changing them."""
        only = self._probe(name, theirs, None)
        try:
            for _ in range(2):
                self.port.load(self.mapping.convert(only.weight))
                self.mapping.truncate(links)
                aligned = self._sweep(self._alignment(name, theirs, self.axes), only)
                if _is_clean(aligned.alignment):
                    break
        finally:
            self.port.restore()
        return replace(aligned, is_replayable=False)


def _kernel_count(side: Structure) -> int:
    return sum(leaf.size for leaf in {elements.leaf for unit in side.units for elements in unit.kernel})


def _mistakes(alignment: Alignment) -> int:
    return len({(each.cause, each.group) for each in alignment.diagnoses})


def _disagreement(alignment: Alignment) -> int:
    misfits = any(not option.fits for options in alignment.pairer.partners.values() for option in options)
    return _mistakes(alignment) + (misfits or bool(alignment.unexamined))


def _is_clean(alignment: Alignment) -> bool:
    misfits = any(not option.fits for options in alignment.pairer.partners.values() for option in options)
    return not alignment.diagnoses and (misfits or not alignment.unexamined)


def _levels_that_matter(alignment: Alignment) -> list[float]:
    nodes: list[Node] = [*alignment.port.graph.live, *alignment.reference.graph.live]
    quiet = any(node.kind == "norm" or node.op in _WHAT_QUIET_SHOWS for node in nodes)
    loud = any(node.kind in ("elementwise", "custom") and node.op not in _SCALE_FREE for node in nodes)
    return [probe.QUIET] * quiet + [probe.LOUD] * loud


def _nothing_to_compare(theirs: Structure, on: Probe) -> UserError:
    node = on.first_nan()
    assert node is not None
    place = "".join(f" ({place.file}:{place.line})" for place in node.origin.places[:1])
    return UserError(
        f"The reference itself gives NaN on these inputs, first in {theirs.node_name(node)}{place}, so there is "
        "nothing to compare with. Give the inputs a `range` or a `file` in port.toml that it can take."
    )


def _most_telling(problems: list[UserError]) -> UserError:
    """A wrong layout fails in the first layer; the run that got furthest shows the port's own mistake."""

    def is_about_layout(problem: UserError) -> bool:
        return any(words in str(problem) for words in ("channels, but got", "input.size(-1) must be"))

    return min(problems, key=is_about_layout)
