"""torchvision's ResNet50 as it comes. It differs in where each stage strides, and in momentum."""

import torchvision


def build():
    return torchvision.models.resnet50()
