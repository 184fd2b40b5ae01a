"""One file for each cause: what it matches, its edits and its words. Here is the order in which they are asked."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from portproof.diagnose.causes import (
    activation,
    axis,
    bias,
    dropout,
    folded_batch,
    frames,
    kernel,
    layer_order,
    layers,
    layout,
    loss_arguments,
    loss_broadcast,
    loss_focal,
    loss_formula,
    loss_length,
    loss_logits,
    loss_scale,
    mask,
    mode,
    noise,
    non_finite,
    norm_epsilon,
    norm_statistic,
    padding,
    pooling,
    recurrent,
    resize,
    sampling,
    scale,
    stride,
    table,
    unexplained,
    wiring,
)
from portproof.diagnose.grafting import Difference
from portproof.mapping.diagnosis import Diagnosis
from portproof.mapping.segment import Segment

# Reads a failing segment and proposes patches. One counts only if the segment then agrees.
Proposer = Callable[[Segment], Iterator[Diagnosis]]
# Names the smallest difference that grafting has left. The first that fits decides.
Explainer = Callable[[Difference], Diagnosis | None]

PROPOSERS: tuple[Proposer, ...] = (
    non_finite.propose,
    noise.propose,
    frames.propose,
    padding.propose,
    stride.propose,
    pooling.propose,
    norm_epsilon.propose,
    resize.propose,
    sampling.propose,
    norm_statistic.propose,
    wiring.propose,
    recurrent.propose_both_ends,
    recurrent.propose,
    mask.propose,
    axis.propose,
    axis.propose_per_sample,
    layout.propose,
    layout.propose_shuffle,
    folded_batch.propose,
    layer_order.propose,
    wiring.propose_outputs,
    scale.propose,
    table.propose,
)
LOSS_PROPOSERS: tuple[Proposer, ...] = (
    loss_logits.propose,
    loss_broadcast.propose,
    loss_arguments.propose,
    loss_length.propose,
    *PROPOSERS,
)

# These need no values, so they also serve where the two results have different sizes.
BY_WEIGHTS: tuple[Explainer, ...] = (wiring.explain_reused, bias.explain_apart, layers.explain, bias.explain)
_ANYWHERE: tuple[Explainer, ...] = (
    non_finite.explain,
    layout.explain_head_count,
    dropout.explain,
    recurrent.explain,
    *BY_WEIGHTS,
    mode.explain,
    kernel.explain_normalised,
    scale.explain,
)
LOSS_EXPLAINERS: tuple[Explainer, ...] = (
    *_ANYWHERE,
    loss_length.explain,
    loss_focal.explain,
    loss_scale.explain,
    mask.explain,
    loss_logits.explain,
    loss_arguments.explain,
    loss_formula.explain,
)
EXPLAINERS: tuple[Explainer, ...] = (
    *_ANYWHERE,
    mask.explain,
    padding.explain,
    wiring.explain_moves,
    layout.explain,
    layer_order.explain,
    table.explain,
    kernel.explain_prepared,
    activation.explain,
    resize.explain,
    layers.explain_weightless,
    norm_epsilon.explain,
    norm_statistic.explain,
    axis.explain,
    pooling.explain,
    recurrent.explain_result,
    wiring.explain,
    unexplained.explain,
)
