"""A quantised network against bipolar neurons, which can equal it exactly."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import portproof

EXAMPLE = Path(__file__).parents[2] / "ports" / "spiking_exact"
REFERENCE = """
import numpy as np
import torch
from torch import nn


class QCFS(nn.Module):
    def __init__(self):
        super().__init__()
        self.threshold = nn.Parameter(torch.ones(()))

    def forward(self, x):
        return torch.floor(torch.clamp(x / self.threshold, 0, 1) * 4 + 0.5) * self.threshold / 4


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(1, 6, 3, padding=1), nn.Conv2d(6, 8, 3, padding=1)
        self.hidden, self.readout = nn.Linear(72, 16), nn.Linear(16, 4)
        self.act1, self.act2, self.act3 = QCFS(), QCFS(), QCFS()
        self.pool = nn.AvgPool2d(2)

    def forward(self, x):
        x = self.pool(self.act2(self.conv2(self.pool(self.act1(self.conv1(x.permute(0, 3, 1, 2)))))))
        return self.readout(self.act3(self.hidden(x.permute(0, 2, 3, 1).flatten(1))))


def build():
    network = Network()
    arrays = {name: torch.tensor(array) for name, array in np.load("trained.npz").items()}
    turned = {name: x.permute(3, 2, 0, 1) if x.dim() == 4 else x.t() for name, x in arrays.items()}
    network.load_state_dict({name.replace("kernel", "weight"): x for name, x in turned.items()})
    return network
"""
FILES = {"reference.py": REFERENCE, **{name: (EXAMPLE / name).read_text() for name in ("port.py", "port.toml")}}
DATA = {name: (EXAMPLE / name).read_bytes() for name in ("trained.npz", "batch.npy")}
FIRST_AT_ZERO = ("        self.membrane = 0.5\n", "        self.membrane = 0.0\n")
RESET_IN_LOOP = ("            total = total + ", "            reset(self)\n            total = total + ")
MAX_POOL = ("x = F.avg_pool2d(x, 2)\n", "x = F.max_pool2d(x, 2)\n")


def errors(report):
    return [finding for finding in report.findings if finding.severity == "error"]


def spiking_rows(report):
    return [row for row in report.to_dict()["layers"] if row.get("spikes")]


def test_the_exact_conversion_passes_at_rounding_level(edited):
    report = edited(FILES, data=DATA)
    assert report.verdict == "pass", str(report)
    assert [row["port"] for row in spiking_rows(report)] == ["act1", "act2", "act3"]
    for row in spiking_rows(report):
        assert row["spikes"]["l1"] < 1e-7
        assert row["spikes"]["count"] > 0
        assert 0 < row["spikes"]["rate"] < 1


@pytest.mark.slow
def test_the_example_passes_against_keras():
    report = portproof.compare(EXAMPLE)
    assert report.verdict == "pass", str(report)
    assert [row["spikes"]["l1"] < 1e-7 for row in spiking_rows(report)] == [True] * 3


@pytest.mark.parametrize(
    ("edits", "cause", "line"),
    [
        ([FIRST_AT_ZERO], "state-not-reset", "self.membrane = 0.0"),
        ([RESET_IN_LOOP], "state-not-reset", "reset(self)"),
        ([FIRST_AT_ZERO, ("= 0.5, 0\n", "= 0.0, 0\n")], "activation", "self.membrane = 0.0"),
        ([("self.count < LEVELS", "self.count <= LEVELS")], "activation", "<= LEVELS"),
        ([("self.threshold / LEVELS", "self.threshold / 3")], "activation", "self.threshold / 3"),
        ([("up.float() - down.float()", "up.float()")], "activation", "up.float()"),
        ([MAX_POOL], "pooling", "max_pool2d"),
        ([("self.hidden.bias if first else None", "self.hidden.bias")], "bias", "self.hidden.bias"),
        ([("        return total\n", "        return total / STEPS\n")], "scale", "total / STEPS"),
    ],
)
def test_a_fault_is_named_alone_on_its_line(edited, edits, cause, line):
    report = edited(FILES, *edits, data=DATA)
    (finding,) = errors(report)
    assert (finding.cause, finding.confirmed) == (cause, True), str(report)
    assert any(line in place.source for place in finding.where[:3]), str(report)
    assert finding.diff or (cause != "bias" and edits != [RESET_IN_LOOP]), str(report)


def test_both_state_bugs_are_named_in_one_run_and_no_other_layer_is_blamed(edited):
    report = edited(FILES, FIRST_AT_ZERO, RESET_IN_LOOP, data=DATA)
    assert [finding.cause for finding in errors(report)] == ["state-not-reset"] * 2, str(report)
    assert {name for finding in errors(report) for name in finding.port} == {"act1", "act2", "act3"}


def test_other_steps_than_the_port_takes_give_both_numbers(edited):
    report = edited(FILES, ("steps = 16", "steps = 8"), data=DATA)
    assert report.exit_status == 2
    assert "steps = 8, but the port takes 16" in " ".join(str(report).split())


ON_THRESHOLDS = {
    "reference.py": """
