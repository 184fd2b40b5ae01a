"""The gradients check: the real backward pass against the real reference's, and each term's alone, layer by layer."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch

from portproof.checks.comparison import Comparison
from portproof.checks.judging import observed_probe
from portproof.checks.losses import frozen
from portproof.checks.losses.backward import Backward, GradientMismatch
from portproof.checks.passes import AlignedPass
from portproof.checks.real import NUDGES, RealRun, Tensors, held
from portproof.frontends.reference import tensors
from portproof.ir.lines import interleaved
from portproof.ir.node import Graph, Node
from portproof.ir.place import Place
from portproof.ir.reference import Observation
from portproof.ir.replay import Replay, ReplayError
from portproof.ledger.distance import root_mean_square
from portproof.ledger.ledger import Ledger, Obligation
from portproof.mapping.alignment import Leaves
from portproof.observe.hooks import hook_lines, without_activation_hooks, without_hooks
from portproof.report.finding import MODEL_CHECKS, Finding, Outcome
from portproof.report.text import some_of
from portproof_shared.probes import sample_elements

TOLERANCE = 2e-4  # with the port held to the reference's values at every cut point
REAL_TOLERANCE = 1e-3
# End to end, one flipped ReLU moves a deep network's gradients by per cents.
REAL_CEILING = 0.25
# In float64 both sides' weights take four times the model's memory, so a larger model gets a wider limit instead.
PRECISE_UP_TO, COARSE = 250_000_000, 1e-2
_DIRECTIONS = 4  # along which a gradient is compared where the mapping is no index map
_ALONE, _FROZEN, _HOOKS = "each term alone, layer by layer", "which weights learn", "hooks on gradients"


def _is_wanted(comparison: Comparison) -> bool:
    return not {"gradients", "updates"}.isdisjoint(comparison.options.checks)


def declare(comparison: Comparison) -> None:
    ledger, reference = comparison.ledger, comparison.reference
    if _is_wanted(comparison):
        observed = reference.observed("losses", "probe")
        for subject in (_ALONE, _FROZEN, *(observed.gradients if observed else ())):
            ledger.owe("gradients", subject)
        if reference.gradient_failure:
            ledger.leave("gradients", reference.gradient_failure)


def _squares(findings: Sequence[Finding], side: str) -> list[tuple[str, float]]:
    """The L2 terms of this side only. A weight decay may stand for them, so they are left out of the gradients."""
    penalties = [each.evidence["l2"] for each in findings if "l2" in each.evidence]
    return [item for each in penalties if each["side"] == side for item in each["coefficients"].items()]


def real_run(comparison: Comparison, observed: Observation, findings: Sequence[Finding]) -> RealRun:
    """The losses on probe weights, with their backward pass if that is compared."""
    squares = _squares(findings, "port")

    def total(terms: Tensors) -> torch.Tensor:
        return terms["total"] - sum(factor * comparison.port.tensor(name).square().sum() for name, factor in squares)

    is_compared = _is_wanted(comparison) and not comparison.reference.gradient_failure
    kept = functools.partial(_sampled, comparison)
    return RealRun(comparison, "losses", "probe", observed, total if is_compared else None, kept)


def check(run: RealRun, aligned: AlignedPass, can_replay: bool, outcome: Outcome) -> dict[object, float]:
    """Adds to `outcome`, and returns each goal's share of the reference's gradient."""
    comparison, ledger = run.comparison, run.comparison.ledger
    if not _is_wanted(comparison) or comparison.reference.gradient_failure:
        return {}
    comparison.options.progress("Comparing gradients")
    upstream = comparison.differing(*MODEL_CHECKS, "losses")
    upstream -= {key for each in outcome.findings if "l2" in each.evidence for key in each.explains}
    expected = _expected(comparison, run.observed, outcome.findings)
    alone = ledger.owe("gradients", _ALONE)
    findings, shares, reached = _layer_by_layer(comparison, aligned, alone) if can_replay else ([], {}, None)
    # One nudge may miss the very kink that TensorFlow's rounding flipped. With the layers shown right, more are tried.
    nudges = (*NUDGES, 4, -4) if alone.agrees else NUDGES
    real = _held_to(comparison, ledger, lambda way: run.result(way).gradients, expected, nudges)
    wrong = [each for each in real.values() if each.differs]
    if alone.is_open:
        ledger.skip(*alone.key, "portproof's copy of the reference can't follow it. The real gradients were compared.")
    # On a line that is wrong already, the gradient is that of our stand-in for its fix.
    faulty = {_line(each) for each in comparison.findings if each.where and comparison.fails([each])}
    if any(_line(each) in faulty for each in findings):
        findings = [each for each in findings if _line(each) not in faulty]
        alone.follows |= upstream
    outcome.findings += [each.explaining(alone, *wrong) for each in findings]
    if reached is None:
        reached = {name for name, gradient in expected.items() if gradient.any()}
    outcome.observed(ledger.owe("gradients", _FROZEN), frozen.on_one_side(comparison, reached))
    for each in real.values():
        each.follows |= upstream
        if each.entry.status == "unmeasured" and each.entry.error is not None and (alone.agrees or upstream):
            ledger.skip(*each.key, f"{each.entry.reason} Layer by layer it agrees.")
    if wrong and not comparison.fails(
        each for each in (*comparison.findings, *outcome.findings) if "l2" not in each.evidence
    ):
        _unrecorded(
            run, {name: each for name, each in real.items() if each.differs}, bool(upstream or findings), outcome
        )
    return shares


def tables_differ(run: RealRun, aligned: AlignedPass, findings: Sequence[Finding]) -> bool:
    """On a further batch, which may be the first to send a gradient to some row, such as the padding's."""
    comparison, units = run.comparison, aligned.alignment.reference.units
    if not _is_wanted(comparison) or comparison.reference.gradient_failure:
        return False
    tables = {leaf.name for unit in units if unit.kernel and unit.site.kind == "move" for leaf in unit.weights}
    expected, trial = _expected(comparison, run.observed, findings), Ledger()
    owed = _held_to(comparison, trial, lambda way: run.result(way).gradients, expected) if tables else {}
    return any(owed[name].differs for name in tables & owed.keys())


