"""Differences in whole layers: one that a side lacks, dropout, a recurrence, stored against batch statistics."""

from __future__ import annotations

from dataclasses import replace

from portproof.align.alignment import Diagnosis
from portproof.align.loops import Cell
from portproof.align.structure import Structure
from portproof.align.units import Unit
from portproof.causes.code import in_words, number
from portproof.causes.grafting import Difference, Part
from portproof.graph.node import Node, ancestry
from portproof.record.vocabulary import number_in

SAMPLING = "sampling layer"
_NORMALISING = ("add", "sub", "mul", "div", "neg")


def kind_in_words(unit: Unit) -> str:
    roles = set(unit.leaves.values())
    if unit.kind == "linear":
        return {"convolution": "convolution", "move": "embedding"}.get(unit.site.kind, "dense layer")
    if unit.kind == "affine":
        if "mean" in roles or unit.site.origin.call == "batch_norm":
            return "batch norm"
        return (
            "normalisation"
            if unit.site.kind == "norm" or len(roles) > 1
            else f"learnt {min(roles)}".replace("other", "weight")
        )
    return "recurrent layer" if unit.kind == "cell" else "dropout" if _draw(unit).op == "uniform" else "noise"


def weight_shapes(unit: Unit) -> str:
    return ", ".join(str(leaf.shape) for leaf in unit.weights[:2])


def _units(part: Part) -> list[Unit]:
    side = part.side
    return list(
        dict.fromkeys(
            unit for node in part.nodes for unit in (*side.starting_at.get(node, ()), side.owner.get(node)) if unit
        )
    )


def lone(difference: Difference, noun: str, extra: bool, detail: str = "", blamed: tuple[Node, ...] = ()) -> Diagnosis:
    """A layer on one side only. If the other side has it nearby, the two are later told as one change of order."""
    family = "norm" if "norm" in noun else noun
    evidence = {"lone": ("extra" if extra else "missing", family)}
    if extra:
        problem = f"The port has a {noun} that the reference lacks: {{layers}}."
        return Diagnosis(
            "extra-layer",
            problem,
            "Remove it.",
            f"{noun} {detail}".strip(),
            "nothing",
            blamed,
            alike=noun,
            evidence=evidence,
        )
    names = ", ".join(dict.fromkeys(difference.theirs.side.node_name(node) for node in difference.theirs.steps[-3:]))
    problem = f"The reference has a {noun} that the port lacks, at {{layers}}."
    fix = f"Add the counterpart of {names}: a {noun} {detail}".strip() + "."
    return Diagnosis("missing-layer", problem, fix, "", f"{noun} {detail}".strip(), alike=noun, evidence=evidence)


def unpaired(difference: Difference) -> Diagnosis | None:
    alignment = difference.segment.alignment
    pairer = alignment.pairer
    ours = [unit for unit in _units(difference.ours) if unit.weights]
    theirs = [unit for unit in _units(difference.theirs) if unit.weights]
    extra = [unit for unit in ours if unit not in pairer.partners and _is_layer(alignment.port, unit)]
    missing = [unit for unit in theirs if not pairer.takers.get(unit) and _is_layer(alignment.reference, unit)]
    if (reused := _reused(difference, ours, missing)) is not None:
        return reused
    if extra and missing and extra[0].kind == missing[0].kind == "affine":
        return None
    if (partial := _scale_or_bias(difference, extra, missing)) is not None:
        return partial
    if extra:
        detail = f"with weights {weight_shapes(extra[0])}"
        found = lone(difference, kind_in_words(extra[0]), True, detail, tuple(unit.site for unit in extra))
        is_stacked = any(other.site.origin.number == extra[0].site.origin.number for other in pairer.partners)
        fix = "Lower num_layers, or set bidirectional=False: the reference has fewer."
        return replace(found, fix=fix) if is_stacked and extra[0].site.kind == "recurrent" else found
    if missing:
        unit = next((unit for unit in missing if unit.kind != "affine"), missing[0])
        return lone(difference, kind_in_words(unit), False, f"with weights {weight_shapes(unit)}")
    return _bias(difference)


