"""Two plain `preprocess` functions, compared as the check compares them but with no models around them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from portproof.checks.preprocessing.diagnosis import PipelineDiagnosis, diagnose, surveyed
from portproof_shared.survey import Unusable, make_plan, survey


@pytest.fixture(scope="session")
def photos(tmp_path_factory: pytest.TempPathFactory) -> dict[str, str]:
    folder = tmp_path_factory.mktemp("photos")

    def picture(rows: int, columns: int) -> Image.Image:
        y, x = np.mgrid[:rows, :columns]
        smooth = np.stack([np.sin(x / 7 + y / 11), np.cos(y / 5), np.sin(x * y / 300)], axis=2)
        noise = np.random.default_rng(0).normal(0, 6, smooth.shape)
        return Image.fromarray((128 + 80 * smooth + noise).clip(0, 255).astype(np.uint8))

    turned = Image.Exif()
    turned[0x0112] = 6
    picture(57, 76).save(folder / "wide.png")
    picture(83, 64).save(folder / "tall.png")
    picture(64, 64).convert("L").save(folder / "grey_square.png")
    picture(62, 90).save(folder / "wide.jpg", quality=90)
    picture(62, 90).save(folder / "turned.jpg", quality=90, exif=turned)
    return {path.name: str(path) for path in Path(folder).iterdir()}


@pytest.fixture
def compared(photos: dict[str, str]) -> Callable[..., PipelineDiagnosis]:
    """compared(reference, port, samples): the port's three-axis results are channels-first."""

    def runner(function: Callable[[str], object], channels_first: bool) -> Callable[[str], np.ndarray]:
        def run(path: str) -> np.ndarray:
            try:
                array = np.array(np.asarray(function(path)))
            except Exception as error:
                raise Unusable(repr(error)) from error
            return array.transpose(1, 2, 0) if channels_first and array.ndim == 3 else array

        return run

    def compare(
        reference: Callable, port: Callable, samples: Sequence[str] = ("wide.png", "tall.png")
    ) -> PipelineDiagnosis:
        paths = [photos.get(name, name) for name in samples]
        theirs, ours = runner(reference, False), runner(port, True)
        plan = make_plan(theirs, paths, (2, 32, 40, 3))
        surveys = surveyed(ours, survey(theirs, paths, plan), plan, paths, tolerance=0.0)
        assert all(map(surveys.shared, paths)), (surveys.port.failures, surveys.reference.failures)
        return diagnose(surveys)

    return compare