def _line(finding: Finding) -> tuple[str, int] | None:
    return next(((place.file, place.line) for place in finding.where), None)


def _expected(comparison: Comparison, observed: Observation, findings: Sequence[Finding]) -> dict[str, torch.Tensor]:
    expected = tensors(observed.gradients)
    for name, factor in _squares(findings, "reference"):
        if name in expected:
            weight = comparison.passes.recordings.weight(name).reshape(-1)
            expected[name] = expected[name] - 2 * factor * weight[sample_elements(len(weight))]
    return {
        name: _directions(len(gradient)) @ gradient.float() if _is_computed_from(comparison, name) else gradient
        for name, gradient in expected.items()
    }


def _is_computed_from(comparison: Comparison, name: str) -> bool:
    return any(link.role == "computed" for link in comparison.mapping.of_reference(name))


def _directions(count: int) -> torch.Tensor:
    return torch.randn((_DIRECTIONS, count), generator=torch.Generator().manual_seed(0)).sign() / count**0.5


def _along_directions(comparison: Comparison, name: str, ours: Tensors) -> torch.Tensor:
    """map_weights() has no backward pass, so the chain rule goes through it by central differences."""
    mapping, probe = comparison.mapping, comparison.passes.recordings.weight
    keys = {link.port.leaf.name for link in mapping.of_reference(name)} & ours.keys()
    weight = probe(name)
    elements = torch.from_numpy(sample_elements(weight.numel()))
    step = 1e-2 * root_mean_square(weight.numpy()) * len(elements) ** 0.5

    def loss(shift: torch.Tensor) -> float:
        moved = weight.flatten().index_add(0, elements, shift).reshape(weight.shape)
        values = mapping.convert(lambda key: moved if key == name else probe(key))
        return sum(float((values[key].double() * ours[key]).sum()) for key in keys)

    return torch.tensor([(loss(step * way) - loss(-step * way)) / (2 * step) for way in _directions(len(elements))])


def _sampled(comparison: Comparison, ours: Tensors) -> dict[str, torch.Tensor]:
    """The port's gradients at those elements of the reference's weights that a trace holds."""
    found, weights = {}, comparison.port.weights
    for name in comparison.reference.weights:
        links = [link for link in comparison.mapping.of_reference(name) if link.role == "same"]
        if _is_computed_from(comparison, name):
            if comparison.reference.weights[name].trainable:
                found[name] = _along_directions(comparison, name, ours)
        elif links and all(weights[link.port.leaf.name].trainable for link in links):
            flat = torch.zeros(links[0].reference.leaf.size)
            for link in (link for link in links if link.port.leaf.name in ours):
                link.reference.write(flat, link.factor * link.port.read(ours[link.port.leaf.name]))
            found[name] = flat[sample_elements(len(flat))]
    return found


