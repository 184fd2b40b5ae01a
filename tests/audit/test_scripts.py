"""Correct scripts of different styles, and one mistake at a time planted in them."""

from pathlib import Path

import pytest

from portproof.audit.run import audit
from portproof.observe.script import Script

SCRIPTS = Path(__file__).parent / "scripts"
ZERO = "        optimizer.zero_grad()\n"
STEP = "        optimizer.step()\n"
CLIP = "        nn.utils.clip_grad_norm_(model.parameters(), 1.0)\n"
LOOP = "    for x, y in loader:\n"
LAYERS = "nn.ModuleList([nn.Linear(5, 5) for _ in range(2)])"
FREEZE = "model.backbone.requires_grad_(False).eval()\n"
LOAD = "model.load_state_dict(state, strict=False)\n"
PER_EPOCH = ("        scheduler.step()", "    scheduler.step()")
LONG = ("EACH = 16", "EACH = 400")
COSINE = "CosineAnnealingLR(optimizer, EPOCHS * len(train))"
TEST_RESET = ("            functional.reset_net(model)", "")

# name: (script, cause, text on one of the finding's first three lines, edits)
MISTAKES = {
    "cleared once an epoch": ("classifier", "zero-grad", "backward", [(LOOP + ZERO, ZERO[4:] + LOOP)]),
    "cleared before the step": ("classifier", "zero-grad", "zero_grad", [(ZERO, ""), (STEP, ZERO + STEP)]),
    "clipped too late": ("classifier", "clipping", "clip_grad", [(CLIP + STEP, STEP + CLIP)]),
    "no backward": ("classifier", "gradient", "step()", [("        loss.backward()\n", "")]),
    "optimizer made in the loop": (
        "fine_tune",
        "optimizer",
        "Adam(",
        [("    optimizer.step()", "    torch.optim.Adam(model.parameters()).step()")],
    ),
    "logits into BCE": ("gan", "loss-logits", "critic(real)", [("_with_logits(critic(real)", "(critic(real) - 9")]),
    "all zeros": (
        "classifier",
        "gradient",
        "zeros_",
        [("criterion = ", "[nn.init.zeros_(p) for p in model.parameters()]\ncriterion = ")],
    ),
    "no step": ("classifier", "not-optimized", "SGD", [(STEP, "")]),
    "eval from epoch two": (
        "classifier",
        "mode",
        "model.eval()",
        [("    model.train()\n", ""), ("\nfor _ in", "\nmodel.train()\nfor _ in")],
    ),
    "validated in training mode": ("classifier", "mode", "argmax", [("    model.eval()\n", "")]),
    "scheduler every batch": (
        "classifier",
        "schedule",
        "scheduler",
        [("    scheduler.step()", "        scheduler.step()")],
    ),
    "softmax layer": ("classifier", "loss-logits", "Softmax", [("(16, 3))", "(16, 3), nn.Softmax(1))")]),
    "logits into nll": ("classifier", "loss-logits", "NLLLoss", [("CrossEntropyLoss", "NLLLoss")]),
    "inputs taken once": (
        "classifier",
        "stale-batch",
        "next(iter",
        [(LOOP, "    x, _ = next(iter(loader))\n    for _, y in loader:\n")],
    ),
    "head replaced late": (
        "classifier",
        "not-optimized",
        "model[4] =",
        [("\nfor _ in", "model[4] = nn.Linear(16, 3)\nfor _ in")],
    ),
    "NaN in the data": ("classifier", "non-finite", "nan", [("loader = ", "points[3, 0] = torch.nan\nloader = ")]),
    "NaN from NumPy": (
        "classifier",
        "non-finite",
        "in loader",
        [("loader = ", "a = points.numpy().copy(); a[3] = torch.nan; points = torch.from_numpy(a)\nloader = ")],
    ),
    "labels shuffled apart": (
        "classifier",
        "no-progress",
        "criterion",
        [("(points, labels)", "(points, labels[torch.randperm(160)])"), ("default=0.1", "default=0.02")],
    ),
    "ascent": ("classifier", "no-progress", "backward", [("loss.backward()", "(-loss).backward()")]),
    "critic cleared too early": (
        "gan",
        "zero-grad",
        "critic",
        [
            ("    critic.zero_grad()\n", ""),
            ("    generator.zero_grad()", "    critic.zero_grad(); generator.zero_grad()"),
        ],
    ),
    "fake detached twice": ("gan", "gradient", "detach", [("critic(fake), ones", "critic(fake.detach()), ones")]),
    "generator never steps": (
        "gan",
        "not-optimized",
        "generator_optimizer",
        [("    generator_optimizer.step()\n", "")],
    ),
    "noise drawn once": (
        "gan",
        "stale-batch",
        "fixed_noise",
        [("generator(torch.randn(16, 4))", "generator(fixed_noise)")],
    ),
    "sigmoid twice": ("gan", "loss-logits", "critic", [("nn.Linear(16, 1))", "nn.Linear(16, 1), nn.Sigmoid())")]),
    "prefix kept": ("fine_tune", "load-skipped", "state = ", [('key.removeprefix("module.")', "key")]),
    "keys filtered away": (
        "fine_tune",
        "load-skipped",
        "load_state_dict",
        [(LOAD, "model.load_state_dict(model.state_dict() | {k: v for k, v in saved.items() if k in state})\n")],
    ),
    "copied by name": (
        "fine_tune",
        "load-skipped",
        "torch.load",
        [(LOAD, "[p.data.copy_(saved[k]) for k, p in model.named_parameters() if k in saved]\n")],
    ),
    "one layer renamed": (
        "fine_tune",
        "load-skipped",
        "state = ",
        [('("module.")', '("module.").replace("e.0", "e.a")')],
    ),
    "everything reset": (
        "fine_tune",
        "init-after-load",
        "normal_",
        [("model.head.reset_parameters()", "[p.data.normal_(0, 0.3) for p in model.parameters() if p.ndim > 1]")],
    ),
    "head frozen too": (
        "fine_tune",
        "trainable",
        "requires_grad_",
        [(LOAD, LOAD + "model.head = nn.Linear(12, 2)\n"), (FREEZE, "model.head.requires_grad_(False)\n")],
    ),
    "backbone under no_grad": (
        "fine_tune",
        "gradient",
        "no_grad",
        [
            (FREEZE, ""),
            (
                "return self.head(self.backbone(x))",
                "with torch.no_grad():\n            x = self.backbone(x)\n        return self.head(x)",
            ),
        ],
    ),
    "plain list": ("accumulation", "not-optimized", "self.layers =", [("nn.ModuleList(", "list(")]),
    "seeded twice": (
        "accumulation",
        "init-cloned",
        "self.layers =",
        [(LAYERS, "nn.ModuleList([torch.manual_seed(0) and nn.Linear(5, 5) for _ in range(2)])")],
    ),
    "raw memory": (
        "accumulation",
        "uninitialised",
        "self.out",
        [("0.3 * torch.randn(5, 1)", "torch.Tensor(5, 1).clamp(0, 0)")],
    ),
    "cleared for each batch": (
        "accumulation",
        "zero-grad",
        "zero_grad",
        [(ZERO, ""), ("    rows = ", ZERO[4:] + "    rows = ")],
    ),
    "column by hand": ("accumulation", "loss-broadcast", "error =", [(".squeeze(1)", "")]),
    "targets by hand": ("accumulation", "stale-batch", "error =", [("targets[rows]", "targets[:8]")]),
    "rounded": ("accumulation", "gradient", "round", [(".tanh()", ".round()")]),
    "root of zero": ("recurrent", "non-finite", "sqrt", [("out(outputs)", "out((outputs * (outputs > 0)).sqrt())")]),
    "layers copied": ("language_model", "init-cloned", "TransformerEncoder", [('"norm" not in name', "False")]),
    "row fully masked": (
        "language_model",
        "non-finite",
        "softmax",
        [
            ("self.words(tokens), mask)", "mask.triu().T.add(mask).softmax(-1) @ self.words(tokens))"),
            (".triu(1)", ".triu(0)"),
        ],
    ),
    "scheduler first": (
        "language_model",
        "schedule",
        "scheduler.step",
        [("    optimizer.step()\n    scheduler.step()", "    scheduler.step()\n    optimizer.step()")],
    ),
    "hidden state not detached": ("recurrent", "state-not-reset", "hidden", [("hidden.detach()", "hidden")]),
    "reset forgotten": ("spiking", "state-not-reset", "model(x)", [("    functional.reset_net(model)\n", "")]),
    "detached but not reset": ("spiking", "state-not-reset", "model(x)", [("reset_net", "detach_net")]),
    "steps counted, epochs stepped": ("epochs", "schedule", "scheduler.step", [PER_EPOCH]),
    "the same, in an epoch longer than the audit": ("epochs", "schedule", "scheduler.step", [PER_EPOCH, LONG]),
    "a warm-up in steps, stepped by epoch": (
        "epochs",
        "schedule",
        "scheduler.step",
        [PER_EPOCH, (COSINE, "LambdaLR(optimizer, lambda step: min(1, (step + 1) / 500))")],
    ),
    "a decay in steps, stepped by epoch": (
        "epochs",
        "schedule",
        "scheduler.step",
        [PER_EPOCH, (COSINE, "LambdaLR(optimizer, lambda step: 1 - step / (EPOCHS * len(train)))")],
    ),
    "sorted": ("epochs", "shuffle", "DataLoader", [("shuffle=True", "shuffle=False")]),
    "sorted, and inside one class": ("epochs", "shuffle", "DataLoader", [("shuffle=True", "shuffle=False"), LONG]),
    "labels of the first batch": (
        "epochs",
        "stale-batch",
        "cross_entropy",
        [
            ("    for x, y in train:", "    for index, (x, new) in enumerate(train):\n        y = y if index else new"),
            ("shuffle=True", "shuffle=False"),
        ],
    ),
    "not reset in the test loop": ("epochs", "state-not-reset", "correct +=", [TEST_RESET]),
    "the same, with no loader": (
        "epochs",
        "state-not-reset",
        "correct +=",
        [TEST_RESET, ("in test:", "in zip(data[:32].split(8), labels[:32].split(8)):"), ("no_grad", "inference_mode")],
    ),
    "batch first": ("epochs", "axis", "model(x)", [("model(x.transpose(0, 1)).mean(0), y)", "model(x).mean(1), y)")]),
    "batch first, and a crash": ("epochs", "axis", "model(x)", [("x.transpose(0, 1)).mean(0), y", "x).mean(0), y")]),
}
QUICK = {cause: name for name, (_, cause, _, _) in reversed(MISTAKES.items())}.values()  # one for each cause


