"""dropout: on one side only, in the wrong mode, at another rate or over other axes. Noise likewise."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from portproof.diagnose import ways
from portproof.diagnose.causes.layers import only_in_port, only_in_reference
from portproof.diagnose.grafting import Difference
from portproof.diagnose.ways import Ways
from portproof.ir.code import number
from portproof.ir.node import Node, ancestry
from portproof.ir.vocabulary import number_in
from portproof.mapping.diagnosis import Diagnosis
from portproof.mapping.structure import Structure
from portproof.mapping.units import Unit
from portproof.source.edits import Define, Edit

SAMPLING = "sampling layer"  # the `group` of noise on one side only
_DROP_PATH = '''
def drop_path(x, rate, training):
    """Dropout of whole samples, as Keras's with a noise shape of (None, 1, ...)."""
    return x * F.dropout(x.new_ones(len(x), *[1] * (x.dim() - 1)), rate, training)
'''


def explain(difference: Difference) -> Diagnosis | None:
    alignment, site = difference.segment.alignment, difference.site
    ours, theirs = (
        next((unit for unit in part.units if unit.kind == "random"), None)
        for part in (difference.ours, difference.theirs)
    )
    if ours is None and theirs is None:
        return None
    if ours is None and theirs is not None and (takers := alignment.pairer.takers.get(theirs)):
        ours = takers[0][0]
    if theirs is None and ours is not None and (partners := alignment.pairer.partners.get(ours)):
        theirs = partners[0].reference
    if any(unit.kind == "cell" for unit in difference.theirs.units) and ours is None:
        fix = "PyTorch's recurrent layers have no dropout inside a step: loop over a cell, with one mask for all steps."
        return Diagnosis("dropout", "The reference's recurrent layer has dropout that {layers} lacks.", fix)
    does = (_in_words(alignment.port, ours), _in_words(alignment.reference, theirs))
    own: dict[str, Sequence[Edit]]
    blamed: tuple[Node, ...] = (ours.site, _sample(ours)) if ours else ()
    if (ours is None or theirs is None) and (only := ours or theirs) and _sample(only).op != "uniform":
        return only_in_port(difference, SAMPLING, blamed=blamed) if ours else only_in_reference(difference, SAMPLING)
    if alignment.pass_name in ("eval", "resized") and theirs is None and ours:
        problem, fix = "Dropout stays on in evaluation mode in {layers}.", "Pass training=self.training to F.dropout."
        own = {**ways.setting(ours.site, training="self.training"), **ways.named("out", ways.removed([ours.site]))}
        return Diagnosis("mode", problem, fix, *does, blamed, group="always on", ways=own)
    if theirs is None:
        problem = "The port has dropout that the reference lacks: {layers}."
        own = {**ways.removed(blamed[:1]), **ways.attribute(blamed[0], "p", "0.0")}
        return Diagnosis("dropout", problem, "Remove it.", *does, blamed, group="extra", extra=does[0], ways=own)
    rate = _rate(alignment.reference, theirs)
    always = alignment.pass_name in ("eval", "resized")
    forms = list(_forms(theirs, number(round(rate, 6)), always)) if rate is not None else []
    fix, own = _advice(theirs, forms[0][0]) if forms else "", {}
    if ours is None:
        for function, module in forms:
            own |= ways.named(function, ways.inserted(site.node, site.reader, function, module))
        own = dict(_with_helper(own, theirs))
        if always:
            problem = "The reference keeps its randomness in evaluation mode, at {layers}."
            return Diagnosis("mode", problem, fix, *does, group="never on", ways=own)
        problem = "The reference has dropout that the port lacks, at {layers}."
        return Diagnosis("dropout", problem, fix, *does, group=f"missing {_shared(theirs)}", missing=does[1], ways=own)
    if does[0] == does[1] and (rate is None or _shared(ours) == "elements"):
        return None  # the noise is alike; what is done with it differs
    if rate is not None and _shared(ours) == _shared(theirs):
        shown = number(round(rate, 6))
        fix, own = f"Use p={shown}.", {**ways.setting(ours.site, p=shown), **ways.attribute(ours.site, "p", shown)}
    for function, module in forms if not own else ():
        own |= _with_helper(ways.named(function, ways.replaced(ours.site, function, module)), theirs)
    problem = "The dropout differs from the reference's in {layers}."
    return Diagnosis("dropout", problem, fix, *does, blamed, group=fix, ways=own)


def _sample(unit: Unit) -> Node:
    return next(iter(unit.leaves))


def _rate(side: Structure, unit: Unit) -> float | None:
    for node in ancestry([unit.site], lambda item: item is not unit.site and item not in side.graph.static)[0]:
        constant = number_in(node.arguments.get("other")) or number_in(node.arguments.get("self"))
        if constant is not None and side.graph.static.get(node):
            if node.op in ("ge", "gt"):
                return constant
            if node.op in ("lt", "le") or (node.op == "add" and 0 < constant < 1):
                return 1 - constant
    return None


def _shared(unit: Unit) -> str:
    """What one element of the mask drops."""
    mask, whole = _sample(unit), unit.site
    if mask.size == whole.size:
        return "elements"
    if mask.size == whole.shape[0]:
        return "samples"
    return "channels" if mask.size in (whole.shape[0] * whole.shape[1], whole.shape[0] * whole.shape[-1]) else "slices"


def _in_words(side: Structure, unit: Unit | None) -> str:
    if unit is None:
        return "has no dropout"
    rate, sample = _rate(side, unit), _sample(unit)
    if rate is None:
        return f"adds {sample.op} noise of shape {sample.shape}"
    mask = f", by a mask of shape {sample.shape} over {unit.site.shape}" * (_shared(unit) == "slices")
    return f"drops {number(round(rate, 6))} of the {_shared(unit)}{mask}"


def _forms(unit: Unit, rate: str, always: bool) -> Iterator[tuple[str, str]]:
    """The function and the module for the reference's dropout, whatever the batch size."""
    mode, rank = "True" if always else "self.training", len(unit.site.shape) - 2
    suffix = {"elements": "", "channels": f"{rank}d"}.get(_shared(unit))
    if suffix is not None:
        yield f"F.dropout{suffix}({{}}, {rate}, {mode})", "" if always else f"nn.Dropout{suffix}({rate})"
    if suffix:
        yield f"F.dropout{suffix}({{}}.movedim(-1, 1), {rate}, {mode}).movedim(1, -1)", ""
    if _shared(unit) == "samples":
        yield f"drop_path({{}}, {rate}, {mode})", ""


def _advice(unit: Unit, function: str) -> str:
    if _shared(unit) == "samples":
        return 'Drop whole samples at that rate, as torchvision.ops.StochasticDepth does in its "row" mode.'
    return f"Use {function.format('x')}" + ", with the channels on axis 1" * (_shared(unit) == "channels") + "."


def _with_helper(found: Ways, unit: Unit) -> Ways:
    helpers = [_DROP_PATH] * (_shared(unit) == "samples")
    return {name: [*(Define(edits[0].at, each) for each in helpers), *edits] for name, edits in found.items()}
