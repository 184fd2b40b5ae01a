"""Naming the smallest difference by what each side's operations are. The first rule that fits decides."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from portproof.diagnose import (
    activations,
    axes,
    kernels,
    layers,
    masks,
    non_finite,
    randomness,
    recurrence,
    resizing,
    scaling,
    tables,
)
from portproof.diagnose.grafting import Difference, Part, as_the_reference
from portproof.diagnose.norms import epsilons
from portproof.ir.code import as_code, in_words, spelling
from portproof.ir.node import Node, ancestry
from portproof.ir.replay import ReplayError
from portproof.ir.vocabulary import PADS
from portproof.mapping import spread
from portproof.mapping.cells import VIEWS, behind_moves
from portproof.mapping.diagnosis import Diagnosis
from portproof.mapping.matching import relative_error

Rule = Callable[[Difference], Diagnosis | None]


def name(difference: Difference, in_loss: bool) -> Diagnosis:
    rules: list[Rule] = [non_finite.explain, axes.explain_head_count, randomness.explain, recurrence.explain]
    rules += [
        layers.unpaired,
        layers.statistics,
        kernels.explain_normalised,
        lambda each: scaling.explain(each, in_loss),
        masks.explain,
    ]
    rules += (
        [_loss]
        if in_loss
        else [
            _movement,
            _order,
            tables.explain,
            kernels.explain_prepared,
            _activation,
            _one_kind,
            recurrence.explain_result,
            _wiring,
        ]
    )
    found = next((diagnosis for rule in rules if (diagnosis := _by(rule, difference))), None) or _unexplained(
        difference
    )
    return completed(found, difference)


def _by(rule: Rule, difference: Difference) -> Diagnosis | None:
    try:
        return rule(difference)
    except (ReplayError, NotImplementedError):  # its measurements can't be taken of these tensors, such as complex ones
        return None


def completed(found: Diagnosis, difference: Difference) -> Diagnosis:
    """Fill in what a rule left unsaid."""
    ours, theirs = difference.ours, difference.theirs
    if not found.patches:
        trial = difference.trial
        found = replace(found, patches=difference.patches, error=trial.before, error_after_fix=trial.after)
    is_omission = found.cause in ("scale", "activation", "missing-layer")
    moves = [node for node in ours.dynamic if not node.origin.stock and not is_omission]
    blamed = found.blamed or tuple(ours.steps or moves)
    if not blamed:
        site = difference.site
        reader = site.reader or next(iter(ours.side.graph.consumers.get(site.node, ())), site.node)
        found, blamed = replace(found, line="between"), (*ours.inputs[:1], reader)
    else:
        blamed = (*blamed[:2], *_fixed_tensors(ours, blamed), *blamed[2:])
    values = difference.values()
    return replace(
        found,
        blamed=blamed,
        counterparts=found.counterparts or tuple(theirs.steps or theirs.dynamic or [theirs.result]),
        port_does=found.port_does or _doing(ours),
        reference_does=found.reference_does or _doing(theirs),
        fix=found.fix or as_the_reference(theirs),
        evidence={**(spread.pictures(*values) if values else {}), **found.evidence},
    )


def _fixed_tensors(ours: Part, blamed: tuple[Node, ...]) -> list[Node]:
    """A wrong table or mask is mended where it is made."""
    graph = ours.side.graph
    held = [item for node in blamed for item in node.inputs if item in graph.static]
    leaves = ancestry(held, lambda node: node.is_leaf)[1]
    return [leaf for leaf in leaves if leaf.origin.made_at and not ours.side.is_trainable(leaf)][:1]


def _doing(part: Part) -> str:
    return in_words(part.dynamic).replace("nothing", "passes the tensor on")


def _loss(difference: Difference) -> Diagnosis:
    ours, theirs = difference.ours, difference.theirs
    squashes = [
        Counter(node.op for node in part.having("_softmax", "_log_softmax", "sigmoid", "log"))
        for part in (ours, theirs)
    ]
    if squashes[0] != squashes[1] and all(
        len(part.steps) == sum(n.values()) for part, n in zip((ours, theirs), squashes, strict=True)
    ):
        return Diagnosis(
            "loss-logits", "The loss takes logits on one side and probabilities on the other.", line="call"
        )
    calls = {node.origin.call for node in ours.steps}
    entropies = {call for call in calls if "entropy" in call or call == "nll_loss"}
    if len(calls) == 1 and entropies and not theirs.having("pow", "square", "tanh"):
        fix = f"Check weight, pos_weight, label_smoothing and ignore_index of {min(calls)}. {as_the_reference(theirs)}"
        return Diagnosis(
            "loss-arguments", f"{min(calls)} is called with other settings than the reference's loss.", fix
        )
    blamed = _unmatched(ours, theirs)
    return Diagnosis("loss-formula", "The loss is computed by another formula in {layers}.", blamed=blamed, line="call")


def _unmatched(ours: Part, theirs: Part) -> tuple[Node, ...]:
    """The port's operations, those that the reference lacks first."""
    known = {node.op for node in theirs.steps}
    return tuple(sorted(ours.steps, key=lambda node: node.op in known))


