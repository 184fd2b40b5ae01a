"""Wrong ports that a gate could take for right, each beside the right one."""

from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
import torch.nn.functional as F
from forward.forward_kit import Net, assert_passes, compare, errors, stack
from keras import layers
from ledger.ledger_kit import SHAPE, dense, linear, our_loss, side, twin_gets_wrong, with_losses
from torch import nn

from portproof.observe.record.marks import primitive_listener
from portproof_shared.batches import make_batch, padded


def causes(report):
    assert report.verdict == "fail", str(report)
    return [finding.cause for finding in errors(report) if not finding.accepted]


def left_out(report):
    return " ".join(each.subject for each in report.not_compared)


def unknown_to_the_twin(x):
    """The identity, through an operation that can have no rule."""
    return x + tf.ensure_shape(tf.numpy_function(lambda value: 0 * value, [tf.stop_gradient(x)], tf.float32), x.shape)


@pytest.mark.parametrize("checks", ["architecture,weights", "forward"])
def test_a_wrong_twin_loses_only_the_explanation(checks):
    with twin_gets_wrong("Tanh", lambda call: call.tensor(0).sigmoid()):
        right, wrong = (
            compare(dense(), linear(middle), SHAPE, checks=checks) for middle in (torch.tanh, torch.sigmoid)
        )
    assert_passes(right)
    assert causes(wrong) == ["unexplained"]


@pytest.mark.parametrize("checks", ["state", "gradients"])
def test_a_check_asked_for_alone_passes_no_port_that_it_rests_on(checks):
    report = with_losses(lambda: dense(tf.nn.softmax), lambda: linear(lambda x: x.softmax(0)), checks=checks)
    assert causes(report) == ["axis"]
    assert report.checks[checks] == "incomplete"


@pytest.mark.parametrize("fill", [-1e9, float("-inf")])
def test_a_masks_fill_hides_no_wrong_logit(fill):
    keep = np.arange(3) > 0
    reference = stack(SHAPE, layers.Dense(6, "tanh"), layers.Dense(3), layers.Lambda(lambda x: tf.where(keep, x, fill)))
    assert_passes(compare(reference, linear(last=lambda x: x.masked_fill(~torch.tensor(keep), fill)), SHAPE))
    assert causes(compare(reference, linear(last=lambda x: (-x).masked_fill(~torch.tensor(keep), fill)), SHAPE))


def test_a_nan_in_one_element_leaves_the_others_compared():
    nan = np.array([np.nan, 0, 0], "float32")
    reference = stack(SHAPE, layers.Dense(6, "tanh"), layers.Dense(3), layers.Lambda(lambda x: x + nan))
    assert compare(reference, linear(torch.relu, lambda x: x + torch.tensor(nan)), SHAPE).verdict != "pass"


def test_an_unknown_operation_hides_no_clipping_and_no_gradient():
    def reference():
        return dense(lambda x: unknown_to_the_twin(tf.nn.relu6(x)) + 0.1 * tf.stop_gradient(x))

    assert_passes(with_losses(reference, lambda: linear(lambda x: F.relu6(x) + 0.1 * x.detach())))
    assert causes(with_losses(reference, lambda: linear(lambda x: F.relu(x) + 0.1 * x.detach())))
    assert causes(with_losses(reference, lambda: linear(lambda x: F.relu6(x) + 0.1 * x))) == ["gradient"]


@pytest.mark.parametrize("stated", [{}, {"training": False}])
def test_training_mode_is_compared_though_forward_takes_no_training(stated):
    reference = side(lambda: dense(layers.Dropout(0.25)), forward=lambda model, x: model(x, **stated))
    assert_passes(compare(reference, with_dropout(0.25), {"x": SHAPE}))
    assert causes(compare(reference, with_dropout(0.75), {"x": SHAPE})) == ["dropout"]
    inference = compare(reference, with_dropout(0.75), {"x": SHAPE}, settings={"port": {"inference": True}})
    assert_passes(inference)
    assert "inference" in str(inference).splitlines()[0]


