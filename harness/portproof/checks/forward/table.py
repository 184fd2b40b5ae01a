"""Both architectures side by side, a row for each unit."""

from __future__ import annotations

import math
from typing import Literal

from portproof.checks.passes import AlignedPass
from portproof.ir.replay import Replay, ReplayError
from portproof.mapping import spread
from portproof.mapping.effects import free_run
from portproof.mapping.matching import relative_error
from portproof.mapping.units import Unit
from portproof.mapping.words import kind_in_words
from portproof.report.finding import LayerRow


def rows(aligned: AlignedPass, with_pictures: bool) -> list[LayerRow]:
    alignment = aligned.alignment
    pairer = alignment.pairer
    free = free_run(alignment, aligned.sweep.probe, with_fixes=False) if with_pictures else None
    failing: dict[Unit, float | None] = {}
    for diagnosis in alignment.diagnoses:
        blamed = diagnosis.blamed[diagnosis.line == "between" :]
        start = next((node.index for node in blamed if not node.is_leaf), 0)
        after = [
            unit for unit in alignment.port.units if unit.weights and unit.end.index >= start
        ] or alignment.port.units[-1:]
        failing |= dict.fromkeys(after[:1], diagnosis.error)
    missing = [unit for unit in alignment.reference.units if unit.weights and not pairer.takers.get(unit)]
    table = []
    for unit in (unit for unit in alignment.port.units if unit.weights):
        partners = [other for option in pairer.partners.get(unit, ()) for other in option.references]
        while missing and partners and missing[0].site.index < partners[0].site.index:
            table.append(_missing(aligned, missing.pop(0)))
        table.append(_row(aligned, unit, list(dict.fromkeys(partners)), failing, free))
    return [*table, *(_missing(aligned, unit) for unit in missing)]


def _parameters(units: list[Unit]) -> int:
    return sum(leaf.size for leaf in {leaf for unit in units for leaf in unit.weights})


def _shape(unit: Unit, aligned: AlignedPass) -> tuple[int, ...]:
    """As the layer gives it, and not as it is flattened or transposed inside."""
    side = aligned.alignment.port if unit.site.side == "port" else aligned.alignment.reference
    node = unit.end
    while (
        (readers := side.graph.consumers[node])
        and readers[0].kind == "move"
        and readers[0].origin.number == node.origin.number
    ):
        node = readers[0]
    return node.shape


def _missing(aligned: AlignedPass, unit: Unit) -> LayerRow:
    is_learnt = any(map(aligned.alignment.reference.is_trainable, unit.weights))
    status: Literal["missing", "unchecked"] = "missing" if is_learnt and aligned.alignment.diagnoses else "unchecked"
    return LayerRow(
        kind_in_words(unit),
        aligned.alignment.reference.name(unit),
        None,
        status,
        _shape(unit, aligned),
        None,
        _parameters([unit]),
    )


def _row(
    aligned: AlignedPass, unit: Unit, partners: list[Unit], failing: dict[Unit, float | None], free: Replay | None
) -> LayerRow:
    alignment, cut = aligned.alignment, aligned.alignment.cuts.get(unit.end)
    fits = all(option.fits for option in alignment.pairer.partners.get(unit, ()))
    is_resumed = unit.end in alignment.unexamined or (cut is not None and math.isnan(cut.error))
    error = failing.get(unit, cut.error if cut and not is_resumed else None)
    accumulated = histograms = None
    if free is not None and cut is not None:
        try:
            ours, theirs = free.value(unit.end), cut.apply(aligned.sweep.probe.value(cut.reference))
            accumulated, histograms = relative_error(ours, theirs), spread.histograms(ours, theirs)
        except ReplayError:
            pass  # without the fixes, the port does not get this far on the reference's weights
    differs = unit in failing or not fits
    return LayerRow(
        kind=kind_in_words(unit),
        reference=" + ".join(map(alignment.reference.name, partners)) or None,
        port=alignment.port.name(unit),
        status=("differs" if partners else "extra") if differs else "unchecked" if is_resumed else "agrees",
        reference_shape=_shape(partners[0], aligned) if partners else None,
        port_shape=_shape(unit, aligned),
        reference_parameters=_parameters(partners),
        port_parameters=_parameters([unit]),
        error=error if error is None or math.isfinite(error) else None,
        accumulated=accumulated if accumulated is None or math.isfinite(accumulated) else None,
        tolerance=aligned.tolerance,
        histograms=histograms,
    )
