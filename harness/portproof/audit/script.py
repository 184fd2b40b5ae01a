"""Running a script in this process, as `python SCRIPT ARGUMENTS` would."""

from __future__ import annotations

import contextlib
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from portproof.audit.relay import Enough
from portproof.observe.record import setting


def run_script(path: Path, arguments: Sequence[str]) -> BaseException | None:
    """Returns what it crashed with. Nothing is compiled, and what it prints goes to stderr, clear of the report."""
    argv, search_path = sys.argv, sys.path[:]
    sys.argv = [str(path), *arguments]
    sys.path.insert(0, str(path.parent))
    try:
        with contextlib.redirect_stdout(sys.stderr), contextlib.chdir("."), torch.enable_grad(), setting.building():
            runpy.run_path(str(path), run_name="__main__")
    except Enough:
        return None
    except SystemExit as stop:
        return stop if stop.code else None
    except Exception as error:
        return error
    finally:
        sys.argv, sys.path[:] = argv, search_path
    return None
