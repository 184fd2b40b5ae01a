"""The twins of Keras's layers and losses, in Keras 3 and Keras 2."""

from __future__ import annotations

import importlib
from typing import Any

import pytest
import tensorflow as tf
from twin.twin_kit import assert_faithful, record, spec


@pytest.fixture(params=["keras", pytest.param("tf_keras", marks=pytest.mark.slow)])
def keras(request: pytest.FixtureRequest) -> Any:
    return importlib.import_module(request.param)


def every_output(model: Any, x: Any) -> dict[str, Any]:
    outputs = tf.nest.flatten(model(x, training=True))
    return {"all": tf.add_n([tf.reduce_mean(tf.sin(output)) for output in outputs])}


def side_by_side(keras: Any, layers: list[Any], *shape: int) -> Any:
    x = keras.Input(shape)
    return keras.Model(x, [layer(x) for layer in layers])


def test_image_layers(keras: Any) -> None:
    def build() -> Any:
        layers = keras.layers
        return side_by_side(
            keras,
            [
                layers.Conv2D(3, 3, padding="same", dilation_rate=2, activation="gelu"),
                layers.Conv2D(4, 3, strides=2, groups=2, activation="hard_sigmoid"),
                layers.SeparableConv2D(3, 3, depth_multiplier=2, padding="same", activation="swish"),
                layers.DepthwiseConv2D(2, dilation_rate=2, activation="mish"),
                layers.Conv2DTranspose(2, 5, strides=2, padding="same"),
                layers.Conv2DTranspose(2, 3, strides=3, output_padding=1),
                layers.BatchNormalization(),
                layers.BatchNormalization(scale=False, center=False),
                layers.LayerNormalization(),
                layers.GroupNormalization(2),
                layers.UnitNormalization(),
                layers.PReLU(shared_axes=[1, 2]),
                layers.ReLU(4.0, 0.1, 0.3),
                layers.UpSampling2D(),
                layers.UpSampling2D(interpolation="bilinear"),
                layers.Cropping2D(((1, 0), (2, 1))),
                layers.ZeroPadding2D(((1, 0), (2, 1))),
                layers.GlobalMaxPooling2D(),
                layers.SpatialDropout2D(0.4),
                layers.GaussianNoise(0.3),
                layers.GaussianDropout(0.3),
                layers.AlphaDropout(0.3),
                layers.Rescaling(0.5, 1.0),
            ],
            *(7, 8, 4),
        )

    assert_faithful(record(build, losses=every_output))


def test_layers_of_one_and_three_axes(keras: Any) -> None:
    def build() -> Any:
        layers = keras.layers
        flat = [
            layers.Conv1D(3, 3, padding="causal", dilation_rate=2),
            layers.SeparableConv1D(3, 3, strides=2, padding="same"),
            layers.DepthwiseConv1D(3, strides=2),
            layers.Conv1DTranspose(2, 4, strides=2, padding="same"),
            layers.MaxPooling1D(3, 2, "same"),
            layers.AveragePooling1D(3, 2, "same"),
            layers.UpSampling1D(),
            layers.BatchNormalization(),
            layers.Dense(3),
            lambda x: layers.MultiHeadAttention(2, 3, dropout=0.2)(x, x, use_causal_mask=True),
            lambda x: layers.AdditiveAttention()([x, x]),
        ]
        deep = [
            layers.Conv3D(2, 2, strides=2, padding="same"),
            layers.Conv3DTranspose(2, 3, strides=2, padding="same"),
            layers.AveragePooling3D(2, padding="same"),
            layers.UpSampling3D(),
            layers.BatchNormalization(),
        ]
        in_volume = [lambda x, layer=layer: layer(layers.Reshape((3, 2, 3, 2))(x)) for layer in deep]
        return side_by_side(keras, flat + in_volume, 9, 4)

    assert_faithful(record(build, losses=every_output))


@pytest.mark.slow
def test_masked_recurrent_layers(keras: Any) -> None:
    def build() -> Any:
        layers = keras.layers
        tokens = keras.Input((6,), dtype="int32")
        x = layers.Embedding(3, 4, mask_zero=True)(tokens)
        outputs = [
            layers.Bidirectional(layers.LSTM(3, return_sequences=True, dropout=0.2))(x),
            *layers.GRU(3, reset_after=False, recurrent_dropout=0.3, return_state=True)(x),
            layers.SimpleRNN(3, go_backwards=True, return_sequences=True)(x),
            layers.RNN([layers.LSTMCell(2), layers.GRUCell(3)], unroll=True)(x),
            layers.TimeDistributed(layers.Dense(2))(x),
            layers.GlobalAveragePooling1D()(x),
        ]
        return keras.Model(tokens, outputs)

    assert_faithful(record(build, losses=every_output))


def test_losses(keras: Any) -> None:
    def losses(model: Any, x: Any, label: Any) -> dict[str, Any]:
        logits, known = model(x), keras.losses
        chance, truth = tf.nn.softmax(logits) * 1.0, tf.one_hot(label, 4)
        names = "BinaryCrossentropy BinaryFocalCrossentropy CategoricalCrossentropy CategoricalFocalCrossentropy"
        names += " CategoricalHinge CosineSimilarity Hinge Huber KLDivergence LogCosh MeanAbsoluteError Poisson"
        names += " MeanSquaredError MeanSquaredLogarithmicError SquaredHinge"
        return {name: getattr(known, name)()(truth, chance) for name in names.split()} | {
            "smooth": known.CategoricalCrossentropy(from_logits=True, label_smoothing=0.1)(truth, logits),
            "ignoring": known.SparseCategoricalCrossentropy(from_logits=True, ignore_class=1)(label, logits),
            "weighted": known.SparseCategoricalCrossentropy()(label, chance, sample_weight=tf.abs(x[:, 0])),
        }

    label = spec("label", 6, dtype="int32", span=[0, 4])
    assert_faithful(record(lambda: keras.layers.Dense(4), [spec("x", 6, 3)], [label], losses=losses))


