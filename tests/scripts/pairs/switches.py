"""TensorFlow 1 with feeds: a placeholder switches a batch norm and dropout, and the weights are averaged."""

import numpy as np
import tensorflow as tf

data = np.load("pictures.npz")
pictures, labels = tf.placeholder(tf.float32, [None, 8, 8, 3]), tf.placeholder(tf.int64, [None])
training = tf.placeholder(tf.bool, [])
x = tf.layers.batch_normalization(tf.layers.conv2d(pictures / 255, 4, 3, use_bias=False), training=training)
logits = tf.layers.dense(tf.layers.dropout(tf.layers.flatten(tf.nn.relu(x)), 0.25, training=training), 3)
with tf.control_dependencies(tf.get_collection(tf.GraphKeys.UPDATE_OPS)):
    train = tf.train.GradientDescentOptimizer(0.1).minimize(tf.losses.sparse_softmax_cross_entropy(labels, logits))
average = tf.train.ExponentialMovingAverage(0.9).apply(tf.trainable_variables())
with tf.Session() as session:
    session.run(tf.global_variables_initializer())
    for _ in range(100):
        for batch in np.random.permutation(24).reshape(3, 8):
            session.run(train, {pictures: data["x"][batch], labels: data["y"][batch], training: True})
            session.run(average)
        print((session.run(logits, {pictures: data["held_x"], training: False}).argmax(1) == data["held_y"]).mean())
