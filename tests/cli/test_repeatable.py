"""The same folder gives the same report."""

from pathlib import Path

import pytest

DRAFT = Path(__file__).resolve().parents[2] / "ports" / "stylizer_draft"


@pytest.mark.slow
def test_the_json_of_two_runs_and_of_a_cached_one_is_identical(portproof_command, tmp_path):
    reports = []
    for number, options in enumerate([["--no-cache"], [], []]):
        file = tmp_path / f"{number}.json"
        done = portproof_command("compare", DRAFT, *options, "--json", file, PYTHONHASHSEED=str(number))
        assert done.returncode == 1, done.stdout + done.stderr
        reports.append(file.read_text())
    assert reports[0] == reports[1] == reports[2]
