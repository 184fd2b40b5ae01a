"""LSTM, GRU and RNN: as PyTorch's own layers where those compute the same, else as a cell in a loop."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from portproof.onnx.repairs.registry import NodeCall, repairs

# Where ONNX keeps each of PyTorch's gates: i, o, f, c against i, f, c, o; and z, r, h against r, z, h.
_GATES = {"LSTM": (0, 2, 3, 1), "GRU": (1, 0, 2), "RNN": (0,)}
_USUAL_ACTIVATIONS = {"LSTM": ["sigmoid", "tanh", "tanh"], "GRU": ["sigmoid", "tanh"], "RNN": ["tanh"]}
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "relu": torch.relu,
    "hardsigmoid": lambda x: (0.2 * x + 0.5).clamp(0, 1),
}
Weights = dict[str, Tensor]  # of one direction, named and ordered as in PyTorch


@repairs(*_GATES)
def recurrent(call: NodeCall) -> Sequence[Tensor]:
    """Returns the outputs as (time, direction, batch, width), and each state as (direction, batch, width)."""
    kind, settings, x = call.node.op_type, call.attributes, call.input(0)
    if call.input(7) is not None or any(settings.get(key) for key in ("clip", "input_forget", "layout")):
        raise NotImplementedError("peepholes, clipping, coupled gates and a batch-first layout are not converted")
    directions, width = call.input(1).shape[0], call.input(2).shape[2]
    given = [call.input(5), call.input(6)][: 2 if kind == "LSTM" else 1]
    states = [torch.zeros(directions, x.shape[1], width, dtype=x.dtype) if state is None else state for state in given]
    names = [name.lower() for name in settings.get("activations", _USUAL_ACTIVATIONS[kind] * directions)]
    lengths = call.input(4)
    if lengths is not None and not call.writer.is_live(lengths) and bool((lengths == len(x)).all()):
        lengths = None
    resets_first = kind == "GRU" and not settings.get("linear_before_reset")
    backwards = settings.get("direction") == "reverse"
    if names == _USUAL_ACTIVATIONS[kind] * directions and lengths is None and not (resets_first or backwards):
        return _as_layer(call, states)
    count = len(names) // directions
    results = [
        _as_loop(
            call, way, backwards or way == 1, [s[way] for s in states], names[way * count :], lengths, resets_first
        )
        for way in range(directions)
    ]
    outputs, *last = zip(*results, strict=True)
    return [torch.stack(outputs, 1), *map(torch.stack, last)]


def _weights(call: NodeCall, way: int) -> Weights:
    order = _GATES[call.node.op_type]
    kernel, recurrent_kernel = call.input(1)[way], call.input(2)[way]
    biases = kernel.new_zeros(2 * len(kernel)) if call.input(3) is None else call.input(3)[way]
    stored = zip(
        ("weight_ih", "weight_hh", "bias_ih", "bias_hh"), (kernel, recurrent_kernel, *biases.chunk(2)), strict=True
    )
    return {name: torch.cat([value.chunk(len(order))[gate] for gate in order]) for name, value in stored}


def _as_layer(call: NodeCall, states: list[Tensor]) -> Sequence[Tensor]:
    x, (directions, _, width) = call.input(0), states[0].shape
    layer = getattr(nn, call.node.op_type)(x.shape[2], width, bidirectional=directions == 2)
    weights = {
        f"{name}_l0{'_reverse' * way}": value
        for way in range(directions)
        for name, value in _weights(call, way).items()
    }
    from_zero = not any(call.writer.is_live(state) or state.any() for state in states)
    start = [] if from_zero else [tuple(states) if len(states) > 1 else states[0]]
    outputs, last = call.stock(layer, weights)(x, *start)
    by_direction = outputs.unsqueeze(1) if directions == 1 else outputs.unflatten(2, (2, width)).transpose(1, 2)
    return [by_direction, *(last if isinstance(last, tuple) else [last])]


def _as_loop(
    call: NodeCall,
    way: int,
    backwards: bool,
    start: list[Tensor],
    names: list[str],
    lengths: Tensor | None,
    resets_first: bool,
) -> list[Tensor]:
    kind, x, weights = call.node.op_type, call.input(0), _weights(call, way)
    if unknown := set(names) - _ACTIVATIONS.keys():
        raise NotImplementedError(f"the activation {unknown.pop()} is not converted")
    gate, *others = (_ACTIVATIONS[name] for name in names)
    projected = F.linear(x, weights["weight_ih"], weights["bias_ih"])

    def recur(state: Tensor, rows: slice = slice(None)) -> Tensor:
        return F.linear(state, weights["weight_hh"][rows], weights["bias_hh"][rows])

    def cell(now: Tensor, state: Tensor, *memory: Tensor) -> list[Tensor]:
        if kind == "RNN":
            return [gate(now + recur(state))]
        if kind == "LSTM":
            take, keep, new, show = (now + recur(state)).chunk(4, 1)
            kept = gate(keep) * memory[0] + gate(take) * others[0](new)
            return [gate(show) * others[1](kept), kept]
        gates, rest = slice(2 * state.shape[1]), slice(2 * state.shape[1], None)
        reset, update = gate(now[:, gates] + recur(state, gates)).chunk(2, 1)
        new = others[0](now[:, rest] + (recur(reset * state, rest) if resets_first else reset * recur(state, rest)))
        return [new + update * (state - new)]

    def body(step: Tensor, before: list[Tensor]) -> tuple[None, list[Tensor], list[Tensor]]:
        time = len(x) - 1 - step if backwards else step
        after = cell(projected[time], *before)
        if lengths is None:
            return None, after, after[:1]
        valid = (time < lengths).unsqueeze(1)
        return None, [torch.where(valid, *pair) for pair in zip(after, before, strict=True)], [after[0] * valid]

    last, (outputs,) = call.writer.loop(body, start, len(x))
    return [outputs.flip(0) if backwards else outputs, *last]
