"""The twin: runs a stored graph with PyTorch calls. Loops unroll, and conditions take their branch."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from portproof.frontends.twin import rules  # noqa: F401  (fills the registry)
from portproof.frontends.twin.call import Call, Unknown, Unsupported, unrecorded
from portproof.frontends.twin.custom_gradient import with_custom_gradient
from portproof.frontends.twin.frames import Frames, Values
from portproof.frontends.twin.registry import RULES
from portproof.frontends.twin.stored import Body, Operation, StoredGraph
from portproof.observe.record import draws
from portproof.observe.record.marks import Marks
from portproof_shared.operations import BRANCHES, DRAWS, LOOPS, NARROW_INTEGERS, ROUTING, WRITES, tap_key

_WIDENED = dict.fromkeys((torch.float16, torch.bfloat16), torch.float32) | dict.fromkeys(
    (torch.uint16, torch.uint32, torch.uint64), torch.int64
)


@dataclass(frozen=True)
class Handle:
    """A variable, not yet read."""

    name: str
    resource: bool  # else one of TensorFlow 1's references, which an Identity reads


class Twin:
    """One run of a graph."""

    def __init__(
        self,
        graph: StoredGraph,
        inputs: Mapping[str, torch.Tensor],
        weights: Mapping[str, torch.Tensor],
        marks: Marks | None,  # None for a backward pass, which nobody records
    ) -> None:
        self._graph = graph
        self._inputs = inputs
        self._weights = weights
        self._marks = marks
        self._state: dict[str, Any] = {}  # variables that are no weights, and weights that were written
        self._executions: Counter[str] = Counter()
        floats = {tensor.dtype for tensor in (*inputs.values(), *weights.values()) if tensor.is_floating_point()}
        self._real = torch.float64 if floats == {torch.float64} else torch.float32

    def run(self) -> tuple[dict[str, torch.Tensor], dict[str, torch.Tensor]]:
        """The outputs by path, and the new values of the weights that the graph writes."""
        results = self._run_body(self._graph.body, {})
        as_tensor = Call(self._graph.body.operations[-1], (), self._real, ()).as_tensor
        outputs = {path: as_tensor(self._read(value)) for path, value in zip(self._graph.paths, results, strict=True)}
        return outputs, {name: as_tensor(value) for name, value in self._state.items() if name in self._weights}

    def _run_body(self, body: Body, values: Values) -> list[Any]:
        def execute(operation: Operation) -> None:
            inputs = [values[name][index] for name, index in operation.inputs]
            results = self._execute(operation, inputs, body)
            values[operation.name] = results if isinstance(results, list) else [results]

        if any(operation.type in ROUTING for operation in body.operations):
            Frames(body.operations, values, execute).run()
        else:
            for operation in body.operations:
                execute(operation)
                for name in body.last_uses.get(operation.name, ()):
                    del values[name]
        return [ref and values[ref[0]][ref[1]] for ref in body.returns]

    def _call(self, function: Mapping[str, str], arguments: Sequence[Any]) -> list[Any]:
        body = self._graph.functions[function["function"]]
        return self._run_body(body, {name: [value] for name, value in zip(body.arguments, arguments, strict=True)})

    def _read(self, value: Any) -> Any:
        if not isinstance(value, Handle):
            return value
        if value.name not in self._state:
            return self._weights[value.name]
        written = self._state[value.name]
        if not isinstance(written, torch.Tensor):
            return written
        # No gradient flows through a write; that of a later read belongs to the variable itself.
        if value.name not in self._graph.trainable:
            return written.detach()
        weight = self._weights[value.name]
        return written.detach() + (weight - weight.detach())

    def _execute(self, operation: Operation, inputs: list[Any], body: Body) -> Any:
        kind, attrs = operation.type, operation.attrs
        if kind == "Const":
            return Unknown(operation) if attrs["value"] is None else attrs["value"]
        if kind == "Input":
            given = self._inputs[attrs["name"]]
            return given.to(_WIDENED[given.dtype]) if given.dtype in _WIDENED else given
        if kind == "Variable":
            if "value" in attrs:
                self._state.setdefault(attrs["name"], Unknown(operation) if attrs["value"] is None else attrs["value"])
            return Handle(attrs["name"], attrs["resource"])
        if kind == "Identity" and isinstance(inputs[0], Handle) and inputs[0].resource:
            return inputs[0]
        if kind in LOOPS:
            while self._call(attrs["cond"], inputs)[0]:
                inputs = self._call(attrs["body"], inputs)
            return inputs
        if kind in BRANCHES:
            return self._call(_branch(operation, inputs[0]), inputs[1:])
        call = Call(operation, [self._read(value) for value in inputs], self._real, body.used)
        if kind in WRITES:
            self._state[inputs[0].name] = self._written(call)
            return inputs[0]
        if "backward" in attrs:
            return self._with_gradient(call)
        return self._compute(call)

    def _compute(self, call: Call) -> Any:
        operation = call.operation
        found = RULES.get(operation.type)
        is_folded = found is not None and not found.direct and all(map(call.is_known, range(len(call.values))))
        if not is_folded:
            self._announce(operation)
        if found is None:
            return self._stored_result(call)
        try:
            if not is_folded:
                return _overflowed(call, found.compute(call))
            with unrecorded():
                results = _overflowed(call, found.compute(replace(call, is_folded=True)))
                return list(map(_on_host, results)) if isinstance(results, list) else _on_host(results)
        except (Unsupported, RuntimeError, IndexError) as problem:
            if operation.tap is not None and self._marks is not None:
                self._announce(operation)
                return self._stored_result(call)
            if isinstance(problem, Unsupported):
                raise
            # As when a stored result's shape depended on a random sample.
            raise Unsupported(operation, str(problem).partition("\n")[0]) from problem

    def _announce(self, operation: Operation) -> None:
        if self._marks is not None:
            self._marks.at(operation.type, operation.layer, operation.place)

    def _written(self, call: Call) -> Any:
        operation, kind = call.operation, WRITES[call.operation.type]
        if kind is None:
            return call.values[1]
        attrs = {**operation.attrs, "by_row": "ScatterNd" not in operation.type}
        return self._compute(replace(call, operation=replace(operation, type=kind, attrs=attrs)))

    def _stored_result(self, call: Call) -> list[Any]:
        """A random sample, or a result that the twin can't compute: what TensorFlow made of it this time."""
        operation = call.operation
        results: list[Any] = [Unknown(operation)] * operation.outputs
        if operation.tap is None or self._marks is None:
            if operation.type in DRAWS:
                raise Unsupported(operation, "its random samples are inside a saved or compiled function, unreadable")
            return results
        count = self._executions[operation.tap]
        self._executions[operation.tap] += 1
        for position in operation.tapped:
            key = tap_key(operation.tap, position, count)
            if operation.type in DRAWS:
                results[position] = _sampled(call, functools.partial(self._marks.draw, key))
            elif call.uses(position):
                inputs = [value for value in call.values if isinstance(value, torch.Tensor)]
                results[position] = self._marks.opaque(key, inputs)
        return results

    def _with_gradient(self, call: Call) -> list[Any]:
        backward = call["backward"]
        own = len(call.values) - len(backward["saved"])

        def forward(values: Sequence[Any]) -> list[Any]:
            results = self._compute(Call(call.operation, values[:own], call.real, call.used))
            return results if isinstance(results, list) else [results]

        def gradients(values: Sequence[Any], results: Sequence[Any], upstream: Sequence[Any]) -> list[Any]:
            known: dict[str, Any] = {call.operation.name: results}
            known.update((name, [value]) for name, value in zip(backward["upstream"], upstream, strict=True) if name)
            for (name, index), value in zip(backward["saved"], values[own:], strict=True):
                known.setdefault(name, {})[index] = value
            # A replay may come long after this run, in another precision.
            floats = {"": next(value for value in upstream if isinstance(value, torch.Tensor))}
            twin = Twin(self._graph, floats, {}, None)
            twin._weights = self._weights
            found = twin._run_body(self._graph.functions[backward["name"]], known)
            as_tensor = Call(call.operation, (), twin._real, ()).as_tensor
            return [None if value is None else as_tensor(value) for value in found]

        self._announce(call.operation)
        return with_custom_gradient(forward, gradients, call.values)


