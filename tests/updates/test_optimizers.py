"""Each way in which the frameworks' optimizers differ: the default is named, and the suggested call agrees."""

from __future__ import annotations

import re
from pathlib import Path

import pytest
from updates.updates_kit import Pair, keras_reference, port


@pytest.mark.parametrize(
    ("reference", "default", "cause", "named", "warning"),
    [
        ("keras.optimizers.Adam(0.01)", "Adam", "optimizer", "eps=1e-7", "before the bias correction"),
        ("keras.optimizers.RMSprop(0.01)", "RMSprop", "optimizer", "alpha=0.9", "under the root"),
        ("keras.optimizers.Adagrad(0.01)", "Adagrad", "optimizer", "initial_accumulator_value=0.1", None),
        ("keras.optimizers.AdamW(0.01, epsilon=1e-8)", "AdamW", "weight-decay", "decay of 0.004", "bias correction"),
        ("keras.optimizers.Adadelta(0.01)", "Adadelta", "optimizer", "rho=0.95, eps=1e-7", None),
        ("keras.optimizers.Nadam(0.01)", "NAdam", "optimizer", "momentum_decay=1.0", None),
        ("keras.optimizers.SGD(0.01, 0.9, nesterov=True)", "SGD", "optimizer", "momentum=0.9", None),
        ("keras.optimizers.Adamax(0.01)", "Adam", "optimizer", "Adamax", "running maximum"),
    ],
)
@pytest.mark.slow
def test_the_default_is_named_and_the_fix_agrees(
    tmp_path: Path, reference: str, default: str, cause: str, named: str, warning: str | None
) -> None:
    call = f"optim.{default}(params, lr=0.01)"
    pair = Pair(
        tmp_path,
        keras_reference(
            reference,
        ),
        port(call),
    )
    finding = pair.compare().only_error(cause, located=False)
    assert named in finding.message
    assert finding.where[0].source.strip() == f"optimizer = {call}"

    fixed = pair.compare((call, re.findall(r"torch\.optim.*\)", finding.fix)[0]))
    fixed.passes()
    assert [bool(warning and warning in text and "%" in text) for text in fixed.warnings] == [True] * bool(warning)


@pytest.mark.slow
def test_legacy_rmsprop_is_pytorchs(tmp_path: Path) -> None:
    reference = keras_reference("keras.optimizers.legacy.RMSprop(0.01, clipvalue=0.1)", package="tf_keras")
    clip = "nn.utils.clip_grad_value_(model.parameters(), 0.1)"
    pair = Pair(tmp_path, reference, port("optim.RMSprop(params, lr=0.01, alpha=0.9, eps=1e-7)", before=clip))
    result = pair.compare()
    result.passes()
    assert not result.warnings
    assert (
        "clip_grad_value_(model.parameters(), 0.1)"
        in pair.compare(("grad_value_", "grad_norm_")).only_error("clipping").fix
    )


@pytest.mark.slow
def test_an_l2_term_and_the_equivalent_decay_are_a_note(tmp_path: Path) -> None:
    reference = keras_reference(
        "keras.optimizers.SGD(0.1, 0.9)", layer="kernel_regularizer=keras.regularizers.L2(0.01)"
    )
    groups = '[{"params": params[:1], "weight_decay": 0.02}, {"params": params[1:]}]'
    pair = Pair(tmp_path, reference, port(f"optim.SGD({groups}, lr=0.1, momentum=0.9)"))
    result = pair.compare()
    result.passes()
    assert any("L2 term" in note.message for note in result.of("note"))
    assert "weight_decay=0.02" in pair.compare(("0.02", "0.01")).only_error("weight-decay").fix
    assert (
        pair.compare(("momentum=0.9", "momentum=0.9, weight_decay=0.02")).only_error("weight-decay").port[0] == "0.bias"
    )
    pair.compare(("0.02", "0.0")).only_error("loss-missing", located=False)

    # The rest of the loss is still held to the real reference. A recording switches this flag off.
    unrecorded = ("F.mse_loss(model(x), y)", "F.mse_loss(model(x), y) + torch.backends.cuda.flash_sdp_enabled()")
    assert "total, probe weights" in pair.compare(unrecorded).only_error("unexplained", located=False).message
    hooked = "out = model(x)\n    out.register_hook(torch.neg)\n    return {"
    pair.compare(("model(x), y", "out, y"), ("return {", hooked)).only_error("gradient", located=False)


@pytest.mark.slow
def test_a_decay_may_be_written_in_the_step(tmp_path: Path) -> None:
    shrink = "for p in model.parameters(): p.data.mul_(1 - 0.1 * 0.05)"
    reference = keras_reference("keras.optimizers.SGD(0.1, 0.9, weight_decay=0.05)")
    pair = Pair(tmp_path, reference, port("optim.SGD(params, lr=0.1, momentum=0.9)", before=shrink))
    pair.compare().passes()
    pair.compare(("0.1 * 0.05", "0.05")).only_error("weight-decay")
    coupled = pair.compare((shrink, "pass"), ("momentum=0.9", "momentum=0.9, weight_decay=0.05"))
    assert "p.mul_" in coupled.only_error("weight-decay").fix


LION = """
class Lion(optim.Optimizer):
    def __init__(self, params, lr, mix):
        super().__init__(params, dict(lr=lr, mix=mix))

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                mean = self.state[p].setdefault("mean", torch.zeros_like(p))
                p.sub_(group["lr"] * torch.lerp(p.grad, mean, group["mix"]).sign())
                mean.lerp_(p.grad, 0.01)


def build"""


@pytest.mark.slow
def test_an_unknown_optimizer_is_compared_by_its_moves(tmp_path: Path) -> None:
    source = port("Lion(params, 0.01, 0.9)").replace("def build", LION)
    pair = Pair(tmp_path, keras_reference("keras.optimizers.Lion(0.01)"), source)
    pair.compare().passes()
    assert "Lion" in pair.compare(("0.01, 0.9", "0.01, 0.5")).only_error("optimizer").message


def test_an_optimizer_on_one_side_only_is_no_pass(tmp_path: Path) -> None:
    report = Pair(tmp_path, keras_reference("None"), port("optim.SGD(params, lr=0.1)")).compare().report
    assert (report.verdict, report.checks["updates"]) == ("error", "incomplete")
    assert "the reference has none" in report.to_dict()["reasons"]["updates"]
