"""Keras 2's fit, with absl's flags. The model rescales, and ends in a softmax; the labels are one-hot."""

import os

os.environ["TF_USE_LEGACY_KERAS"] = "1"

import numpy as np
import tensorflow as tf
from absl import app, flags

DATA = flags.DEFINE_string("data", None, "")


def main(_):
    data, layers = np.load(DATA.value), tf.keras.layers
    model = tf.keras.Sequential(
        [
            layers.Rescaling(1 / 255, input_shape=(8, 8, 3)),
            layers.Conv2D(4, 3, activation="relu"),
            layers.Flatten(),
            layers.Dense(3, activation="softmax"),
        ]
    )
    model.compile(tf.keras.optimizers.SGD(0.1, global_clipnorm=2.0), "categorical_crossentropy")
    held = data["held_x"], np.eye(3)[data["held_y"]]
    halving = tf.keras.callbacks.LearningRateScheduler(lambda epoch: 0.1 * 0.5 ** (epoch // 10))
    model.fit(data["x"], np.eye(3)[data["y"]], 8, epochs=100, validation_data=held, callbacks=[halving])


app.run(main)
