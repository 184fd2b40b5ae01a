"""The real networks in ports/ give exactly the findings that are known to be true of them."""

import shutil
from pathlib import Path

import pytest
from forward.forward_kit import MODEL, assert_passes, errors, only_error

import portproof

PORTS = Path(__file__).resolve().parents[2] / "ports"
pytestmark = pytest.mark.slow

STRIDED = [f"features.{block}.conv.1.0" for block in (2, 4, 7, 14)]
MOVED = [f"layer{stage}.0.conv{number}" for stage in (2, 3, 4) for number in (1, 2)]
# Each error's cause, with its layers or their number.
KNOWN = {
    "torchvision_mobilenet_v2": [
        ("dropout", 1),
        ("norm-epsilon", 52),
        ("norm-momentum", 52),
        ("padding", ["features.0.0", *STRIDED]),
    ],
    "torchvision_resnet50": [("norm-momentum", 53), ("stride", MOVED)],
    "timm_efficientnet_b0": [("dropout", 1), ("dropout", 9), ("norm-momentum", 49), ("scale", 1)],
    "torchvision_vgg19": [("dropout", ["classifier.2", "classifier.5"])],
}


@pytest.mark.parametrize("name", KNOWN)
def test_a_library_pair(name):
    report = portproof.compare(PORTS / name, checks=MODEL)
    found = sorted(errors(report), key=lambda finding: (finding.cause, len(finding.port)))
    assert [finding.cause for finding in found] == [cause for cause, _ in KNOWN[name]], str(report)
    for finding, (_, layers) in zip(found, KNOWN[name], strict=True):
        assert finding.confirmed
        assert layers in (list(finding.port), len(finding.port))
    assert report.coverage["paired_weights"] == report.coverage["reference_weights"]


def test_the_hand_written_mobilenet_passes_every_check():
    report = portproof.compare(PORTS / "mobilenet_v2")
    assert_passes(report)
    assert {check for check, status in report.checks.items() if status == "skipped"} <= {"preprocessing"}


def test_pretrained_distilbert_twins(tmp_path):
    folder = shutil.copytree(PORTS / "distilbert", tmp_path / "distilbert")
    assert_passes(portproof.compare(folder, checks=MODEL))
    port = folder / "port.py"
    port.write_text(port.read_text().replace('"gelu"', '"relu"'))
    assert len(only_error(portproof.compare(folder, checks=MODEL), "activation").port) == 6
