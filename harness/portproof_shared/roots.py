"""Source roots: the folders from which a side's own packages are imported."""

import glob
import os
from typing import List, Optional

from portproof_shared.ownership import owner

_LEVELS_UP = 3
_BELOW = ("", "*", os.path.join("*", "*"))


def repository(folder: str) -> Optional[str]:
    while not os.path.exists(os.path.join(folder, ".git")):
        if os.path.dirname(folder) == folder:
            return None
        folder = os.path.dirname(folder)
    return folder


def holding(module: str, folder: str) -> List[str]:
    """The nearest folders from which `module` could be imported: in this one or around it, within its repository."""
    stem, top = module.partition(".")[0], repository(folder)
    for _ in range(_LEVELS_UP + 1):
        for below in _BELOW if os.path.dirname(folder) != folder else ():
            patterns = (os.path.join(glob.escape(folder), below, *end) for end in ([stem + ".py"], [stem, "*.py"]))
            files = [file for pattern in patterns for file in glob.glob(pattern) if owner(file) == "user"]
            if files:
                depth = len(folder.split(os.sep)) + below.count("*")
                return sorted({os.sep.join(file.split(os.sep)[:depth]) for file in files})
        if folder == top:
            break
        folder = os.path.dirname(folder)
    return []
