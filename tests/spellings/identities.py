"""Rewrites that keep what a model computes and how it learns.

Each is given one term, all the terms and a source of chance. It returns the terms to exchange, or nothing.
"""

# ruff: noqa: RET503

import torch
import torch.nn.functional as F

from spellings.models import ACTIVATIONS, ROWS
from spellings.program import Term, call, weight

IDENTITIES = []


def identity(*ops):
    def register(function):
        IDENTITIES.append((ops, function))
        return function

    return register


def own_kernel(term, everything):
    """The term's last operand, if that is a weight which nothing else reads."""
    last = term.operands[-1]
    return last if last.op == "weight" and sum(last in each.operands for each in everything) == 1 else None


@identity("add", "mul")
def commute(term, everything, random):
    return {term: Term(term.op, term.code, *term.operands[::-1])}


@identity("add", "mul")
def reassociate(term, everything, random):
    inner, outer = term.operands if term.operands[0].op == term.op else term.operands[::-1]
    if inner.op == term.op:
        first, second = random.sample(inner.operands, 2)
        return {term: term.on(term.on(first, outer), second)}


@identity("add")
def fuse_sum(term, everything, random):
    product, rest = term.operands
    if product.op == "mul":
        return {term: call("torch.addcmul({}, {}, {})", rest, *product.operands)}
    if product.op == "dense" and rest.shape == product.shape[-1:]:
        return {term: call("F.linear({}, {}.t(), {})", *product.operands, rest)}


@identity("dense")
def respell_product(term, everything, random):
    spellings = [
        'torch.einsum("...i,io->...o", {0}, {1})',
        "torch.tensordot({0}, {1}, 1)",
        "({1}.t() @ {0}.transpose(-1, -2)).transpose(-1, -2)",
        "({0}[..., None] * {1}).sum(-2)",
        "({0}.reshape(-1, {0}.shape[-1]) @ {1}).reshape(*{0}.shape[:-1], -1)",
        "F.conv1d({0}.reshape(-1, {0}.shape[-1], 1), {1}.t()[..., None]).reshape(*{0}.shape[:-1], -1)",
    ]
    return {term: call(random.choice(spellings), *term.operands)}


@identity("dense")
def kernel_with_three_axes(term, everything, random):
    if (kernel := own_kernel(term, everything)) and kernel.shape[1] % 2 == 0:
        stored = weight(kernel.value.unflatten(1, (2, -1)).transpose(0, 1))
        return {term: call('torch.einsum("...i,hik->...hk", {}, {}).flatten(-2)', term.operands[0], stored)}


@identity("dense")
def split_outputs(term, everything, random):
    if (kernel := own_kernel(term, everything)) and kernel.shape[1] > 1:
        parts = kernel.value.tensor_split([random.randrange(1, kernel.shape[1])], 1)
        return {term: call("torch.cat([{}, {}], -1)", *(term.on(term.operands[0], weight(part)) for part in parts))}


@identity("dense")
def split_inputs(term, everything, random):
    x = term.operands[0]
    if (kernel := own_kernel(term, everything)) and kernel.shape[0] > 1:
        is_joined = x.op == "cat" and len(x.operands) == 2
        cut = x.operands[0].shape[-1] if is_joined else random.randrange(1, kernel.shape[0])
        parts = x.operands if is_joined else [call(f"{{}}[..., :{cut}]", x), call(f"{{}}[..., {cut}:]", x)]
        return {term: term.on(parts[0], weight(kernel.value[:cut])) + term.on(parts[1], weight(kernel.value[cut:]))}


@identity("dense")
def fuse_layers(term, everything, random):
    x = term.operands[0]
    group = [
        each for each in everything if each.op == "dense" and each.operands[0] is x and own_kernel(each, everything)
    ]
    if len(group) > 1:
        fused, swaps, start = (
            call("{} @ {}", x, weight(torch.cat([each.operands[1].value for each in group], 1))),
            {},
            0,
        )
        for each in group:
            swaps[each] = call(f"{{}}[..., {start}:{(start := start + each.shape[-1])}]", fused)
        return swaps


@identity("weight")
def transpose(term, everything, random):
    order = random.sample(range(len(term.shape)), len(term.shape))
    back = [order.index(axis) for axis in range(len(order))]
    return {term: call(f"{{}}.permute({back})", weight(term.value.permute(order)))} if len(order) > 1 else None


@identity("weight")
def reshape(term, everything, random):
    stored = term.value.reshape(random.choice([(-1,), (1, *term.shape), (*term.shape, 1)]))
    return {term: call(f"{{}}.reshape({term.shape})", weight(stored))}


@identity("weight")
def split(term, everything, random):
    if axes := [axis for axis, length in enumerate(term.shape) if length > 1]:
        axis = random.choice(axes)
        parts = term.value.tensor_split([random.randrange(1, term.shape[axis])], axis)
        return {term: call(f"torch.cat([{{}}, {{}}], {axis})", *map(weight, parts))}


