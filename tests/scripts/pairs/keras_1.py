"""TensorFlow 1's own Keras, whose fit runs a graph."""

import numpy as np
from tensorflow import keras

data, layers = np.load("pictures.npz"), keras.layers
model = keras.Sequential(
    [layers.Conv2D(4, 3, activation="relu", input_shape=(8, 8, 3)), layers.Flatten(), layers.Dense(3)]
)
model.compile(keras.optimizers.SGD(0.1), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
model.fit(data["x"] / 255, data["y"], 8, epochs=9, validation_data=(data["held_x"] / 255, data["held_y"]))
