"""From the two sides' surveys to their differences."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from portproof.checks.preprocessing.agreement import Agreement, relative_error, rms
from portproof.checks.preprocessing.arrays import explain_arrays
from portproof.checks.preprocessing.audio import explain_front_end
from portproof.checks.preprocessing.augmentation import compare_distributions
from portproof.checks.preprocessing.colour import ColourMap, compare_colours, read_colours, recoloured
from portproof.checks.preprocessing.difference import PipelineDifference, by
from portproof.checks.preprocessing.framing import Sight
from portproof.checks.preprocessing.geometry import compare_geometry, framed_alike
from portproof.observe.preprocess import as_file
from portproof_shared.pictures import ODD_FILES, PATTERNS, Size, probe_name, read_header
from portproof_shared.survey import Plan, Run, Survey, Unusable, as_picture, survey

EXIF_ORIENTATION = 0x0112
TIED_SHARE = 0.3  # of a picture, where nearest-neighbour resizing may pick either of two pixels


@dataclass
class PipelineDiagnosis:
    differences: list[PipelineDifference] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)

    def add(self, differences: list[PipelineDifference]) -> None:
        """One mistake shows on many files: keep the first of each cause, and a confirmed one over a guess."""
        for difference in differences:
            same = [known for known in self.differences if known.cause == difference.cause]
            if not same or _weight(difference) > _weight(same[0]):
                self.differences = [*(known for known in self.differences if known not in same), difference]

    def has_error(self, *causes: str) -> bool:
        return any(d.severity == "error" and (d.cause in causes or not causes) for d in self.differences)


def _weight(difference: PipelineDifference) -> tuple[bool, bool]:
    return difference.severity == "error", difference.confirmed


@dataclass(frozen=True)
class Surveys:
    port: Survey
    reference: Survey
    plan: Plan
    samples: list[str]
    port_on: Callable[[np.ndarray], np.ndarray]  # runs the real port on a file of these pixels
    tolerance: float
    run: Run  # and on a file

    def shared(self, name: str) -> bool:
        return name in self.port.outputs and name in self.reference.outputs

    def colours(self, side: Survey) -> ColourMap | None:
        return (
            read_colours(functools.partial(_picture, side, self.plan.sizes[0]), self.plan.grey)
            if self.plan.sizes
            else None
        )

    @functools.cached_property
    def maps(self) -> tuple[ColourMap, ColourMap] | None:
        """The port's and the reference's colour maps, if they can be compared."""
        ours, theirs = self.colours(self.port), self.colours(self.reference)
        return (ours, theirs) if ours and theirs and ours.matrix.shape == theirs.matrix.shape else None

    def agreement(self, name: str) -> Agreement:
        reference = self.reference.outputs[name]
        header = read_header(name) if name in self.samples else None
        lossy = header.lossy if header else name.endswith(".jpg")
        if self.maps:
            return Agreement(self.maps[1].level, self.tolerance, lossy)
        is_image = self.plan.sizes and np.isfinite(reference).all()
        # With no map, go by contrast: the probes and most photographs deviate by about 40 grey levels.
        return Agreement((float(reference.std()) / 40 or None) if is_image else None, self.tolerance, lossy)


def surveyed(port: Run, reference: Survey, plan: Plan, samples: list[str], tolerance: float) -> Surveys:
    def port_on(pixels: np.ndarray) -> np.ndarray:
        with as_file(pixels) as path:
            return port(path)

    return Surveys(survey(port, samples, plan), reference, plan, samples, port_on, tolerance, port)


def _picture(side: Survey, size: Size, kind: str) -> np.ndarray | None:
    output = side.outputs.get(probe_name(kind, size))
    return None if output is None else as_picture(output)


def diagnose(surveys: Surveys) -> PipelineDiagnosis:
    diagnosis = PipelineDiagnosis()
    if surveys.port.draws or surveys.reference.draws:
        diagnosis.add(compare_distributions(surveys.port, surveys.reference, surveys.plan))
        diagnosis.remarks.append("preprocess() is random, so it was compared by its distribution.")
        return diagnosis
    textures = [probe_name("texture", size) for size in surveys.plan.sizes]
    names = [name for name in [*surveys.samples, *textures] if surveys.shared(name)]
    outputs = surveys.port.outputs, surveys.reference.outputs
    if surveys.tolerance and all(Agreement(None, surveys.tolerance).holds(*(o[n] for o in outputs)) for n in names):
        return diagnosis
    if surveys.maps:
        diagnosis.add(compare_colours(*surveys.maps))
    explained, ties = _compare_sizes(surveys, diagnosis)
    if not diagnosis.has_error("orientation", "resize", "crop"):
        _compare_files(surveys, diagnosis, [name for name in names if name not in explained], ties)
    elif surveys.plan.sizes and (surveys.colours(surveys.port) is None) != (surveys.colours(surveys.reference) is None):
        message = "One side scales every image alike; the other's scaling depends on the image, or is not linear."
        diagnosis.add([PipelineDifference("value-range", message, "Normalise as the reference does.")])
    if not diagnosis.has_error():
        diagnosis.remarks += _odd_file_remarks(surveys)
    return diagnosis


def _compare_sizes(surveys: Surveys, diagnosis: PipelineDiagnosis) -> tuple[set[str], bool]:
    """Compare the framing at each size. Returns the textures already spoken for, and whether ties were seen."""
    plan = surveys.plan
    explained, ties = set(), False
    real_sizes = {header.size for header in map(read_header, surveys.samples) if header}
    for index, size in enumerate(plan.sizes):
        unlike_samples = index >= plan.sample_sizes > 0
        if index > plan.sample_sizes and diagnosis.has_error("orientation", "resize", "crop"):
            break  # one size unlike the samples' has had its say
        sights = [_sight(surveys, side, size) for side in (surveys.port, surveys.reference)]
        port, reference = sights
        if (
            port is None
            or reference is None
            or port.picture_of("rows").shape[2] != reference.picture_of("rows").shape[2]
        ):
            explained |= {probe_name("texture", size)} if unlike_samples else set()
            continue
        try:
            differences, slight = compare_geometry(port, reference, lambda pixels: _as_picture(surveys.port_on(pixels)))
        except Unusable:
            continue
        ties |= not differences and not framed_alike(port, reference)
        # A large sample's probe is smaller than it is, and so rounds differently.
        if differences and (unlike_samples or (slight and real_sizes and size not in real_sizes)):
            explained.add(probe_name("texture", size))
            shapes = [sight.picture_of("texture").shape[:2] for sight in (port, reference)]
            if diagnosis.has_error("orientation", "resize", "crop"):
                differences = [d for d in differences if d.confirmed and not slight]
            elif slight:
                hint = " No sample shows this: it is one pixel of rounding, on files of other sizes."
                differences = [replace(d, severity="warning", message=d.message + hint) for d in differences]
            elif shapes[0] != shapes[1] and plan.sample_sizes == 1 and size in shapes:
                diagnosis.remarks.append(
                    f"For a {by(size)} file preprocess() gives {by(shapes[0])} in the port and {by(shapes[1])} in the "
                    "reference. Every sample has one size, at which they agree."
                )
                differences = []
        diagnosis.add(differences)
    return explained, ties


def _as_picture(array: np.ndarray) -> np.ndarray:
    picture = as_picture(array)
    if picture is None:
        raise Unusable("not an image")
    return picture


def _sight(surveys: Surveys, side: Survey, size: Size) -> Sight | None:
    pictures = {kind: picture for kind in PATTERNS if (picture := _picture(side, size, kind)) is not None}
    usable = len(pictures) == len(PATTERNS) and len({picture.shape for picture in pictures.values()}) == 1
    if not usable or not all(np.isfinite(picture).all() and np.ptp(picture) > 0 for picture in pictures.values()):
        return None
    return Sight(size, surveys.plan.grey, surveys.colours(side), pictures.__getitem__)


def _compare_files(surveys: Surveys, diagnosis: PipelineDiagnosis, names: list[str], ties: bool) -> None:
    """With the same framing, and the colours put right, every file must agree."""
    recolour = diagnosis.has_error("channel-order", "value-range")
    if recolour and any(difference.error_after_fix is None for difference in diagnosis.differences):
        return  # colours that were mixed can't be put right
    # Lossless files come first: they show a cause with no decoder's noise on top.
    # Of other arrays, the one with the lowest value does: silence shows the floor of a logarithm.
    lowest = {name: 0 if surveys.plan.sizes else surveys.reference.outputs[name].min() for name in names}
    for name in sorted(names, key=lambda name: (surveys.agreement(name).lossy, lowest[name])):
        port, reference = surveys.port.outputs[name], surveys.reference.outputs[name]
        ours, theirs = as_picture(port), as_picture(reference)
        if recolour and surveys.maps and ours is not None and theirs is not None:
            fits = ours.shape[2] == len(surveys.maps[0].gain)
            port, reference = recoloured(ours, *surveys.maps) if fits else ours, theirs
        agreement = surveys.agreement(name)
        if ties and port.shape == reference.shape and agreement.level:
            off = np.abs(port - reference) > 4 * agreement.level
            port = np.where(off, reference, port) if off.mean() < TIED_SHARE else port
        shown = os.path.basename(name) if name in surveys.samples else f"the probe {name}"
        if agreement.lossy and agreement.level and agreement.holds(port, reference):
            diagnosis.add(_decoder(surveys, shown, port, reference, agreement.level))
        elif not agreement.holds(port, reference):
            turned = _exif_rotation(surveys, name, agreement) if name in surveys.samples else []
            is_audio = name in surveys.samples and not surveys.plan.sizes
            framed = (
                explain_front_end(functools.partial(surveys.run, name), reference, agreement, shown) if is_audio else []
            )
            diagnosis.add(turned or framed or explain_arrays(port, reference, agreement, shown))
            return


def _exif_rotation(surveys: Surveys, sample: str, agreement: Agreement) -> list[PipelineDifference]:
    """Whether the port agrees once it is given the sample's pixels with the EXIF rotation applied, or removed."""
    from PIL import Image, ImageOps

    try:
        with Image.open(sample) as image:
            if image.getexif().get(EXIF_ORIENTATION, 1) == 1:
                return []
            plain, turned = (np.array(version.convert("RGB")) for version in (image, ImageOps.exif_transpose(image)))
        trials = {"applies": surveys.port_on(plain), "ignores": surveys.port_on(turned)}
    except (OSError, Unusable):
        return []
    fixes = {
        "applies": "Read with cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION, and drop any exif_transpose().",
        "ignores": "Call PIL.ImageOps.exif_transpose(image) after opening the file.",
    }
    reference = surveys.reference.outputs[sample]
    return [
        PipelineDifference(
            "orientation",
            f"The port {does} the EXIF rotation of {os.path.basename(sample)}; the reference does not.",
            fixes[does],
            confirmed=True,
            error=relative_error(surveys.port.outputs[sample], reference),
            error_after_fix=relative_error(output, reference),
        )
        for does, output in trials.items()
        if agreement.holds(output, reference)
    ]


