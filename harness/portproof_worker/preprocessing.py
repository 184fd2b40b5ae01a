"""The trace's section on the reference's `preprocess`."""

import functools
from typing import Any, Dict, Mapping

import numpy as np
import tensorflow as tf

from portproof_shared.calling import Functions
from portproof_shared.errors import UserError
from portproof_shared.survey import Unusable, as_numbers, chosen_samples, in_mode, make_plan, survey
from portproof_shared.tracefile import TraceWriter


def record(side: Any, job: Mapping[str, Any], writer: TraceWriter) -> None:
    if not side.functions.has("preprocess"):
        writer.put("preprocessing", {"defined": False})
        return
    samples = chosen_samples(job["samples"])

    def surveyed(training: bool) -> Dict[str, Any]:
        run = functools.partial(_preprocess, in_mode(side.functions, training))
        plan = make_plan(run, samples, side.batch()[side.input_specs[0]["name"]].shape)
        found = survey(run, samples, plan)
        for part, arrays in (("outputs", found.outputs), ("draws", found.draws)):
            for index, array in enumerate(arrays.values()):
                writer.add_array("preprocessing/{}{}/{}".format("training/" * training, part, index), array)
        failures = list(found.failures.items())
        return {"plan": plan, "outputs": list(found.outputs), "draws": list(found.draws), "failures": failures}

    section = dict(surveyed(False), defined=True, samples=samples)
    if side.functions.takes("preprocess", "training"):
        section["training"] = surveyed(True)
    writer.put("preprocessing", section)


def _preprocess(functions: Functions, path: str) -> np.ndarray:
    try:
        result = functions.call("preprocess", {"path": path})
        if tf.executing_eagerly() or not hasattr(result, "graph"):
            return as_numbers(result)
        with functions.running("preprocess() in " + functions.label):
            with getattr(tf.compat, "v1", tf).Session(graph=result.graph) as session:
                result = session.run(result)
        return as_numbers(result)
    except UserError as error:
        raise Unusable(str(error)) from error