def _reused(difference: Difference, ours: list[Unit], missing: list[Unit]) -> Diagnosis | None:
    """A layer whose weights were paired at another use, where the reference has a layer of its own."""
    alignment = difference.segment.alignment
    for unit in ours:
        linked = {link.reference.leaf.name for leaf in unit.weights for link in alignment.mapping.of(leaf)}
        partners = [option.reference for option in alignment.pairer.partners.get(unit, ()) if option.is_linked]
        if unit not in alignment.pairer.partners:
            partners = [other for other in missing if other.kind == unit.kind]
        if linked and partners and linked.isdisjoint(leaf.name for leaf in partners[0].weights):
            problem = (
                f"The weights of {{layers}} are used where the reference uses {alignment.reference.name(partners[0])}."
            )
            does = ("uses one layer in two places", "has a layer for each")
            fix = "Call the layer that belongs here."
            return Diagnosis("wiring", problem, fix, *does, (unit.site,), alike="reused", line="call")
    return None


def _scale_or_bias(difference: Difference, extra: list[Unit], missing: list[Unit]) -> Diagnosis | None:
    """Weights on one side only that are no layer of their own: a bias added later, or a norm's scale and shift."""
    if len(extra) + len(missing) != 1 or (unit := [*extra, *missing][0]).kind != "affine":
        return None
    roles, parts = set(unit.leaves.values()), (difference.ours, difference.theirs)
    norms = [_norm_behind(part, unit) for part in parts]
    # A norm inside one part and before the other is a second norm.
    is_shared = all(norms) and (norms[0][0] in parts[0].nodes) == (norms[1][0] in parts[1].nodes)
    if roles <= {"scale", "shift"} and is_shared:
        noun = " and ".join(f"learnt {role}" for role in sorted(roles))
        blamed = (unit.site,) if extra else tuple(norms[0][:1])
        setting = "elementwise_affine" if blamed[0].op in ("native_layer_norm", "_fused_rms_norm") else "affine"
        if blamed[0].kind == "norm" and (blamed[0].origin.stock or missing):
            fix = f"Use {setting}={not extra}" + ("." if blamed[0].origin.stock else ", in the norm's nn.Module form.")
        else:
            fix = f"{'Remove' if extra else 'Add'} the {noun}."
    elif roles == {"shift"} and all(leaf.size in leaf.shape for leaf in unit.leaves):
        noun, blamed = "bias", (unit.site,) if extra else ()
        fix = "Remove the bias." if extra else f"Add a bias of {unit.weights[0].size} values."
    else:
        return None
    does = [f"has a {noun}", f"has no {noun.replace(' and ', ' or ')}"][:: 1 if extra else -1]
    problem = f"The port {does[0]} in {{layers}}; the reference {does[1]}."
    return Diagnosis("bias", problem, fix, does[0], does[1], blamed, (unit.end,) * len(missing), alike=fix)


def _norm_behind(part: Part, spare: Unit) -> list[Node]:
    """The operations that normalise a part's result, inside it or just before it, with no weights but `spare`'s."""
    static = part.side.graph.static
    inside, ends = ancestry(
        [part.result], lambda node: node in static or (node.kind != "move" and node.op not in _NORMALISING)
    )
    ends = [node for node in ends if node not in static]
    fused = ends if [node.kind for node in ends] == ["norm"] else []
    roots = {node for node in ends if node.op in ("rsqrt", "sqrt", "std", "pow") and node.size < part.result.size}
    found = fused or [node for node in inside if not roots.isdisjoint(node.inputs)]
    first = min((node.index for node in found), default=0)
    owners = {part.side.owner.get(node) for node in (*inside, *fused) if node.index >= first}
    return found if owners <= {None, spare} else []


def _is_layer(side: Structure, unit: Unit) -> bool:
    """As against a constant that is kept in a buffer."""
    return unit.kind != "affine" or any(map(side.is_trainable, unit.weights)) or len(unit.weights) > 2


