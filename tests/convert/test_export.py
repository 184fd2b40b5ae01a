import json
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import torch
from convert.onnx_kit import stirred
from safetensors.torch import load_file
from torch import nn

import portproof
from portproof.app.cli import run

ROOT = Path(__file__).resolve().parents[2]
layers = keras.layers
IMAGES = np.random.default_rng(0).normal(size=(2, 6, 6, 3)).astype(np.float32)


@pytest.fixture(scope="module")
def reference():
    stack = [
        layers.Conv2D(4, 3, name="conv"),
        layers.BatchNormalization(),
        layers.Flatten(),
        layers.Dense(5, name="top"),
    ]
    return stirred(keras.Sequential([keras.Input(IMAGES.shape[1:]), *stack]), IMAGES.shape)


def port(eps: float = 1e-3) -> nn.Module:
    return nn.Sequential(nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4, eps, 0.01), nn.Flatten(), nn.Linear(64, 5))


@pytest.mark.parametrize(("name", "read"), [("weights.safetensors", load_file), ("weights.pt", torch.load)])
def test_the_real_weights_are_reordered_and_folded(reference, tmp_path, name, read):
    report = portproof.export(reference, tmp_path / name, port=port(), inputs=IMAGES, mapping=tmp_path / "map.md")
    assert report, str(report)
    fresh = port().eval()
    fresh.load_state_dict(read(tmp_path / name), strict=True)
    found = fresh(torch.tensor(IMAGES).permute(0, 3, 1, 2)).detach()
    np.testing.assert_allclose(found, reference(IMAGES), atol=1e-5)
    table = " ".join((tmp_path / "map.md").read_text().split())
    assert "| 0.weight | 4x3x3x3 | conv/kernel | 3x3x3x4 | permute(3, 2, 0, 1) |" in table
    assert "| top/kernel | 64x5 | reorder" in table and "folded in" in table


def test_a_port_that_diverges_gets_no_file_unless_forced(reference, tmp_path):
    file = tmp_path / "weights.pt"
    report = portproof.export(reference, file, port=port(eps=0.1), inputs=IMAGES, mapping=tmp_path / "map.md")
    assert report.verdict == "fail" and "Nothing was written" in report.remarks[-1]
    assert list(tmp_path.iterdir()) == []
    assert not portproof.export(reference, file, port=port(eps=0.1), inputs=IMAGES, force=True)
    assert torch.load(file).keys() == port().state_dict().keys()


def test_gates_are_reordered(tmp_path):
    class Port(nn.GRU):
        def forward(self, x):
            return super().forward(x)[0]

    x = IMAGES[:, 0]
    model = stirred(keras.Sequential([layers.GRU(4, return_sequences=True)]), x.shape)
    fresh = Port(3, 4, batch_first=True)
    report = portproof.export(model, tmp_path / "gru.pt", port=fresh, inputs=x)
    assert report, str(report)
    fresh.load_state_dict(torch.load(tmp_path / "gru.pt"))
    np.testing.assert_allclose(fresh(torch.tensor(x)).detach(), model(x), atol=1e-5)


@pytest.mark.parametrize(
    ("name", "message"), [("old.pt", "--overwrite"), ("w.h5", ".safetensors"), ("no/w.pt", "exist")]
)
def test_a_bad_target_is_refused_before_any_work(tmp_path, capsys, name, message):
    (tmp_path / "old.pt").write_text("precious")
    assert run(["export", str(tmp_path / "no_such_port"), "-o", str(tmp_path / name)]) == 2
    assert message in capsys.readouterr().out
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"old.pt": "precious"}


_PLAIN_SCRIPT = """
import json, sys, torch, port
from safetensors.torch import load_file
model, *_ = port.build()
before = {key: value.clone() for key, value in model.state_dict().items()}
model.load_state_dict(load_file(sys.argv[1]), strict=True)
assert "portproof" not in sys.modules
print(json.dumps([key for key, value in model.state_dict().items() if not torch.equal(value, before[key])]))
"""


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mobilenet_v2", "stylizer"])
def test_an_examples_weights_load_in_a_plain_script(name, portproof_command, tmp_path):
    folder, file = ROOT / "ports" / name, tmp_path / "weights.safetensors"
    done = portproof_command("export", folder, "-o", file)
    assert done.returncode == 0, done.stdout
    assert "agrees with the reference within" in " ".join(done.stdout.split())
    assert "Not from the reference" not in done.stdout
    changed = subprocess.run([sys.executable, "-c", _PLAIN_SCRIPT, file], cwd=folder, capture_output=True, check=True)
    assert json.loads(changed.stdout)
