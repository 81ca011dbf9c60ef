"""The Paddle layers that networks are made of, one for each part of a blueprint."""

from collections.abc import Sequence
from typing import Any

import paddle
from paddle import Tensor, nn
from paddle.nn import functional as F

from ppcomo.blueprints.activations import ACTIVATIONS, RELU, Activation, ReLU
from ppcomo.blueprints.parts import Size, same_padding


def _uniform(fan_in: int) -> paddle.ParamAttr:
    """PyTorch's default initialisation, which the paper's baselines were trained from."""
    bound = fan_in**-0.5
    return paddle.ParamAttr(initializer=nn.initializer.Uniform(-bound, bound))


def _linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, weight_attr=_uniform(inputs), bias_attr=_uniform(inputs))


class Act(nn.Layer):
    """An activation on its own, and the base of the layers that have one."""

    def __init__(self, activation: Activation | str) -> None:
        super().__init__()
        self.activation: Any = (
            ACTIVATIONS[activation]() if isinstance(activation, str) else activation
        )

    @property
    def relu(self) -> bool:
        return type(self.activation) is ReLU

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(x, paddle)


class ConvNormAct(Act):
    """Convolution, batch norm, activation. Without batch norm it has a bias, if `bias` is on."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size = 3,
        stride: int = 1,
        *,
        padding: Size | None = None,
        groups: int = 1,
        batch_norm: bool = True,
        bias: bool = True,
        activation: Activation = RELU,
    ) -> None:
        super().__init__(activation)
        area = kernel_size**2 if isinstance(kernel_size, int) else kernel_size[0] * kernel_size[1]
        fan_in = in_channels // groups * area
        self.conv = nn.Conv2D(
            in_channels,
            out_channels,
            kernel_size,
            stride,
            same_padding(kernel_size) if padding is None else padding,
            groups=groups,
            weight_attr=_uniform(fan_in),
            bias_attr=_uniform(fan_in) if bias and not batch_norm else False,
        )
        self.bn = nn.BatchNorm2D(out_channels) if batch_norm else nn.Identity()
        self.groups = groups

    def conv_norm(self, x: Tensor) -> Tensor:
        return self.bn(self.conv(x))

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(self.conv_norm(x), paddle)


class NormAct(Act):
    """Batch norm and an activation, as they lead a pre-activation block."""

    def __init__(self, channels: int, activation: Activation = RELU) -> None:
        super().__init__(activation)
        self.bn = nn.BatchNorm2D(channels)

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(self.bn(x), paddle)


class Block(Act):
    """A residual block. It is handed its shortcut, so it knows nothing of COMO."""

    def __init__(self, body: nn.Layer, shortcut: nn.Layer, activation: Activation = RELU) -> None:
        super().__init__(activation)
        self.body = body
        self.shortcut = shortcut

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(self.body(x) + self.shortcut(x), paddle)


class Concat(nn.Layer):
    """Branches that read the same input, joined along the channels."""

    def __init__(self, branches: Sequence[nn.Layer]) -> None:
        super().__init__()
        self.branches = nn.LayerList(branches)

    def forward(self, x: Tensor) -> Tensor:
        return paddle.concat([branch(x) for branch in self.branches], axis=1)


class SqueezeExcite(Act):
    """Squeeze and excitation: scales each channel by a gate computed from the channel means."""

    def __init__(self, channels: int, hidden: int, activation: Activation = RELU) -> None:
        super().__init__(activation)
        self.squeeze = _linear(channels, hidden)
        self.excite = _linear(hidden, channels)

    def gates(self, means: Tensor) -> Tensor:
        return F.sigmoid(self.excite(self.activation(self.squeeze(means), paddle)))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gates(F.adaptive_avg_pool2d(x, 1).flatten(1)).unsqueeze([2, 3])


class ClassifierHead(nn.Layer):
    """Global average pooling, dropout and a linear layer."""

    def __init__(self, channels: int, class_num: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.pool = nn.AdaptiveAvgPool2D(1)
        self.dropout = nn.Dropout(dropout)
        self.fc = _linear(channels, class_num)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc(self.dropout(self.pool(x).flatten(1)))
