"""The causes as `portproof explain` prints them. Run this module to print their index, docs/causes.md."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator

from portproof.explain.catalogue import AREAS, Cause, Example, causes, in_area

_CONVENTION = (
    "In the examples, `x` and `w` hold the same values on both sides, each in its own layout, and `F` is "
    "`torch.nn.functional`. A test runs every example against TensorFlow: the recipe gives the reference's `y`, "
    "and the mistake does not."
)


def listing(width: int = 80) -> str:
    column = max(map(len, causes())) + 4
    lines = []
    for area in AREAS:
        lines.append(area)
        for cause in in_area(area).values():
            lines.append(_labelled(f"  {cause.name}", _summary(cause), column, width))
        lines.append("")
    return "\n".join([*lines, "Run `portproof explain CAUSE` for what each framework does, and the recipe."])


def explanation(cause: Cause, width: int = 80) -> str:
    parts = [_labelled(f"{cause.severity}[{cause.name}]: ", cause.summary, 0, width)]
    parts += [_labelled(label, prose, 12, width) for label, prose in _prose(cause)]
    parts += [f"Example: {e.title}\n\n{textwrap.indent(_code(e), '    ')}" for e in cause.examples]
    if cause.examples:
        parts.append(textwrap.fill(_CONVENTION, width))
    return "\n\n".join(parts)


def markdown() -> str:
    parts = [
        "<!-- Made from harness/portproof/explain/causes/ by `python -m portproof.explain.pages > docs/causes.md`. -->",
        "# Causes",
        "```sh\nportproof explain padding\n```",
        "Every finding names one of these causes. `explain` prints what each framework does, how the mistake shows, "
        "and a recipe that is tested against TensorFlow. A cause is an error unless it is marked otherwise.",
    ]
    for area in AREAS:
        rows = [f"| `{cause.name}` | {_summary(cause)} |" for cause in in_area(area).values()]
        parts += [f"## {area.capitalize()}", "\n".join(["| cause | the mistake |", "| --- | --- |", *rows])]
    return "\n\n".join(parts)


def _summary(cause: Cause) -> str:
    return cause.summary + ("" if cause.severity == "error" else f" ({cause.severity})")


def _prose(cause: Cause) -> Iterator[tuple[str, str]]:
    labelled = {"TensorFlow": cause.tensorflow, "PyTorch": cause.pytorch, "Symptom": cause.shows, "Fix": cause.fix}
    return ((label, prose) for label, prose in labelled.items() if prose)


def _code(example: Example) -> str:
    snippets = {"The reference": example.reference, "The mistake": example.mistake, "The recipe": example.recipe}
    return "\n\n".join(f"# {label}\n{code.strip()}" for label, code in snippets.items())


def _labelled(label: str, prose: str, column: int, width: int) -> str:
    return textwrap.fill(
        prose, width, initial_indent=label.ljust(column), subsequent_indent=" " * column, break_on_hyphens=False
    )


if __name__ == "__main__":
    print(markdown())
