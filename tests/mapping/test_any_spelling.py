"""Every spelling of a computation passes against every other, with its gradients; a fault among them does not."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from forward.forward_kit import assert_passes, errors
from mapping.mapping_kit import compare, spelling
from torch import nn

import portproof


def dense(reads, out, bias=True):
    return lambda: nn.Linear(reads, out, bias)


def table(rows, width):
    return lambda: nn.Embedding(rows, width)


IDS = np.array([[1, 4, 2], [3, 0, 5], [4, 2, 6], [0, 1, 1]])
OFFSETS = torch.tensor([0, 5, 10])
OUT = {"out": dense(6, 2)}
FIELDS = {"a": table(5, 2), "b": table(5, 2), "c": table(7, 2)}


def fields(m, ids, tables="abc"):
    return [getattr(m, name)(ids[:, n]) for n, name in enumerate(tables)]


def norm_and_out(m, x):
    return m.out(m.norm(x))


AFTER = {"norm": lambda: nn.LayerNorm(6), **OUT}
SPELLINGS = {
    "sum": [
        (4, 6),
        spelling(
            lambda m, x: norm_and_out(m, m.f(x) + m.g(x.tanh()) + x), f=dense(6, 6), g=dense(6, 6, False), **AFTER
        ),
        spelling(
            lambda m, x: norm_and_out(m, (x + m.b) + (x.tanh() @ m.v + x @ m.w)), w=(6, 6), v=(6, 6), b=6, **AFTER
        ),
        spelling(
            lambda m, x: norm_and_out(m, m.g(x.tanh()) + (x + m.f(x))), f=dense(6, 6, False), g=dense(6, 6), **AFTER
        ),
    ],
    "residual": [
        (4, 6),
        spelling(lambda m, x: m.g(m.f(x).tanh()) + x, f=dense(6, 5), g=dense(5, 6)),
        spelling(lambda m, x: x + m.b + m.f(x).tanh() @ m.w, f=dense(6, 5), w=(5, 6), b=6),
    ],
    "product": [
        (4, 6),
        spelling(lambda m, x: m.out(x * m.g * x.sigmoid() * 2 + m.b), g=6, b=6, **OUT),
        spelling(lambda m, x: m.out(torch.addcmul(m.b, 2 * m.g, x.sigmoid() * x)), g=6, b=(1, 6), **OUT),
    ],
    "stacked": [
        (4, 6),
        spelling(lambda m, x: (m.g(m.f(x).tanh() * m.s) + x) * m.t, f=dense(6, 6), g=dense(6, 6), s=6, t=6),
        spelling(
            lambda m, x: (((x @ m.w[0] + m.v[0]).tanh() * m.v[1]) @ m.w[1] + x + m.v[2]) * m.v[3], w=(2, 6, 6), v=(4, 6)
        ),
        spelling(
            lambda m, x: (F.linear(F.linear(x, m.w[:6], m.b[:, 0]).tanh() * m.s[6:], m.w[6:], m.b[:, 1]) + x) * m.s[:6],
            w=(12, 6),
            b=(6, 2),
            s=12,
        ),
    ],
    "stacked norm": [
        (4, 3, 6),
        spelling(norm_and_out, **AFTER),
        spelling(lambda m, x: m.out(F.layer_norm(x, (6,), *m.both)), both=(2, 6), **OUT),
        spelling(lambda m, x: m.out(F.layer_norm(x, (6,)) * torch.cat([m.a, m.b]) + m.c), a=2, b=4, c=6, **OUT),
    ],
    "tables": [
        IDS,
        spelling(lambda m, ids: m.out(torch.cat(fields(m, ids), 1)), **FIELDS, **OUT),
        spelling(lambda m, ids: m.out(m.all(ids + OFFSETS).flatten(1)), all=table(17, 2), **OUT),
        spelling(lambda m, ids: m.out(torch.cat([m.all[ids[:, n] + 5 * n] for n in range(3)], 1)), all=(17, 2), **OUT),
    ],
    "bag": [
        IDS,
        spelling(lambda m, ids: m.out(m.rows(ids).mean(1)), rows=table(7, 6), **OUT),
        spelling(
            lambda m, ids: m.out(m.bag(ids.flatten(), torch.arange(4) * 3)), bag=lambda: nn.EmbeddingBag(7, 6), **OUT
        ),
        spelling(lambda m, ids: m.out(F.one_hot(ids, 7).float().mean(1) @ m.rows), rows=(7, 6), **OUT),
    ],
    "bilinear": [
        (4, 6),
        spelling(lambda m, x: m.f(x, x.tanh()), f=lambda: nn.Bilinear(6, 6, 6)),
        spelling(lambda m, x: torch.einsum("bi,ijo,bj->bo", x, m.w, x.tanh()) + m.b, w=(6, 6, 6), b=6),
        spelling(lambda m, x: ((x.tanh() @ m.w) * x).sum(-1).t() + m.b, w=(6, 6, 6), b=6),
    ],
    "dense": [
        (4, 3, 5),
        spelling(lambda m, x: m.out(m.f(x).relu()), f=dense(5, 6), **OUT),
        spelling(
            lambda m, x: m.out((torch.einsum("btd,hdk->bthk", x, m.w) + m.b).flatten(2).relu()),
            w=(2, 5, 3),
            b=(2, 3),
            **OUT,
        ),
        spelling(lambda m, x: m.out(((x[..., None] * m.w).sum(-2) + m.b).relu()), w=(5, 6), b=6, **OUT),
    ],
    "one-wide biases": [
        IDS,
        spelling(
            lambda m, ids: (sum(fields(m, ids)) + m.bias)[:, 0], a=table(5, 1), b=table(5, 1), c=table(7, 1), bias=1
        ),
        spelling(lambda m, ids: m.bias + m.a[ids[:, 0]] + m.b[ids[:, 1]] + m.c[ids[:, 2]], a=5, b=5, c=7, bias=()),
        spelling(lambda m, ids: m.all(ids + OFFSETS).sum((1, 2)) + m.bias, all=table(17, 1), bias=1),
    ],
    "gain": [
        (4, 6),
        spelling(lambda m, x: m.out(x * m.g), g=6, **OUT),
        spelling(lambda m, x: m.out((1 + m.g) * x), g=6, **OUT),
        spelling(lambda m, x: m.out(m.g * x + x), g=6, **OUT),
    ],
    "token": [
        (4, 3, 6),
        spelling(lambda m, x: norm_and_out(m, m.f(x).relu())[:, -1], f=dense(6, 6), **AFTER),
        spelling(lambda m, x: norm_and_out(m, m.f(x[:, -1]).relu()), f=dense(6, 6), **AFTER),
    ],
    "one axis as two": [
        (2, 3, 8),
        spelling(lambda m, x: F.max_pool1d(m.n(m.f(x)), 2), f=lambda: nn.Conv1d(3, 4, 3), n=lambda: nn.BatchNorm1d(4)),
        spelling(
            lambda m, x: F.max_pool2d(m.n(m.f(x[:, :, None])), (1, 2))[:, :, 0],
            f=lambda: nn.Conv2d(3, 4, (1, 3)),
            n=lambda: nn.BatchNorm2d(4),
        ),
        spelling(
            lambda m, x: F.max_pool2d(m.n(m.f(x[..., None])), (2, 1))[..., 0],
            f=lambda: nn.Conv2d(3, 4, (3, 1)),
            n=lambda: nn.BatchNorm2d(4),
        ),
    ],
    "discarded": [
        (4, 6),
        spelling(lambda m, x: m.out(m.f(x).relu()), f=dense(6, 6), **OUT),
        spelling(lambda m, x: m.out([m.idle(x), m.f(x)][1].relu()), idle=dense(6, 6), f=dense(6, 6), **OUT),
    ],
}
PAIRS = [
    pytest.param(inputs, builders[first], builders[second], id=f"{name} {first} {second}")
    for name, (inputs, *builders) in SPELLINGS.items()
    for first, second in itertools.permutations(range(len(builders)), 2)
]


@pytest.mark.parametrize(("inputs", "reference", "port"), PAIRS)
def test_a_spelling_passes_against_another(inputs, reference, port):
    report = compare(reference, port, inputs)
    assert_passes(report)
    assert report.checks["gradients"] == "pass"


FAULTS = {
    "tables without offsets": (
        "tables",
        spelling(lambda m, ids: m.out(m.all(ids).flatten(1)), all=table(17, 2), **OUT),
    ),
    "fields in another order": (
        "tables",
        spelling(lambda m, ids: m.out(m.all(ids + OFFSETS).flip(1).flatten(1)), all=table(17, 2), **OUT),
    ),
    "a larger table": (
        "tables",
        spelling(lambda m, ids: m.out(torch.cat(fields(m, ids), 1)), **{**FIELDS, "c": table(8, 2)}, **OUT),
    ),
    "one row for two weights": (
        "stacked",
        spelling(
            lambda m, x: (((x @ m.w[0] + m.v[0]).tanh() * m.v[1]) @ m.w[1] + x + m.v[2]) * m.v[1], w=(2, 6, 6), v=(4, 6)
        ),
    ),
    "a gain that learns twice as fast": ("gain", spelling(lambda m, x: m.out(x * (2 * m.g)), g=6, **OUT)),
    "a bilinear form of one input": ("bilinear", spelling(lambda m, x: m.f(x, x), f=lambda: nn.Bilinear(6, 6, 6))),
    "the first token": ("token", spelling(lambda m, x: norm_and_out(m, m.f(x[:, 0]).relu()), f=dense(6, 6), **AFTER)),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_not_taken_for_a_spelling(name):
    kind, port = FAULTS[name]
    inputs, reference, *_ = SPELLINGS[kind]
    # A table whose rows can't be told apart may as well be mapped wrongly, so that one accuses nobody.
    assert compare(reference, port, inputs).verdict == ("error" if name == "tables without offsets" else "fail")


def test_a_fault_between_stacked_weights_is_one_finding():
    port = spelling(
        lambda m, x: (((x @ m.w[0] + m.v[0]).relu() * m.v[1]) @ m.w[1] + x + m.v[2]) * m.v[3], w=(2, 6, 6), v=(4, 6)
    )
    assert [each.cause for each in errors(compare(SPELLINGS["stacked"][1], port, (4, 6)))] == ["activation"]


def test_a_picture_from_a_vector_with_as_many_channels_as_rows():
    reference = spelling(lambda m, x: m.f(x).view(-1, 3, 3, 3).sigmoid(), f=dense(6, 27))
    port = spelling(lambda m, x: m.f(x).view(-1, 3, 3, 3).sigmoid().permute(0, 3, 1, 2), f=dense(6, 27))
    assert_passes(compare(reference, port, (4, 6)))


def test_a_dense_layer_that_is_returned_as_a_picture():
    reference = spelling(lambda m, x: m.f(x).view(-1, 4, 5, 3).sigmoid(), f=dense(6, 60))
    assert_passes(compare(reference, spelling(lambda m, x: m.f(x).view(-1, 3, 4, 5).sigmoid(), f=dense(6, 60)), (4, 6)))


def test_a_fault_behind_a_layer_of_the_wrong_width_is_found():
    def model(width, activation):
        return nn.Sequential(nn.Linear(6, width), activation, nn.Linear(width, 2))

    report = portproof.compare(model(8, nn.ELU()), model(7, nn.ReLU()), (4, 6), checks="architecture,forward")
    assert sorted(each.cause for each in errors(report)) == ["activation", "layer-shape"]


def test_layers_that_are_kept_under_the_name_of_a_method():
    def build():
        port = nn.Linear(6, 2)
        port.parameters = nn.ParameterList([torch.randn(2)])
        port.register_forward_hook(lambda module, _, result: result * module._modules["parameters"][0])
        return port

    report = portproof.compare(spelling(lambda m, x: m.f(x) * m.g, f=dense(6, 2), g=2), build, (4, 6))
    assert_passes(report)


def test_experts_that_get_only_their_own_tokens():
    def dense(m, x):
        gate = F.one_hot((x @ m.router).argmax(-1), 3) * (x @ m.router).softmax(-1)
        hidden = torch.einsum("bd,edf->bef", x, m.up).tanh()
        return torch.einsum("be,bef,efd->bd", gate, hidden, m.down)

    def routed(m, x, act=torch.tanh):
        out, (share, chosen) = torch.zeros_like(x), (x @ m.router).softmax(-1).max(-1)
        for number, (up, down) in enumerate(m.experts):
            (rows,) = torch.where(chosen == number)
            out.index_add_(0, rows, down(act(up(x[rows]))) * share[rows, None])
        return out

    def experts():
        return nn.ModuleList(nn.ModuleList([nn.Linear(4, 5, False), nn.Linear(5, 4, False)]) for _ in range(3))

    reference = spelling(dense, router=(4, 3), up=(3, 4, 5), down=(3, 5, 4))
    right, wrong = (
        compare(reference, spelling(function, router=(4, 3), experts=experts), (24, 4))
        for function in (routed, lambda m, x: routed(m, x, torch.sigmoid))
    )
    assert right.verdict == "pass", str(right)
    assert wrong.verdict != "pass"
