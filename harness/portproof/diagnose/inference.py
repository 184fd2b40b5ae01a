"""Differences that matter only to a port that is trained: their fixes name the setting that says it is not."""

from __future__ import annotations

from dataclasses import replace

from portproof.mapping.alignment import Alignment
from portproof.mapping.baking import FoldableLayer
from portproof.mapping.diagnosis import Diagnosis

_HINT = "If the port is never trained, say `inference = true` under [port] in port.toml instead."


def with_hint(alignment: Alignment, diagnosis: Diagnosis) -> Diagnosis:
    is_dropout = diagnosis.cause == "dropout" and alignment.pass_name == "train"
    is_layer = diagnosis.cause in ("extra-layer", "missing-layer") and _could_be_baked(alignment, diagnosis)
    if alignment.pairer.inference or not (is_dropout or is_layer):
        return diagnosis
    return replace(diagnosis, fix=f"{diagnosis.fix} {_HINT}")


def _could_be_baked(alignment: Alignment, diagnosis: Diagnosis) -> bool:
    named = diagnosis.counterparts if diagnosis.cause == "missing-layer" else diagnosis.blamed
    for unit, (option, *_) in alignment.pairer.partners.items():
        if unit.kind == option.reference.kind == "linear":
            ours = FoldableLayer.starting_with(alignment.port, unit)
            theirs = FoldableLayer.starting_with(alignment.reference, option.reference)
            units = (*ours.units, *theirs.units) if ours and theirs and ours.form != theirs.form else ()
            if any(each.site in named for each in units):
                return True
    return False