def test_a_compiled_model_supplies_its_terms(keras: Any) -> None:
    def build() -> Any:
        x = keras.Input((3,), name="features")
        hidden = keras.layers.Dense(4, kernel_regularizer="l2", activity_regularizer="l1", name="hidden")(x)
        heads = [keras.layers.Dense(1, bias_regularizer="l1", name=name)(hidden) for name in ("price", "age")]
        model = keras.Model(x, heads)
        model.compile("sgd", loss=["mse", "mae"], loss_weights=[2.0, 0.5])
        return model

    reference = record(build, targets=[spec("age", 2, 1), spec("price", 2, 1)])
    terms = reference.observed("losses", "probe").outputs
    assert (reference.input_names, reference.losses_source) == (("features",), "compiled")
    assert list(terms) == ["price_loss", "age_loss", "regularization", "add_loss", "total"]
    expected = 2 * terms["price_loss"] + 0.5 * terms["age_loss"] + terms["regularization"] + terms["add_loss"]
    assert terms["total"] == pytest.approx(expected, rel=1e-5)
    assert_faithful(reference)
    assert "[targets.y]" in record(build).absent["losses"]


def test_names_of_nested_shared_and_frozen_layers(keras: Any) -> None:
    def build() -> Any:
        def block(name: str) -> Any:
            return keras.Sequential([keras.Input((2,)), keras.layers.Dense(2, name="fc")], name=name)

        x, first, second = keras.Input((2,)), block("first"), block("second")
        second.trainable = False
        return keras.Model(x, first(second(first(x))))

    weights = record(build).weights
    assert {name: (weight.layer, weight.trainable) for name, weight in weights.items()} == {
        "fc/kernel": ("fc", True),
        "fc/bias": ("fc", True),
        "second/fc/kernel": ("second/fc", False),
        "second/fc/bias": ("second/fc", False),
    }


def test_state_is_no_weight(keras: Any) -> None:
    def build() -> Any:
        return keras.Sequential([keras.Input((3, 2), 2), keras.layers.SimpleRNN(2, stateful=True, name="rnn")])

    reference = record(build, checks=["init"])
    assert list(reference.weights) == ["rnn/kernel", "rnn/recurrent_kernel", "rnn/bias"]
    assert_faithful(reference)


@pytest.mark.parametrize(("policy", "limit"), [("mixed_float16", 2e-2), ("mixed_bfloat16", 0.1), ("float64", 1e-9)])
def test_other_precisions(keras: Any, policy: str, limit: float) -> None:
    def build() -> Any:
        layers = keras.layers
        return keras.Sequential(
            [keras.Input((3,), dtype=dtype), layers.Dense(4, dtype=policy), layers.Softmax(dtype=policy)]
        )

    dtype = "float64" if policy == "float64" else "float32"
    reference = record(build, checks=["init"])
    assert [reference.value(name, "probe").dtype for name in reference.weights] == [dtype] * 2
    assert_faithful(reference, limit)


def test_channels_first_and_layers_with_state_of_their_own(keras: Any) -> None:
    def build() -> Any:
        layers, first = keras.layers, {"data_format": "channels_first"}
        scaling = layers.Normalization(axis=1)
        scaling.adapt(tf.random.normal([9, 2, 6, 5]))
        convolution = layers.Conv2D(3, 3, 2, "same", **first)
        stages = [
            scaling,
            # Keras 2's spectral norm fails to build beside Keras 3.
            layers.SpectralNormalization(convolution) if keras.__name__ == "keras" else convolution,
            layers.BatchNormalization(axis=1),
            layers.MaxPooling2D(2, 1, "same", **first),
            layers.Flatten(**first),
        ]
        return keras.Sequential([keras.Input((2, 6, 5)), *stages])

    assert_faithful(record(build, losses=every_output))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["MobileNetV2", "ResNet50", "EfficientNetB0", "VGG19"])
def test_applications(name: str) -> None:
    import keras

    def build() -> Any:
        return getattr(keras.applications, name)(weights=None, input_shape=(64, 64, 3), classifier_activation=None)

    reference = record(build, checks=["forward"])
    logits = reference.observed("eval", "probe").outputs[""]
    assert 0.05 < logits.std() < 20
    assert_faithful(reference, limit=1e-3)


@pytest.mark.slow
def test_distilbert() -> None:
    from transformers import DistilBertConfig, TFDistilBertForSequenceClassification

    def forward(model: Any, training: bool, ids: Any, mask: Any) -> Any:
        return model(input_ids=ids, attention_mask=mask, training=training)

    config = DistilBertConfig(vocab_size=30, dim=12, n_layers=2, n_heads=3, hidden_dim=16, max_position_embeddings=9)
    inputs = [spec("ids", 2, 7, dtype="int32", span=[0, 30]), spec("mask", 2, 7, dtype="int32", span=[0, 2])]
    reference = record(lambda: TFDistilBertForSequenceClassification(config), inputs, forward=forward)
    assert list(reference.observed("eval", "probe").outputs) == ["logits"]
    assert_faithful(reference)
