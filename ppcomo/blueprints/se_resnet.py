"""SE-ResNet. As in the repository that the paper cites, a ReLU comes before each gate."""

from dataclasses import replace

from ppcomo.blueprints.activations import RELU
from ppcomo.blueprints.options import ResidualOptions
from ppcomo.blueprints.parts import Conv, SqueezeExcite
from ppcomo.blueprints.registry import register_network
from ppcomo.blueprints.resnet import RESNETS, Body, ResNet

REDUCTION = 16


def gate(channels: int) -> SqueezeExcite:
    return SqueezeExcite(channels, max(1, channels // REDUCTION))


def with_last_relu(body: Body) -> Body:
    def convs(channels: int, width: int, stride: int) -> list[Conv]:
        return [replace(conv, activation=RELU) for conv in body(channels, width, stride)]

    return convs


for layers in (34, 50, 101, 152):
    network = ResNet(with_last_relu(RESNETS[layers].body), RESNETS[layers].depths, gate)
    register_network(f"SE_ResNet{layers}", network, ResidualOptions)
