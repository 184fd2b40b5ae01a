"""Where the port computes the same function in another way."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from portproof.ir.lines import interleaved, places_of
from portproof.ir.node import ancestry
from portproof.mapping.alignment import Alignment
from portproof.mapping.diagnosis import Diagnosis
from portproof.mapping.pairing import WHOLE
from portproof.mapping.units import Unit
from portproof.report.finding import Finding
from portproof.report.text import some_of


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
        leaves = [elements.leaf for elements in unit.bias if elements.leaf not in patched]
        return any(all(link.role == "fold" for link in alignment.mapping.of(leaf)) for leaf in leaves)

    units = [unit for unit in units if unit.site not in blamed and unit.end not in alignment.unexamined]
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
