import re
import subprocess
import sys
from pathlib import Path

import pytest

from portproof.app.cli import run
from portproof.explain.catalogue import causes
from portproof.explain.pages import explanation, markdown
from portproof.report.finding import ANY_CHECK

ROOT = Path(__file__).resolve().parents[2]
ERRORS = """extra-layer missing-layer layer-shape layer-order wiring bias padding stride pooling activation norm-epsilon
norm-momentum norm-statistic axis layout resize scale mask recurrent dropout mode non-finite loss-scale loss-logits
loss-arguments loss-broadcast loss-formula loss-missing gradient trainable not-optimized zero-grad optimizer
weight-decay clipping schedule constraint init-after-load load-skipped weights-differ init-cloned uninitialised
channel-order value-range crop orientation stale-batch state-not-reset batch-mixing unexplained"""
WARNINGS = "init-distribution decoder framework no-progress not-loaded unused-accept"


@pytest.mark.parametrize(("severity", "names"), [("error", ERRORS), ("warning", WARNINGS), ("note", "reparametrised")])
def test_no_released_cause_is_renamed(severity, names):
    assert set(names.split()) <= {name for name, cause in causes().items() if cause.severity == severity}


def test_each_cause_belongs_to_a_check():
    assert {cause.check for cause in causes().values()} <= set(ANY_CHECK)


def test_with_no_argument_it_lists_every_cause_in_80_columns(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    assert run(["explain"]) == 0
    printed = capsys.readouterr().out
    assert re.findall(r"^  (\S+)", printed, re.MULTILINE) == list(causes())
    assert max(map(len, printed.splitlines())) <= 80


def test_it_gives_both_frameworks_the_symptom_and_the_recipe(capsys):
    assert run(["explain", "Norm_Epsilon"]) == 0
    printed = capsys.readouterr().out
    assert all(part in printed for part in ("TensorFlow", "PyTorch", "Symptom", "nn.LayerNorm(8, eps=1e-3)"))


def test_prose_fits_80_columns():
    lines = [line for cause in causes().values() for line in explanation(cause).splitlines()]
    assert [line for line in lines if len(line) > 80 and not re.match(r" {4}(\S| {4}\S)", line)] == []


def test_a_mistyped_cause_gets_a_suggestion(capsys):
    assert run(["explain", "paddng"]) == 2
    assert "Did you mean padding?" in capsys.readouterr().err


def test_it_imports_no_framework():
    script = "import sys; from portproof.app.cli import run; run(['explain', 'padding']); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert {"torch", "tensorflow", "numpy"}.isdisjoint(loaded.splitlines()[-1].split())


def test_the_docs_page_is_made_from_the_same_text():
    page = (ROOT / "docs" / "causes.md").read_text(encoding="utf-8")
    assert page == markdown() + "\n", "run `python -m portproof.explain.pages > docs/causes.md`"
