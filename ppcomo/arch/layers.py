"""The Paddle layers that networks are made of, one for each part of a blueprint."""

from collections.abc import Sequence

import paddle
from paddle import Tensor, nn
from paddle.nn import functional as F

from ppcomo.blueprints.parts import Size, same_padding


def _uniform(fan_in: int) -> paddle.ParamAttr:
    """PyTorch's default initialisation, which the paper's baselines were trained from."""
    bound = fan_in**-0.5
    return paddle.ParamAttr(initializer=nn.initializer.Uniform(-bound, bound))


def _linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, weight_attr=_uniform(inputs), bias_attr=_uniform(inputs))


class ConvNormAct(nn.Layer):
    """Convolution, batch norm, ReLU. Without batch norm it has a bias, unless `bias` is off."""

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
        relu: bool = True,
    ) -> None:
        super().__init__()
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
        self.relu = relu

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn(self.conv(x))
        return F.relu(y) if self.relu else y


class NormAct(nn.Layer):
    """Batch norm and ReLU, as they lead a pre-activation block."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.bn = nn.BatchNorm2D(channels)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.bn(x))


class Block(nn.Layer):
    """A residual block. It is handed its shortcut, so it knows nothing of COMO."""

    def __init__(self, body: nn.Layer, shortcut: nn.Layer, relu: bool = True) -> None:
        super().__init__()
        self.body = body
        self.shortcut = shortcut
        self.relu = relu

    def forward(self, x: Tensor) -> Tensor:
        y = self.body(x) + self.shortcut(x)
        return F.relu(y) if self.relu else y


class Concat(nn.Layer):
    """Branches that read the same input, joined along the channels."""

    def __init__(self, branches: Sequence[nn.Layer]) -> None:
        super().__init__()
        self.branches = nn.LayerList(branches)

    def forward(self, x: Tensor) -> Tensor:
        return paddle.concat([branch(x) for branch in self.branches], axis=1)


class SqueezeExcite(nn.Layer):
    """Squeeze and excitation: scales each channel by a gate computed from the channel means."""

    def __init__(self, channels: int, hidden: int) -> None:
        super().__init__()
        self.squeeze = _linear(channels, hidden)
        self.excite = _linear(hidden, channels)

    def gates(self, means: Tensor) -> Tensor:
        return F.sigmoid(self.excite(F.relu(self.squeeze(means))))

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
