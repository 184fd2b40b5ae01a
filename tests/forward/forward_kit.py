"""Small ports written as functions, and what portproof says of them."""

import torch
from torch import nn

import portproof

MODEL = "architecture,weights,forward"


class Net(nn.Module):
    """Net(lambda m, x: m.conv(x), conv=nn.Conv2d(...)): layers by keyword, and the forward pass as a function."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, nn.Parameter(part) if isinstance(part, torch.Tensor) else part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def stack(shape, *layers, dtype="float32"):
    import keras

    return keras.Sequential([keras.Input(shape[1:], dtype=dtype), *layers])


def compare(reference, port, inputs, **options):
    return portproof.compare(reference, port, inputs, **{"checks": MODEL, **options})


def errors(report):
    return [finding for finding in report.findings if finding.severity == "error"]


def assert_passes(report):
    assert report.verdict == "pass", str(report)


def only_error(report, cause):
    """The report's one error, which must have this cause and a fix."""
    assert [finding.cause for finding in errors(report)] == [cause], str(report)
    finding = errors(report)[0]
    assert report.verdict == "fail"
    assert finding.fix and (finding.confirmed or finding.error_after_fix is None), str(report)
    return finding