@identity("weight")
def stack(term, everything, random):
    group = [each for each in everything if each.op == "weight" and each.shape == term.shape]
    if len(group) > 1:
        group, axis = random.sample(group, random.randint(2, len(group))), random.choice([0, 0, -1])
        stored = weight(torch.stack([each.value for each in group], axis))
        return {each: call(f"{{}}.select({axis}, {number})", stored) for number, each in enumerate(group)}


@identity("weight")
def gain_less_one(term, everything, random):
    return {term: call("1 + {}", weight(term.value - 1))} if term.facts.get("gain") else None


@identity("lookup")
def respell_lookup(term, everything, random):
    spellings = [
        "{1}[{0}]",
        "{1}.index_select(0, {0})",
        "F.one_hot({0}, len({1})).float() @ {1}",
        'F.embedding_bag({0}[:, None], {1}, mode="sum")',
    ]
    return {term: call(random.choice(spellings), *term.operands)}


@identity("lookup")
def merge_tables(term, everything, random):
    group = [each for each in everything if each.op == "lookup" and own_kernel(each, everything)]
    if len(group) != 3 or any(each.operands[1].shape[0] != ROWS for each in group):
        return None
    table = weight(torch.cat([each.operands[1].value for each in group]))
    ids = [call(f"{{}} + {ROWS * number}", each.operands[0]) for number, each in enumerate(group)]
    if random.random() < 0.5:
        return {each: each.on(shifted, table) for each, shifted in zip(group, ids, strict=True)}
    rows = call("F.embedding(torch.stack([{}, {}, {}], 1), {})", *ids, table)
    return {each: call(f"{{}}[:, {number}]", rows) for number, each in enumerate(group)}


@identity("bilinear")
def respell_bilinear(term, everything, random):
    spellings = [
        'torch.einsum("bi,oij,bj->bo", {0}, {2}, {1})',
        'torch.einsum("bj,oij,bi->bo", {1}, {2}, {0})',
        "(({0} @ {2}) * {1}).sum(-1).t()",
        "({1}[:, :, None] * {0}[:, None]).flatten(1) @ {2}.transpose(1, 2).flatten(1).t()",
    ]
    return {term: call(random.choice(spellings), *term.operands)}


@identity("conv1d")
def as_two_axes(term, everything, random):
    if kernel := own_kernel(term, everything):
        axis = random.choice([2, 3])
        code = f"F.conv2d({{}}.unsqueeze({axis}), {{}}).squeeze({axis})"
        return {term: call(code, term.operands[0], weight(kernel.value.unsqueeze(axis)))}


@identity("conv2d")
def respell_convolution(term, everything, random):
    spellings = [
        "F.conv2d(F.pad({0}, (1, 1, 1, 1)), {1})",
        "({1}.flatten(1) @ F.unfold({0}, 3, padding=1)).unflatten(2, {0}.shape[2:])",
    ]
    return {term: call(random.choice(spellings), *term.operands)}


@identity("norm")
def decompose_norm(term, everything, random):
    x, gain, shift = term.operands
    centred = call("{0} - {0}.mean(-1, keepdim=True)", x)
    inverse = call(f"({{}}.square().mean(-1, keepdim=True) + {term.facts['eps']}).rsqrt()", centred)
    plain = call(f"F.layer_norm({{}}, {x.shape[-1:]}, eps={term.facts['eps']})", x)
    return {term: random.choice([centred * inverse, plain]) * gain + shift}


_DECOMPOSED = {
    "relu": "{0}.clamp(min=0)",
    "tanh": "2 * (2 * {0}).sigmoid() - 1",
    "sigmoid": "0.5 * (0.5 * {0}).tanh() + 0.5",
    "silu": "{0} * {0}.sigmoid()",
    "softmax": "({0} - {0}.logsumexp(-1, keepdim=True)).exp()",
    "mean": "{0}.sum(1) / {0}.shape[1]",
    "matmul": 'torch.einsum("...ij,...jk->...ik", {0}, {1})',
}


@identity(*_DECOMPOSED)
def decompose(term, everything, random):
    return {term: call(_DECOMPOSED[term.op], *term.operands)}


@identity(*ACTIVATIONS)
def in_another_layout(term, everything, random):
    return {term: call("{}.transpose(0, -1)", term.on(call("{}.transpose(0, -1)", term.operands[0])))}


@identity("token")
def select_earlier(term, everything, random):
    def selected(inner):
        if len(inner.shape) < 3:
            return inner
        is_per_token = inner.op in ("dense", "norm", "add", "mul", "cat", *ACTIVATIONS)
        if is_per_token and sum(inner in each.operands for each in everything) == 1 and random.random() < 0.9:
            return inner.on(*map(selected, inner.operands))
        return call("{}[:, 0]", inner)

    return {term: selected(term.operands[0])}


@identity(*ACTIVATIONS)
def discard_a_result(term, everything, random):
    x = term.operands[0]
    unused = call("{} @ {}", x, weight(F.pad(torch.eye(x.shape[-1]), (0, random.randint(0, 1)))))
    return {term: term.on(call("({}, {})[1]", unused, x))}
