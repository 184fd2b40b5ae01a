"""A lock gives the full run's verdict, whether it holds a whole trace or sketches."""

import shutil
import textwrap
from pathlib import Path

import numpy as np
import pytest

from portproof import Report
from portproof.app import lock
from portproof.app.cli import run
from portproof.frontends.trace.sketch import Sketch, binned

FIXTURE = Path(__file__).resolve().parents[2] / "fixtures" / "lock1"
FILES = {
    "reference.py": """
        import keras, numpy as np
        from keras import layers

        def build():
            model = keras.Sequential([
                keras.Input((6, 24)),
                layers.Dense(96, activation="tanh", name="loaded"),
                layers.Dropout(0.2),
                layers.Dense(32, kernel_initializer="orthogonal"),
                layers.LayerNormalization(),
                layers.Dense(8),
            ])
            model.get_layer("loaded").set_weights([np.load("kernel.npy"), np.zeros(96)])
            model.compile(keras.optimizers.SGD(0.1), "mse")
            return model
    """,
    "port.py": """
        import numpy as np, torch
        from torch import nn

        def build():
            first, second, head = nn.Linear(24, 96), nn.Linear(96, 32), nn.Linear(32, 8)
            nn.init.orthogonal_(second.weight)
            nn.init.xavier_uniform_(head.weight)
            for layer in (first, second, head):
                nn.init.zeros_(layer.bias)
            first.weight.data.copy_(torch.from_numpy(np.load("kernel.npy").T))
            model = nn.Sequential(first, nn.Tanh(), nn.Dropout(0.2), second, nn.LayerNorm(32, 1e-3), head)
            return model, torch.optim.SGD(model.parameters(), 0.1)

        def losses(model, x, y):
            return (model(x) - y).square().mean()
    """,
    "port.toml": "[inputs.x]\nshape = [4, 6, 24]\n[targets.y]\nshape = [4, 6, 8]\n",
}


@pytest.fixture(scope="module")
def locks(tmp_path_factory):
    """The folder, and its lock whole and with sketches."""
    folder = tmp_path_factory.mktemp("locked")
    for name, text in FILES.items():
        (folder / name).write_text(textwrap.dedent(text))
    np.save(folder / "kernel.npy", np.random.default_rng(0).normal(0, 0.2, (24, 96)).astype("float32"))
    made = {}
    for kind, small in (("whole", lock.SMALL), ("sketched", 0)):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(lock, "SMALL", small)
            patch.setattr("portproof.frontends.trace.lock._STEP_SAMPLES", 0)
            assert run(["lock", str(folder)]) == 0
        made[kind] = (folder / "portproof.lock").read_bytes()
    return folder, made


@pytest.fixture
def gate(locks, tmp_path):
    """gate(old, new) edits the port in a checkout that has no reference, and compares it with the lock."""
    folder = shutil.copytree(locks[0], tmp_path / "checkout", ignore=shutil.ignore_patterns("reference.py"))

    def compare(old="", new="", kind="sketched"):
        source = (folder / "port.py").read_text()
        assert old in source
        (folder / "port.py").write_text(source.replace(old, new))
        (folder / "portproof.lock").write_bytes(locks[1].get(kind, kind))
        status = run(["compare", str(folder), "--locked", "--json", str(tmp_path / "report.json")])
        report = Report.load(tmp_path / "report.json")
        assert status == report.exit_status
        return report

    return compare


def test_a_whole_lock_passes_and_says_that_the_sources_are_absent(gate):
    report = gate(kind="whole")
    assert report and not report.findings and report.checks["updates"] == "pass"
    assert "reference.py" in str(report) and "weights as built" not in str(report)


def test_a_sketched_lock_is_smaller_and_says_what_it_lacks(gate, locks):
    report = gate()
    assert report and not report.findings and report.checks["updates"] == "pass"
    assert len(locks[1]["sketched"]) < len(locks[1]["whole"]) / 2
    lacking = " ".join(each.subject for each in report.not_compared)
    assert "weights as built" in lacking and "every element of the loaded weights" in lacking


