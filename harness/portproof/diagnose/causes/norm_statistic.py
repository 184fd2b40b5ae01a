"""norm-statistic: a normalisation takes another variance, another norm or other groups."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from portproof.diagnose import ways
from portproof.diagnose.editing import port_nodes, reference_nodes
from portproof.diagnose.grafting import Difference
from portproof.ir.code import in_words, number
from portproof.ir.node import Node
from portproof.mapping.diagnosis import Diagnosis
from portproof.mapping.segment import Segment


def propose(segment: Segment) -> Iterator[Diagnosis]:
    theirs = tuple(reference_nodes(segment, "reduce", "norm")[-1:])
    for node in port_nodes(segment, "reduce", "norm"):
        for problem, does, (name, value), arguments in _options(node, segment.now(node)):
            at, own = ways.settings_of(node), ways.setting(node, **{name: value})
            if name == "unbiased" and at and ways.given(at, "correction"):
                own = ways.setting(node, correction=int(value))
            yield Diagnosis(
                "norm-statistic",
                problem,
                f"Use {name}={value}.",
                *does,
                (node,),
                theirs,
                {node: segment.now(node).changed(**arguments)},
                confirmed=True,
                group=name,
                ways={**own, **ways.attribute(node, name, str(value))},
            )


def _options(node: Node, now: Node) -> Iterator[tuple[str, tuple[str, str], tuple[str, Any], dict[str, Any]]]:
    """The words, the user's setting, and the node's arguments that stand for it."""
    if now.op in ("var", "std", "var_mean", "std_mean"):
        unbiased = now.arguments.get("correction") != 0
        used, wanted = (
            f"divides the squared deviations by {'n - 1' if each else 'n'}" for each in (unbiased, not unbiased)
        )
        problem = "The variance is taken differently from the reference's in {layers}."
        yield problem, (used, wanted), ("unbiased", not unbiased), {"correction": int(not unbiased)}
    elif now.op == "linalg_vector_norm" and now.arguments["ord"] != 2 and node.origin.in_model:
        does = f"takes the {number(now.arguments['ord'])}-norm", "takes the 2-norm"
        yield "Another norm is taken than the reference's in {layers}.", does, ("p", 2), {"ord": 2}
    elif now.op == "native_group_norm":
        channels, ours = now.arguments["C"], now.arguments["group"]
        for groups in (count for count in range(1, channels + 1) if channels % count == 0 and count != ours):
            used, wanted = (f"normalises {count} groups of {channels // count} channels" for count in (ours, groups))
            problem = "The number of groups differs from the reference's in {layers}."
            yield problem, (used, wanted), ("num_groups", groups), {"group": groups}


def explain(difference: Difference) -> Diagnosis | None:
    ours, theirs = difference.ours, difference.theirs
    is_local = any(node.origin.call == "local_response_norm" for node in ours.steps)
    if not (ours.steps and theirs.steps and (ours.is_norm or theirs.is_norm or is_local)):
        return None
    return Diagnosis(
        "norm-statistic", "Another statistic is used to normalise in {layers}.", group=in_words(ours.steps)
    )
