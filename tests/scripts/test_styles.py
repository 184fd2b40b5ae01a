"""Scripts in many styles, each against a port that is written another way."""

import numpy as np
import pytest

pytestmark = pytest.mark.slow

KERAS_2 = 'script = "keras_2.py"\nargs = ["--data=pictures.npz"]'
SCALED = {
    "model = network()": "model, scaler = network(), torch.amp.GradScaler()",
    "F.cross_entropy(model(x), y).backward()": "scaler.scale(F.cross_entropy(model(x), y)).backward()",
    "        optimizer.step()": "        scaler.step(optimizer)\n        scaler.update()",
}
HALVES = "for a, b in zip(x.chunk(2), y.chunk(2)):\n            (F.cross_entropy(model(a), b) / 2).backward()"
RIGHT = {
    "plain": {},
    "workers": {"shuffle=True": "shuffle=True, num_workers=2"},
    "accumulation": {"F.cross_entropy(model(x), y).backward()": HALVES},
    "scaler": SCALED | {"        torch.nn.utils": "        scaler.unscale_(optimizer)\n        torch.nn.utils"},
    "accelerate": {
        "for _ in range(100):": "import accelerate\nhelper = accelerate.Accelerator()\n"
        "model, optimizer, loader = helper.prepare(model, optimizer, loader)\nfor _ in range(100):",
        "F.cross_entropy(model(x), y).backward()": "helper.backward(F.cross_entropy(model(x), y))",
        "torch.nn.utils.clip": "helper.clip",
    },
    "a loader for each epoch, and a write through a view": {
        "for x, y in loader:": "for x, y in DataLoader(pictures(), batch_size=8, shuffle=True):",
        "        optimizer.zero_grad()\n": "        optimizer.zero_grad()\n        half = (x / 2).clone()\n"
        "        half[:].mul_(2)\n",
        "F.cross_entropy(model(x), y)": "F.cross_entropy(model(half), y)",
    },
    "a rate by hand": {
        "scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 10, 0.5)\nfor _ in": "for epoch in",
        "    scheduler.step()\n": "    optimizer.param_groups[0]['lr'] = 0.1 * 0.5 ** ((epoch + 1) // 10)\n",
    },
    "rescaling in the model": {
        "model = network()": "class Net(torch.nn.Sequential):\n    def forward(self, x):\n"
        "        return super().forward(x / 4).log_softmax(1)\nmodel = Net(*network())",
        "F.cross_entropy(model(x), y)": "F.nll_loss(model(x * 4), y)",
        "(model(x).argmax": "(model(x * 4).argmax",
    },
}
WRONG = {
    "clipping": SCALED,
    "loss-scale": {"F.cross_entropy(model(x), y).backward()": HALVES.replace(" / 2", "")},
    "labels": {"model(x), y).backward": "model(x), y.flip(0)).backward"},
    "channel-order": {"F.cross_entropy(model(x)": "F.cross_entropy(model(x.flip(1))"},
    "shuffle": {", shuffle=True": ""},
    "schedule": {"StepLR(optimizer, 10, 0.5)": "MultiStepLR(optimizer, [10, 20, 30], 0.5)"},
    "zero-grad": {"        optimizer.zero_grad()\n": ""},
}


def errors(report):
    return [finding.cause for finding in report.findings if finding.severity == "error"]


@pytest.mark.parametrize("edits", RIGHT.values(), ids=RIGHT)
def test_a_right_port_passes_in_any_style(compare, edits):
    if "accelerate" in str(edits):
        pytest.importorskip("accelerate")
    report = compare(KERAS_2, "plain.py", edits)
    assert report.verdict == "pass", str(report)
    assert {"input, validation", "target, validation"} <= {entry.subject for entry in report.ledger}


@pytest.mark.parametrize("cause", WRONG)
def test_a_mistake_is_one_finding(compare, cause):
    report = compare(KERAS_2, "plain.py", WRONG[cause])
    assert errors(report) == [cause], str(report)
    assert report.findings[0].where[0].file == "train.py"


def test_a_wrong_period_of_a_scheduler_gets_its_edit(compare):
    report = compare(KERAS_2, "plain.py", {"optimizer, 10, 0.5": "optimizer, 30, 0.1"})
    assert errors(report) == ["schedule"], str(report)
    assert "StepLR(optimizer, 10, 0.5)" in report.findings[0].diff


def test_a_rate_by_hand_is_followed_past_the_watched_steps(compare):
    edits = {old: new.replace("(epoch + 1)", "min(epoch + 1, 40)") for old, new in RIGHT["a rate by hand"].items()}
    assert errors(compare(KERAS_2, "plain.py", edits)) == ["schedule"]


def test_clearing_each_accumulated_batch_is_one_finding(compare):
    halves = HALVES.replace(":\n", ":\n            optimizer.zero_grad()\n")
    assert errors(compare(KERAS_2, "plain.py", {"F.cross_entropy(model(x), y).backward()": halves})) == ["zero-grad"]


def test_two_heads_and_a_penalty_on_padded_sequences(compare):
    report = compare("padded_keras.py", "padded_torch.py")
    assert report.verdict == "pass", str(report)


@pytest.mark.parametrize(
    ("cause", "edits"),
    [
        ("schedule", {"    plateau.step(loss.item())\n": ""}),
        ("mode", {"    plateau.step": "    drop.eval()\n    plateau.step"}),
    ],
)
def test_what_is_forgotten_between_epochs(compare, cause, edits):
    assert errors(compare("padded_keras.py", "padded_torch.py", edits)) == [cause]


