"""A PyTorch side as the user wrote it: built once, then called through its functions."""

from __future__ import annotations

import contextlib
import copy
import inspect
import random
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.parameter import is_lazy

from portproof.errors import UserError
from portproof.ir.place import Place
from portproof.ir.reference import Weight
from portproof.observe.record import setting
from portproof.observe.record.devices import Following, full_precision
from portproof.project.functions import Functions

Batch = Mapping[str, torch.Tensor]


class Program:
    def __init__(self, functions: Functions, seed: int = 0, target_names: Sequence[str] = ()) -> None:
        self.functions = functions
        self.seed = seed
        self.target_names = tuple(target_names)  # in a batch, but not for the default forward
        self.device = "cpu"
        self.texts: dict[str, np.ndarray] = {}  # the strings that the last forward call returned, by path
        self.is_loaded: Callable[[torch.Tensor], bool] = lambda tensor: False
        self.made_at: Callable[[torch.Tensor], tuple[Place, ...]] = lambda tensor: ()
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.manual_seed(seed)
        with setting.building():
            made = functions.call("build")
        self.model, self.optimizer, self.scheduler = _parts(made, functions.label)
        self.built: dict[str, torch.Tensor] = {}
        self._own: dict[str, torch.Tensor] = {}  # each weight's storage as built, while others are loaded
        self._tensors: dict[str, torch.Tensor] = {}
        self.find_weights()

    def fresh(self) -> Program:
        """Another build, with the same seed."""
        return Program(self.functions, self.seed, self.target_names)

    def find_weights(self) -> bool:
        """List the weights again; true if a call has made new ones."""
        stored = {
            f"{path}.{name}".lstrip("."): tensor
            for path, module in self.model.named_modules()
            for name, tensor in module._buffers.items()
            if tensor is not None and name not in getattr(module, "_non_persistent_buffers_set", ())
        }
        named = {**dict(self.model.named_parameters()), **stored}
        self._tensors = {name: item for name, item in named.items() if not is_lazy(item) and item.is_floating_point()}
        new = [name for name in self._tensors if name not in self.built]
        for name in new:
            self._own[name] = self._tensors[name].data
            self.built[name] = self._own[name].clone() if name in stored else self._own[name]
        return bool(new)

    @property
    def weights(self) -> dict[str, Weight]:
        return {
            name: Weight(name, _owner(name), tuple(tensor.shape), tensor.requires_grad, self.is_loaded(self._own[name]))
            for name, tensor in self._tensors.items()
        }

    @property
    def size(self) -> int:
        return sum(value.numel() for value in self.built.values())

    @property
    def precision(self) -> torch.dtype:
        return coarsest(value.dtype for value in self.built.values())

    def tensor(self, name: str) -> torch.Tensor:
        """The live parameter or buffer; a buffer may have been replaced since the last call."""
        path, _, last = name.rpartition(".")
        module = self.model
        for part in filter(None, path.split(".")):
            # Not getattr: a submodule may have the name of a method, as in self.parameters = nn.ParameterList(...).
            module = module._modules[part]  # type: ignore[assignment]
        found = module._buffers[last] if last in module._buffers else None  # noqa: SIM401 (TorchScript has no get)
        return self._tensors[name] if found is None else found

    def constructed(self, module_name: str) -> tuple[Place, ...]:
        """The lines that made a module, given its name or that of one of its weights."""
        modules = dict(self.model.named_modules())
        while module_name not in modules:
            module_name = module_name.rpartition(".")[0]
        return setting.built_at(modules[module_name])

    def frozen_at(self, name: str) -> tuple[Place, ...]:
        return setting.frozen_at(self.tensor(name))

    def load(self, values: Mapping[str, torch.Tensor]) -> None:
        """Give the model these values. The weights as built stay intact, and `restore` brings them back."""
        for name, value in values.items():
            self.tensor(name).data = torch.empty_like(self._own[name], device=self.device).copy_(value.detach())

    def restore(self) -> None:
        for name, own in self._own.items():
            self.tensor(name).data = own if own is self.built[name] else own.copy_(self.built[name])

    @contextlib.contextmanager
    def on(self, device: str) -> Iterator[None]:
        """Run on a device, at full float32 precision. Afterwards the weights are back on the CPU, as built."""
        # `.to()` leaves plain attributes behind, and a pass may write to them.
        held = [(vars(module), dict(vars(module))) for module in self.model.modules()] if device != "cpu" else []
        try:
            for attributes, own in held:
                attributes.update({key: value.to(device) for key, value in own.items() if type(value) is torch.Tensor})
            with contextlib.ExitStack() as stack:
                if device != "cpu":
                    self.model.to(device)
                    stack.enter_context(full_precision())
                    stack.enter_context(Following(device))
                self.device = device
                yield
        finally:
            for attributes, own in held:
                attributes.update({key: value for key, value in own.items() if type(value) is torch.Tensor})
            if device != "cpu":
                self.model.cpu()
            self.device = "cpu"
            self.restore()

    @contextlib.contextmanager
    def untouched(self) -> Iterator[None]:
        """Afterwards the modules' attributes and buffers, and the random state, are as they were."""
        saved = []
        for module in self.model.modules():
            if isinstance(module, torch.jit.ScriptModule):
                continue
            plain = {key: value for key, value in vars(module).items() if key not in _MODULE_INTERNALS}
            plain = {key: copy.copy(value) if type(value) in (list, dict) else value for key, value in plain.items()}
            saved.append((module, plain, dict(module._buffers)))
        held = [*self.model.buffers(), *(value for _, plain, _ in saved for value in plain.values())]
        tensors = [(item, item.detach().clone()) for item in held if type(item) is torch.Tensor]
        try:
            with torch.random.fork_rng(devices=[]):
                yield
        finally:
            for module, plain, buffers in saved:
                for key in [key for key in vars(module) if key not in plain and key not in _MODULE_INTERNALS]:
                    del vars(module)[key]
                vars(module).update(plain)
                module._buffers.update(buffers)
            for tensor, value in tensors:
                if tensor.shape == value.shape:
                    tensor.data.copy_(value)

    def forward(self, batch: Batch, training: bool = False) -> dict[str, torch.Tensor]:
        """The outputs by path. The user's reset() is the caller's to call."""
        inputs = {name: value for name, value in batch.items() if name not in self.target_names}
        with self._running(training):
            if self.functions.has("forward"):
                result = self.functions.call("forward", {"model": self.model, "training": training}, inputs)
            else:
                with self.functions.running(f"The model of {self.functions.label}"):
                    mode = {"training": training} if _takes_training(self.model) else {}
                    result = self.model(*inputs.values(), **mode)
        found = dict(_by_path(result))
        self.texts = {path: value for path, value in found.items() if isinstance(value, np.ndarray)}
        outputs = {path: value for path, value in found.items() if isinstance(value, torch.Tensor)}
        if not outputs:
            raise UserError(
                f"The model of {self.functions.label} returned {type(result).__name__}, with no tensor in it. "
                "Define forward(model, ...) to return the tensors to compare."
            )
        return outputs

    def losses(self, batch: Batch) -> dict[str, torch.Tensor]:
        """The terms, with "total"."""
        with self._running(True):
            result = self.functions.call("losses", {"model": self.model, "training": True}, batch)
            terms = dict(result) if isinstance(result, Mapping) else {"total": result}
            for name, term in terms.items():
                terms[name] = term = torch.tensor(float(term)) if isinstance(term, int | float) else term
                if not isinstance(term, torch.Tensor) or term.numel() != 1:
                    found = f"has shape {tuple(term.shape)}" if isinstance(term, torch.Tensor) else "is no tensor"
                    raise UserError(
                        f'losses() in {self.functions.label}: the term "{name}" {found}. '
                        "Return one scalar for each term, reduced as in training."
                    )
            if not terms:
                raise UserError(f"losses() in {self.functions.label} returned no term. Return {{name: scalar}}.")
            if "total" not in terms:
                first, *rest = terms.values()
                terms["total"] = sum(rest, first)
        return {str(name): term for name, term in terms.items()}

    def step(self, batch: Batch) -> Any:
        """The user's step(). Load weights first, or it trains those as built."""
        fixed = {"model": self.model, "optimizer": self.optimizer, "scheduler": self.scheduler}
        with self._running(True):
            return self.functions.call("step", fixed, batch)

    def reset(self) -> None:
        if self.functions.has("reset"):
            self.functions.call("reset", {"model": self.model})

    @contextlib.contextmanager
    def _running(self, training: bool) -> Iterator[None]:
        with setting.on_cpu() if self.device == "cpu" else contextlib.nullcontext(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with self.functions.running(f"model.train() in {self.functions.label}"):
                _set_mode(self.model, training)
            yield


_MODULE_INTERNALS = frozenset(vars(nn.Module()))


def _set_mode(module: nn.Module, training: bool) -> None:
    """Research code may have a train() of its own that runs a whole training, which must not be called."""
    if all(map(_train_sets_mode, {type(each) for each in module.modules()})):
        module.train(training)
        return
    module.training = training
    for child in module.children():
        _set_mode(child, training)


def _train_sets_mode(cls: type[nn.Module]) -> bool:
    if cls.train is nn.Module.train:
        return True
    first = next(iter(list(inspect.signature(cls.train).parameters.values())[1:]), None)
    if first is None:
        return False
    is_named = first.name in ("mode", "train", "training", "is_training", "flag")
    return is_named or first.kind is first.VAR_POSITIONAL or isinstance(first.default, bool)


def coarsest(types: Iterable[torch.dtype]) -> torch.dtype:
    """Float32, unless one of these rounds more."""
    return max((torch.float32, *types), key=lambda each: torch.finfo(each).eps)


def each_of(several: Any) -> list[Any]:
    """The optimizers or schedulers in one place of what build() returned."""
    if isinstance(several, Mapping):
        several = list(several.values())
    return [item for item in (several if isinstance(several, list | tuple) else [several]) if item is not None]


def _owner(weight_name: str) -> str:
    return weight_name.rpartition(".")[0] or weight_name


def _parts(made: Any, label: str) -> tuple[nn.Module, Any, Any]:
    model, optimizer, scheduler = (*made, None, None)[:3] if isinstance(made, tuple) and made else (made, None, None)
    if not isinstance(model, nn.Module):
        raise UserError(
            f"build() in {label} returned {type(model).__name__}, not an nn.Module. Return model, (model, optimizer) "
            "or (model, optimizer, scheduler), with several networks in an nn.ModuleDict."
        )
    return model, optimizer, scheduler


def _takes_training(model: nn.Module) -> bool:
    return inspect.ismethod(model.forward) and "training" in inspect.signature(model.forward).parameters


def _by_path(result: Any, path: str = "") -> Iterator[tuple[str, torch.Tensor | np.ndarray]]:
    if isinstance(result, torch.Tensor):
        yield path, result
    elif _is_text(result):
        yield path, np.array(result, dtype=object)
    elif isinstance(result, Mapping | list | tuple):
        for key, item in result.items() if isinstance(result, Mapping) else enumerate(result):
            yield from _by_path(item, f"{path}.{key}".lstrip("."))


def _is_text(result: Any) -> bool:
    if isinstance(result, list | tuple):
        return bool(result) and all(map(_is_text, result))
    return isinstance(result, str) or (isinstance(result, np.ndarray) and result.dtype.kind == "U")
