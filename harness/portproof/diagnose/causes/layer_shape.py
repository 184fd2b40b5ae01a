"""layer-shape: a layer with another width, kernel or number of groups."""

from __future__ import annotations

from collections.abc import Iterator

from portproof.diagnose import ways, windows
from portproof.ir.node import Node
from portproof.mapping.alignment import Alignment
from portproof.mapping.diagnosis import Diagnosis
from portproof.mapping.loops import Cell
from portproof.mapping.structure import Structure
from portproof.mapping.units import Unit
from portproof.mapping.words import kind_in_words

_WIDTHS = ("in_features", "out_features")


def misfits(alignment: Alignment) -> Iterator[Diagnosis]:
    """A wrong width makes the next layers wrong too, so each run of them is told once, at its first layer."""
    first: Node | None = None
    for unit in alignment.port.units:
        for option in alignment.pairer.partners.get(unit, ()):
            if option.fits or unit.kind == "random":
                continue
            follows = any(item in alignment.unexamined for item in unit.site.inputs)
            if follows and first is None:
                continue  # an earlier fault changed the shape
            first = first if follows else unit.site
            does = (_dimensions(alignment.port, unit), _dimensions(alignment.reference, option.reference))
            problem = f"The {kind_in_words(unit)} has another shape than the reference's in {{layers}}."
            blamed, theirs = (unit.site,), (option.reference.site,)
            used, wanted = _settings(alignment.port, unit), _settings(alignment.reference, option.reference)
            if not follows and all(used.get(name) != wanted.get(name, used.get(name)) for name in _WIDTHS):
                # What comes before agrees, so with another number of inputs it reads something else.
                problem = "From {layers} on, the port is built otherwise: this layer reads and gives other widths."
                fix = "Compare the two by hand from here; no setting of one layer mends it."
                yield Diagnosis("wiring", problem, fix, *does, blamed, theirs, line="call")
                first = None
                continue
            own = ways.setting(unit.site, **{name: value for name, value in wanted.items() if used.get(name) != value})
            if (
                "kernel_size" in wanted
                and used.get("kernel_size") != wanted["kernel_size"]
                and set(unit.site.arguments["stride"]) == {1}
            ):
                own = {**ways.named("padded", ways.together(own, ways.setting(unit.site, padding='"same"'))), **own}
            yield Diagnosis(
                "layer-shape",
                problem,
                f"Give it {does[1]}.",
                *does,
                blamed,
                theirs,
                confirmed=True,
                end=first,
                ways=own,
            )


def _dimensions(side: Structure, unit: Unit) -> str:
    if isinstance(unit, Cell):
        gates, (width, reads, *_), _ = unit.dimensions
        cell = {4: "an LSTM", 3: "a GRU"}.get(gates, "a cell")
        twice = ", in each of two directions" * _has_two_directions(side, unit)
        return f"{cell} of {reads} inputs and {width} units{twice}"
    if unit.kind != "linear":
        return f"weights of shape {next(iter(unit.leaves)).shape}"
    out, reads, *_ = unit.kernel[0].shape
    if unit.site.kind != "convolution":
        return f"{reads} {'entries' if unit.site.kind == 'move' else 'inputs'} and {out} outputs"
    groups, window = unit.site.arguments["groups"], unit.site.arguments["weight"].shape[2:]
    return f"{reads * groups} inputs, {out} outputs, a {'x'.join(map(str, window))} kernel and groups={groups}"


def _has_two_directions(side: Structure, unit: Unit) -> bool:
    return sum(isinstance(other, Cell) and side.upstream[other] == side.upstream[unit] for other in side.units) == 2


def _settings(side: Structure, unit: Unit) -> dict[str, object]:
    """As PyTorch's constructors name them."""
    if isinstance(unit, Cell):
        width, reads, *_ = unit.dimensions[1]
        return {"input_size": reads, "hidden_size": width, "bidirectional": _has_two_directions(side, unit)}
    if unit.kind != "linear":
        return {"num_features": next(iter(unit.leaves)).size}
    out, reads, *_ = unit.kernel[0].shape
    if unit.site.kind != "convolution":
        names = ("num_embeddings", "embedding_dim") if unit.site.kind == "move" else ("in_features", "out_features")
        return dict(zip(names, (reads, out), strict=True))
    groups, kernel = unit.site.arguments["groups"], windows.one(unit.site.arguments["weight"].shape[2:])
    return {"in_channels": reads * groups, "out_channels": out, "kernel_size": kernel, "groups": groups}
