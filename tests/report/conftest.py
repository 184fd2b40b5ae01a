import os
import shutil

import pytest


@pytest.fixture(scope="session")
def program():
    """program(name) is its path. Without it the test is skipped, unless PORTPROOF_REQUIRE_TOOLS is set."""

    def find(*names: str) -> str:
        if found := next(filter(None, map(shutil.which, names)), None):
            return found
        return (pytest.fail if os.environ.get("PORTPROOF_REQUIRE_TOOLS") else pytest.skip)(f"install {names[0]}")

    return find


@pytest.fixture(scope="module")
def browser(program):
    from playwright.sync_api import sync_playwright

    path = program("chromium", "chromium-browser", "google-chrome")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def open_page(browser, tmp_path):
    """open_page(html) shows it in Chromium. Any console message, error, dialog or request fails the test."""
    complaints, pages = [], []

    def open_(html: str, width: int = 1200, **context):
        file = tmp_path / "report.html"
        file.write_text(html, encoding="utf-8")
        pages.append(page := browser.new_page(viewport={"width": width, "height": 800}, offline=True, **context))
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", lambda error: complaints.append(str(error)))
        page.on("dialog", lambda dialog: (complaints.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda request: request.url == file.as_uri() or complaints.append(request.url))
        page.goto(file.as_uri())
        return page

    yield open_
    for page in pages:
        page.close()
    assert complaints == []
