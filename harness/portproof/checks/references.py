"""The two kinds of reference, behind one face: a trace of TensorFlow, and a PyTorch program."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping
from unittest import mock

import numpy as np
import torch

from portproof.errors import UserError
from portproof.frontends.twin.reference import TracedReference
from portproof.ir.node import Graph
from portproof.ir.reference import Observation, PassName, WeightSet
from portproof.mapping.probe import Givens, probe_value
from portproof.observe.events.build import BuildLog, watching
from portproof.observe.hooks import hook_lines
from portproof.observe.record import draws, setting
from portproof.observe.record.passes import record_program, record_twin, run_pass
from portproof.observe.record.program import Program
from portproof.observe.record.size import within_memory
from portproof.project.project import Project
from portproof_shared.batches import make_batch, padded
from portproof_shared.probes import LEVELS, sample_cells


class TorchReference:
    """An nn.Module as the reference. It needs no worker: it is recorded here, as the port is."""

    trace = None
    gradient_failure = None
    constants: frozenset[str] = frozenset()

    def __init__(self, project: Project, seed: int) -> None:
        if not project.settings.inputs:
            raise UserError("A PyTorch reference does not declare its inputs. Add an [inputs.NAME] table with a shape.")
        self.framework = f"PyTorch {torch.__version__.partition('+')[0]}"
        self.input_names, self.target_names = tuple(project.settings.inputs), tuple(project.settings.targets)
        self.program, _ = build_program(project, "reference", seed, self.target_names)
        has_losses = self.program.functions.has("losses")
        self.losses_source = "function" if has_losses else None
        self.absent: dict[PassName, str] = {}
        self.failed: dict[PassName, str] = {}
        self._batch = make_batch(padded(project.input_specs() + project.target_specs()), seed)
        self._seed = seed
        self._observed = functools.cache(self._run)
        self.graphs: dict[PassName, Graph] = {"eval": self._record("eval")}
        if project.reference.onnx:
            self.absent["train"] = "An ONNX model holds only the evaluation pass."
        for name in () if project.reference.onnx else ("train", "losses")[: 1 + has_losses]:
            try:
                self.graphs[name] = self._record(name)  # type: ignore[index, arg-type]
            except UserError as problem:
                self.failed[name] = str(problem)  # type: ignore[index]
        self.passes = tuple(self.graphs)
        self.weights = self.program.weights
        self.precision = self.program.precision

    def _record(self, name: PassName) -> Graph:
        return record_program(self.program, name, tensors(self._batch), "reference")

    def batch(self, name: PassName) -> dict[str, np.ndarray]:
        return self._batch

    def value(self, name: str, which: WeightSet) -> np.ndarray:
        built = self.program.built[name].detach().float()
        if which not in LEVELS or not (self.weights[name].trainable or "running_" in name):
            return built.clone().numpy()
        is_kernel = built.squeeze().dim() > 1 and name != self._first_kernel
        power = 2 if name.endswith("running_var") else int(not is_kernel)
        return (probe_value(name, built, self._seed) * LEVELS[which] ** power).numpy()

    @functools.cached_property
    def _first_kernel(self) -> str | None:
        read = (item for node in self.graphs["eval"].live for item in node.inputs if item.kind == "weight")
        return next((leaf.name for leaf in read if sum(length > 1 for length in leaf.shape) > 1), None)

    def observed(self, name: PassName, which: WeightSet) -> Observation | None:
        if name not in self.graphs:
            return None
        hooks = any(hook_lines(weight) for weight in self.program.model.parameters())
        return self._observed(name, which, hooks)

    def _run(self, name: PassName, which: WeightSet, has_hooks: bool) -> Observation:
        """`has_hooks` is only part of the key under which the result is kept: a trial may take them off."""
        generator = torch.Generator().manual_seed(self._seed)
        plain = [node for node in self.graphs[name].leaves("draw") if node.value is None]
        drawn = {node.name: draws.sample(node.op, node.shape, generator) for node in plain}
        program = self.program
        try:
            program.load({key: torch.from_numpy(self.value(key, which)) for key in self.weights})
            with program.untouched(), draws.SharedDraws({int(key): value for key, value in drawn.items()}):
                outputs = run_pass(program, name, tensors(self._batch))
                updated = {key: program.tensor(key).clone() for key in self.graphs[name].updated}
                gradients = gradient_values(program, outputs["total"]) if (name, which) == ("losses", "probe") else {}
        finally:
            program.restore()
        sampled = {key: value.flatten()[sample_cells(value.numel())] for key, value in gradients.items()}
        texts = {} if name == "losses" else dict(program.texts)
        return Observation(
            _arrays(outputs), _arrays(drawn), updated=_arrays(updated), gradients=_arrays(sampled), texts=texts
        )


Reference = TracedReference | TorchReference


def build_program(project: Project, side: str, seed: int, target_names: tuple[str, ...]) -> tuple[Program, BuildLog]:
    """Import and build one PyTorch side, with every write to its weights logged."""
    # Otherwise transformers imports TensorFlow here too, which takes longer than all the checks.
    environment = {} if project.reference.live is not None else {"USE_TF": "0"}
    with within_memory(side), watching() as log:
        with mock.patch.dict(os.environ, environment), setting.building():
            functions = getattr(project, side).load()
        program = Program(functions, seed, target_names)
    program.is_loaded = log.loaded
    program.made_at = lambda tensor: next((write.places for write in log.history(tensor)), ())
    return program, log


def gradient_values(program: Program, total: torch.Tensor) -> dict[str, torch.Tensor]:
    """By the user's own backward pass, hooks included. Their .grad is left empty."""
    if not total.requires_grad:
        return {}
    with program.functions.running(f"The backward pass of {program.functions.label}"):
        total.backward()
    found = {name: program.tensor(name).grad for name in program.built if program.tensor(name).is_leaf}
    program.model.zero_grad(set_to_none=True)
    return {name: gradient.to_dense() for name, gradient in found.items() if gradient is not None}


