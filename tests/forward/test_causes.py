"""Each cause is named, on a module, a function call and a hand-written spelling."""

import functools

import keras
import pytest
import tensorflow as tf
import torch
import torch.nn.functional as F
from forward.forward_kit import Net, compare, errors, only_error, stack
from keras import layers
from torch import nn

SHAPE = (2, 8, 8, 3)


def by_hand_norm(x, eps=1e-3, correction=0):
    return (x - x.mean((2, 3), keepdim=True)) / (x.var((2, 3), keepdim=True, correction=correction) + eps).sqrt()


def instance_norm(x):
    mean, variance = tf.nn.moments(x, [1, 2], keepdims=True)
    return (x - mean) * tf.math.rsqrt(variance + 1e-3)


# What stands between two convolutions in the reference.
MIDDLES = {
    "nothing": list,
    "leaky": lambda: [layers.LeakyReLU(0.3)],
    "relu6": lambda: [layers.ReLU(6)],
    "hard-sigmoid": lambda: [layers.Lambda(lambda x: tf.clip_by_value(0.2 * x + 0.5, 0, 1))],
    "same-pool": lambda: [layers.MaxPooling2D(3, 2, "same")],
    "average": lambda: [layers.AveragePooling2D(3, 1, "same")],
    "norm": lambda: [layers.Lambda(instance_norm)],
    "batch-norm": lambda: [layers.BatchNormalization(momentum=0.9), layers.ReLU()],
    "nearest": lambda: [layers.Resizing(12, 12, "nearest")],
    "old-bilinear": lambda: [layers.Lambda(lambda x: tf.compat.v1.image.resize_bilinear(x, (12, 12)))],
    "softmax": lambda: [layers.Softmax()],
    "unit": lambda: [layers.UnitNormalization()],
    "dropout": lambda: [layers.SpatialDropout2D(0.25)],
    "response": lambda: [layers.Lambda(lambda x: tf.nn.local_response_normalization(x, 1, 1.0, 0.3, 0.75))],
    "halved": lambda: [layers.Rescaling(0.5, 1.0)],
}


def norm(**options):
    return nn.BatchNorm2d(4, **{"eps": 1e-3, **options})