def _same_inputs(difference: Difference) -> bool:
    cuts = difference.segment.cuts
    held = {cuts[node].reference if node in cuts else node.name for node in difference.ours.inputs}
    return held == {node if node in difference.segment.holders else node.name for node in difference.theirs.inputs}


def _movement(difference: Difference) -> Diagnosis | None:
    ours, theirs = difference.ours, difference.theirs
    moves = [node for node in (*ours.dynamic, *theirs.dynamic) if node.kind == "move" and node.op not in VIEWS]
    # A bias or an activation may come before a crop on one side, and after it on the other.
    commutes = (
        moves and _signature(ours) == _signature(theirs) and all(node.kind == "elementwise" for node in ours.steps)
    )
    if ((ours.steps or theirs.steps) and not commutes) or not _same_inputs(difference):
        return None
    own = tuple(node for node in moves if node.side == "port")
    after_transposed = any(behind_moves(node).arguments.get("transposed") for node in _with_sources(ours.inputs))
    if any(node.op in PADS for node in moves) or (moves and after_transposed):
        return Diagnosis("padding", "The tensor is padded or cropped differently in {layers}.", blamed=own, line="call")
    if any(node.op == "cat" for node in moves) and len(ours.inputs) > 1 and not _is_reshaped(ours, theirs):
        return Diagnosis("wiring", "Tensors are joined differently from the reference's in {layers}.", line="call")
    if any(node.op in ("slice", "select") for node in moves) and not _same_cells(difference):
        return Diagnosis("wiring", "Another part of the tensor is passed on in {layers}.", line="call")
    if not moves and difference.values() is not None and not _same_cells(difference):
        # An earlier fix stands between the two, as where a block's input is mended and its skip is not.
        return Diagnosis("wiring", "The wrong tensor is passed on at {layers}.", line="call")
    blamed = [node for node in ours.dynamic if not node.origin.stock or node.op not in VIEWS] or _earlier_moves(
        difference
    )
    blamed.sort(key=lambda node: node.op not in ("reshape", "pixel_shuffle", "pixel_unshuffle", "channel_shuffle"))
    does = [as_code(part.dynamic).removeprefix("out = ") or in_words(part.dynamic) for part in (ours, theirs)]
    problem = "The same values arrive in another order in {layers}."
    return Diagnosis("layout", problem, "", does[0], does[1], tuple(blamed), line="call", alike=in_words(blamed))


def _is_reshaped(ours: Part, theirs: Part) -> bool:
    return bool(ours.having("reshape") or theirs.having("reshape"))


def _with_sources(nodes: list[Node]) -> list[Node]:
    return [*nodes, *(item for node in nodes if node.op == "add" for item in node.inputs)]


def _same_cells(difference: Difference) -> bool:
    values = difference.values()
    return values is not None and relative_error(*(value.flatten().sort()[0] for value in values)) < 1e-5


def _earlier_moves(difference: Difference) -> list[Node]:
    """A pointwise operation agrees in any order, so the move at fault may lie before the last cut point."""
    node, moves = difference.ours.inputs[0], []
    while node.inputs and node.kind in ("elementwise", "move", "norm"):
        moves += [node] if node.kind == "move" else []
        node = node.inputs[0]
    return moves


def _signature(part: Part) -> list[str]:
    return [spelling(node) if node.kind in ("elementwise", "softmax") else node.kind for node in part.steps]


def _order(difference: Difference) -> Diagnosis | None:
    ours, theirs = _signature(difference.ours), _signature(difference.theirs)
    if ours == theirs or Counter(ours) != Counter(theirs) or not _same_inputs(difference):
        return None
    fix = f"Apply them in the reference's order: {in_words(difference.theirs.steps)}."
    return Diagnosis("layer-order", "The same operations come in another order in {layers}.", fix, line="call")


def _activation(difference: Difference) -> Diagnosis | None:
    ours, theirs = difference.ours, difference.theirs
    if not _same_inputs(difference) or len(ours.inputs) != 1:
        return None
    if not (activations.is_pointwise(ours) and activations.is_pointwise(theirs)):
        kinds = [{node.kind for node in part.steps} for part in (ours, theirs)]
        if (
            kinds[0] | kinds[1] <= {"softmax", "elementwise"}
            and _signature(ours) != _signature(theirs)
            and any("softmax" in each for each in kinds)
        ):
            return Diagnosis("activation", "The activation differs from the reference's in {layers}.")
        return None
    used, wanted = activations.recognise(ours), activations.recognise(theirs)
    does = ["applies no activation" if code == "x" else code or "" for code in (used, wanted)]
    if used == "x":
        problem, fix = "The reference's activation is missing at {layers}.", f"Apply {wanted}."
    elif wanted == "x":
        problem, fix = "There is an activation in {layers} that the reference lacks.", "Remove it."
    else:
        problem, fix = "The activation differs from the reference's in {layers}.", f"Use {wanted}."
    lone = (
        {"lone": ("extra" if wanted == "x" else "missing", used if wanted == "x" else wanted)}
        if "x" in (used, wanted)
        else {}
    )
    return Diagnosis(
        "activation", problem, fix if wanted else "", does[0], does[1], alike=f"{used} {wanted}", evidence=lone
    )


