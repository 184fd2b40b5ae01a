"""Each case on which tf2onnx or onnx2torch raises, writes an invalid model, or is silently wrong."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from convert.onnx_kit import drafted, stirred

v1 = tf.compat.v1
slow = pytest.mark.slow
IMAGE, SEQUENCE = (2, 6, 7, 4), (2, 5, 3)
TOKENS = np.array([[3, 1, 4, 1, 5], [2, 6, 0, 0, 0]], np.int32)
KERNEL = np.random.default_rng(0).normal(size=(3, 3, 4, 4)).astype(np.float32)

FUNCTIONS = {
    "exact GELU": (lambda x: tf.nn.gelu(x), "erf"),
    "TF1 bilinear": (lambda x: v1.image.resize_bilinear(x, (12, 10)), "align_corners=True"),
    "TF1 bilinear, aligned": (lambda x: v1.image.resize_bilinear(x, (9, 10), align_corners=True), "align_corners"),
    "TF1 nearest": (lambda x: v1.image.resize_nearest_neighbor(x, (9, 10)), "'nearest'|interpolate"),
    "TF2 bilinear": (lambda x: tf.image.resize(x, (9, 5)), "'bilinear'"),
    "TF2 nearest": (lambda x: tf.image.resize(x, (9, 5), "nearest"), "interpolate|@"),
    "TF2 bicubic": (lambda x: tf.image.resize(x, (12, 14), "bicubic"), "bicubic"),
    "depth to space": (lambda x: tf.nn.depth_to_space(tf.tile(x, (1, 1, 1, 2)) * tf.range(8.0), 2), "pixel_shuffle"),
    "space to depth": (lambda x: tf.nn.space_to_depth(x[:, :, :6], 2), "pixel_unshuffle"),
    "SAME average": (lambda x: tf.nn.avg_pool2d(x, 3, 2, "SAME"), "avg_pool2d"),
    "SAME maximum": (lambda x: tf.nn.max_pool2d(x - 3, 3, 2, "SAME"), "-inf"),
    "reflection": (lambda x: tf.pad(x, ((0, 0), (1, 2), (2, 1), (0, 0)), "REFLECT"), "reflect"),
    "SAME convolution": (lambda x: tf.nn.conv2d(x, KERNEL, 2, "SAME"), "nn.Conv2d"),
}


QUICK = ("exact GELU", "TF1 bilinear", "TF2 nearest", "TF2 bicubic", "depth to space", "SAME average")


@pytest.mark.parametrize("name", [name if name in QUICK else pytest.param(name, marks=slow) for name in FUNCTIONS])
def test_an_operation(name):
    function, spelling = FUNCTIONS[name]
    source, error = drafted(function, IMAGE)
    assert error < 1e-5
    assert any(word in source for word in spelling.split("|")), source


LAYERS = [
    pytest.param(lambda L: [L.Conv2DTranspose(3, 3, 2, "same")], IMAGE, "ConvTranspose2d", id="transposed, k=3"),
    pytest.param(
        lambda L: [L.Conv2DTranspose(3, 1, 2, "same")], IMAGE, "ConvTranspose2d", id="narrow kernel", marks=slow
    ),
    pytest.param(lambda L: [L.Conv2D(6, 3, groups=2)], IMAGE, "groups=2", id="grouped", marks=slow),
    pytest.param(
        lambda L: [L.Conv2D(3, 3), L.BatchNormalization(), L.UpSampling2D(), L.LayerNormalization(), L.Flatten()],
        IMAGE,
        "Conv2d",
        id="norms",
        marks=slow,
    ),
    pytest.param(lambda L: [L.LSTM(4, return_sequences=True), L.Dense(2)], SEQUENCE, "nn.LSTM", id="LSTM"),
    pytest.param(lambda L: [L.GRU(4)], SEQUENCE, "nn.GRU|for step", id="GRU"),
    pytest.param(lambda L: [L.GRU(4, reset_after=False)], SEQUENCE, "for step", id="old GRU", marks=slow),
    pytest.param(lambda L: [L.SimpleRNN(4, return_sequences=True)], SEQUENCE, "for step", id="RNN", marks=slow),
    pytest.param(
        lambda L: [L.Embedding(9, 3), L.Bidirectional(L.LSTM(4))], TOKENS, "bidirectional", id="both ways", marks=slow
    ),
    pytest.param(
        lambda L: [L.Embedding(9, 3, mask_zero=True), L.LSTM(4)], TOKENS, "nn.Embedding", id="masked", marks=slow
    ),
]


@pytest.mark.parametrize("package", [keras, pytest.param(tf_keras, marks=slow)], ids=["Keras 3", "Keras 2"])
@pytest.mark.parametrize(("layers", "inputs", "spelling"), LAYERS)
def test_a_layer(package, layers, inputs, spelling):
    shape, dtype = (inputs.shape, inputs.dtype) if isinstance(inputs, np.ndarray) else (inputs, "float32")
    source, error = drafted(stirred(package.Sequential(layers(package.layers)), shape, dtype), inputs)
    assert error < 1e-5
    stays_a_loop = spelling == "nn.LSTM" and package.__version__.startswith("3.3.")  # right, but not recognised
    assert stays_a_loop or any(word in source for word in spelling.split("|")), source