# The reference's middle, the port's, the cause, and what the fix must say.
FAULTS = [
    ("leaky", nn.LeakyReLU, "activation", "F.leaky_relu(x, 0.3)"),
    ("leaky", lambda: F.relu, "activation", "F.leaky_relu(x, 0.3)"),
    ("leaky", lambda: lambda x: torch.where(x > 0, x, 0.2 * x), "activation", "F.leaky_relu(x, 0.3)"),
    ("leaky", nn.Identity, "activation", "Apply F.leaky_relu"),
    ("relu6", nn.ReLU, "activation", "F.relu6"),
    ("hard-sigmoid", nn.Hardsigmoid, "activation", "0.2 * x + 0.5"),
    ("nothing", nn.Tanh, "activation", "Remove"),
    ("nothing", norm, "extra-layer", "Remove"),
    ("nothing", lambda: nn.Conv2d(4, 4, 1), "extra-layer", "Remove"),
    ("nothing", lambda: nn.ChannelShuffle(2), "layout", ""),
    ("nothing", nn.Dropout, "dropout", "Remove"),
    ("same-pool", lambda: nn.MaxPool2d(3, 2, 1), "padding", '(0, 1, 0, 1), value=float("-inf")'),
    ("same-pool", lambda: lambda x: F.max_pool2d(F.pad(x, (0, 1, 0, 1)), 3, 2), "padding", "-inf"),
    ("same-pool", lambda: lambda x: F.max_pool2d(x, 3, 2), "padding", "(0, 1, 0, 1)"),
    ("same-pool", lambda: nn.AvgPool2d(2), "pooling", "F.max_pool2d(x, 3, stride=2, ceil_mode=True)"),
    ("same-pool", nn.Identity, "missing-layer", "pool"),
    ("average", lambda: nn.AvgPool2d(3, 1, 1), "pooling", "count_include_pad=False"),
    ("norm", lambda: nn.InstanceNorm2d(4), "norm-epsilon", "1e-3"),
    ("norm", lambda: lambda x: by_hand_norm(x, eps=1e-6), "norm-epsilon", "1e-3"),
    ("norm", lambda: lambda x: by_hand_norm(x, correction=1), "norm-statistic", "unbiased=False"),
    ("norm", lambda: lambda x: F.group_norm(x, 2, eps=1e-3), "norm-statistic", "num_groups=4"),
    ("norm", lambda: lambda x: F.layer_norm(x, x.shape[1:], eps=1e-3), "norm-statistic", ""),
    ("norm", nn.Identity, "missing-layer", "normalisation"),
    ("batch-norm", lambda: nn.Sequential(nn.ReLU(), norm()), "layer-order", ""),
    ("batch-norm", lambda: nn.Sequential(norm(momentum=0.9), nn.ReLU()), "norm-momentum", "momentum=0.1"),
    ("batch-norm", lambda: nn.Sequential(norm(track_running_stats=False), nn.ReLU()), "mode", "track_running_stats"),
    ("batch-norm", lambda: nn.Sequential(nn.GroupNorm(2, 4, 1e-3), nn.ReLU()), "norm-statistic", ""),
    ("batch-norm", nn.ReLU, "missing-layer", "batch norm"),
    ("nearest", lambda: nn.Upsample((12, 12)), "resize", "nearest-exact"),
    ("old-bilinear", lambda: lambda x: F.interpolate(x, (12, 12), mode="bilinear"), "resize", "no such mode"),
    ("softmax", lambda: nn.Softmax(-1), "axis", "dim=1"),
    ("softmax", nn.Sigmoid, "activation", "softmax"),
    ("softmax", lambda: nn.LogSoftmax(1), "activation", "softmax"),
    ("unit", lambda: lambda x: F.normalize(x, p=1), "norm-statistic", "p=2"),
    ("dropout", lambda: nn.Dropout(0.25), "dropout", "F.dropout2d(x, 0.25"),
    ("dropout", lambda: nn.Dropout2d(0.75), "dropout", "0.25"),
    ("dropout", lambda: lambda x: F.dropout2d(x, 0.25), "mode", "self.training"),
    ("dropout", nn.Identity, "dropout", "0.25"),
    ("response", lambda: nn.LocalResponseNorm(3, 0.3), "norm-statistic", ""),
    ("halved", lambda: lambda x: x / 4 + 1, "scale", "x * 2"),
]


@functools.cache
def reference(middle):
    return stack(SHAPE, layers.Conv2D(4, 3, padding="same"), *MIDDLES[middle](), layers.Conv2D(2, 3))


def port(middle, first=None):
    first = first or nn.Conv2d(3, 4, 3, padding=1)
    return Net(lambda m, x: m.last(m.middle(m.first(x))), first=first, middle=middle, last=nn.Conv2d(4, 2, 3))


@pytest.mark.parametrize(("middle", "wrong", "cause", "advice"), FAULTS, ids=[f"{row[0]}-{row[2]}" for row in FAULTS])
def test_a_fault_between_two_layers(middle, wrong, cause, advice):
    finding = only_error(compare(reference(middle), port(wrong()), SHAPE), cause)
    assert advice in finding.fix
    assert finding.where[0].file.endswith("test_causes.py")


@pytest.mark.parametrize(
    ("settings", "cause", "advice"),
    [
        ({"kernel_size": 3}, "padding", "padding=1"),
        ({"kernel_size": 3, "padding": 1, "padding_mode": "reflect"}, "padding", "padding=1"),
        ({"kernel_size": 3, "padding": 1, "stride": 2}, "stride", "stride=1"),
        ({"kernel_size": 3, "padding": 2, "dilation": 2}, "stride", "dilation=1"),
        ({"kernel_size": 3, "padding": 1, "bias": False}, "bias", "bias=True"),
        ({"kernel_size": 5, "padding": 2}, "layer-shape", "3x3"),
    ],
)
def test_a_convolution_is_blamed_on_the_line_that_made_it(settings, cause, advice):
    first = nn.Conv2d(3, 4, **settings)

    def build():
        return port(nn.LeakyReLU(0.3), type(first)(3, 4, **settings))

    finding = only_error(compare(reference("leaky"), build, SHAPE), cause)
    assert advice in finding.fix
    assert finding.port == ("first",)
    assert "**settings" in finding.where[0].source


