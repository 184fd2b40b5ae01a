"""Builds the reference, in the mode that its code left TensorFlow in."""

import random
from typing import Any, Mapping

import numpy as np
import tensorflow as tf

from portproof_shared.calling import Functions
from portproof_worker.eager import EagerSide
from portproof_worker.graphmode import GraphSide
from portproof_worker.layouts import allow_channels_first
from portproof_worker.side import Side


def open_side(functions: Functions, job: Mapping[str, Any]) -> Side:
    eager = tf.executing_eagerly() and not tf.__version__.startswith("1.")
    if not job.get("live"):
        allow_channels_first()
        seed = job["seed"] % 2**32
        random.seed(seed)
        np.random.seed(seed)
        if eager:
            tf.random.set_seed(seed)
    return EagerSide(functions, job) if eager else GraphSide(functions, job)
