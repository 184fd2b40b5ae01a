"""The views of what the checks really produce."""

import json
from importlib.resources import files
from pathlib import Path
from xml.etree import ElementTree

import jsonschema
import pytest

from portproof.app.cli import run

PORTS = Path(__file__).resolve().parents[2] / "ports"
SCHEMA = json.loads((files("portproof.report") / "schema.json").read_text())
INPUTS = "[inputs.x]\nshape = [3, 4]\n"
NAME = "<script>|]]>::error::\x1b[31m"
MODEL = """
from collections import OrderedDict
from torch import nn
def build():
    layers = [("first", nn.Linear(4, 5)), ({name!r}, nn.LayerNorm(5, {eps})), ("last", nn.Linear(5, 2))]  # {name}
    return nn.Sequential(OrderedDict(layers[:{count}]))
"""


def folder_with(make_folder, name: str = "norm", eps: float = 1e-5, count: int = 3) -> str:
    reference, port = MODEL.format(name="norm", eps=1e-5, count=3), MODEL.format(name=name, eps=eps, count=count)
    return str(make_folder({"reference.py": reference, "port.py": port, "port.toml": INPUTS}))


def test_markup_in_a_ports_names_and_lines_is_text_in_every_view(make_folder, open_page, tmp_path, capsys):
    paths = {view: tmp_path / f"out.{view}" for view in ("json", "html", "markdown", "junit")}
    options = [part for view, path in paths.items() for part in (f"--{view}", str(path))]
    assert run(["compare", folder_with(make_folder, NAME, eps=0.1), *options]) == 1
    written = {view: path.read_text() for view, path in paths.items()} | {"terminal": capsys.readouterr().out}
    assert [view for view, text in written.items() if "\x1b" in text] == []
    spelt = NAME.replace("\x1b", "\\x1b")
    assert json.loads(written["json"])["findings"][0]["port"] == [NAME]
    assert spelt in written["terminal"] and spelt in ElementTree.fromstring(written["junit"]).findtext(".//failure")
    page = open_page(written["html"])
    assert page.locator("script").count() == 1 and spelt in page.locator(".source code").first.inner_text()


def test_two_runs_write_the_same_json(make_folder, tmp_path):
    folder = folder_with(make_folder, eps=0.1)
    for name in ("first.json", "second.json"):
        run(["compare", folder, "--json", str(tmp_path / name)])
    assert (tmp_path / "first.json").read_text() == (tmp_path / "second.json").read_text()
    jsonschema.validate(json.loads((tmp_path / "first.json").read_text()), SCHEMA)


def test_the_checklist_ticks_only_what_was_checked(make_folder, capsys):
    assert run(["checklist", folder_with(make_folder)]) == 0
    printed = capsys.readouterr().out
    assert "[x]  Every layer agrees" in printed and "[ ]  Each loss term agrees" in printed
    assert "[ ]  Ready for the full run" in printed and "losses" in printed.partition("Next:")[2]


def test_an_unfinished_port_matches_up_to_here(make_folder, capsys):
    assert run(["checklist", folder_with(make_folder, count=2), "--partial"]) == 2
    printed = capsys.readouterr().out
    assert "matches up to here; next comes last" in printed and "[!]" not in printed


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "verdict", "drawn"),
    [
        ("stylizer_draft", "fail", ".finding .map, .samples img, .timeline .blamed, .curve"),
        ("stylizer", "pass", ".depth .dot, .curve"),
        ("torchvision_resnet50", "fail", ".depth .diamond, .finding .histogram"),
        ("spiking_exact", "pass", "[id$=spikes] .meter, [id$=spikes] .histogram"),
    ],
)
def test_an_examples_report_in_the_browser(name, verdict, drawn, portproof_command, open_page, tmp_path):
    html, report = tmp_path / "out.html", tmp_path / "out.json"
    done = portproof_command("compare", PORTS / name, "--html", html, "--json", report)
    content = json.loads(report.read_text())
    jsonschema.validate(content, SCHEMA)
    assert content["verdict"] == verdict, done.stdout
    assert html.stat().st_size < 5_000_000

    page = open_page(html.read_text(encoding="utf-8"))
    assert [selector for selector in drawn.split(", ") if not page.locator(selector).count()] == []
    rows = page.locator("tr.row:visible")
    if page.locator(".foldable").count():
        assert rows.count() < len(content["layers"])
        page.get_by_role("button", name="Unfold all").click()
    assert rows.count() == len(content["layers"])
    page.get_by_role("searchbox").fill(next(row["port"] for row in reversed(content["layers"]) if row["port"]))
    assert 0 < rows.count() < len(content["layers"])
