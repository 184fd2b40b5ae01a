"""timm's EfficientNetB0 as it comes. It differs in input scaling, momentum, dropout and drop path."""

import timm


def build():
    return timm.create_model("tf_efficientnet_b0")
