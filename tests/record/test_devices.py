"""What `--device` needs, as far as a machine without a GPU can show it."""

import subprocess
import sys

import pytest
import torch

from portproof.observe.record.devices import Following

SWITCHES = """
import torch
from portproof.observe.record.devices import full_precision
torch.set_float32_matmul_precision("medium")
with full_precision():
    assert torch.backends.cuda.matmul.fp32_precision == torch.backends.cudnn.conv.fp32_precision == "ieee"
assert torch.get_float32_matmul_precision() == "medium"
torch.backends.cudnn.conv.fp32_precision = torch.backends.cuda.matmul.fp32_precision = "ieee"
with full_precision():
    pass
assert (torch.backends.cudnn.conv.fp32_precision, torch.backends.cudnn.rnn.fp32_precision) == ("ieee", "tf32")
"""


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="an older PyTorch has one kind of switch")
def test_the_precision_switches_are_restored_whichever_kind_the_user_set():
    subprocess.run([sys.executable, "-c", SWITCHES], check=True)


def test_a_tensor_left_on_the_cpu_follows_unless_it_is_written():
    tables, x = [torch.ones(3)], torch.ones(3, device="meta")
    with Following("meta"):
        assert torch.cat([x, *tables]).is_meta and (tables[0] * x).is_meta
        with pytest.raises(RuntimeError):
            torch.ones(2) + torch.ones(3)
    assert tables[0].is_cpu
