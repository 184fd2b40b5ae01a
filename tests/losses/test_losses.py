"""Loss terms and gradients against real Keras."""

import types

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
import torch.nn.functional as F
from forward.forward_kit import Net, assert_passes, errors, only_error, stack
from keras import layers
from torch import nn

import portproof
from portproof.checks.losses import gradients

LABELS = np.array([0, 2, 1, 2], dtype="int32")
VALUES = np.random.RandomState(0).rand(4, 3).astype("float32")


def side(build, losses):
    module = types.ModuleType("side")
    module.build, module.losses = build, losses
    return module


def compare(theirs, ours, target, middle=tf.tanh, act=torch.tanh, port=None):
    reference = side(
        lambda: stack((4, 5), layers.Dense(6), layers.Lambda(middle), layers.Dense(3)),
        lambda model, x, y: theirs(model(x), y, model),
    )
    port = port or (lambda: Net(lambda m, x: m.out(act(m.hidden(x))), hidden=nn.Linear(5, 6), out=nn.Linear(6, 3)))
    checks = "architecture,weights,forward,losses,gradients"
    return portproof.compare(
        reference,
        side(port, lambda model, x, y: ours(model(x), y, model)),
        {"x": (4, 5)},
        targets={"y": target},
        checks=checks,
    )


def entropy(logits, y, model):
    return {"entropy": keras.losses.SparseCategoricalCrossentropy(from_logits=True)(y, logits)}


def squared(out, y, model):
    return {"fit": tf.reduce_mean(tf.square(out - y))}


def penalised(out, y, model):
    return {**squared(out, y, model), "penalty": 1e-9 * tf.nn.l2_loss(model.layers[0].kernel)}


def smoothed(logits, y, model):
    return {"entropy": keras.losses.CategoricalCrossentropy(True, 0.1)(tf.one_hot(y, 3), logits)}


def huber(out, y, model):
    return {"fit": keras.losses.Huber(0.3)(y, out)}


def divergence(logits, y, model):
    return {"kl": keras.losses.KLDivergence()(y, tf.nn.softmax(logits))}


def column(out, y, model):
    return {"fit": tf.reduce_mean(tf.abs(out[:, 0] - y[:, 0]))}


def fit(out, y):
    return F.mse_loss(out, y)


FAULTS = [
    (entropy, lambda o, y, m: {"ce": F.cross_entropy(o.softmax(1), y)}, LABELS, "loss-logits", "logits"),
    (entropy, lambda o, y, m: {"ce": F.nll_loss(o, y)}, LABELS, "loss-logits", "log_softmax"),
    (entropy, lambda o, y, m: {"ce": F.cross_entropy(o, y, reduction="sum")}, LABELS, "loss-scale", "divide by 4"),
    (smoothed, lambda o, y, m: {"ce": F.cross_entropy(o, y)}, LABELS, "loss-arguments", "label_smoothing"),
    (squared, lambda o, y, m: {"fit": F.l1_loss(o, y)}, VALUES, "loss-formula", "reference"),
    (squared, lambda o, y, m: {"fit": fit(o, y) / 2}, VALUES, "loss-scale", "term * 2"),
    (squared, lambda o, y, m: {"fit": fit(o, y), "more": o.abs().mean()}, VALUES, "loss-missing", "Leave it out"),
    (huber, lambda o, y, m: {"fit": F.huber_loss(o, y)}, VALUES, "loss-arguments", "delta=0.3"),
    (column, lambda o, y, m: {"fit": (o[:, :1] - y[:, 0]).abs().mean()}, VALUES, "loss-broadcast", "squeeze"),
    (divergence, lambda o, y, m: {"kl": F.kl_div(o.log_softmax(1), y)}, VALUES, "loss-scale", "multiply by 3"),
    (
        divergence,
        lambda o, y, m: {"kl": F.kl_div(o.softmax(1), y, reduction="batchmean")},
        VALUES,
        "loss-logits",
        "log",
    ),
    (penalised, lambda o, y, m: {"fit": fit(o, y)}, VALUES, "loss-missing", "5e-10 * model.hidden.weight"),
    (
        penalised,
        lambda o, y, m: {"total": fit(o, y) + 1e-9 * m.hidden.weight.square().sum()},
        VALUES,
        "loss-scale",
        "0.5",
    ),
]


@pytest.mark.parametrize(
    ("theirs", "ours", "target", "cause", "advice"), FAULTS, ids=[f"{row[0].__name__}-{row[3]}" for row in FAULTS]
)
def test_a_wrong_loss_is_named(theirs, ours, target, cause, advice):
    finding = only_error(compare(theirs, ours, target), cause)
    assert advice in finding.fix
    assert "lambda o, y, m" in finding.where[0].source or cause == "loss-missing"