def with_dropout(rate):
    return nn.Sequential(nn.Linear(5, 6), nn.Dropout(rate), nn.Linear(6, 3))


class Pooled(keras.Model):
    """With `skip`, it takes only sizes that its pool divides."""

    def __init__(self, skip):
        super().__init__()
        self.conv, self.skip = layers.Conv2D(2, 1), skip

    def call(self, x):
        x = self.conv(x)
        pooled = tf.nn.max_pool2d(x, 2, 2, "VALID")
        return tf.reduce_mean(tf.repeat(tf.repeat(pooled, 2, 1), 2, 2) + x if self.skip else pooled, (1, 2))


@pytest.mark.parametrize("skip", [False, True])
def test_a_port_must_take_the_sizes_that_the_reference_takes(skip):
    def port(cells):
        def forward(m, x):
            x = m.conv(x.view(2, 3, 4, 4) if cells else x)
            pooled = F.max_pool2d(x, 2)
            return (F.interpolate(pooled, scale_factor=2) + x if skip else pooled).mean((2, 3))

        return Net(forward, conv=nn.Conv2d(3, 2, 1))

    assert_passes(compare(Pooled(skip), port(False), {"x": (2, 4, 4, 3)}))
    report = compare(Pooled(skip), port(True), {"x": (2, 4, 4, 3)})
    assert causes(report) == ["layer-shape"] and "x.view" in errors(report)[0].where[0].source
    fixed = compare(Pooled(skip), port(True), {"x": {"shape": (2, 4, 4, 3), "fixed": True}})
    assert_passes(fixed)
    assert "a second input size" in left_out(fixed)


def hooked(x):
    if x.requires_grad:
        x.register_hook(lambda gradient: 0.98 * gradient)
    return x.tanh()


def test_a_faint_hook_is_found_on_its_line():
    report = with_losses(dense, lambda: linear(hooked))
    assert causes(report) == ["gradient"] and "register_hook" in errors(report)[0].where[0].source


def test_an_accepted_finding_hides_nothing_that_only_the_real_port_does():
    accept = {"accept": [{"cause": "activation", "reason": "On purpose."}]}
    assert_passes(with_losses(dense, lambda: linear(torch.relu), settings=accept))
    assert causes(with_losses(dense, lambda: linear(lambda x: hooked(x).relu()), settings=accept)) == ["gradient"]
    unrecorded = linear(lambda x: x.relu() * (1 if primitive_listener.get() else 2))
    assert causes(compare(dense(), unrecorded, SHAPE, settings=accept)) == ["unexplained"]


class Norm(nn.Module):
    def __init__(self, variance):
        super().__init__()
        self.variance = variance
        self.register_buffer("running_mean", torch.zeros(6))
        self.register_buffer("running_var", torch.ones(6))

    def forward(self, x):
        mean, variance = (
            (x.mean(0), x.var(0, unbiased=False)) if self.training else (self.running_mean, self.running_var)
        )
        if self.training:
            self.running_mean.lerp_(mean.detach(), 0.1)
            self.running_var.lerp_(self.variance(x.detach()), 0.1)
        return (x - mean) / (variance + 1e-3).sqrt()


def test_a_running_variance_is_held_to_the_real_references():
    reference = dense(layers.BatchNormalization(momentum=0.9, center=False, scale=False))

    def report(variance):
        return compare(reference, nn.Sequential(nn.Linear(5, 6), Norm(variance), nn.Linear(6, 3)), SHAPE)

    assert not [each for each in report(lambda x: x.var(0, unbiased=False)).findings if each.severity != "note"]
    unbiased = report(lambda x: x.var(0))
    assert (unbiased.verdict, [each.cause for each in unbiased.findings]) == ("pass", ["framework"])
    assert causes(report(lambda x: 1.1 * x.var(0, unbiased=False)))


