"""What the user's own step does around its optimizer, and the first steps."""

from __future__ import annotations

from pathlib import Path

import pytest
from updates.updates_kit import SETTINGS, Edit, Pair, edited, keras_reference, port

CLIP = "for p in model.parameters(): nn.utils.clip_grad_norm_(p, 0.3)"
RENORM = "model[0].weight.renorm_(2, 0, 0.8)"
PORT = port("optim.SGD(params, lr=0.1, momentum=0.9)", "ExponentialLR(optimizer, 0.95)", CLIP, RENORM)
OPTIMIZER = "keras.optimizers.SGD(schedules.ExponentialDecay(0.1, 1, 0.95), 0.9, clipnorm=0.3)"


@pytest.fixture(scope="module", params=["keras", pytest.param("torch", marks=pytest.mark.slow)])
def pair(request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory) -> Pair:
    keras = keras_reference(OPTIMIZER, layer="kernel_constraint=keras.constraints.MaxNorm(0.8)")
    return Pair(tmp_path_factory.mktemp("pair"), keras if request.param == "keras" else PORT, PORT)


@pytest.fixture(scope="module")
def plain(tmp_path_factory: pytest.TempPathFactory) -> Pair:
    reference = keras_reference("keras.optimizers.SGD(0.1)")
    return Pair(tmp_path_factory.mktemp("plain"), reference, port("optim.SGD(params, lr=0.1)"))


def test_a_correct_port_passes_with_both_curves(pair: Pair) -> None:
    result = pair.compare()
    result.passes()
    assert all("inside the velocity" in text and "first 5 updates" in text for text in result.warnings)
    curves = result.report.to_dict()["curves"]["error"]
    assert len(curves["port"]) == 6
    assert curves["port"] == pytest.approx(curves["reference"], rel=0.02)


@pytest.mark.parametrize(
    ("cause", "edit", "words"),
    [
        ("clipping", (CLIP, "nn.utils.clip_grad_norm_(model.parameters(), 0.3)"), "joint norm of 4"),
        ("clipping", (CLIP, "for p in model.parameters(): p.grad.clamp_(-0.3, 0.3)"), "each value"),
        ("constraint", ("renorm_(2, 0,", "renorm_(2, 1,"), "model[0].weight.renorm_(2, 0, 0.8)"),
        ("not-optimized", ("list(model.parameters())", "list(model[0].parameters())"), "no optimizer"),
        ("zero-grad", ("    optimizer.step()", "    model.zero_grad()\n    optimizer.step()"), "cleared between"),
    ],
)
def test_one_mistake_is_one_finding(pair: Pair, cause: str, edit: Edit, words: str) -> None:
    finding = pair.compare(edit).only_error(cause)
    assert words in finding.message + finding.fix


def test_several_mistakes_are_all_found(pair: Pair) -> None:
    edits = [("    optimizer.zero_grad()\n", ""), ("(p, 0.3)", "(p, 3)"), (RENORM, "pass"), ("0.95", "0.9")]
    result = pair.compare(*edits, ("momentum=0.9", "momentum=0.5"), ("nn.Tanh()", "nn.Sigmoid()"))
    causes = {"zero-grad", "clipping", "constraint", "schedule", "optimizer", "activation"}
    assert sorted(finding.cause for finding in result.of("error")) == sorted(causes)


@pytest.mark.slow
def test_clipping_and_constraints_may_be_hooks(pair: Pair) -> None:
    hooks = (
        "optimizer.register_step_pre_hook(lambda *_: [nn.utils.clip_grad_norm_(p, 0.3) for p in params].clear())\n"
        "    optimizer.register_step_post_hook(lambda *_: model[0].weight.data.renorm_(2, 0, 0.8))\n    return model"
    )
    pair.compare((CLIP, "pass"), (RENORM, "pass"), ("return model", hooks)).passes()


def test_a_step_that_minimises_something_else(plain: Pair) -> None:
    plain.compare(("loss = sum(", "loss = 0.5 * sum(")).only_error("loss-scale")
    assert plain.compare(("    optimizer.zero", "    model.eval()\n    optimizer.zero")).only_error("mode", False)