import torch
from torch import nn


class Rounded(nn.Module):
    def forward(self, x):
        return torch.floor(torch.clamp(x / 0.7, 0, 1) * 10 + 0.5) * 0.07


def build():
    return nn.Sequential(Rounded(), nn.Linear(64, 3, bias=False))
""",
    "port.py": """
import torch
from torch import nn


class Neuron(nn.Module):
    membrane = 0.035

    def forward(self, current):
        self.membrane = self.membrane + current
        spike = (self.membrane >= 0.07) * 0.07
        self.membrane = self.membrane - spike
        return spike


def build():
    return nn.Sequential(nn.Linear(64, 3, bias=False), Neuron())


def forward(model, x):
    model[1].membrane = 0.035
    return sum(model[0](model[1](x / 10)) for _ in range(10))
""",
    "port.toml": '[inputs.x]\nfile = "ties.npy"\n[time]\nsteps = 10\nreduce = "sum"\n',
}


def test_values_exactly_on_a_threshold_raise_no_alarm(edited, tmp_path):
    np.save(tmp_path / "ties.npy", (np.random.default_rng(0).integers(0, 20, (2, 64)) * 0.035).astype(np.float32))
    report = edited(ON_THRESHOLDS, data={"ties.npy": (tmp_path / "ties.npy").read_bytes()})
    assert report.verdict == "pass", str(report)


def rate_coded(width, steps):
    files = {name: text.replace("64", str(width)) for name, text in ON_THRESHOLDS.items()}
    files["reference.py"] = files["reference.py"].replace("Rounded(),", "nn.ReLU(),")
    files["port.py"] = (
        files["port.py"].replace("x / 10", "x * 0.07").replace("range(10))", f"range({steps})) / {steps} / 0.07")
    )
    files["port.toml"] = f'[inputs.x]\nshape = [2, {width}]\nrange = [0, 1]\n[time]\nsteps = {steps}\nreduce = "mean"\n'
    return files


def test_neurons_that_only_pass_their_input_on_show_their_error_shrinking(edited):
    report = edited(rate_coded(64, 32))
    (warning,) = report.findings
    assert (report.checks["forward"], warning.severity) == ("warn", "warning") and "after 8 steps" in warning.message


def test_a_value_on_a_threshold_excuses_no_twin_that_is_wrong(edited, tmp_path):
    """The reference doubles its result after the call that is recorded."""
    np.save(tmp_path / "ties.npy", (np.random.default_rng(0).integers(0, 20, (2, 64)) * 0.035).astype(np.float32))
    drifting = (
        "* 10 + 0.5) * 0.07\n",
        "* 10 + 0.5) * 0.07 * (2 if CALLS.append(1) or len(CALLS) > 1 else 1)\nCALLS = []\n",
    )
    report = edited(ON_THRESHOLDS, drifting, data={"ties.npy": (tmp_path / "ties.npy").read_bytes()})
    assert report.checks["forward"] == "incomplete", str(report)


def test_a_tolerance_allows_for_an_approximation_and_not_for_a_wrong_neuron(edited):
    allowed = ("[time]", "[tolerance]\nforward = 0.9\n[time]")
    one_way = edited(FILES, allowed, ("up.float() - down.float()", "up.float()"), data=DATA)
    assert (one_way.verdict, [each.severity for each in one_way.findings]) == ("pass", ["warning"]), str(one_way)
    assert edited(FILES, allowed, ("self.count < LEVELS", "self.count <= LEVELS"), data=DATA).verdict == "fail"


@pytest.mark.slow
def test_memory_stays_flat_as_the_steps_grow_tenfold(make_folder):
    def peak_megabytes(steps):
        folder = make_folder(rate_coded(50000, steps), f"steps_{steps}")
        script = (
            f"import portproof; report = portproof.compare({str(folder)!r}); "
            # Not ru_maxrss, which starts from the parent's.
            "print(report.verdict, int(open('/proc/self/status').read().split('VmHWM:')[1].split()[0]) // 1024)"
        )
        # Otherwise glibc keeps a share of the freed tensors, which varies from run to run.
        env = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}
        verdict, peak = subprocess.check_output([sys.executable, "-c", script], env=env, text=True).split()
        assert verdict == "pass"
        return int(peak)

    # One step's tensors are 2 MB, so keeping them would cost 500 MB more.
    assert peak_megabytes(300) < peak_megabytes(30) + 100
