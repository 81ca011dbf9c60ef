"""The PyTorch modules. They are written apart from Paddle's, so that agreement proves both."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

import torch
from torch import Tensor, nn

from ppcomo.blueprints import parts


class ConvNormAct(nn.Module):
    def __init__(self, part: parts.Conv) -> None:
        super().__init__()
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
        self.relu = part.relu

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn(self.conv(x))
        return y.relu_() if self.relu else y


class COMO(nn.Module):
    """The operator as the paper writes it: separate splits, then their maximum."""

    def __init__(self, part: parts.Como) -> None:
        super().__init__()
        self.splits = nn.ModuleList(
            ConvNormAct(replace(part, relu=False)) for _ in range(part.splits)
        )
        self.groups = part.groups
        self.relu = part.relu

    def responses(self, x: Tensor) -> list[Tensor]:
        return [split(x) for split in self.splits]

    def forward(self, x: Tensor) -> Tensor:
        y = reduce(torch.maximum, self.responses(x))
        return y.relu_() if self.relu else y


class NormAct(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.bn = nn.BatchNorm2d(channels)

    def forward(self, x: Tensor) -> Tensor:
        return self.bn(x).relu_()


class Block(nn.Module):
    def __init__(self, body: nn.Module, shortcut: nn.Module, relu: bool) -> None:
        super().__init__()
        self.body = body
        self.shortcut = shortcut
        self.relu = relu

    def forward(self, x: Tensor) -> Tensor:
        y = self.body(x) + self.shortcut(x)
        return y.relu_() if self.relu else y


class Concat(nn.Module):
    def __init__(self, branches: Sequence[nn.Module]) -> None:
        super().__init__()
        self.branches = nn.ModuleList(branches)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([branch(x) for branch in self.branches], dim=1)


class SqueezeExcite(nn.Module):
    def __init__(self, channels: int, hidden: int) -> None:
        super().__init__()
        self.squeeze = nn.Linear(channels, hidden)
        self.excite = nn.Linear(hidden, channels)

    def forward(self, x: Tensor) -> Tensor:
        gates = self.excite(self.squeeze(x.mean(dim=(2, 3))).relu()).sigmoid()
        return x * gates[:, :, None, None]


class ClassifierHead(nn.Module):
    def __init__(self, channels: int, class_num: int, dropout: float) -> None:
        super().__init__()
        self.pool = nn.AdaptiveAvgPool2d(1)
        self.dropout = nn.Dropout(dropout)
        self.fc = nn.Linear(channels, class_num)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc(self.dropout(self.pool(x).flatten(1)))
