"""Differences in whole layers: one that a side lacks or uses twice, a bias, stored against batch statistics."""

from __future__ import annotations

from dataclasses import replace

from portproof.diagnose.grafting import Difference, Part
from portproof.ir.node import Node, ancestry
from portproof.mapping.diagnosis import Diagnosis
from portproof.mapping.structure import Structure
from portproof.mapping.units import Unit
from portproof.mapping.words import kind_in_words

_NORMALISING = ("add", "sub", "mul", "div", "neg")


def weight_shapes(unit: Unit) -> str:
    return ", ".join(str(leaf.shape) for leaf in unit.weights[:2])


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
    ours = [unit for unit in difference.ours.units if unit.weights]
    theirs = [unit for unit in difference.theirs.units if unit.weights]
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
        found = lone(difference, kind_in_words(unit), False, f"with weights {weight_shapes(unit)}")
        return replace(found, counterparts=(unit.site,))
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
        for unit in part.units:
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
    stored = [any("variance" in unit.leaves.values() for unit in part.units) for part in parts]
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
