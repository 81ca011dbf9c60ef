"""The operator: COMO(x) = max over i of BN_i(Conv_i(x)), element by element."""

from typing import Any

import paddle
from paddle import Tensor

from ppcomo.arch.layers import ConvNormAct
from ppcomo.blueprints.activations import IDENTITY, RELU
from ppcomo.blueprints.combinations import COMBINATIONS, MAX, Combination
from ppcomo.blueprints.parts import Size
from ppcomo.utils.errors import UserError


class COMO(ConvNormAct):
    """Convolutional maxout over `splits` convolutions, each with its own batch norm.

    Batch norm treats every channel alone, so the splits are one convolution of
    `splits * out_channels` filters and one batch norm. The filters lie split after split
    (within each group, if there are `groups`). `options` are those of `ConvNormAct`, but
    there is no `activation` by default, and `relu=True` is short for ReLU.

    `combine` is the element-wise maximum, unless you hand it another `Combination`.
    Edit it freely: the tuned kernels and the exports notice, and run what is written here.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size = 3,
        stride: int = 1,
        splits: int = 2,
        batch_norm: bool = True,
        *,
        groups: int = 1,
        combine: Combination | str = MAX,
        relu: bool = False,
        **options: Any,
    ) -> None:
        if splits < 1:
            raise UserError(f"COMO needs at least one split, not {splits}")
        if out_channels % groups:
            raise UserError(f"{out_channels} channels don't divide into {groups} groups")
        options.setdefault("activation", RELU if relu else IDENTITY)
        options.update(groups=groups, batch_norm=batch_norm)
        super().__init__(in_channels, splits * out_channels, kernel_size, stride, **options)
        self.out_channels = out_channels
        self.splits = splits
        self.combine: Any = COMBINATIONS[combine]() if isinstance(combine, str) else combine

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(self.combine(self.responses(x), paddle), paddle)

    def responses(self, x: Tensor) -> list[Tensor]:
        """BN_i(Conv_i(x)) for each split i."""
        wide = self.conv_norm(x)
        if self.groups == 1:
            return paddle.split(wide, self.splits, axis=1)
        size = wide.shape[2:]
        by_group = wide.reshape([-1, self.splits * self.out_channels // self.groups, *size])
        splits = paddle.split(by_group, self.splits, axis=1)
        return [split.reshape([-1, self.out_channels, *size]) for split in splits]
