"""Audio front ends against tf.signal: frames, windows, powers and the floor of the logarithm."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch

import portproof

REFERENCE = """
import keras
import numpy as np
import tensorflow as tf

def preprocess(path):
    power = tf.abs(tf.signal.stft(np.load(path), 50, 20, 64, tf.signal.hamming_window, pad_end=True)) ** 2
    return tf.math.log(tf.maximum(power, 1e-4))

def build():
    return keras.Sequential([keras.Input((None, 33)), keras.layers.Dense(2)])
"""
PORT = """
import numpy as np
import torch
import torch.nn.functional as F

def preprocess(path):
    wave = torch.from_numpy(np.load(path))
    window = torch.hamming_window(50)
    spectrum = torch.stft(F.pad(wave, (7, 56 - (len(wave) - 1) % 20)), 64, 20, 50, window, False, return_complex=True)
    power = spectrum.abs().T ** 2
    return torch.log(power.clamp(min=1e-4))

def build():
    return torch.nn.Linear(33, 2)
"""
CENTRED = ("F.pad(wave, (7, 56 - (len(wave) - 1) % 20)), 64, 20, 50, window, False", "wave, 64, 20, 50, window")
HANN = ("hamming_window(50)", "hann_window(50)")
OFFSET = ("power.clamp(min=1e-4)", "power + 0.01")
IN_NUMPY = (
    PORT[PORT.index("    window =") : PORT.index("    return torch.log")],
    "    frames = F.pad(wave, (0, 49 - (len(wave) - 1) % 20)).unfold(0, 50, 20).numpy() * np.hamming(51)[:-1]\n"
    "    power = torch.tensor(np.abs(np.fft.rfft(frames, 64)) ** 2).float()\n",
)


@pytest.fixture
def compare(make_folder):
    def run(*edits):
        port = PORT
        for old, new in edits:
            assert old in port
            port = port.replace(old, new)
        settings = 'samples = ["*.npy"]\n[inputs.frames]\nshape = [2, 8, 33]'
        folder = make_folder({"reference.py": REFERENCE, "port.py": port, "port.toml": settings})
        if not (folder / "clip.npy").exists():
            noise = np.random.default_rng(0).normal(size=707) * (np.arange(707) > 150) * 0.1
            np.save(folder / "clip.npy", noise.astype(np.float32))
        return portproof.compare(folder, checks="preprocessing")

    return run


def test_front_ends(compare):
    """In one folder, so that the reference is recorded once."""
    for edits in ([], [IN_NUMPY]):
        assert compare(*edits).verdict == "pass"
    for edits, causes, words, line in [
        ([CENTRED], ["crop"], "center=False", "torch.stft"),
        ([HANN], ["crop"], "hamming_window(50)", "torch.stft"),
        ([CENTRED, HANN], ["crop"], "hamming_window(50)", "torch.stft"),
        ([OFFSET], ["value-range"], "no less than 0.0001", "torch.log"),
        ([IN_NUMPY, OFFSET], ["value-range"], "add -0.01", "torch.log"),
        ([("min=1e-4", "min=1e-2")], ["value-range"], "no less than 0.0001", "torch.log"),
        ([CENTRED, OFFSET], ["crop", "value-range"], "center=False", "torch.stft"),
    ]:
        report = compare(*edits)
        assert [finding.cause for finding in report.findings] == causes, str(report)
        first = report.findings[0]
        assert words in first.fix and line in first.where[0].source, str(report)
        assert first.diff or len(causes) > 1, str(report)


class Listener(torch.nn.Module):
    def __init__(self, pads=(4, 4), center=False, window=torch.hann_window):
        super().__init__()
        self.head, self.pads, self.center = torch.nn.Linear(17, 3), pads, center
        self.register_buffer("window", window(24))

    def forward(self, x):
        x = torch.nn.functional.pad(x, self.pads)
        spectrum = torch.stft(x, 32, 8, 24, self.window, self.center, return_complex=True)
        return self.head(torch.log(spectrum.abs().transpose(1, 2) + 1e-3))


@pytest.mark.parametrize(
    ("settings", "causes"),
    [
        ({}, []),
        ({"center": True}, ["padding"]),
        ({"pads": (0, 0), "center": True}, ["padding"]),
        ({"pads": (0, 0)}, ["padding"]),
        ({"window": torch.hamming_window}, ["scale"]),
    ],
)
def test_a_front_end_inside_the_model(settings, causes):
    spectrum = keras.layers.Lambda(lambda x: tf.math.log(tf.abs(tf.signal.stft(x, 24, 8, 32)) + 1e-3))
    reference = keras.Sequential([keras.Input((100,)), spectrum, keras.layers.Dense(3)])
    report = portproof.compare(reference, Listener(**settings), (2, 100), checks="architecture,weights,forward")
    assert [finding.cause for finding in report.findings] == causes and bool(report) != bool(causes), str(report)
    assert all("torch.stft" in finding.fix for finding in report.findings)
