"""exp and log on vectors, to within two units of float32's last place."""

import math

from ppcomo.onednn.kernels.values import LANES, VECTOR, WORDS, Value

_MANTISSA_BITS, _BIAS = 23, 127
_LN2_HIGH = 0.693359375  # Few bits, so that its multiples are exact.
_LN2_LOW = math.log(2) - _LN2_HIGH


def exp(x: Value) -> Value:
    """2^n exp(r), with a small r."""
    x = x.at_least(-104).at_most(89)
    n = (x * math.log2(math.e)).through("rint").where(x.equals(x))
    r = x - n * _LN2_HIGH - n * _LN2_LOW
    series = _polynomial(r, [1 / math.factorial(power) for power in range(8)])
    half = (n * 0.5).through("rint")  # 2^n alone may be out of range.
    return series * _two_to_the(half) * _two_to_the(n - half)


def log(x: Value) -> Value:
    """n log 2 + 2 atanh(s), where x = 2^n (1 + s) / (1 - s)."""
    builder, subnormal = x.builder, x < 2.0**-126
    scaled = (x * 2.0**_MANTISSA_BITS).where(subnormal, x)
    bits, shift = builder.bitcast(scaled.ir, WORDS), WORDS([_MANTISSA_BITS] * LANES)
    exponent = builder.ashr(builder.sub(bits, WORDS([0x3F3504F3] * LANES)), shift)  # Of sqrt(1/2).
    m = x.new(builder.bitcast(builder.sub(bits, builder.shl(exponent, shift)), VECTOR))
    n = x.new(builder.sitofp(exponent, VECTOR))
    n, s = (n - _MANTISSA_BITS).where(subnormal, n), (m - 1) / (m + 1)
    series = s * _polynomial(s * s, [2 / odd for odd in range(1, 11, 2)])
    # Zero gives -inf, a negative number NaN, and infinity and NaN stay.
    special = x.new(x.match(-math.inf)).where(x.equals(0), x.through("sqrt"))
    return (n * _LN2_HIGH + (n * _LN2_LOW + series)).where((x > 0) & (x < math.inf), special)


def _polynomial(x: Value, coefficients: list[float]) -> Value:
    total = x.new(x.match(coefficients[-1]))
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


def _two_to_the(n: Value) -> Value:
    builder = n.builder
    bits = builder.shl(builder.fptosi((n + _BIAS).ir, WORDS), WORDS([_MANTISSA_BITS] * LANES))
    return n.new(builder.bitcast(bits, VECTOR))
