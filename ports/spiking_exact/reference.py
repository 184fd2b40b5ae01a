"""A Keras network with quantised activations (QCFS), which tells four directions of stripes apart."""

import keras
import numpy as np
from keras import layers, ops

LEVELS = 4


class QCFS(layers.Layer):
    """Clips to a learned threshold, and rounds to one of LEVELS equal steps."""

    def build(self, input_shape):
        self.threshold = self.add_weight(shape=(), initializer=keras.initializers.Constant(1.5), name="threshold")

    def call(self, x):
        x = ops.clip(x / self.threshold, 0.0, 1.0) * LEVELS
        x = x + ops.stop_gradient(ops.floor(x + 0.5) - x)
        return x * self.threshold / LEVELS


def network():
    return keras.Sequential(
        [
            keras.Input((12, 12, 1)),
            layers.Conv2D(6, 3, padding="same", name="conv1"),
            QCFS(name="act1"),
            layers.AveragePooling2D(2),
            layers.Conv2D(8, 3, padding="same", name="conv2"),
            QCFS(name="act2"),
            layers.AveragePooling2D(2),
            layers.Flatten(),
            layers.Dense(16, name="hidden"),
            QCFS(name="act3"),
            layers.Dense(4, name="readout"),
        ]
    )


def build():
    model = network()
    trained = np.load("trained.npz")
    for layer in model.layers:
        layer.set_weights([trained[f"{layer.name}.{weight.name}"] for weight in layer.weights])
    return model