def test_two_faults_in_one_segment_are_both_found():
    both = nn.Sequential(nn.GroupNorm(2, 4, eps=1e-5, affine=False))
    assert {finding.cause for finding in errors(compare(reference("norm"), port(both), SHAPE))} == {
        "norm-epsilon",
        "norm-statistic",
    }
    first = nn.Conv2d(3, 4, 3, padding=1, padding_mode="replicate")
    assert {finding.cause for finding in errors(compare(reference("leaky"), port(nn.ReLU(), first), SHAPE))} == {
        "padding",
        "activation",
    }


def test_a_wrong_activation_just_before_a_wrong_convolution():
    wrong = port(nn.ReLU())
    wrong.last = nn.Conv2d(4, 2, 3, stride=2, padding=3)
    found = errors(compare(reference("leaky"), wrong, SHAPE))
    assert sorted(finding.cause for finding in found) == ["activation", "stride"]


def test_one_fault_on_a_residual_stream_is_reported_once():
    x = keras.Input(SHAPE[1:])
    y = layers.AveragePooling2D(2)(layers.Conv2D(4, 1)(x))
    for _ in range(4):
        y = y + layers.Conv2D(4, 3, padding="same", activation="tanh")(y)

    def forward(m, x):
        y = F.max_pool2d(m.stem(x), 2)
        for block in m.blocks:
            y = y + block(y).tanh()
        return y

    blocks = nn.ModuleList(nn.Conv2d(4, 4, 3, padding=1) for _ in range(4))
    assert only_error(
        compare(keras.Model(x, y), Net(forward, stem=nn.Conv2d(3, 4, 1), blocks=blocks), SHAPE), "pooling"
    ).port == ("max_pool2d",)


def test_an_unexplained_difference_says_where_the_error_sits():
    def dented(x):
        return torch.cat([x[:, :1].cumsum(2), x[:, 1:]], 1)

    finding = only_error(compare(reference("nothing"), port(dented), SHAPE), "unexplained")
    assert "one channel" in finding.message
    assert "cumsum" in finding.port_does


def test_padding_that_is_right_at_one_size_only():
    open_sized = keras.Sequential([keras.Input((None, None, 3)), layers.Conv2D(2, 3, 2, "same")])
    report = compare(open_sized, nn.Conv2d(3, 2, 3, 2, 1), (2, 9, 9, 3))
    assert "(2, 10, 10, 3)" in only_error(report, "padding").message


def test_a_lost_mask_is_one_finding_where_the_heads_lie_in_another_order():
    def attend(x):
        heads = tf.concat(tf.split(x, 2, axis=2), axis=0)
        scores = heads @ tf.transpose(heads, [0, 2, 1])
        weights = tf.nn.softmax(tf.where(tf.sequence_mask(range(1, 6)), scores, -1e9))
        return tf.concat(tf.split(weights @ heads, 2, axis=0), axis=2)

    def forward(m, x):
        heads = m.first(x).unflatten(2, (2, 4)).transpose(1, 2).flatten(0, 1)
        mixed = (heads @ heads.mT).softmax(-1) @ heads
        return m.last(mixed.unflatten(0, (3, 2)).transpose(1, 2).flatten(2))

    original = stack((3, 5, 6), layers.Dense(8), layers.Lambda(attend, output_shape=(5, 8)), layers.Dense(2))
    only_error(compare(original, Net(forward, first=nn.Linear(6, 8), last=nn.Linear(8, 2)), (3, 5, 6)), "mask")


def test_a_run_of_misshapen_layers_gives_the_shape_of_each():
    narrow = Net(lambda m, x: m.last(m.first(x)), first=nn.Conv2d(3, 6, 3, padding=1), last=nn.Conv2d(6, 2, 5))
    fix = only_error(compare(reference("nothing"), narrow, SHAPE), "layer-shape").fix
    assert "In first: Give it 3 inputs, 4 outputs" in fix
    assert "In last: Give it 4 inputs, 2 outputs, a 3x3" in fix
