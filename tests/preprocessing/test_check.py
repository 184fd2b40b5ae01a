"""The check inside a whole comparison: the user's lines, what can't be compared, and the model's share."""

import shutil

import pytest

import portproof

SIDE = """
import numpy as np
import torch
from PIL import Image
from torch import nn
from torchvision import transforms

MEAN = [0.485, 0.456, 0.406]
RECIPE = transforms.Compose(
    [
        transforms.Resize((20, 24), antialias=False),
        transforms.CenterCrop(16),
        transforms.Normalize(MEAN, [0.25] * 3),
    ]
)


def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Conv2d(4, 2, 1))
    return model


def forward(model, x):
    return model(x)


def preprocess(path):
    pixels = np.array(Image.open(path).convert("RGB"))
    image = torch.from_numpy(pixels.copy()).permute(2, 0, 1)
    image = image.float() / 255
    return RECIPE(image)
"""
BGR = ('.convert("RGB"))', '.convert("RGB"))[..., ::-1]')


def changed(*edits):
    text = SIDE
    for old, new in edits:
        assert text.count(old) == 1
        text = text.replace(old, new)
    return text


@pytest.fixture
def folder_of(make_folder, photos):
    def make(port, reference=SIDE, samples='["*.png"]'):
        toml = f"samples = {samples}\n[inputs.x]\nshape = [2, 3, 16, 16]\n"
        folder = make_folder({"reference.py": reference, "port.py": port, "port.toml": toml})
        shutil.copy(photos["wide.png"], folder)
        return folder

    return make


def errors(report):
    return {finding.cause: finding for finding in report.findings if finding.severity == "error"}


def test_each_cause_points_to_its_own_line(folder_of):
    edits = {
        "channel-order": BGR,
        "orientation": (".permute(2, 0, 1)", ".transpose(0, 2)"),
        "resize": (", antialias=False", ", antialias=True"),
        "value-range": (" / 255", " / 128"),
        "crop": ("transforms.CenterCrop(16)", "lambda x: x[:, :16, :16]"),
    }
    report = portproof.compare(folder_of(changed(*edits.values())))
    assert errors(report).keys() == edits.keys(), str(report)
    for cause, (_, new) in edits.items():
        assert any(new in place.source for place in errors(report)[cause].where[:2]), cause


def test_a_wrong_constant_is_traced_to_its_definition(folder_of):
    report = portproof.compare(folder_of(changed(("0.485, 0.456, 0.406", "0.5, 0.5, 0.5")), samples="[]"))
    assert any(place.source.startswith("MEAN") for place in errors(report)["value-range"].where[:3])


def test_channels_last_for_a_channels_first_model(folder_of):
    report = portproof.compare(folder_of(changed(("RECIPE(image)", "RECIPE(image).permute(1, 2, 0)"))))
    assert list(errors(report)) == ["layout"]


def test_an_unreadable_sample_is_named(folder_of):
    folder = folder_of(SIDE)
    (folder / "broken.png").write_text("not a picture")
    report = portproof.compare(folder)
    assert report.exit_status == 2
    assert "broken.png" in report.to_dict()["reasons"]["preprocessing"]


def test_a_function_with_no_counterpart_is_incomplete(folder_of):
    assert (
        portproof.compare(folder_of(changed(("def preprocess", "def unused")))).checks["preprocessing"] == "incomplete"
    )


def test_scaling_inside_one_model_and_before_the_other_cancels(folder_of):
    inside = changed(("return model(x)", "return model(x * 2 - 1)"))
    report = portproof.compare(folder_of(changed(("RECIPE(image)", "RECIPE(image) * 2 - 1")), inside))
    assert report.verdict == "pass", str(report)
    assert [finding.cause for finding in report.findings] == ["reparametrised"]
    wrong = portproof.compare(folder_of(changed(("RECIPE(image)", "RECIPE(image) * 3 - 1")), inside))
    assert list(errors(wrong)) == ["value-range"]
    assert portproof.compare(folder_of(SIDE, inside)).verdict == "fail"


def test_a_channel_swap_folded_into_the_first_layer(folder_of):
    def loading(order):
        kernel = f"torch.tensor(np.random.default_rng(0).normal(size=(4, 3, 3, 3))[:, {order}])"
        return (
            "    return model\n",
            f"    model[0].load_state_dict(dict(weight={kernel}, bias=torch.ones(4)))\n    return model\n",
        )

    flipped = ("RECIPE(image)", "RECIPE(image).flip(0)")
    report = portproof.compare(folder_of(changed(loading([2, 1, 0]), flipped), changed(loading([0, 1, 2]))))
    assert report.verdict == "pass", str(report)
    assert "reparametrised" in [finding.cause for finding in report.findings]


