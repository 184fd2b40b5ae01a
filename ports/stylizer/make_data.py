"""Writes the stand-ins that this example uses: vgg.npz (random, not trained) and two drawn photos."""

from pathlib import Path

import numpy as np
from PIL import Image

HERE = Path(__file__).parent
SCENES = {"sunset": ((250, 120, 40), (60, 30, 110)), "meadow": ((90, 170, 250), (40, 140, 50))}


def main():
    random = np.random.default_rng(0)
    arrays = {}
    for name, cin, cout in (("conv1", 3, 8), ("conv2", 8, 12), ("conv3", 12, 16)):
        arrays[f"{name}_kernel"] = random.normal(0, (2 / (9 * cin)) ** 0.5, (3, 3, cin, cout)).astype("float32")
        arrays[f"{name}_bias"] = random.normal(0.05, 0.05, cout).astype("float32")
    np.savez(HERE / "vgg.npz", **arrays)

    (HERE / "photos").mkdir(exist_ok=True)
    rows, columns = np.mgrid[:40, :48]
    for name, (sky, land) in SCENES.items():
        pixels = np.multiply.outer(0.6 + rows / 100, sky)
        pixels[np.hypot(rows - 14, columns - random.integers(14, 34)) < 5] = (255, 230, 120)
        pixels[rows > 25 + 3 * np.sin(columns / 6)] = land
        pixels += random.normal(0, 4, pixels.shape)
        Image.fromarray(pixels.clip(0, 255).astype("uint8")).save(HERE / "photos" / f"{name}.png")


if __name__ == "__main__":
    main()
