"""Graph mode, on TensorFlow 1.15 and 1.12 and through tf.compat.v1."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import pytest
from twin.twin_kit import assert_faithful, record_folder

from portproof.errors import UserError

SETTINGS = """
    [inputs.x]
    shape = [3, 8, 6, 2]
    [inputs.lengths]
    shape = [3]
    dtype = "int32"
    range = [1, 4]
"""
COMPAT = """
    import os
    os.environ["TF_USE_LEGACY_KERAS"] = "1"
    import tensorflow.compat.v1 as tf
    tf.disable_v2_behavior()
"""
NETWORKS = """
    import numpy as np

    FROZEN = np.random.RandomState(0).randn(3, 3, 2, 4).astype("float32")

    def generator(x, lengths, training):
        with tf.variable_scope("generator", reuse=tf.AUTO_REUSE):
            x = tf.layers.conv2d(x, 4, 3, padding="same", dilation_rate=2, activation=tf.nn.leaky_relu)
            x = tf.layers.batch_normalization(x, training=training)
            x = tf.layers.dropout(x, 0.3, training=tf.placeholder_with_default(training, []))
            x = tf.layers.batch_normalization(x, training=tf.placeholder_with_default(training, []), name="switched")
            with tf.get_default_graph().gradient_override_map({"Round": "Identity"}):
                x = tf.round(x * 4) / 4
            x = extra(tf.layers.conv2d_transpose(x, 2, 3, 2, "same"), training)
            image = tf.image.resize_bilinear(tf.layers.average_pooling2d(x, 3, 2, "same"), [4, 5])
            cells = tf.nn.rnn_cell
            forwards = cells.MultiRNNCell([cells.LSTMCell(3), cells.GRUCell(3)])
            backwards = cells.DropoutWrapper(cells.BasicRNNCell(3), output_keep_prob=0.7 if training else 1.0)
            rows = tf.reshape(image, [3, 4, 10])
            both, _ = tf.nn.bidirectional_dynamic_rnn(forwards, backwards, rows, lengths, dtype=tf.float32)
            return image, tf.layers.dense(tf.concat(both, -1), 2)

    def critic(image):
        with tf.variable_scope("critic", reuse=tf.AUTO_REUSE):
            features = tf.nn.bias_add(tf.nn.conv2d(image, FROZEN, [1, 1, 1, 1], "SAME"), FROZEN[0, 0, 0])
            return tf.reduce_mean(features * tf.get_variable("gain", [4], use_resource=True), [1, 2])

    def build():
        return generator

    def losses(model, x, lengths):
        image, tags = model(x, lengths, True)
        return {
            "critic": tf.losses.mean_squared_error(critic(x), critic(image)),
            "tags": tf.losses.sparse_softmax_cross_entropy(tf.zeros([3, 4], tf.int32), tags),
        }
"""
SLIM = """
    import tensorflow as tf
    slim = tf.contrib.slim

    def extra(x, training):
        x = slim.conv2d(x, 3, 3, normalizer_fn=slim.batch_norm, normalizer_params={"is_training": training})
        x = slim.separable_conv2d(slim.dropout(x, 0.8, is_training=training), 2, 3, 1)
        first = {"data_format": "channels_first"}
        x = tf.layers.conv2d_transpose(tf.transpose(x, [0, 3, 1, 2]), 2, 3, (2, 1), "same", **first)
        x = tf.layers.max_pooling2d(tf.layers.batch_normalization(x, 1, training=training), 2, (2, 1), "same", **first)
        x = tf.nn.conv2d(x, tf.get_variable("mix", [1, 1, 2, 2]), [1, 1, 1, 1], "SAME", data_format="NCHW")
        x = tf.transpose(x, [0, 2, 3, 1])
        rows, _ = tf.contrib.rnn.LSTMBlockFusedCell(2, use_peephole=True)(x[:, :, 0], dtype=tf.float32)
        for cell in (tf.contrib.rnn.LSTMBlockCell(2), tf.contrib.rnn.GRUBlockCellV2(2)):
            step, _ = cell(rows[:, 0], cell.zero_state(3, tf.float32))
            x += step[:, None, None]
        return slim.instance_norm(slim.layer_norm(tf.nn.swish(x)))
"""
PLAIN = """
    def extra(x, training):
        return x
