"""Imported by the fork server of `compare --watch`, to import the libraries that the first run used."""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import warnings
from pathlib import Path

from portproof.app.watch import LIBRARIES

gc.disable()
with warnings.catch_warnings(action="ignore"):
    names = Path(os.environ[LIBRARIES])
    for name in names.read_text().split():
        with contextlib.suppress(Exception):  # one that can't be imported out of turn is left to each run
            importlib.import_module(name)
    names.unlink()
gc.freeze()
gc.enable()
