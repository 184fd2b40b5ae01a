"""Keras's VGG19, with random weights."""

import keras


def build():
    return keras.applications.VGG19(weights=None, input_shape=(224, 224, 3), classifier_activation=None)
