"""State between calls, and samples within a batch."""

import pytest

import portproof

PORT = """
import torch
from torch import nn


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(3, 4, batch_first=True)
        self.score = nn.Linear(4, 1)
        self.hidden = None
        self.register_buffer("calls", torch.zeros(()), persistent=False)

    def forward(self, x):
        self.calls += 1
        x, hidden = self.lstm(x, self.hidden)
        return self.score(x[:, -1]).squeeze(1)


def build():
    return Tagger()
"""
STATEFUL_KERAS = """
import keras


def build():
    layers = [keras.Input(batch_shape=(3, 5, 3)), keras.layers.LSTM(4, stateful=True), keras.layers.Dense(1)]
    return keras.Sequential(layers)


def forward(model, x):
    return model(x)[:, 0]
"""
CARRY = ("        return self.score", "        self.hidden = [h.detach() for h in hidden]\n        return self.score")
RESET = ("def build():", "def reset(model):\n    model.hidden = None\n\n\ndef build():")


@pytest.fixture
def compared(make_folder):
    def compare(*edits, reference=PORT, batch=3):
        port = PORT
        for old, new in edits:
            assert port.count(old) == 1
            port = port.replace(old, new)
        toml = f"[inputs.x]\nshape = [{batch}, 5, 3]\n"
        return portproof.compare(make_folder({"reference.py": reference, "port.py": port, "port.toml": toml}))

    return compare


def only_error(report):
    errors = [finding for finding in report.findings if finding.severity == "error"]
    assert len(errors) == 1, str(report)
    return errors[0]


def test_a_counter_that_changes_no_output_is_no_fault(compared):
    assert compared().checks["state"] == "pass"


def test_a_sound_port_is_cleared_in_five_calls(make_folder):
    def calls(checks):
        port = PORT.replace("        self.calls += 1", "        with open('calls', 'a') as file: file.write('.')")
        files = {"reference.py": PORT, "port.py": port, "port.toml": "[inputs.x]\nshape = [3, 5, 3]", "calls": ""}
        folder = make_folder(files)
        assert portproof.compare(folder, checks=checks).verdict == "pass"
        return len((folder / "calls").read_text())

    assert calls("forward,state") - calls("forward") == 5


def test_a_carried_attribute_is_named_and_the_counter_is_not(compared):
    finding = only_error(compared(CARRY))
    assert (finding.cause, finding.confirmed) == ("state-not-reset", True)
    assert "attribute `hidden`" in finding.message
    assert "calls" not in finding.fix
    assert "self.hidden = [" in finding.where[0].source


def test_a_buffer_that_reaches_the_output_is_named(compared):
    finding = only_error(compared(("self.lstm(x, self.hidden)", "self.lstm(x * self.calls, self.hidden)")))
    assert "buffer `calls`" in finding.message
    assert "self.calls += 1" in finding.where[0].source


def test_the_users_reset_clears_it(compared):
    report = compared(CARRY, RESET)
    assert report.verdict == "pass", str(report)


def test_state_that_the_reference_keeps_too_is_no_fault(compared):
    stateful = PORT.replace(*CARRY)
    assert compared(CARRY, reference=stateful).verdict == "pass"
    assert "starts afresh" in only_error(compared(reference=stateful)).message
    half = (CARRY[0], CARRY[1].replace("[h.detach() for h in hidden]", "hidden[0], 0 * hidden[1]"))
    assert "not on later ones" in only_error(compared(half, reference=stateful)).message


@pytest.mark.slow
def test_a_stateful_keras_lstm(compared):
    report = compared(CARRY, reference=STATEFUL_KERAS)
    assert report.verdict == "pass", str(report)
    assert "starts afresh" in only_error(compared(reference=STATEFUL_KERAS)).message


def test_a_generators_seed_is_no_state():
    import keras
    import torch

    class Noisy(keras.layers.Dense):
        def __init__(self):
            super().__init__(2)
            self.seeds = keras.random.SeedGenerator(1)

        def call(self, x):
            return super().call(x + keras.random.normal(keras.ops.shape(x), seed=self.seeds))

    class Port(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x + torch.randn_like(x))

    report = portproof.compare(Noisy(), Port(3, 2), (4, 3), checks="state")
    assert report.verdict == "pass", str(report)


CENTRED = ("        self.calls += 1\n", "        x = x / x.abs().max()\n")


def test_mixing_that_a_batch_of_one_hides(compared):
    reference = PORT.replace(CENTRED[0], "        x = x / x.abs().amax((1, 2), keepdim=True)\n")
    finding = only_error(compared(CENTRED, reference=reference, batch=1))
    assert finding.cause == "batch-mixing"
    assert "x.abs().max()" in finding.where[0].source
    assert only_error(compared(CENTRED, reference=reference)).cause in ("axis", "batch-mixing")


def test_mixing_that_the_reference_shares_is_no_fault(compared):
    assert compared(CENTRED, reference=PORT.replace(*CENTRED)).verdict == "pass"


@pytest.mark.parametrize(
    ("edit", "said"),
    [((".squeeze(1)", ".squeeze()"), "batch of 1"), ((".squeeze(1)", ".view(3)"), "raises on a batch of 1")],
)
def test_a_short_batch_and_a_batch_of_one_must_work(compared, edit, said):
    finding = only_error(compared(edit))
    assert said in finding.message
    assert edit[1] in finding.where[0].source


def test_a_learnt_table_that_moves_in_evaluation_mode_is_not_to_be_cleared(make_folder):
    source = """
        import torch

        class Centred(torch.nn.Linear):
            def __init__(self):
                super().__init__(3, 2)
                self.register_buffer("centre", torch.ones(3))

            def forward(self, x):
                result = super().forward(x - self.centre)
                if self.training:
                    self.centre.lerp_(x.mean(0), 0.1)
                return result

        build = Centred
    """
    wrong = source.replace("if self.training", "if len(x)")
    files = {"reference.py": source, "port.py": wrong, "port.toml": "[inputs.x]\nshape = [4, 3]"}
    finding = only_error(portproof.compare(make_folder(files)))
    assert "if len(x)" in finding.where[0].source and "+        if self.training:" in finding.diff
