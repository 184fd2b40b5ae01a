"""Finding the port's spiking neurons by what they do, and standing between them and their callers."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from portproof.ir import vocabulary
from portproof.observe import slots
from portproof.observe.record.dispatch import QuickDispatchMode
from portproof.observe.record.program import Batch, Program

_THRESHOLDS = frozenset({"ge", "gt", "le", "lt", "heaviside", "sign"})
_LAYERS = frozenset({"matmul", "convolution", "norm", "pool", "resize", "softmax"})

Fire = Callable[[torch.Tensor], Any]  # runs the neuron's own forward on this input current
# Given the neuron's name, how often it was called before, its input current, and the way to run it: its result.
Around = Callable[[str, int, torch.Tensor, Fire], Any]


class NoNeurons(Exception):
    """No module of the port behaves as a spiking neuron."""


class OtherSteps(Exception):
    """The port does not take the steps that [time] states; no other layout of its inputs would mend that."""


def spikes_in(result: Any) -> torch.Tensor:
    """A neuron that hands its state back returns the spikes first."""
    return result[0] if isinstance(result, list | tuple) else result  # type: ignore[no-any-return]


@contextlib.contextmanager
def _wrapping(modules: Mapping[str, nn.Module], wrapper: Callable[..., Any]) -> Iterator[None]:
    # Hooks would miss a module whose forward() is called directly.
    own = {name: vars(module).get("forward") for name, module in modules.items()}
    for name, module in modules.items():
        vars(module)["forward"] = functools.partial(wrapper, name, module.forward)
    try:
        yield
    finally:
        for name, module in modules.items():
            vars(module).pop("forward")
            vars(module).update({"forward": own[name]} if own[name] else {})


@contextlib.contextmanager
def intercepting(model: nn.Module, names: Iterable[str], around: Around) -> Iterator[None]:
    calls: collections.Counter[str] = collections.Counter()

    def wrapper(name: str, forward: Callable[..., Any], current: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        calls[name] += 1
        return around(name, calls[name] - 1, current, lambda given: forward(given, *args, **kwargs))

    with _wrapping({name: model.get_submodule(name) for name in names}, wrapper):
        yield


@dataclass
class _Behaviour:
    """What one module was seen to do, its children included."""

    calls: int = 0
    thresholds: int = 0
    is_elementwise: bool = True  # no layer or random sample inside, and a result of its input's shape
    has_state: bool = False
    is_handed_state: bool = False
    shape: tuple[int, ...] = ()


@dataclass
class _Watch:
    modules: dict[str, nn.Module]
    seen: dict[str, _Behaviour] = field(default_factory=lambda: collections.defaultdict(_Behaviour))
    running: list[_Behaviour] = field(default_factory=list)

    def call(self, name: str, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        behaviour = self.seen[name]
        before = None if behaviour.calls else slots.snapshot(self.modules[name])
        behaviour.calls += 1
        self.running.append(behaviour)
        try:
            result = forward(*args, **kwargs)
        finally:
            self.running.pop()
        current, spikes = args[0] if args else None, spikes_in(result) if result is not None else None
        if isinstance(current, torch.Tensor) and isinstance(spikes, torch.Tensor) and spikes.shape == current.shape:
            behaviour.shape = tuple(current.shape)
        else:
            behaviour.is_elementwise = False
        behaviour.is_handed_state |= any(isinstance(item, torch.Tensor) for item in (*args[1:], *kwargs.values()))
        if before is not None and behaviour.is_elementwise:
            behaviour.has_state = bool(slots.changed(before, slots.snapshot(self.modules[name])))
        return result


class _Operations(QuickDispatchMode):
    def __init__(self, watch: _Watch) -> None:
        super().__init__()
        self._watch = watch

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        library, _, op = func._schema.name.partition("::")
        is_layer = vocabulary.kind_of(op) in _LAYERS or op.endswith("mm") or "batch_norm" in op
        for behaviour in self._watch.running:
            behaviour.is_elementwise &= not is_layer and torch.Tag.nondeterministic_seeded not in func.tags
            # SpikingJelly fuses a neuron's step into an operation of its own.
            behaviour.thresholds += op.rstrip("_") in _THRESHOLDS or library not in ("aten", "prim", "profiler")
        return func(*args, **(kwargs or {}))


def find_neurons(program: Program, batch: Batch, steps: int, axis: int) -> list[str]:
    """The modules that turn a current into spikes, element by element. Raises if they don't take `steps` steps."""
    modules = {name: module for name, module in program.model.named_modules() if name}
    watch = _Watch(modules)
    with program.untouched(), torch.no_grad(), _wrapping(modules, watch.call), _Operations(watch):
        program.forward({name: value.clone() for name, value in batch.items()})
    samples = len(next(iter(batch.values())))

    def steps_of(seen: _Behaviour) -> int:
        if seen.calls > 1 or not seen.shape:
            return steps if seen.calls % steps == 0 and is_shared else seen.calls
        length = seen.shape[min(axis, len(seen.shape) - 1)]
        is_folded = length % samples == 0 and (length == samples * steps or samples not in seen.shape[1:2])
        return length // samples if is_folded and length != steps and not axis else length

    def is_neuron(seen: _Behaviour) -> bool:
        runs_all_steps = seen.calls == 1 and (seen.thresholds > 1 or steps_of(seen) == steps)
        return (
            seen.is_elementwise and seen.thresholds > 0 and (seen.has_state or seen.is_handed_state or runs_all_steps)
        )

    # A neuron that serves several layers is called more often than the layers are.
    is_shared = any(seen.calls == steps for seen in watch.seen.values())
    found = [name for name, seen in watch.seen.items() if is_neuron(seen)]
    names = _outermost(found, modules, watch.seen)
    taken = sorted({steps_of(watch.seen[name]) for name in names})
    if taken and taken != [steps]:
        wrong = next(name for name in names if steps_of(watch.seen[name]) != steps)
        raise OtherSteps(
            f"[time] in port.toml says steps = {steps}, but the port takes {steps_of(watch.seen[wrong])} "
            f"(at {wrong}). Correct one of them, or set `axis` if time is not the first axis."
        )
    return names


