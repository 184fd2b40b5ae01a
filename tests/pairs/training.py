"""A pair's loss, optimizer, schedule and step."""

from __future__ import annotations

from dataclasses import dataclass

from pairs.draft import Draft

BATCH = 4


@dataclass(frozen=True)
class Training:
    outputs: int
    target: str  # the lines of [targets.y]
    keras_loss: str
    keras_optimizer: str
    port_loss: str
    port_optimizer: str
    port_scheduler: str
    port_step: tuple[str, ...]
    port_setup: tuple[str, ...]  # more lines of build()
    keras_class: str  # the source of a model class, Model


_OWN_TRAIN_STEP = """
import tensorflow as tf


class Model(keras.Model):
    def train_step(self, data):
        x, y = data
        with tf.GradientTape() as tape:
            loss = self.optimizer.scale_loss(self.compute_loss(x, y, self(x, training=True)))
        self.optimizer.apply(tape.gradient(loss, self.trainable_variables), self.trainable_variables)
        return {}
"""


def training(d: Draft) -> Training:
    outputs, target, keras_loss, port_loss = _loss(d)
    rate, clips, own_train_step = d.pick(0.01, 0.003), d.chance(0.3), d.chance(0.2)
    extra = d.pick("", "", "accumulation", "average", "scaling")
    # Keras reads a schedule at the count of calls, not of updates.
    keras_rate, scheduler = _schedule(d, rate, d.pick("", "", "drops", "warm-up") * (extra != "accumulation"))
    name, keras_options, port_options = _optimizer(d)
    keras_options += ", global_clipnorm=0.5" * clips + {
        "accumulation": ", gradient_accumulation_steps=3",
        "average": ", use_ema=True, ema_momentum=0.99",
    }.get(extra, "")
    keras_optimizer = f"{name}({keras_rate}{keras_options})"
    if extra == "scaling" and d.chance(0.5):
        keras_optimizer = f"LossScaleOptimizer(keras.optimizers.{keras_optimizer})"
    rate = 10 * rate if d.fault("other rate", "optimizer", "schedule") else rate
    parameters = "model.parameters()"
    if d.fault("head in no group", "not-optimized"):
        parameters = '[p for name, p in model.named_parameters() if not name.startswith("head")]'
    setup, step = _step(d, extra, clips, scheduler != "None") if clips or extra or d.chance(0.4) else ([], [])
    return Training(
        outputs, target, keras_loss, keras_optimizer, port_loss, f"{name}({parameters}, lr={rate:g}{port_options})",
        scheduler, tuple(step), tuple(setup), _OWN_TRAIN_STEP if own_train_step else "\nModel = keras.Model\n",
    )  # fmt: skip


def _schedule(d: Draft, rate: float, kind: str) -> tuple[str, str]:
    if kind == "drops":
        every = 200 if d.fault("late drop", "schedule") else 100
        keras = f"keras.optimizers.schedules.ExponentialDecay({rate}, 100, 0.5, staircase=True)"
        return keras, f"torch.optim.lr_scheduler.StepLR(optimizer, {every}, 0.5)"
    if kind == "warm-up":
        length = 90 if d.fault("short cosine", "schedule") else 900
        factor = f"n / 100 if n < 100 else (1 + math.cos(math.pi * min((n - 100) / {length}, 1))) / 2"
        keras = f"keras.optimizers.schedules.CosineDecay(0.0, 900, warmup_target={rate}, warmup_steps=100)"
        return keras, f"torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: {factor})"
    return str(rate), "None"


