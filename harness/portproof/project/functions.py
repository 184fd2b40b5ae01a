"""A side's functions, as the main process sees them."""

from __future__ import annotations

from portproof.graph.place import Place
from portproof_tf import calling
from portproof_tf.ownership import owner


class Functions(calling.Functions):
    def place(self, name: str) -> Place:
        file, line = self.location(name)
        return Place(file, line, library=owner(file) != "user")
