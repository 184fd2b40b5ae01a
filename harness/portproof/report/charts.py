"""The geometry of the HTML report's charts. Coordinates are percentages, so that a chart fits any window."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from portproof.report.finding import Histograms, LayerRow
from portproof.report.text import is_finite

_LOWEST_DECADE = -10  # exact agreement is drawn on this floor
_WIDEST_LINEAR = 100  # a loss that spans more than this factor gets a log scale
_MAP_SIDE = 48
_MAP_SHADES = 8


@dataclass(frozen=True)
class Tick:
    at: float
    label: str


@dataclass(frozen=True)
class Mark:
    index: int
    x: float
    y: float


@dataclass(frozen=True)
class Chart:
    x_ticks: Sequence[Tick]
    y_ticks: Sequence[Tick]
    lines: Mapping[str, str]  # series -> SVG path
    marks: Mapping[str, Sequence[Mark]]


@dataclass(frozen=True)
class ErrorMap:
    width: int
    height: int
    shades: Mapping[float, str]  # opacity -> SVG path of the elements
    largest: float


def error_by_depth(layers: Sequence[LayerRow]) -> Chart | None:
    series = {
        "tolerance": [row.tolerance for row in layers],
        "accumulated": [row.accumulated for row in layers],
        "alone": [row.error for row in layers],
    }
    if all(error is None for error in series["alone"]):
        return None
    logs = [math.log10(value) for values in series.values() for value in values if value and is_finite(value)]
    low = max(_LOWEST_DECADE, math.floor(min([-7, *logs])) - 1)
    high = min(6, math.ceil(max([0, *logs])))

    def height(error: float) -> float:
        log = math.log10(max(error, 10.0**low)) if is_finite(error) else high
        return 100 * (high - min(log, high)) / (high - low)

    marks = {name: _marks(values, height) for name, values in series.items()}
    y_ticks = [Tick(height(10.0**power), f"1e{power}" if power else "1") for power in range(high, low, -2)]
    y_ticks.append(Tick(height(0), f"\N{LESS-THAN OR EQUAL TO}1e{low}"))
    lines = {name: _path(marks[name]) for name in ("tolerance", "accumulated") if marks[name]}
    return Chart(_count_ticks(len(layers)), y_ticks, lines, {"alone": marks["alone"]})


def curves(sides: Mapping[str, Sequence[float | None]]) -> Chart:
    finite = [value for values in sides.values() for value in values if value is not None and is_finite(value)]
    least, most = min(finite, default=0.0), max(finite, default=1.0)
    is_wide = least > 0 and most > _WIDEST_LINEAR * least
    scale: Callable[[float], float] = math.log if is_wide else float
    low, high = scale(least), scale(most)
    margin = max((high - low) * 0.1, abs(high) * 0.005) or 1.0  # so that rounding is not drawn as a gap

    def height(value: float) -> float:
        return 100 * (high + margin - scale(value)) / (high - low + 2 * margin)

    steps = max(map(len, sides.values()), default=0)
    marks = {
        side: _marks([v if is_finite(v) else None for v in values] + [None] * (steps - len(values)), height)
        for side, values in sides.items()
    }
    middle = math.exp((low + high) / 2) if is_wide else (low + high) / 2
    labelled = (most, middle, least) if high - low > 2 * margin else (middle,)
    y_ticks = [Tick(height(value), f"{value:.{2 if is_wide else 4}g}") for value in labelled]
    return Chart(_count_ticks(steps), y_ticks, {side: _path(points) for side, points in marks.items()}, marks)


def rates(table: Mapping[str, Sequence[float]]) -> Chart:
    """Both sides' learning rates against the step, from zero up."""
    last, sides = max(table["steps"][-1], 1), ("reference", "port")
    top = max((rate for side in sides for rate in table[side] if is_finite(rate)), default=0.0) or 1.0

    def height(rate: float) -> float:
        return round(100 - 92 * max(rate, 0) / top, 2)

    points = {
        side: [each for each in zip(table["steps"], table[side], strict=True) if is_finite(each[1])] for side in sides
    }
    lines = {
        side: _path(Mark(0, round(100 * at / last, 2), height(rate)) for at, rate in points[side]) for side in sides
    }
    apart = next(s for power in range(10) for base in (1, 2, 5) if last / (s := base * 10**power) <= 5)
    x_ticks = [Tick(100 * step / last, f"{step:,}") for step in range(0, int(0.97 * last) + 1, apart)]
    return Chart(x_ticks, [Tick(height(rate), f"{rate:.3g}") for rate in (top, top / 2, 0)], lines, {})


def histogram_paths(histograms: Histograms) -> dict[str, str]:
    """Outlines in a box of (bins, 100). Heights are square roots, or a ReLU's zeros would flatten the rest."""
    tallest = math.sqrt(max([1, *histograms.reference, *histograms.port]))
    return {
        side: "M0 100" + "".join(f"V{100 - 96 * math.sqrt(count) / tallest:.0f}h1" for count in counts) + "V100"
        for side, counts in (("reference", histograms.reference), ("port", histograms.port))
    }


def error_map(rows: Sequence[Sequence[float | None]]) -> ErrorMap | None:
    """Shrunk by taking maxima, so that one wrong border stays in sight."""
    if not rows or not rows[0]:
        return None
    down, across = math.ceil(len(rows) / _MAP_SIDE), math.ceil(len(rows[0]) / _MAP_SIDE)
    elements: dict[tuple[int, int], float] = defaultdict(float)
    for y, row in enumerate(rows):
        for x, value in enumerate(row):
            size = abs(value) if value is not None and is_finite(value) else math.inf
            elements[x // across, y // down] = max(elements[x // across, y // down], size)
    scale = max(filter(math.isfinite, elements.values()), default=0.0) or 1.0
    shades: dict[float, str] = defaultdict(str)
    for (x, y), size in elements.items():
        if shade := round(min(size / scale, 1.0) * _MAP_SHADES):
            shades[shade / _MAP_SHADES] += f"M{x} {y}h1v1h-1z"
    return ErrorMap(math.ceil(len(rows[0]) / across), math.ceil(len(rows) / down), shades, max(elements.values()))


def _across(index: int, count: int) -> float:
    return round(100 * (index + 0.5) / count, 2)


def _marks(values: Sequence[float | None], height: Callable[[float], float]) -> list[Mark]:
    return [Mark(i, _across(i, len(values)), round(height(v), 2)) for i, v in enumerate(values) if v is not None]


def _path(marks: Iterable[Mark]) -> str:
    return "".join(f"{'L' if number else 'M'}{mark.x} {mark.y}" for number, mark in enumerate(marks))


def _count_ticks(count: int) -> list[Tick]:
    """At most six round numbers, counting from 1."""
    step = next(s for power in range(9) for base in (1, 2, 5) if count / (s := base * 10**power) <= 6)
    return [Tick(_across(number - 1, count), str(number)) for number in range(step, count + 1, step)]
