"""Turning ATen calls into nodes, without writes and in normal form."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch

from portproof.ir import normal_form, vocabulary
from portproof.ir.node import Graph, Kind, Node, Origin, Side, ancestry
from portproof.ir.place import Place
from portproof.observe.record.bindings import Bindings, StorageView
from portproof.observe.record.dispatch import written_arguments
from portproof.observe.record.places import MAX_PLACES
from portproof_shared.memory import Room

aten = torch.ops.aten
_COPIES = frozenset({"clone", "alias", "lift_fresh", "lift_fresh_copy", "_reshape_alias_copy", "resolve_conj"})
# A graph holds a sparse tensor as the dense one that it stands for.
_SPARSITY = frozenset({"_to_sparse", "_to_sparse_csr", "_to_sparse_csc", "_to_dense", "_coalesce"})
_SHAPE_ONLY = ("empty_like", "zeros_like", "ones_like", "full_like", "new_", "zero")
_IN_PLACE_VIEWS = frozenset({"squeeze", "unsqueeze", "t", "transpose", "as_strided", "detach"})
_BATCH_NORMS = frozenset({"native_batch_norm", "_native_batch_norm_legit", "cudnn_batch_norm"})
_PLACEMENT = frozenset({"device", "pin_memory", "layout", "memory_format", "non_blocking", "out"})


class GraphBuilder:
    def __init__(self, side: Side, keeps_data: bool = True) -> None:
        self.side = side
        self.origin = Origin()
        self.bindings = Bindings(self._merge, keeps_data)
        self.escapes: list[Origin] = []
        self.built_at: Callable[[torch.Tensor], tuple[Place, ...]] = lambda tensor: ()  # for those made by build()
        self._nodes: list[Node] = []
        self._taken_out: list[tuple[torch.Tensor, Node]] = []  # inputs that left PyTorch, and may come back
        self._made_at: dict[int, tuple[torch.Tensor, Origin]] = {}
        self._room, self._weights, self._values = Room(), 0, 0

    def add(self, op: str, like: torch.Tensor, kind: Kind | None = None, **fields: Any) -> Node:
        fields = {"origin": self.origin, "tracked": torch.is_grad_enabled(), **fields}
        kind = kind or vocabulary.kind_of(op, fields.get("function"))
        return self._keep(Node(self.side, op, kind, tuple(like.shape), like.is_floating_point(), **fields))

    def _keep(self, node: Node) -> Node:
        if (rewritten := normal_form.rule.apply(node, self._keep)) is not None:
            return rewritten
        node = replace(node, index=len(self._nodes))
        self._nodes.append(node)
        _ = node.leaf_kinds  # cached in order, so that a deep graph needs no deep recursion
        if node.kind == "weight":
            self._weights += node.size
        elif node.kind != "move":  # nearly all of which are views
            self._values += node.size
            self._room.require_values(self.side, self._weights, self._values)
        return node

    def call(self, op: str, function: Callable[..., Any], like: torch.Tensor, /, **arguments: Any) -> Node:
        return self.add(op, like, function=function, arguments=self.nodes_for(arguments))

    def node(self, tensor: torch.Tensor) -> Node:
        node = self.bindings.node(tensor) or self._constant(tensor)
        # Autograd keeps a result detached, and joins it up again for a backward pass that is itself differentiated.
        while node.op == "detach" and tensor.grad_fn is not None:
            node = node.inputs[0]
        return node

    def nodes_for(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        def convert(item: Any) -> Any:
            if isinstance(item, torch.Tensor):
                return self.node(item)
            return [convert(each) for each in item] if isinstance(item, list | tuple) else item

        return {name: convert(item) for name, item in arguments.items() if name not in _PLACEMENT}

    def is_live(self, arguments: Mapping[str, Any]) -> bool:
        return any(
            isinstance(item, torch.Tensor) and self.bindings.node(item) is not None
            for argument in arguments.values()
            for item in (argument if isinstance(argument, list | tuple) else (argument,))
        )

    def run(self, function: Any, arguments: dict[str, Any], execute: Callable[[], Any]) -> Any:
        """Execute one ATen call and record it."""
        op = function._schema.name.split("::")[1]
        written = [arguments[name] for name in written_arguments(function) if name in arguments]
        op = op.strip("_") if op.startswith("__") else op.removesuffix("_")
        if op == "lift_fresh" and self._comes_back(arguments["self"]):
            return execute()
        is_constant = not self.is_live(arguments) or op.startswith(_SHAPE_ONLY)
        if is_constant or (op == "fill" and not self.is_live({"value": arguments["value"]})):
            return self._run_constant(function, execute, written, arguments)
        nodes = self.nodes_for(arguments)
        before = StorageView.of(arguments["self"]) if op == "as_strided" else None
        result = execute()
        if op == "_local_scalar_dense":
            self.note_escape(arguments["self"])
        elif op in _BATCH_NORMS:
            self._batch_norm(arguments, nodes, result[0])
        elif op == "_pack_padded_sequence":
            self.bind_results(op, function, nodes, result[:1])  # the batch sizes follow from the lengths alone
        elif isinstance(result, torch.Tensor):
            node = self._single(op, _pure(function) if written else function, nodes, result, before)
            if written and not torch.is_grad_enabled() and result.grad_fn is not None and op not in _IN_PLACE_VIEWS:
                given = {"self": nodes["self"], "value": node}
                node = self.add("unseen_write", result, function=vocabulary.unseen_write, arguments=given, tracked=True)
            (self.bindings.write if written and op not in _IN_PLACE_VIEWS else self.bindings.bind)(result, node)
        elif isinstance(result, list | tuple):
            self.bind_results(op, function, nodes, result)
        return result

    def bind_results(self, op: str, function: Any, nodes: dict[str, Any], result: Any, **fields: Any) -> None:
        several = isinstance(result, list | tuple)
        for position, tensor in enumerate(result if several else [result]):
            if isinstance(tensor, torch.Tensor):
                which = position if several else None
                self.bindings.bind(
                    tensor, self.add(op, tensor, function=function, arguments=nodes, result=which, **fields)
                )

    def note_escape(self, tensor: torch.Tensor) -> None:
        node = self.bindings.node(tensor)
        # Every probe has the same inputs, so only what depends on a weight can go stale.
        if node is not None and ancestry([node], lambda item: item.kind == "weight")[1]:
            self.escapes.append(self.origin)
        elif node is not None and node.size > 1:
            is_drawn = bool(ancestry([node], lambda item: item.kind == "draw")[1])
            self._taken_out += [] if is_drawn else [(tensor, node)]

    def _comes_back(self, tensor: torch.Tensor) -> bool:
        """As in torch.LongTensor(ids.numpy()). As a constant, it would cut the network off from its inputs."""
        for source, node in reversed(self._taken_out):
            if source.is_floating_point() == tensor.is_floating_point() and torch.equal(source.to(tensor), tensor):
                self.bindings.bind(tensor, self._as_type(node, tensor))
                return True
        return False

    def finish(self, outputs: dict[str, Node], updated: dict[str, Node]) -> Graph:
        needed = set(ancestry([*outputs.values(), *updated.values()])[0])
        nodes = [node for node in self._nodes if node in needed]
        live = set(ancestry(outputs.values())[0])
        idle = {node for node in self._nodes if node.kind == "weight" and node not in live and node.name not in updated}
        discarded = []
        for node in self._nodes if idle else ():
            if node.is_float and node.op != "running_statistic" and not idle.isdisjoint(node.inputs):
                idle.add(node)
                discarded.append(node)
        return Graph(nodes, outputs, updated, tuple(self.escapes), tuple(discarded))

    def so_far(self) -> Graph:
        """Of a pass that raised: all that it had computed, and no outputs."""
        made = tuple(node for node in self._nodes if not node.is_leaf)
        return Graph(sorted(ancestry(made)[0], key=lambda node: node.index), {}, {}, also_live=made)

    def _run_constant(
        self, function: Any, execute: Callable[[], Any], written: list[Any], arguments: Mapping[str, Any]
    ) -> Any:
        result = execute()
        for tensor in written:
            if isinstance(tensor, torch.Tensor) and (self.bindings.node(tensor) or self.bindings.was_written(tensor)):
                self.bindings.write(tensor, self._constant(tensor))
        if isinstance(result, torch.Tensor) and (self.bindings.keeps_data or result.numel() == 1):
            self._made_at.setdefault(
                id(result), (result, replace(self.origin, made_at=self._lines(function, arguments)))
            )
        return result

    def _lines(self, function: Any, arguments: Mapping[str, Any]) -> tuple[Place, ...]:
        """Where a constant's values come from: the lines on which numbers went into it, the latest first."""
        given = [each for item in arguments.values() for each in (item if isinstance(item, list) else [item])]
        origins = [self._origin_of(item) for item in given if isinstance(item, torch.Tensor)]
        sources = [origin.made_at for origin in sorted(origins, key=lambda origin: -origin.number)]
        inherited = [place for row in itertools.zip_longest(*sources) for place in row if place]
        numbers = [item for name, item in arguments.items() if name != "alpha" and isinstance(item, int | float)]
        is_setting = numbers and (torch.Tag.pointwise in function.tags or "diagonal" in arguments)
        own = self.origin.places[:1] if is_setting else ()
        return tuple(dict.fromkeys([*own, *inherited]))[:MAX_PLACES] if inherited else self.origin.places

    def _origin_of(self, constant: torch.Tensor) -> Origin:
        known = self._made_at.get(id(constant))
        return known[1] if known else replace(self.origin, made_at=self.built_at(constant))

    def _constant(self, tensor: torch.Tensor) -> Node:
        origin = self._origin_of(tensor)
        # Forward-mode differentiation has zeros that hold no data.
        is_blank = tensor.is_meta or tensor._is_zerotensor()
        value = torch.zeros(tensor.shape, dtype=tensor.dtype) if is_blank else tensor.detach()
        value = value.to("cpu", copy=True).to_dense()
        if not self.bindings.keeps_data and not value.any():
            value = value.new_zeros(()).expand(value.shape)  # a loop may make new zeros at every step
        return self.add("constant", tensor, "constant", value=value, origin=origin)

    def _merge(self, tensor: torch.Tensor, old: Node | None, source: Node, elements: torch.Tensor) -> Node:
        def made(function: Any, **arguments: Any) -> Node:
            op, nodes = function.__name__.partition(".")[0], self.nodes_for(arguments)
            return self.add(op, tensor, function=function, arguments=nodes, origin=source.origin, tracked=True)

        if not bool((elements >= 0).all()):
            return made(
                vocabulary.overwrite_elements, self=old or self._constant(tensor), source=source, elements=elements
            )
        if torch.equal(elements.flatten(), torch.arange(source.size)):
            return made(aten.reshape.default, self=source, shape=list(tensor.shape))
        return made(vocabulary.take_elements, self=source, elements=elements)

    def _single(
        self, op: str, function: Any, nodes: dict[str, Any], result: torch.Tensor, before: StorageView | None
    ) -> Node:
        source: Any = nodes.get("self")
        if op in _COPIES or op in _SPARSITY or op == "_to_copy":
            return self._as_type(source, result)
        if op in ("_values", "values", "_indices", "indices"):
            self.escapes.append(self.origin)  # the dense form does not say which elements are stored
            return self._constant(result)
        if op == "copy":
            copied = self._as_type(nodes["src"], result)
            if copied.shape == tuple(result.shape):
                return copied
            return self.call("expand", aten.expand.default, result, self=copied, size=list(result.shape))
        if before is not None:
            return self._merge(result, None, source, StorageView.of(result).elements_in(before))
        return self.add(op, result, function=function, arguments=nodes)

    def _as_type(self, source: Any, result: torch.Tensor) -> Node:
        if not (source.is_float and result.is_floating_point()):
            return self.call("cast", vocabulary.cast, result, self=source, dtype=result.dtype)
        # A replay keeps one precision throughout, so a copy or a cast between floats changes nothing.
        return source if torch.is_grad_enabled() else self.call("detach", aten.detach.default, result, self=source)

    def _batch_norm(self, arguments: dict[str, Any], nodes: dict[str, Any], result: torch.Tensor) -> None:
        training = nodes["training"]
        stored = {key: None if training else nodes.get(key) for key in ("running_mean", "running_var")}
        own = {key: nodes[key] for key in ("input", "weight", "bias")}
        eps = nodes.get("eps", nodes.get("epsilon"))
        node = self.call("batch_norm", vocabulary.batch_norm, result, **own, **stored, training=training, eps=eps)
        self.bindings.bind(result, node)
        momentum = nodes.get("momentum", nodes.get("exponential_average_factor"))
        for key in stored:
            if training and nodes.get(key) is not None:
                given = {
                    "input": own["input"],
                    "old": nodes[key],
                    "momentum": momentum,
                    "variance": key == "running_var",
                }
                update = self.call("running_statistic", vocabulary.running_statistic, arguments[key], **given)
                self.bindings.write(arguments[key], update)


@functools.cache
def _pure(function: Any) -> Callable[..., Any]:
    """The form of a writing operation that returns its result instead."""
    name, overload = function._schema.name.split("::")[1], function._schema.overload_name
    if written_arguments(function) == ("out",):
        return getattr(aten, name)
    plain = getattr(getattr(aten, name.removesuffix("_"), None), overload or "default", None)
    if plain is not None and not written_arguments(plain):
        return plain

    def on_a_copy(**arguments: Any) -> Any:
        return function(**{**arguments, **{key: arguments[key].clone() for key in written_arguments(function)}})

    return on_a_copy
