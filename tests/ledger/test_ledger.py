import math

import numpy as np
import pytest

from portproof.ledger.distance import distance
from portproof.ledger.ledger import Ledger

VALUES = np.random.default_rng(0).normal(size=1000).astype(np.float32)


@pytest.mark.parametrize("fill", [-1e4, -1e9, np.finfo(np.float32).min, -np.inf])
@pytest.mark.parametrize("share", [0.01, 0.99])
def test_a_masks_fill_hides_nothing(fill, share):
    masked = np.arange(1000) < share * 1000
    reference = np.where(masked, fill, VALUES)
    assert distance(np.where(masked, fill, VALUES * 1.01), reference) > 5e-4
    assert distance(np.where(masked, fill, np.nextafter(VALUES, 9)), reference) < 1e-6


def test_one_wrong_element_among_a_million_shows():
    reference = np.ones(10**6)
    assert distance(np.append(reference[1:], 1.01), reference) == pytest.approx(1e-3)


@pytest.mark.parametrize(
    ("port", "reference", "expected"),
    [
        ([1.0, np.nan], [1.0, 2.0], math.inf),
        ([1.0, 2.0], [1.0, np.inf], math.inf),
        ([1.0, np.nan], [1.0, np.nan], 0),
        ([2.0, np.nan], [1.0, np.nan], 1),
        ([1.0], [1.0, 1.0], math.inf),
        (["cat", "dog"], ["cat", "bird"], 0.5),
        ([10**9 + 1], [10**9], 1),
        ([1e-3], [0.0], 1),
    ],
)
def test_distances(port, reference, expected):
    assert distance(port, reference) == expected


def status(port, reference, **options):
    owed = Ledger().owe("forward", "output")
    owed.compare(port, reference, 1e-5, **options)
    return owed.entry.status


def test_where_the_reference_gives_nan_nothing_is_measured():
    assert status([np.nan], [np.nan]) == status([1.0, 2.0], [1.0, np.nan]) == "unmeasured"


def test_rounding_widens_the_limit_only_up_to_a_ceiling():
    assert status(1.001, 1.0) == "differs"
    assert status(1.001, 1.0, rounding=lambda: [1.002]) == "agrees"
    assert status(1.1, 1.0, rounding=lambda: [1.3]) == "unmeasured"
    assert status(2.0, 1.0, rounding=lambda: [2.2]) == "differs"


def test_the_worst_result_stands_and_cannot_be_skipped():
    ledger = Ledger()
    owed = ledger.owe("forward", "output")
    owed.compare(2.0, 1.0)
    owed.compare(1.0, 1.0)
    owed.leave("It raised.")
    ledger.skip("forward", "output", "Not asked for.")
    assert [each.entry.status for each in ledger] == ["differs"]


def test_a_joint_measurement_replaces_its_parts_only_once_it_is_made():
    ledger = Ledger()
    part, joint = ledger.owe("losses", "an L2 term"), ledger.owe("updates", "the term and the decay")
    part.compare(0.0, 1.0)
    joint.stands_for([part.key])
    assert list(ledger) == [part, joint]
    joint.compare(1.0, 1.0)
    assert list(ledger) == [joint]
