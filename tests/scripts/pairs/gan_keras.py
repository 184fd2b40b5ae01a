"""A custom train_step with two optimizers, and a penalty on the critic's gradient."""

import keras
import numpy as np
import tensorflow as tf
from keras.layers import Dense


class Gan(keras.Model):
    def __init__(self):
        super().__init__()
        self.generator = keras.Sequential([keras.Input((3,)), Dense(7, "tanh"), Dense(6)])
        self.critic = keras.Sequential([keras.Input((6,)), Dense(5, "tanh"), Dense(1)])
        self.optimizers = keras.optimizers.SGD(0.01), keras.optimizers.SGD(0.02)

    def train_step(self, real):
        with tf.GradientTape(persistent=True) as tape:
            fake = self.critic(self.generator(tf.random.normal((8, 3)), training=True))
            with tf.GradientTape() as inner:
                inner.watch(real)
                score = self.critic(real)
            penalty = tf.reduce_mean(tf.square(inner.gradient(score, real)))
            losses = -tf.reduce_mean(fake), tf.reduce_mean(fake) - tf.reduce_mean(score) + 10 * penalty
        networks = self.generator.trainable_weights, self.critic.trainable_weights
        gradients = [tape.gradient(losses[at], networks[at]) for at in range(2)]
        for at in range(2):
            self.optimizers[at].apply(gradients[at], networks[at])
        return {"loss": losses[0]}


gan = Gan()
gan.compile()
gan.fit(np.load("tokens.npy").astype("float32") / 10, batch_size=8, epochs=100)
