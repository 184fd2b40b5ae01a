"""The real SpikingJelly, rate-coding a ReLU network."""

from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "ports" / "spikingjelly"
FILES = {name: (EXAMPLE / name).read_text() for name in ("reference.py", "port.py", "port.toml")}
FORWARD = FILES["port.py"][
    FILES["port.py"].index("        spikes = self.encoder") : FILES["port.py"].index("\n\ndef build")
]
NO_TOLERANCE = ("[tolerance]\nforward = 0.1\n", "")
SHORTER = [("STEPS = 128", "STEPS = 32"), ("steps = 128", "steps = 32"), NO_TOLERANCE]
SINGLE_STEP = [('"m")', '"s")'), ("axis = 0\n", "")]


def errors(report):
    return [finding for finding in report.findings if finding.severity == "error"]


def test_the_example_passes_and_shows_its_error_shrinking(edited):
    report = edited(FILES)
    assert report.verdict == "pass", str(report)
    assert "after 32 steps" in " ".join(str(report).split())


@pytest.mark.parametrize(
    ("edits", "body"),
    [
        (SINGLE_STEP, "return sum(self.layers(self.encoder(image)) for _ in range(STEPS)) / STEPS"),
        (SINGLE_STEP, "return functional.multi_step_forward(image.expand(STEPS, *image.shape), self.layers).mean(0)"),
        ([], "return self.layers(image.expand(STEPS, *image.shape)).sum(0) / STEPS"),
    ],
)
def test_other_ways_to_run_the_steps(edited, edits, body):
    report = edited(FILES, *SHORTER[:2], ("forward = 0.1", "forward = 0.2"), *edits, (FORWARD, f"        {body}\n"))
    assert report.verdict == "pass", str(report)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("edit", "cause", "said"),
    [
        (("v_reset=None, ", ""), "activation", "v_reset=None"),
        (("IFNode(", "LIFNode(decay_input=False, "), "activation", "no leak"),
        (("    functional.reset_net(model)\n", "    pass\n"), "state-not-reset", "`v`"),
        (
            ("layer.AvgPool2d(2),\n            layer.Flatten", "layer.MaxPool2d(2),\n            layer.Flatten"),
            "pooling",
            "",
        ),
        ((".mean(0)", "[-1]"), "wiring", "steps"),
    ],
)
def test_an_error_that_stays_is_named(edited, edit, cause, said):
    report = edited(FILES, *SHORTER, edit)
    (finding,) = errors(report)
    assert finding.cause == cause, str(report)
    assert said in finding.message + finding.fix


def test_a_threshold_below_the_activations_saturates(edited):
    report = edited(FILES, *SHORTER, ("range = [0, 1]", "range = [0, 9]"), ("self.encoder(image", "(image"))
    (finding,) = errors(report)
    assert "saturate" in finding.message


FOLDED = {
    "reference.py": FILES["reference.py"],
    "port.toml": '[inputs.image]\nshape = [3, 1, 12, 12]\nrange = [0, 1]\n[time]\nsteps = 32\nreduce = "mean"\n',
    "port.py": """
import torch
from torch import nn

T = 32


class Neuron(nn.Module):
    def forward(self, x):
        membrane, spikes = 0.5, []
        for current in x.view(T, -1, *x.shape[1:]):
            membrane = membrane + current
            spikes.append((membrane >= 1).float())
            membrane = membrane - spikes[-1]
        return torch.cat(spikes)


def build():
    first = [nn.Conv2d(1, 8, 3, padding=1), Neuron(), nn.AvgPool2d(2)]
    second = [nn.Conv2d(8, 8, 3, padding=1), Neuron(), nn.AvgPool2d(2)]
    return nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(72, 10))


def forward(model, image):
    steps = model(image.repeat(T, 1, 1, 1))
    return steps.view(T, len(image), -1).mean(0)
""",
}


def test_time_folded_into_the_batch(edited):
    report = edited(FOLDED)
    assert report.verdict == "pass", str(report)
    (finding,) = errors(edited(FOLDED, ("view(T, len(image), -1).mean(0)", "view(len(image), T, -1).mean(1)")))
    assert finding.cause == "layout"
    assert "view(len(image)" in finding.where[0].source


def steps(count):
    return ("STEPS = 128", f"STEPS = {count}"), ("steps = 128", f"steps = {count}"), NO_TOLERANCE


POOLED_FIRST = [
    ("nn.Conv2d(1, 8", "nn.MaxPool2d(2), nn.Conv2d(1, 8"),
    ("layer.Conv2d(1, 8", "layer.MaxPool2d(2), layer.Conv2d(1, 8"),
    ("12, 12", "24, 24"),
]
DRAWN_ONCE = ("image.unsqueeze(0).repeat(STEPS, 1, 1, 1, 1))", "image).unsqueeze(0).repeat(STEPS, 1, 1, 1, 1)")


@pytest.mark.parametrize(
    ("edits", "cause"),
    [([("range = [0, 1]", "range = [-0.5, 1]")], "value-range"), (POOLED_FIRST, "pooling"), ([DRAWN_ONCE], "wiring")],
)
def test_an_encoders_noise_hides_no_error_that_stays(edited, edits, cause):
    report = edited(FILES, *steps(16), *edits)
    assert [finding.cause for finding in errors(report)] == [cause], str(report)


def test_a_membrane_that_cannot_go_below_zero_fires_too_much(edited):
    random = ("image.repeat(T, 1, 1, 1)", "(torch.rand(T * len(image), 1, 12, 12) < image.repeat(T, 1, 1, 1)).float()")
    report = edited(FOLDED, random)
    assert report.verdict == "pass", str(report)
    finding, *_ = errors(edited(FOLDED, random, ("membrane + current", "(membrane + current).clamp(min=0)")))
    assert finding.cause == "activation" and "clamp" in finding.where[0].source


# So that the neurons' error is a small part of the output.
LARGE_BIAS = (
    "        nn.Linear(8 * 3 * 3, 10),\n    )",
    "        nn.Linear(8 * 3 * 3, 10),\n    ).apply(lambda m: isinstance(m, nn.Linear) and nn.init.ones_(m.bias))",
)


def test_a_large_error_or_too_few_steps_to_show_a_trend_needs_a_tolerance(edited):
    report = edited(FILES, *steps(8))
    assert report.verdict == "error" and "[tolerance] forward" in report.reasons["forward"], str(report)
    (finding,) = errors(edited(FILES, *steps(8)[:2]))
    assert "[tolerance] forward" in finding.fix
    few = ("T = 32", "T = 3"), ("steps = 32", "steps = 3"), LARGE_BIAS
    assert edited(FOLDED, *few).checks["forward"] == "incomplete"
    assert edited(FOLDED, *few, ("[time]", "[tolerance]\nforward = 0.3\n[time]")).verdict == "pass"
