"""Which kind of operation each of PyTorch's is, and the few operations that are our own."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from portproof.ir.node import Kind, Node

VIEWS = frozenset(
    {"reshape", "permute", "transpose", "t", "squeeze", "unsqueeze", "expand", "detach"}
)  # keep every element
PADS = frozenset(
    {"constant_pad_nd"} | {f"{mode}_pad{rank}d" for mode in ("reflection", "replication") for rank in (1, 2, 3)}
)
LOOKUPS = frozenset({"embedding", "index_select", "index", "gather"})
_NAMES: dict[Kind, str] = {
    "move": """reshape permute transpose t squeeze unsqueeze expand slice select cat stack flip roll repeat unfold
        detach pixel_shuffle pixel_unshuffle channel_shuffle im2col diagonal take_elements overwrite_elements
        _pack_padded_sequence repeat_interleave rot90 slice_scatter select_scatter""",
    "matmul": "mm bmm mv dot",
    "convolution": "convolution",
    "norm": "batch_norm native_layer_norm native_group_norm local_response_norm _fused_rms_norm",
    "softmax": "_softmax _safe_softmax _log_softmax",
    "reduce": "sum mean amax amin max min prod var std var_mean std_mean linalg_vector_norm logsumexp any all argmax",
    "loss": """nll_loss_forward nll_loss2d_forward mse_loss binary_cross_entropy binary_cross_entropy_with_logits
        smooth_l1_loss huber_loss soft_margin_loss multi_margin_loss _ctc_loss""",
    "elementwise": """cast where masked_fill hardtanh hardswish hardsigmoid leaky_relu elu celu gelu silu mish softplus
        log_sigmoid_forward _prelu_kernel threshold relu softshrink hardshrink floor_divide rsub unseen_write
        fake_quantize_per_tensor_affine_cachemask fake_quantize_per_channel_affine_cachemask
        _fake_quantize_per_tensor_affine_cachemask_tensor_qparams fake_quantise""",
    "recurrent": "recurrent",
}
_KINDS = {name: kind for kind, names in _NAMES.items() for name in names.split()}


def kind_of(op: str, function: Any = None) -> Kind:
    if op in PADS or op in LOOKUPS:
        return "move"
    if op in _KINDS:
        return _KINDS[op]
    if "pool" in op:
        return "pool"
    if "upsample" in op or op == "resize":
        return "resize"
    return "elementwise" if torch.Tag.pointwise in getattr(function, "tags", ()) else "other"


def operation(op: str, function: Callable[..., Any], like: Node, /, **arguments: Any) -> Node:
    """A node outside the graph, with the shape and the origin of `like`."""
    return Node(like.side, op, kind_of(op, function), like.shape, True, function, arguments, origin=like.origin)


def number_in(argument: Any) -> float | None:
    """The one number that an argument holds, as a Python scalar or as a constant full of it."""
    if isinstance(argument, Node):
        if argument.kind != "constant" or not argument.size:
            return None
        first = argument.value.reshape(-1)[0]
        return float(first) if argument.size == 1 or bool((argument.value == first).all()) else None
    return float(argument) if isinstance(argument, int | float) and not isinstance(argument, bool) else None


def cast(self: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return self.to(dtype)


def unseen_write(self: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    """A write under torch.no_grad() changes the values, and leaves the gradient as it was."""
    return value.detach() + (self - self.detach()).nan_to_num(0.0)


def densify(indices: torch.Tensor, values: torch.Tensor, size: list[int]) -> torch.Tensor:
    return values.new_zeros(size).index_put(tuple(indices), values, accumulate=True)


def take_elements(self: torch.Tensor, elements: torch.Tensor) -> torch.Tensor:
    return self.reshape(-1)[elements]


def overwrite_elements(self: torch.Tensor, source: torch.Tensor, elements: torch.Tensor) -> torch.Tensor:
    """`self`, with the elements of `source` wherever `elements` is not negative."""
    return torch.where(elements >= 0, source.reshape(-1)[elements.clamp(min=0)], self)


def batch_norm(
    input: torch.Tensor,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    running_mean: torch.Tensor | None,
    running_var: torch.Tensor | None,
    training: bool,
    eps: float,
) -> torch.Tensor:
    """Batch normalisation that writes nothing."""
    if training:
        return torch.batch_norm(input, weight, bias, None, None, True, 0.0, eps, False)
    assert running_mean is not None and running_var is not None
    return F.batch_norm(input, running_mean.detach(), running_var.detach(), weight, bias, False, 0.0, eps)


def running_statistic(
    input: torch.Tensor, old: torch.Tensor, momentum: float, variance: bool, correction: int = 1
) -> torch.Tensor:
    """What batch normalisation stores after one batch."""
    axes = [0, *range(2, input.dim())]
    return old + momentum * ((input.var(axes, correction=correction) if variance else input.mean(axes)) - old)