def test_a_difference_that_cancels_hides_no_other(folder_of):
    inside, before = changed(("return model(x)", "return model(x * 2)")), ("RECIPE(image)", "RECIPE(image) * 2")
    # A recording switches this flag off, so only the real port shows it.
    unrecorded = ("return model(x)", "return model(x) + torch.backends.cuda.flash_sdp_enabled()")
    report = portproof.compare(folder_of(changed(before, unrecorded), inside))
    assert "real port" in errors(report)["unexplained"].message
    twice = changed(("return model(x)", "return model(x * 2) * 2"))
    assert list(errors(portproof.compare(folder_of(changed(before), twice)))) == ["scale"]


def test_training_is_compared_on_what_each_side_is_given(folder_of):
    def trained(call):
        terms = f'{{"fit": {call}.square().mean(), "decay": model[0].weight.abs().sum() / 100}}'
        return (
            ("return model(x)", f"return {call}\n\n\ndef losses(model, x):\n    return {terms}"),
            ("    return model\n", "    return model, torch.optim.SGD(model.parameters(), 0.02)\n"),
        )

    port = changed(*trained("model(x)"), ("RECIPE(image)", "RECIPE(image) * 3"))
    report = portproof.compare(folder_of(port, changed(*trained("model(x * 3)"))))
    assert report.verdict == "pass", str(report)
    assert report.curves["fit"]["port"] == pytest.approx(report.curves["fit"]["reference"], rel=1e-3)


BOTH_WAYS = (
    ("def preprocess(path):", "def preprocess(file, training):"),
    ("Image.open(path)", "Image.open(file)"),
    (
        "    return RECIPE",
        "    if training and torch.rand(()) < 0.5:\n        image = image.flip(2)\n    return RECIPE",
    ),
)


@pytest.mark.parametrize(
    ("edits", "found"),
    [
        pytest.param((), [], marks=pytest.mark.slow),
        ((("< 0.5", "< 0"),), [("orientation", True)]),
        pytest.param((("training and ", ""),), [("orientation", False)], marks=pytest.mark.slow),
        pytest.param((BGR,), [("channel-order", False)], marks=pytest.mark.slow),
    ],
)
def test_both_pipelines_are_compared(folder_of, edits, found):
    report = portproof.compare(folder_of(changed(*BOTH_WAYS, *edits), changed(*BOTH_WAYS)), checks="preprocessing")
    assert [(f.cause, f.explains[0][1].endswith("in training")) for f in report.findings] == found, str(report)
    assert report.verdict == ("fail" if found else "pass")


def test_a_training_pipeline_that_one_side_lacks_is_listed(folder_of):
    report = portproof.compare(folder_of(SIDE, changed(*BOTH_WAYS)), checks="preprocessing")
    assert ("preprocessing", "in training") in [(each.check, each.subject) for each in report.not_compared]


@pytest.mark.slow
@pytest.mark.parametrize(("chance", "found"), [("0.5", []), ("0", ["orientation"])])
def test_a_tensorflow_reference_is_recorded_both_ways(make_folder, chance, found):
    reference = """
        import tensorflow as tf
        def build():
            return tf.keras.layers.Dense(2)
        def preprocess(path, training):
            image = tf.image.resize(tf.io.decode_png(tf.io.read_file(path), 3), (16, 16)) / 255
            return tf.image.random_flip_left_right(image) if training else image
    """
    port = f"""
        import numpy as np, torch
        from PIL import Image
        def build():
            return torch.nn.Linear(3, 2)
        def preprocess(path, training):
            image = torch.tensor(np.array(Image.open(path).convert("RGB"))).permute(2, 0, 1)[None] / 255
            image = torch.nn.functional.interpolate(image, (16, 16), mode="bilinear")[0].permute(1, 2, 0)
            return image.flip(1) if training and torch.rand(()) < {chance} else image
    """
    folder = make_folder({"reference.py": reference, "port.py": port, "port.toml": "inputs.x.shape = [2, 16, 16, 3]"})
    report = portproof.compare(folder, checks="preprocessing")
    assert list(errors(report)) == found and len(report.ledger) == 2, str(report)