def _bias(difference: Difference) -> Diagnosis | None:
    alignment = difference.segment.alignment
    for part in (difference.ours, difference.theirs):
        for unit in _units(part):
            spare = [cells.leaf for cells in unit.bias] if unit.end in part.nodes else []
            spare += [leaf for leaf, role in unit.leaves.items() if role in ("shift", "scale")]
            spare = [leaf for leaf in spare if not alignment.mapping.of(leaf) and part.side.is_trainable(leaf)]
            if not spare:
                continue
            is_extra = part is difference.ours
            partner = unit if is_extra else next((taker for taker, _ in alignment.pairer.takers.get(unit, ())), None)
            noun = "scale" if unit.leaves.get(spare[0]) == "scale" else "bias"
            does = [f"has a {noun}", f"has no {noun}"][:: 1 if is_extra else -1]
            fix = (
                f"Use bias={not is_extra}."
                if unit.kind == "linear"
                else f"{'Remove' if is_extra else 'Add'} the {noun}."
            )
            problem = f"The port {does[0]} in {{layers}}; the reference {does[1]}."
            return Diagnosis(
                "bias",
                problem,
                fix,
                does[0],
                does[1],
                (partner.site,) if partner else (),
                (unit.end,) * (not is_extra),
                alike=fix,
            )
    return None


def statistics(difference: Difference) -> Diagnosis | None:
    """One side normalises with its stored statistics, and the other with the batch's."""
    parts = (difference.ours, difference.theirs)
    stored = [any("variance" in unit.leaves.values() for unit in _units(part)) for part in parts]
    if stored[0] == stored[1] or not _uses_batch(parts[stored[0]]):
        return None
    does = [f"normalises with {'its stored' if each else 'the batch'} statistics" for each in stored]
    fix = (
        "Let the layer follow model.train(): do not call .eval() on it, or pass training=self.training."
        if stored[0]
        else (
            "Keep the layer in evaluation mode here, with track_running_stats=True; if it is frozen, call "
            ".eval() on it in train()."
        )
    )
    return Diagnosis("mode", "Batch norm is in the wrong mode in {layers}.", fix, does[0], does[1], alike=fix)


def _uses_batch(part: Part) -> bool:
    nodes = [*part.nodes, *(item for node in part.inputs for item in (node, *node.inputs))]
    fused = any(
        node.op == "batch_norm" and node.arguments["training"] and node.inputs[0].shape[0] > 1 for node in nodes
    )
    return fused or any(
        node.kind == "reduce" and 0 in (node.arguments.get("dim") or [0])
        for node in nodes
        if not isinstance(node.arguments.get("dim"), int)
    )


def _draw(unit: Unit) -> Node:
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


def _dropout_words(side: Structure, unit: Unit | None) -> str:
    if unit is None:
        return "drops nothing"
    rate, draw = _rate(side, unit), _draw(unit)
    if rate is None:
        return f"draws {draw.op} noise of shape {draw.shape}"
    shared = (
        "each cell alone"
        if draw.size == unit.site.size
        else f"by one mask of shape {draw.shape} over {unit.site.shape}"
    )
    return f"drops {number(round(rate, 6))} of the values, {shared}"


