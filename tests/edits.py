"""What a researcher might do to the layers, for the kernels' tests and the exports'."""

from functools import reduce, wraps

import paddle
from paddle import nn
from paddle.nn import functional as F

from ppcomo.arch import build
from ppcomo.arch.como import COMO
from ppcomo.arch.layers import Block, ClassifierHead, Concat, ConvNormAct, NormAct, SqueezeExcite
from ppcomo.blueprints import parts

MAXIMUM, RESPONSES = COMO.forward, COMO.responses


def with_every_layer(channels, class_num):
    body = [parts.Conv(8, 12, stride=2, relu=False), parts.SqueezeExcite(12, 3)]
    return build(
        {
            "stem": [parts.Conv(channels, 8, relu=False), parts.Relu(), parts.Pool("max", 3, 1, 1)],
            "block": parts.Residual(body, parts.Como(8, 12, stride=2, relu=False)),
            "fork": parts.Branches([parts.Como(12, 4, groups=2, splits=3), parts.Norm(12)]),
            "head": parts.Head(16, class_num),
        }
    )


def mean(self, x):
    return paddle.add_n(self.responses(x)) / self.splits


def soft_maximum(self, x):
    splits = paddle.stack(self.responses(x))
    y = (F.softmax(1000 * splits, axis=0) * splits).sum(axis=0)
    return F.relu(y) if self.relu else y


def straight_through(self, x):
    splits = self.responses(x)
    average = paddle.add_n(splits) / self.splits
    return average + (reduce(paddle.maximum, splits) - average).detach()


def noisy_responses(self, x):
    return [it + paddle.randn(it.shape) if self.training else it for it in RESPONSES(self, x)]


def mean_on_large_maps(self, x):
    return mean(self, x) if x.shape[2] > 8 else MAXIMUM(self, x)


def mean_of_three(self, x):
    return mean(self, x) if self.splits == 3 else MAXIMUM(self, x)


def activation_before_norm(self, x):
    return self.bn(F.relu(self.conv(x)))


def wrapped(function):
    @wraps(function)
    def halved(*arguments, **options):
        return 0.5 * function(*arguments, **options)

    return halved


def halved(kind):
    original = kind.forward

    def forward(self, x):
        return 0.5 * original(self, x)

    return kind, "forward", forward


KINDS = [ConvNormAct, NormAct, Block, Concat, SqueezeExcite, ClassifierHead]
PADDLES = [nn.Conv2D, nn.BatchNorm2D, nn.Linear, nn.MaxPool2D, nn.Dropout, nn.Sequential]
EDITS = {
    **{
        it.__name__: (COMO, "forward", it)
        for it in (mean, soft_maximum, straight_through, mean_on_large_maps, mean_of_three)
    },
    "clip": (COMO, "forward", lambda self, x: MAXIMUM(self, x).clip(max=6)),
    "responses": (COMO, "responses", noisy_responses),
    "conv_norm": (COMO, "conv_norm", activation_before_norm),
    "gates": (
        SqueezeExcite,
        "gates",
        lambda self, means: F.hardsigmoid(self.excite(self.squeeze(means))),
    ),
    **{kind.__name__: halved(kind) for kind in KINDS + PADDLES},
    "another class's forward": (nn.ReLU, "forward", nn.Tanh.forward),
    "another function": (F, "relu", F.relu6),
    "wrapped function": (paddle, "maximum", wrapped(paddle.maximum)),
    "wrapped forward": (nn.ReLU, "forward", wrapped(nn.ReLU.forward)),
    "__call__": (SqueezeExcite, "__call__", lambda self, x: x),
}
"""Each is what to assign to, under which name, and what."""