class Centres(layers.Layer):
    """A moving average that is stored as a sum and a count, which no output reads."""

    def build(self, shape):
        self.centre, self.total = (self.add_weight((6,), "zeros", trainable=False) for _ in range(2))
        self.count = self.add_weight((), "ones", trainable=False)

    def call(self, x, training=False):
        out = x - self.centre
        if training:
            self.total.assign(0.9 * self.total + 0.1 * tf.reduce_sum(x, 0))
            self.count.assign(0.9 * self.count + 0.1 * 6)
            self.centre.assign(self.total / self.count)
        return out


class PortedCentres(nn.Module):
    def __init__(self, decay):
        super().__init__()
        self.decay = decay
        for name, value in {"count": torch.ones(()), "total": torch.zeros(6), "centre": torch.zeros(6)}.items():
            self.register_buffer(name, value)

    def forward(self, x):
        out = x - self.centre.clone()
        if self.training and self.decay:
            self.total.lerp_(x.detach().sum(0), 1 - self.decay)
            self.count.lerp_(torch.tensor(6.0), 1 - self.decay)
            self.centre.copy_(self.total / self.count)
        return out


@pytest.mark.parametrize("decay", [0.9, 0.1, None])
def test_any_table_that_a_pass_writes_is_compared(decay):
    report = compare(dense(Centres()), nn.Sequential(nn.Linear(5, 6), PortedCentres(decay), nn.Linear(6, 3)), SHAPE)
    assert (report.verdict, [each.cause for each in errors(report)]) == (
        ("pass", []) if decay == 0.9 else ("fail", ["averaging"])
    ), str(report)


def test_a_layer_that_starts_as_the_identity_is_still_one_too_many():
    port = Net(
        lambda m, x: m.out(m.hidden(x).tanh() * m.gain), hidden=nn.Linear(5, 6), out=nn.Linear(6, 3), gain=torch.ones(6)
    )
    with twin_gets_wrong("Tanh", lambda call: call.tensor(0).sigmoid()):
        assert compare(dense(), port, SHAPE).verdict != "pass"


def test_the_weights_as_built_are_compared_in_the_loss_too():
    def loss(model, x, y):  # only a bias of exactly zero, as Keras builds it, takes this branch
        return {"fit": our_loss(model, x, y)["fit"] * (1 if model.out.bias.tolist()[0] else 2)}

    report = with_losses(dense, linear, ours=loss)
    assert [entry.subject for entry in report.ledger if entry.status == "differs"][:1] == ["total, weights as built"]


def test_outputs_that_are_text_are_compared_and_extra_ones_are_listed():
    def named(model, x):
        return {"scores": model(x), "name": tf.gather(["a", "bé", "c"], tf.argmax(model(x), 1))}

    def port(names):
        def forward(model, x):
            return {"scores": model(x), "name": [names[at] for at in model(x).argmax(1)], "size": x.sum()}

        return side(linear, forward=forward)

    right = compare(side(dense, forward=named), port(["a", "bé", "c"]), {"x": SHAPE})
    assert_passes(right)
    assert "output size" in left_out(right)
    assert causes(compare(side(dense, forward=named), port(["c", "a", "bé"]), {"x": SHAPE})) == ["unexplained"]


def test_a_value_that_leaves_pytorch_hides_no_clipping():
    reference = dense(lambda x: tf.nn.relu6(x) / tf.reduce_max(x))
    assert_passes(compare(reference, linear(lambda x: F.relu6(x) / x.max().item()), SHAPE))
    assert causes(compare(reference, linear(lambda x: F.relu(x) / x.max().item()), SHAPE))


def test_a_gradient_that_is_nan_in_the_reference_is_not_taken_to_agree():
    report = with_losses(lambda: dense(lambda x: tf.sqrt(0 * x) + x), lambda: linear(lambda x: x))
    assert (report.verdict, report.checks["gradients"]) == ("error", "incomplete"), str(report)


