"""The checks can fail, and the settings of port.toml loosen only what they name."""

import pytest
import torch
from forward.forward_kit import Net, assert_passes, compare, errors, only_error, stack
from keras import layers
from torch import nn

from portproof.mapping.matching import ROUNDING

SHAPE = (3, 4)


@pytest.fixture(scope="module")
def reference():
    return stack(
        SHAPE, layers.Dense(5, name="hidden"), layers.LayerNormalization(name="norm"), layers.Dense(2, name="out")
    )


def port(forward=lambda m, x: m.out(m.norm(m.hidden(x))), eps=1e-3):
    return Net(forward, hidden=nn.Linear(4, 5), norm=nn.LayerNorm(5, eps), out=nn.Linear(5, 2))


def test_a_wrong_port_whose_outputs_are_all_near_zero():
    faint = stack(
        SHAPE, layers.Dense(5, "relu", False, "zeros"), layers.Dense(2, None, False, "zeros"), layers.Rescaling(1e-12)
    )
    wrong = Net(
        lambda m, x: m.out(m.hidden(x).tanh()) * 1e-12, hidden=nn.Linear(4, 5, False), out=nn.Linear(5, 2, False)
    )
    only_error(compare(faint, wrong, SHAPE), "activation")


def test_a_nan_output(reference):
    finding = only_error(
        compare(reference, port(lambda m, x: m.out(m.norm(m.hidden(x))).sqrt() ** 2), SHAPE), "non-finite"
    )
    assert "sqrt" in finding.message


def test_a_layer_that_is_built_but_never_called(reference):
    finding = only_error(compare(reference, port(lambda m, x: m.out(m.hidden(x))), SHAPE), "missing-layer")
    assert finding.reference == ("norm",)
    assert "builds norm" in finding.fix


@pytest.mark.parametrize(("multiple", "verdict"), [(0.5, "pass"), (2, "fail")])
@pytest.mark.parametrize("tolerance", [None, 1e-2])
def test_half_and_twice_the_tolerance(reference, tolerance, multiple, verdict):
    off = 1 + multiple * (tolerance or ROUNDING)
    settings = {"tolerance": {"forward": tolerance}} if tolerance else None
    report = compare(reference, port(lambda m, x: m.out(m.norm(m.hidden(x))) * off), SHAPE, settings=settings)
    assert report.verdict == verdict, str(report)


def test_an_epsilon_counts_by_its_effect():
    small = stack(SHAPE, layers.Dense(5), layers.LayerNormalization(epsilon=1e-6), layers.Dense(2))
    assert_passes(compare(small, port(eps=1.001e-6), SHAPE))
    only_error(compare(small, port(eps=1e-5), SHAPE), "norm-epsilon")


def test_differences_that_cancel_are_no_fault(reference):
    assert_passes(compare(reference, port(lambda m, x: m.out(m.norm(m.hidden(x) + 3))), SHAPE))


def test_an_accepted_finding_hides_nothing_else(reference):
    accept = {"accept": [{"cause": "norm-epsilon", "at": "norm", "reason": "Close enough."}]}
    report = compare(reference, port(eps=1e-5), SHAPE, settings=accept)
    assert_passes(report)
    assert errors(report)[0].accepted == "Close enough."
    statuses = {entry.subject: entry.status for entry in report.ledger}
    assert statuses["each layer alone, evaluation mode"] == "waived"
    assert statuses["evaluation mode, with the accepted fixes applied"] == "agrees"
    report = compare(reference, port(lambda m, x: m.out(m.norm(m.hidden(x)).relu()), 1e-5), SHAPE, settings=accept)
    assert [finding.cause for finding in errors(report) if not finding.accepted] == ["activation"]


def test_an_accepted_shape_leaves_the_rest_unexamined(reference):
    narrow = Net(
        lambda m, x: m.out(m.norm(m.hidden(x))), hidden=nn.Linear(4, 3), norm=nn.LayerNorm(3), out=nn.Linear(3, 2)
    )
    report = compare(reference, narrow, SHAPE, settings={"accept": [{"cause": "layer-shape", "reason": "Pruned."}]})
    assert report.verdict == "error", str(report)


def test_the_real_port_must_agree_too(reference):
    class Cached(nn.Linear):
        def forward(self, x):
            # Only a recording switches the mathematical form of attention on alone.
            return super().forward(x) + torch.backends.cuda.flash_sdp_enabled()

    wrong = port()
    wrong.out = Cached(5, 2)
    assert "real port" in only_error(compare(reference, wrong, SHAPE), "unexplained").message


def test_pairs_settle_what_values_cannot():
    import keras

    x = keras.Input((4,))
    either = keras.Model(x, layers.Dense(2, name="a")(x) + layers.Dense(2, name="b")(x))
    both = Net(lambda m, x: m.left(x) + m.right(x), left=nn.Linear(4, 2), right=nn.Linear(4, 2))
    for partner in ("left", "right"):
        report = compare(either, both, SHAPE, settings={"pairs": {"a": partner}})
        assert_passes(report)
        assert {row.port for row in report.layers if row.reference == "a"} == {partner}
    assert "Did you mean `left`" in compare(either, both, SHAPE, settings={"pairs": {"a": "lefty"}}).problem


def test_a_partial_port_is_told_what_comes_next(reference):
    report = compare(reference, port(lambda m, x: m.norm(m.hidden(x))), SHAPE, partial=True)
    assert (report.verdict, report.next_layer, errors(report)) == ("error", "out", [])


def test_no_layout_of_a_square_input_hides_that_the_port_transposes_it():
    import keras

    nodes, links = keras.Input((5, 3)), keras.Input((5, 5))
    graph = keras.Model([nodes, links], keras.ops.matmul(links, layers.Dense(2)(nodes)))

    def port(turn):
        return Net(lambda m, nodes, links: turn(links) @ m.mix(nodes), mix=nn.Linear(3, 2))

    assert_passes(compare(graph, port(lambda links: links), None))
    assert compare(graph, port(lambda links: links.mT), None).verdict == "fail"