def test_terms_pair_by_value_whatever_their_names():
    report = compare(
        penalised, lambda o, y, m: {"decay": m.hidden.weight.norm() ** 2 / 2e9, "error": (o - y).pow(2).mean()}, VALUES
    )
    assert_passes(report)
    assert {row.name: row.port_name for row in report.losses} == {"fit": "error", "penalty": "decay", "total": "total"}
    assert all(row.ratio == pytest.approx(1) for row in report.losses)


def test_a_wrong_network_does_not_make_its_loss_look_wrong():
    report = compare(squared, lambda o, y, m: {"fit": fit(o, y)}, VALUES, act=torch.relu)
    only_error(report, "activation")
    assert (report.checks["losses"], report.checks["gradients"]) == ("incomplete", "incomplete")


def test_a_loss_that_is_no_scalar_leaves_the_other_findings():
    report = compare(squared, lambda o, y, m: {"fit": (o - y) ** 2}, VALUES, act=torch.relu)
    assert [finding.cause for finding in errors(report)] == ["activation"]
    assert report.checks["losses"] == "incomplete" and "(4, 3)" in report.reasons["losses"]


@tf.custom_gradient
def reversed_gradient(x):
    return tf.identity(x), lambda upstream: -0.5 * upstream


def reversal(factor):
    class Reverse(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x.clone()

        @staticmethod
        def backward(context, upstream):
            return factor * upstream

    return Reverse.apply


def straight_through(x):
    return x + tf.stop_gradient(tf.round(x) - x)


def hooked(x):
    x = x.tanh()
    if x.requires_grad:
        x.register_hook(torch.neg)
    return x


def frozen_head(x):
    return tf.tanh(x) * tf.stop_gradient(tf.sigmoid(x))


GRADIENTS = [
    (tf.tanh, torch.tanh, lambda x: x.tanh().detach(), "Remove the `.detach()`"),
    (tf.tanh, torch.tanh, torch.no_grad()(torch.tanh), "no_grad"),
    (tf.tanh, torch.tanh, hooked, "hook"),
    (frozen_head, lambda x: x.tanh() * x.sigmoid().detach(), lambda x: x.tanh() * x.sigmoid(), ".detach()"),
    (straight_through, lambda x: x + (x.round() - x).detach(), torch.round, "straight-through"),
    (reversed_gradient, reversal(-0.5), reversal(0.5), "gradient for each argument"),
]


@pytest.mark.parametrize(("middle", "right", "wrong", "advice"), GRADIENTS, ids=[row[3] for row in GRADIENTS])
def test_equal_values_with_other_gradients(middle, right, wrong, advice):
    def ours(out, y, model):
        return {"fit": fit(out, y)}

    if right is not torch.tanh:
        assert_passes(compare(squared, ours, VALUES, middle, right))
    assert advice in only_error(compare(squared, ours, VALUES, middle, wrong), "gradient").fix


def test_weights_frozen_on_one_side():
    def build():
        model = Net(lambda m, x: m.out(m.hidden(x).tanh()), hidden=nn.Linear(5, 6), out=nn.Linear(6, 3))
        model.hidden.requires_grad_(False)
        return model

    finding = only_error(compare(squared, lambda o, y, m: {"fit": fit(o, y)}, VALUES, port=build), "trainable")
    assert finding.port == ("hidden",) and "requires_grad_" in finding.where[0].source


def test_a_padding_row_that_only_the_reference_trains():
    reference = side(
        lambda: stack((4,), layers.Embedding(3, 3), dtype="int32"), lambda model, x, y: squared(model(x), y, model)
    )
    port = side(lambda: nn.Embedding(3, 3, padding_idx=0), lambda model, x, y: {"fit": fit(model(x), y)})
    report = portproof.compare(reference, port, {"x": LABELS}, targets={"y": VALUES}, checks="losses,gradients")
    assert "padding_idx" in only_error(report, "gradient").fix


@pytest.mark.parametrize("precise_up_to", [gradients.PRECISE_UP_TO, 0])
def test_one_wrong_row_in_a_large_gradient(monkeypatch, precise_up_to):
    """Only projections of so large a gradient are kept. A model past the limit is judged without float64."""
    monkeypatch.setattr(gradients, "PRECISE_UP_TO", precise_up_to)

    def table(padding_idx):
        return side(lambda: nn.Embedding(100_000, 3, padding_idx), lambda model, x, y: {"fit": fit(model(x), y)})

    def compared(padding_idx):
        given = {"targets": {"y": VALUES}, "checks": "losses,gradients"}
        return portproof.compare(table(None), table(padding_idx), {"x": LABELS}, **given)

    assert_passes(compared(5))
    assert "padding_idx" in only_error(compared(1), "gradient").fix


def test_a_hook_on_a_weight_is_never_passed_unjudged():
    def build():
        model = Net(lambda m, x: m.out(m.hidden(x).tanh()), hidden=nn.Linear(5, 6), out=nn.Linear(6, 3))
        model.out.weight.register_hook(torch.neg)
        return model

    report = compare(squared, lambda o, y, m: {"fit": fit(o, y)}, VALUES, port=build)
    assert report.checks["gradients"] == "incomplete" and "updates" in report.reasons["gradients"]


def test_an_accepted_term_hides_nothing_else():
    def compared(extra):
        def losses(model, x):
            return {"fit": model(x).square().mean() + extra(), "more": model(x).abs().mean()}

        reference = side(lambda: nn.Linear(5, 3), lambda model, x: {"fit": model(x).square().mean()})
        accept = {"accept": [{"cause": "loss-missing", "reason": "An experiment."}]}
        return portproof.compare(reference, side(lambda: nn.Linear(5, 3), losses), {"x": (4, 5)}, settings=accept)

    assert_passes(compared(lambda: 0))
    # A recording switches this flag off, so only the real port shows it.
    assert "unexplained" in [each.cause for each in errors(compared(torch.backends.cuda.flash_sdp_enabled))]


def test_a_mean_and_a_log_variance_swapped_are_one_mistake():
    def build():
        return Net(lambda m, x: (m.mean(x), m.spread(x)), mean=nn.Linear(5, 3), spread=nn.Linear(5, 3))

    def terms(mean, spread, y):
        sample = mean + (spread / 2).exp() * torch.randn_like(mean)
        divergence = (mean**2 + spread.exp() - spread - 1).mean() / 2
        return {"fit": fit(sample, y), "divergence": divergence}

    def swapped(model, x, y):
        spread, mean = model(x)
        return terms(mean, spread, y)

    reference = side(build, lambda model, x, y: terms(*model(x), y))
    report = portproof.compare(reference, side(build, swapped), {"x": (4, 5)}, targets={"y": VALUES})
    finding = only_error(report, "loss-arguments")
    assert set(finding.port) == {"mean", "spread"}
    assert "spread, mean =" in finding.where[0].source


def test_a_write_under_no_grad_inside_a_loss_cuts_no_gradient():
    def similarity(out, y, model):
        return {"cosine": tf.reduce_mean(keras.losses.cosine_similarity(y, out))}

    assert_passes(compare(similarity, lambda o, y, m: {"cosine": -F.cosine_similarity(o, y).mean()}, VALUES))
    only_error(compare(similarity, lambda o, y, m: {"cosine": -F.cosine_similarity(o, y, 0).mean()}, VALUES), "axis")


def test_a_wrong_sign_in_a_term_that_only_the_port_adds_apart():
    def together(out, y, model):
        return {"total": tf.reduce_mean(tf.square(out - y) + 0.1 * tf.abs(out))}

    assert_passes(compare(together, lambda o, y, m: {"total": fit(o, y) + 0.1 * o.abs().mean()}, VALUES))
    assert len(errors(compare(together, lambda o, y, m: {"total": fit(o, y) - 0.1 * o.abs().mean()}, VALUES))) == 1


def test_connectionist_temporal_classification():
    def aligned(out, y, model):
        return {"ctc": tf.nn.ctc_loss(tf.constant([[1, 2]]), out[None], [2], [4], False, blank_index=0)[0]}

    def ours(out, y, model):
        return {"ctc": F.ctc_loss(out[:, None].log_softmax(-1), torch.tensor([[1, 2]]), [4], [2], reduction="sum")}

    assert_passes(compare(aligned, ours, VALUES))


@pytest.mark.parametrize("factor", [1.0, 2.0])
def test_a_gradient_penalty_through_a_tanh(factor):
    def theirs(model, x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            score = model(x)
        return {"penalty": tf.reduce_mean(tape.gradient(score, x) ** 2)}

    def ours(model, x):
        (slope,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
        return {"penalty": factor * slope.square().mean()}

    reference = side(lambda: stack((4, 5), layers.Dense(6, "tanh"), layers.Dense(1)), theirs)
    port = side(lambda: nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 1)), ours)
    report = portproof.compare(reference, port, {"x": (4, 5)}, checks="losses,gradients")
    assert [each.cause for each in errors(report)] == ["loss-scale"] * (factor != 1), str(report)
    assert ("each term alone, layer by layer", "agrees") in [(each.subject, each.status) for each in report.ledger]
