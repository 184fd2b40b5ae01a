"""Writes trained.npz and batch.npy. Run it in this folder; it takes a few seconds."""

import keras
import numpy as np
import reference


def stripes(count, rng):
    """Noisy stripes of any phase and spacing, labelled by their direction."""
    labels = rng.integers(0, 4, count)
    angle, phase = labels[:, None, None] * np.pi / 4, rng.uniform(0, 2 * np.pi, (count, 1, 1))
    rows, columns = np.mgrid[:12, :12]
    wave = np.sin((rows * np.cos(angle) + columns * np.sin(angle)) * rng.uniform(0.8, 1.6, (count, 1, 1)) + phase)
    return (wave + rng.normal(0, 0.5, wave.shape)).astype("float32")[..., None], labels


def main():
    keras.utils.set_random_seed(0)
    rng = np.random.default_rng(0)
    model = reference.network()
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(3e-3), loss, metrics=["accuracy"])
    held_out = stripes(512, rng)
    model.fit(*stripes(2048, rng), epochs=4, validation_data=held_out, verbose=2)
    weights = {f"{layer.name}.{weight.name}": weight.numpy() for layer in model.layers for weight in layer.weights}
    np.savez("trained.npz", **weights)
    np.save("batch.npy", held_out[0][:4])


if __name__ == "__main__":
    main()
