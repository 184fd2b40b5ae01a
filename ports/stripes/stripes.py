"""The data of both scripts: noisy pictures, each labelled with the row of its bright stripe."""

import numpy as np


def load():
    random = np.random.RandomState(0)
    labels = random.randint(8, size=64)
    images = random.rand(64, 8, 8, 1) + np.eye(8)[labels, :, None, None]
    return images.astype("float32"), labels
