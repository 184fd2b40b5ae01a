"""The HTML report in a real Chromium."""

import re

import pytest
from report.sample_reports import AWKWARD, awkward_report, full_report, report_of

from portproof.report.assemble import failed
from portproof.report.charts import error_map
from portproof.report.html import render
from portproof.report.text import as_line


def visible_rows(page) -> int:
    return page.locator("tr.row:visible").count()


def test_folding_search_and_links(open_page, tmp_path):
    page = open_page(render([full_report(tmp_path)]))
    assert visible_rows(page) == 2
    page.locator(".fold button").first.click()
    assert visible_rows(page) == 8
    page.get_by_role("button", name="Unfold all").click()
    assert visible_rows(page) == 30
    page.get_by_role("button", name="Fold all").click()

    page.get_by_role("searchbox").fill("BLOCK_2 norm")
    assert (visible_rows(page), page.locator("output").inner_text()) == (3, "3 of 30 layers")

    page.get_by_role("link", name="features.1.conv.1.0", exact=True).click()
    assert page.locator("tr.selected").is_visible() and "block_1_depthwise" in page.locator("tr.selected").inner_text()
    page.locator("tr.differs").first.get_by_role("link", name="padding").click()
    assert "port.py:4" in page.locator(".finding.selected").inner_text()


def test_every_section_is_drawn(open_page, tmp_path):
    page = open_page(render([full_report(tmp_path)]))
    drawn = (".map path", ".evidence .histogram", ".depth .diamond", ".line.tolerance", ".curve", ".blamed", ".meter")
    assert [selector for selector in drawn if not page.locator(selector).count()] == []
    assert page.locator("img").evaluate_all("images => images.map(image => image.naturalWidth)") == [16] * 3


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_it_is_readable_in_a_narrow_window(open_page, tmp_path, scheme):
    page = open_page(render([full_report(tmp_path)]), width=360, color_scheme=scheme)
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    paper = luminance(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert (paper < 0.1) == (scheme == "dark")
    for ink in set(page.locator("h2, a, dt, .symbol").evaluate_all("all => all.map(e => getComputedStyle(e).color)")):
        darker, lighter = sorted((paper, luminance(ink)))
        assert (lighter + 0.05) / (darker + 0.05) >= 4.5, ink  # WCAG's level AA


def luminance(colour: str) -> float:
    red, green, blue = (((int(part) / 255 + 0.055) / 1.055) ** 2.4 for part in re.findall(r"\d+", colour)[:3])
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue


def test_a_thousand_layers_stay_small_and_searchable(open_page, tmp_path):
    html = render([full_report(tmp_path, layer_count=1000)])
    assert len(html.encode()) < 5_000_000
    page = open_page(html)
    page.get_by_role("searchbox").fill("features.999.")
    assert visible_rows(page) == 1


def test_users_text_stays_text(open_page):
    page = open_page(render([awkward_report(), report_of(), failed("third", AWKWARD)]))
    assert page.locator("script").count() == 1
    assert page.locator("tr.row td.layer").all_text_contents() == [as_line(AWKWARD)] * 2
    assert "\x1b" not in page.content()


def test_a_notebook_shows_it_in_a_working_frame(open_page, tmp_path):
    frame = open_page(f"<link rel=icon href=data:,>{full_report(tmp_path)._repr_html_()}").frame_locator("iframe")
    frame.get_by_role("link", name="features.1.conv.1.0", exact=True).click()
    assert frame.locator("tr.selected").is_visible()


def test_a_large_error_map_is_shrunk_without_losing_one_wrong_cell():
    rows = [[0.0] * 200 for _ in range(200)]
    rows[199][0] = 3.0
    shrunk = error_map(rows)
    assert (shrunk.width, shrunk.largest, shrunk.shades) == (40, 3.0, {1.0: "M0 39h1v1h-1z"})
