"""The step that really runs: what it minimises, however its optimizer, its rate and its averages are written."""

from __future__ import annotations

import re
from pathlib import Path

import pytest
from updates.updates_kit import SETTINGS, Pair, edited, keras_reference, port

SGD = "optim.SGD(params, lr=0.1)"
WARM_UP = "keras.optimizers.SGD(schedules.CosineDecay(0.0, 900, warmup_target=0.1, warmup_steps=100))"
COSINE = "lambda n: n / 100 if n < 100 else (1 + math.cos(math.pi * min((n - 100) / 900, 1))) / 2"
COUNT = "model.count = getattr(model, 'count', 0) + 1"
LOSS = "loss = sum(losses(model, x, y).values())"


@pytest.fixture(scope="module")
def warm(tmp_path_factory):
    return Pair(tmp_path_factory.mktemp("warm"), keras_reference(WARM_UP), port(SGD, f"LambdaLR(optimizer, {COSINE})"))


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return Pair(tmp_path_factory.mktemp("plain"), keras_reference("keras.optimizers.SGD(0.1)"), port(SGD))


def test_a_warm_up_hides_no_other_loss(warm):
    warm.compare((LOSS, "loss = -F.mse_loss(model(x), y)")).only_error("loss-scale")
    warm.compare((LOSS, "loss = F.mse_loss(model(x), y.flip(0))")).only_error("loss-formula")


def test_a_schedule_that_raises_has_not_ended(warm):
    finding = warm.compare(("n < 100 else (", "n < 100 else None and (")).only_error("schedule")
    assert "after 100 updates" in finding.message


def test_the_report_holds_both_sides_rates(warm):
    result = warm.compare(("/ 900", "/ 450"))
    result.only_error("schedule")
    (table,) = result.report.to_dict()["rates"].values()
    assert table["steps"][-1] >= 1000
    assert table["port"][:64] == pytest.approx(table["reference"][:64], rel=1e-5)
    assert "Learning rates" in result.report._repr_html_()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setup", "scheduler", "tick", "slip"),
    [
        (
            "from timm.scheduler import CosineLRScheduler",
            "CosineLRScheduler(optimizer, 900, warmup_t=100, warmup_prefix=True, t_in_epochs=False)",
            f"{COUNT}; scheduler.step_update(model.count)",
            ("warmup_prefix=True", "warmup_prefix=False"),
        ),
        (
            "from transformers.optimization import get_cosine_schedule_with_warmup",
            "get_cosine_schedule_with_warmup(optimizer, 100, 1000)",
            "scheduler.step()",
            ("100, 1000", "100, 900"),
        ),
    ],
    ids=["timm", "transformers"],
)
def test_other_libraries_schedulers(tmp_path, setup, scheduler, tick, slip):
    source = edited(port(SGD, scheduler), ("import math", setup), ("if scheduler: scheduler.step()", tick))
    pair = Pair(tmp_path, keras_reference(WARM_UP), source, SETTINGS + "[train]\ntotal_steps = 1000")
    pair.compare().passes()
    pair.compare(slip).only_error("schedule")


def test_a_step_without_losses_is_held_to_the_references_gradient(plain):
    direct = ("def losses(", "def unused("), (LOSS, "loss = F.mse_loss(model(x), y)")
    assert plain.compare(*direct).report.checks["updates"] == "pass"
    plain.compare(direct[0], (LOSS, "loss = F.l1_loss(model(x), y)")).only_error("loss-formula")


def test_a_step_that_refuses_made_up_gradients_is_no_pass(plain):
    picky = "loss = loss + model[0].bias.square().sum()\n    loss.backward()\n    assert model[0].bias.grad.any()"
    assert plain.compare(("loss.backward()", picky)).report.verdict != "pass"


def test_loss_scaling_in_the_port(plain):
    scaler = ("def build", "SCALER = torch.amp.GradScaler('cpu')\n\n\ndef build")
    scaled = ("loss.backward()", "SCALER.scale(loss).backward()")
    plain.compare(scaler, scaled, ("optimizer.step()", "SCALER.step(optimizer); SCALER.update()")).passes()
    plain.compare(scaler, scaled).only_error("loss-scale")


@pytest.mark.slow
@pytest.mark.parametrize(
    "optimizer",
    [
        "keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.1, global_clipnorm=0.5))",
        "keras.optimizers.SGD(0.1, global_clipnorm=0.5, loss_scale_factor=128)",
    ],
)
def test_loss_scaling_in_the_reference(tmp_path, optimizer):
    pair = Pair(
        tmp_path, keras_reference(optimizer), port(SGD, before="nn.utils.clip_grad_norm_(model.parameters(), 0.5)")
    )
    pair.compare().passes()


def test_a_factor_on_the_loss_may_be_made_up_for_by_the_rate(plain):
    plain.compare(("loss.backward()", "(4 * loss).backward()"), ("lr=0.1", "lr=0.025")).passes()