def _step(d: Draft, extra: str, clips: bool, is_scheduled: bool) -> tuple[list[str], list[str]]:
    """More lines of build(), and the lines of step()."""
    loss = f"{'-' * d.fault('loss negated in the step', 'loss-scale')}sum(losses(model, x, y).values())"
    setup, backward, update = [], [f"({loss}).backward()"], ["optimizer.step()"]
    if extra == "scaling":
        setup, backward = ['KEPT["scaler"] = torch.amp.GradScaler("cpu")'], [f'KEPT["scaler"].scale({loss}).backward()']
        backward += ['KEPT["scaler"].unscale_(optimizer)'] * (
            not (clips and d.fault("clipped while scaled", "clipping"))
        )
        update = ['KEPT["scaler"].step(optimizer)', 'KEPT["scaler"].update()']
    if clips and not d.fault("clipping left out", "clipping"):
        update.insert(0, "nn.utils.clip_grad_norm_(model.parameters(), 0.5)")
    update += ["scheduler.step()"] * is_scheduled
    update += [] if d.fault("gradients never cleared", "zero-grad") else ["optimizer.zero_grad()"]
    if extra == "average":
        function = (
            f"swa_utils.get_ema_multi_avg_fn({0.9 if d.fault('other decay of the average', 'averaging') else 0.99})"
        )
        setup = [f'KEPT["average"] = swa_utils.AveragedModel(model, multi_avg_fn={function})']
        update += [] if d.fault("average never updated", "averaging") else ['KEPT["average"].update_parameters(model)']
    if extra == "accumulation":
        divided = "" if d.fault("accumulated without dividing", "loss-scale") else " / 3"
        setup, backward = ['KEPT["calls"] = 0'], [f"({loss}{divided}).backward()", 'KEPT["calls"] += 1']
        update = ['if KEPT["calls"] % 3 == 0:', *(f"    {line}" for line in update)]
    return setup, [*backward, *update]


def _loss(d: Draft) -> tuple[int, str, str, str]:
    kind = d.pick("classes", "classes", "binary", "squared", "huber")
    reduction = ', reduction="sum"' if d.fault("loss summed", "loss-scale") else ""
    if kind == "classes":
        out = "out.softmax(1)" if d.fault("softmax before the loss", "loss-logits") else "out"
        port = d.pick(f"F.cross_entropy({out}, y{reduction})", f"F.nll_loss({out}.log_softmax(1), y{reduction})")
        target = f'shape = [{BATCH}]\ndtype = "int64"\nrange = [0, 5]'
        return 5, target, "SparseCategoricalCrossentropy(from_logits=True)", port
    if kind == "binary":
        out = "out.sigmoid()" if d.fault("sigmoid before the loss", "loss-logits") else "out"
        out = f"y, {out}" if d.fault("loss arguments swapped", "loss-arguments") else f"{out}, y"
        port = f"F.binary_cross_entropy_with_logits({out}{reduction})"
        return 3, f"shape = [{BATCH}, 3]\nrange = [0, 1]", "BinaryCrossentropy(from_logits=True)", port
    if kind == "squared":
        out = "out" if d.fault("column against row", "loss-broadcast") else "out.squeeze(1)"
        function = "l1_loss" if d.fault("absolute for squared", "loss-formula") else "mse_loss"
        return 1, f"shape = [{BATCH}]", "MeanSquaredError()", f"F.{function}({out}, y{reduction})"
    port = f"F.huber_loss(out, y, delta=0.5{reduction})"
    if d.fault("smooth L1 for Huber", "loss-scale", "loss-formula"):
        port = "F.smooth_l1_loss(out, y, beta=0.5)"
    return 3, f"shape = [{BATCH}, 3]", "Huber(0.5)", port


def _optimizer(d: Draft) -> tuple[str, str, str]:
    """The name that both libraries use, and each one's options."""
    name = d.pick("SGD", "Adam", "AdamW", "RMSprop", "Adagrad")
    if name == "SGD":
        return name, ", momentum=0.9", "" if d.fault("momentum left out", "optimizer") else ", momentum=0.9"
    if name == "Adam":
        betas = "" if d.fault("default betas", "optimizer") else ", betas=(0.5, 0.999)"
        return name, ", beta_1=0.5", f"{betas}, eps=1e-7"
    if name == "AdamW":
        decay = "" if d.fault("default decay", "weight-decay") else ", weight_decay=0.1"
        return name, ", weight_decay=0.1", f"{decay}, eps=1e-7"
    if name == "RMSprop":
        # Where epsilon goes makes no difference to one so small.
        return name, ", epsilon=1e-30", ", eps=1e-15" + ("" if d.fault("default alpha", "optimizer") else ", alpha=0.9")
    start = "" if d.fault("accumulator at zero", "optimizer") else ", initial_accumulator_value=0.1"
    return name, "", f"{start}, eps=1e-7"
