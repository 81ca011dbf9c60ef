"""The graph's element-wise operations as formulas, each with its derivative.

NaN passes through all of them, so that a run that has diverged shows it in its loss.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import paddle

from ppcomo.onednn.formula import Formula, literal
from ppcomo.onednn.tape import Map, Tape

_ERF = (0.3275911, [1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592])
"""Formula 7.1.26 of Abramowitz and Stegun, which is right to 1.5e-7."""


def apply(tape: Tape, op: str, *inputs: Map) -> Map:
    forward, derivative = _RULES[op]
    operands = [it.data for it in inputs]
    y = forward(*operands)

    def backward(dy: Formula) -> list[Formula]:
        dy.keep |= len(inputs) > 1 and len(dy.sources()) > 1 and all(it.learns for it in inputs)
        return derivative(dy, y, *operands)

    return tape.record(y, backward, *inputs)


def _relu_derivative(dy: Formula, y: Formula, x: Formula) -> list[Formula]:
    """The signs come from whichever takes less reading."""
    return [dy.where((y if y.place and len(x.sources()) > 1 else x) > 0)]


def _larger_gets(dy: Formula, a: Formula, b: Formula) -> list[Formula]:
    """A tie halves the gradient, as in Paddle 3."""
    first = dy.where(a > b, (dy * 0.5).where(a >= b))
    return [first, dy - first]


def _between(x: Formula, low: Formula, high: Formula) -> Formula:
    return x.at_least(low).at_most(high)


def _hardtanh_derivative(dy: Formula, _y: Formula, x: Formula, low: Formula, high: Formula) -> list:
    return [dy.where((x > low) & (x < high)), None, None]


@cache
def _clip_passes_at_its_bounds() -> bool:
    """Paddle's versions differ in that gradient, so this asks the installed one."""
    x = paddle.to_tensor([0], "float32", paddle.CPUPlace(), stop_gradient=False)
    with paddle.set_grad_enabled(True):
        return bool(paddle.grad(x.clip(0, 1), x)[0])


def _clip_derivative(dy: Formula, y: Formula, x: Formula, low: Formula, high: Formula) -> list:
    if _clip_passes_at_its_bounds():
        return [dy.where((x >= low) & (high >= x)), None, None]
    return _hardtanh_derivative(dy, y, x, low, high)


def _leaky(x: Formula, slope: Formula) -> Formula:
    return x.where(x > 0, x * slope)


def _sigmoid(x: Formula) -> Formula:
    return 1 / (1 + (0 - x).exp())


def _tanh(x: Formula) -> Formula:
    """Near 0 the difference would cancel, so its series stands in."""
    return (x - x * x * x * (1 / 3)).where(x.abs() < 0.05, 2 * _sigmoid(2 * x) - 1)


def _swish_derivative(dy: Formula, _y: Formula, x: Formula) -> list[Formula]:
    gate = _sigmoid(x)
    return [dy * gate * (1 + x * (1 - gate))]


def _normal(x: Formula) -> tuple[Formula, Formula]:
    """The standard normal distribution function, and its density."""
    bell, t, series = (x * x * -0.5).exp(), 1 / (1 + x.abs() * (_ERF[0] / 2**0.5)), literal(0)
    for coefficient in _ERF[1]:
        series = (series + coefficient) * t
    tail = series * bell * 0.5
    return tail.where(x < 0, 1 - tail), bell * (2 * math.pi) ** -0.5


def _gelu_derivative(dy: Formula, _y: Formula, x: Formula) -> list[Formula]:
    share, density = _normal(x)
    return [dy * (share + x * density)]


_RULES: dict[str, tuple[Callable[..., Formula], Callable[..., Any]]] = {
    "add": (lambda a, b: a + b, lambda dy, y, a, b: [dy, dy]),
    "subtract": (lambda a, b: a - b, lambda dy, y, a, b: [dy, 0 - dy]),
    "multiply": (lambda a, b: a * b, lambda dy, y, a, b: [dy * b, dy * a]),
    "divide": (lambda a, b: a / b, lambda dy, y, a, b: [dy / b, 0 - dy * y / b]),
    "maximum": (lambda a, b: b.where(b.beats(a), a), lambda dy, y, a, b: _larger_gets(dy, a, b)),
    "minimum": (
        lambda a, b: b.where((0 - b).beats(0 - a), a),
        lambda dy, y, a, b: _larger_gets(dy, b, a),
    ),
    "relu": (lambda x: x.at_least(0), _relu_derivative),
    "leaky_relu": (_leaky, lambda dy, y, x, slope: [dy.where(x >= 0, dy * slope), None]),
    "prelu": (
        _leaky,
        lambda dy, y, x, slope: [dy.where(x > 0, dy * slope), dy * x.at_most(0)],
    ),
    "clip": (_between, _clip_derivative),
    "hardtanh": (_between, _hardtanh_derivative),
    "hardswish": (
        lambda x: x * (x * (1 / 6) + 0.5).at_least(0).at_most(1),
        lambda dy, y, x: [(dy * (x * (1 / 3) + 0.5)).where(x < 3, dy).where(x > -3)],
    ),
    "sigmoid": (_sigmoid, lambda dy, y, x: [dy * y * (1 - y)]),
    "swish": (lambda x: x * _sigmoid(x), _swish_derivative),
    "tanh": (_tanh, lambda dy, y, x: [dy * (1 - y * y)]),
    "gelu": (lambda x: x * _normal(x)[0], _gelu_derivative),
    "exp": (Formula.exp, lambda dy, y, x: [dy * y]),
    "log": (Formula.log, lambda dy, y, x: [dy / x]),
    "sqrt": (Formula.sqrt, lambda dy, y, x: [dy * 0.5 / y]),
    "abs": (Formula.abs, lambda dy, y, x: [dy.where(x > 0, (0 - dy).where(x < 0))]),
}
