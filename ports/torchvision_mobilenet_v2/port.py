"""torchvision's MobileNetV2 as it comes. It differs in padding, epsilon, momentum and a dropout."""

import torchvision


def build():
    return torchvision.models.mobilenet_v2()
