"""Where exported weights go."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from portproof.atomic import refuse_foreign, refuse_unwritable
from portproof.errors import UserError

SUFFIXES = (".safetensors", ".pt", ".pth")


@dataclass(frozen=True)
class Destination:
    weights: Path
    mapping: Path | None = None
    force: bool = False  # write even if the port diverges
    overwrite: bool = False
    averaged: bool = False  # the moving averages take the place of the weights
    optimizer: Path | None = None  # for the optimizer's state_dict

    def check(self) -> None:
        if self.weights.suffix.lower() not in SUFFIXES:
            raise UserError(f"Can't tell the format of {self.weights}. End its name in .safetensors or .pt.")
        if self.optimizer is not None and self.averaged:
            raise UserError("A run is resumed from its raw weights. Give --optimizer or --averaged, not both.")
        if self.optimizer is not None and self.optimizer.suffix.lower() not in SUFFIXES[1:]:
            raise UserError(f"An optimizer's state is more than tensors. End the name of {self.optimizer} in .pt.")
        paths = list(filter(None, (self.weights, self.mapping, self.optimizer)))
        for path in paths:
            refuse_unwritable(path, overwrite=self.overwrite)
        if self.mapping is not None:
            refuse_foreign(self.mapping, "a table of weights", r"\| port +\| shape +\| reference ")
        if len({path.resolve() for path in paths}) < len(paths):
            raise UserError("Two of the outputs were given the same file. Give each a name of its own.")
