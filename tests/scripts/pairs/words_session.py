"""TensorFlow 1: a recurrent model in a loop of the graph's own."""

import numpy as np
import tensorflow as tf

tokens = tf.placeholder(tf.int32, [None, 6])
rows = tf.nn.embedding_lookup(tf.get_variable("table", [11, 4]), tokens[:, :-1])
states, _ = tf.nn.dynamic_rnn(tf.nn.rnn_cell.BasicRNNCell(5), rows, dtype=tf.float32)
loss = tf.losses.sparse_softmax_cross_entropy(tokens[:, 1:], tf.layers.dense(states, 11))
train = tf.train.GradientDescentOptimizer(0.1).minimize(loss)
with tf.Session() as session:
    session.run(tf.global_variables_initializer())
    for _ in range(5):
        for batch in np.random.permutation(np.load("tokens.npy")).reshape(3, 8, 6):
            session.run(train, {tokens: batch})
