"""ResNeXt, 32x4d. As in the repository that the paper cites, the first 1x1 is grouped too."""

import math

from ppcomo.blueprints.activations import IDENTITY
from ppcomo.blueprints.options import ResidualOptions
from ppcomo.blueprints.parts import Conv
from ppcomo.blueprints.registry import register_network
from ppcomo.blueprints.resnet import ResNet

CARDINALITY = 32
DEPTHS = {50: (3, 4, 6, 3), 101: (3, 4, 23, 3), 152: (3, 4, 36, 3)}


def grouped_bottleneck(channels: int, width: int, stride: int) -> list[Conv]:
    groups = math.gcd(CARDINALITY, channels, width)  # A narrow network has room for fewer.
    return [
        Conv(channels, 2 * width, 1, groups=groups),
        Conv(2 * width, 2 * width, 3, stride, groups=groups),
        Conv(2 * width, 4 * width, 1, activation=IDENTITY),
    ]


for layers, depths in DEPTHS.items():
    register_network(f"ResNeXt{layers}", ResNet(grouped_bottleneck, depths), ResidualOptions)
