"""PyTorch as people write it is recorded faithfully: right ports pass, and wrong ones still fail."""

import copy

import pytest
import torch
import torch.nn.functional as F
from forward.forward_kit import Net, assert_passes, compare, only_error
from torch import nn
from torch.utils.checkpoint import checkpoint

SHAPE = (3, 4)


def plain(act=torch.relu, first=None):
    return Net(lambda m, x: m.out(act(m.first(x))), first=first or nn.Linear(4, 6), out=nn.Linear(6, 2))


def through_views(x, act):
    result = torch.zeros_like(x)
    result[:, :2] = act(x[:, :2])
    rest = x.clone()
    rest.view(-1).copy_(act(x).flatten())
    result[:, 2:].add_(rest[:, 2:])
    return result


def through_a_mask(x, act):
    x = x.clone()
    x[x < 0] = 0 if act is torch.relu else 1
    return x


def hooked(act):
    model = plain(lambda x: x)
    model.first.register_forward_hook(lambda module, inputs, output: act(output))
    return model


def scripted(act):
    return torch.jit.script(
        nn.Sequential(nn.Linear(4, 6), nn.ReLU() if act is torch.relu else nn.Tanh(), nn.Linear(6, 2))
    )


def peak_taken_out(x, act):
    peak = x.abs().max().item()
    return act(x / peak) * x.abs().max() if act is torch.relu else act(x)


STYLES = {
    "writes-through-views": lambda act: plain(lambda x: through_views(x, act)),
    "writes-through-a-mask": lambda act: plain(lambda x: through_a_mask(x, act)),
    "cuda": lambda act: plain(lambda x: act(x.cuda() + torch.zeros(1, device="cuda"))).cuda().to("cuda:0"),
    "cuda-types": lambda act: plain(lambda x: act(x.type(torch.cuda.FloatTensor) * torch.cuda.FloatTensor([1.0]))),
    "data-parallel": lambda act: nn.DataParallel(plain(act)),
    "compiled": lambda act: torch.compile(plain(act)),
    "torchscript": scripted,
    "lazy": lambda act: plain(act, nn.LazyLinear(6)),
    "hook": hooked,
    "checkpoint": lambda act: plain(lambda x: checkpoint(act, x, use_reentrant=True)),
    "branch-on-data": lambda act: plain(lambda x: act(x) if x.abs().sum() > 0 else x),
    "item": lambda act: plain(lambda x: peak_taken_out(x, act)),
    "float64": lambda act: plain(act).double(),
    "float16": lambda act: plain(act).half(),
    "bfloat16": lambda act: plain(act).bfloat16(),
}


@pytest.mark.parametrize("style", STYLES)
def test_style(style):
    assert_passes(compare(plain, lambda: STYLES[style](torch.relu), SHAPE))
    assert compare(plain, lambda: STYLES[style](torch.tanh), SHAPE).verdict == "fail"


@pytest.mark.parametrize(
    "wrap", [nn.utils.parametrizations.weight_norm, nn.utils.parametrizations.spectral_norm, nn.utils.spectral_norm]
)
def test_reparametrised_weights_on_both_sides(wrap):
    def wrapped(act=torch.relu):
        return plain(act, wrap(nn.Linear(4, 6)))

    assert_passes(compare(wrapped, wrapped, SHAPE))
    only_error(compare(wrapped, lambda: wrapped(F.silu), SHAPE), "activation")


def test_live_models_come_back_as_they_were():
    model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout()).eval()
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    assert_passes(compare(model, model, SHAPE))
    assert not model.training and torch.equal(state, torch.get_rng_state())
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU, named in PORTPROOF_TEST_GPUS")
def test_the_real_port_runs_on_a_gpu_without_tf32():
    seen = set()

    def watched(x):
        seen.add((x.device.type, torch.backends.cudnn.allow_tf32))
        return x.relu()

    assert_passes(compare(plain, lambda: plain(watched), SHAPE, device="cuda"))
    assert ("cuda", False) in seen and ("cuda", True) not in seen
