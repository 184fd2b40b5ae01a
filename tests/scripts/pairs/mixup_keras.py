"""Mixup in a tf.data pipeline."""

import keras
import numpy as np
import tensorflow as tf


def mixed(*batch):
    share, order = tf.random.uniform([]), tf.random.shuffle(tf.range(8))
    return tuple(share * each + (1 - share) * tf.gather(each, order) for each in batch)


data = np.load("pictures.npz")
samples = tf.data.Dataset.from_tensor_slices((data["x"].astype("float32") / 255, np.eye(3, dtype="float32")[data["y"]]))
model = keras.Sequential([keras.layers.Conv2D(4, 3), keras.layers.GlobalMaxPooling2D(), keras.layers.Dense(3)])
model.compile(keras.optimizers.SGD(0.1), keras.losses.CategoricalCrossentropy(from_logits=True))
model.fit(samples.shuffle(24).batch(8).map(mixed), epochs=100)
