"""What each layer computes, in terms of the tuned operations."""

from dataclasses import dataclass
from math import prod

import numpy as np
import paddle
from paddle import nn

from ppcomo.arch.como import COMO
from ppcomo.arch.layers import Block, ClassifierHead, Concat, ConvNormAct, NormAct, SqueezeExcite
from ppcomo.onednn import normalisation, operations
from ppcomo.onednn.buffer import Buffer, view
from ppcomo.onednn.convolution import Convolution, Epilogue, fastest
from ppcomo.onednn.coverage import pair
from ppcomo.onednn.kernels.elementwise import checksum
from ppcomo.onednn.kernels.windows import Axis
from ppcomo.onednn.library import threads
from ppcomo.onednn.normalisation import Affine, Channels, activate, batch_norm, bias_only
from ppcomo.onednn.tape import Map, Tape

MOST_FOLDED_WEIGHTS = 2**23
"""A larger convolution gains little from folding, and its copy would double the model's size."""


@dataclass(frozen=True)
class Folded:
    """A unit's weights with its batch norm folded in, packed for one plan."""

    source: tuple
    """All that `weights` were made from."""
    weights: Buffer


class ConvNorm(nn.Layer):
    """A unit up to its activation, or a COMO layer up to its maximum."""

    def __init__(self, unit: ConvNormAct) -> None:
        super().__init__()
        self.unit = unit


def in_order(layer: nn.Layer) -> list[nn.Layer]:
    """The layers that `layer` runs one after the other, with nested sequences opened."""
    if type(layer) is nn.Sequential:
        return [it for child in layer._sub_layers.values() for it in in_order(child)]
    return [layer]


@dataclass(frozen=True)
class Pass:
    """One forward pass through layers that `coverage` has accepted."""

    tape: Tape
    folded: dict[nn.Layer, Folded]

    def chain(self, layers: list[nn.Layer], x: Map) -> Map:
        for layer in layers:
            x = self.run(layer, x)
        return x

    def run(self, layer: nn.Layer, x: Map) -> Map:
        tape = self.tape
        match layer:
            case ConvNormAct():
                return self._conv_unit(layer, x, None, layer.relu)
            case ConvNorm():
                return self._conv_unit(layer.unit, x, None, relu=False, maximum=False)
            case Block():
                return self._block(layer, x)
            case nn.Sequential():
                return self.chain(in_order(layer), x)
            case NormAct():
                return activate(tape, x, batch_norm(layer.bn, x.data), relu=layer.relu)
            case nn.ReLU():
                return activate(tape, x, relu=True)
            case nn.MaxPool2D() | nn.AvgPool2D():
                return self._pool(layer, x)
            case Concat():
                return operations.concatenate(tape, [self.run(it, x) for it in layer.branches])
            case SqueezeExcite():
                squeezed = operations.linear(tape, operations.channel_means(tape, x), layer.squeeze)
                hidden = activate(tape, squeezed, relu=layer.relu)
                return operations.gate(tape, x, operations.linear(tape, hidden, layer.excite))
            case ClassifierHead():
                features = self.run(layer.dropout, operations.channel_means(tape, x))
                return operations.linear(tape, features, layer.fc)
            case nn.Dropout() if layer.training and layer.p > 0:
                # Paddle draws the mask, so a seed gives the same one with and without tuning.
                batch, height, width, channels = x.data.shape
                kept = view(layer(paddle.ones([batch, channels, height, width], "float32")))
                return operations.mask(tape, x, Buffer.of_array(kept.transpose(0, 2, 3, 1)))
            case nn.Dropout() | nn.Identity():
                return x
            case _:
                name = type(layer).__name__
                raise NotImplementedError(f"coverage.py accepts {name}, but layers.py has no case")

    def _block(self, block: Block, x: Map) -> Map:
        body = in_order(block.body)
        if body and isinstance(last := body[-1], ConvNormAct) and not last.relu:
            inner = self.chain(body[:-1], x)
            return self._conv_unit(last, inner, self.run(block.shortcut, x), block.relu)
        y = self.chain(body, x)
        return activate(self.tape, y, residual=self.run(block.shortcut, x), relu=block.relu)

    def _conv_unit(
        self, unit: ConvNormAct, x: Map, residual: Map | None, relu: bool, maximum: bool = True
    ) -> Map:
        weight_shape = unit.conv.weight.shape
        channels = Channels(weight_shape[0])
        if maximum and isinstance(unit, COMO) and unit.splits > 1:
            channels = Channels(unit.out_channels // unit.groups, unit.splits, unit.groups)
        learns_statistics = _has_norm(unit) and normalisation.uses_batch(unit.bn)
        if self.tape.recording or learns_statistics or prod(weight_shape) > MOST_FOLDED_WEIGHTS:
            self.folded.pop(unit, None)
            z = operations.convolve(self.tape, x, _plan(unit.conv, x, Epilogue()), unit.conv.weight)
            affine = batch_norm(unit.bn, z.data) if _has_norm(unit) else _fixed_affine(unit)
            return activate(self.tape, z, affine, channels, residual, relu=relu, consume=True)
        if channels.splits == 1:
            return self._folded_conv(unit, x, residual, relu)
        z = self._folded_conv(unit, x, None, relu=False)
        return activate(self.tape, z, None, channels, residual, relu=relu)

    def _folded_conv(self, unit: ConvNormAct, x: Map, residual: Map | None, relu: bool) -> Map:
        conv = _plan(unit.conv, x, Epilogue(bias=True, residual=residual is not None, relu=relu))
        normalisation.check_residual(residual, conv.output_shape)
        scale, shift = _fixed_affine(unit).factors()
        # Only the values tell: `set_value` and Paddle's optimisers keep `inplace_version` as it is.
        source = conv, threads(), checksum(Buffer.of_tensor(unit.conv.weight)), scale.tobytes()
        folded = self.folded.get(unit)
        if folded is None or folded.source != source:
            weights = view(unit.conv.weight) * scale.astype(np.float32).reshape(-1, 1, 1, 1)
            folded = self.folded[unit] = Folded(source, conv.pack(Buffer.of_array(weights)))
        addend = residual.data if residual else None
        return Map(conv.forward(x.data, folded.weights, Buffer.of_array(shift), addend))

    def _pool(self, layer: nn.MaxPool2D | nn.AvgPool2D, x: Map) -> Map:
        settings = map(pair, (layer.ksize, layer.stride or layer.ksize, layer.padding))
        down, across = map(Axis, x.data.shape[1:3], *settings, [layer.ceil_mode] * 2)
        return operations.pool(self.tape, x, down, across, isinstance(layer, nn.AvgPool2D))


def _has_norm(unit: ConvNormAct) -> bool:
    return isinstance(unit.bn, nn.BatchNorm2D)


def _fixed_affine(unit: ConvNormAct) -> Affine:
    if _has_norm(unit):
        return normalisation.running_norm(unit.bn)
    return bias_only(unit.conv.weight.shape[0], unit.conv.bias)


def _plan(layer: nn.Conv2D, x: Map, epilogue: Epilogue) -> Convolution:
    shape, weight_shape = x.data.shape, tuple(layer.weight.shape)
    geometry = pair(layer._stride), pair(layer._padding), layer._groups
    conv = Convolution(shape, weight_shape, x.data.dtype, *geometry, epilogue)
    if shape[-1] != weight_shape[1] * conv.groups or min(conv.output_shape) < 1:
        raise ValueError(f"a convolution with weights {weight_shape} can't take NHWC {shape}")
    return fastest(conv, threads())
