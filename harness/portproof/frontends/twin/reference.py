"""A TensorFlow reference, as its trace holds it: what it computed, and a twin that computes the same."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch

from portproof.errors import UserError
from portproof.frontends.reference import Reference
from portproof.frontends.trace.file import Trace
from portproof.frontends.twin.idioms import tidy
from portproof.frontends.twin.interpreter import Twin
from portproof.frontends.twin.stored import StoredGraph, read_graph
from portproof.ir.node import Graph
from portproof.ir.reference import Observation, PassName, Weight, WeightSet
from portproof.observe.record.marks import Marks
from portproof.observe.record.passes import record_twin
from portproof_shared.batches import make_batch, other_batches
from portproof_shared.behaviour import Arrays, Behaviour
from portproof_shared.lazy import Lazy
from portproof_shared.probes import LEVELS, probe_weights, unabridged
from portproof_shared.survey import Plan, Survey


class TracedReference(Reference):
    trace: Trace

    def __init__(self, trace: Trace) -> None:
        model = trace.section("model")
        self.trace = trace
        self.framework = model["framework"]
        self.input_names = tuple(spec["name"] for spec in model["inputs"])
        self.target_names = tuple(spec["name"] for spec in model["targets"])
        self.weights = {
            entry["name"]: Weight(
                entry["name"],
                entry["layer"],
                tuple(entry["shape"]),
                entry["trainable"],
                entry["loaded"],
                restored=trace.has_array("initial/" + entry["name"]),
            )
            for entry in model["weights"]
        }
        self.constants = frozenset(model["constants"])
        self.passes = tuple(model["passes"])
        self.absent = model["absent"]
        self.failed = model["failed"]
        self.losses_source = model["losses_source"]
        self.gradient_failure = model["gradient_failure"]
        self._specs = model["inputs"] + model["targets"]
        self._seed = model["seed"]
        recipes = {entry["name"]: entry["probe"] for entry in model["weights"]}
        shapes = {name: weight.shape for name, weight in self.weights.items()}
        self._probes = {which: probe_weights(recipes, shapes, self._seed, which) for which in LEVELS}
        self._doubles = {entry["name"] for entry in model["weights"] if entry["double"]}
        self._index = 0  # of the batch
        self._graphs: dict[PassName, StoredGraph] = {}

    @cached_property
    def precision(self) -> torch.dtype:
        """The coarsest type in which TensorFlow computed; the twin keeps to float32."""
        graph = self.trace.section("graph/eval")
        nodes = [node for body in (graph["body"], *graph["functions"].values()) for node in body["nodes"]]
        types = [node.get("attrs", {}).get(key) for node in nodes for key in ("DstT", "dtype")]
        return torch.bfloat16 if "bfloat16" in types else torch.float16 if "float16" in types else torch.float32

    def value(self, name: str, which: WeightSet) -> np.ndarray:
        """A new array each time. A frozen table, a constant or a state has the same value in both sets."""
        if which == "initial" and self.weights[name].restored:
            return unabridged(self.trace.array("initial/" + name), self.weights[name].shape)
        if which == "known":
            return self.trace.known("built/" + name)
        if name not in self._probes.get(which, ()):
            return self.trace.array("built/" + name)
        return self._probes[which][name].astype(np.float64 if name in self._doubles else np.float32, copy=False)

    def batch(self, name: PassName) -> dict[str, np.ndarray]:
        """The inputs and the targets, in the reference's layout."""
        shapes = self.trace.section("shapes/" + name)
        specs = [dict(spec, shape=shapes[spec["name"]]) for spec in self._specs if not spec.get("file")]
        drawn = make_batch(specs, self._seed, self._index)
        names = self.input_names + self.target_names
        return {key: drawn[key] if key in drawn else self.trace.array("batch/" + key) for key in names}

    def observed(self, name: PassName, which: WeightSet) -> Observation | None:
        prefix = f"observed/{name}/{which}" + f".{self._index}" * bool(self._index)
        groups = self.trace.section(prefix)
        if groups is None:
            return None

        def arrays(group: str) -> Mapping[str, np.ndarray]:
            return Lazy(groups[group], lambda key: self.trace.array(f"{prefix}/{group}/{key}"))

        texts = {
            path: np.array(text, dtype=object) for path, text in (self.trace.section(f"{prefix}/texts") or {}).items()
        }
        return Observation(**{group: arrays(group) for group in groups}, texts=texts)

    def run(
        self, name: PassName, inputs: Mapping[str, torch.Tensor], weights: Mapping[str, torch.Tensor], marks: Marks
    ) -> tuple[dict[str, torch.Tensor], dict[str, torch.Tensor]]:
        """The outputs by path, and the weights that the pass writes. In float64 if all that it is given is."""
        if name not in self._graphs:
            tidied = functools.partial(tidy, is_tensorflow_1=self.framework.startswith("TensorFlow 1."))
            self._graphs[name] = read_graph(self.trace.section("graph/" + name), self.trace.array, tidied)
        return Twin(self._graphs[name], inputs, weights, marks).run()

    def graph(self, name: PassName, weight: Callable[[str], torch.Tensor]) -> Graph:
        weights, observed = {key: weight(key) for key in self.weights}, self.observed(name, "probe")
        return record_twin(functools.partial(self.run, name), self.inputs(name), weights, observed or Observation({}))

    def on_other_batches(self) -> Iterator[Reference]:
        for index in other_batches(self._specs):
            other = copy.copy(self)
            other._index = index
            if other.observed("losses", "probe"):
                yield other

    def _section(self, name: str) -> dict[str, Any]:
        section = self.trace.section(name) or {"failure": "The trace was recorded without this check."}
        if "failure" in section:
            raise UserError(section["failure"])
        return section

    def behaviour(self, batch: Arrays, which: WeightSet) -> Behaviour:
        section = self._section("state")
        history = [
            {path: self.trace.array(f"state/{index}/{path}") for path in paths}
            for index, paths in enumerate(section["history"])
        ]
        return Behaviour(history, section["mixes"], section["takes_one"])

    def preprocess_modes(self) -> tuple[bool, ...]:
        section = self._section("preprocessing")
        return (False, True)[: bool(section["defined"]) and 1 + ("training" in section)]

    def survey(self, training: bool) -> tuple[list[str], Plan, Survey]:
        whole = self._section("preprocessing")
        section, prefix = (whole["training"], "preprocessing/training") if training else (whole, "preprocessing")
        sizes, sample_sizes, grey = section["plan"]
        outputs, draws = (
            {name: self.trace.array(f"{prefix}/{part}/{index}") for index, name in enumerate(section[part])}
            for part in ("outputs", "draws")
        )
        plan = Plan([(rows, columns) for rows, columns in sizes], sample_sizes, grey)
        return whole["samples"], plan, Survey(outputs, dict(section["failures"]), draws)
