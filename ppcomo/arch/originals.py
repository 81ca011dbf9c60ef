"""The forward passes that the tuned kernels, batch norm folding and the ONNX writer implement.

This code never runs. `edits.py` compares each layer's own methods with it, so to try an idea, edit
`como.py` or `layers.py` and leave this file alone. Change it only together with those three.
"""

from functools import reduce
from typing import Any

import paddle
from paddle import Tensor
from paddle.nn import functional as F


class COMO:
    def forward(self: Any, x: Tensor) -> Tensor:
        splits = self.responses(x)
        y = reduce(paddle.maximum, splits)
        return F.relu(y) if self.relu else y

    def all_splits(self: Any, x: Tensor) -> Tensor:
        return self.bn(self.conv(x))

    def responses(self: Any, x: Tensor) -> list[Tensor]:
        wide = self.all_splits(x)
        if self.groups == 1:
            return paddle.split(wide, self.splits, axis=1)
        size = wide.shape[2:]
        by_group = wide.reshape([-1, self.splits * self.out_channels // self.groups, *size])
        splits = paddle.split(by_group, self.splits, axis=1)
        return [split.reshape([-1, self.out_channels, *size]) for split in splits]


class ConvNormAct:
    def forward(self: Any, x: Tensor) -> Tensor:
        y = self.bn(self.conv(x))
        return F.relu(y) if self.relu else y


class NormAct:
    def forward(self: Any, x: Tensor) -> Tensor:
        return F.relu(self.bn(x))


class Block:
    def forward(self: Any, x: Tensor) -> Tensor:
        y = self.body(x) + self.shortcut(x)
        return F.relu(y) if self.relu else y


class Concat:
    def forward(self: Any, x: Tensor) -> Tensor:
        return paddle.concat([branch(x) for branch in self.branches], axis=1)


class SqueezeExcite:
    def gates(self: Any, means: Tensor) -> Tensor:
        return F.sigmoid(self.excite(F.relu(self.squeeze(means))))

    def forward(self: Any, x: Tensor) -> Tensor:
        return x * self.gates(F.adaptive_avg_pool2d(x, 1).flatten(1)).unsqueeze([2, 3])


class ClassifierHead:
    def forward(self: Any, x: Tensor) -> Tensor:
        return self.fc(self.dropout(self.pool(x).flatten(1)))
