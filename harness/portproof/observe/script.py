"""Running a PyTorch script in this process, as `python` would. Only a process in the sandbox should."""

from __future__ import annotations

import contextlib
import runpy
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from portproof.observe.record import setting


class Enough(BaseException):
    """Ends the script. It is no Exception, so that the script's own handlers let it through."""


@dataclass(frozen=True)
class Script:
    name: str  # a path, or a module's dotted name
    arguments: tuple[str, ...] = ()
    is_module: bool = False

    @classmethod
    def from_words(cls, words: Sequence[str]) -> Script:
        is_module = words[0] == "-m"
        return cls(words[is_module], tuple(words[is_module + 1 :]), is_module)

    @property
    def folder(self) -> Path:
        return Path.cwd() if self.is_module else Path(self.name).resolve().parent

    def run(self) -> BaseException | None:
        """Returns what it crashed with. Nothing is compiled, and requests for a GPU do nothing."""
        argv, search_path = sys.argv, sys.path[:]
        sys.argv = [self.name, *self.arguments]
        sys.path.insert(0, str(self.folder))
        try:
            with contextlib.chdir("."), torch.enable_grad(), setting.building():
                if self.is_module:
                    runpy.run_module(self.name, run_name="__main__", alter_sys=True)
                else:
                    runpy.run_path(str(Path(self.name).resolve()), run_name="__main__")
        except Enough:
            return None
        except SystemExit as stop:
            return stop if stop.code else None
        except Exception as error:
            return error
        finally:
            sys.argv, sys.path[:] = argv, search_path
        return None
