"""torchvision's VGG19 as it comes. It agrees in inference, and has two more dropouts in training."""

import torchvision


def build():
    return torchvision.models.vgg19()
