"""Folded batch norms and baked weight norms: no fault for inference, and an error that says so without the key."""

import pytest
from forward.forward_kit import Net, assert_passes, compare, errors, stack
from keras import layers
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

INFERENCE = {"port": {"inference": True}}
IMAGE = (2, 6, 6, 3)


def normed():
    first = [layers.Conv2D(4, 3, use_bias=False), layers.BatchNormalization(), layers.ReLU()]
    second = [layers.DepthwiseConv2D(3), layers.BatchNormalization(scale=False), layers.ReLU(), layers.Flatten()]
    return stack(IMAGE, *first, *second, layers.Dropout(0.5), layers.Dense(5), layers.BatchNormalization())


def plain():
    convolutions = [layers.Conv2D(4, 3, activation="relu"), layers.DepthwiseConv2D(3, activation="relu")]
    return stack(IMAGE, *convolutions, layers.Flatten(), layers.Dense(5))


def port(first=lambda layer: layer, activation=nn.ReLU):
    rest = [activation(), nn.Conv2d(4, 4, 3, groups=4), nn.ReLU(), nn.Flatten(), nn.Linear(16, 5)]
    return nn.Sequential(first(nn.Conv2d(3, 4, 3)), *rest)


def with_norm(layer):
    return nn.Sequential(nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4))


def with_scale_and_shift(layer):
    parts = {"scale": layer.bias.detach()[:, None, None].clone(), "shift": layer.bias.detach()[:, None, None].clone()}
    return Net(lambda m, x: m.conv(x) * m.scale + m.shift, conv=nn.Conv2d(3, 4, 3, bias=False), **parts)


FORMS = {
    "norms folded into the port": (normed, port),
    "a norm folded into the reference": (plain, lambda: port(with_norm)),
    "a norm as a scale and a shift": (normed, lambda: port(with_scale_and_shift)),
    "weight norm baked into the reference": (plain, lambda: port(weight_norm)),
    "weight norm baked into the port": (lambda: port(weight_norm), port),
}


def inputs_of(reference):
    return (2, 3, 6, 6) if isinstance(reference, nn.Module) else IMAGE


@pytest.mark.parametrize("name", FORMS)
def test_it_passes_for_inference(name):
    reference, ours = (build() for build in FORMS[name])
    assert_passes(compare(reference, ours, inputs_of(reference), settings=INFERENCE))


@pytest.mark.parametrize("name", [name for name in FORMS if "scale" not in name])
def test_without_the_key_the_fix_mentions_it(name):
    reference, ours = (build() for build in FORMS[name])
    report = compare(reference, ours, inputs_of(reference))
    assert errors(report), str(report)
    assert all("inference = true" in finding.fix for finding in errors(report)), str(report)


def test_a_fault_beside_a_folded_norm_is_still_found():
    report = compare(normed(), port(activation=nn.ELU), IMAGE, settings=INFERENCE)
    assert [finding.cause for finding in errors(report)] == ["activation"], str(report)


def test_a_layer_norm_cannot_be_folded():
    reference = stack((3, 4), layers.Dense(5), layers.LayerNormalization())
    assert compare(reference, nn.Linear(4, 5), (3, 4), settings=INFERENCE).verdict == "fail"