def _decoder(
    surveys: Surveys, name: str, port: np.ndarray, reference: np.ndarray, level: float
) -> list[PipelineDifference]:
    """A JPEG file differs by little. That is the decoder's doing if lossless files differ by clearly less."""
    texture = probe_name("texture", surveys.plan.sizes[0])
    lossless = 0.0
    if surveys.shared(texture) and surveys.maps:
        ours, theirs = (_as_picture(side.outputs[texture]) for side in (surveys.port, surveys.reference))
        lossless = rms(recoloured(ours, *surveys.maps) - theirs) if ours.shape == theirs.shape else 0.0
    gap = (port.astype(np.float64) - reference) / level
    if rms(gap) <= 1.5 * lossless / level + 0.05:
        return []
    return [
        PipelineDifference(
            "decoder",
            f"The two sides decode JPEG differently: {name} is up to {np.abs(gap).max():.1f} grey levels apart, "
            "while lossless files agree.",
            'TensorFlow\'s default is a fast, inexact transform; decode_jpeg(dct_method="INTEGER_ACCURATE") equals '
            "Pillow and OpenCV. Decode to PNG once if the port must see the same pixels.",
            confirmed=surveys.shared(texture),
            error=relative_error(port, reference),
            severity="warning",
        )
    ]


def _odd_file_remarks(surveys: Surveys) -> Iterator[str]:
    differing = []
    for name, description in ODD_FILES.items():
        if surveys.shared(name):
            if not surveys.agreement(name).holds(surveys.port.outputs[name], surveys.reference.outputs[name]):
                differing.append(description)
        elif name in surveys.reference.outputs:
            differing.append(f"{description} (the port raises)")
    if differing:
        yield f"preprocess() differs on {'; '.join(differing)}. If your data has such files, add one to `samples`."
