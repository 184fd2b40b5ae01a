"""A recurrent model, with its tape inside a tf.function."""

import keras
import numpy as np
import tensorflow as tf

model = keras.Sequential(
    [keras.layers.Embedding(11, 4), keras.layers.GRU(5, return_sequences=True), keras.layers.Dense(11)]
)
optimizer = keras.optimizers.SGD(0.1)


@tf.function
def step(given, wanted):
    with tf.GradientTape() as tape:
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)(wanted, model(given, training=True))
    optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)


tokens = np.load("tokens.npy")
for batch in tf.data.Dataset.from_tensor_slices((tokens[:, :-1], tokens[:, 1:])).shuffle(24).batch(8).repeat(5):
    step(*batch)
