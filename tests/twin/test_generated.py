"""Each rule's value and gradient against TensorFlow's, on generated attributes."""

import itertools
import zlib

import numpy as np
import pytest
import tensorflow as tf
from twin.generated import CASES, Generator
from twin.twin_kit import assert_faithful, record, run_twin, spec

from portproof_shared.operations import WRITES


def recorded(use, seed, gradient=True, trials=2):
    """Every tensor that `use` asks for has its own weight, so that each gradient is compared by itself."""

    def forward(model, x):
        names = map("w{}".format, itertools.count())

        def weight(shape, trainable=True):
            if not hasattr(model, name := next(names)):
                setattr(model, name, tf.Variable(tf.random.normal(shape), trainable=trainable))
            return getattr(model, name)

        return tf.nest.flatten([use(Generator(seed + trial, weight)) for trial in range(trials)])

    def losses(model, x):
        results = [each for each in forward(model, x) if each.dtype == tf.float32]
        return tf.add_n([tf.reduce_sum(tf.sin(each + 0.3)) for each in results])

    return record(
        tf.Module, [spec("x", 1)], checks=["gradients"], forward=forward, **{"losses": losses} if gradient else {}
    )


def operations(reference):
    graph = reference.trace.section("graph/eval")
    return {node["op"] for body in (graph["body"], *graph["functions"].values()) for node in body["nodes"]}


@pytest.mark.parametrize("kind", CASES)
@pytest.mark.parametrize("trials", [1, pytest.param(8, marks=pytest.mark.slow)])
def test_a_rule_gives_tensorflows_value_and_gradient(kind, trials):
    use, gradient = CASES[kind]
    reference = recorded(use, zlib.crc32(kind.encode()) % 1000, gradient, trials)
    assert kind in operations(reference)
    assert not gradient or reference.observed("losses", "probe").gradients
    assert_faithful(reference)


@pytest.mark.parametrize("kind", [kind for kind in WRITES if "Resource" in kind and hasattr(tf.raw_ops, kind)])
def test_a_partial_write_is_followed_and_read_in_the_same_pass(kind):
    def use(g):
        table, op = g.weight([5, 3], trainable=False), getattr(tf.raw_ops, kind)
        if "Strided" in kind:
            table[1:3, :: g.pick(2, -2)].assign(g.x(2, 2))
        elif "Nd" in kind:
            op(ref=table.handle, indices=g.ids(3, 4, 2), updates=g.x(4))
        else:
            op(resource=table.handle, indices=g.ids(5, 4), updates=g.x(*g.pick([4, 3], []), low=0.5))
        return table * g.x(5, 3)

    reference = recorded(use, 0, trials=3)
    assert kind in operations(reference) and len(reference.observed("eval", "probe").updated) == 3
    assert_faithful(reference)


@pytest.mark.parametrize(
    "use",
    [
        lambda g: tf.random.uniform([3, 4], g.size(-3, 3), g.pick(5, 1000), g.pick(tf.int32, tf.int64)),
        lambda g: tf.random.stateless_uniform([6], [1, 2], 2, 9, tf.int32),
        lambda g: [tf.random.shuffle(g.tied(7, 1)), tf.random.shuffle(tf.range(6))],
        lambda g: tf.random.experimental.stateless_shuffle(g.x(5, 2), [1, 2]),
        lambda g: [
            tf.random.categorical(3 * g.x(4, 5), g.size()),
            tf.random.stateless_categorical(g.x(2, 9), 3, [1, 2]),
        ],
    ],
)
def test_random_whole_numbers_follow_from_the_stored_uniform_sample(use):
    reference = recorded(use, 0, gradient=False)
    assert_faithful(reference, limit=0)
    samples = np.concatenate([each.ravel() for each in reference.observed("eval", "probe").draws.values()])
    assert 0 < samples.min() < samples.max() < 1


def test_a_gamma_follows_from_the_stored_uniform_sample_and_has_tensorflows_gradient():
    def use(g):
        alpha = g.x(3, low=0.2, high=5)
        return [tf.random.gamma([4], alpha, 2.0), tf.random.stateless_gamma([2, 3], [1, 2], alpha)]

    assert_faithful(recorded(use, 0), limit=1e-3)


def broken_gradient(g):
    @tf.custom_gradient
    def rounded(x):
        return tf.round(x), lambda upstream: upstream * float(upstream.numpy().sum())

    return rounded(g.x(3))


def unmerged_ctc(g):
    labels = tf.sparse.from_dense(g.ids(3, 2, 3) + 1)
    return tf.compat.v1.nn.ctc_loss(labels, g.x(6, 2, 5), [6, 6], ctc_merge_repeated=False)


@pytest.mark.parametrize(
    "use",
    [
        lambda g: tf.raw_ops.ScaleAndTranslate(
            images=g.x(1, 4, 4, 1), size=[5, 5], scale=[2.0, 1], translation=[1.0, 0]
        ),
        lambda g: tf.nn.ctc_loss([[1, 1, 1]], g.x(4, 1, 3), [3], [4]),
        unmerged_ctc,
        broken_gradient,
    ],
)
def test_what_a_rule_declines_comes_from_the_stored_result(use):
    reference = recorded(use, 0, gradient=False, trials=1)
    assert run_twin(reference)[3].stored
    assert_faithful(reference, opaque=True)
