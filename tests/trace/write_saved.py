"""Saves one small network in every format that this interpreter's TensorFlow writes: write_saved.py FOLDER.

Each computes relu(x @ KERNEL + BIAS). Runs on Python 3.6 too.
"""

import os
import sys

import numpy as np
import tensorflow as tf

KERNEL = np.sin(np.arange(12, dtype="float32")).reshape(3, 4)
BIAS = np.array([0.5, -0.25, 0.1, 0.3], "float32")


def keras_model(keras, *more):
    dense = keras.layers.Dense(4, activation="relu", name="dense", input_shape=(3,))
    model = keras.Sequential([dense, *more])
    dense.set_weights([KERNEL, BIAS])
    return model


def write_tensorflow_1():
    x = tf.placeholder(tf.float32, [None, 3], name="features")
    initial = {"kernel_initializer": tf.constant_initializer(KERNEL), "bias_initializer": tf.constant_initializer(BIAS)}
    y = tf.identity(tf.layers.dense(x, 4, tf.nn.relu, **initial), name="scores")
    tf.train.AdamOptimizer().minimize(tf.reduce_sum(y))
    tf.train.ExponentialMovingAverage(0.9).apply(tf.trainable_variables())
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        tf.train.Saver().save(session, os.path.abspath("run/model.ckpt"), global_step=7)
        tf.train.Saver(write_version=1).save(session, "./one_file.ckpt")
        tf.saved_model.simple_save(session, "tf1_saved_model", {"features": x}, {"scores": y})
        frozen = tf.graph_util.convert_variables_to_constants(session, session.graph_def, ["scores"])
        tf.train.write_graph(frozen, ".", "frozen.pb", as_text=False)
        tf.train.write_graph(session.graph_def, ".", "unfrozen.pb", as_text=False)
    tf.reset_default_graph()
    keras_model(tf.keras).save("old.h5")


def write_tensorflow_2():
    import keras
    import tf_keras

    for name, package in (("keras3", keras), ("keras2", tf_keras)):
        model = keras_model(package)
        model.save(name + ".keras")
        model.save(name + ".h5")
        model.save_weights(name + ".weights.h5")
    model.save("keras2_saved_model")
    model.save_weights("keras2_weights/ckpt")
    keras_model(keras, keras.layers.Lambda(lambda x: x + 0)).save("lambda.keras")
    keras_model(tf_keras, tf_keras.layers.Lambda(lambda x: x + 0)).save("lambda.h5")

    module = tf.Module()
    module.kernel, module.bias = tf.Variable(KERNEL), tf.Variable(BIAS)
    serve = tf.function(lambda features: {"scores": tf.nn.relu(features @ module.kernel + module.bias)})
    tf.saved_model.save(module, "tf2_saved_model", serve.get_concrete_function(tf.TensorSpec([None, 3])))


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    write_tensorflow_1() if tf.__version__.startswith("1.") else write_tensorflow_2()
