"""bias: a layer's bias, or a norm's scale and shift, on one side only."""

from __future__ import annotations

from portproof.diagnose import ways
from portproof.diagnose.grafting import Difference, Part
from portproof.diagnose.ways import Ways
from portproof.ir.node import Node, ancestry
from portproof.mapping.diagnosis import Diagnosis
from portproof.mapping.units import Unit

_NORMALISING = ("add", "sub", "mul", "div", "neg")


def explain_apart(difference: Difference) -> Diagnosis | None:
    """Weights on one side only that are no layer of their own: a bias added later, or a norm's scale and shift."""
    extra, missing = difference.unpaired()
    own: Ways = {}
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
            own = ways.setting(blamed[0], **{setting: not extra})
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
    return Diagnosis("bias", problem, fix, does[0], does[1], blamed, (unit.end,) * len(missing), group=fix, ways=own)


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


def explain(difference: Difference) -> Diagnosis | None:
    alignment = difference.segment.alignment
    if any(difference.unpaired()):
        return None
    for part in (difference.ours, difference.theirs):
        for unit in part.units:
            spare = [elements.leaf for elements in unit.bias] if unit.end in part.nodes else []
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
                group=fix,
                ways=ways.setting(partner.site, bias=not is_extra) if partner and noun == "bias" else {},
            )
    return None
