"""The forward passes that the tuned kernels, batch norm folding and the ONNX writer implement.

This code never runs. `edits.py` compares each layer's own methods with it, so to try an idea, edit
the layers and leave this file alone. Change it only together with those three.
"""

from functools import reduce
from typing import Any

import paddle
from paddle import Tensor
from paddle.nn import functional as F


class Max:
    def __call__(self: Any, splits: list[Tensor], xp: Any) -> Tensor:
        return reduce(xp.maximum, splits)


class ReLU:
    def __call__(self: Any, x: Tensor, xp: Any) -> Tensor:
        return xp.nn.functional.relu(x)


class Identity:
    def __call__(self: Any, x: Tensor, xp: Any) -> Tensor:
        return x


class ConvNormAct:
    def conv_norm(self: Any, x: Tensor) -> Tensor:
        return self.bn(self.conv(x))

    def forward(self: Any, x: Tensor) -> Tensor:
        return self.activation(self.conv_norm(x), paddle)


class COMO(ConvNormAct):
    def forward(self: Any, x: Tensor) -> Tensor:
        return self.activation(self.combine(self.responses(x), paddle), paddle)

    def responses(self: Any, x: Tensor) -> list[Tensor]:
        wide = self.conv_norm(x)
        if self.groups == 1:
            return paddle.split(wide, self.splits, axis=1)
        size = wide.shape[2:]
        by_group = wide.reshape([-1, self.splits * self.out_channels // self.groups, *size])
        splits = paddle.split(by_group, self.splits, axis=1)
        return [split.reshape([-1, self.out_channels, *size]) for split in splits]


class NormAct:
    def forward(self: Any, x: Tensor) -> Tensor:
        return self.activation(self.bn(x), paddle)


class Block:
    def forward(self: Any, x: Tensor) -> Tensor:
        return self.activation(self.body(x) + self.shortcut(x), paddle)


class Concat:
    def forward(self: Any, x: Tensor) -> Tensor:
        return paddle.concat([branch(x) for branch in self.branches], axis=1)


class SqueezeExcite:
    def gates(self: Any, means: Tensor) -> Tensor:
        return F.sigmoid(self.excite(self.activation(self.squeeze(means), paddle)))

    def forward(self: Any, x: Tensor) -> Tensor:
        return x * self.gates(F.adaptive_avg_pool2d(x, 1).flatten(1)).unsqueeze([2, 3])


class ClassifierHead:
    def forward(self: Any, x: Tensor) -> Tensor:
        return self.fc(self.dropout(self.pool(x).flatten(1)))