def test_an_optimizer_that_is_never_stepped(plain: Pair) -> None:
    assert "never steps" in plain.compare(("    optimizer.step()\n", "")).only_error("not-optimized", False).message


def test_the_first_nan_is_traced_to_its_backward_operation(plain: Pair) -> None:
    root = "    loss = loss + (model[0].bias * 0).sqrt().sum()\n    loss.backward()"
    finding = plain.compare(("    loss.backward()", root)).only_error("non-finite")
    assert "gradient of sqrt" in finding.message


def test_a_step_that_raises_leaves_only_this_check_incomplete(plain: Pair) -> None:
    report = plain.compare(("loss.backward()", "loss.backwards()")).report
    assert (report.checks["updates"], report.checks["gradients"]) == ("incomplete", "pass")
    assert "backwards" in report.to_dict()["reasons"]["updates"]


OWN_STEP = """
@tf.function
def step(model, optimizer, x, y):
    with tf.GradientTape() as tape:
        loss = losses(model, x, y)["error"]
    variables = model.trainable_variables[1:]
    gradients = [tf.clip_by_value(g, -0.2, 0.2) for g in tape.gradient(loss, variables)]
    optimizer.apply_gradients(zip(tf.clip_by_global_norm(gradients, 0.5)[0], variables))
    model.weights[2].assign(tf.nn.relu(model.weights[2]))
"""


@pytest.mark.slow
def test_the_references_own_step_is_followed(tmp_path: Path) -> None:
    clip = "for clip, limit in ((nn.utils.clip_grad_value_, 0.2), (nn.utils.clip_grad_norm_, 0.5)): "
    clip += "clip(optimizer.param_groups[0]['params'], limit)"
    source = port("optim.SGD(params[1:], lr=0.1)", before=clip, after="model[3].weight.clamp_(min=0)")
    pair = Pair(tmp_path, keras_reference("keras.optimizers.SGD(0.1)", OWN_STEP), source)
    result = pair.compare()
    result.passes()
    assert "not judged" not in str(result.report)
    pair.compare(("0.5))", "0.4))")).only_error("clipping")
    assert "clamp_(min=0.0)" in pair.compare(("min=0", "min=-1")).only_error("constraint").fix
    assert "trainable" in [finding.cause for finding in pair.compare(("params[1:]", "params")).of("error")]


@pytest.mark.slow
def test_gradient_accumulation(tmp_path: Path) -> None:
    source = port("optim.SGD(params, lr=0.1)").replace("    optimizer.zero_grad()\n", "")
    source = source.replace("loss.backward()", "(loss / 3).backward()").replace("pass\n    optimizer.step()", (
        "model.count = getattr(model, 'count', 0) + 1\n"
        "    if model.count % 3 == 0: optimizer.step(), optimizer.zero_grad()"
    ))  # fmt: skip
    pair = Pair(tmp_path, keras_reference("keras.optimizers.SGD(0.1, gradient_accumulation_steps=3)"), source)
    pair.compare().passes()
    pair.compare(("% 3", "% 2")).only_error("optimizer")


def test_a_pytorch_reference(tmp_path: Path) -> None:
    pair = Pair(tmp_path, PORT, PORT)
    pair.compare().passes()
    pair.compare(("0.95", "0.9")).only_error("schedule")


@pytest.mark.slow
def test_training_that_drifts_from_itself_is_not_failed(tmp_path: Path) -> None:
    steps = SETTINGS + "[train]\nsteps = 30"
    reference, ours = keras_reference("keras.optimizers.Adam(1.0)"), port("optim.Adam(params, lr=1.0, eps=1e-7)")
    result = Pair(tmp_path, reference, ours, steps).compare()
    result.passes()
    assert len(result.report.to_dict()["curves"]["total"]["port"]) == 31


