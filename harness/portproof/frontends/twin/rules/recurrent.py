"""TensorFlow 1's fused recurrent cells."""

from __future__ import annotations

import torch

from portproof.frontends.twin.call import Call
from portproof.frontends.twin.registry import rule


def _lstm_step(call: Call, x: torch.Tensor, cell: torch.Tensor, hidden: torch.Tensor) -> list[torch.Tensor]:
    """The input gate, cell, forget gate, output gate, candidate, squashed cell and hidden state."""
    kernel, *peepholes, bias = call.tensors(slice(-5, None))
    enter, candidate, forget, leave = (torch.cat([x, hidden], 1) @ kernel + bias).chunk(4, 1)
    if call["use_peephole"]:
        enter, forget = enter + cell * peepholes[0], forget + cell * peepholes[1]
    enter, candidate, forget = enter.sigmoid(), candidate.tanh(), (forget + call["forget_bias"]).sigmoid()
    cell = candidate * enter + cell * forget
    if call["cell_clip"] > 0:
        cell = cell.clamp(-call["cell_clip"], call["cell_clip"])
    leave = (leave + cell * peepholes[2] if call["use_peephole"] else leave).sigmoid()
    squashed = cell.tanh()
    return [enter, cell, forget, leave, candidate, squashed, squashed * leave]


@rule("LSTMBlockCell")
def lstm_cell(call: Call) -> list[torch.Tensor]:
    return _lstm_step(call, *call.tensors(slice(3)))


@rule("BlockLSTM")
def lstm(call: Call) -> list[torch.Tensor | None]:
    rows, cell, hidden = call.tensors(slice(1, 4))
    steps = []
    for row in rows.unbind()[: call.integer(0)]:
        steps.append(_lstm_step(call, row, cell, hidden))
        cell, hidden = steps[-1][1], steps[-1][6]
    steps += [[torch.zeros_like(hidden)] * 7] * (len(rows) - len(steps))
    return [torch.stack(part) if call.uses(index) else None for index, part in enumerate(zip(*steps, strict=True))]


@rule("GRUBlockCell")
def gru_cell(call: Call) -> list[torch.Tensor]:
    x, hidden, gate_kernel, kernel, gate_bias, bias = call.tensors()
    reset, update = (torch.cat([x, hidden], 1) @ gate_kernel + gate_bias).sigmoid().chunk(2, 1)
    candidate = (torch.cat([x, hidden * reset], 1) @ kernel + bias).tanh()
    return [reset, update, candidate, update * hidden + (1 - update) * candidate]
