"""An eager loop over plain variables, run as a module. It sets its rate by hand."""

import keras
import numpy as np
import tensorflow as tf

data, glorot = np.load("pictures.npz"), keras.initializers.GlorotUniform
weights = [tf.Variable(each) for each in (glorot()((3, 3, 3, 4)), tf.zeros(4), glorot()((144, 3)), tf.zeros(3))]
optimizer = keras.optimizers.SGD()
for epoch in range(100):
    optimizer.learning_rate = 0.1 * 0.5 ** (epoch // 10)
    for batch in np.random.permutation(24).reshape(3, 8):
        with tf.GradientTape() as tape:
            x = tf.nn.relu(
                tf.nn.conv2d(tf.cast(data["x"][batch], tf.float32) / 255, weights[0], 1, "VALID") + weights[1]
            )
            logits = tf.matmul(tf.reshape(x, (8, -1)), weights[2]) + weights[3]
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(data["y"][batch], logits))
        gradients, _ = tf.clip_by_global_norm(tape.gradient(loss, weights), 2.0)
        optimizer.apply(gradients, weights)
