"""Where exported weights go."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from portproof.atomic import refuse_foreign, refuse_unwritable
from portproof.errors import UserError

SUFFIXES = (".safetensors", ".pt", ".pth")


@dataclass(frozen=True)
class Target:
    weights: Path
    mapping: Path | None = None
    force: bool = False  # write even if the port diverges
    overwrite: bool = False

    def check(self) -> None:
        if self.weights.suffix.lower() not in SUFFIXES:
            raise UserError(f"Can't tell the format of {self.weights}. End its name in .safetensors or .pt.")
        for path in filter(None, (self.weights, self.mapping)):
            refuse_unwritable(path, overwrite=self.overwrite)
        if self.mapping is not None:
            refuse_foreign(self.mapping, "a table of weights", r"\| port +\| shape +\| reference ")
        if self.mapping is not None and self.mapping.resolve() == self.weights.resolve():
            raise UserError("The weights and the mapping were given the same file. Give each a name of its own.")
