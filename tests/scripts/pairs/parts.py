import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset


def pictures(prefix=""):
    data = np.load("pictures.npz")
    return TensorDataset(torch.tensor(data[prefix + "x"]).permute(0, 3, 1, 2) / 255, torch.tensor(data[prefix + "y"]))


def as_in_keras(model):
    for name, parameter in model.named_parameters():
        if parameter.dim() > 1:
            nn.init.xavier_uniform_(parameter)
        elif "bias" in name:
            nn.init.zeros_(parameter)
    return model


def network():
    return as_in_keras(nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(144, 3)))
