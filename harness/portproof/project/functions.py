"""A side's functions, as the main process sees them."""

from __future__ import annotations

from portproof.ir.place import Place
from portproof_shared import calling
from portproof_shared.ownership import owner


class Functions(calling.Functions):
    def place(self, name: str) -> Place:
        file, line = self.location(name)
        return Place(file, line, library=owner(file) != "user")