"""


def check_networks(folder: Path, python: str | None) -> None:
    reference = record_folder(folder, python)
    assert reference.passes == ("eval", "train", "losses", "resized"), reference.failed.get("losses")
    assert reference.weights["generator/conv2d/kernel"].layer == "generator/conv2d"
    assert not reference.weights["generator/switched/moving_mean"].trainable
    assert [reference.weights[name].shape for name in reference.weights if reference.weights[name].loaded] == [
        (3, 3, 2, 4),
        (4,),
    ]
    assert "generator/switched/moving_variance" in reference.observed("train", "probe").updated
    assert not reference.observed("eval", "probe").updated
    assert "critic/gain" in reference.observed("losses", "probe").gradients
    assert_faithful(reference, limit=1e-3)


@pytest.mark.slow
def test_on_old_tensorflow(make_folder: Callable[..., Path], tf1_python: str) -> None:
    check_networks(make_folder({"reference.py": SLIM + NETWORKS, "port.toml": SETTINGS, "port.py": ""}), tf1_python)


@pytest.mark.slow
def test_through_compat(make_folder: Callable[..., Path]) -> None:
    check_networks(make_folder({"reference.py": COMPAT + PLAIN + NETWORKS, "port.toml": SETTINGS, "port.py": ""}), None)


@pytest.mark.slow
def test_a_keras_model_of_tensorflow_1(make_folder: Callable[..., Path], tf1_python: str) -> None:
    source = """
        import numpy as np
        import tensorflow as tf
        layers = tf.keras.layers

        def build():
            model = tf.keras.Sequential([
                layers.Conv1D(3, 3, input_shape=(7, 2), kernel_regularizer=tf.keras.regularizers.l2(), name="conv"),
                layers.BatchNormalization(name="norm"),
                layers.Dropout(0.3),
                layers.LSTM(4),
                layers.Dense(2, name="head"),
            ])
            model.layers[-1].set_weights([np.arange(8.0).reshape(4, 2), np.zeros(2)])
            model.compile("sgd", "mse")
            return model
    """
    folder = make_folder({"reference.py": source, "port.toml": "[targets.y]\nshape = [2, 2]", "port.py": ""})
    reference = record_folder(folder, tf1_python)
    assert [name for name, weight in reference.weights.items() if weight.loaded] == ["head/kernel", "head/bias"]
    assert reference.value("head/kernel", "built")[3, 1] == 7
    assert set(reference.observed("train", "probe").updated) == {"norm/moving_mean", "norm/moving_variance"}
    assert len(reference.observed("losses", "probe").outputs) == 3
    assert_faithful(reference)


@pytest.mark.slow
def test_a_placeholder_that_nobody_feeds(make_folder: Callable[..., Path], tf112_python: str) -> None:
    source = """
        import tensorflow as tf
        def build():
            return lambda x, lengths: x * tf.placeholder(tf.float32, [], name="keep")
    """
    with pytest.raises(UserError, match=r"own placeholder `keep` \(made at .*reference.py:3\)"):
        record_folder(make_folder({"reference.py": source, "port.toml": SETTINGS, "port.py": ""}), tf112_python)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "remedy"),
    [
        ("tf.get_variable('w', [2])", "This code needs TensorFlow 1"),
        ("tf.compat.v1.layers.dense(x, 2)", "This code needs Keras 2"),
    ],
)
def test_old_code_on_new_tensorflow_gets_its_remedy(make_folder: Callable[..., Path], body: str, remedy: str) -> None:
    source = f"import tensorflow as tf\ndef build():\n    return lambda x, lengths: {body}\n"
    with pytest.raises(UserError, match=remedy):
        record_folder(make_folder({"reference.py": source, "port.toml": SETTINGS, "port.py": ""}))


def test_a_loop_still_runs_in_order_once_it_has_a_gradient(monkeypatch: pytest.MonkeyPatch) -> None:
    """Whichever Enter runs first sets the loop's parallelism, and steps that overlap would swap their draws."""
    import tensorflow as tf
    from tensorflow.python.ops import control_flow_util

    from portproof_worker.notes import Notes

    monkeypatch.setattr(control_flow_util, "ENABLE_CONTROL_FLOW_V2", False)
    with tf.Graph().as_default() as graph:
        notes, x = Notes(), tf.constant(1.0)
        notes.top = graph
        with notes.taking():
            _, y = tf.while_loop(lambda i, y: i < 4, lambda i, y: (i + 1, y * tf.random.uniform([])), [0, x])
        tf.gradients(y, x)
    assert {op.get_attr("parallel_iterations") for op in graph.get_operations() if op.type == "Enter"} == {1}


@pytest.mark.slow
def test_scatter_writes_random_integers_and_ctc_on_old_tensorflow(
    make_folder: Callable[..., Path], tf1_python: str
) -> None:
    source = """
        import tensorflow as tf

        def build():
            return {"centres": tf.get_variable("centres", [4, 5], trainable=False), "w": tf.get_variable("w", [2, 5])}

        def forward(model, x, lengths):
            scores = tf.tensordot(x[:, :, 0], model["w"], 1)
            centres = tf.scatter_sub(model["centres"], lengths, 0.1 * scores[:, 0])
            picked = tf.gather(centres, tf.random_uniform([3], 0, 4, tf.int32)) + tf.random_shuffle(scores[:, 1])
            crops = tf.image.crop_and_resize(x, [[0.1, 0.2, 0.8, 0.7]], [1], [3, 3])
            return scores, picked, tf.multinomial(picked, 2), tf.fake_quant_with_min_max_args(crops)

        def losses(model, x, lengths):
            scores = forward(model, x, lengths)[0]
            labels = tf.SparseTensor([[0, 0], [1, 0], [2, 0]], lengths, [3, 1])
            return tf.reduce_mean(tf.nn.ctc_loss(labels, scores, [8] * 3, time_major=False))
    """
    reference = record_folder(make_folder({"reference.py": source, "port.toml": SETTINGS, "port.py": ""}), tf1_python)
    assert list(reference.observed("eval", "probe").updated) == ["centres"]
    assert_faithful(reference)
