"""TensorFlow 1: one model and one tf.data pipeline, under an Estimator or a MonitoredTrainingSession."""

# ruff: noqa: B905 (Python 3.6 runs this)
import numpy as np
import tensorflow as tf

tf.app.flags.DEFINE_bool("estimator", False, "")


def batches():
    data = np.load("pictures.npz")
    return tf.data.Dataset.from_tensor_slices((data["x"], data["y"])).shuffle(24).repeat().batch(8)


def held():
    data = np.load("pictures.npz")
    return tf.data.Dataset.from_tensor_slices((data["held_x"], data["held_y"])).batch(8)


def model(features, labels, mode=tf.estimator.ModeKeys.TRAIN):
    x = tf.layers.conv2d(tf.to_float(features) / 255, 4, 3, activation=tf.nn.relu)
    loss = tf.losses.sparse_softmax_cross_entropy(labels, tf.layers.dense(tf.layers.flatten(x), 3))
    step = tf.train.get_or_create_global_step()
    optimizer = tf.train.GradientDescentOptimizer(tf.train.exponential_decay(0.1, step, 30, 0.5, staircase=True))
    gradients, variables = zip(*optimizer.compute_gradients(loss))
    train = optimizer.apply_gradients(zip(tf.clip_by_global_norm(gradients, 2.0)[0], variables), step)
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train)


def main(_):
    if tf.app.flags.FLAGS.estimator:
        estimator = tf.estimator.Estimator(model, config=tf.estimator.RunConfig(tf_random_seed=1))
        while True:
            estimator.train(batches, steps=24).evaluate(held)
    train = model(*batches().make_one_shot_iterator().get_next()).train_op
    with tf.train.MonitoredTrainingSession(hooks=[tf.train.StopAtStepHook(100000)]) as session:
        while not session.should_stop():
            session.run(train)


tf.app.run()
