"""Counters in the user's modules that number layers. Left running, they give each graph's variables other names."""

import copy
import re
import sys
from typing import Any, Dict, Iterable, Iterator, Tuple

from portproof_shared.ownership import owner

Holder = Tuple[Any, str]  # a module or a class, and the name of an attribute


class Counters:
    def __init__(self) -> None:
        self._first = {holder: copy.copy(value) for holder, value in _whole_numbers()}
        self._naming: Dict[Holder, Any] = {}

    def notice(self, variable_names: Iterable[str]) -> None:
        """After a graph is built. Only what has changed, and shows in a variable's name, counts as a counter."""
        names = " ".join(variable_names)
        for holder, value in _whole_numbers():
            first = self._first.get(holder, {} if isinstance(value, dict) else value)
            if isinstance(first, dict) == isinstance(value, dict) and first != value and _shows_in(names, value):
                self._naming[holder] = first

    def rewind(self) -> None:
        for (thing, attribute), first in self._naming.items():
            if isinstance(first, dict):
                getattr(thing, attribute).clear()
                getattr(thing, attribute).update(first)
            else:
                setattr(thing, attribute, first)


def _whole_numbers() -> Iterator[Tuple[Holder, Any]]:
    """Integers, and tables of them by name, at the top of the user's modules and classes."""
    for module in list(sys.modules.values()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and owner(file) == "user":
            classes = [item for item in vars(module).values() if isinstance(item, type)]
            for thing in [module] + [each for each in classes if each.__module__ == module.__name__]:
                for attribute, value in list(vars(thing).items()):
                    is_table = isinstance(value, dict) and all(type(each) is int for each in value.values())
                    if type(value) is int or is_table:
                        yield (thing, attribute), value


def _shows_in(names: str, value: Any) -> bool:
    """A counter holds either the last number that it gave, or the next."""
    counts = value.items() if isinstance(value, dict) else [("", value)]
    patterns = (r"{}\D?(?<!\d)({}|{})(?!\d)".format(re.escape(str(key)), n, n - 1) for key, n in counts)
    return any(re.search(pattern, names, re.IGNORECASE) for pattern in patterns)
