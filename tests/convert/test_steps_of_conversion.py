"""A wrong conversion is caught, and laid at the step and the node that broke."""

import keras
import numpy as np
import onnx
import pytest
import tensorflow as tf
from convert.onnx_kit import exported, freeze, stirred

from portproof.app.convert.draft import write_verified
from portproof.errors import UserError
from portproof.ledger.ledger import Ledger
from portproof.onnx import exporter, runtime
from portproof.onnx.importer import transcribe
from portproof.onnx.origin import Original
from portproof.onnx.repairs import REPAIRS
from portproof.onnx.steps import WrongConversion
from portproof.project.options import Options

IMAGE = (2, 6, 7, 3)


def upsampler(x):
    with tf.name_scope("before"):
        x = tf.tanh(x)
    with tf.name_scope("up"):
        x = tf.compat.v1.image.resize_bilinear(tf.nn.conv2d(x, tf.ones((1, 1, 3, 2)), 1, "SAME"), (12, 14))
    with tf.name_scope("after"):
        return tf.sin(x)


def test_without_our_repair_a_wrong_resize_is_laid_at_the_import(monkeypatch, tmp_path):
    frozen = freeze(upsampler, IMAGE)
    model = exported(frozen)
    monkeypatch.delitem(REPAIRS, "Resize")
    with pytest.raises(WrongConversion, match=r"The import broke: .* Resize in layer up") as caught:
        write_verified(
            Original(model, frozen.samples, frozen.specs, frozen.framework), tmp_path / "draft", Options(), Ledger()
        )
    assert [wrong.finding().cause for wrong in caught.value.nodes] == ["onnx-import"]
    assert list(tmp_path.iterdir()) == []


def test_a_wrong_node_in_the_onnx_model_is_laid_at_the_export():
    frozen = freeze(upsampler, IMAGE)
    model = exporter.export(frozen)
    next(node for node in model.graph.node if node.op_type == "Tanh").op_type = "Softsign"
    with pytest.raises(WrongConversion, match="The export broke") as caught:
        exporter.check(model, frozen)
    assert caught.value.nodes[0].layer == "before"


def test_a_wrong_export_is_caught_behind_a_uniform_softmax():
    faint = keras.initializers.RandomNormal(stddev=1e-9)
    layers = [keras.layers.Dense(4, "tanh", name="first"), keras.layers.Dense(3, "softmax", kernel_initializer=faint)]
    frozen = freeze(keras.Sequential(layers), (2, 5))
    model = exported(frozen)
    next(node for node in model.graph.node if node.op_type == "Tanh").op_type = "Softsign"
    with pytest.raises(WrongConversion, match="Softsign in layer first"):
        exporter.check(model, frozen)


def test_a_difference_that_neither_step_made_is_called_so(tmp_path):
    frozen = freeze(upsampler, IMAGE)
    model = exported(frozen)
    frozen.samples[1].outputs[""] *= 2
    with pytest.raises(WrongConversion, match="Neither step broke"):
        write_verified(
            Original(model, frozen.samples, frozen.specs, frozen.framework), tmp_path / "draft", Options(), Ledger()
        )
    assert list(tmp_path.iterdir()) == []


def test_an_operation_that_onnx_lacks_is_named_with_its_layer():
    frozen = freeze(keras.Sequential([keras.layers.Lambda(tf.math.lgamma, name="odd")]), (2, 5))
    with pytest.raises(UserError, match="ONNX does not have: Lgamma in layer odd"):
        exporter.export(frozen)


def test_an_operation_that_onnx2torch_lacks_is_named_with_its_layer():
    frozen = freeze(stirred(keras.Sequential([keras.layers.Dense(3, "tanh", name="odd")]), (2, 5)), (2, 5))
    model = exported(frozen)
    next(node for node in model.graph.node if node.op_type == "Tanh").op_type = "Hardmax"
    with pytest.raises(UserError, match="can't convert Hardmax in layer odd"):
        transcribe(model, frozen.samples[0].inputs)


def test_a_shape_that_depends_on_the_data_is_refused_not_fixed():
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]> g (float[2, 6] x, int64[2] s) => (float[?, ?] y) { y = Reshape(x, s) }'
    )
    with pytest.raises(UserError, match="depends on the values of the input"):
        transcribe(model, {"x": np.ones((2, 6), np.float32), "s": np.array([3, 4])})


@pytest.mark.parametrize(
    ("found", "expected", "agrees"),
    [
        ([1 + runtime.TOLERANCE / 2], [1], True),
        ([1 + runtime.TOLERANCE * 2], [1], False),
        ([2e-20], [1e-20], False),
        ([np.nan], [np.nan], False),
        ([1, -np.inf], [1, -np.inf], True),
        ([1, 1], [1], False),
        ([-1, -1e9], [1, -1e9], False),
    ],
)
def test_what_counts_as_agreement(found, expected, agrees):
    assert (runtime.error(np.array(found, float), np.array(expected, float)) <= runtime.TOLERANCE) == agrees
