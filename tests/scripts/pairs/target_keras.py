"""A network that is fitted to a copy of itself, which is renewed every ten steps."""

import keras
import numpy as np
import tensorflow as tf

model, target = (
    keras.Sequential([keras.Input((6,)), keras.layers.Dense(5, "relu"), keras.layers.Dense(2)]) for _ in "ab"
)
target.set_weights(model.get_weights())
optimizer, rows = keras.optimizers.SGD(0.01), np.load("tokens.npy").astype("float32") / 10
for step in range(1, 10000):
    batch = np.random.randint(23, size=8)
    goal = 1 + 0.9 * tf.reduce_max(target(rows[batch + 1]), 1, keepdims=True)
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(model(rows[batch]) - goal))
    optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
    if step % 10 == 0:
        target.set_weights(model.get_weights())
