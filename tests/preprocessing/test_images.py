"""Image preprocessing in tf.io and Keras, against OpenCV, Pillow and torchvision."""

import cv2
import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
import torch.nn.functional as F
from PIL import Image
from torchvision import transforms
from torchvision.transforms import functional as TF

IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}


def decode(path, channels=3):
    return tf.cast(tf.io.decode_image(tf.io.read_file(path), channels, expand_animations=False), tf.float32)


def load(path):
    return torch.from_numpy(np.array(Image.open(path).convert("RGB"), np.float32)).permute(2, 0, 1)


def reference(path):
    return tf.image.resize_with_crop_or_pad(tf.image.resize(decode(path), (40, 52)), 32, 40) / 127.5 - 1


def port(path, load=load, size=(40, 52), antialias=False, crop=TF.center_crop, scale=lambda x: x / 127.5 - 1):
    return scale(crop(TF.resize(load(path), size, antialias=antialias), [32, 40]))


def load_bgr(path):
    return torch.from_numpy(cv2.imread(path)).permute(2, 0, 1).float()


def corner(image, size):
    return TF.crop(image, 0, 0, *size)


def causes(diagnosis):
    return sorted(difference.cause for difference in diagnosis.differences)


FAULTS = {
    "bgr": ({"load": load_bgr}, ["channel-order"]),
    "unit range": ({"scale": lambda x: x / 255}, ["value-range"]),
    "128 for 127.5": ({"scale": lambda x: x / 128 - 1}, ["value-range"]),
    "inverted": ({"scale": lambda x: 1 - x / 127.5}, ["value-range"]),
    "antialiased": ({"antialias": True}, ["resize"]),
    "width first": ({"size": (52, 40)}, ["resize"]),
    "shorter side": ({"size": 40}, ["resize"]),
    "corner": ({"crop": corner}, ["crop"]),
    "no crop": ({"size": (32, 40)}, ["crop"]),
    "transposed": ({"load": lambda path: load(path).transpose(1, 2)}, ["orientation"]),
    "transposed last": ({"scale": lambda x: (x / 127.5 - 1).transpose(1, 2)}, ["orientation"]),
    "mirrored": ({"load": lambda path: load(path).flip(2)}, ["orientation"]),
    "everything": (
        {"load": lambda path: load_bgr(path).flip(1), "antialias": True, "crop": corner, "scale": lambda x: x},
        ["channel-order", "crop", "orientation", "resize", "value-range"],
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_is_named_and_confirmed(compared, fault):
    changes, expected = FAULTS[fault]
    diagnosis = compared(reference, lambda path: port(path, **changes))
    assert causes(diagnosis) == expected
    assert all(d.confirmed and d.fix and d.severity == "error" for d in diagnosis.differences)
    assert all((d.error_after_fix or 0) < 1e-4 for d in diagnosis.differences)


def test_a_correct_port_passes_in_every_library(compared):
    def with_opencv(path):
        pixels = cv2.resize(cv2.imread(path)[:, :, ::-1], (52, 40))[4:36, 6:46]  # in 8 bits, so rounded
        return pixels.transpose(2, 0, 1) / 127.5 - 1

    assert causes(compared(reference, port)) == causes(compared(reference, port, ())) == []
    diagnosis = compared(reference, with_opencv)
    assert causes(diagnosis) == []
    assert "EXIF" in diagnosis.remarks[0]


def test_grey_and_square_samples_hide_nothing(compared):
    def squashed(path):
        return tf.image.resize(decode(path), (32, 32))

    def cropped(path):
        return TF.center_crop(TF.resize(load_bgr(path), 32, antialias=False), 32)

    assert causes(compared(squashed, cropped, ["grey_square.png"])) == ["channel-order", "crop"]


def test_fast_jpeg_decoding_is_a_warning(compared):
    (difference,) = compared(reference, port, ["wide.png", "wide.jpg"]).differences
    assert (difference.cause, difference.severity) == ("decoder", "warning")


def test_exif_rotation_counts_once_a_sample_has_it(compared):
    def with_opencv(path):
        return port(path, load=lambda path: load_bgr(path).flip(0))

    (difference,) = compared(reference, with_opencv, ["wide.png", "turned.jpg"]).differences
    assert (difference.cause, difference.confirmed) == ("orientation", True)
    assert "EXIF" in difference.message


@pytest.mark.parametrize(
    ("application", "expected", "named"),
    [
        ("densenet", [], ""),
        ("mobilenet_v2", ["value-range"], '"tf" mode'),
        ("vgg19", ["channel-order", "value-range"], '"caffe" mode'),
    ],
)
def test_keras_modes_against_the_torchvision_recipe(compared, application, expected, named):
    def with_keras(path):
        image = keras.utils.load_img(path, target_size=(32, 40), interpolation="bilinear")
        return getattr(keras.applications, application).preprocess_input(keras.utils.img_to_array(image))

    recipe = transforms.Compose([transforms.Resize((32, 40)), transforms.ToTensor(), transforms.Normalize(**IMAGENET)])
    diagnosis = compared(with_keras, lambda path: recipe(Image.open(path).convert("RGB")))
    assert causes(diagnosis) == expected
    for difference in diagnosis.differences[-1:]:
        assert named in difference.message
        assert "ImageNet's mean and deviation" in difference.message


def interpolated(**settings):
    return lambda path: F.interpolate(load(path)[None], (24, 30), **settings)[0]


def with_pillow(kernel):
    return lambda path: np.array(Image.open(path).convert("RGB").resize((30, 24), kernel)).transpose(2, 0, 1)


def with_opencv(kernel):
    return lambda path: cv2.resize(cv2.imread(path)[:, :, ::-1], (30, 24), interpolation=kernel).transpose(2, 0, 1)


def resized(method, antialias=False):
    return lambda path: tf.image.resize(decode(path), (24, 30), method, antialias=antialias)


def legacy(path):
    return tf.compat.v1.image.resize(decode(path), (24, 30))


@pytest.mark.parametrize(
    ("theirs", "right", "wrong", "advice"),
    [
        (resized("nearest"), interpolated(mode="nearest-exact"), interpolated(mode="nearest"), "nearest-exact"),
        (resized("nearest"), with_pillow(Image.NEAREST), with_opencv(cv2.INTER_LINEAR), "nearest-exact"),
        (resized("bicubic", True), with_pillow(Image.BICUBIC), with_opencv(cv2.INTER_CUBIC), "BICUBIC"),
        (resized("area"), with_opencv(cv2.INTER_AREA), interpolated(mode="area"), "INTER_AREA"),
        (resized("lanczos3", True), with_pillow(Image.LANCZOS), with_opencv(cv2.INTER_LANCZOS4), "LANCZOS"),
        (resized("bilinear"), interpolated(mode="bilinear"), interpolated(mode="bilinear", align_corners=True), "anti"),
        (resized("bicubic"), None, interpolated(mode="bicubic"), "No stock call"),
        (legacy, None, interpolated(mode="bilinear"), "i * in / out"),
    ],
)
def test_kernels_are_told_apart(compared, theirs, right, wrong, advice):
    assert right is None or causes(compared(theirs, right)) == []
    (difference,) = compared(theirs, wrong).differences
    assert (difference.cause, difference.confirmed) == ("resize", True)
    assert advice in difference.fix


def test_a_crop_before_the_resize_and_a_letterbox(compared):
    def central(path):
        return tf.image.resize(tf.image.central_crop(decode(path), 0.75), (24, 30))

    def letterboxed(path):
        return tf.image.resize_with_pad(decode(path), 24, 30)

    for theirs in (central, letterboxed):
        (difference,) = compared(theirs, interpolated(mode="bilinear")).differences
        assert (difference.cause, difference.confirmed) == ("crop", True)


def test_the_rounding_of_a_centre_crop_fails_only_if_a_sample_shows_it(compared):
    def theirs(path):
        return tf.image.resize_with_crop_or_pad(decode(path), 32, 40)

    def ours(path):
        return TF.center_crop(load(path), [32, 40])

    assert [(d.cause, d.severity) for d in compared(theirs, ours, ["tall.png"]).differences] == [("crop", "error")]
    assert [(d.cause, d.severity) for d in compared(theirs, ours, ["wide.png"]).differences] == [("crop", "warning")]


def test_per_image_standardisation(compared):
    def theirs(path):
        return tf.image.per_image_standardization(resized("bilinear")(path))

    def ours(path, antialias=False):
        image = interpolated(mode="bilinear", antialias=antialias)(path)
        return (image - image.mean()) / image.std(correction=0).clamp(min=image.numel() ** -0.5)

    assert causes(compared(theirs, ours)) == []
    assert causes(compared(theirs, lambda path: ours(path, antialias=True))) == ["resize"]
    assert causes(compared(theirs, lambda path: ours(path).flip(0))) == ["channel-order"]
    (difference,) = compared(theirs, interpolated(mode="bilinear")).differences
    assert (difference.cause, difference.confirmed) == ("value-range", True)
    assert "Standardise" in difference.fix


def test_conversion_to_grey(compared):
    def theirs(path):
        return tf.image.resize(tf.image.rgb_to_grayscale(decode(path)), (24, 30))

    def ours(code):
        return lambda path: cv2.resize(cv2.cvtColor(cv2.imread(path), code), (30, 24))[None]

    assert causes(compared(theirs, ours(cv2.COLOR_BGR2GRAY))) == []
    assert causes(compared(theirs, ours(cv2.COLOR_RGB2GRAY))) == ["channel-order"]


def test_a_port_for_files_of_one_size_need_not_resize(compared):
    def theirs(path):
        return tf.image.resize(decode(path, channels=1), (64, 64))

    diagnosis = compared(theirs, lambda path: np.array(Image.open(path))[None], ["grey_square.png"])
    assert causes(diagnosis) == []
    assert "Every sample has one size" in diagnosis.remarks[0]


def augmented(path):
    return tf.image.random_flip_left_right(tf.image.random_crop(tf.image.resize(decode(path), (40, 52)), (32, 40, 3)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([transforms.RandomHorizontalFlip(), transforms.RandomCrop((32, 40))], []),
        ([transforms.RandomCrop((32, 40))], ["orientation"]),
        ([transforms.RandomHorizontalFlip(), transforms.CenterCrop((32, 40))], ["crop"]),
        (
            [transforms.RandomHorizontalFlip(), transforms.RandomCrop((32, 40)), lambda x: x.flip(0) / 255],
            ["channel-order", "value-range"],
        ),
    ],
)
def test_random_augmentation_is_compared_by_its_distribution(compared, steps, expected):
    recipe = transforms.Compose([transforms.Resize((40, 52), antialias=False), *steps])
    diagnosis = compared(augmented, lambda path: recipe(load(path)), ["wide.png"])
    assert causes(diagnosis) == expected
    assert "random" in diagnosis.remarks[0]
