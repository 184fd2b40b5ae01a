"""PyTorch code as a side: building it, and taking it for a reference."""

from __future__ import annotations

import copy
import functools
import os
from collections.abc import Callable, Iterator, Mapping
from unittest import mock

import numpy as np
import torch

from portproof.errors import UserError
from portproof.frontends.probe_values import probe_value
from portproof.frontends.reference import Reference, tensors
from portproof.ir.node import Graph
from portproof.ir.reference import Observation, PassName, WeightSet
from portproof.observe import preprocess
from portproof.observe.calls import Runner
from portproof.observe.events.build import BuildLog, watching
from portproof.observe.hooks import hook_lines
from portproof.observe.record import draws, setting
from portproof.observe.record.passes import record_program, run_pass
from portproof.observe.record.program import Program
from portproof.observe.record.size import within_memory
from portproof.project.project import Project
from portproof_shared.batches import make_batch, other_batches, padded
from portproof_shared.behaviour import Arrays, Behaviour, observe
from portproof_shared.probes import LEVELS, sample_elements
from portproof_shared.survey import Plan, Survey, chosen_samples, in_mode, make_plan, survey


class TorchReference(Reference):
    """An nn.Module as the reference. It needs no worker: it is recorded here, as the port is."""

    channels_first = True
    program: Program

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
        self._project, self._seed = project, seed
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

    @property
    def precision(self) -> torch.dtype:
        return self.program.precision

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
        sampled = {key: value.flatten()[sample_elements(value.numel())] for key, value in gradients.items()}
        texts = {} if name == "losses" else dict(program.texts)
        return Observation(
            _arrays(outputs), _arrays(drawn), updated=_arrays(updated), gradients=_arrays(sampled), texts=texts
        )

    def graph(self, name: PassName, weight: Callable[[str], torch.Tensor]) -> Graph:
        return self.graphs[name]

    def on_other_batches(self) -> Iterator[Reference]:
        specs = padded(self._project.input_specs() + self._project.target_specs())
        for index in other_batches(specs):
            other = copy.copy(self)
            other._batch = self._batch | make_batch([spec for spec in specs if not spec.get("file")], self._seed, index)
            other._observed = functools.cache(other._run)
            try:
                other.graphs = {"losses": other._record("losses")}
            except UserError:
                continue
            yield other

    def behaviour(self, batch: Arrays, which: WeightSet) -> Behaviour:
        self.program.load({name: torch.as_tensor(self.value(name, which)) for name in self.weights})
        try:
            return observe(Runner(self.program, tensors).calls, batch)
        finally:
            self.program.restore()

    def preprocess_modes(self) -> tuple[bool, ...]:
        functions = self.program.functions
        return (False, True)[: functions.has("preprocess") and 1 + functions.takes("preprocess", "training")]

    def survey(self, training: bool) -> tuple[list[str], Plan, Survey]:
        run = functools.partial(preprocess.run, in_mode(self.program.functions, training))
        samples = chosen_samples([str(path) for path in self._project.sample_files()])
        plan = make_plan(run, samples, self._batch[self.input_names[0]].shape)
        return samples, plan, survey(run, samples, plan)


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


def _arrays(values: Mapping[str, torch.Tensor]) -> dict[str, np.ndarray]:
    return {
        name: (value.float() if value.is_floating_point() else value).detach().numpy() for name, value in values.items()
    }
