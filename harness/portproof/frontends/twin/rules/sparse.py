"""Sparse tensors, which are positions, values and a shape."""

from __future__ import annotations

import math

import numpy as np
import torch

from portproof.frontends.twin.call import Call
from portproof.frontends.twin.registry import rule
from portproof.frontends.twin.rules.indexing import coordinates
from portproof.frontends.twin.rules.scatters import scatter


def _flat(positions: torch.Tensor, shape: list[int]) -> torch.Tensor:
    return (positions * torch.tensor([math.prod(shape[axis + 1 :]) for axis in range(len(shape))])).sum(-1)


@rule("SparseTensorDenseMatMul")
def sparse_product(call: Call) -> torch.Tensor:
    left, right = scatter(call), call.tensor(3)
    return (left.mH if call["adjoint_a"] else left) @ (right.mH if call["adjoint_b"] else right)


@rule("SparseTensorDenseAdd")
def sparse_sum(call: Call) -> torch.Tensor:
    return scatter(call) + call.tensor(3)


@rule("SparseDenseCwiseMul", "SparseDenseCwiseDiv", "SparseDenseCwiseAdd")
def on_stored_elements(call: Call) -> torch.Tensor:
    values, dense, kind = call.tensor(1), call.tensor(3), call.operation.type
    other = dense.expand(call.ints(2))[coordinates(call.tensor(0))] if dense.ndim else dense
    return values * other if kind.endswith("Mul") else values / other if kind.endswith("Div") else values + other


@rule("SparseToDense")
def to_dense(call: Call) -> torch.Tensor:
    shape, positions = call.ints(1), call.tensor(0)
    return call.tensor(3).expand(shape).index_put(coordinates(positions.reshape(-1, len(shape))), call.tensor(2))


@rule("SparseReduceSum")
def sum_stored_elements(call: Call) -> torch.Tensor:
    return scatter(call).sum(call.ints(3), call["keep_dims"]) if call.ints(3) else scatter(call)


@rule("SparseSoftmax")
def softmax_of_stored_elements(call: Call) -> torch.Tensor:
    values, index = call.tensor(1), coordinates(call.tensor(0))
    return values.new_full(call.ints(2), torch.finfo(torch.float32).min).index_put(index, values).softmax(-1)[index]


@rule("SparseReorder")
def sort_by_position(call: Call) -> list[torch.Tensor]:
    order = _flat(call.tensor(0), call.ints(2)).argsort(stable=True)
    return [call.tensor(0)[order], call.tensor(1)[order]]


@rule("SparseReshape")
def reshape_positions(call: Call) -> list[torch.Tensor]:
    shape = np.broadcast_to(0, call.ints(1)).reshape(call.ints(2)).shape
    flat = _flat(call.tensor(0), call.ints(1))
    places = [flat // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape)]
    return [torch.stack(places, -1), torch.tensor(shape)]


@rule("SparseFillEmptyRows")
def fill_empty_rows(call: Call) -> list[torch.Tensor]:
    positions, values, shape = call.tensor(0), call.tensor(1), call.ints(2)
    is_empty = positions[:, 0].bincount(minlength=shape[0]) == 0
    added = torch.nn.functional.pad(is_empty.nonzero(), (0, len(shape) - 1))
    joined = torch.cat([positions, added])
    order = joined[:, 0].argsort(stable=True)
    filled = torch.cat([values, call.tensor(3).to(values.dtype).expand(len(added))])
    return [joined[order], filled[order], is_empty, order.argsort()[: len(values)]]


@rule("Unique", "UniqueWithCounts")
def distinct(call: Call) -> list[torch.Tensor]:
    """In the order in which they first occur."""
    x = call.tensor()
    values, inverse, counts = torch.unique(x.detach(), return_inverse=True, return_counts=True)
    first = inverse.new_zeros(len(values)).scatter_reduce(0, inverse, torch.arange(len(x)), "amin", include_self=False)
    order = first.argsort()
    return [values[order], order.argsort()[inverse], counts[order]]