def _branch(operation: Operation, selector: Any) -> Mapping[str, str]:
    if "branches" not in operation.attrs:
        return operation.attrs["then_branch" if bool(selector) else "else_branch"]
    branches = operation.attrs["branches"]
    return branches[int(selector) if 0 <= int(selector) < len(branches) else -1]


def _sampled(call: Call, sample: Callable[[str, Sequence[int]], torch.Tensor]) -> torch.Tensor:
    """Whole numbers and gammas are made from a uniform sample, as the port's are, so that both can share it."""
    kind = DRAWS[call.operation.type]
    if kind == "integer":
        return draws.integers(sample("uniform", call.ints(0)), call.operand(-2), call.operand(-1))
    if kind == "shuffle":
        return call.tensor()[sample("uniform", call.tensor().shape[:1]).argsort()]
    if kind == "gamma":  # the older operation appends alpha's shape to the one that it is given
        alpha = call.tensor(-1)
        shape = [*call.ints(0), *(alpha.shape if call.operation.type == "RandomGamma" else ())]
        return draws.gamma_quantile(sample("uniform", shape), alpha)  # type: ignore[no-any-return]
    if kind == "category":
        logits = call.tensor()
        return draws.categories(sample("uniform", (len(logits), call.integer(1))), logits.softmax(-1))
    return sample(kind, call.ints(0))


def _overflowed(call: Call, result: Any) -> Any:
    """The twin has TensorFlow's narrow integers in 64 bits, so it must wrap them itself."""
    kind = call.get("T") or call.get("DstT")
    if kind not in NARROW_INTEGERS or not isinstance(result, torch.Tensor) or result.dtype != torch.int64:
        return result
    low, high = int(np.iinfo(kind).min), int(np.iinfo(kind).max)
    with unrecorded():
        fits = bool(((result >= low) & (result <= high)).all())
    return result if fits else (result - low) % (high - low + 1) + low if low else result % (high + 1)


def _on_host(result: torch.Tensor | None) -> np.ndarray | None:
    return None if result is None else result.contiguous().resolve_conj().numpy()
