import numpy as np

from portproof.checks.data.causes import by_undoing
from portproof.checks.data.samples import Both, Samples


def test_standardising_each_picture_is_a_value_range():
    random = np.random.RandomState(0)
    pictures = (random.rand(20, 8, 8, 3) * random.rand(20, 1, 1, 1) + random.rand(20, 1, 1, 1)).astype(np.float32)
    scaled = (pictures - pictures.mean((1, 2, 3), keepdims=True)) / pictures.std((1, 2, 3), keepdims=True)
    both = Both(Samples(pictures, is_whole_set=True), Samples(scaled, is_whole_set=True), 0)
    assert [reason.cause for reason in by_undoing(both)] == ["value-range"]