def _is_norm(part: Part) -> bool:
    return bool(
        part.having("norm", "var", "std", "var_mean")
        or list(epsilons(part.nodes))
        or (part.having("reduce") and part.having("rsqrt", "sqrt"))
    )


def _one_kind(difference: Difference) -> Diagnosis | None:
    """One operation without weights, on one side or on both."""
    ours, theirs = difference.ours, difference.theirs
    if ours.having("resize") or theirs.having("resize"):
        does = [resizing.in_words(part.having("resize")[0]) if part.having("resize") else "" for part in (ours, theirs)]
        repeats = theirs.having("expand", "repeat", "cat", "index_select")
        fix = resizing.fix_for(theirs.having("resize")[0]) if does[1] else 'Use mode="nearest".' if repeats else ""
        return Diagnosis(
            "resize", "The resizing differs from the reference's in {layers}.", fix, does[0], does[1], alike=fix
        )
    if not ours.steps or not theirs.steps:
        part = ours if ours.steps else theirs
        noun = "normalisation" if _is_norm(part) else "pooling" if part.having("pool", "reduce") else ""
        if noun == "pooling" and (theirs if ours.steps else ours).having("select", "slice", "index", "index_select"):
            return Diagnosis("pooling", "One side pools where the other picks a position, in {layers}.", line="call")
        return layers.lone(difference, noun, extra=part is ours) if noun and _same_inputs(difference) else None
    if _is_norm(ours) or _is_norm(theirs) or any(node.origin.call == "local_response_norm" for node in ours.steps):
        epsilon = [[value for _, _, value in epsilons(part.nodes)] for part in (ours, theirs)]
        only_epsilon = not any(part.having("reduce", "norm", "pool") for part in (ours, theirs)) and any(epsilon)
        problem = (
            "The epsilon is applied differently in {layers}."
            if only_epsilon
            else "Another statistic is used to normalise in {layers}."
        )
        return Diagnosis("norm-epsilon" if only_epsilon else "norm-statistic", problem, alike=in_words(ours.steps))
    pooling = [part.having("pool", "reduce", "softmax") for part in (ours, theirs)]
    if not all(pooling):
        return None
    ops = [{node.op.replace("amax", "max").replace("_safe", "") for node in nodes} for nodes in pooling]
    if ops[0] == ops[1] and not ours.having("pool"):
        return Diagnosis(
            "axis",
            f"{spelling(pooling[0][0])} runs over other axes than the reference's in {{layers}}.",
            blamed=tuple(pooling[0]),
        )
    return Diagnosis("pooling", "The pooling differs from the reference's in {layers}.", blamed=tuple(pooling[0]))


def _wiring(difference: Difference) -> Diagnosis | None:
    ours, theirs = difference.ours, difference.theirs
    if any(part.having("opaque", "other", "custom") for part in (ours, theirs)):
        return None
    if _same_inputs(difference):
        if len(ours.inputs) < 2 or max(len(ours.steps), len(theirs.steps)) > 2:
            return None
        return Diagnosis("wiring", "The same tensors are combined in another way in {layers}.", line="call")
    side = difference.segment.alignment.reference
    sources = [side.node_name(node) if node.kind != "input" else node.name for node in theirs.inputs]
    does = f"{in_words(theirs.dynamic) if theirs.dynamic else 'passes on the result'} of {' and '.join(sources)}"
    if len(theirs.inputs) > len(ours.inputs):
        problem = "A tensor that the reference merges in, such as a skip connection, is lost at {layers}."
    elif len(theirs.inputs) < len(ours.inputs):
        problem = "A tensor is merged in at {layers} that the reference leaves out."
    else:
        problem = "The wrong tensor is passed on at {layers}."
    named = ", ".join(f"{letter} is the result of {source}" for letter, source in zip("xyzuvw", sources, strict=False))
    fix = (
        f"{as_the_reference(theirs)} ({named})."
        if theirs.dynamic
        else f"Pass the counterpart of {sources[0]}'s result."
    )
    return Diagnosis("wiring", problem, fix, reference_does=does, line="call", alike=problem + in_words(theirs.dynamic))


def _unexplained(difference: Difference) -> Diagnosis:
    values = difference.values()
    where = f"the error sits {spread.in_words(*values)}" if values else "the shapes differ"
    problem = f"The result differs from the reference's in {{layers}}, and no known cause fits; {where}."
    return Diagnosis("unexplained", problem, blamed=_unmatched(difference.ours, difference.theirs), line="call")
