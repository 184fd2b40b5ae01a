"""Whose file is this: ours, an installed library's, or the user's."""

import functools
import os
import sysconfig

_HARNESS = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_PACKAGES = ("portproof", "portproof_shared", "portproof_worker")
_OURS = tuple(os.path.join(_HARNESS, package) + os.sep for package in _PACKAGES)
_STANDARD_LIBRARY = (sysconfig.get_paths()["stdlib"] + os.sep, os.path.dirname(os.__file__) + os.sep, "<")


@functools.lru_cache(maxsize=None)
def owner(file: str) -> str:
    """One of "ours", "library", "python" (the standard library and generated code) and "user"."""
    if file.startswith(_OURS):
        return "ours"
    if not {"site-packages", "dist-packages"}.isdisjoint(file.split(os.sep)):
        return "library"
    return "python" if file.startswith(_STANDARD_LIBRARY) else "user"


def short_name(file: str, folder: str) -> str:
    """A path as messages spell it: relative to the port's folder, if it is inside that or the user's and near it."""
    inside = folder.rstrip(os.sep) + os.sep
    if file.startswith(inside):
        return file[len(inside) :]
    is_near = os.path.isabs(file) and file.split(os.sep)[:2] == folder.split(os.sep)[:2] and owner(file) == "user"
    return os.path.relpath(file, folder) if is_near else file
