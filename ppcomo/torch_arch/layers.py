"""The PyTorch modules. They are written apart from Paddle's, so that agreement proves both."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from ppcomo.blueprints import parts
from ppcomo.blueprints.activations import IDENTITY, Activation, ReLU


class Act(nn.Module):
    """An activation on its own, and the base of the modules that have one."""

    def __init__(self, activation: Activation) -> None:
        super().__init__()
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(x, torch)

    def activate(self, y: Tensor) -> Tensor:
        """For a result of this module's own, which ReLU overwrites to save memory and time."""
        return y.relu_() if type(self.activation) is ReLU else self.activation(y, torch)


class ConvNormAct(Act):
    def __init__(self, part: parts.Conv) -> None:
        super().__init__(part.activation)
        self.conv = nn.Conv2d(
            part.in_channels,
            part.out_channels,
            part.kernel_size,
            part.stride,
            parts.same_padding(part.kernel_size) if part.padding is None else part.padding,
            groups=part.groups,
            bias=part.bias and not part.batch_norm,
        )
        self.bn = nn.BatchNorm2d(part.out_channels) if part.batch_norm else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.activate(self.bn(self.conv(x)))


class COMO(Act):
    """The operator as the paper writes it: separate splits, then their maximum."""

    def __init__(self, part: parts.Como) -> None:
        super().__init__(part.activation)
        split = replace(part, activation=IDENTITY)
        self.splits = nn.ModuleList(ConvNormAct(split) for _ in range(part.splits))
        self.groups = part.groups
        self.combine = part.combine

    def responses(self, x: Tensor) -> list[Tensor]:
        return [split(x) for split in self.splits]

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(self.combine(self.responses(x), torch), torch)


class NormAct(Act):
    def __init__(self, channels: int, activation: Activation) -> None:
        super().__init__(activation)
        self.bn = nn.BatchNorm2d(channels)

    def forward(self, x: Tensor) -> Tensor:
        return self.activate(self.bn(x))


class Block(Act):
    def __init__(self, body: nn.Module, shortcut: nn.Module, activation: Activation) -> None:
        super().__init__(activation)
        self.body = body
        self.shortcut = shortcut

    def forward(self, x: Tensor) -> Tensor:
        return self.activate(self.body(x) + self.shortcut(x))


class Concat(nn.Module):
    def __init__(self, branches: Sequence[nn.Module]) -> None:
        super().__init__()
        self.branches = nn.ModuleList(branches)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([branch(x) for branch in self.branches], dim=1)


class SqueezeExcite(Act):
    def __init__(self, channels: int, hidden: int, activation: Activation) -> None:
        super().__init__(activation)
        self.squeeze = nn.Linear(channels, hidden)
        self.excite = nn.Linear(hidden, channels)

    def forward(self, x: Tensor) -> Tensor:
        gates = self.excite(self.activate(self.squeeze(x.mean(dim=(2, 3))))).sigmoid()
        return x * gates[:, :, None, None]


class ClassifierHead(nn.Module):
    def __init__(self, channels: int, class_num: int, dropout: float) -> None:
        super().__init__()
        self.pool = nn.AdaptiveAvgPool2d(1)
        self.dropout = nn.Dropout(dropout)
        self.fc = nn.Linear(channels, class_num)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc(self.dropout(self.pool(x).flatten(1)))
