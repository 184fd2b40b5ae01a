"""Keras's ResNet50, with random weights."""

import keras


def build():
    return keras.applications.ResNet50(weights=None, input_shape=(64, 64, 3), classifier_activation=None)