@pytest.mark.parametrize("script", sorted(SCRIPTS.glob("*.py")), ids=lambda path: path.stem)
def test_a_correct_script_gets_no_finding(script):
    report = audit(Script(str(script)))
    assert (report.verdict, report.findings) == ("pass", ()), str(report)


@pytest.mark.parametrize(
    "edits",
    [
        [PER_EPOCH, (COSINE, "CosineAnnealingLR(optimizer, EPOCHS)")],
        [PER_EPOCH, LONG, (COSINE, "CosineAnnealingLR(optimizer, 200)")],
        [PER_EPOCH, (COSINE, "LambdaLR(optimizer, lambda epoch: min((epoch + 1) / 5, 1 - epoch / 90))")],
        [LONG, ("        scheduler.step()", "        if epoch:\n            scheduler.step()")],
        [("shuffle=True", "sampler=torch.randperm(3 * EACH).tolist()")],
    ],
    ids=["by epoch", "cut short", "warm-up in epochs", "delayed", "shuffled once"],
)
def test_what_only_resembles_a_mistake_gets_no_finding(edits, tmp_path):
    assert not audit(edited("epochs", edits, tmp_path)).findings


def edited(script, edits, folder):
    source = (SCRIPTS / f"{script}.py").read_text()
    for old, new in edits:
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    (folder / "train.py").write_text(source)
    return Script(str(folder / "train.py"))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in MISTAKES]
)
def test_a_mistake_is_named_alone_on_its_line(name, tmp_path):
    script, cause, text, edits = MISTAKES[name]
    report = audit(edited(script, edits, tmp_path))
    assert [finding.cause for finding in report.findings] == [cause], str(report)
    assert any(text in place.source for place in report.findings[0].where[:3]), str(report)
    assert report.verdict == ("pass" if cause in ("no-progress", "shuffle") else "fail")
