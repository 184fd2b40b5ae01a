"""Its rate-coded conversion in SpikingJelly: a Poisson encoder, and integrate-and-fire neurons in multi-step mode."""

from spikingjelly.activation_based import encoding, functional, layer, neuron, surrogate
from torch import nn

STEPS = 128


def neurons():
    return neuron.IFNode(v_reset=None, surrogate_function=surrogate.ATan())


class Spiking(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = encoding.PoissonEncoder()
        self.layers = nn.Sequential(
            layer.Conv2d(1, 8, 3, padding=1),
            neurons(),
            layer.AvgPool2d(2),
            layer.Conv2d(8, 8, 3, padding=1),
            neurons(),
            layer.AvgPool2d(2),
            layer.Flatten(),
            layer.Linear(8 * 3 * 3, 10),
        )
        functional.set_step_mode(self, "m")

    def forward(self, image):
        spikes = self.encoder(image.unsqueeze(0).repeat(STEPS, 1, 1, 1, 1))
        return self.layers(spikes).mean(0)


def build():
    return Spiking()


def reset(model):
    functional.reset_net(model)
