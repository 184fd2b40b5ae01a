"""Cuts a traced graph down to the operations that its outputs and its updates need."""

import collections
from typing import Any, Callable, Dict, Iterable, Iterator, List, Optional, Set, Tuple

from portproof_shared.operations import BRANCHES, DRAWS, LOOPS, WRITES
from portproof_worker.nodes import GraphBody, GraphReader, OpNode, Ref, ref_of
from portproof_worker.samples import settings_of

# These hand a variable on, unread.
_CARRIERS = {"Identity", "Enter", "Switch", *WRITES}


def called_functions(node: OpNode) -> List[str]:
    values: List[Any] = []
    for value in node.attrs.values():
        values.extend(value if isinstance(value, list) else [value])
    return [value["function"] for value in values if isinstance(value, dict) and "function" in value]


class Exported:
    """One pass as plain nodes. `written` names every variable that running it may change."""

    def __init__(
        self,
        graph: Any,
        outputs: Dict[str, Any],
        sources: Dict[str, Tuple[str, Dict[str, Any]]],
        is_weight: Callable[[str], bool],
        updates: Optional[List[Any]] = None,
    ) -> None:
        """`sources` gives the op and attributes that stand for each placeholder and variable, by name.

        With `updates`, as in graph mode, only the writes that they or the outputs wait for take place.
        """
        self._reader = GraphReader(graph)
        self._whole: Dict[str, GraphBody] = {}
        self.functions: Dict[str, GraphBody] = collections.OrderedDict()
        self.paths = list(outputs)
        body = self._reader.top([ref_of(tensor) for tensor in outputs.values()])
        for node in body.nodes:
            if node.name in sources:
                node.op, node.attrs = sources[node.name]
                node.inputs = []
        by_name = {node.name: node for node in body.nodes}
        writes = [(node, by_name[target]) for node, target in self._writes(body)]
        if updates is not None:
            fetched = [name for name, _ in body.returns] + [getattr(update, "op", update).name for update in updates]
            running = _ancestors(by_name, fetched, lambda node: [name for name, _ in node.inputs] + node.after)
            writes = [(node, target) for node, target in writes if node.name in running]
        writes = [(node, target) for node, target in writes if target.op == "Variable"]
        self.written = {target.attrs["name"] for _, target in writes}
        self.body = self._pruned(body, writes, lambda target: is_weight(target.attrs["name"]))

    def nodes(self) -> Iterator[OpNode]:
        for body in [self.body, *self.functions.values()]:
            yield from body.nodes

    def variables(self) -> List[OpNode]:
        return [node for node in self.body.nodes if node.op == "Variable"]

    def _function(self, name: str) -> GraphBody:
        if name not in self._whole:
            self._whole[name] = self._reader.function(name)
        return self._whole[name]

    def _writes(self, body: GraphBody) -> Iterator[Tuple[OpNode, str]]:
        """Each node that writes, with the name of the source or argument that it writes to."""
        by_name = {node.name: node for node in body.nodes}
        for node in body.nodes:
            positions = {0} if node.op in WRITES or node.op == "RngReadAndSkip" else set()
            if node.op in LOOPS or node.op in BRANCHES:
                for function in map(self._function, called_functions(node)):
                    targets = {target for _, target in self._writes(function)}
                    first = 1 if node.op in BRANCHES else 0
                    positions.update(first + at for at, name in enumerate(function.arguments) if name in targets)
            for position in sorted(positions):
                name = node.inputs[position][0]
                while name in by_name and by_name[name].op in _CARRIERS:
                    name = by_name[name].inputs[0][0]
                yield node, name

    def _pruned(self, body: GraphBody, writes: List[Tuple[OpNode, Any]], always: Callable[[Any], bool]) -> GraphBody:
        by_name = {node.name: node for node in body.nodes}
        for node in body.nodes:
            if node.op in DRAWS:
                node.inputs = settings_of(DRAWS[node.op], node.inputs)
            node.after = [name for name in node.after if _is_pivot(by_name.get(name), by_name)]
        for node in body.nodes:
            if node.note.get("backward"):
                self._extract_backward(node, body, by_name)

        def sources(node: OpNode) -> List[str]:
            return [name for name, _ in node.inputs] + node.after

        roots = [ref[0] for ref in body.returns] + [node.name for node, target in writes if always(target)]
        needed = _ancestors(by_name, roots, sources)
        while True:
            more = [node.name for node, target in writes if node.name not in needed and target.name in needed]
            if not more:
                break
            needed |= _ancestors(by_name, more, sources)
        nodes = [node for node in body.nodes if node.name in needed]
        for node in nodes:
            for name in called_functions(node) if node.op in LOOPS or node.op in BRANCHES else ():
                if name not in self.functions:
                    whole = self._function(name)
                    self.functions[name] = self._pruned(whole, list(self._writes(whole)), lambda target: True)
        return GraphBody(body.arguments, nodes, body.returns)

    def _extract_backward(self, node: OpNode, body: GraphBody, by_name: Dict[str, OpNode]) -> None:
        """Turn a custom gradient into a function of the upstream gradients and of what it saved.

        The saved tensors become further inputs of the node; its own outputs come last among the arguments.
        """
        backward = node.note["backward"]
        upstream = [name for name in backward["upstream"] if name]
        earlier = set(body.arguments)
        for other in body.nodes[: body.nodes.index(node) + 1]:
            earlier.add(other.name)
        inside = _ancestors(
            by_name,
            [name for name in backward["results"] if name],
            lambda inner: [] if inner.name in upstream else [name for name, _ in inner.inputs if name not in earlier],
        )
        saved: List[Ref] = []
        nodes = []
        for inner in body.nodes:
            if inner.name in inside and inner.name not in upstream:
                saved.extend(ref for ref in inner.inputs if ref[0] in earlier - {node.name} and ref not in saved)
                nodes.append(inner)
        name = "{}/backward#{}".format(node.name, len(self.functions))
        self.functions[name] = GraphBody([], nodes, [result and (result, 0) for result in backward["results"]])
        node.attrs["backward"] = {"name": name, "upstream": backward["upstream"], "saved": saved}
        node.inputs = node.inputs + saved


def _is_pivot(node: Optional[OpNode], by_name: Dict[str, OpNode]) -> bool:
    """Whether waiting for this node puts another inside a TensorFlow 1 loop or branch."""
    if node is None or node.op not in ("Identity", "Merge"):
        return False
    wanted = "Switch" if node.op == "Identity" else "NextIteration"
    return any(name in by_name and by_name[name].op == wanted for name, _ in node.inputs)


def _ancestors(by_name: Dict[str, OpNode], roots: Iterable[str], sources: Callable[[OpNode], List[str]]) -> Set[str]:
    found: Set[str] = set()
    stack = list(roots)
    while stack:
        name = stack.pop()
        if name not in found and name in by_name:
            found.add(name)
            stack.extend(sources(by_name[name]))
    return found
