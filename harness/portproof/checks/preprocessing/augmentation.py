"""Random preprocessing, compared by the distributions of a few statistics."""

from __future__ import annotations

import numpy as np

from portproof.checks.preprocessing.difference import PipelineDifference, by, listed
from portproof.checks.two_samples import apart
from portproof_shared.pictures import probe_name
from portproof_shared.survey import DRAWS, RANDOM_PROBES, STATISTICS, Plan, Survey, statistics

MEAN, DEVIATION, ROUGHNESS, DOWN, ACROSS = range(len(STATISTICS))
MIDDLES = slice(len(STATISTICS), None)


def _draws(side: Survey, name: str) -> np.ndarray:
    return side.draws[name] if name in side.draws else np.tile(statistics(side.outputs[name]), (DRAWS, 1))


def _summary(draws: np.ndarray) -> str:
    return f"{listed(np.atleast_1d(draws.mean(axis=0)).round(3))} ± {draws.std(axis=0).max():.2g}"


def _difference(cause: str, what: str, port: np.ndarray, reference: np.ndarray, fix: str) -> PipelineDifference:
    ours, theirs, count = _summary(port), _summary(reference), max(len(port), len(reference))
    message = f"Over {count} random samples, {what} is {ours} in the port and {theirs} in the reference."
    return PipelineDifference(cause, message, fix, confirmed=True, port_does=ours, reference_does=theirs)


def compare_distributions(port: Survey, reference: Survey, plan: Plan) -> list[PipelineDifference]:
    names = [name for name in {**port.draws, **reference.draws} if name in port.outputs and name in reference.outputs]
    for name in names:
        ours, theirs = port.outputs[name].shape, reference.outputs[name].shape
        # An image's size is fixed by the model; a random stretch of a recording may change its length.
        if _draws(port, name).shape[1] != _draws(reference, name).shape[1] or (plan.sizes and ours != theirs):
            message = f"The port gives {by(ours)} and the reference {by(theirs)}."
            return [PipelineDifference("crop", message, f"Crop or resize to {by(theirs)}.", confirmed=True)]
    probes = {kind: probe_name(kind, size) for size in plan.sizes[:1] for kind in RANDOM_PROBES}
    if probes and set(probes.values()) <= set(names):
        sides = [{kind: _draws(side, name) for kind, name in probes.items()} for side in (port, reference)]
        if found := _compare_images(*sides):
            return found
    for name in (name for name in names if name not in probes.values()):
        mine, wanted = (_draws(side, name)[:, [MEAN, DEVIATION]] for side in (port, reference))
        if apart(mine, wanted, (0.05 if probes else 0.01) * wanted[:, 1].mean()):
            fix = "Match the reference's scaling, and the strength of its augmentation."
            return [_difference("value-range", "a sample's mean and deviation", mine, wanted, fix)]
    return []


def _compare_images(port: dict[str, np.ndarray], reference: dict[str, np.ndarray]) -> list[PipelineDifference]:
    def in_levels(side: dict[str, np.ndarray], kind: str, columns: list[int] | slice) -> np.ndarray:
        """In the file's grey levels, so that a wrong value range is not blamed on anything else."""
        black, white = (side[flat][:, MIDDLES].mean(axis=0) for flat in ("black", "white"))
        if columns == MIDDLES:
            return (side[kind][:, columns] - black) * 255 / np.where(white != black, white - black, 1)
        shift = np.array([black.mean() * (column == MEAN) for column in np.arange(len(STATISTICS))[columns]])
        return (side[kind][:, columns] - shift) * 255 / ((white - black).mean() or 1)

    def both(kinds: list[str], columns: list[int] | slice) -> tuple[np.ndarray, np.ndarray]:
        ours, theirs = (np.hstack([in_levels(side, kind, columns) for kind in kinds]) for side in (port, reference))
        return ours, theirs

    found = []
    ours, theirs = both(["orange"], MIDDLES)
    if np.argsort(ours.mean(axis=0)).tolist() != np.argsort(theirs.mean(axis=0)).tolist() and apart(ours, theirs, 30):
        fix = "Give the channels in the reference's order. OpenCV reads BGR."
        found.append(_difference("channel-order", "an orange pixel", ours, theirs, fix))
    level = np.abs(reference["white"][:, MEAN].mean() - reference["black"][:, MEAN].mean()) / 255
    jittered = False
    for kind in ("black", "white") if found else ("black", "white", "orange"):
        ours, theirs = (np.sort(side[kind][:, MIDDLES]) for side in (port, reference))
        if apart(ours, theirs, max(level, 1e-4)):
            fix = "Match the reference's normalisation, and the strength of its brightness and colour changes."
            found.append(_difference("value-range", f"a flat {kind} pixel", ours, theirs, fix))
            jittered = max(ours.std(axis=0).max(), theirs.std(axis=0).max()) > level
            break

    ours, theirs = (
        np.sign(rise) * (np.abs(rise) > 0.5 * np.abs(rise).max(axis=1, keepdims=True))
        for rise in (
            np.hstack([side[kind][:, [DOWN, ACROSS]] for kind in ("across", "down")]) for side in (port, reference)
        )
    )
    if apart(ours[:, [1, 2]], theirs[:, [1, 2]], 0.1):
        fix = "Flip and rotate with the reference's probabilities."
        what = "the direction of the image's two axes (1 upright, -1 reversed)"
        found.append(_difference("orientation", what, ours[:, [1, 2]], theirs[:, [1, 2]], fix))
    if jittered:  # brightness moves a ramp's values just as a crop does
        return found
    ours, theirs = both(["across", "down"], [MEAN, DEVIATION])
    if apart(ours, theirs, [1.5, 0.75] * 2):
        fix = "Draw the crop's size and position from the reference's ranges."
        found.append(_difference("crop", "the crop's centre and extent on a ramp of 0 to 255", ours, theirs, fix))
        return found
    ours, theirs = both(["texture"], [ROUGHNESS])
    if apart(ours, theirs, 0.3 + 0.03 * theirs.mean()):
        fix = "Resize with the reference's kernel and antialiasing."
        found.append(_difference("resize", "the contrast between neighbouring pixels", ours, theirs, fix))
    return found
