"""Each family of rules against real TensorFlow: outputs and gradients, many operations to a graph."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import pytest
import tensorflow as tf
import torch
from twin.twin_kit import Replaying, assert_faithful, record, run_twin, spec

from portproof.checks.recordings import Recordings
from portproof.errors import UserError
from portproof.frontends.twin import rules  # noqa: F401
from portproof.frontends.twin.registry import RULES, rule
from portproof_shared import operations


def fixed(*shape: int) -> np.ndarray:
    return np.random.RandomState(len(shape)).uniform(-1, 1, shape).astype(np.float32).round(1)


def recorded(function: Callable[[Any], dict[str, Any]], *shape: int, gradients: bool = True) -> Any:
    """`function` of an input that is shifted by a weight, so that the weight's gradient is the input's."""

    def build() -> Any:
        module = tf.Module()
        module.shift = tf.Variable(tf.random.normal(shape))
        return module

    def forward(model: Any, x: Any) -> Any:
        return function(x + model.shift)

    def losses(model: Any, x: Any) -> Any:
        results = [result for result in tf.nest.flatten(forward(model, x)) if result.dtype == tf.float32]
        return tf.add_n([tf.reduce_mean(tf.sin(result)) for result in results])

    functions = {"forward": forward, "losses": losses} if gradients else {"forward": forward}
    return record(build, [spec("x", *shape)], checks=["gradients"], **functions)


def test_the_worker_knows_exactly_the_operations_that_have_rules() -> None:
    assert {*operations.FULL_RULES, *operations.PARTIAL_RULES} == set(RULES)


def test_a_second_rule_for_one_operation_is_refused() -> None:
    with pytest.raises(ValueError, match="two rules are for Relu"):
        rule("Relu")(lambda call: None)


def test_elementwise_operations() -> None:
    def function(x: Any) -> dict[str, Any]:
        unit, positive, y = tf.tanh(x) * 0.9, tf.abs(x) + 1.5, x[::-1]
        whole = tf.cast(x * 5, tf.int32)
        anywhere = "Asinh Atan Ceil Cos Cosh Elu Erf Erfc Exp Expm1 Floor Neg Relu Relu6 Rint Round Selu Sigmoid Sign"
        anywhere += " Sin Sinh Softplus Softsign Square IsFinite IsInf IsNan"
        results = {name: getattr(tf.raw_ops, name)(**{_argument(name): x}) for name in anywhere.split()}
        results |= {name: getattr(tf.raw_ops, name)(x=unit) for name in ["Acos", "Asin", "Atanh", "Erfinv", "Tan"]}
        for name in ["Acosh", "Digamma", "Inv", "Lgamma", "Log", "Log1p", "Reciprocal", "Rsqrt", "Sqrt"]:
            results[name] = getattr(tf.raw_ops, name)(x=positive)
        for name in ["Div", "DivNoNan", "FloorMod", "Maximum", "Minimum", "MulNoNan", "SquaredDifference", "Xlogy"]:
            results[name] = getattr(tf.raw_ops, name)(x=x, y=positive[::-1])
        for name in ["Div", "FloorDiv", "FloorMod", "Mod", "TruncateDiv", "TruncateMod", "BitwiseXor", "Less"]:
            results["whole " + name] = getattr(tf.raw_ops, name)(x=whole, y=3)
        return results | {
            "numbers": [2.0 - x, 2.0 / positive, 2.0**x, positive**1.5, tf.maximum(0.2, x), x > 0.1, x // 0.3],
            "zero": [tf.math.divide_no_nan(x, tf.nn.relu(y)), tf.math.xdivy(tf.nn.relu(x), positive)],
            "clips": [tf.clip_by_value(x, -0.5, 0.7), tf.nn.leaky_relu(x, 0.3), tf.atan2(x, y)],
            "select": [tf.where(x > y, x, 0.5), tf.compat.v1.where(x[:, 0] > 0, x, y), tf.where(True, x, y)],
            "logic": tf.logical_or(tf.logical_and(x > 0, ~(y > 0)), tf.equal(whole, 1)),
            "stopped": tf.stop_gradient(x) * x + tf.add_n([x, y, x]) + tf.cast(tf.cast(x, tf.float64), tf.float32),
        }

    assert_faithful(recorded(function, 3, 5))


def _argument(name: str) -> str:
    return "features" if name in ("Elu", "Relu", "Relu6", "Selu", "Softplus", "Softsign") else "x"


def test_reductions_and_products() -> None:
    def function(x: Any) -> dict[str, Any]:
        square = tf.matmul(x, x, transpose_b=True) + 3 * tf.eye(3)
        reducers = [tf.reduce_sum, tf.reduce_mean, tf.reduce_max, tf.reduce_min, tf.reduce_prod, tf.reduce_logsumexp]
        return {
            "reduce": [[f(x), f(x, [0, -1], keepdims=True), f(x, [])] for f in reducers],
            "logic": [tf.reduce_all(x > -1, 1), tf.reduce_any(x > 1), tf.reduce_mean(tf.cast(x * 9, tf.int32), 1)],
            "arg": [tf.argmax(x, 1), tf.argmin(x, -1), *tf.math.top_k(x, 2), tf.sort(x, 1), tf.norm(x, axis=1)],
            "scan": [tf.cumsum(x, 1, exclusive=True, reverse=True), tf.math.cumprod(x, 2), tf.nn.l2_loss(x)],
            "soft": [tf.nn.softmax(x, 1), tf.nn.log_softmax(x), tf.nn.l2_normalize(x, -1), *tf.nn.moments(x, [1])],
            "entropy": [
                tf.nn.softmax_cross_entropy_with_logits(tf.nn.softmax(x[::-1]), x),
                tf.nn.sparse_softmax_cross_entropy_with_logits([[0, 1, 4], [3, 3, 2]], x),
                tf.nn.sigmoid_cross_entropy_with_logits(tf.sigmoid(x[::-1]), x),
            ],
            "products": [x @ fixed(5, 4), tf.matmul(x, x, adjoint_a=True), tf.einsum("bij,bkj->ik", x, x)],
            "tensordot": tf.tensordot(x, fixed(3, 5, 2), 2),
            "algebra": [tf.linalg.inv(square), tf.linalg.logdet(square), tf.linalg.slogdet(square)[1]],
            "solve": [tf.linalg.solve(square, x), tf.linalg.triangular_solve(square, x), tf.linalg.trace(square)],
        }

    assert_faithful(recorded(function, 2, 3, 5))


def test_moves_and_indexing() -> None:
    def function(x: Any) -> dict[str, Any]:
        pads = [[[0, 0], [1, 2], [2, 0], [0, 0]], [[0, 0], [1, 1], [1, 0], [0, 0]], [[1, 0], [0, 0], [0, 0], [2, 1]]]
        rows = tf.cast(x[:, :, 0, 0] > 0, tf.int32)
        return {
            "slices": [
                x[1, ..., ::-1],
                x[:, None, -1:0:-2, 1:5:3],
                x[..., None, -2],
                tf.slice(x, [0, 1, 0, 2], [-1, 2, 6, -1]),
            ],
            "pads": [tf.pad(x, p, mode) for p in pads for mode in ("CONSTANT", "REFLECT", "SYMMETRIC")],
            "value": tf.pad(x, pads[0], constant_values=0.5),
            "split": [*tf.split(x, 2, -1), *tf.split(x, [1, -1, 2], 2), *tf.unstack(x, axis=1)],
            "join": [tf.concat([x, tf.ones_like(x)], -2), tf.stack([x, -x], -2), tf.tile(x, [1, 2, 1, 3])],
            "order": [tf.roll(x, [1, -2], [1, 2]), tf.reverse(x, [1, 3]), tf.repeat(x, 2, 1), tf.transpose(x)],
            "blocks": [tf.nn.depth_to_space(x, 2), tf.nn.space_to_depth(x, 2)],
            "batches": tf.batch_to_space(2 * tf.space_to_batch(x, [2, 3], [[1, 1], [0, 3]]), [3, 2], [[0, 1], [2, 0]]),
            "gather": [
                tf.gather(x, [[1, 0], [3, 3]], axis=2),
                tf.gather(x[0, 0], rows),
                tf.gather(x, rows, batch_dims=1),
                tf.gather(x, rows, axis=2, batch_dims=1),
                tf.gather_nd(x, [[0, 1], [1, 3]]),
                tf.boolean_mask(x, rows > 0),
            ],
            "scatter": [
                tf.scatter_nd([[2], [0]], x, [3, 4, 6, 8]),
                tf.tensor_scatter_nd_update(x, [[0, 1]], x[1, :1]),
                tf.math.unsorted_segment_sum(x, rows - 1, 2),
                tf.math.unsorted_segment_max(x[0], [1, 0, 1, 0], 2),
                tf.math.segment_mean(x[0], [0, 0, 2, 2]),
                *tf.dynamic_partition(x, rows, 2),
            ],
            "hot": [tf.one_hot(rows - 1, 3), tf.one_hot(rows, 3, 0.9, 0.05, axis=1), tf.sequence_mask(rows[0] + 1, 3)],
            "matrices": [tf.linalg.band_part(x, 1, 0), tf.linalg.diag(x), tf.linalg.set_diag(x, -x[..., 0])],
            "lengths": tf.reverse_sequence(x, [2, 5], seq_axis=2, batch_axis=0),
            "made": [tf.fill(tf.shape(x)[:2], x[0, 0, 0, 0]), tf.linspace(0.0, 1.0, 8) * x, tf.range(1.0, 9.0) * x],
        }

    assert_faithful(recorded(function, 2, 4, 6, 8))


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
def test_windows(padding: str) -> None:
    def function(x: Any) -> dict[str, Any]:
        line, volume, small = x[:, 0], tf.stack([x, -x, x * x], 1), x[:, :4, :5]
        spread = [2, 8, 9, 2] if padding == "SAME" else [2, 10, 11, 2]
        return {
            "conv": [tf.nn.conv2d(x, fixed(k, 3, 4, 2), s, padding) for k in (1, 2, 5) for s in (1, 2, 3)],
            "explicit": tf.nn.conv2d(x, fixed(3, 3, 4, 2), 2, [[0, 0], [0, 2], [1, 0], [0, 0]]),
            "dilated": [
                tf.nn.atrous_conv2d(x, fixed(3, 2, 4, 2), 3, padding),
                tf.nn.convolution(line, fixed(3, 4, 2), padding=padding, dilations=2),
                tf.nn.depthwise_conv2d(x, fixed(3, 3, 4, 2), [1] * 4, padding, dilations=[2, 3]),
            ],
            "other": [
                tf.nn.conv1d(line, fixed(4, 4, 3), 2, padding),
                tf.nn.conv3d(volume, fixed(2, 3, 3, 4, 2), [1, 1, 2, 2, 1], padding),
                tf.nn.separable_conv2d(x, fixed(3, 3, 4, 2), fixed(1, 1, 8, 3), [1, 2, 2, 1], padding),
            ],
            "transposed": [
                tf.nn.conv2d_transpose(small, fixed(3, 3, 2, 4), spread, 2, padding),
                tf.nn.conv2d_transpose(small, fixed(1, 1, 2, 4), [2, 8, 10, 2], 2, padding),
                tf.nn.conv1d_transpose(small[:, 0], fixed(3, 2, 4), spread[:1] + spread[2:], 2, padding),
            ],
            "pools": [pool(x, k, s, padding) for pool in (tf.nn.max_pool, tf.nn.avg_pool) for k, s in ((2, 2), (3, 2))],
            "pools 1-D": [tf.nn.max_pool1d(line, 3, 2, padding), tf.nn.avg_pool1d(line, 4, 1, padding)],
            "pools 3-D": [tf.nn.max_pool3d(volume, 2, 2, padding), tf.nn.avg_pool3d(volume, 2, 2, padding)],
            "positions": list(tf.nn.max_pool_with_argmax(x, 3, 2, padding)),
            "channels first": [
                tf.nn.conv2d(x, fixed(3, 2, 8, 2), [1, 1, 2, 1], padding, "NCHW"),
                tf.nn.avg_pool(x, [3, 2], 2, padding, "NCHW"),
                tf.nn.depth_to_space(x, 2, data_format="NCHW"),
            ],
            "patches": tf.image.extract_patches(x, [1, 3, 2, 1], [1, 2, 1, 1], [1, 1, 2, 1], padding),
            "response": tf.nn.local_response_normalization(x, 1, 2.0, 0.3, 0.75),
        }

    assert_faithful(recorded(function, 2, 8, 9, 4))


def test_resizes() -> None:
    def function(x: Any) -> dict[str, Any]:
        old = tf.compat.v1.image
        results = {}
        for size in ([14, 20], [3, 7], [10, 1], [21, 13]):
            for method in ["nearest", "bilinear", "bicubic", "area", "lanczos3", "gaussian", "mitchellcubic"]:
                for antialias in (False, True):
                    results[f"{size} {method} {antialias}"] = tf.image.resize(x, size, method, antialias=antialias)
            for resize in (old.resize_nearest_neighbor, old.resize_bilinear, old.resize_bicubic, old.resize_area):
                for corners in (False, True):
                    results[f"{size} {resize.__name__} {corners}"] = resize(x, size, align_corners=corners)
        return results

    assert_faithful(recorded(function, 1, 7, 10, 2, gradients=False), limit=1e-5)


def test_sparse_tensors_and_searches() -> None:
    def function(x: Any) -> dict[str, Any]:
        sparse = tf.SparseTensor([[0, 1], [1, 0], [1, 3], [2, 2]], x[0], [3, 4])
        small = tf.cast(10 * tf.abs(x), tf.int32)
        edges = tf.sort(tf.round(x))
        return {
            "product": tf.sparse.sparse_dense_matmul(sparse * x, x, adjoint_b=True),
            "turned": tf.sparse.sparse_dense_matmul(sparse / (x * x + 1), x, adjoint_a=True),
            "sum": tf.sparse.add(sparse, x),
            "dense": tf.sparse.to_dense(sparse, 2.0),
            "stored": tf.stop_gradient(
                tf.raw_ops.SparseDenseCwiseAdd(
                    sp_indices=sparse.indices, sp_values=x[0], sp_shape=tf.shape(x, tf.int64), dense=x[1]
                )
            ),
            "bounds": [tf.searchsorted(edges, tf.round(x), side) for side in ("left", "right")],
            "shifts": tf.bitwise.left_shift(tf.bitwise.right_shift(small, 1), small % 3),
        }

    assert_faithful(recorded(function, 3, 4))


def sparse_dropout(x: Any) -> Any:
    sparse = tf.SparseTensor(np.argwhere(np.ones(x.shape)), tf.reshape(x, [-1]), x.shape)
    return tf.sparse.retain(sparse, tf.random.uniform([x.shape.num_elements()]) < 0.5) * 2.0


def test_sparse_dropout_keeps_its_shapes_under_other_draws() -> None:
    def function(x: Any) -> dict[str, Any]:
        return {"y": tf.sparse.sparse_dense_matmul(sparse_dropout(x), fixed(6, 2))}

    reference = recorded(function, 5, 6, gradients=False)
    assert_faithful(reference)
    # A replay holds the shapes that were recorded, so none may count the kept cells.
    graph = Recordings(reference, 0).graph("eval")
    assert "nonzero" not in {node.op for node in graph.live}


def test_a_stored_result_that_no_longer_fits_names_the_operation() -> None:
    def function(x: Any) -> dict[str, Any]:
        kept = tf.boolean_mask(x, tf.random.uniform([2000]) < 0.5)
        return {"y": tf.reduce_sum(kept + tf.numpy_function(np.sin, [kept], tf.float32))}

    reference = recorded(function, 2000, gradients=False)
    marks = Replaying(reference.observed("eval", "probe"))
    marks.draw = lambda key, kind, shape: torch.zeros(shape)
    weights = {name: torch.from_numpy(reference.value(name, "probe")) for name in reference.weights}
    with pytest.raises(UserError, match="can't follow the reference's AddV2"):
        reference.run("eval", {"x": torch.zeros(2000)}, weights, marks)


def test_spectra() -> None:
    def function(x: Any) -> dict[str, Any]:
        spectrum = tf.signal.stft(x, 16, 6, 32)
        mel = tf.abs(spectrum) @ tf.signal.linear_to_mel_weight_matrix(5, 17, 8000, 100, 3800)
        return {
            "mfcc": tf.signal.mfccs_from_log_mel_spectrograms(tf.math.log(mel + 0.1)),
            "parts": [tf.math.real(spectrum), tf.math.imag(tf.signal.fft(tf.complex(x, -x)))],
            "padded": tf.abs(tf.signal.stft(x, 15, 4, pad_end=True)),
            "back": tf.signal.inverse_stft(spectrum, 16, 6, 32),
        }

    reference = recorded(function, 2, 50)
    assert_faithful(reference)
    assert not reference.constants


def test_a_gradient_penalty() -> None:
    def function(x: Any) -> dict[str, Any]:
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.nn.leaky_relu(tf.nn.bias_add(tf.nn.conv2d(x, fixed(3, 3, 2, 4), 2, "SAME"), fixed(4)))
            y = tf.nn.avg_pool(tf.tanh(y + tf.image.resize(y[:, :3, :2], [4, 4])), 2, 2, "SAME")
            y = tf.concat([tf.nn.elu(y)[:, 1:, ::2], tf.nn.max_pool(tf.nn.relu(y), 2, 2, "VALID")], -1)
            score = tf.reduce_mean(tf.sigmoid(y) * y, [1, 2])
        return {"slope": 100 * tape.gradient(score, x)}

    assert_faithful(recorded(function, 2, 7, 8, 2))


def test_the_twin_runs_in_float64() -> None:
    def function(x: Any) -> dict[str, Any]:
        y = tf.nn.avg_pool(tf.image.resize(tf.nn.conv2d(x, fixed(3, 3, 2, 2), 1, "SAME"), [7, 9]), 3, 2, "SAME")
        return {"y": tf.nn.local_response_normalization(y) * tf.cast(y > 0, tf.float32)}

    reference = recorded(function, 1, 4, 4, 2, gradients=False)
    single, double = run_twin(reference)[0]["y"], run_twin(reference, double=True)[0]["y"]
    assert double.dtype == torch.float64
    torch.testing.assert_close(double.float(), single)
