"""An agent on a random walk, which learns each action's reward from its own steps."""

import keras
import numpy as np
import tensorflow as tf

model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(5, "tanh"), keras.layers.Dense(2)])
optimizer, state, memory = keras.optimizers.SGD(0.01), np.zeros(3, "float32"), []
for step in range(10000):
    action = int(np.argmax(model(state[None])[0].numpy() + np.random.randn(2)))
    memory.append((state, np.sin(state[:2])))
    state = (state + 0.2 * (action - 0.5) + 0.1 * np.random.randn(3)).astype("float32")
    if step >= 16:
        states, rewards = map(np.stack, zip(*(memory[at] for at in np.random.randint(step, size=8)), strict=True))
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(states) - rewards))
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
