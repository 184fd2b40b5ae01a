"""The user's own map_weights(): calling it, and telling where it is wrong."""

from __future__ import annotations

import inspect
from collections.abc import Mapping

import numpy as np
import torch

from portproof.errors import UserError
from portproof.frontends.reference import Reference
from portproof.ir.place import Place
from portproof.mapping.mapping import Weights
from portproof.observe.record.program import Program
from portproof.project.spelling import suggest
from portproof.report.finding import Finding
from portproof.report.text import some_of

NAME = "map_weights"


class _Named(dict[str, np.ndarray]):
    def __missing__(self, name: str) -> np.ndarray:
        raise UserError(
            f'{NAME}() asks for weights["{name}"], which the reference does not have.{suggest(str(name), list(self))} '
            "`portproof summary` lists the names."
        )


class Conversion:
    def __init__(self, port: Program, reference: Reference) -> None:
        self._port, self._reference = port, reference
        self.misshapen: dict[str, tuple[int, ...]] = {}  # results that do not fit the port's weight, and their shapes
        self.wrong: list[str] = []  # the port's weights for which another mapping agrees, and the function's does not

    def __call__(self, reference: Weights) -> dict[str, torch.Tensor]:
        """By the names of the port's weights. The function gets copies, since it may write to them."""
        port, label = self._port, self._port.functions.label
        weights = _Named((name, reference(name).numpy().copy()) for name in self._reference.weights)
        with port.untouched(), torch.no_grad(), np.errstate(all="ignore"):
            result = port.functions.call(NAME, {"model": port.model, "weights": weights})
        if not isinstance(result, Mapping):
            raise UserError(
                f"{NAME}() in {label} returned {type(result).__name__}. Return a dict from the port's "
                "state_dict keys to arrays or tensors."
            )
        state = port.model.state_dict(keep_vars=True)
        names = {id(port.tensor(name)): name for name in port.built}  # a tied weight has several keys
        converted = {}
        for key, value in result.items():
            if key not in state:
                raise UserError(
                    f'{NAME}() in {label} returns "{key}", which is no key of the port\'s state_dict.'
                    f"{suggest(str(key), list(state))}"
                )
            tensor = _as_tensor(value)
            if tensor is None:
                raise UserError(f'{NAME}() in {label} gives {type(value).__name__} for "{key}", not an array.')
            if (name := names.get(id(state[key]))) is not None and tensor.shape != state[key].shape:
                self.misshapen[name] = tuple(tensor.shape)
            elif name is not None:
                converted[name] = tensor
        return converted

    def finding(self, names: list[str]) -> Finding:
        shapes = [
            f" It gives {name} the shape {self.misshapen[name]}, for {tuple(self._port.built[name].shape)}."
            for name in names
            if name in self.misshapen
        ]
        return Finding(
            "weights-differ",
            "error",
            "weights",
            f"{NAME}() converts {some_of(names, 3)} wrongly.{''.join(shapes[:1])}",
            fix="Leave it out, and portproof maps it. `portproof export --mapping` writes down how.",
            confirmed=True,
            port=tuple(names),
            where=self._lines(names),
        )

    def _lines(self, names: list[str]) -> tuple[Place, ...]:
        """The lines that spell out these keys, then the function's own."""
        functions = self._port.functions
        try:
            lines, first = inspect.getsourcelines(functions.table[NAME])
        except (OSError, TypeError):
            lines, first = [], 0
        start, keys = functions.place(NAME), [quote + name + quote for name in names for quote in "\"'"]
        own = [first + number for number, text in enumerate(lines) if any(key in text for key in keys)]
        return (*(Place(start.file, line, start.library) for line in own[:2]), start)


def _as_tensor(value: object) -> torch.Tensor | None:
    if isinstance(value, torch.Tensor):
        return value.detach().cpu().double() if value.dtype != torch.float32 else value.detach().cpu()
    if isinstance(value, np.ndarray | np.number | int | float) and np.asarray(value).dtype.kind in "fiub":
        return torch.from_numpy(np.array(value, dtype=np.result_type(value, np.float32)))
    return None