def test_a_term_of_one_side_that_is_at_rest_on_the_probe_is_not_passed():
    def loss(model, x, y):
        return {**our_loss(model, x, y), "hinge": (model(x).mean() - 100).relu()}

    report = with_losses(dense, linear, ours=loss)
    assert report.verdict == "error" and "hinge" in report.reasons["losses"]


def test_a_port_that_raises_on_other_samples_is_not_passed_for_state():
    def first_batch_only(x, seen=[]):  # noqa: B006
        seen.append(x.detach().clone())
        assert x.sum() == seen[0].sum()
        return x

    port = Net(lambda m, x: m.out(m.hidden(first_batch_only(x)).tanh()), hidden=nn.Linear(5, 6), out=nn.Linear(6, 3))
    assert compare(dense(), port, SHAPE, checks="state").verdict != "pass"


def test_a_network_that_magnifies_rounding_passes_and_hides_no_fault():
    def reference():
        sines = [layers.Dense(8, lambda x: tf.sin(30 * x)) for _ in range(4)]
        return stack(SHAPE, *sines, layers.Dense(3))

    def port(last):
        def forward(m, x):
            for layer in m.sines:
                x = torch.sin(30 * layer(x))
            return m.out(last(x))

        return lambda: Net(
            forward, sines=nn.ModuleList(nn.Linear(8 if n else 5, 8) for n in range(4)), out=nn.Linear(8, 3)
        )

    def halved(x):
        x.register_hook(lambda gradient: gradient / 2)
        return x

    assert_passes(with_losses(reference, port(lambda x: x)))
    assert causes(with_losses(reference, port(halved))) == ["gradient"]


def test_a_count_that_equals_the_batch_size_by_chance_hides_no_wrong_divisor():
    spec = {"shape": (2, 3), "dtype": "int32", "range": [0, 2]}
    seed = next(seed for seed in range(99) if make_batch(padded([{"name": "keep", **spec}]), seed)["keep"].sum() == 2)

    def theirs(model, x, keep):
        keep = tf.cast(keep, tf.float32)
        return {"fit": tf.reduce_sum(model(x) ** 2 * keep) / tf.maximum(tf.reduce_sum(keep), 1)}

    def report(divisor):
        port = side(linear, losses=lambda model, x, keep: {"fit": (model(x) ** 2 * keep).sum() / divisor(keep)})
        options = {"targets": {"keep": spec}, "seed": seed, "checks": "losses"}
        return compare(side(dense, losses=theirs), port, {"x": (2, 5)}, **options)

    assert_passes(report(lambda keep: keep.sum().clamp(min=1)))
    assert causes(report(len))


def test_a_row_that_never_learns_shows_on_a_further_batch():
    spec = {"shape": (3, 2), "dtype": "int32", "range": [0, 4]}
    seed = next(seed for seed in range(99) if make_batch([{"name": "ids", **spec}], seed)["ids"].all())

    def report(padding):
        reference = side(lambda: layers.Embedding(4, 3), losses=lambda model, ids: tf.reduce_sum(model(ids) ** 2))
        port = side(lambda: nn.Embedding(4, 3, padding), losses=lambda model, ids: (model(ids) ** 2).sum())
        return compare(reference, port, {"ids": spec}, seed=seed, checks="gradients")

    assert_passes(report(None))
    assert causes(report(0)) == ["gradient"]


def test_a_bug_in_a_cause_costs_only_the_explanation():
    with mock.patch("portproof.diagnose.search.Search.explain", side_effect=KeyError):
        report = compare(dense(), linear(torch.relu), SHAPE)
    assert report.verdict != "pass" and "bug in portproof" in report.remarks[-1]


def test_a_check_that_crashes_accuses_nobody():
    def crashing(comparison):
        comparison.ledger.owe("init", "a warning that was never worded").compare(1, 0)
        raise KeyError

    with mock.patch("portproof.checks.init.check.check", crashing):
        assert compare(dense(), linear(), SHAPE, checks="forward,init").verdict == "error"
