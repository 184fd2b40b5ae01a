"""Reading port.toml as people save it, and wording what is wrong with it."""

from __future__ import annotations

import json
import re
import tomllib
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from portproof.errors import UserError
from portproof.ir.place import Place
from portproof.project.settings import Settings

_DEEPEST = 16
_STRING = r"""(?:"[^"\n]*"|'[^'\n]*')"""
_PATH_VALUE = re.compile(
    r"""(?i)\b(?:samples|depends|file|python|checkpoint|weights)["']?[ \t]*=[ \t]*"""
    rf"""(?:{_STRING}|\[(?:{_STRING}|#.*+|[\s,])*+)"""
)
_ACCEPT_HEADER = re.compile(r"\s*\[+\s*accept\s*]", re.IGNORECASE)
_SHAPE_VALUE = re.compile(r"(?i)(\b(?:shape|range|port_axes)\s*=\s*)[\[(]([^\])#]*)[\])]")


def read_settings(file: Path) -> Settings:
    try:
        text = _decoded(file.read_bytes(), file.name)
    except OSError as error:
        raise UserError(f"Can't read {file}: {error.strerror}.") from error
    try:
        table = tomllib.loads(_as_meant(text))
    except tomllib.TOMLDecodeError as error:
        raise UserError(_syntax_problem(error, text, file.name)) from error
    except RecursionError:
        raise UserError(f"{file.name}: its lists or tables are nested too deeply to read.") from None
    except ValueError:  # Python's limit on the digits of an integer
        raise UserError(f"{file.name}: a number in it has too many digits to read.") from None
    settings = settings_from(table, file.name, text)
    lines = enumerate(text.split("\n"), start=1)
    headers = [Place(str(file), number, source=line) for number, line in lines if _ACCEPT_HEADER.match(line)]
    for entry, place in zip(settings.accept, headers, strict=False):
        entry._where = (place,)
    return settings


def settings_from(table: dict[str, Any], origin: str, text: str = "") -> Settings:
    """`origin` is what messages call the table's source, and `text` is that source, if it has lines."""
    _refuse_excess(table, origin, ())
    try:
        return Settings.model_validate(table)
    except ValidationError as error:
        raise UserError(_problem(error.errors()[0], origin, text)) from error


def _refuse_excess(value: Any, origin: str, keys: tuple[str, ...]) -> None:
    """No setting is deep or huge, and Python can't even print what is."""
    name = ".".join(filter(None, keys[:3]))
    if len(keys) > _DEEPEST:
        raise UserError(f"{origin}: {name}: its lists or tables are nested too deeply.")
    if isinstance(value, int) and value.bit_length() > 64:
        raise UserError(f"{origin}: {name}: this number has too many digits.")
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else (("", item) for item in value):
            _refuse_excess(item, origin, (*keys, str(key)))


def _decoded(data: bytes, name: str) -> str:
    encoding = json.detect_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UserError(
            f"{name}:{line}: this line is not {error.encoding.upper()} text. Save the file as UTF-8."
        ) from error
    return re.sub(r"\r+\n?", "\n", text.lstrip("\ufeff").rstrip("\x1a"))


def _as_meant(text: str) -> str:
    """Rewrite, line for line, what TOML would refuse or misread: Windows paths and Python's shapes."""

    def forward_slashes(value: re.Match[str]) -> str:
        # In "images\test.png", TOML reads a tab. Only \uXXXX is meant as an escape in a path.
        return re.sub(r"\\\\|\\(?!u[0-9a-fA-F]{4})", "/", value.group())

    def quoted_none(value: re.Match[str]) -> str:
        sizes = re.sub(r"""(?i)(?<!["'\w])(none|null|\?)(?!["'\w])""", r'"\1"', value.group(2))
        return f"{value.group(1)}[{sizes}]"

    return _SHAPE_VALUE.sub(quoted_none, _PATH_VALUE.sub(forward_slashes, text))


def _syntax_problem(error: tomllib.TOMLDecodeError, text: str, name: str) -> str:
    problem, _, position = str(error).partition(" (at ")
    lines = text.rstrip("\n").split("\n")
    number = min(int(found.group(1)), len(lines)) if (found := re.search(r"line (\d+)", position)) else len(lines)
    line = lines[number - 1]
    hint = ""
    if re.search("[\u201c\u201d\u2018\u2019]", line):
        hint = ' Use straight quotes ("), not curly ones.'
    elif odd := re.search("[\u00a0\u200b\u2212\u2013\ufeff]", line):
        hint = f" The line holds the character U+{ord(odd.group()):04X}; type it again."
    elif problem == "Invalid value" and re.search(r"=\s*[A-Za-z]", line):
        hint = " Put text in quotes."
    return f"{name}:{number}: {problem}.{hint}\n      {line.strip()}"


def _problem(error: Any, origin: str, text: str) -> str:
    keys = [key for key in error["loc"] if isinstance(key, str) and key != "[key]"]
    if error["type"] == "value_error":
        message = str(error["ctx"]["error"])
    elif error["type"] == "missing" and isinstance(error["loc"][-1], str):
        message = f"`{keys.pop()}` is missing."
    elif keys[-1:] == ["range"]:
        message = f"write two finite numbers, such as [0, 255], not {error['input']!r}."
    else:
        wanted = re.sub(r"a valid dictionary.*", "a table", error["msg"]).replace("a valid tuple", "a list")
        message = f"{wanted.replace('Input should', 'should')}, not {error['input']!r}."
    line = _line_of([*keys, *re.findall(r"`([^`]+)`", message)[:1]], text)
    return f"{origin}{f':{line}' if line else ''}: {'.'.join(keys) + ': ' if keys else ''}{message}"


def _line_of(keys: list[str], text: str) -> int | None:
    """The line of the last of these nested keys that the text holds; tomllib keeps no positions."""
    position = None
    for key in keys:
        pattern = rf"""(?im)^[^#=\n]*?(?<![\w-])["']?{re.escape(key)}["']?\s*[=.\]]"""
        start = 0 if position is None else text.rfind("\n", 0, position) + 1
        if found := re.compile(pattern).search(text, start):
            position = found.end()
    return None if position is None else text.count("\n", 0, position) + 1
