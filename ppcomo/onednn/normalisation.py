"""Batch norm, COMO's maximum, the residual sum and ReLU, as one differentiable operation."""

from dataclasses import dataclass

import numpy as np
from paddle import Tensor, nn

from ppcomo.onednn.buffer import Buffer, view
from ppcomo.onednn.kernels import activation
from ppcomo.onednn.kernels.activation import Channels
from ppcomo.onednn.library import threads
from ppcomo.onednn.tape import Map, Tape


@dataclass(frozen=True)
class Affine:
    """(z - mean) * precision * weight + bias for each channel: a batch norm, a bias, or nothing."""

    mean: np.ndarray
    precision: np.ndarray
    weight: Tensor | None = None
    bias: Tensor | None = None
    from_batch: bool = False
    bypassed: bool = False

    def factors(self) -> tuple[np.ndarray, np.ndarray]:
        """The same as z * scale + shift."""
        scale, shift = self.precision, np.zeros_like(self.mean)
        if self.weight is not None and not self.bypassed:
            scale = scale * view(self.weight)
        if self.bias is not None and not self.bypassed:
            shift = view(self.bias)
        return scale, shift - self.mean * scale


def bias_only(channels: int, bias: Tensor | None = None) -> Affine:
    return Affine(np.zeros(channels), np.ones(channels), bias=bias)


def uses_batch(norm: nn.BatchNorm2D) -> bool:
    return norm.training if norm._use_global_stats is None else not norm._use_global_stats


def running_norm(norm: nn.BatchNorm2D) -> Affine:
    precision = (view(norm._variance) + norm._epsilon) ** -0.5
    return Affine(view(norm._mean).copy(), precision, norm.weight, norm.bias)


def batch_norm(norm: nn.BatchNorm2D, z: Buffer) -> Affine:
    """What `norm` does to `z`. In training this moves its running statistics."""
    width = z.shape[-1]
    if norm._mean.shape != [width]:
        raise ValueError(f"a batch norm of {norm._mean.shape[0]} channels was given {width}")
    if not uses_batch(norm):
        return running_norm(norm)
    rows = z.size // width
    if rows == 1:  # A single value has no variance, and Paddle passes it through.
        return Affine(np.zeros(width), np.ones(width), norm.weight, norm.bias, bypassed=True)
    pivot, sums = Buffer.empty((width,)), _zero_sums(width)
    activation.moments(z, pivot, sums, rows, width=width)
    deviation, square = np.asarray(sums).sum(axis=0) / rows
    mean, variance = np.asarray(pivot) + deviation, np.maximum(square - deviation**2, 0)
    for running, latest in ((view(norm._mean), mean), (view(norm._variance), variance)):
        running += (1 - norm._momentum) * (latest - running)
    precision = (variance + norm._epsilon) ** -0.5
    return Affine(mean, precision, norm.weight, norm.bias, from_batch=True)


def activate(
    tape: Tape,
    source: Map,
    affine: Affine | None = None,
    channels: Channels | None = None,
    residual: Map | None = None,
    *,
    relu: bool,
    consume: bool = False,
) -> Map:
    """relu(max over splits of affine(source) + residual). `consume` lets it overwrite `source`."""
    z = source.data
    affine = affine or bias_only(z.shape[-1])
    channels = channels or Channels(z.shape[-1])
    rows = z.size // channels.wide
    scale, shift = affine.factors()
    factors = Buffer.of_array(scale), Buffer.of_array(shift)
    in_place = consume and channels.splits == 1 and not tape.recording
    y = z if in_place else Buffer.empty((*z.shape[:-1], channels.narrow), z.dtype)
    check_residual(residual, y.shape)
    activation.forward(
        z, *factors, residual and residual.data, y, rows, channels=channels, relu=relu
    )

    # Name only what the backward step needs, so that the other maps are freed now.
    zeros_from = y if relu and residual else None
    to_source, to_residual = source.gradient, residual and residual.gradient
    constants = {"channels": channels, "relu": relu and not residual}

    def backward(dy: Buffer, more_dy: Buffer | None = None) -> None:
        sums, mean = _zero_sums(channels.wide), Buffer.of_array(affine.mean)
        activation.gradient_sums(
            z, *factors, mean, dy, more_dy, zeros_from, sums, rows, **constants
        )
        total, weighted = np.asarray(sums).sum(axis=0) * (not affine.bypassed)
        tape.add_gradient(affine.bias, total)
        tape.add_gradient(affine.weight, weighted * affine.precision)
        if to_source:
            share = -scale / rows * affine.from_batch
            slope = share * weighted * affine.precision**2
            line = Buffer.of_array(slope), Buffer.of_array(share * total - slope * affine.mean)
            dz = z if consume else z.like()
            activation.backward(z, *factors, *line, dy, dz, rows, **constants)
            to_source.add(dz)
        if to_residual:
            to_residual.add(dy)

    return tape.record(y, backward, source, residual, affine.weight, affine.bias, terms=2)


def check_residual(residual: Map | None, shape: tuple[int, ...]) -> None:
    if residual and residual.data.shape != shape:
        raise ValueError(f"a block's body gives NHWC {shape}, its shortcut {residual.data.shape}")


def _zero_sums(channels: int) -> Buffer:
    """Two sums a channel for each thread."""
    sums = Buffer.empty((threads(), 2, channels), "float64")
    np.asarray(sums).fill(0)
    return sums
