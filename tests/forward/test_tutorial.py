"""The ports that the README and the tutorial print behave as the text says."""

import re
from pathlib import Path

import portproof

ROOT = Path(__file__).resolve().parents[2]


def printed_files(page):
    text = (ROOT / page).read_text()
    return text, dict(re.findall(r"```\w+\n# \w+/(\S+)\n(.*?)```", text, re.DOTALL))


def causes(report):
    return sorted(finding.cause for finding in report.findings if finding.severity == "error")


def test_the_readme_example(make_folder):
    assert causes(portproof.compare(make_folder(printed_files("README.md")[1]))) == ["padding"]


def test_the_tutorial_goes_from_four_errors_to_green(make_folder):
    text, files = printed_files("docs/tutorial.md")
    folder = make_folder(files)
    fixes = re.findall(r"^\| `([\w-]+)` \| `(.*)` \| `(.*)` \|$", text, re.MULTILINE)
    assert causes(portproof.compare(folder)) == sorted(cause for cause, _, _ in fixes)
    for _, old, new in fixes:
        files["port.py"] = files["port.py"].replace(old, new)
    (folder / "port.py").write_text(files["port.py"])
    assert portproof.assert_parity(folder).checks["updates"] == "pass"
