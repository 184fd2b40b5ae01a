"""Valid models that tf2onnx would not write, from other exporters: the written source against onnxruntime."""

import numpy as np
import onnx
import onnx.parser
import pytest
import torch

from portproof.errors import UserError
from portproof.onnx.importer import transcribe
from portproof.onnx.runtime import Runtime
from portproof.onnx.validity import make_valid

X = np.random.default_rng(0).normal(size=(2, 4, 3, 3)).astype(np.float32)
LABELS = "l = ArgMax <axis = 1, keepdims = 0> (x)"
# The opset, the stored tensors and the nodes.
MODELS = {
    "Reshape": (18, "int64[2] s = {2, 36}", "y = Reshape <allowzero = 1> (x, s)"),
    "Mish": (18, "", "y = Mish(x)"),
    "OneHot": (18, "int64 n = {3}, float[2] v = {0.1, 0.8}", f"{LABELS} y = OneHot <axis = 1> (l, n, v)"),
    "Trilu": (18, "int64 k = {-1}", "u = Trilu(x) l = Trilu <upper = 0> (x, k) y = Sub(u, l)"),
    "GlobalMaxPool": (18, "", "y = GlobalMaxPool(x)"),
    "ReverseSequence": (18, "int64[2] n = {3, 2}", "y = ReverseSequence <batch_axis = 0, time_axis = 1> (x, n)"),
    "time first": (18, "int64[4] n = {2, 1, 2, 2}", "y = ReverseSequence(x, n)"),
    "GroupNormalization": (
        21,
        "float[4] w = {1, 2, 3, 4}, float[4] b = {4, 3, 2, 1}",
        "y = GroupNormalization <num_groups = 2> (x, w, b)",
    ),
    "Upsample": (9, "float[4] s = {1, 1, 2, 2}", 'y = Upsample <mode = "linear"> (x, s)'),
    "ScatterElements": (
        18,
        "int64[1] a = {1}",
        'i = ArgMax <axis = 1> (x) u = ReduceMean(x, a) y = ScatterElements <axis = 1, reduction = "add"> (x, i, u)',
    ),
    "a local function": (18, "", "y = local.Twice(x)"),
    "onnxruntime's own": (18, "float[3] b = {1, 2, 3}", "g = com.microsoft.Gelu(x) y = com.microsoft.FastGelu(g, b)"),
}


def model_of(opset, stored, nodes):
    imports = f'opset_import: ["": {opset}, "local": 1, "com.microsoft": 1]'
    text = (
        f"<ir_version: 9, {imports}> g (float[2, 4, 3, 3] x) => (float[?] y) {stored and f'<{stored}>'} {{ {nodes} }}"
    )
    function = f'<domain: "local", opset_import: ["": {opset}]> Twice (a) => (b) {{ b = Add(a, a) }}'
    model = onnx.parser.parse_model(text + function * ("local." in nodes))
    make_valid(model)
    return model


@pytest.mark.parametrize("name", MODELS)
def test_the_source_computes_what_onnxruntime_does(name):
    model = model_of(*MODELS[name])
    listing, names = transcribe(model, {"x": X}), {"torch": torch, "nn": torch.nn, "F": torch.nn.functional}
    exec(listing.source("Draft"), names)
    draft = names["Draft"]()
    draft.load_state_dict(listing.weights())
    other = X[::-1, ::-1].copy()
    np.testing.assert_allclose(draft(torch.tensor(other)).detach(), Runtime(model).run({"x": other})["y"], atol=1e-5)


def test_another_domains_operation_that_has_no_converter_is_named_and_no_export_is_blamed():
    with pytest.raises(UserError, match="can't convert QuickGelu") as caught:
        transcribe(model_of(18, "", "y = com.microsoft.QuickGelu(x)"), {"x": X})
    assert "export" not in str(caught.value)
