"""Blueprint -> Paddle layers."""

from collections.abc import Iterable, Mapping

from paddle import nn

from ppcomo.arch import layers
from ppcomo.arch.como import COMO
from ppcomo.blueprints import parts
from ppcomo.blueprints.activations import Activation, ReLU
from ppcomo.utils.errors import UserError


def build(part: parts.Part) -> nn.Layer:
    match part:
        case parts.Como():
            return COMO(**vars(part))
        case parts.Conv():
            return layers.ConvNormAct(**vars(part))
        case parts.Norm():
            return layers.NormAct(**vars(part))
        case Activation():
            return nn.ReLU() if type(part) is ReLU else layers.Act(part)
        case parts.Dropout(rate):
            return nn.Dropout(rate)
        case parts.Pool("max" | "avg" as kind, kernel_size, stride, padding, ceil_mode):
            pool = nn.MaxPool2D if kind == "max" else nn.AvgPool2D
            return pool(kernel_size, stride, padding, ceil_mode=ceil_mode)
        case parts.Residual(body, shortcut, activation):
            return layers.Block(build(body), build(shortcut), activation)
        case parts.Branches(branches):
            return layers.Concat([build(branch) for branch in branches])
        case parts.SqueezeExcite():
            return layers.SqueezeExcite(**vars(part))
        case parts.Head():
            return layers.ClassifierHead(**vars(part))
        case Mapping():
            return nn.Sequential(*((name, build(child)) for name, child in part.items()))
        case Iterable() if not isinstance(part, str):
            return nn.Sequential(*map(build, part))
        case _:
            raise UserError(f"a blueprint can't hold {part!r}; see ppcomo.blueprints.parts")
