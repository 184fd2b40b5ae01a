"""PyTorch's recurrent layers, opened into one node for each layer and direction."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from portproof.observe.record.marks import primitive

CELLS = {torch.lstm: "lstm", torch.gru: "gru", torch.rnn_tanh: "tanh", torch.rnn_relu: "relu"}


@primitive
def recurrent(
    input: torch.Tensor,
    hidden: torch.Tensor,
    memory: torch.Tensor | None,
    input_kernel: torch.Tensor,
    hidden_kernel: torch.Tensor,
    input_bias: torch.Tensor | None,
    hidden_bias: torch.Tensor | None,
    mask: torch.Tensor | None,
    *,
    cell: str,
    reverse: bool,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Time-major. Where `mask` (time, batch) is false the state is held and the output is zero."""
    memory = hidden if memory is None else memory
    driven = F.linear(input, input_kernel, input_bias)
    outputs = []
    for step in reversed(range(len(input))) if reverse else range(len(input)):
        new_hidden, new_memory = _step(cell, driven[step], F.linear(hidden, hidden_kernel, hidden_bias), hidden, memory)
        if mask is None:
            hidden, memory = new_hidden, new_memory
            outputs.append(hidden)
        else:
            real = mask[step, :, None]
            hidden, memory = torch.where(real, new_hidden, hidden), torch.where(real, new_memory, memory)
            outputs.append(hidden * real)
    return torch.stack(outputs[::-1] if reverse else outputs), hidden, memory.clone()


def _step(
    cell: str, driven: torch.Tensor, fed_back: torch.Tensor, hidden: torch.Tensor, memory: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    if cell == "lstm":
        enter, forget, candidate, leave = (driven + fed_back).chunk(4, -1)
        memory = forget.sigmoid() * memory + enter.sigmoid() * candidate.tanh()
        return leave.sigmoid() * memory.tanh(), memory
    if cell == "gru":
        reset, keep, _ = (driven + fed_back).sigmoid().chunk(3, -1)
        candidate = (driven.chunk(3, -1)[2] + reset * fed_back.chunk(3, -1)[2]).tanh()
        return candidate + keep * (hidden - candidate), memory
    return ((driven + fed_back).tanh() if cell == "tanh" else (driven + fed_back).relu()), memory


def run_stack(cell: str, arguments: Sequence[Any]) -> tuple[torch.Tensor, ...] | None:
    """What torch.lstm and its kin return for these arguments, or None for a form that is left to PyTorch."""
    packed = isinstance(arguments[3], list | tuple)
    if packed:
        flow, batch_sizes, state, weights, has_bias, depth, dropout, training, both_ways = arguments
        mask = torch.arange(int(batch_sizes[0])) < batch_sizes[:, None]
        rows = (mask.flatten().cumsum(0) - 1).view_as(mask)
        batch_first = False
    else:
        flow, state, weights, has_bias, depth, dropout, training, both_ways, batch_first = arguments
        flow, mask = flow.transpose(0, 1) if batch_first else flow, None
    directions, each = 1 + both_ways, 4 if has_bias else 2
    if len(weights) != depth * directions * each:
        return None  # an LSTM with projections
    hidden, memory = state if cell == "lstm" else (state, None)
    finals = []
    for layer in range(depth):
        sequence = flow[rows] if packed else flow
        outputs = []
        for slot in range(layer * directions, (layer + 1) * directions):
            own = [*weights[slot * each : (slot + 1) * each], None, None][:4]
            start = (hidden[slot], None if memory is None else memory[slot])
            output, *final = recurrent(sequence, *start, *own, mask, cell=cell, reverse=bool(slot % directions))
            outputs.append(output)
            finals.append(final)
        flow = torch.cat(outputs, -1) if both_ways else outputs[0]
        if mask is not None:
            flow = flow.flatten(0, 1)[mask.flatten().nonzero()[:, 0]]
        if layer < depth - 1:
            flow = F.dropout(flow, dropout, training)
    states = [torch.stack(each_layer) for each_layer in zip(*finals, strict=True)]
    return flow.transpose(0, 1) if batch_first else flow, *states[: 2 if cell == "lstm" else 1]
