"""Both sides' loss terms, side by side."""

from __future__ import annotations

import math

from portproof.checks.losses.one_sided import naming
from portproof.ir.node import Graph, Node
from portproof.ir.replay import Replay, ReplayError
from portproof.mapping.sweep import Sweep
from portproof.mapping.terms import Terms, addends
from portproof.report.finding import LossRow


def rows(sweep: Sweep, terms: Terms, shares: dict[object, float]) -> list[LossRow]:
    port, reference = sweep.alignment.port.graph, sweep.alignment.reference.graph
    partners: dict[str, str] = {name: name for name in (*terms.shared, "total")}
    share_of: dict[str, float] = {}
    port_name, reference_name = naming(port), naming(reference)
    for goal in sweep.alignment.goals:
        ours, theirs = terms.parts[goal.end]
        name = reference_name(theirs)
        if port_name(ours) != "total":
            partners.setdefault(name, port_name(ours))
        if goal.end in shares:
            share_of[name] = share_of.get(name, 0.0) + shares[goal.end]
    # The port's own arithmetic, unmended, on the reference's network outputs.
    plain = Replay(
        lambda node: sweep.value(node) if node.is_leaf or (node.origin.in_model and node in sweep.cuts) else None
    )

    def ours_named(name: str | None) -> float | None:
        try:
            return None if name is None else float(plain.value(port.outputs[name]))
        except ReplayError:
            return None

    table, weights = [], (_weights(reference), _weights(port))
    for name, node in reference.outputs.items():
        theirs_value, ours_value = float(sweep.value(node)), ours_named(partners.get(name))
        factors = weights[0].get(node), weights[1].get(port.outputs.get(partners.get(name, "")))
        # One side may report a term before its weight, and the other after.
        if factors[0] and factors[1] and factors[0] != factors[1] and ours_value is not None:
            theirs_value, ours_value = factors[0] * theirs_value, factors[1] * ours_value
        ratio = (
            ours_value / theirs_value
            if ours_value is not None and theirs_value and math.isfinite(theirs_value)
            else None
        )
        table.append(LossRow(name, theirs_value, ours_value, partners.get(name), ratio, share_of.get(name)))
    table += [LossRow(name, None, ours_named(name), name) for name in port.outputs if name not in partners.values()]
    return sorted(table, key=lambda row: row.name == "total")


def _weights(graph: Graph) -> dict[Node | None, float]:
    """Of each reported term in the total."""
    terms = set(graph.outputs.values()) - {graph.outputs["total"]}
    return {each.node: each.factor for each in addends(graph.outputs["total"], terms)}
