"""Keras's MobileNetV2, with random weights."""

import keras


def build():
    return keras.applications.MobileNetV2(weights=None, input_shape=(64, 64, 3), classifier_activation=None)
