"""JSON, Markdown, JUnit and TensorBoard, each read back by a real parser."""

import json
from html.parser import HTMLParser
from importlib.resources import files
from pathlib import Path
from xml.etree import ElementTree

import jsonschema
import pytest
from markdown_it import MarkdownIt
from report.sample_reports import AWKWARD, awkward_report, finding, full_report, report_of

from portproof import Report
from portproof.atomic import replacing
from portproof.errors import UserError
from portproof.ir.place import Place
from portproof.project.options import Options
from portproof.report import json_file, junit, markdown
from portproof.report.assemble import failed
from portproof.report.outputs import Outputs
from portproof.report.text import as_line

SCHEMA = json.loads((files("portproof.report") / "schema.json").read_text())
STORED = Path(__file__).resolve().parents[2] / "fixtures" / "report-format-1.json"


def test_json_is_strict_and_follows_the_schema(tmp_path):
    reports = [full_report(tmp_path), awkward_report(), report_of(), failed("my_port", "No port.py.")]
    for some in [*([report] for report in reports), reports]:
        jsonschema.validate(json.loads(json_file.render(some), parse_constant=pytest.fail), SCHEMA)


def test_the_schema_can_refuse():
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(report_of().to_dict() | {"checks": {"forward": "fine"}}, SCHEMA)


def test_json_does_not_depend_on_where_the_folder_is(tmp_path):
    (tmp_path / "elsewhere").mkdir()
    assert json_file.render([full_report(tmp_path)]) == json_file.render([full_report(tmp_path / "elsewhere")])


def test_json_is_read_back_whole(tmp_path):
    report = full_report(tmp_path)
    Outputs(json=tmp_path / "report.json").write([report])
    assert Report.load(tmp_path / "report.json").to_dict() == report.to_dict()


def test_a_stored_report_of_format_1_still_opens():
    stored = json.loads(STORED.read_text())
    jsonschema.validate(stored, SCHEMA)
    report = Report.load(STORED)
    assert report.verdict == stored["verdict"] == "fail"
    assert stored.keys() <= report.to_dict().keys()
    assert all(f"[{finding['cause']}]" in str(report) for finding in stored["findings"])


@pytest.mark.parametrize(("text", "message"), [('{"format": 2}', "format 2"), ("{", "not portproof's"), ("[]", "not")])
def test_another_file_is_refused(tmp_path, text, message):
    (tmp_path / "report.json").write_text(text)
    with pytest.raises(UserError, match=message):
        Report.load(tmp_path / "report.json")


class Page(HTMLParser):
    def __init__(self, source: str) -> None:
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(MarkdownIt("commonmark").enable("table").render(source))

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)

    def handle_data(self, data):
        self.texts.append(data)


def test_markdown_holds_the_findings_and_their_code(tmp_path):
    page = Page(markdown.render([full_report(tmp_path), failed("second", "No port.py.")]))
    assert {"error[padding]", "x = F.pad(x, (0, 1, 0, 1))\n", "No port.py.\n"} <= set(page.texts)
    assert "0 of 2 ports passed" in page.texts[0]


def test_markdown_keeps_users_text_as_text():
    page = Page(markdown.render([awkward_report()]))
    assert {"script", "a", "img", "em"}.isdisjoint(page.tags)
    assert page.texts.count(as_line(AWKWARD)) == 6  # the title, a finding's two names, a loss and a layer's two names


def test_junit_has_a_case_for_each_check(tmp_path, monkeypatch):
    monkeypatch.setenv("CI_PROJECT_DIR", str(tmp_path.parent))
    root = ElementTree.fromstring(junit.render([full_report(tmp_path), awkward_report()]))
    assert [root.get(count) for count in ("tests", "failures", "errors", "skipped")] == ["18", "3", "1", "1"]
    forward = root[0].find("testcase[@name='forward']")
    assert (forward.get("file"), forward.get("line"), forward[0].get("type")) == (
        f"{tmp_path.name}/port.py",
        "4",
        "padding",
    )
    assert "norm-momentum" in forward.findtext("system-out")
    assert root[1].get("name") == as_line(AWKWARD)


def test_junit_is_red_when_every_check_was_skipped():
    report = report_of(skipped={"losses": "None."}, options=Options(checks=("losses",)))
    assert ElementTree.fromstring(junit.render([report])).get("errors") != "0"


def test_tensorboard_reads_back_histograms_and_scalars(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    report = full_report(tmp_path)
    for _ in range(2):
        Outputs(tensorboard=tmp_path / "board").write([report])
    port, difference = (EventAccumulator(str(tmp_path / "board" / run)).Reload() for run in ("port", "difference"))
    (event,) = port.Histograms("layers/0006 features.6.conv.1.0")
    assert event.histogram_value.bucket == list(report.layers[6].histograms.port)
    assert [event.value for event in port.Scalars("loss/total")][:2] == pytest.approx([2.0, 1.8])
    assert [event.step for event in difference.Scalars("error/alone") if event.value > 0.1] == [6, 18]


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        ({"json": "absent/report.json"}, "does not exist"),
        ({"html": "."}, "it is a folder"),
        ({"tensorboard": "file"}, "it is not a folder"),
        ({"json": "same", "junit": "same"}, "the same file"),
    ],
)
def test_an_unwritable_path_is_refused_beforehand(tmp_path, paths, message):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match=message):
        Outputs(**{view: tmp_path / path for view, path in paths.items()}).check()
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def test_every_file_is_written_when_nothing_could_run(tmp_path):
    views = ("json", "html", "markdown", "junit")
    Outputs(**{view: tmp_path / view for view in views}).write([failed("my_port", "There is no port.py.")])
    assert all("There is no port.py." in (tmp_path / view).read_text() for view in views)


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("view", ["json", "html", "markdown", "junit"])
def test_a_report_replaces_only_a_report_of_its_own_kind(tmp_path, view, count):
    reports = [failed("my_port", "first")] * count
    other = "html" if view == "json" else "json"
    Outputs(**{view: tmp_path / "own", other: tmp_path / "other"}).write(reports)
    Outputs(**{view: tmp_path / "own"}).write([failed("my_port", "second")])
    assert "second" in (tmp_path / "own").read_text()
    (tmp_path / "net.py").write_text("# mine")
    for name in ("other", "net.py"):
        with pytest.raises(UserError, match=f"{name} exists and is not"):
            Outputs(**{view: tmp_path / name}).write(reports)
    assert (tmp_path / "net.py").read_text() == "# mine"


def test_an_interrupted_write_leaves_the_old_file_and_nothing_else(tmp_path):
    (tmp_path / "report").write_text("old")
    with pytest.raises(KeyboardInterrupt), replacing(tmp_path / "report") as draft:
        draft.write_text("half")
        raise KeyboardInterrupt
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"report": "old"}


def test_junit_gives_paths_from_the_root_of_the_repository(tmp_path):
    (tmp_path / ".git").mkdir()
    report = report_of(finding(where=(Place(str(tmp_path / "src" / "net.py"), 3),)), folder=tmp_path / "ports" / "one")
    assert 'file="src/net.py" line="3"' in junit.render([report])
