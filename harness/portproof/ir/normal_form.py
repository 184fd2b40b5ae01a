"""The normal form of both sides' graphs: one spelling for each operation, and weights apart from what is fused in."""

from __future__ import annotations

import math
from dataclasses import replace

import torch

from portproof.ir import vocabulary
from portproof.ir.node import Node
from portproof.ir.rewrite import Maker, Pattern, Rules, aten

rule = Rules()

ACTIVATION = Pattern(name="x", where=lambda node: node.is_float and "input" in node.leaf_kinds)
WEIGHT = Pattern(name="w", where=lambda node: node.leaf_kinds - {"constant"} == {"weight"})
WEIGHTED = Pattern("mul", name="product", where=lambda node: node.tracked, self=ACTIVATION, other=WEIGHT)


@rule(Pattern("view", "_unsafe_view", "_reshape_alias", where=lambda node: "size" in node.arguments))
def view(new: Maker, node: Node, self: Node) -> Node:
    return new.reshape(self, *node.shape)


@rule(Pattern("reshape", where=lambda node: node.shape == node.inputs[0].shape))
def idle_reshape(new: Maker, node: Node, self: Node) -> Node:
    return self if node.tracked or not node.is_float else new(aten.detach.default, node.shape, self=self)


@rule(Pattern("unbind"))
def unbind(new: Maker, node: Node, self: Node, dim: int) -> Node:
    return new(aten.select.int, node.shape, self=self, dim=dim, index=node.result)


@rule(Pattern("split", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes"))
def split(new: Maker, node: Node, self: Node, dim: int) -> Node:
    sizes = node.arguments.get("split_sizes")
    start = sum(sizes[: node.result]) if sizes else node.arguments["split_size"] * node.result
    return new(aten.slice.Tensor, node.shape, self=self, dim=dim, start=start, end=start + node.shape[dim], step=1)


@rule(Pattern("_sparse_coo_tensor_with_dims_and_tensors"))
def sparse_tensor(new: Maker, indices: Node, values: Node, size: list[int]) -> Node:
    return new(vocabulary.densify, size, indices=indices, values=values, size=size)


@rule(Pattern("addmm", "_sparse_addmm"))
def addmm(new: Maker, self: Node, mat1: Node, mat2: Node, alpha: float, beta: float) -> Node:
    return new.add(new.mul(new.matmul(mat1, mat2), alpha), self, beta)


@rule(Pattern("baddbmm"))
def baddbmm(new: Maker, self: Node, batch1: Node, batch2: Node, alpha: float, beta: float) -> Node:
    return new.add(new.mul(new.matmul(batch1, batch2), alpha), self, beta)


@rule(Pattern("addmv"))
def addmv(new: Maker, self: Node, mat: Node, vec: Node, alpha: float, beta: float) -> Node:
    return new.add(new.mul(new.reshape(new.matmul(mat, new.reshape(vec, -1, 1)), -1), alpha), self, beta)


@rule(Pattern("addcmul"))
def addcmul(new: Maker, self: Node, tensor1: Node, tensor2: Node, value: float) -> Node:
    return new.add(self, new.mul(new.mul(tensor1, tensor2), value))


@rule(Pattern("addcdiv"))
def addcdiv(new: Maker, self: Node, tensor1: Node, tensor2: Node, value: float) -> Node:
    return new.add(self, new.mul(new.div(tensor1, tensor2), value))


@rule(Pattern("_convolution"))
@rule(Pattern("convolution", bias=Pattern()))
def convolution(new: Maker, node: Node, bias: Node | None) -> Node:
    kept = ("input", "weight", "stride", "padding", "dilation", "transposed", "output_padding", "groups")
    plain = new(aten.convolution.default, node.shape, bias=None, **{key: node.arguments[key] for key in kept})
    return plain if bias is None else new.add(plain, new.reshape(bias, -1, *[1] * (len(node.shape) - 2)))


@rule(Pattern("_trilinear", expand1=[1, 3], expand2=[0], expand3=[1, 2], sumdim=[2, 3]))
def bilinear(new: Maker, i1: Node, i2: Node, i3: Node) -> Node:
    """A dense layer on the outer product of its two inputs."""
    outer = new.mul(new.reshape(i1, *i1.shape, 1), new.reshape(i3, i3.shape[0], 1, -1))
    return new.matmul(new.reshape(outer, i1.shape[0], -1), new.to_last(new.reshape(i2, i2.shape[0], -1), 0))


@rule(Pattern("_weight_norm_interface", where=lambda node: len(node.inputs[0].shape) > 1))
def weight_norm(new: Maker, node: Node, v: Node, g: Node, dim: int) -> Node:
    others = [axis for axis in range(len(v.shape)) if axis != dim]
    norm = new(aten.linalg_vector_norm.default, g.shape, self=v, ord=2, dim=others, keepdim=True)
    return norm if node.result else new.mul(v, new.div(g, norm))


@rule(Pattern("sum", self=WEIGHTED))
def weighted_sum(new: Maker, node: Node, product: Node, x: Node, w: Node) -> Node | None:
    """sum(x * v, axis), as the scores of additive attention are often written, is a dense layer with one output."""
    axes = list(node.arguments.get("dim") or ())
    if len(axes) != 1 or x.shape != product.shape or not x.shape:
        return None
    axis = axes[0] % len(x.shape)
    aligned = (1,) * (len(x.shape) - len(w.shape)) + w.shape
    if not 1 < x.shape[axis] == aligned[axis] == math.prod(aligned):
        return None
    rows = new.reshape(new.to_last(x, axis), -1, w.size)
    return new.reshape(new.matmul(rows, new.reshape(w, -1, 1)), *node.shape)


@rule(Pattern("add", alpha=1, self=ACTIVATION, other=WEIGHTED))
def gain_plus_one(new: Maker, x: Node, w: Node) -> Node:
    """x + x * w is a gain of 1 + w."""
    return new.mul(x, new.add(w, 1))


def _is_uniform(node: Node) -> bool:
    """A sample from 0 to 1. TensorFlow 1 stretches it to its range even then."""
    if (node.op, vocabulary.number_in(node.arguments.get("other"))) in (("mul", 1), ("add", 0)):
        return _is_uniform(node.inputs[0])
    return (node.kind, node.op) == ("draw", "uniform")


def _samples_with(op: str, number: float) -> Pattern:
    def fits(node: Node) -> bool:
        operands = [node.arguments["self"], node.arguments["other"]]
        orders = (operands, operands[::-1]) if node.arguments.get("alpha") == 1 else (operands,)
        return any(isinstance(a, Node) and _is_uniform(a) and vocabulary.number_in(b) == number for a, b in orders)

    return Pattern(op, where=fits)


@rule(_samples_with("ge", 0))
@rule(Pattern("floor", self=_samples_with("add", 1)))
def idle_dropout(new: Maker, node: Node) -> Node:
    """A graph switches dropout off by a rate of zero. Its mask is then no random sample."""
    ones = torch.ones(node.shape, dtype=torch.float32 if node.is_float else torch.bool)
    return new.keep(replace(node, op="constant", kind="constant", function=None, arguments={}, value=ones))
