"""TensorFlow 1's loops and conditions, which are cycles and dead branches in one flat graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from portproof.frontends.twin.stored import Operation

Values = dict[str, Sequence[Any]]


class Dead:
    """What flows down the branch that was not taken."""


DEAD = Dead()


class Frames:
    """Runs a body that routes values with Switch and Merge. `execute` runs any other operation."""

    def __init__(self, operations: Sequence[Operation], values: Values, execute: Callable[[Operation], None]) -> None:
        self._values = values
        self._execute = execute
        self._members: dict[tuple[str, ...], list[Operation | tuple[str, ...]]] = {(): []}
        self._back_edges = {operation.name for operation in operations if operation.type == "NextIteration"}
        results: dict[str, tuple[str, ...]] = {}
        for operation in operations:
            sources = [name for name, _ in operation.inputs] + list(operation.after)
            frame = max((results.get(name, ()) for name in sources), key=len, default=())
            self._members.setdefault(frame, []).append(operation)
            results[operation.name] = frame
            if operation.type == "Enter":
                results[operation.name] = (*frame, operation.attrs["frame_name"])
            elif operation.type == "Exit":
                results[operation.name] = frame[:-1]
                # The whole loop runs where its first result stands; all that enters it comes before that.
                if frame not in self._members[frame[:-1]]:
                    self._members[frame[:-1]].append(frame)

    def run(self) -> None:
        self._run_once((), first=True)

    def _run_loop(self, frame: tuple[str, ...]) -> None:
        first = True
        while self._run_once(frame, first):
            first = False

    def _run_once(self, frame: tuple[str, ...], first: bool) -> bool:
        """One iteration. Returns whether another follows."""
        carried: Values = {}
        for member in self._members[frame]:
            if isinstance(member, tuple):
                self._run_loop(member)
            elif member.type == "Merge":
                self._values[member.name] = self._merged(member, first)
            else:
                self._step(member, carried)
        # Only now, since a Merge later in this iteration must still see the last one's value.
        self._values.update(carried)
        return any(value is not DEAD for (value,) in carried.values())

    def _merged(self, merge: Operation, first: bool) -> list[Any]:
        refs = merge.inputs
        if any(name in self._back_edges for name, _ in refs):
            refs = tuple(ref for ref in refs if (ref[0] in self._back_edges) != first)
        arrived = (self._values[name][index] for name, index in refs)
        return [next((value for value in arrived if value is not DEAD), DEAD), None]

    def _step(self, operation: Operation, carried: Values) -> None:
        inputs = [self._values[name][index] for name, index in operation.inputs]
        target = carried if operation.type == "NextIteration" else self._values
        if any(value is DEAD for value in inputs + [self._values[name][0] for name in operation.after]):
            target[operation.name] = [DEAD] * max(operation.outputs, 1)
        elif operation.type == "Switch":
            target[operation.name] = [DEAD, inputs[0]] if bool(inputs[1]) else [inputs[0], DEAD]
        elif operation.type in ("Enter", "Exit", "NextIteration"):
            target[operation.name] = inputs
        else:
            self._execute(operation)
