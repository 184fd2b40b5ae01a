"""Each rewrite rule keeps values, gradients and the user's line."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from portproof.ir.lint import problems
from portproof.ir.replay import Replay
from portproof.observe.record.recorder import Recorder

IDS, STARTS = torch.tensor([2, 0, 1, 1, 3]), torch.tensor([0, 2, 2])


def bag(mode, **options):
    return lambda x, w: F.embedding_bag(IDS, w, STARTS, mode=mode, **options)


# A function of an input (3, 4) and a weight (4, 4), and the operations that compute in its normal form.
FORMS = {
    "addmm": (lambda x, w: torch.addmm(w[0], x, w, alpha=2, beta=3), "mm mul add"),
    "baddbmm": (lambda x, w: torch.baddbmm(w[0], x[None], w[None], beta=0), "bmm"),
    "addmv": (lambda x, w: torch.addmv(w[0, :3], x, w[1]), "mm add"),
    "addcmul": (lambda x, w: torch.addcmul(w[0], x, w[1], value=2), "mul mul add"),
    "addcdiv": (lambda x, w: torch.addcdiv(w[0], x, w[1]), "div add"),
    "convolution": (lambda x, w: F.conv1d(x[..., None], w[..., None], w[0]), "convolution add"),
    "bilinear": (lambda x, w: F.bilinear(x[:, :2], x, w.view(2, 2, 4)), "mul mm"),
    "weight norm": (lambda x, w: x @ torch._weight_norm(w, w[:, :1].clone()), "linalg_vector_norm div mul mm"),
    "weighted sum": (lambda x, w: (w[:3, :1] * x).sum(0, keepdim=True), "mm"),
    "sum of a product of activations": (lambda x, w: (x * x).sum(1), "mul sum"),
    "gain plus one": (lambda x, w: w[0] * x + x, "add mul"),
    "gain of another tensor": (lambda x, w: w[0] * x.exp() + x, "exp mul add"),
    "splits": (lambda x, w: x.split(3, 1)[1] * x.split([1, 3], 1)[1] * x.unbind(1)[2], "mul mul"),
    "bag of sums": (bag("sum", per_sample_weights=torch.arange(5.0)), None),
    "bag of means": (bag("mean", padding_idx=1), None),
    "bag of maxima": (bag("max"), None),
}


def recorded(function):
    torch.manual_seed(0)
    leaves, recorder = {"input": torch.randn(3, 4), "weight": torch.randn(4, 4)}, Recorder("port")
    for kind, tensor in leaves.items():
        recorder.leaf(kind, kind, tensor.requires_grad_())
    with recorder.recording():
        result = function(*leaves.values())
    return recorder.finish({"": result}, {}), leaves


@pytest.mark.parametrize("name", FORMS)
def test_a_rule_keeps_values_gradients_and_lines(name):
    function, operations = FORMS[name]
    graph, leaves = recorded(function)
    assert not list(problems(graph))
    steps = [node for node in graph.nodes if not node.is_leaf]
    assert all(node.origin.places[0].file == __file__ for node in steps)
    assert operations in (None, " ".join(node.op for node in steps if node.kind != "move")), str(graph)
    assert not any("bag" in node.op for node in steps)
    results = [function(*leaves.values()), Replay(lambda node: leaves.get(node.name)).value(graph.outputs[""])]
    real, replayed = (
        (each, *torch.autograd.grad(each.sin().sum(), [*leaves.values()], materialize_grads=True)) for each in results
    )
    torch.testing.assert_close(replayed, real)


def test_a_graph_prints_its_operations_and_lines():
    graph = recorded(lambda x, w: x @ w)[0]
    line = graph.outputs[""].origin.places[0].line
    assert str(graph).splitlines()[2:] == [
        f"%2: [3, 4] = mm(self=%0, mat2=%1)  # test_normal_form.py:{line}",
        "return [%2]",
    ]


def test_the_lint_finds_what_later_stages_could_not_take():
    graph = recorded(lambda x, w: (x @ w).view(12))[0]
    last = graph.nodes[-1]
    idle = replace(last, shape=(3, 4))
    assert "is not in normal form" in next(problems(replace(graph, nodes=[*graph.nodes[:-1], idle])))
    assert "does not come before it" in next(problems(replace(graph, nodes=graph.nodes[1:])))


def test_a_gradient_penalty_keeps_its_second_derivative():
    def penalty(x, w):
        return torch.autograd.grad((x @ w).tanh().sigmoid().sum(), x, create_graph=True)[0]

    graph, leaves = recorded(penalty)
    results = [penalty(*leaves.values()), Replay(lambda node: leaves.get(node.name)).value(graph.outputs[""])]
    torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), leaves["weight"]) for each in results))
