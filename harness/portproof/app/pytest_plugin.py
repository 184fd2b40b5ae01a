"""`pytest --ports FOLDER`: one test for each check of each port.

pytest loads this in every run where portproof is installed, so it imports nothing of ours until it is asked.
"""

from __future__ import annotations

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("portproof")
    group.addoption("--ports", action="store_true", help="Also collect portproof's port folders, one test a check.")
    group.addoption(
        "--ports-args", default="", metavar="TEXT", help="More options for `portproof compare`: --ports-args=--locked."
    )


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("ports"):
        config.pluginmanager.import_plugin("portproof.app.pytest_ports")
