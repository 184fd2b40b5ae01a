"""What the pairing itself shows: layers of another shape, weights left over, and other spellings of one function."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from portproof.ir.lines import interleaved, places_of
from portproof.ir.node import Node, ancestry
from portproof.mapping import inputs
from portproof.mapping.alignment import Alignment
from portproof.mapping.diagnosis import Diagnosis
from portproof.mapping.loops import Cell
from portproof.mapping.pairing import WHOLE
from portproof.mapping.structure import Structure
from portproof.mapping.units import Unit
from portproof.mapping.words import kind_in_words
from portproof.report.finding import Finding
from portproof.report.text import some_of


def misfits(alignment: Alignment) -> Iterator[Diagnosis]:
    """A wrong width makes the next layers wrong too, so each run of them is told once, at its first layer."""
    first: Node | None = None
    for unit in alignment.port.units:
        for option in alignment.pairer.partners.get(unit, ()):
            if option.fits or unit.kind == "random":
                continue
            follows = any(item in alignment.excused for item in unit.site.inputs)
            if follows and first is None:
                continue  # an earlier fault changed the shape
            first = first if follows else unit.site
            does = (_dimensions(alignment.port, unit), _dimensions(alignment.reference, option.reference))
            problem = f"The {kind_in_words(unit)} has another shape than the reference's in {{layers}}."
            blamed, theirs = (unit.site,), (option.reference.site,)
            yield Diagnosis("layer-shape", problem, f"Give it {does[1]}.", *does, blamed, theirs, end=first)


def _dimensions(side: Structure, unit: Unit) -> str:
    if isinstance(unit, Cell):
        gates, (width, reads, *_), _ = unit.dimensions
        twins = [
            other for other in side.units if isinstance(other, Cell) and side.upstream[other] == side.upstream[unit]
        ]
        cell = {4: "an LSTM", 3: "a GRU"}.get(gates, "a cell")
        return f"{cell} of {reads} inputs and {width} units{', in each of two directions' * (len(twins) == 2)}"
    if unit.kind != "linear":
        return f"weights of shape {next(iter(unit.leaves)).shape}"
    out, reads, *_ = unit.kernel[0].shape
    if unit.site.kind != "convolution":
        return f"{reads} {'entries' if unit.site.kind == 'move' else 'inputs'} and {out} outputs"
    groups, window = unit.site.arguments["groups"], unit.site.arguments["weight"].shape[2:]
    return f"{reads * groups} inputs, {out} outputs, a {'x'.join(map(str, window))} kernel and groups={groups}"


def missing_outputs(alignment: Alignment, axes: inputs.Axes) -> Iterator[Diagnosis]:
    port, reference = alignment.port.graph, alignment.reference.graph
    for path in sorted(reference.outputs.keys() - inputs.paired_paths(port.outputs, reference.outputs, axes).keys()):
        problem = f"The reference has {len(reference.outputs)} outputs and the port has {len(port.outputs)}."
        node = reference.outputs[path]
        fix = f'Return output "{path}" too, of shape {node.shape}; or leave it out in the reference\'s forward().'
        yield Diagnosis(
            "missing-layer", problem, fix, blamed=(*port.outputs.values(),)[:1], counterparts=(node,), alike="output"
        )


def untied(alignment: Alignment) -> Iterator[Diagnosis]:
    """Two layers of the port that stand for one of the reference agree now, and drift apart in training."""
    seen: dict[object, Unit] = {}
    for unit in alignment.port.units:
        for leaf in filter(alignment.port.is_trainable, unit.weights):
            for link in alignment.mapping.of(leaf):
                if link.role == "same" and link.is_whole:
                    other = seen.setdefault(link.reference.leaf.name, unit)
                    if leaf not in other.weights and alignment.reference.is_trainable(link.reference.leaf):
                        problem = (
                            f"The reference shares one weight between {alignment.port.name(other)} and "
                            f"{{layers}}; the port has two."
                        )
                        does = ("has a weight for each use", f"uses {link.reference.leaf.name} for both")
                        theirs = (alignment.pairer.partners[unit][0].reference.site,)
                        yield Diagnosis(
                            "wiring",
                            problem,
                            "Call one layer twice, or tie the weights.",
                            *does,
                            (unit.site, other.site),
                            theirs,
                            alike="tied",
                        )


def notes(alignment: Alignment, cancelled: Sequence[Diagnosis]) -> Iterator[Finding]:
    port, pairer = alignment.port, alignment.pairer
    paired = [(unit, options) for unit, options in pairer.partners.items() if all(option.fits for option in options)]
    for way in ("into", "out of"):
        units = [
            unit
            for unit, _ in paired
            if any(link.reordered == way for leaf in unit.weights for link in alignment.mapping.of(leaf))
        ]
        yield from _note(
            alignment, units, f"The flatten {way} {{layers}} is in another order; the weights are reordered to match."
        )
    fused = [unit for unit, options in paired if len({other for each in options for other in each.references}) > 1]
    yield from _note(alignment, fused, "One layer holds several of the reference's projections: {layers}.")
    split = [
        unit for unit, (first, *_) in paired if unit in first.family or (first.piece != WHOLE and first.covers_port)
    ]
    yield from _note(alignment, split, "One of the reference's layers is split into several: {layers}.")
    yield from _spare_biases(alignment, [unit for unit, _ in paired if unit.kind == "linear"])
    if cancelled:
        names = tuple(dict.fromkeys(port.node_name(each.blamed[0]) for each in cancelled))
        message = f"The two sides differ at {some_of(names, 2)}, but the differences cancel before any output."
        places = interleaved(places_of(each.blamed[0]) for each in cancelled)
        yield Finding("reparametrised", "note", "architecture", message, confirmed=True, port=names, where=places)


def _spare_biases(alignment: Alignment, units: list[Unit]) -> Iterator[Finding]:
    patched = set(ancestry(alignment.patches.values(), lambda node: node.index >= 0)[1])
    blamed = {node for each in alignment.diagnoses if each.cause == "bias" for node in each.blamed}

    def is_spare(unit: Unit) -> bool:
        leaves = [cells.leaf for cells in unit.bias if cells.leaf not in patched]
        return any(all(link.role == "fold" for link in alignment.mapping.of(leaf)) for leaf in leaves)

    units = [unit for unit in units if unit.site not in blamed and unit.end not in alignment.excused]
    ours = [unit for unit in units if is_spare(unit)]
    yield from _note(
        alignment,
        ours,
        "A bias that the reference lacks has no effect (a norm removes it, or it stays at zero): {layers}.",
    )
    theirs = [unit for unit in units if not unit.bias and is_spare(alignment.pairer.partners[unit][0].reference)]
    yield from _note(
        alignment, theirs, "The reference has a bias that a later norm removes, and the port has none: {layers}."
    )


def _note(alignment: Alignment, units: list[Unit], message: str) -> Iterator[Finding]:
    if units:
        ours = tuple(dict.fromkeys(map(alignment.port.name, units)))
        partners = [
            other for unit in units for option in alignment.pairer.partners[unit] for other in option.references
        ]
        theirs = tuple(dict.fromkeys(map(alignment.reference.name, partners)))
        places = interleaved(dict.fromkeys(places_of(unit.site) for unit in units))
        text = message.replace("{layers}", some_of(ours, 2))
        yield Finding(
            "reparametrised", "note", "architecture", text, confirmed=True, port=ours, reference=theirs, where=places
        )
