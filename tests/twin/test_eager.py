"""What the worker makes of references as people write them, and what the twin shows of them."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from twin.twin_kit import assert_faithful, record, run_twin, spec

from portproof.errors import UserError

X = [spec("x", 2, 4)]


class Affine(tf.Module):
    def __init__(self) -> None:
        super().__init__()
        self.w = tf.Variable(tf.random.normal([4, 4]))
        self.b = tf.Variable(tf.zeros([4]))

    def __call__(self, x: Any) -> Any:
        return x @ self.w + self.b


def squares(model: Any, x: Any) -> dict[str, Any]:
    return {"squares": tf.reduce_sum(tf.square(model(x)))}


def test_a_module_with_no_training_has_no_training_pass() -> None:
    reference = record(lambda: {"net": Affine()}, X, forward=lambda model, x: {"a": (model["net"](x), None, x)})
    assert list(reference.weights) == ["net/w", "net/b"]
    assert list(reference.observed("eval", "built").outputs) == ["a.0", "a.2"]
    assert "takes no `training`" in reference.absent["train"]


def test_only_the_passes_that_the_checks_need() -> None:
    def build() -> Any:
        model = keras.Sequential([keras.Input((None, None, 1)), keras.layers.Conv2D(2, 3, strides=2)])
        model.compile("sgd", "mse")
        return model

    image, target = [spec("x", 2, 6, 8, 1)], [spec("y", 2, 2, 3, 2)]
    assert record(build, image, target, checks=["init"]).passes == ("eval",)
    reference = record(build, image, target, checks=["forward"])
    assert reference.passes == ("eval", "train", "resized")
    assert reference.batch("resized")["x"].shape == (2, 7, 9, 1)
    assert_faithful(reference)


def test_an_axis_that_the_model_declares_is_not_resized() -> None:
    def resized_shape(*declared: int | None) -> Any:
        model = keras.Sequential([keras.Input(declared), keras.layers.Conv2D(2, 3, strides=2)])
        reference = record(lambda: model, [spec("x", 2, 6, 8, 1)], checks=["forward"])
        return reference.batch("resized")["x"].shape if "resized" in reference.passes else None

    assert resized_shape(6, 8, 1) is None
    assert resized_shape(None, 8, 1) == (2, 7, 8, 1)


def test_probe_weights_hide_nothing_and_are_calibrated() -> None:
    def build() -> Any:
        norm = keras.layers.BatchNormalization(gamma_initializer="zeros", name="norm")
        return keras.Sequential([keras.layers.Dense(50, name="fc"), norm, keras.layers.Dense(9, activation="softmax")])

    reference = record(build, [spec("x", 4, 30, span=[0, 255])], checks=["init"])
    for name in ("fc/bias", "norm/gamma", "norm/beta", "norm/moving_mean", "norm/moving_variance"):
        value = reference.value(name, "probe")
        assert len(set(value)) == 50 and np.abs(value).min() >= 0.05
        assert (value.min() > 0) == name.endswith(("gamma", "variance"))
    assert reference.observed("eval", "probe").outputs[""].min() > 1e-5
    assert not reference.value("norm/gamma", "built").any()


def test_which_weights_count_as_loaded(tmp_path: Path) -> None:
    def network() -> Any:
        layers = [keras.layers.Dense(4, name="a"), keras.layers.BatchNormalization(name="b")]
        return keras.Sequential([keras.Input((4,)), *layers])

    def partly() -> Any:
        model = network()
        model.add(keras.layers.Dense(4, name="c", kernel_initializer="orthogonal"))
        model.layers[0].set_weights([np.arange(16.0).reshape(4, 4), np.zeros(4)])
        model.layers[2].kernel.assign(model.layers[2].kernel * 0.1)
        model.add(keras.layers.Dense(4, name="copy"))
        model.layers[3].set_weights(model.layers[2].get_weights())
        model.layers[2].bias.assign(tf.fill([4], -2.0))
        return model

    def from_file() -> Any:
        model = network()
        model.load_weights(tmp_path / "a.weights.h5")
        return model

    def loaded(build: Any) -> list[str]:
        return [weight.name for weight in record(build, X, checks=["init"]).weights.values() if weight.loaded]

    network().save_weights(tmp_path / "a.weights.h5")
    assert loaded(network) == []
    assert loaded(partly) == ["a/kernel", "a/bias"]
    assert len(loaded(from_file)) == 6


def test_weights_that_only_the_losses_make() -> None:
    critic = []

    def losses(model: Any, x: Any) -> dict[str, Any]:
        if not critic:
            critic.extend([keras.layers.Dense(3, name="critic"), keras.layers.BatchNormalization(name="norm")])
        return {"score": tf.reduce_mean(critic[1](critic[0](model(x)), training=True) ** 3)}

    reference = record(Affine, [spec("x", 5, 4)], losses=losses)
    assert {"critic/kernel", "norm/gamma"} < set(reference.weights)
    assert not reference.value("norm/moving_mean", "built").any()
    assert_faithful(reference)


def test_constants_that_look_learned_are_weights() -> None:
    random = np.random.RandomState(0)
    kernel, bias = random.randn(3, 3, 1, 20).astype("float32"), random.randn(20).astype("float32")
    blur = np.outer([1, 2, 3, 2, 1], [1, 2, 3, 2, 1]).astype("float32").reshape(5, 5, 1, 1)

    def network(x: Any) -> Any:
        x = tf.nn.conv2d(x - [0.5], blur, 1, "SAME")
        return [tf.nn.relu(tf.nn.conv2d(image, kernel, 1, "SAME") + bias) for image in (x, -x)]

    reference = record(lambda: network, [spec("x", 1, 5, 5, 1)])
    assert [(w.shape, w.trainable, w.loaded) for w in reference.weights.values()] == [
        ((3, 3, 1, 20), False, True),
        ((20,), False, True),
    ]
    assert reference.constants == set(reference.weights)
    assert_faithful(reference)


def test_loops_conditions_and_their_draws() -> None:
    @tf.function
    def noisy(x: Any) -> Any:
        return x + tf.random.normal(tf.shape(x))

    def forward(model: Any, x: Any) -> Any:
        rows = tf.scan(lambda state, row: tf.nn.dropout(tf.tanh(model(state) + row), 0.3), tf.stack([x, -x, x]))
        chosen = tf.cond(tf.reduce_sum(x) > 0, lambda: noisy(x), lambda: -noisy(x))
        cased = tf.switch_case(tf.argmax(x[0], output_type=tf.int32), [lambda: x * 2, lambda: model(x)])
        return rows[-1] + noisy(chosen) + cased + tf.random.truncated_normal([4])

    reference = record(Affine, X, forward=forward, losses=lambda model, x: tf.reduce_sum(forward(model, x) ** 2))
    assert len(reference.observed("eval", "probe").draws) == 5
    assert_faithful(reference)


def test_an_unknown_operation_is_stored_by_value() -> None:
    def forward(model: Any, x: Any) -> Any:
        doubled = tf.numpy_function(lambda value: value * 2, [model(x)], tf.float32)
        return tf.map_fn(tf.math.special.dawsn, model(x)) + tf.reshape(doubled, [2, 4])

    reference = record(Affine, X, forward=forward)
    assert len(reference.observed("eval", "probe").opaque) == 3
    assert_faithful(reference, opaque=True)


@tf.custom_gradient
def spike(x: Any, width: Any) -> Any:
    return tf.cast(x > 0, tf.float32), lambda upstream: (upstream / (1 + width * tf.abs(x)) ** 2, None)


def test_a_custom_gradient_is_followed_in_and_out_of_loops() -> None:
    def losses(model: Any, x: Any) -> dict[str, Any]:
        spikes = tf.map_fn(lambda step: spike(model(step), 3.0) * step, tf.stack([x, -x]))
        rounded = tf.grad_pass_through(tf.round)(model(x))
        return {"rate": tf.reduce_sum(spikes + spike(model(x), 0.5) + rounded**2 + tf.nn.swish(model(x)))}

    reference = record(Affine, X, losses=losses)
    assert np.abs(reference.observed("losses", "probe").gradients["w"]).min() > 0
    assert_faithful(reference)


class Branching(keras.layers.Layer):
    def call(self, x: Any) -> Any:
        if tf.reduce_mean(x) > 100:
            return x
        return -x


def test_python_control_flow_goes_through_autograph() -> None:
    def forward(model: Any, x: Any) -> Any:
        while tf.reduce_sum(tf.abs(x)) < 50:
            x = x * 2
        return model(x)

    assert_faithful(record(Branching, X, forward=forward))


def test_eager_habits_with_sizes_and_attributes() -> None:
    class Unrolled(Affine):
        def __call__(self, x: Any) -> Any:
            rows, columns = tf.shape(x)
            self.last = tf.stack([Affine.__call__(self, x)[row] for row in range(rows) if columns > 2])
            return self.last / float(len(x)) * tf.shape(x).numpy()[1]

    model = Unrolled()
    assert_faithful(record(lambda: model, X, losses=squares))
    assert model.last.numpy().shape == (2, 4)


def test_code_that_no_graph_can_hold_is_refused_with_its_line() -> None:
    with pytest.raises(UserError, match=r"(?s)can't trace it into a graph.*test_eager.py:\d+"):
        record(Affine, X, forward=lambda model, x: tf.constant(model(x).numpy()))


@pytest.mark.parametrize(
    ("losses", "message"),
    [
        (lambda model, x: {"each": model(x)}, "The term `each` of losses() in reference.py has shape (2, 4)"),
        (lambda model, x: {"none": None}, "gave a NoneType for `none`"),
        (lambda model, x: 1 / 0, "losses() in reference.py raised ZeroDivisionError"),
    ],
)
def test_broken_losses_leave_the_other_passes(losses: Any, message: str) -> None:
    reference = record(Affine, X, losses=losses)
    assert reference.passes == ("eval",)
    assert message in reference.failed["losses"]


def test_missing_inputs_and_uncallable_models_are_explained() -> None:
    with pytest.raises(UserError, match=r"\[inputs.x\]"):
        record(Affine)
    with pytest.raises(UserError, match="returned a dict, which can't be called"):
        record(lambda: {"net": Affine()}, X)


def test_each_operation_has_its_layer_and_the_users_line() -> None:
    def forward(model: Any, x: Any) -> Any:
        return model(x)

    line = sys._getframe().f_lineno + 1  # of a stock layer, the line that made it
    reference = record(lambda: keras.layers.Dense(2, name="head"), X, forward=forward)
    operation, layer, place = next(entry for entry in run_twin(reference)[3].operations if entry[0] == "MatMul")
    assert (operation, layer, Path(place.file).name, place.line) == ("MatMul", "head", "test_eager.py", line)


class Calls(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.seen: list[tuple[Any, Any]] = []

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen.append((function, args))
        return function(*args, **(kwargs or {}))


def test_the_twin_calls_what_a_port_would() -> None:
    def forward(model: Any, x: Any) -> Any:
        y = model(x)
        return tf.reshape(y, [tf.shape(y)[0] * tf.shape(y)[1], -1]) * 0.1

    reference = record(
        lambda: keras.layers.Conv1D(2, 3, padding="same", dilation_rate=2, use_bias=False),
        [spec("x", 2, 7, 3)],
        forward=forward,
    )
    with Calls() as calls:
        run_twin(reference)
    aten = torch.ops.aten
    computing = [(function, args) for function, args in calls.seen if not function.is_view]
    moves = (aten.clone.default, aten._unsafe_view.default)
    pad, convolution, scale = [entry for entry in computing if entry[0] not in moves]
    assert (pad[0], pad[1][1]) == (aten.constant_pad_nd.default, [2, 2])
    assert (convolution[0], convolution[1][3:6]) == (aten.convolution.default, ([1], [0], [2]))
    assert (scale[0], scale[1][1]) == (aten.mul.Tensor, 0.1)
