import numpy as np
import pytest

from portproof.checks.data.causes import by_undoing
from portproof.checks.data.samples import Both, Samples


def test_standardising_each_picture_is_a_value_range():
    random = np.random.RandomState(0)
    pictures = (random.rand(20, 8, 8, 3) * random.rand(20, 1, 1, 1) + random.rand(20, 1, 1, 1)).astype(np.float32)
    scaled = (pictures - pictures.mean((1, 2, 3), keepdims=True)) / pictures.std((1, 2, 3), keepdims=True)
    both = Both(Samples(pictures, is_whole_set=True), Samples(scaled, is_whole_set=True), 0)
    assert [reason.cause for reason in by_undoing(both)] == ["value-range"]


@pytest.mark.parametrize(("noise", "cause"), [(0.6, "framework"), (0.0, "value-range")])
def test_a_grey_level_is_the_decoders_only_with_noise(noise, cause):
    random = np.random.RandomState(0)
    pictures = (np.linspace(50, 200, 8)[:, None] + random.randn(20, 8, 8, 3) * 25).astype(np.float32)
    darker = (pictures - 1.3 + noise * random.randn(*pictures.shape)).astype(np.float32)
    both = Both(Samples(pictures, is_whole_set=True), Samples(darker, is_whole_set=True), 0)
    assert [reason.cause for reason in by_undoing(both)] == [cause]
