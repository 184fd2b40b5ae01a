"""Running a script in this process, as `python SCRIPT ARGUMENTS` or `python -m MODULE ARGUMENTS` would."""

import importlib.util
import linecache
import os
import re
import sys
import textwrap
from types import ModuleType
from typing import Callable, List, Sequence, Set

from portproof_shared import blame, stubs
from portproof_shared.calling import Functions
from portproof_shared.errors import UserError
from portproof_shared.ownership import owner
from portproof_shared.surroundings import SourceLoader

files: List[str] = []  # the user's own, that the latest script ran
_before: Set[str] = set()  # the modules that were there without it


class Enough(BaseException):
    """Ends the script. It is no Exception, so that the script's own handlers let it through."""


def run_script(functions: Functions, words: Sequence[str], steps: Callable[[], int]) -> bool:
    """`words` are as they would follow `python`. `steps` counts its updates. True if it ran to its own end."""
    surroundings, main = functions.surroundings, sys.modules["__main__"]
    with surroundings.entered(), stubs.allowed(functions.absent, None):
        _before.clear()
        _before.update(set(sys.modules) - {"__main__"})
        try:
            module = sys.modules["__main__"] = _main_module(words)
            sys.argv = [str(module.__file__), *words[2 if words[0] == "-m" else 1 :]]
            exec(SourceLoader("__main__", sys.argv[0]).get_code("__main__"), vars(module))
        except Enough:
            return False
        except UserError:
            raise
        except (Exception, SystemExit) as error:
            if not isinstance(error, SystemExit) or error.code:
                when = "after step {}".format(steps()) if steps() else "before its first step"
                what = "{}, {},".format(functions.label, when)
                raise UserError(blame.describe(error, what, surroundings.folder, _printed(functions))) from error
        finally:
            note_files()
            sys.modules["__main__"] = main
    return True


def note_files() -> None:
    """While the script runs."""
    names = ["__main__", *(name for name in list(sys.modules) if name not in _before)]
    loaded = dict.fromkeys(getattr(sys.modules.get(name), "__dict__", {}).get("__file__") for name in names)
    files[:] = [file for file in loaded if isinstance(file, str) and owner(file) == "user"]


def no_step(functions: Functions, ended: bool, passes: int) -> str:
    printed = _printed(functions)
    if ended:
        problem = (
            "ended before any optimizer took a step. If it needs arguments in order to train, give them in `args`."
        )
    else:
        problem = "computed {} gradients, and gave none of them to an optimizer of the framework's.".format(passes)
    return "{} {}{}".format(functions.label, problem, printed and "\nIt printed:\n" + textwrap.indent(printed, "  | "))


def _printed(functions: Functions) -> str:
    """Without the colours and the rewinding of progress bars."""
    lines = re.sub(r"\x1b\[[\d;]*\w|\x08", "", functions.surroundings.printed()).splitlines()
    return "\n".join(line for line in lines[-8:] if line.strip())


def mentioned(pattern: str) -> bool:
    """Whether the source of the latest script, or of a module of the user's that it imported, has this in it."""
    return any(re.search(pattern, "".join(linecache.getlines(file))) for file in files)


def _main_module(words: Sequence[str]) -> ModuleType:
    module = ModuleType("__main__")
    if words[0] != "-m":
        module.__file__ = os.path.abspath(words[0])
        sys.path.insert(0, os.path.dirname(module.__file__))
        return module
    spec = importlib.util.find_spec(words[1])
    if spec is not None and spec.submodule_search_locations is not None:
        spec = importlib.util.find_spec(words[1] + ".__main__")
    if spec is None or not spec.origin:
        raise UserError("There is no module {} to run.".format(words[1]))
    module.__file__, module.__package__, module.__spec__ = spec.origin, spec.parent, spec
    return module