def _held_to(
    comparison: Comparison,
    ledger: Ledger,
    ours: Callable[[int], Tensors],
    expected: Tensors,
    nudges: Sequence[int] = NUDGES,
) -> dict[str, Obligation]:
    names = list(expected)
    sizes = [root_mean_square(value.nan_to_num(0, 0, 0).numpy()) for value in expected.values()]
    limit = max(
        REAL_TOLERANCE,
        comparison.settings.tolerance.get("gradients", 0),
        30 * comparison.settings.tolerance.get("forward", 0),
    )
    found = {}
    for position, name in enumerate(names):
        owed = ledger.owe("gradients", name)
        # A gradient that is zero in theory (a bias before a norm) is judged against its neighbours.
        scale = max(1e-2 * max(sizes[max(position - 2, 0) : position + 3]), 1e-4 * max(sizes))
        if name in ours(0):
            held(
                comparison,
                owed,
                functools.partial(lambda key, way: ours(way)[key], name),
                expected[name],
                limit,
                scale,
                REAL_CEILING,
                nudges,
            )
        elif any(link.role == "same" for link in comparison.mapping.of_reference(name)):
            ledger.forget([owed.key])  # frozen in the port, which has an entry of its own
            continue
        else:
            # The port has no such weight, which is right only if the reference's never moves.
            owed.compare(0 * expected[name].numpy(), expected[name].numpy(), 10 * limit, scale=scale)
        found[name] = owed
    return found


def _layer_by_layer(
    comparison: Comparison, aligned: AlignedPass, owed: Obligation
) -> tuple[list[Finding], dict[object, float], set[str] | None]:
    """The findings, each goal's share, and the weights that a gradient reaches. Leaves `owed` open if it can't tell."""
    sweep, goals = aligned.sweep, [goal for goal in aligned.alignment.goals if not goal.name]
    tolerance = max(TOLERANCE, comparison.settings.tolerance.get("gradients", 0), 10 * aligned.tolerance)
    if not goals or aligned.alignment.unexamined:
        return [], {}, None
    try:
        backward = Backward(sweep, goals)
        shares = _shares(backward)
        reached = {leaf.name for each in backward.reference for leaf, size in each.sizes.items() if size}
        errors = list(backward.mismatches(backward.port(), 0.0))
        if _past(errors, tolerance) and comparison.port.size <= PRECISE_UP_TO:
            del backward
            backward = Backward(sweep, goals, torch.float64)
            errors = list(backward.mismatches(backward.port(), 0.0))
        elif _past(errors, tolerance):
            tolerance = max(tolerance, COARSE)
        if (mismatches := _past(errors, tolerance)) and not _replays_learn_alike(comparison, aligned):
            return [], {}, None
    except (ReplayError, RuntimeError):
        return [], {}, None
    owed.hold(max((each.error if each.is_finite else math.inf for each in errors), default=0.0), tolerance)
    return comparison.diagnostician.of_gradients(backward, mismatches, tolerance) if mismatches else [], shares, reached


def _past(errors: list[GradientMismatch], tolerance: float) -> list[GradientMismatch]:
    return [each for each in errors if not each.error <= tolerance]


def _replays_learn_alike(comparison: Comparison, aligned: AlignedPass) -> bool:
    """Whether each side's graph gives that side's real gradients. Only then may the two graphs accuse a port."""
    alignment, observed = aligned.alignment, comparison.reference.observed("losses", "probe")
    assert observed is not None

    @functools.cache
    def twin(way: int) -> Tensors:
        probe = observed_probe(comparison, aligned, "probe", way)
        found = _replayed(
            alignment.reference.graph, {name: probe.weight(name) for name in observed.gradients}, probe.leaf
        )
        return {name: each.reshape(-1)[sample_elements(each.numel())] for name, each in found.items()}

    real = real_run(comparison, observed, ())
    leaves = Leaves(alignment, observed_probe(comparison, aligned, "probe"))
    recorded = _sampled(comparison, _replayed(alignment.port.graph, real.weights, leaves))
    owed = [
        *_held_to(comparison, Ledger(), twin, tensors(observed.gradients)).values(),
        *_held_to(comparison, Ledger(), lambda way: real.result(way).gradients, recorded).values(),
    ]
    return not any(each.differs for each in owed)