def test_a_refactored_port_still_passes(gate):
    old = "first, nn.Tanh(), nn.Dropout(0.2), second,"
    assert gate(old, "nn.Sequential(nn.Sequential(first, nn.Tanh()), nn.Identity(), nn.Dropout(0.2)), second,")


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("nn.Tanh()", "nn.Hardtanh()", "activation"),
        ("(32, 1e-3)", "(32, 1e-5)", "norm-epsilon"),
        ("Dropout(0.2)", "Dropout(0.25)", "dropout"),
        ('.npy").T', '.npy").reshape(96, 24)', "weights-differ"),
        ("parameters(), 0.1", "parameters(), 0.1, 0.9", "optimizer"),
        ("parameters(), 0.1", "parameters(), 0.1, weight_decay=0.01", "weight-decay"),
        ("nn.init.orthogonal_", "nn.init.xavier_uniform_", "init-distribution"),
    ],
)
def test_a_fault_is_named_on_its_line(gate, old, new, cause):
    report = gate(old, new)
    assert [finding.cause for finding in report.findings] == [cause], str(report)
    assert report.verdict == ("pass" if cause == "init-distribution" else "fail")
    assert any(new in place.source for place in report.findings[0].where)


@pytest.mark.parametrize("damage", ["cut", "flipped", "empty", "newer"])
def test_a_damaged_lock_decides_nothing(gate, locks, damage):
    whole = locks[1]["sketched"]
    damaged = {"cut": whole[:-9], "flipped": whole[:999] + b"??" + whole[1001:], "empty": b""}
    report = gate(kind=damaged.get(damage, whole.replace(b"lock 1", b"lock 2", 1)))
    assert report.exit_status == 2 and ("Upgrade" if damage == "newer" else "`portproof lock ") in report.problem


def test_a_changed_reference_decides_nothing(gate, tmp_path):
    (tmp_path / "checkout" / "reference.py").write_text("# changed")
    assert "reference.py has changed. Renew it with `portproof lock " in gate().problem


def test_a_lock_is_never_exported(locks, tmp_path):
    arguments = ["--trace", str(locks[0] / "portproof.lock"), "-o", str(tmp_path / "weights.pt")]
    assert run(["export", str(locks[0]), *arguments]) == 2 and not any(tmp_path.iterdir())


@pytest.mark.slow
def test_a_lock_is_the_same_bytes_when_recorded_again_elsewhere(locks, tmp_path):
    folder = shutil.copytree(locks[0], tmp_path / "elsewhere")
    assert run(["lock", str(folder)]) == 0
    assert (folder / "portproof.lock").read_bytes() == locks[1]["whole"]


def test_only_a_pass_is_locked_and_a_pytorch_reference_is_run(make_folder):
    model = "from torch import nn\ndef build():\n    return nn.Sequential(nn.Linear(4, 3), nn.{}())\n"
    files = {"reference.py": model.format("ReLU"), "port.toml": "[inputs.x]\nshape = [2, 4]\n"}
    folder = make_folder(files | {"port.py": model.format("Tanh")})
    assert run(["lock", str(folder)]) == 1 and run(["compare", str(folder), "--locked"]) == 2
    make_folder({"port.py": model.format("ReLU")})
    assert run(["lock", str(folder)]) == 0 and run(["compare", str(folder), "--locked"]) == 0
    make_folder({"port.py": model.format("Tanh")})
    assert run(["compare", str(folder), "--locked"]) == 1


def test_the_stored_lock_of_format_1_still_gates(tmp_path):
    folder = shutil.copytree(FIXTURE, tmp_path / "checkout")
    assert run(["compare", str(folder), "--locked"]) == 0
    (folder / "port.py").write_text((folder / "port.py").read_text().replace("ReLU", "Tanh"))
    assert run(["compare", str(folder), "--locked"]) == 1


def test_a_sketch_keeps_the_spread_and_its_samples():
    weight = np.random.default_rng(0).normal(0, 0.03, (3, 3, 200, 300)).astype("float32")
    sketch = Sketch.of(weight, is_loaded=True)
    known = ~np.isnan(sketch.known())
    assert known.sum() == 64 and (sketch.lookalike()[known] == weight[known]).all()
    assert sketch.lookalike().std() == pytest.approx(0.03, rel=0.01)


def test_binned_samples_stay_on_their_side_of_each_rate():
    rates = np.array([0.1, 0.25])
    uniform = np.concatenate([np.random.default_rng(0).random(999), rates, [0]]).astype("float32")
    for rate in rates.astype("float32"):
        assert ((binned(uniform, rates) >= rate) == (uniform >= rate)).all()
