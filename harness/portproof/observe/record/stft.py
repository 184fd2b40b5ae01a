"""Calls of torch.stft, and the changes that may make one what tf.signal.stft computes."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F

from portproof.ir.place import Place
from portproof.observe.record.marks import primitive
from portproof.source import reading
from portproof.source.edits import Edit, Replace, SetArgument

_PARAMETERS = list(inspect.signature(torch.stft).parameters)


@dataclass(frozen=True)
class Change:
    """One thing to do otherwise. Code is run as it is printed, with `x` for the signal."""

    subject: str  # "frames", "window" or "power"
    port_does: str
    reference_does: str
    arguments: Mapping[str, str] = field(default_factory=dict)
    exponent: float = 1  # of the magnitudes

    @property
    def fix(self) -> str:
        if not self.arguments:
            return (
                f"Use the {'squared' if self.exponent > 1 else 'plain'} magnitudes (power={max(self.exponent, 1):g})."
            )
        given = [code if name == "input" else f"{name}={code}" for name, code in self.arguments.items()]
        return f"Call `torch.stft({', '.join(given if 'input' in self.arguments else ['x', *given])}, ...)`."

    def edits(self, at: Place | None) -> list[Edit]:
        """For a call that the user wrote, and not one inside a library."""
        file = reading.read(at.file) if at else None
        call = file.at(at) if file and at else None
        signal = reading.argument(call, "input", 0) if reading.called(call) == "stft" else None
        if not (at and file and signal):
            return []
        name = file.code(signal)
        return [
            Replace(file.place(signal), code.replace("(x,", "($it,").replace("x.size", f"{name}.size"))
            if key == "input"
            else SetArgument(at, key, code, _PARAMETERS.index(key))
            for key, code in self.arguments.items()
        ]


def settings_of(args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    bound = inspect.signature(torch.stft).bind(*args, **kwargs)
    bound.apply_defaults()
    given = dict(bound.arguments)
    return given | {
        "hop_length": given["hop_length"] or given["n_fft"] // 4,
        "win_length": given["win_length"] or given["n_fft"],
    }


@primitive
def short_time(x: torch.Tensor, window: torch.Tensor | None, *, settings: Mapping[str, Any]) -> torch.Tensor:
    return torch.stft(x, window=window, **settings)


def as_one_node(*args: Any, **kwargs: Any) -> torch.Tensor:
    """A recording keeps the call whole, with its settings."""
    settings = settings_of(args, kwargs)
    return short_time(settings.pop("input"), settings.pop("window"), settings=settings)  # type: ignore[no-any-return]


def in_words(changes: Sequence[Change]) -> tuple[str, str, str]:
    """The fix, what the port does, and what the reference does."""
    ours, theirs = zip(*((change.port_does, change.reference_does) for change in changes), strict=True)
    return " ".join(change.fix for change in changes), "; ".join(ours), "; ".join(theirs)


def changed(settings: Mapping[str, Any], changes: Sequence[Change]) -> torch.Tensor:
    names = {"torch": torch, "F": F, "x": settings["input"]}
    given = {key: eval(code, names) for change in changes for key, code in change.arguments.items()}
    if "window" in given:
        given["window"] = given["window"].to(settings["input"].dtype)
    spectrum = torch.stft(**{**settings, **given, "return_complex": True})
    for exponent in (change.exponent for change in changes if change.exponent != 1):
        spectrum = spectrum.sgn() * spectrum.abs() ** exponent
    return spectrum if settings["return_complex"] else torch.view_as_real(spectrum)


def alternatives(settings: Mapping[str, Any]) -> list[tuple[Change, ...]]:
    """The fewest changes first."""
    powers = [
        Change("power", "uses the magnitudes", "uses their squares", exponent=2),
        Change("power", "uses the squared magnitudes", "uses the magnitudes", exponent=0.5),
    ]
    choices = itertools.product(*([None, *each] for each in (_framings(settings), _windows(settings), powers)))
    return sorted((tuple(filter(None, choice)) for choice in choices if any(choice)), key=len)


def _framings(settings: Mapping[str, Any]) -> Iterator[Change]:
    size, hop, length = settings["n_fft"], settings["hop_length"], settings["win_length"]
    centred = "centres its frames, on a signal padded in mode {!r}".format
    ours = centred(settings["pad_mode"]) if settings["center"] else f"takes frames of {size} samples from sample 0"
    # A window shorter than the transform stands in its middle here, and at its start in TensorFlow.
    before, after = (size - length) // 2, (size - length + 1) // 2
    theirs = f"takes frames of {length} samples from sample 0"
    if settings["center"]:
        yield Change("frames", ours, "does not centre them", {"center": "False"})
    if size != length:
        yield Change("frames", ours, theirs, {"input": f"F.pad(x, ({before}, {after}))", "center": "False"})
    signal = {"input": f"F.pad(x, ({before}, {length + after - 1} - (x.size(-1) - 1) % {hop}))"}
    yield Change("frames", ours, f"{theirs}, and pads the end with zeros", {**signal, "center": "False"})
    for mode in (mode for mode in ("reflect", "constant") if centred(mode) != ours):
        yield Change("frames", ours, centred(mode), {"center": "True", "pad_mode": f'"{mode}"'})


def _windows(settings: Mapping[str, Any]) -> Iterator[Change]:
    length, used = settings["win_length"], settings["window"]
    known = {"no window": f"torch.ones({length})"}
    for name in ("hann", "hamming", "blackman"):
        known[f"a periodic {name.title()} window"] = f"torch.{name}_window({length})"
        known[f"a symmetric {name.title()} window"] = f"torch.{name}_window({length}, periodic=False)"
    used = torch.ones(length) if used is None else used.float()
    same = [words for words, code in known.items() if torch.allclose(eval(code, {"torch": torch}), used, atol=1e-6)]
    for words, code in known.items():
        if words not in same:
            yield Change("window", f"uses {[*same, 'a window of its own'][0]}", f"uses {words}", {"window": code})
