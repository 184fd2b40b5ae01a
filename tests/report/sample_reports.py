"""Reports made up for the views' tests, with something in every field."""

import base64
import io
import math
from pathlib import Path

import numpy as np
from PIL import Image

from portproof.ir.place import Place
from portproof.ledger.ledger import Ledger
from portproof.project.options import Options
from portproof.project.settings import Settings
from portproof.report.assemble import assemble
from portproof.report.finding import Finding, Histograms, LayerRow, LoadEvent, LossRow, Outcome, SampleView, Spikes
from portproof.report.report import Report

AWKWARD = "<script>alert(1)</script>|]]>`[bold]x[/bold]` \x1b[31m\n::error::boom ##[error] {{7*7}} é"
PORT = """import torch.nn as nn

def conv(cin, cout, stride):
    return nn.Conv2d(cin, cout, 3, stride, padding=1)

def build():
    model = nn.Sequential(conv(3, 8, 2), conv(8, 8, 2))
    model.apply(initialise)
"""


def report_of(
    *findings, settings=None, options=None, name="my_port", folder=None, skipped=None, incomplete=None, **shown
) -> Report:
    """Each check that is asked for has run, and seen its own findings."""
    ledger, outcome, options = Ledger(), Outcome(**shown), options or Options()
    for check, reason in (skipped or {}).items():
        ledger.skip(check, "", reason)
    for check in options.checks:
        if check not in (skipped or {}):
            outcome.observed(ledger.owe(check, "all"), [])
    for each in findings:
        outcome.observed(ledger.owe(each.check, each.cause), [each])
    for check, reason in (incomplete or {}).items():
        ledger.leave(check, reason)
    settings = settings if isinstance(settings, Settings) else Settings(**settings or {})
    return assemble(name, folder, ledger, [outcome], settings, options)


def finding(cause: str = "padding", severity: str = "error", check: str = "forward", **fields) -> Finding:
    return Finding(cause, severity, check, fields.pop("message", "It differs."), **fields)


def histograms(shift: float = 0.0) -> Histograms:
    values, edges = np.random.default_rng(0).normal(size=4000), np.linspace(-4, 4, 41)
    reference, port = (tuple(np.histogram(v, edges)[0].tolist()) for v in (values, values + shift))
    return Histograms(tuple(edges.tolist()), reference, port)


def layers(count: int, differing: tuple[int, ...] = ()) -> list[LayerRow]:
    agreeing, shifted = histograms(), histograms(0.8)
    return [
        LayerRow(
            kind=("convolution", "norm", "elementwise")[index % 3],
            reference=f"block_{index}_depthwise",
            port=f"features.{index}.conv.1.0",
            status="differs" if index in differing else "agrees",
            reference_shape=(2, 32, 32, 96),
            port_shape=(2, 96, 32, 32),
            reference_parameters=864,
            port_parameters=864,
            error=0.68 if index in differing else 1e-7 * (1.5 + math.sin(index)),
            accumulated=0.7 if differing and index >= min(differing) else 1e-7 * (index + 2),
            tolerance=1e-5,
            histograms=shifted if index in differing else agreeing,
            spikes=Spikes(3e-8, 1200, 0.21, 0.3, 0.02) if index in (1, 2) else None,
        )
        for index in range(count)
    ]


def picture(channels: slice) -> str:
    ramp = np.linspace(0, 255, 16)
    pixels = np.stack([*np.meshgrid(ramp, ramp), np.full((16, 16), 40)], axis=-1).astype(np.uint8)
    Image.fromarray(pixels[..., channels]).save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


def full_report(folder: Path, layer_count: int = 30) -> Report:
    (folder / "port.py").write_text(PORT)
    port = str(folder / "port.py")
    library = Place("/env/lib/site-packages/torchvision/ops/misc.py", 94, True, "conv_layer(")
    padding = finding(
        message="2 strided convolutions pad differently from the reference.",
        fix="Use `padding=0`, and pad first:\nx = F.pad(x, (0, 1, 0, 1))",
        confirmed=True,
        port=("features.6.conv.1.0", "features.18.conv.1.0"),
        reference=("block_6_depthwise", "block_18_depthwise"),
        where=(library, Place(port, 4), Place(port, 7)),
        port_does="pads 1 on every side",
        reference_does="pads 0 before, 1 after (SAME, 64 px)",
        error=0.68,
        error_after_fix=7.1e-8,
        evidence={
            "error_map": [[1.0 if min(x, y) == 0 else 0.2 * (x * y % 3) for x in range(16)] for y in range(16)],
            "histograms": histograms(0.8),
        },
    )
    return report_of(
        finding("init-distribution", "warning", "init", message="3 kernels start elsewhere."),
        padding,
        finding("init-after-load", check="init", where=(Place(port, 8),), confirmed=True),
        finding("norm-momentum", port=("features.1.conv.1.0",), error=0.1),
        folder=folder,
        skipped={"state": "Neither side defines reset()."},
        remarks=["The reference takes one input size only."],
        layers=layers(layer_count, (6, 18)),
        losses=[
            LossRow("content", 1.25, 1.25, None, 1.0, 0.9),
            LossRow("tv", 0.5, 1536.0, "tv2", 3072, 0.1),
        ],
        curves={"total": {"reference": [2.0, 1.7, 1.5, 1.45], "port": [2.0, 1.8, 1.7, math.nan]}},
        loads=[
            LoadEvent("load", ("0.weight", "0.bias"), (Place(port, 7),)),
            LoadEvent("normal_", ("0.weight",), (Place(port, 8),)),
        ],
        samples=[SampleView("pier.jpg", 0.4, *(picture(slice(None, None, step)) for step in (1, -1, 1)))],
        coverage={"reference_weights": 262, "paired_weights": 262},
        settings=Settings(
            accept=[{"cause": "norm-momentum", "reason": "For inference only."}], tolerance={"forward": 1e-2}
        ),
    )


def awkward_report() -> Report:
    """Every string that a user's code can choose holds markup."""
    where = (Place(f"{AWKWARD}.py", 3, source=f"x = '{AWKWARD}'"),)
    names = {"port": (AWKWARD,), "reference": (AWKWARD,), "port_does": AWKWARD, "fix": AWKWARD, "message": AWKWARD}
    return report_of(
        finding(where=where, **names),
        name=AWKWARD,
        incomplete={"state": AWKWARD},
        remarks=[AWKWARD],
        layers=[LayerRow("dense", AWKWARD, AWKWARD, "differs", error=math.nan, histograms=histograms())],
        losses=[LossRow(AWKWARD, 1.0, math.inf)],
        curves={AWKWARD: {"reference": [1.0], "port": [math.inf]}},
        loads=[LoadEvent("load", (AWKWARD,), where)],
        samples=[SampleView(AWKWARD, None)],
    )