def test_a_step_that_assigns_to_the_weights_itself(plain):
    by_hand = [
        ("return model, optimizer, scheduler", "return model"),
        ("optimizer.zero_grad()", "model.zero_grad()"),
        ("optimizer.step()", "for p in model.parameters(): p.data -= 0.1 * p.grad"),
    ]
    plain.compare(*by_hand).passes()
    plain.compare(*by_hand, ("-= 0.1", "-= 0.12")).only_error("optimizer")


def test_optimizers_that_have_no_known_rule_or_no_count(plain):
    assert "Adafactor" in plain.compare((SGD, "optim.Adafactor(params, lr=0.1)")).only_error("optimizer").message
    plateau = plain.compare(
        ("scheduler = None", "scheduler = ReduceLROnPlateau(optimizer)"), ("def step(", "def unused(")
    )
    plateau.passes()
    assert "ReduceLROnPlateau" in [each.subject for each in plateau.report.not_compared]


RAMP = """
def step(model, optimizer, x, y):
    share = tf.minimum(tf.cast(optimizer.iterations, tf.float32) / 2000, 1.0)
    optimizer.learning_rate.assign(0.1 if int(optimizer.iterations) < 40 else 0.05)
    with tf.GradientTape() as tape:
        loss = losses(model, x, y)["error"] + share * tf.reduce_mean(tf.abs(model(x, training=True)))
    optimizer.apply_gradients(zip(tape.gradient(loss, model.trainable_variables), model.trainable_variables))
"""


@pytest.mark.slow
def test_a_term_that_ramps_up_and_a_rate_that_the_reference_sets(tmp_path):
    ramp = f"{LOSS} + min(scheduler.last_epoch / 2000, 1) * model(x).abs().mean()"
    source = edited(port(SGD, "MultiStepLR(optimizer, [40], 0.5)"), (LOSS, ramp))
    reference = keras_reference("keras.optimizers.SGD(0.1)", RAMP)
    pair = Pair(tmp_path, reference, source, SETTINGS + "[train]\ntotal_steps = 60")
    pair.compare().passes()
    pair.compare(("/ 2000", "/ 2500")).only_error("loss-scale")
    pair.compare(("[40]", "[30]")).only_error("schedule")


OWN_TRAIN_STEP = """
import tensorflow as tf
import {package} as keras


class Net(keras.Sequential):
    def train_step(self, data):
        x, y = data
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(self(x, training=True) - y))
        gradients, _ = tf.clip_by_global_norm(tape.gradient(loss, self.trainable_variables), 0.5)
        self.optimizer.apply_gradients(zip(gradients, self.trainable_variables))
        return {{"loss": loss}}


def build():
    dense = keras.layers.Dense
    model = Net([keras.Input((4,)), dense(5, activation="tanh"), keras.layers.Dropout(0.25), dense(3)])
    model.compile(keras.optimizers.SGD(0.1, use_ema=True, ema_momentum=0.999), "mae")
    return model
"""


@pytest.mark.parametrize("package", ["keras", pytest.param("tf_keras", marks=pytest.mark.slow)])
def test_a_models_own_train_step_and_its_moving_average(tmp_path, package):
    clip = "nn.utils.clip_grad_norm_(model.parameters(), 0.5)"
    average = "for kept, p in zip(KEPT, model.parameters()): kept.lerp_(p, 0.001)"
    source = edited(
        port(SGD, before=clip, after=average),
        ("def build", "KEPT = []\n\n\ndef build"),
        ("    return model,", "    KEPT[:] = [p.detach().clone() for p in params]\n    return model,"),
    )
    pair = Pair(tmp_path, OWN_TRAIN_STEP.format(package=package), source)
    pair.compare().passes()
    assert "0.999" in pair.compare(("0.001", "0.01")).only_error("averaging").message
    pair.compare((average, "pass")).only_error("averaging", located=False)


GRAPH = """
import tensorflow as tf


def network(x, training):
    hidden = tf.layers.dense(x, 5, tf.tanh, name="a", reuse=tf.AUTO_REUSE)
    return tf.layers.dense(tf.layers.dropout(hidden, 0.25, training=training), 3, name="b", reuse=tf.AUTO_REUSE)


def build():
    return network


def losses(model, x, y):
    return {"error": tf.reduce_mean(tf.square(model(x, True) - y))}


def step(model, x, y):
    count = tf.train.get_or_create_global_step()
    train = tf.train.RMSPropOptimizer(0.01, momentum=0.9, epsilon=0.001).minimize(losses(model, x, y)["error"], count)
    with tf.control_dependencies([train]):
        return tf.train.ExponentialMovingAverage(0.999, count).apply(tf.trainable_variables())
"""