def _replayed(graph: Graph, weights: Tensors, other: Callable[[Node], torch.Tensor | None]) -> Tensors:
    """The gradients of a graph's total."""
    names = [node.name for node in graph.leaves("weight") if node.name in weights]
    leaves = {name: weights[name].detach().float().requires_grad_() for name in names}
    replay = Replay(lambda node: leaves[node.name] if node.kind == "weight" and node.name in leaves else other(node))
    total = replay.value(graph.outputs["total"]).sum()
    found = torch.autograd.grad(total, list(leaves.values()), allow_unused=True) if total.requires_grad else ()
    dense = {name: each.to_dense() for name, each in zip(leaves, found, strict=False) if each is not None}
    return {name: dense.get(name, torch.zeros_like(leaf)) for name, leaf in leaves.items()}


def _shares(backward: Backward) -> dict[object, float]:
    """Known only for terms that were compared one by one."""
    is_learnt = backward.sweep.alignment.reference.is_trainable
    sizes = [math.hypot(*(size for leaf, size in each.sizes.items() if is_learnt(leaf))) for each in backward.reference]
    total, pairs = sum(sizes), zip(backward.groups, sizes, strict=True)
    return {group[0].end: size / total for group, size in pairs if len(group) == 1 and total}


def _unrecorded(run: RealRun, wrong: Mapping[str, Obligation], is_waived: bool, outcome: Outcome) -> None:
    """The real gradients differ, and no finding that fails says why. Hooks are tried: no recording sees them."""
    comparison, port, reference = run.comparison, run.comparison.port, run.comparison.reference
    programs = [port, *filter(None, [reference.program])]
    unpaired = [name for name in wrong if not comparison.mapping.of_reference(name)]
    names = [link.port.leaf.name for name in wrong for link in comparison.mapping.of_reference(name)[:1]]
    if is_waived:
        # An accepted finding changes the gradients, but must not hide a hook.
        with without_activation_hooks(port.model) as places:
            plain = run.run().gradients
        if not places:
            return
        owed = comparison.ledger.owe("gradients", _HOOKS)
        for name, gradient in plain.items():
            owed.compare(run.result(0).gradients[name].numpy(), gradient.numpy(), REAL_TOLERANCE)
        outcome.findings += [_finding(names, wrong, "Remove the hook.", True, places).explaining(owed)] * owed.differs
        return

    def agree_now() -> bool:
        observed = reference.observed("losses", "probe") or run.observed
        again = real_run(comparison, observed, outcome.findings)
        owed = _held_to(
            comparison,
            Ledger(),
            lambda way: again.result(way).gradients,
            _expected(comparison, observed, outcome.findings),
        )
        return not any(each.differs for each in owed.values())

    with without_hooks(weight for program in programs for weight in program.model.parameters()) as had_hooks:
        on_weights = had_hooks and agree_now()
        with without_activation_hooks(port.model) as places:
            on_activations = not on_weights and agree_now()
    around = port.constructed(names[-1]) if names else (port.functions.place("losses"),)
    if on_weights:
        fix = "Remove the hook on the weights, or give both sides an optimizer if it stands for clipping."
        finding = _finding(names, wrong, fix, True, interleaved([hook_lines(port.tensor(names[-1])), around]))
        if "updates" not in comparison.options.checks:
            for each in wrong.values():
                each.doubt(
                    "A hook on the weights changes their gradients. Add `updates` to --checks, which compares that."
                )
            return
        finding = replace(finding, evidence={"weight_hooks": True})
    elif on_activations:
        finding = _finding(names, wrong, "Remove the hook.", True, interleaved([places, around]))
    elif len(unpaired) == len(wrong):
        finding = _finding(
            unpaired, wrong, "The reference learns this weight. Give the port a parameter for it.", True, around
        )
    else:
        fix = "Look for a missing or an extra .detach(), a custom gradient, or a weight read with .item() or .numpy()."
        finding = _finding(names, wrong, fix, False, interleaved([places, around]))
    outcome.findings.append(finding.explaining(*wrong.values()))


def _finding(
    names: Sequence[str], wrong: Mapping[str, Obligation], fix: str, confirmed: bool, where: Sequence[Place]
) -> Finding:
    worst = max(each.entry.error or 0.0 for each in wrong.values())
    return Finding(
        "gradient",
        "error",
        "gradients",
        f"The real backward pass gives other gradients than the reference's for {some_of(names, 2)}.",
        fix,
        confirmed=confirmed,
        port=tuple(names),
        reference=tuple(wrong),
        where=tuple(where),
        error=worst if math.isfinite(worst) else None,
    )
