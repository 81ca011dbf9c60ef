"""Blueprint -> PyTorch modules."""

from collections import OrderedDict
from collections.abc import Iterable, Mapping

from torch import nn

from ppcomo.blueprints import parts
from ppcomo.blueprints.activations import Activation, ReLU
from ppcomo.torch_arch import layers
from ppcomo.utils.errors import UserError


def build(part: parts.Part) -> nn.Module:
    match part:
        case parts.Como():
            return layers.COMO(part)
        case parts.Conv():
            return layers.ConvNormAct(part)
        case parts.Norm():
            return layers.NormAct(**vars(part))
        case Activation():
            return nn.ReLU() if type(part) is ReLU else layers.Act(part)
        case parts.Dropout(rate):
            return nn.Dropout(rate)
        case parts.Pool("max" | "avg" as kind, kernel_size, stride, padding, ceil_mode):
            if kind == "max":
                return nn.MaxPool2d(kernel_size, stride, padding, ceil_mode=ceil_mode)
            return nn.AvgPool2d(kernel_size, stride, padding, ceil_mode, count_include_pad=False)
        case parts.Residual(body, shortcut, activation):
            return layers.Block(build(body), build(shortcut), activation)
        case parts.Branches(branches):
            return layers.Concat([build(branch) for branch in branches])
        case parts.SqueezeExcite():
            return layers.SqueezeExcite(**vars(part))
        case parts.Head():
            return layers.ClassifierHead(**vars(part))
        case Mapping():
            return nn.Sequential(OrderedDict((name, build(child)) for name, child in part.items()))
        case Iterable() if not isinstance(part, str):
            return nn.Sequential(*map(build, part))
        case _:
            raise UserError(f"a blueprint can't hold {part!r}; see ppcomo.blueprints.parts")
