"""The way through when portproof can't map: the user's map_weights(), or a checkpoint that both sides load."""

import keras
import numpy as np
import pytest
import torch
from forward.forward_kit import Net, assert_passes, errors, stack
from mapping.mapping_kit import compare, side, spelling
from torch import nn

import portproof
from portproof.project.torch_files import read_weights

MODEL = "architecture,weights,forward"
PLAIN = spelling(lambda m, x: m.g(m.f(x).tanh()), f=lambda: nn.Linear(4, 4), g=lambda: nn.Linear(4, 3))
# The rows of its last layer are stored in an order of their own, and as differences.
ORDER = [1, 0, 2]
PARTS = {"f": lambda: nn.Linear(4, 4), "w": 12, "b": 3}
SHUFFLED = spelling(lambda m, x: shuffled(m, x, m.w), **PARTS)


def shuffled(m, x, steps):
    return m.f(x).tanh() @ steps.view(3, 4).flip(1).cumsum(1)[ORDER].t() + m.b


def differences(model, weights):
    return {"w": np.diff(weights["g.weight"][ORDER], prepend=0)[:, ::-1].flatten()}


def test_what_cannot_be_mapped_gets_a_stub_and_no_accusation():
    report = compare(PLAIN, SHUFFLED, (5, 4))
    assert (report.verdict, errors(report)) == ("error", [])
    reason = next(entry.reason for entry in report.ledger if "def map_weights" in (entry.reason or ""))
    stub = reason[reason.index("def map_weights") :]
    scope = {}
    exec(stub, scope)
    assert "w" in scope["map_weights"](None, {})
    assert 'weights["g.weight"] is (3, 4)' in stub
    assert "def map_weights(model, weights):" in str(report)


def test_any_function_of_the_weights_is_a_way_through():
    assert_passes(compare(PLAIN, side(SHUFFLED, map_weights=differences), (5, 4), MODEL))


def test_gradients_are_pulled_back_through_any_function():
    assert_passes(compare(PLAIN, side(SHUFFLED, map_weights=differences), (5, 4)))

    def half_as_fast(m, x):
        return shuffled(m, x, (m.w + m.w.detach()) / 2)

    port = side(spelling(half_as_fast, **PARTS), map_weights=differences)
    assert compare(PLAIN, port, (5, 4)).checks["gradients"] == "fail"


def test_a_wrong_function_for_weights_that_only_it_can_map_accuses_nobody():
    port = side(SHUFFLED, map_weights=lambda weights: {"w": weights["g.weight"].flatten()})
    report = compare(PLAIN, port, (5, 4), MODEL)
    assert (report.verdict, errors(report)) == ("error", [])


def test_gradients_are_compared_through_an_index_map():
    def swapped(m, x):
        return m.g(m.f(x).tanh().roll(1, 1))

    def map_weights(weights):
        return {"g.weight": torch.tensor(weights["g.weight"]).roll(1, 1)}

    parts = {"f": lambda: nn.Linear(4, 4), "g": lambda: nn.Linear(4, 3)}
    report = compare(PLAIN, side(spelling(swapped, **parts), map_weights=map_weights), (5, 4))
    assert_passes(report)
    assert report.checks["gradients"] == "pass"
    stopped = spelling(lambda m, x: m.g(m.f(x).tanh().roll(1, 1).detach()), **parts)
    assert compare(PLAIN, side(stopped, map_weights=map_weights), (5, 4)).checks["gradients"] == "fail"


@pytest.mark.parametrize("key", ["f.weight", "g.weight"])
def test_a_wrong_function_is_blamed_at_its_line(key):
    def map_weights(model, weights):
        if key == "f.weight":
            return {"f.weight": weights[key].T, "f.bias": weights["f.bias"]}
        return {"g.weight": weights[key].T}

    (finding,) = errors(compare(PLAIN, side(PLAIN, map_weights=map_weights), (5, 4)))
    assert (finding.cause, finding.port) == ("weights-differ", (key,))
    assert f'"{key}"' in finding.where[0].source


def test_a_function_that_is_needed_for_one_weight_and_wrong_about_another():
    def map_weights(model, weights):
        return {**differences(model, weights), "f.weight": weights["f.weight"].T}

    (finding,) = errors(compare(PLAIN, side(SHUFFLED, map_weights=map_weights), (5, 4), MODEL))
    assert (finding.cause, finding.port) == ("weights-differ", ("f.weight",))


def test_a_right_function_hides_no_fault_of_the_port():
    port = spelling(lambda m, x: m.g(m.f(x).relu()), f=lambda: nn.Linear(4, 4), g=lambda: nn.Linear(4, 3))
    report = compare(PLAIN, side(port, map_weights=lambda weights: dict(weights)), (5, 4))
    assert [finding.cause for finding in errors(report)] == ["activation"]


@pytest.mark.parametrize(
    ("function", "said"),
    [
        (lambda weights: None, "returned NoneType"),
        (lambda weights: {"f.wieght": 0}, "f.weight"),
        (lambda weights: {"f.weight": weights["f.wieght"]}, "does not have"),
        (lambda weights: {"f.weight": "kernel"}, "not an array"),
    ],
)
def test_a_broken_function_is_told_so(function, said):
    report = compare(PLAIN, side(PLAIN, map_weights=function), (5, 4))
    assert report.verdict == "error"
    assert said in " ".join(str(report).split())


def test_export_uses_the_function_and_the_names_of_keras(tmp_path):
    reference = stack((3, 5, 4), keras.layers.LSTM(4, name="cell"), keras.layers.Dense(3, name="logits"))

    def map_weights(model, weights):
        return {
            "rnn.bias_ih_l0": weights["cell/bias"],
            "rnn.bias_hh_l0": torch.zeros_like(model.rnn.bias_hh_l0),
            "out.weight": weights["logits/kernel"].T[:, ::-1],
        }

    def build():
        parts = {"rnn": nn.LSTM(4, 4, batch_first=True), "out": nn.Linear(4, 3)}
        return Net(lambda m, x: m.out(m.rnn(x)[0][:, -1].flip(1)), **parts)

    port = side(build, map_weights=map_weights)
    del port.losses
    assert_passes(portproof.export(reference, tmp_path / "w.pt", port=port, inputs=(3, 5, 4)))
    expected = reference.get_layer("logits").get_weights()[0].T[:, ::-1]
    np.testing.assert_array_equal(read_weights(tmp_path / "w.pt")["out.weight"], expected)


def test_equal_values_propose_the_mapping():
    reference, order = PLAIN(), torch.tensor([2, 0, 3, 1])
    port = Net(lambda m, x: m.g(m.f(x).tanh()[:, order]), f=nn.Linear(4, 4), g=nn.Linear(4, 3))
    assert compare(reference, port, (5, 4), MODEL).verdict != "pass"
    port.load_state_dict(reference.state_dict() | {"g.weight": reference.g.weight[:, order]})
    assert_passes(compare(reference, port, (5, 4), MODEL))