@pytest.mark.slow
def test_tf_train_rmsprop_needs_the_class_that_the_fix_gives(tmp_path: Path, tf115_python: str) -> None:
    stock = "optim.RMSprop(params, lr=0.01, alpha=0.9, eps=0.001, momentum=0.9)"
    decay = "min(0.999, (1 + model.count) / (10 + model.count))"
    average = f"{COUNT}\n        for kept, p in zip(model.kept, model.parameters()): kept.lerp_(p, 1 - {decay})"
    keep = ("    return model,", "    model.kept = [p.detach().clone() for p in params]\n    return model,")
    pair = Pair(tmp_path, GRAPH, edited(port(stock, after=average), keep), python=tf115_python)
    finding = pair.compare().only_error("optimizer", located=False)
    assert finding.error > 0.2
    call, definition = re.fullmatch(r"Use `(.*)`, with this class:\n(.*)", finding.fix, re.DOTALL).groups()
    fixed = (stock, call), ("def build", f"{definition}\n\n\ndef build")
    result = pair.compare(*fixed)
    result.passes()
    assert not result.warnings
    assert "num_updates" in pair.compare(*fixed, (decay, "0.999")).only_error("averaging", located=False).fix


def test_the_optimizer_may_hold_a_weight_that_is_never_used(plain):
    spare = ("    params = list", "    model[0].spare = nn.Parameter(torch.ones(3))\n    params = list")
    plain.compare(spare, ("def step(", "def unused(")).passes()


OWN_LOSS = """
import keras
from keras import ops


class Net(keras.Sequential):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        ramp = ops.minimum(ops.cast(self.optimizer.iterations, "float32") / 400, 1.0)
        return ops.mean(ops.square(y_pred - y)) + ramp * ops.mean(ops.abs(y_pred))


def build():
    dense = keras.layers.Dense
    model = Net([keras.Input((4,)), dense(5, activation="tanh"), keras.layers.Dropout(0.25), dense(3)])
    model.compile(keras.optimizers.SGD(0.1))
    return model
"""


def test_a_models_own_compute_loss_with_a_term_that_ramps_up(tmp_path):
    terms = """out = model(x)
    ramp = min(getattr(model, "count", 0) / 400, 1.0)
    return {"error": F.mse_loss(out, y), "size": ramp * out.abs().mean()}"""
    pair = Pair(
        tmp_path, OWN_LOSS, edited(port(SGD, after=COUNT), ('return {"error": F.mse_loss(model(x), y)}', terms))
    )
    pair.compare().passes()
    finding = pair.compare(("/ 400", "/ 4000")).only_error("loss-scale")
    assert '"size"' in finding.message and "0.1 times" in finding.message


OWN_OPTIMIZER = """
class Heavy(keras.optimizers.Optimizer):
    def __init__(self, rate, pull):
        super().__init__(rate, name="heavy")
        self.pull = pull

    def build(self, variables):
        super().build(variables)
        self.speeds = [self.add_variable_from_reference(each) for each in variables]

    def update_step(self, gradient, weight, rate):
        speed = self.speeds[self._get_variable_index(weight)]
        speed.assign(0.9 * speed + gradient + self.pull * weight)
        weight.assign_sub(rate * speed)
"""


def test_an_optimizer_needs_no_config_and_its_velocity_is_no_average(tmp_path):
    same = "optim.SGD(params, lr=0.1, momentum=0.9, weight_decay=0.01)"
    pair = Pair(tmp_path, keras_reference("Heavy(0.1, 0.01)", OWN_OPTIMIZER), port(same))
    pair.compare().passes()
    pair.compare(("0.01", "0.02")).only_error("weight-decay")


CLIP = "nn.utils.clip_grad_norm_(model.parameters(), 0.5)"


def test_a_decay_may_be_added_to_the_gradient_before_it_is_clipped(tmp_path):
    penalty = "kernel_regularizer=keras.regularizers.L2(0.01)"
    reference = keras_reference("keras.optimizers.SGD(0.1, global_clipnorm=0.5)", layer=penalty)
    decay = "model[0].weight.grad.add_(model[0].weight.data, alpha=0.02)"
    Pair(tmp_path, reference, port(SGD, before=f"{decay}\n    {CLIP}")).compare().passes()


def test_clipping_before_the_loss_scale_is_taken_out(tmp_path):
    scaled = edited(
        port(SGD, before=f"SCALER.unscale_(optimizer)\n    {CLIP}"),
        ("def build", 'SCALER = torch.amp.GradScaler("cpu", init_scale=1024.0)\n\n\ndef build'),
        ("loss.backward()", "SCALER.scale(loss).backward()"),
        ("optimizer.step()", "SCALER.step(optimizer)\n    SCALER.update()"),
    )
    pair = Pair(tmp_path, keras_reference("keras.optimizers.SGD(0.1, global_clipnorm=0.5)"), scaled)
    assert "unscale_" in pair.compare(("SCALER.unscale_(optimizer)", "pass")).only_error("clipping", located=False).fix
