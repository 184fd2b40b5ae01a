"""Scripts that can't be compared, and what a script may not do to the user's files."""

import shutil

import numpy as np
import pytest

import portproof
from portproof.checks.two_samples import apart, neighbours

TAPE = 'module = "project.tape"'


@pytest.mark.parametrize(
    ("edits", "words"),
    [
        ({"pictures()": 'pictures("absent_")'}, ["before its first step", "KeyError", "train.py:7"]),
        ({"    scheduler.step()": "    1 / 0"}, ["after step 3", "ZeroDivisionError", "train.py:17"]),
        pytest.param({"        optimizer.step()\n": ""}, ["300 gradients"], marks=pytest.mark.slow),
        ({"range(100)": "range(0)"}, ["ended before any optimizer took a step"]),
    ],
)
def test_a_port_that_does_not_train_gives_its_own_error(compare, edits, words):
    report = compare(TAPE, "plain.py", edits)
    assert report.exit_status == 2
    assert all(each in report.problem for each in words), report.problem


def test_a_missing_script_is_named(compare):
    assert "There is no script absent.py" in compare("absent.py", "plain.py").problem


def test_settings_for_functions_are_refused(compare):
    assert (
        "[inputs] is for a port that is written as functions"
        in compare(TAPE, "plain.py", settings="[inputs.x]\nshape = [2]").problem
    )


@pytest.mark.slow
def test_a_reference_that_wants_missing_data_gives_its_line(compare):
    report = compare('script = "keras_2.py"\nargs = ["--data=absent.npz"]', "plain.py")
    assert (report.exit_status, report.problem_side) == (2, "reference")
    assert "FileNotFoundError" in report.problem and "keras_2.py:15" in report.problem


@pytest.mark.slow
def test_an_epoch_that_was_not_reached_is_no_pass(compare):
    longer = {"DataLoader(pictures(), ": "DataLoader(torch.utils.data.ConcatDataset([pictures()] * 9000), "}
    report = compare(TAPE, "plain.py", longer | {"10, 0.5": "10, 1.0"}, "[train]\nwatch = 24")
    assert report.verdict == "error", str(report)
    assert "did not finish an epoch" in report.reasons["loop"]


@pytest.mark.slow
def test_a_loss_that_changes_with_the_step_is_no_pass(compare):
    report = compare(TAPE, "plain.py", {"F.cross_entropy(model(x), y)": "(F.cross_entropy(model(x), y) * 0.5**_)"})
    assert report.verdict == "error", str(report)
    assert "other numbers (train.py:14)" in report.reasons["loop"]


@pytest.mark.slow
def test_neither_script_changes_a_file(compare, folder):
    (folder / "kept.txt").write_text("kept")
    (folder / "writer.py").write_text('open("kept.txt", "w")\nimport project.tape')
    stages = {"model = network()": 'model = network()\nopen("kept.txt", "w")\ntorch.save(model, "new.pt")'}
    report = compare("writer.py", "plain.py", stages, unprotected=False)
    assert report.verdict == "pass", str(report)
    assert (folder / "kept.txt").read_text() == "kept" and not (folder / "new.pt").exists()


def test_equal_distributions_are_not_told_apart_and_unequal_ones_are():
    random = np.random.default_rng(0)
    for seed in range(20):
        first, second = random.integers(0, 3, (2, 200, 4)).astype(float)
        assert not neighbours(first, second, 0.1, seed).differ() and not apart(first, second, 0.0)
    assert neighbours(np.sort(first), np.sort(second)[:, ::-1], 0.1, 0).differ()
    heights = random.uniform(0.3, 1, 2048)
    assert apart(heights, np.sqrt(random.uniform(0.09, 1, 2048)), 0.005)


@pytest.mark.slow
def test_a_package_under_src_is_found_in_the_sandbox(folder, tmp_path):
    project = shutil.copytree(folder, tmp_path / "project")
    (project / "src" / "ported").mkdir(parents=True)
    shutil.copy(project / "plain.py", project / "src" / "ported" / "train.py")
    (project / "port.toml").write_text(f'[reference]\n{TAPE}\n[port]\nmodule = "ported.train"')
    report = portproof.compare(project)
    assert report.problem is None and report.checks["forward"] == "pass", str(report)
