"""Both sides' source, written line by line."""

from __future__ import annotations

import itertools
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")
_WORDS = ("body", "stage", "unit", "mix", "proj", "op", "cell", "part")


@dataclass(frozen=True)
class Fault:
    name: str
    causes: tuple[str, ...]  # the right diagnoses


class Draft:
    """A pair is written twice from one seed: once to list where faults could go, and again to plant one.

    So no random choice may depend on whether a fault was planted; styles that do are picked beforehand.
    """

    def __init__(self, seed: int, planted: int | None = None) -> None:
        self.random = random.Random(seed)
        self.sites: list[Fault] = []
        self.reference: list[str] = []
        self.modules: list[str] = []
        self.forward: list[str] = []
        self.width = 0  # channels or features of x
        self.size: tuple[int, ...] = ()  # its height and width, or its length
        self.is_image = False
        self._planted = planted
        self._names = [f"{word}{number}" for word, number in itertools.product(_WORDS, range(12))]
        random.Random(seed).shuffle(self._names)

    def pick(self, *choices: T) -> T:
        return self.random.choice(choices)

    def chance(self, share: float) -> bool:
        return self.random.random() < share

    def fault(self, name: str, *causes: str) -> bool:
        """Offer a place for a fault, and say whether to plant it."""
        self.sites.append(Fault(name, causes))
        return len(self.sites) - 1 == self._planted

    def module(self, code: str) -> str:
        """Define a submodule of the port, under a name that gives nothing away."""
        name = self._names.pop()
        self.modules.append(f"self.{name} = {code}")
        return f"self.{name}"

    def keras(self, layer: str, source: str = "x", into: str = "x") -> None:
        self.reference.append(f"{into} = layers.{layer}({source})")

    def torch(self, *lines: str) -> None:
        self.forward += lines

    def either(self, module: str, function: str | Sequence[str]) -> None:
        """Apply a step that has no weights to x, as a module or as a function."""
        spelling = self.pick(*([function] if isinstance(function, str) else function))
        self.torch(f"x = {self.module(module)}(x)" if self.chance(0.5) else f"x = {spelling}")
