"""The reference pages say what the product does."""

from __future__ import annotations

import re
import shlex
import tomllib
from pathlib import Path

import pytest
from pydantic import BaseModel

from portproof.app.cli import COMMANDS, group
from portproof.project import settings
from portproof.project.toml import settings_from

DOCS = Path(__file__).resolve().parents[2] / "docs"


def blocks(page: str, language: str) -> list[str]:
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


def test_the_example_of_port_toml_is_valid_and_every_key_is_listed():
    (example,) = blocks("port-toml.md", "toml")
    assert settings_from(tomllib.loads(example), "the example").inputs["x"].shape == (2, 32, 32, 3)
    page = (DOCS / "port-toml.md").read_text()
    tables = [item for item in vars(settings).values() if isinstance(item, type) and issubclass(item, BaseModel)]
    keys = {key for table in tables if table is not BaseModel for key in table.model_fields}
    assert [key for key in keys if not re.search(rf"[`.\[]{key}[`.\]]", page)] == []


def test_every_command_and_every_option_of_compare_is_listed():
    page = (DOCS / "commands.md").read_text()
    assert [name for name in COMMANDS if f"`portproof {name}" not in page] == []
    options = [parameter.opts[-1] for parameter in group.get_command(None, "compare").params[1:]]
    assert [option for option in options if f"`{option}" not in page] == []


@pytest.mark.parametrize("page", ["commands.md", "traces.md"])
def test_the_commands_that_are_printed_parse(page):
    for line in "".join(blocks(page, "sh")).splitlines():
        program, name, *arguments = shlex.split(line, comments=True)
        assert program == "portproof" and group.get_command(None, name).make_context(name, arguments)


def test_the_python_example_runs():
    (example,) = blocks("commands.md", "python")
    names = {}
    exec(example, names)
    assert names["report"].exit_status == 1
