"""Samples that are not images."""

import numpy as np
import pytest
import tensorflow as tf
import torch


@pytest.fixture
def sound(tmp_path):
    path = tmp_path / "sound.npy"
    np.save(path, np.random.default_rng(0).normal(0, 3000, 4000).astype(np.int16))
    return [str(path)]


def spectrogram(path):
    return tf.abs(tf.signal.stft(np.load(path).astype(np.float32) / 32768, 256, 64))


def ported(path, center=False, scale=32768):
    wave = torch.from_numpy(np.load(path)).float() / scale
    return torch.stft(wave, 256, 64, window=torch.hann_window(256), center=center, return_complex=True).abs().T


@pytest.mark.parametrize(
    ("port", "expected"),
    [
        (ported, []),
        (lambda path: ported(path, center=True), ["crop"]),
        (lambda path: ported(path, scale=1), ["value-range"]),
        (lambda path: ported(path).square(), ["value-range"]),
        (lambda path: ported(path).T, ["orientation"]),
        (lambda path: ported(path, center=True, scale=1), ["crop", "value-range"]),
        (lambda path: ported(path).sin(), ["unexplained"]),
    ],
)
def test_spectrograms(compared, sound, port, expected):
    differences = compared(spectrogram, port, sound).differences
    assert sorted(difference.cause for difference in differences) == expected
    assert all(difference.confirmed == (difference.cause != "unexplained") for difference in differences)


def test_tokens_must_be_equal(compared, sound):
    def tokens(path):
        return np.load(path).astype(np.int64) + 100_000

    def one_wrong(path):
        return tokens(path) + (np.arange(4000) == 7)

    assert compared(tokens, tokens, sound).differences == []
    assert [d.cause for d in compared(tokens, one_wrong, sound).differences] == ["unexplained"]
    assert [d.cause for d in compared(tokens, lambda path: tokens(path) - 1, sound).differences] == ["value-range"]
