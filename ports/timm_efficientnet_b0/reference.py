"""Keras's EfficientNetB0, with random weights."""

import keras


def build():
    return keras.applications.EfficientNetB0(weights=None, input_shape=(64, 64, 3), classifier_activation=None)
