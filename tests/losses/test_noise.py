"""Random numbers in a loss, as a diffusion model takes them."""

import pytest
import torch
from mapping.mapping_kit import compare, side, spelling


def _denoising(noise=torch.randn_like, first=0):
    def losses(model, x):
        added, share = noise(x), torch.linspace(0.1, 0.9, 20)[torch.randint(first, 20, (len(x), 1))]
        return {"v": (model(share * x + (1 - share) * added) - (share * added - x)).square().mean()}

    return side(spelling(lambda m, x: x @ m.w, w=(4, 4)), losses=losses)


@pytest.mark.parametrize(("change", "said"), [({"noise": torch.rand_like}, "normal"), ({"first": 1}, "from 0 to 19")])
def test_random_numbers_of_another_distribution_are_one_finding(change, said):
    report = compare(_denoising(), _denoising(**change), (6, 4))
    (finding,) = (each for each in report.findings if each.severity == "error")
    assert said in finding.fix and "randint" in finding.where[0].source, str(report)