def test_clipping_may_be_a_hook_on_each_weight(tmp_path: Path) -> None:
    hook = "for p in params: p.register_hook(lambda g: g.clamp(-0.01, 0.01))"
    source = edited(port("optim.SGD(params, lr=0.1)"), ("return model", f"{hook}\n    return model"))
    pair = Pair(tmp_path, keras_reference("keras.optimizers.SGD(0.1, clipvalue=0.01)"), source)
    pair.compare().passes()
    in_place = "register_post_accumulate_grad_hook(lambda p: [p.grad.clamp_(-0.01, 0.01)].clear())"
    pair.compare(("register_hook(lambda g: g.clamp(-0.01, 0.01))", in_place)).passes()
    pair.compare(("-0.01, 0.01", "-0.02, 0.02")).only_error("clipping")


def test_a_hook_that_the_reference_has_no_match_for(plain: Pair) -> None:
    hook = "params[0].register_hook(lambda g: -g)\n    return model"
    assert [finding.check for finding in plain.compare(("return model", hook)).of("error")] == ["updates"]


L2_IN_STEP = ("    loss.backward()", "    loss = loss + 0.01 * model[0].weight.square().sum()\n    loss.backward()")


def test_an_l2_term_in_the_step_stands_for_a_regulariser(tmp_path: Path) -> None:
    reference = keras_reference("keras.optimizers.SGD(0.1)", layer="kernel_regularizer=keras.regularizers.L2(0.01)")
    pair = Pair(tmp_path, reference, edited(port("optim.SGD(params, lr=0.1)"), L2_IN_STEP))
    result = pair.compare()
    result.passes()
    assert any("in step()" in note.message for note in result.of("note"))
    assert "step()" in pair.compare(("0.01 *", "0.02 *")).only_error("weight-decay", located=False).fix


@pytest.mark.slow
def test_an_l2_term_in_the_step_stands_for_a_decay(tmp_path: Path) -> None:
    term = "    loss = loss + 0.01 * sum(p.square().sum() for p in model.parameters())\n    loss.backward()"
    source = edited(port("optim.SGD(params, lr=0.1)"), ("    loss.backward()", term))
    Pair(tmp_path, keras_reference("keras.optimizers.SGD(0.1, weight_decay=0.02)"), source).compare().passes()


def test_an_l2_term_in_the_step_too_faint_for_the_curves(plain: Pair) -> None:
    finding = plain.compare(L2_IN_STEP, ("0.01 *", "1e-4 *")).only_error("weight-decay")
    assert finding.port == ("0.weight",)


@pytest.mark.slow
def test_an_l2_term_in_both_steps(tmp_path: Path) -> None:
    step = """
    def step(model, optimizer, x, y):
        with tf.GradientTape() as tape:
            loss = losses(model, x, y)["error"] + 0.01 * tf.reduce_sum(model.weights[0] ** 2)
        optimizer.apply_gradients(zip(tape.gradient(loss, model.trainable_variables), model.trainable_variables))
    """
    source = edited(port("optim.SGD(params, lr=0.1)"), L2_IN_STEP)
    Pair(tmp_path, keras_reference("keras.optimizers.SGD(0.1)", step), source).compare().passes()


LAST = """class Last(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0][:, -1]


def build"""


@pytest.mark.slow
def test_the_first_steps_of_an_lstm_are_judged(tmp_path: Path) -> None:
    reference = edited(
        keras_reference("keras.optimizers.SGD(0.1)"),
        ('keras.layers.Dense(5, activation="tanh", )', "keras.layers.LSTM(5)"),
        ("Input((4,))", "Input((2, 4))"),
    )
    source = edited(
        port("optim.SGD(params, lr=0.1)"),
        ("nn.Linear(4, 5), nn.Tanh()", "Last(4, 5, batch_first=True)"),
        ("def build", LAST),
    )
    pair = Pair(tmp_path, reference, source, SETTINGS.replace("[6, 4]", "[6, 2, 4]"))
    result = pair.compare()
    result.passes()
    assert "not judged" not in str(result.report)
    pair.compare(("loss = sum(", "loss = 0.5 * sum(")).only_error("loss-scale")
