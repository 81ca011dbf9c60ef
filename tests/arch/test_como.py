"""The operator, against a literal numpy version that loops over splits and pixels."""

import numpy as np
import paddle
import pytest
from helpers import randomise_norms
from paddle.nn import functional as F

import ppcomo
from ppcomo.arch import get_weights

EPSILON, MOMENTUM = 1e-5, 0.9
PIXELS = (0, 2, 3)


def windows(shape, stride):
    """Each output pixel's row and column, and its 3 x 3 patch of the padded input."""
    for row in range(shape[2]):
        for column in range(shape[3]):
            top, left = row * stride, column * stride
            yield row, column, np.s_[:, :, top : top + 3, left : left + 3]


def literal_como(x, weights, splits, stride, upstream):
    """The output, and by name each gradient and new statistic."""
    padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)])
    own = [{k: np.split(v, splits)[i] for k, v in weights.items()} for i in range(splits)]
    outputs, normalised, deviations, results = [], [], [], []
    for split in own:
        z = np.zeros(upstream.shape)
        for row, column, patch in windows(z.shape, stride):
            z[:, :, row, column] = np.einsum("nchw,ochw->no", padded[patch], split["conv.weight"])
        deviations.append(np.sqrt(z.var(PIXELS, keepdims=True) + EPSILON))
        normalised.append((z - z.mean(PIXELS, keepdims=True)) / deviations[-1])
        scale, shift = split["bn.weight"][:, None, None], split["bn.bias"][:, None, None]
        outputs.append(normalised[-1] * scale + shift)
        results.append(
            {
                "bn._mean": MOMENTUM * split["bn._mean"] + (1 - MOMENTUM) * z.mean(PIXELS),
                "bn._variance": MOMENTUM * split["bn._variance"] + (1 - MOMENTUM) * z.var(PIXELS),
            }
        )
    d_padded = np.zeros_like(padded)
    for index, (split, unit, result) in enumerate(zip(own, normalised, results, strict=True)):
        dy = upstream * (np.argmax(outputs, axis=0) == index)
        result["bn.weight"], result["bn.bias"] = (dy * unit).sum(PIXELS), dy.sum(PIXELS)
        dz = dy - dy.mean(PIXELS, keepdims=True) - unit * (dy * unit).mean(PIXELS, keepdims=True)
        dz *= split["bn.weight"][:, None, None] / deviations[index]
        result["conv.weight"] = np.zeros_like(split["conv.weight"])
        for row, column, patch in windows(dz.shape, stride):
            result["conv.weight"] += np.einsum(
                "no,nchw->ochw", dz[:, :, row, column], padded[patch]
            )
            d_padded[patch] += np.einsum(
                "no,ochw->nchw", dz[:, :, row, column], split["conv.weight"]
            )
    joined = {key: np.concatenate([result[key] for result in results]) for key in weights}
    return np.max(outputs, axis=0), joined | {"x": d_padded[:, :, 1:-1, 1:-1]}


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("splits", [1, 2, 3, 4])
def test_output_gradients_and_statistics_equal_the_literal_version(splits, stride):
    paddle.seed(0)
    random = np.random.default_rng(0)
    layer = randomise_norms(ppcomo.COMO(3, 5, stride=stride, splits=splits))
    before = {key: array.astype(np.float64) for key, array in get_weights(layer).items()}
    images = random.standard_normal((3, 3, 7, 6), np.float32)
    x = paddle.to_tensor(images, stop_gradient=False)
    y = layer(x)
    upstream = random.standard_normal(tuple(y.shape), np.float32)
    (y * paddle.to_tensor(upstream)).sum().backward()

    output, expected = literal_como(images.astype(np.float64), before, splits, stride, upstream)
    np.testing.assert_allclose(y.numpy(), output, atol=1e-5)
    for key, tensor in {**layer.state_dict(), "x": x}.items():
        found = tensor if tensor.stop_gradient else tensor.grad
        np.testing.assert_allclose(found.numpy(), expected[key], atol=1e-4, err_msg=key)


def test_one_by_one_without_batch_norm_is_classic_maxout():
    layer = ppcomo.COMO(4, 5, kernel_size=1, splits=3, batch_norm=False)
    x = paddle.randn([2, 4, 3, 3])
    # Paddle's maxout takes the maximum of neighbouring channels.
    neighbours = paddle.to_tensor(np.arange(15).reshape(3, 5).T.ravel())
    linear = F.conv2d(x, layer.conv.weight[neighbours], layer.conv.bias[neighbours])
    np.testing.assert_allclose(layer(x).numpy(), F.maxout(linear, groups=3).numpy(), atol=1e-6)


def test_no_splits_is_refused():
    with pytest.raises(ppcomo.UserError, match="at least one split"):
        ppcomo.COMO(4, 4, splits=0)
