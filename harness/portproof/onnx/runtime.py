"""onnxruntime is the third opinion: it runs the ONNX model with neither TensorFlow's code nor PyTorch's."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np
import onnx
import onnxruntime

from portproof.errors import UserError
from portproof.ledger.distance import distance

Arrays = Mapping[str, np.ndarray]

# A correct ResNet50 is off by 2e-5 end to end; the mildest wrong conversion that we know, a bicubic resize, by 1e-2.
TOLERANCE = 1e-4
_ULP = float(np.finfo(np.float32).eps)
_DRIFT_MARGIN = 20


class Runtime:
    def __init__(self, model: onnx.ModelProto, every_value: bool = False) -> None:
        """With `every_value`, a run also gives what each node computed."""
        declared = len(model.graph.output)
        if every_value:
            known = {output.name for output in model.graph.output}
            names = [name for node in model.graph.node for name in node.output if name and name not in known]
            model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = 4
        try:
            self._session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        except Exception as error:  # its exceptions share no base
            raise UserError(f"onnxruntime can't load the ONNX model: {error}") from error
        finally:
            del model.graph.output[declared:]

    def run(self, inputs: Arrays) -> dict[str, np.ndarray]:
        names = [output.name for output in self._session.get_outputs()]
        try:
            values = self._session.run(names, {item.name: inputs[item.name] for item in self._session.get_inputs()})
        except Exception as error:
            raise UserError(f"onnxruntime can't run the ONNX model on these inputs: {error}") from error
        return {name: value for name, value in zip(names, values, strict=True) if isinstance(value, np.ndarray)}

    def tolerance(self, inputs: Arrays) -> float:
        """Wider for a model that magnifies rounding: as far as its outputs move when its inputs move by an ulp."""
        nudged = {name: np.nextafter(x, np.inf) if x.dtype.kind == "f" else x for name, x in inputs.items()}
        drift = largest_error(self.run(nudged), self.run(inputs))
        return min(max(TOLERANCE, _DRIFT_MARGIN * drift), 10 * TOLERANCE)


def error(found: np.ndarray, expected: np.ndarray, scale: float = 0.0) -> float:
    """The ledger's distance, where a NaN equals nothing. Rounding in terms of size `scale` is no error."""
    measured = distance(found, expected, scale * 10 * _ULP / TOLERANCE)
    return math.inf if math.isnan(measured) else measured


def largest_error(found: Arrays, expected: Arrays) -> float:
    return max(error(found[name], value) if name in found else math.inf for name, value in expected.items())
