"""Weights that learn on one side only."""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterator

from portproof.checks.comparison import Comparison
from portproof.ir.lines import MAX_PLACES, interleaved
from portproof.observe.record.program import Program, each_of
from portproof.report.finding import Finding
from portproof.report.text import some_of
from portproof.source import reading
from portproof.source.edits import Remove, Replace
from portproof.source.models import once_built, path_code


def on_one_side(comparison: Comparison, reached: Collection[str]) -> Iterator[Finding]:
    """`reached` is the reference's weights that its loss reads."""
    port, reference = comparison.port, comparison.reference
    # A wrapper of the user's own may have no groups; `updates` then sees what it steps.
    groups = [group for optimizer in each_of(port.optimizer) for group in getattr(optimizer, "param_groups", ())]
    optimized = {id(tensor) for group in groups for tensor in group["params"]}
    weights = port.weights
    found: dict[bool, dict[str, str]] = {True: {}, False: {}}
    for link in comparison.mapping.links:
        ours, theirs = link.port.leaf, link.reference.leaf
        learns = weights[ours.name].trainable
        # A weight that no optimizer holds is as good as frozen.
        is_idle = learns and bool(groups) and id(port.tensor(ours.name)) not in optimized
        if (
            link.role == "same"
            and theirs.name in reached
            and not is_idle
            and learns != reference.weights[theirs.name].trainable
        ):
            found[learns][ours.name] = reference.weights[theirs.name].layer
    for learns, names in found.items():
        if names:
            layers = tuple(dict.fromkeys(weights[name].layer for name in names))
            does = ("trains them", "keeps them frozen")[:: 1 if learns else -1]
            by_lines = {(*port.frozen_at(name)[:2], *port.made_at(port.built[name])): name for name in names}
            lines = [(*places, *port.constructed(name)) for places, name in [*by_lines.items()][:MAX_PLACES]]
            finding = Finding(
                "trainable", "error", "gradients",
                f"The weights of {some_of(layers, 2)} are frozen in the {'reference' if learns else 'port'} only.",
                (
                    "Call .requires_grad_(False) on them." if learns else "Let them learn: do not set "
                    "requires_grad to False."
                ),
                True, layers, tuple(dict.fromkeys(names.values())), interleaved(dict.fromkeys(lines)),
                port_does=does[0], reference_does=does[1],
            )  # fmt: skip
            yield _with_edits(finding, port, list(names), learns)


def _with_edits(finding: Finding, port: Program, names: list[str], learns: bool) -> Finding:
    """Undo the line that froze them, or else freeze or thaw the fewest modules that hold just these weights."""
    lines = list({repr(at): at for name in names for at in port.frozen_at(name)[:1] if not learns}.values())
    statements = [reading.read(at.file).parents.get(reading.syntax(at)) for at in lines]
    if not any(isinstance(each, ast.Expr) for each in statements):
        finding = finding.proposing(*(Replace(at, "$receiver") for at in lines))
    finding = finding.proposing(*map(Remove, lines))
    others = [name for name, weight in port.weights.items() if weight.trainable == learns and name not in names]

    def holder(name: str) -> str:
        paths = (".".join(name.split(".")[:length]) for length in range(1, name.count(".") + 2))
        return next(path for path in paths if not any(f"{other}.".startswith(f"{path}.") for other in others))

    calls = (f"{path_code('{model}', path)}.requires_grad_({not learns})" for path in dict.fromkeys(map(holder, names)))
    return finding.proposing(*once_built(port.constructed(names[0]), "\n".join(calls)))
