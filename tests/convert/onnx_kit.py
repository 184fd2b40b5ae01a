"""The ONNX route in one process, for tests that can afford only one import of TensorFlow."""

import io
from pathlib import Path

import numpy as np
import onnx
import torch

from portproof.frontends.trace.file import Trace
from portproof.frontends.trace.job import make_job
from portproof.onnx import exporter, runtime
from portproof.onnx.frozen import Frozen
from portproof.onnx.importer import transcribe
from portproof.project.options import Options
from portproof.project.project import Project
from portproof_shared.tracefile import TraceWriter
from portproof_worker import main


def freeze(model, inputs) -> Frozen:
    project = Project.from_objects(model, torch.nn.Identity(), inputs)
    writer = TraceWriter(stream := io.BytesIO())
    main.freeze(project.reference.load(), make_job(project, Options()), writer)
    writer.finish()
    return Frozen.of(Trace(stream, Path.cwd()))


def exported(frozen: Frozen) -> onnx.ModelProto:
    model = exporter.export(frozen)
    exporter.check(model, frozen)
    return model


def drafted(model, inputs) -> tuple[str, float]:
    """The draft's source, and its largest error against TensorFlow, at two batch sizes."""
    frozen = freeze(model, inputs)
    listing = transcribe(exported(frozen), frozen.samples[0].inputs)
    assert listing.open_batch and len(frozen.samples) == 3
    names = {"torch": torch, "nn": torch.nn, "F": torch.nn.functional}
    exec(source := listing.source("Draft"), names)
    draft = names["Draft"]().eval()
    draft.load_state_dict(listing.weights())
    with torch.no_grad():
        found = [draft(*map(torch.tensor, sample.inputs.values())).numpy() for sample in frozen.samples]
    return source, max(runtime.error(y, sample.outputs[""]) for y, sample in zip(found, frozen.samples, strict=True))


def stirred(model, shape, dtype="float32"):
    """Built, and with no weight left at zero or one."""
    model(np.zeros(shape, dtype))
    random = np.random.default_rng(0)
    model.set_weights(
        [value + random.uniform(0.05, 0.3, value.shape) / np.sqrt(len(value)) for value in model.get_weights()]
    )
    return model
