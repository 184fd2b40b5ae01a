"""A network that repaints photos, trained against a frozen VGG-style network's features. TensorFlow graph mode."""

import glob

import numpy as np
import tensorflow.compat.v1 as tf

tf.disable_eager_execution()

SIZE, BATCH, STEPS = 32, 4, 40000
IMAGENET_MEAN = [0.485, 0.456, 0.406]


def conv(x, name, width, size=3, stride=1):
    with tf.variable_scope(name):
        shape = [size, size, int(x.shape[-1]), width]
        kernel = tf.get_variable("kernel", shape, initializer=tf.random_normal_initializer(stddev=0.05))
        bias = tf.get_variable("bias", [width], initializer=tf.zeros_initializer())
        return tf.nn.conv2d(x, kernel, [1, stride, stride, 1], "SAME") + bias


def painter(photo):
    with tf.variable_scope("painter", reuse=tf.AUTO_REUSE):
        entry = tf.nn.relu(conv(photo, "entry", 8, size=5))
        x = tf.nn.relu(conv(entry, "down", 16, stride=2))
        for block in ("block1", "block2"):
            x += conv(tf.nn.relu(conv(x, block + "/a", 16)), block + "/b", 16)
        x = tf.image.resize_nearest_neighbor(x, [2 * int(x.shape[1]), 2 * int(x.shape[2])])
        x = tf.nn.relu(conv(x, "up", 8))
        return conv(x + entry, "out", 3, size=5)


def vgg(image):
    arrays = np.load("vgg.npz")
    x, features = image - IMAGENET_MEAN, []
    with tf.variable_scope("vgg", reuse=tf.AUTO_REUSE):
        for name in ("conv1", "conv2", "conv3"):
            if features:
                x = tf.nn.max_pool(x, [1, 2, 2, 1], [1, 2, 2, 1], "VALID")
            kernel = tf.get_variable(name + "/kernel", initializer=arrays[name + "_kernel"], trainable=False)
            bias = tf.get_variable(name + "/bias", initializer=arrays[name + "_bias"], trainable=False)
            x = tf.nn.relu(tf.nn.conv2d(x, kernel, [1, 1, 1, 1], "SAME") + bias)
            features.append(x)
    return features


def gram(features):
    _, height, width, _ = features.shape.as_list()
    return tf.einsum("nhwc,nhwd->ncd", features, features) / (height * width)


def read(path):
    image = tf.image.decode_png(tf.read_file(path), channels=3)
    return tf.reshape(tf.image.resize_image_with_crop_or_pad(image, SIZE, SIZE), [SIZE, SIZE, 3]) / 255


def batches(folder):
    files = tf.data.Dataset.from_tensor_slices(glob.glob(folder + "/*.png")).repeat().shuffle(100)
    return tf.data.make_one_shot_iterator(files.map(read).batch(BATCH, drop_remainder=True)).get_next()


photo, painting = batches("photos"), batches("paintings")
painted, of_photo, of_painting = vgg(painter(photo)), vgg(photo), vgg(painting)
content = tf.reduce_mean(tf.square(painted[2] - of_photo[2]))
style = tf.reduce_mean(tf.square(gram(painted[1]) - gram(of_painting[1])))
train = tf.train.MomentumOptimizer(1e-6, momentum=0.9).minimize(content + 10 * style)

with tf.Session() as session:
    session.run(tf.global_variables_initializer())
    for step in range(STEPS):
        _, *terms = session.run([train, content, style])
        if step % 1000 == 0:
            print(step, *terms)
            tf.train.Saver().save(session, "checkpoints/painter")
