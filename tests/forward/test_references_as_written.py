"""TensorFlow as people write it: right ports pass, and wrong ones still fail."""

import types

import keras
import pytest
import tensorflow as tf
import torch
from forward.forward_kit import Net, assert_passes, compare, errors, only_error, stack
from keras import layers
from torch import nn

import portproof

SHAPE = (3, 4)


def port(act=torch.relu, bias=True):
    return Net(lambda m, x: m.out(act(m.first(x))), first=nn.Linear(4, 6, bias), out=nn.Linear(6, 2))


@pytest.mark.parametrize("policy", ["float16", "bfloat16", "mixed_float16", "mixed_bfloat16", "float64"])
def test_a_reference_in_another_precision(policy):
    reference = stack(SHAPE, layers.Dense(6, "relu", dtype=policy), layers.Dense(2, dtype=policy))
    assert_passes(compare(reference, port(), SHAPE))
    only_error(compare(reference, port(torch.tanh), SHAPE), "activation")


class Branching(keras.Model):
    def __init__(self):
        super().__init__()
        self.first, self.out, self.unused = layers.Dense(6), layers.Dense(2), layers.Dense(3)
        self.unused.build(SHAPE)

    def call(self, x):
        x = self.first(x)
        if tf.reduce_max(x) > 0:
            x = tf.nn.relu(x)
        return self.out(x)


def test_a_branch_on_data_and_layers_that_are_never_called():
    right = port(lambda x: x.relu() if x.max() > 0 else x)
    right.spare = nn.Linear(2, 7)
    report = compare(Branching, right, SHAPE)
    assert_passes(report)
    assert "The port never uses spare." in report.remarks
    only_error(compare(Branching, port(torch.tanh), SHAPE), "activation")


@pytest.mark.slow
def test_a_channels_first_reference(make_folder):
    reference = """
        import keras
        from keras import layers

        keras.config.set_image_data_format("channels_first")

        def build():
            image = keras.Input((3, 8, 8), batch_size=2)
            x = layers.BatchNormalization(axis=1)(layers.Conv2D(4, 3, padding="same")(image))
            return keras.Model(image, layers.Dense(2)(layers.Flatten()(layers.AveragePooling2D(2)(x))))
    """
    port = """
        from torch import nn

        def build():
            features = [nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4, 1e-3, 0.01), nn.AvgPool2d(2)]
            return nn.Sequential(*features, nn.Flatten(), nn.Linear(64, 2))
    """
    assert_passes(portproof.compare(make_folder({"reference.py": reference, "port.py": port})))
    only_error(portproof.compare(make_folder({"port.py": port.replace("AvgPool", "MaxPool")})), "pooling")


class WeightNormed(layers.Layer):
    def build(self, shape):
        self.direction = self.add_weight((shape[-1], 6))
        self.length, self.bias = self.add_weight((6,), "ones"), self.add_weight((6,), "zeros")

    def call(self, x):
        return x @ (tf.nn.l2_normalize(self.direction, axis=0) * self.length) + self.bias


def wrapped_port(wrap):
    model = port()
    model.first = wrap(model.first)
    return model


def test_weight_norm_on_both_sides():
    reference = stack(SHAPE, WeightNormed(), layers.ReLU(), layers.Dense(2))
    assert_passes(compare(reference, wrapped_port(nn.utils.parametrizations.weight_norm), SHAPE))


@pytest.mark.parametrize("kind", ["weight", "spectral"])
def test_a_normalised_kernel_in_the_port_alone(kind):
    reference = stack(SHAPE, layers.Dense(6, "relu"), layers.Dense(2))
    report = compare(reference, wrapped_port(getattr(nn.utils.parametrizations, f"{kind}_norm")), SHAPE)
    assert f"{kind} norm" in only_error(report, "extra-layer").message


def test_a_normalised_kernel_in_the_reference_alone():
    report = compare(stack(SHAPE, WeightNormed(), layers.ReLU(), layers.Dense(2)), port(), SHAPE)
    assert "weight norm" in only_error(report, "missing-layer").message


def test_a_reference_that_gives_nan_is_never_agreed_with():
    reference = stack(SHAPE, layers.Activation(tf.sqrt), layers.Dense(2))
    report = compare(reference, Net(lambda m, x: m.out(x.sqrt()), out=nn.Linear(4, 2)), SHAPE)
    assert (report.verdict, errors(report)) == ("error", []), str(report)
    assert "NaN" in report.reasons["forward"]


def test_a_reference_that_gives_nan_only_with_probe_weights():
    positive = keras.initializers.RandomUniform(0.5, 1)
    reference = stack(SHAPE, layers.Dense(6, lambda x: tf.sqrt(x - 2), False, positive), layers.Dense(2))
    inputs = {"x": {"shape": SHAPE, "range": [2, 3]}}
    right = port(lambda x: (x - 2).sqrt(), bias=False)
    report = compare(reference, right, inputs)
    assert_passes(report)
    assert any("probe weights" in each.subject and "NaN" in each.reason for each in report.not_compared)
    right.out.bias = None
    only_error(compare(reference, right, inputs), "bias")


@pytest.mark.parametrize("policy", ["mixed_bfloat16", pytest.param("mixed_float16", marks=pytest.mark.slow), "float64"])
def test_every_check_of_a_reference_in_another_precision(policy):
    reference = stack(SHAPE, layers.Dense(6, "tanh", dtype=policy), layers.Dense(2, dtype=policy))
    reference.compile(keras.optimizers.SGD(0.1), "mse")

    def run(rate):
        side, model = types.ModuleType("port"), port(torch.tanh)
        side.build = lambda: (model, torch.optim.SGD(model.parameters(), rate))
        side.losses = lambda model, x, y: {"total": (model(x) - y).square().mean()}
        return portproof.compare(reference, side, SHAPE, targets=(3, 2))

    assert_passes(run(0.1))
    only_error(run(0.2), "optimizer")


def test_a_function_that_closes_over_its_variable():
    def build():
        kernel = tf.Variable(tf.random.normal((4, 2)))
        return lambda x: x @ kernel

    assert_passes(compare(build, nn.Linear(4, 2, bias=False), SHAPE))
