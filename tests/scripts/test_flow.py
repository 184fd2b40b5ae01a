"""Where a script's data ends and its model begins, on single steps in PyTorch."""

import pytest
import torch
import torch.nn.functional as F

from portproof.frontends.script.dataflow import Dataflow
from portproof_shared.scripts import flow


def mixup(model, x, y):
    order = torch.randperm(len(x))
    mixed = 0.3 * y + 0.7 * y[order]
    return F.cross_entropy(model(x), mixed), [x, mixed]


def two_views(model, x, y):
    other = torch.rand(x.shape)
    return model(torch.cat([x, other])).square().mean(), [x, other]


def rows_of_a_standardised_set(model, x, y):
    rows = torch.tensor([3, 0])
    batch = [x[rows], (y / y.std(0))[rows]]
    return F.mse_loss(model(batch[0]), batch[1]), batch


@pytest.mark.parametrize("step", [mixup, two_views, rows_of_a_standardised_set])
def test_the_batch_is_what_a_loader_would_have_given(step):
    watch, model = Dataflow(None, print), torch.nn.Linear(2, 3)
    x, y = torch.rand(4, 2), torch.rand(4, 3)
    with watch.following():
        loss, batch = step(model, x, y)
    slots = flow.slots(flow.ancestry([watch.value(loss)]))
    assert [slot.value for slot in slots] == [watch.value(each) for each in batch]