def _outermost(found: list[str], modules: Mapping[str, nn.Module], seen: Mapping[str, _Behaviour]) -> list[str]:
    """A wrapper that only scales a neuron's current and spikes belongs to it."""

    def inside(name: str) -> list[str]:
        return [other for other in found if other.startswith(name + ".")]

    def is_whole(name: str) -> bool:
        held = {id(weight) for other in inside(name) for weight in modules[other].parameters()}
        extra = [weight for weight in modules[name].parameters() if id(weight) not in held and weight.numel() > 1]
        same_pace = all(seen[other].calls >= seen[name].calls for other in inside(name))
        return not inside(name) or (not extra and not seen[name].is_handed_state and same_pace)

    whole = [name for name in found if is_whole(name)]
    return [name for name in whole if not any(name.startswith(other + ".") for other in whole)]


def gain_of(neuron: nn.Module, largest_spike: float) -> float:
    """Output over input, in the long run: 1, unless spikes of 1 stand for a threshold that is not."""
    values = {name: getattr(neuron, name, None) for name in ("v_threshold", "v_th", "vth", "threshold", "thresh")}
    for name, value in values.items():
        if isinstance(value, int | float) or (isinstance(value, torch.Tensor) and value.numel() == 1):
            threshold = float(torch.as_tensor(value).detach())
            # A quantiser's threshold of 4 with 4 levels also has spikes of 1, but they weigh what they should.
            is_binary = largest_spike == 1 and (name.startswith("v") or not threshold.is_integer())
            is_binary |= not largest_spike and type(neuron).__module__.startswith("spikingjelly")
            return 1 / threshold if is_binary and threshold > 0 else 1.0
    return 1.0