def dropout(difference: Difference) -> Diagnosis | None:
    alignment = difference.segment.alignment
    ours, theirs = (
        next((unit for unit in _units(part) if unit.kind == "random"), None)
        for part in (difference.ours, difference.theirs)
    )
    if ours is None and theirs is None:
        return None
    if ours is None and theirs is not None and (takers := alignment.pairer.takers.get(theirs)):
        ours = takers[0][0]
    if theirs is None and ours is not None and (partners := alignment.pairer.partners.get(ours)):
        theirs = partners[0].reference
    if any(unit.kind == "cell" for unit in _units(difference.theirs)) and ours is None:
        fix = "PyTorch's recurrent layers have no dropout inside a step: loop over a cell, with one mask for all steps."
        return Diagnosis("dropout", "The reference's recurrent layer has dropout that {layers} lacks.", fix)
    does = (_dropout_words(alignment.port, ours), _dropout_words(alignment.reference, theirs))
    blamed = (ours.site, _draw(ours)) if ours else ()
    if (ours is None or theirs is None) and (only := ours or theirs) and _draw(only).op != "uniform":
        return lone(difference, SAMPLING, ours is not None, blamed=blamed)
    if alignment.pass_name in ("eval", "resized") and (ours is None or theirs is None):
        problem = (
            "Dropout stays on in evaluation mode in {layers}."
            if ours
            else "The reference keeps its randomness in evaluation mode, at {layers}."
        )
        fix = f"Pass training={'self.training' if ours else True} to F.dropout" + (
            ", or use nn.Dropout." if ours else "."
        )
        return Diagnosis("mode", problem, fix, *does, blamed, alike=fix)
    if theirs is None:
        problem = "The port has dropout that the reference lacks: {layers}."
        return Diagnosis(
            "dropout", problem, "Remove it.", *does, blamed, alike="extra", evidence={"lone": ("extra", does[0])}
        )
    fix = _dropout_fix(alignment.reference, theirs)
    if ours is None:
        problem = "The reference has dropout that the port lacks, at {layers}."
        kind = "path" if _draw(theirs).size == theirs.site.shape[0] else "cells"
        return Diagnosis(
            "dropout", problem, fix, *does, alike=f"missing {kind}", evidence={"lone": ("missing", does[1])}
        )
    if does[0] == does[1] and _rate(alignment.port, ours) is None:
        return None  # the noise is alike; what is done with it differs
    return Diagnosis("dropout", "The dropout differs from the reference's in {layers}.", fix, *does, blamed, alike=fix)


def _dropout_fix(side: Structure, unit: Unit) -> str:
    rate, draw = _rate(side, unit), _draw(unit)
    if rate is None:
        return ""
    shown = number(round(rate, 6))
    if draw.size == unit.site.size:
        return f"Use F.dropout(x, {shown}, self.training)."
    if draw.size == unit.site.shape[0]:
        return f'Drop whole samples: torchvision.ops.stochastic_depth(x, {shown}, "row", self.training).'
    return (
        f"Share the mask as the reference does, x * F.dropout(x.new_ones{draw.shape}, {shown}, "
        "self.training); nn.Dropout1d and nn.Dropout2d drop whole channels."
    )


def recurrence(difference: Difference) -> Diagnosis | None:
    ours, theirs = (
        [unit for unit in _units(part) if isinstance(unit, Cell)] for part in (difference.ours, difference.theirs)
    )
    pairer = difference.segment.alignment.pairer
    if not ours or not theirs or any(unit not in pairer.partners for unit in ours):
        return None
    steps = [
        [node for node in part.dynamic if part.side.in_loop(node)] for part in (difference.ours, difference.theirs)
    ]
    masked = [any(node.op == "where" or node.arguments.get("mask") is not None for node in nodes) for nodes in steps]
    if masked[0] != masked[1]:
        does = [f"{'holds' if each else 'updates'} its state on padded steps" for each in masked]
        fix = "Hold the state over padding: h = torch.where(real, new_h, h)." if masked[1] else "Run over every step."
        return Diagnosis(
            "mask", "Padding is treated differently in {layers}.", fix, does[0], does[1], (ours[0].site,), line="call"
        )
    hints = []
    if any(node.op in ("clamp", "hardtanh", "minimum", "clamp_min") for node in steps[1]):
        hints.append("its gates use a hard sigmoid")
    if theirs[0].dimensions[0] == 3 and len(theirs[0].biases) < 2:
        hints.append("it resets the state before the product (reset_after=False), which nn.GRU can't")
    detail = f": {' and '.join(hints)}" if hints else ""
    fix = f"Write the cell as the reference does, in a loop over time{detail}. Check its first state too."
    does = [in_words(nodes[-14:]) for nodes in steps]
    return Diagnosis(
        "recurrent", "The recurrence differs from the reference's in {layers}.", fix, does[0], does[1], (ours[0].site,)
    )
