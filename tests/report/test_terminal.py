from dataclasses import replace

import pytest
from report.sample_reports import awkward_report, finding, full_report, layers, report_of

from portproof.ir.place import Place
from portproof.project.options import Options
from portproof.report.assemble import failed
from portproof.report.terminal import plain_text, show


def test_a_finding_reads_like_a_compilers_error(tmp_path):
    printed = str(full_report(tmp_path))
    assert printed.startswith("FAIL with [tolerance] forward = 0.01  my_port: 2 errors")
    assert (
        "error[padding]: 2 strided convolutions pad differently from the reference.\n"
        "  --> port.py:4\n"
        " 4 |  return nn.Conv2d(cin, cout, 3, stride, padding=1)\n"
    ) in printed
    assert "--> torchvision/ops/misc.py:94 (in a library)" in printed
    assert "confirmed  with the fix, the error falls from 6.8e-01 to 7.1e-08 (rounding)" in printed
    assert "state: Neither side defines reset()." in printed
    assert "The reference takes one input size only." in printed


@pytest.mark.parametrize("verbose", [False, True])
@pytest.mark.parametrize("width", [60, 80, 120])
def test_it_keeps_to_the_width(tmp_path, width, verbose):
    report = full_report(tmp_path)
    wrapped = replace(report, findings=tuple(each for each in report.findings if verbose or each.fails(False)))
    assert max(map(len, plain_text(wrapped, verbose, width).splitlines())) <= width


def test_agreeing_layers_are_folded_unless_verbose(tmp_path):
    report = full_report(tmp_path)
    assert "block_6_depthwise" in str(report) and "block_7_depthwise" not in str(report)
    assert all(row.reference in plain_text(report, verbose=True) for row in report.layers)


def test_a_long_table_is_cut_short_and_says_so():
    printed = str(report_of(layers=layers(300, tuple(range(0, 300, 3)))))
    assert len(printed.splitlines()) < 60 and "284 more layers" in printed


@pytest.mark.parametrize(
    ("variables", "coloured"),
    [({}, False), ({"FORCE_COLOR": "1"}, True), ({"FORCE_COLOR": "1", "NO_COLOR": "1"}, False)],
)
def test_colour(variables, coloured, monkeypatch, capsys):
    monkeypatch.delenv("NO_COLOR", raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    show([report_of(finding())])
    assert ("\x1b[" in capsys.readouterr().out) == coloured


def test_users_text_is_neither_styled_nor_obeyed():
    printed = str(awkward_report())
    assert "<script>alert(1)</script>|]]>`[bold]x[/bold]` \\x1b[31m" in printed
    assert "\x1b" not in printed and "##[" not in printed
    assert not any(line.lstrip().startswith("::") for line in printed.splitlines())


def test_a_problem_is_printed_unwrapped():
    message = "Run " + "a-long-command " * 10 + "first."
    assert message in str(failed("my_port", message))


def test_several_reports_end_in_one_summary(capsys):
    show([report_of(), report_of(finding()), failed("third", "No port.py.")])
    assert "\nFAIL  1 of 3 ports passed\n" in capsys.readouterr().out


def test_github_gets_annotations_on_lines_from_the_repositorys_root(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_WORKSPACE", str(tmp_path))
    (tmp_path / "a,b").mkdir()
    show([full_report(tmp_path / "a,b")])
    commands = [line for line in capsys.readouterr().out.splitlines() if line.startswith("::")]
    assert commands[0].startswith("::error file=a%2Cb/port.py,line=4,title=portproof error[padding]::2 strided")
    assert [command.split()[0] for command in commands] == ["::error", "::error", "::warning", "::notice"]


def test_users_text_adds_no_annotation(monkeypatch, capsys):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    show([awkward_report(), report_of(finding(message="100%\r\n::error::x", where=(Place("p.py", 1),)))])
    commands = [line for line in capsys.readouterr().out.splitlines() if line.lstrip().startswith("::")]
    assert len(commands) == 3  # two findings, and one incomplete check
    assert commands[-1].endswith("::100%25%0A::error::x")


def test_what_was_not_compared_stands_between_the_verdict_and_the_errors():
    lines = str(report_of(finding(), skipped={"state": "Define reset()."})).splitlines()
    assert lines[1:4] == ["  not compared  state: Define reset().", "", "error[padding]: It differs."]


def test_a_warning_is_one_line_unless_it_is_asked_for_or_fails():
    warning = finding("init-distribution", "warning", "init", message="It starts elsewhere. " * 9, fix="Use Glorot.")
    assert [line for line in str(report_of(warning)).splitlines() if "It starts" in line or "Glorot" in line] == [
        f"warning[init-distribution]: {warning.message.strip()}"
    ]
    assert "Use Glorot." in plain_text(report_of(warning), verbose=True)
    assert "Use Glorot." in str(report_of(warning, options=Options(strict=True)))


def test_code_is_never_wrapped():
    code = f"x = torch.cat([{', '.join('abcdefghijklmnopqrstuvwxyz')}], dim=1)"
    printed = plain_text(report_of(finding(fix=f"Write `{code}`, or:\n{code}"), incomplete={"state": f"Add:\n{code}"}))
    assert printed.count(code) == 3


def test_paths_are_from_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    where = (Place(str(tmp_path / "src" / "net.py"), 3), Place(str(tmp_path / "ports" / "port.py"), 1))
    printed = str(report_of(finding(where=where), folder=tmp_path / "ports"))
    assert "--> src/net.py:3" in printed and "--> ports/port.py:1" in printed


def test_the_step_summary_holds_the_findings_past_githubs_ten_annotations(tmp_path, monkeypatch):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(summary := tmp_path / "summary"))
    summary.write_text("earlier\n")
    show([report_of(*(finding(message=f"Mistake {number}.") for number in range(12)))])
    assert summary.read_text().startswith("earlier\n") and summary.read_text().count("Mistake") == 12
