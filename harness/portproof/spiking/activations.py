"""The reference's activations, quantised or not, and its graph with a plain ReLU in place of each."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch

from portproof.ir.node import Graph, Node, ancestry, map_nodes
from portproof.ir.replay import Replay, ReplayError

Weights = Callable[[str], torch.Tensor]
_STAIRS = frozenset({"floor", "round", "ceil", "trunc", "floor_divide"})
_KINKS = frozenset({"relu", "clamp", "clamp_min", "clamp_max", "hardtanh", "minimum", "maximum", "where"}) | _STAIRS
_ARITHMETIC = frozenset({"add", "sub", "mul", "div", "neg", "detach", "cast", "ge", "gt", "le", "lt"})
_FAR = 1e6


@dataclass(frozen=True)
class RateActivation:
    """A function of each element alone, which is about the identity between its lowest and highest levels."""

    source: Node
    result: Node
    thresholds: tuple[Node, ...]  # the weights that it reads
    is_quantised: bool

    def __call__(self, value: torch.Tensor, weights: Weights) -> torch.Tensor:
        def given(node: Node) -> torch.Tensor | None:
            return value if node is self.source else weights(node.name) if node.kind == "weight" else None

        return Replay(given).value(self.result)

    def top(self, weights: Weights) -> torch.Tensor:
        """The highest level of each element; infinite if there is none."""
        top = self(torch.full(self.source.shape, _FAR), weights)
        return torch.where(top > _FAR / 10, torch.inf, top)


def find_activations(graph: Graph, weights: Weights) -> list[RateActivation]:
    roots: dict[Node, Node] = {}
    for node in graph.live:
        sources = {roots.get(item, item) for item in node.inputs if item not in graph.static}
        if len(sources) == 1 and node not in graph.static and _may_belong(node, graph, roots):
            (root,) = sources
            if root.shape == node.shape and root.is_float:
                roots[node] = root
    found: list[RateActivation] = []
    covered: set[Node] = set()
    for node in graph.live[::-1]:
        if node in roots and node not in covered:
            activation = next((each for each in _ending_at(node, roots[node], graph) if _is_unit(each, weights)), None)
            if activation:
                found.append(activation)
                covered.update(ancestry([node], {activation.source}.__contains__)[0])
    return found[::-1]


def _may_belong(node: Node, graph: Graph, roots: dict[Node, Node]) -> bool:
    if node.op not in _KINKS | _ARITHMETIC and node.kind != "custom":
        return False
    leaves = [leaf for item in node.inputs for leaf in graph.static.get(item, ())]
    if leaves and node.op in ("add", "sub") and not any(item in roots for item in node.inputs):
        return False  # a bias
    return all(leaf.kind == "weight" for leaf in leaves)


def _ending_at(end: Node, root: Node, graph: Graph) -> Iterator[RateActivation]:
    """The stretches that end here and that nothing else reads from, the longest first."""
    region = ancestry([end], lambda item: item is root or item in graph.static)[0]
    for source in (root, *region[:-1]):
        inside, boundary = ancestry([end], lambda item, source=source: item in (source, root) or item in graph.static)  # type: ignore[misc]
        is_closed = all(reader in inside for node in inside[:-1] for reader in graph.consumers[node])
        is_sole_source = [node for node in boundary if node not in graph.static] == [source]
        if is_closed and is_sole_source and any(node.op in _KINKS or node.kind == "custom" for node in inside):
            leaves = sorted({leaf for node in boundary for leaf in graph.static.get(node, ())}, key=lambda n: n.index)
            yield RateActivation(source, end, tuple(leaves), any(n.op in _STAIRS or n.kind == "custom" for n in inside))


def _is_unit(activation: RateActivation, weights: Weights) -> bool:
    """Whether it passes its input on at scale 1, whatever its weights are, and is flat far below zero."""

    def moved(name: str) -> torch.Tensor:
        return weights(name) * 1.7 + 0.1

    shape = activation.source.shape
    try:
        for values in (weights, moved):
            top = activation.top(values)
            level = torch.where(top.isinf(), 64.0, top)
            low = [activation(torch.full(shape, -far), values) for far in (_FAR, _FAR / 2)]
            zero = activation(torch.zeros(shape), values)
            passes = torch.allclose(activation(level, values), level, rtol=1e-2) and bool((level > 0).all())
            if not (passes and torch.equal(*low) and not zero.any()):
                return False
    except ReplayError:
        return False
    return True


def with_relus(
    graph: Graph,
    activations: list[RateActivation],
    constants: Callable[[Node], torch.Tensor | None] = lambda node: None,
) -> tuple[Graph, dict[Node, Node]]:
    """The graph with each activation a ReLU, and what each of its nodes has become. `constants` fixes some weights."""
    ends = {activation.result: activation for activation in activations}
    made: dict[Node, Node] = {}
    for index, node in enumerate(graph.live):
        if node in ends:
            arguments = {"self": made[ends[node].source]}
            relu = torch.ops.aten.relu.default
            made[node] = replace(node, op="relu", kind="elementwise", function=relu, arguments=arguments, index=index)
        elif node.kind == "weight" and (value := constants(node)) is not None:
            made[node] = replace(node, op="constant", kind="constant", name="", value=value, index=index)
        else:
            made[node] = replace(node, arguments=map_nodes(node.arguments, made.__getitem__), index=index)
    outputs = {path: made[node] for path, node in graph.outputs.items()}
    needed = set(ancestry(outputs.values())[0])
    return Graph([node for node in made.values() if node in needed], outputs, {}, escapes=graph.escapes), made