def tensors(arrays: Mapping[str, np.ndarray]) -> dict[str, torch.Tensor]:
    """As PyTorch expects them: indices are int64."""
    made = {name: torch.from_numpy(np.array(array)) for name, array in arrays.items()}
    return {name: tensor.long() if tensor.dtype == torch.int32 else tensor for name, tensor in made.items()}


def _arrays(values: Mapping[str, torch.Tensor]) -> dict[str, np.ndarray]:
    return {
        name: (value.float() if value.is_floating_point() else value).detach().numpy() for name, value in values.items()
    }


class Recordings:
    """The reference's graphs and leaves, each read once."""

    def __init__(self, reference: Reference, seed: int) -> None:
        self._reference = reference
        self._seed = seed
        self._probe: dict[str, torch.Tensor] = {}

    def weight(self, name: str, which: WeightSet = "probe") -> torch.Tensor:
        if which != "probe":
            return torch.from_numpy(self._reference.value(name, which))
        if name not in self._probe:
            self._probe[name] = torch.from_numpy(self._reference.value(name, which)).float()
        return self._probe[name]

    def inputs(self, name: PassName) -> dict[str, torch.Tensor]:
        batch = tensors(self._reference.batch(name))
        return {key: value.float() if value.is_floating_point() else value for key, value in batch.items()}

    def graph(self, name: PassName) -> Graph:
        reference = self._reference
        if isinstance(reference, TorchReference):
            return reference.graphs[name]
        weights = {key: self.weight(key) for key in reference.weights}
        observed = reference.observed(name, "probe") or Observation({})
        return record_twin(lambda *given: reference.run(name, *given), self.inputs(name), weights, observed)

    def givens(self, name: PassName, observed: Observation | None = None, which: WeightSet = "probe") -> Givens:
        """With an observation, the leaves with which the real framework made it."""
        drawn, opaque = (tensors(observed.draws), tensors(observed.opaque)) if observed else ({}, {})
        return Givens(lambda key: self.weight(key, which), self.inputs(name), drawn, opaque, self._seed)
