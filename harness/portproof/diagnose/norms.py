"""Normalisation: the epsilon, and which statistic is taken."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from portproof.diagnose.editing import port_nodes, reader_of, reference_nodes
from portproof.ir.code import number
from portproof.ir.node import Node
from portproof.ir.vocabulary import number_in
from portproof.mapping.diagnosis import Diagnosis
from portproof.mapping.segment import Segment

_ROOTS = ("sqrt", "rsqrt", "pow", "std", "linalg_vector_norm")


def epsilons(nodes: Sequence[Node]) -> Iterator[tuple[Node, str, float]]:
    """Each small constant that keeps a division safe: its node, its argument and its value."""
    for node in nodes:
        if node.kind == "norm" and node.arguments.get("eps") is not None:
            yield node, "eps", node.arguments["eps"]
        elif node.op in ("add", "clamp_min", "clamp", "maximum", "fmax"):
            reader = reader_of(node, nodes)
            if any(near.op in _ROOTS for near in (*node.inputs, *([reader] if reader else []))):
                for name in ("other", "self", "min"):
                    if 0 < (value := number_in(node.arguments.get(name)) or 0) <= 0.1:
                        yield node, name, value


def propose_epsilon(segment: Segment) -> Iterator[Diagnosis]:
    current = {segment.now(node): node for node in port_nodes(segment)}
    for now, name, ours in epsilons(list(current)):
        for other, _, theirs in epsilons(segment.reference):
            if abs(ours - theirs) > 1e-6 * theirs:
                held = now.arguments[name]
                edit = now.changed(**{name: held.holding(theirs) if isinstance(held, Node) else theirs})
                problem = f"The epsilon is {number(ours)} in {{layers}}; the reference's is {number(theirs)}."
                fix = f"Use eps={number(theirs)}." if name == "eps" else f"Use {number(theirs)} for {number(ours)}."
                does = (f"epsilon {number(ours)}", f"epsilon {number(theirs)}")
                node = current[now]
                yield Diagnosis("norm-epsilon", problem, fix, *does, (node,), (other,), {node: edit}, alike=fix)


def propose_statistic(segment: Segment) -> Iterator[Diagnosis]:
    for node in port_nodes(segment, "reduce", "norm"):
        now = segment.now(node)
        if now.op in ("var", "std", "var_mean", "std_mean"):
            unbiased = now.arguments.get("correction") != 0
            does = [
                f"divides the squared deviations by {'n - 1' if each else 'n'}" for each in (unbiased, not unbiased)
            ]
            problem = "The variance is taken differently from the reference's in {layers}."
            edit = {node: now.changed(correction=int(not unbiased))}
            theirs = tuple(reference_nodes(segment, "reduce", "norm")[-1:])
            yield Diagnosis(
                "norm-statistic",
                problem,
                f"Pass unbiased={not unbiased}.",
                does[0],
                does[1],
                (node,),
                theirs,
                edit,
                alike="n",
            )
        elif now.op == "linalg_vector_norm" and now.arguments["ord"] != 2 and node.origin.in_model:
            does = [f"takes the {number(each)}-norm" for each in (now.arguments["ord"], 2)]
            problem = "Another norm is taken than the reference's in {layers}."
            theirs, edit = tuple(reference_nodes(segment, "reduce")[-1:]), {node: now.changed(ord=2)}
            yield Diagnosis("norm-statistic", problem, "Use p=2.", does[0], does[1], (node,), theirs, edit, alike="p")
        elif now.op == "native_group_norm":
            channels, ours = now.arguments["C"], now.arguments["group"]
            for groups in (count for count in range(1, channels + 1) if channels % count == 0 and count != ours):
                does = [f"normalises {count} groups of {channels // count} channels" for count in (ours, groups)]
                problem = "The number of groups differs from the reference's in {layers}."
                theirs = tuple(reference_nodes(segment, "reduce", "norm")[-1:])
                edit = {node: now.changed(group=groups)}
                yield Diagnosis(
                    "norm-statistic",
                    problem,
                    f"Use num_groups={groups}.",
                    does[0],
                    does[1],
                    (node,),
                    theirs,
                    edit,
                    alike="groups",
                )
