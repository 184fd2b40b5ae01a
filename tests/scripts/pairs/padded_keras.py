"""Two heads of one shape, an L2 term, and sentences that are padded to the longest of each batch."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

rows = [np.tile(row, 3)[: 5 + at // 2] for at, row in enumerate(np.load("tokens.npy"))]
data = tf.data.Dataset.from_generator(lambda: rows, output_signature=tf.TensorSpec([None], tf.int64))
data = data.shuffle(24).map(lambda row: (row[:-1], (row[1:], row[1:] % 3 + 1))).padded_batch(3)
tokens = keras.Input((None,), dtype="int64")
x = layers.Dropout(0.1)(layers.Dropout(0.2)(layers.Embedding(11, 4)(tokens)))
model = keras.Model(tokens, [layers.Dense(11, kernel_regularizer="l2")(x), layers.Dense(11)(x)])
loss = keras.losses.SparseCategoricalCrossentropy(True, ignore_class=0)
model.compile(keras.optimizers.SGD(0.1), [loss, loss], loss_weights=[1.0, 0.5])
model.fit(data, epochs=3, callbacks=[keras.callbacks.ReduceLROnPlateau("loss", patience=11)])
