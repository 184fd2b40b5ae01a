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


def training(d: Draft) -> Training:
    outputs, target, keras_loss, port_loss = _loss(d)
    rate, decays, clips = d.pick(0.01, 0.003), d.chance(0.3), d.chance(0.3)
    keras_rate = f"keras.optimizers.schedules.ExponentialDecay({rate}, 1000, 0.5, staircase=True)" if decays else rate
    name, keras_options, port_options = _optimizer(d)
    keras_optimizer = f"{name}({keras_rate}{keras_options}{', global_clipnorm=0.5' if clips else ''})"
    rate = 10 * rate if d.fault("other rate", "optimizer", "schedule") else rate
    parameters = "model.parameters()"
    if d.fault("head in no group", "not-optimized"):
        parameters = '[p for name, p in model.named_parameters() if not name.startswith("head")]'
    scheduler = "None"
    if decays:
        every = 2000 if d.fault("late drop", "schedule") else 1000
        scheduler = f"torch.optim.lr_scheduler.StepLR(optimizer, {every}, 0.5)"
    step = []
    if clips or d.chance(0.4):
        step += [] if d.fault("gradients never cleared", "zero-grad") else ["optimizer.zero_grad()"]
        step.append("sum(losses(model, x, y).values()).backward()")
        if clips and not d.fault("clipping left out", "clipping"):
            step.append("nn.utils.clip_grad_norm_(model.parameters(), 0.5)")
        step += ["optimizer.step()", *["scheduler.step()"] * decays]
    port_optimizer = f"{name}({parameters}, lr={rate:g}{port_options})"
    return Training(outputs, target, keras_loss, keras_optimizer, port_loss, port_optimizer, scheduler, tuple(step))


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
        return name, "", ", eps=1e-7" + ("" if d.fault("default alpha", "optimizer") else ", alpha=0.9")
    start = "" if d.fault("accumulator at zero", "optimizer") else ", initial_accumulator_value=0.1"
    return name, "", f"{start}, eps=1e-7"