def test_lightning(compare):
    pytest.importorskip("pytorch_lightning")
    report = compare(KERAS_2, "with_lightning.py")
    assert report.verdict == "pass", str(report)


def test_a_module_with_an_eager_tape(compare):
    report = compare('module = "project.tape"', "plain.py", settings="[train]\nwatch = 64")
    assert report.verdict == "pass", str(report)
    assert any("after step" in each.subject for each in report.not_compared)


@pytest.mark.parametrize("flag", ["--estimator", "--noestimator"])
def test_tensorflow_1_with_an_iterator(compare, tf1_python, flag):
    report = compare(f'script = "estimator.py"\nargs = ["{flag}"]', "plain.py", reference_python=tf1_python)
    assert report.verdict == "pass", str(report)
    subjects = {entry.subject for entry in report.ledger}
    assert flag == "--noestimator" or {"input, validation", "output, evaluation mode, probe weights"} <= subjects


def test_switches_and_an_average_in_a_graph(compare, tf115_python):
    edits = {
        "model = network()": "from parts import as_in_keras, nn\nmodel = as_in_keras(nn.Sequential(\n"
        "nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4, 1e-3, 0.01), nn.ReLU(), nn.Flatten(), nn.Dropout(0.25),\n"
        "nn.Linear(144, 3)))\nshadow = {name: p.detach().clone() for name, p in model.named_parameters()}",
        "10, 0.5)": "10, 1.0)",
        "        torch.nn.utils.clip_grad_norm_(model.parameters(), 2.0)\n": "",
        "optimizer.step()\n": "optimizer.step()\n        for name, p in model.named_parameters():\n"
        "            shadow[name] = 0.9 * shadow[name] + 0.1 * p.detach()\n",
    }
    report = compare("switches.py", "plain.py", edits, reference_python=tf115_python)
    assert report.verdict == "pass", str(report)
    wrong = {**edits, "    model.eval()\n": "", "0.9 * shadow[name] + 0.1": "0.8 * shadow[name] + 0.2"}
    assert sorted(errors(compare("switches.py", "plain.py", wrong, reference_python=tf115_python))) == [
        "averaging",
        "mode",
    ]


def test_a_custom_train_step_with_two_optimizers(compare):
    report = compare("gan_keras.py", "gan_torch.py")
    assert report.verdict == "pass", str(report)
    assert errors(compare("gan_keras.py", "gan_torch.py", {"10 * penalty": "penalty"})) == ["loss-scale"]


def test_a_recurrent_model_inside_a_tf_function(compare):
    report = compare("words_keras.py", "words_torch.py")
    assert report.verdict == "pass", str(report)


def test_a_recurrent_layer_may_run_on_over_padding_that_the_loss_leaves_out(compare, folder):
    tokens = np.load(folder / "tokens.npy")
    tokens[::2, 3:] = 0
    np.save(folder / "padded.npy", tokens)
    text = (folder / "words_keras.py").read_text().replace("(11, 4)", "(11, 4, mask_zero=True)")
    text = text.replace("from_logits=True", "from_logits=True, ignore_class=0").replace("tokens.npy", "padded.npy")
    (folder / "masked_keras.py").write_text(text)
    padded = {"tokens.npy": "padded.npy"}
    report = compare("masked_keras.py", "words_torch.py", padded | {"flatten())": "flatten(), ignore_index=0)"})
    assert report.verdict == "pass", str(report)
    assert compare("masked_keras.py", "words_torch.py", padded).verdict == "fail"


def test_a_target_network(compare):
    report = compare("target_keras.py", "target_torch.py")
    assert report.verdict == "pass", str(report)
    assert errors(compare("target_keras.py", "target_torch.py", {"% 10": "% 5"})) == ["averaging"]


def test_an_agent_is_not_accused_of_the_samples_that_it_gathers(compare):
    report = compare("agent_keras.py", "agent_torch.py")
    assert not errors(report) and report.checks["gradients"] == "pass", str(report)
    assert report.checks["data"] == "incomplete" and "by acting" in str(report)
    assert errors(compare("agent_keras.py", "agent_torch.py", {".mean().backward": ".sum().backward"}))


def test_mixup_of_labels_or_of_losses(compare):
    report = compare("mixup_keras.py", "mixup_torch.py")
    assert report.verdict == "pass", str(report)
    of_labels = "F.cross_entropy(logits, share * hot + (1 - share) * hot[order])"
    of_losses = "share * F.cross_entropy(logits, y) + (1 - share) * F.cross_entropy(logits, y[order])"
    report = compare("mixup_keras.py", "mixup_torch.py", {of_labels: of_losses})
    assert report.verdict == "error" and "mixes its labels" in str(report)
    assert compare("mixup_keras.py", "mixup_torch.py", {of_labels: "F.cross_entropy(logits, y)"}).verdict == "fail"


def test_a_loop_in_a_graph(compare, tf115_python):
    report = compare("words_session.py", "words_torch.py", {"nn.GRU": "nn.RNN"}, reference_python=tf115_python)
    assert report.verdict == "pass", str(report)


def test_keras_in_graph_mode(compare, tf115_python):
    edits = {"        torch.nn.utils.clip_grad_norm_(model.parameters(), 2.0)\n": ""}
    report = compare("keras_1.py", "plain.py", edits, reference_python=tf115_python)
    assert report.verdict == "pass", str(report)
