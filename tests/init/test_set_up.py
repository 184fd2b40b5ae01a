"""The init check, end to end: a reference with a pretrained body and a new head, against set-ups right and wrong."""

import copy
import subprocess

import pytest
import torch
from torch import nn

import portproof


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(8, 8)
        self.blocks = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
        self.head = nn.Linear(8, 40)

    def forward(self, x):
        return self.head(self.blocks(self.body(x).tanh()).tanh())


def initialise(module):
    if isinstance(module, nn.Linear):
        nn.init.xavier_uniform_(module.weight)
        nn.init.zeros_(module.bias)


def correct(saved):
    model = Net().apply(initialise)
    model.body.load_state_dict(saved)
    return model


def head_loaded_then_new(saved):
    model = correct(saved)
    model.head.load_state_dict({"weight": torch.ones(40, 8), "bias": torch.ones(40)})
    initialise(model.head)
    return model


def initialised_last(saved):
    model = Net()
    model.body.load_state_dict(saved)
    return model.apply(initialise)


def prefix_missing(saved):
    model = Net().apply(initialise)
    model.load_state_dict(saved, strict=False)
    return model


def never_loaded(saved):
    return Net().apply(initialise)


def frozen_unloaded(saved):
    model = Net().apply(initialise)
    model.body.requires_grad_(False)
    return model


def transposed(saved):
    return correct(saved | {"weight": saved["weight"].T})


def cloned(saved):
    model = correct(saved)
    model.blocks[2] = copy.deepcopy(model.blocks[0])
    return model


def raw_memory(saved):
    model = correct(saved)
    model.head.bias = nn.Parameter(torch.empty(40).clamp(0, 0))
    return model


def default_head(saved):
    model = correct(saved)
    model.head.reset_parameters()
    return model


@pytest.fixture
def compare(tmp_path):
    torch.save(nn.Linear(8, 8).state_dict(), tmp_path / "body.pt")

    def run(set_up):
        sides = [lambda each=each: each(torch.load(tmp_path / "body.pt")) for each in (correct, set_up)]
        return portproof.compare(*sides, (4, 8), checks="architecture,weights,init")

    return run


@pytest.mark.parametrize("set_up", [correct, head_loaded_then_new])
def test_a_sound_set_up_gets_no_finding(compare, set_up):
    report = compare(set_up)
    assert (report.checks["init"], report.findings) == ("pass", ()), str(report)


@pytest.mark.parametrize(
    ("set_up", "cause", "severity", "tensor", "line"),
    [
        (initialised_last, "init-after-load", "error", "body.weight", "model.apply(initialise)"),
        (prefix_missing, "load-skipped", "error", "body.weight", "strict=False"),
        (never_loaded, "not-loaded", "warning", "body.weight", "self.body ="),
        (frozen_unloaded, "load-skipped", "error", "body.weight", "self.body ="),
        (transposed, "weights-differ", "error", "body.weight", "load_state_dict"),
        (cloned, "init-cloned", "error", "blocks.2.weight", "deepcopy"),
        (raw_memory, "uninitialised", "error", "head.bias", "torch.empty"),
        (default_head, "init-distribution", "warning", "head.bias", "reset_parameters"),
    ],
)
def test_a_mistake_is_one_finding_on_its_line(compare, set_up, cause, severity, tensor, line):
    report = compare(set_up)
    found = [finding for finding in report.findings if finding.check == "init"]
    assert [(finding.cause, finding.severity) for finding in found] == [(cause, severity)], str(report)
    assert tensor in found[0].port
    assert any(line in place.source for place in found[0].where[:3]), str(report)


def test_the_fix_for_a_transposed_weight_is_the_permutation(compare):
    assert ".permute(1, 0)" in compare(transposed).findings[0].fix


def test_the_timeline_shows_the_load_before_the_initialiser(compare):
    actions = [event.action for event in compare(initialised_last).loads]
    assert actions[-2] == "load (load_state_dict)"
    assert actions[-1].startswith("initialise (nn.init.xavier_uniform_")


def test_the_ledger_has_each_tensor_and_waives_only_a_warning(compare):
    statuses = {entry.subject: entry.status for entry in compare(default_head).ledger if entry.check == "init"}
    assert statuses["body.weight, as loaded"] == statuses["blocks.0.weight, its starting distribution"] == "agrees"
    assert statuses["head.bias, its starting distribution"] == "waived"
    assert "differs" in [entry.status for entry in compare(transposed).ledger if entry.subject.startswith("body.w")]


def test_a_live_models_set_up_is_listed_as_not_compared():
    report = portproof.compare(nn.Linear(3, 2), nn.Linear(3, 2), (4, 3), checks="architecture,weights,init")
    assert "loads arrive and stay" in [each.subject for each in report.not_compared], str(report)


KERAS = """
import keras
def build():
    return keras.Sequential([keras.Input((24,)), keras.layers.Dense(24, "tanh"), keras.layers.Dense(24)])
"""
GRAPH = """
import tensorflow as tf
def build():
    return {}
def forward(model, x):
    return tf.layers.dense(tf.layers.dense(x, 24, tf.tanh), 24)
"""
SAVE_GRAPH = """
import tensorflow as tf, reference
reference.forward({}, tf.zeros([2, 24]))
with tf.Session() as session:
    session.run([tf.assign(each, tf.random_normal(each.shape)) for each in tf.global_variables()])
    tf.train.Saver().save(session, "./trained")
"""
PORT = """
import copy
from torch import nn
def layer():
    made = nn.Linear(24, 24)
    nn.init.xavier_uniform_(made.weight)
    nn.init.zeros_(made.bias)
    return made
def build():
    first = layer()
    return nn.Sequential(first, nn.Tanh(), {})
"""


def found_with_checkpoint(make_folder, reference, checkpoint, **options):
    settings = f'[reference]\ncheckpoint = "{checkpoint}"\n[inputs.x]\nshape = [2, 24]'
    found = []
    for second in ("layer()", "copy.deepcopy(first)", "nn.Linear(24, 24)"):
        folder = make_folder({"reference.py": reference, "port.py": PORT.format(second), "port.toml": settings})
        report = portproof.compare(folder, checks="architecture,weights,init", **options)
        found.append({finding.cause for finding in report.findings})
    return found


WITH_CHECKPOINT = [{"not-loaded"}, {"not-loaded", "init-cloned"}, {"not-loaded", "init-distribution"}]


def test_a_checkpoint_hides_neither_clones_nor_distributions(make_folder):
    folder, names = make_folder({}), {}
    exec(KERAS, names)
    model = names["build"]()
    model.set_weights([torch.randn(weight.shape).numpy() for weight in model.get_weights()])
    model.save_weights(folder / "trained.weights.h5")
    assert found_with_checkpoint(make_folder, KERAS, "trained.weights.h5") == WITH_CHECKPOINT


@pytest.mark.slow
def test_nor_does_a_checkpoint_of_tensorflow_1(make_folder, tf112_python):
    subprocess.run([tf112_python, "-c", SAVE_GRAPH], cwd=make_folder({"reference.py": GRAPH}), check=True)
    assert found_with_checkpoint(make_folder, GRAPH, "trained", reference_python=tf112_python) == WITH_CHECKPOINT
