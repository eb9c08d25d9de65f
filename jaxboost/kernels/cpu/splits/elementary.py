"""Logarithms, exponentials and powers of a formula's float32 vectors, to a few units in the last place.

LLVM would call the C library once for each lane. These stay in SIMD registers.
"""

import math

import numpy as np

from jaxboost.kernels.cpu.splits.formulas import Vector

_MANTISSA_BITS = 23
_EXPONENT_BIAS = 127
_ROOT_HALF_BITS = int(np.float32(math.sqrt(0.5)).view(np.int32))
_TINY = float(np.finfo(np.float32).tiny)  # smaller numbers count as 0, as in XLA
_LN2_HIGH = 355 / 512  # so few bits that its product with an exponent is exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_EXP_RANGE = 104  # beyond this, exp is 0 or infinite
_ALL_EVEN = 2.0**24  # float32s from here on
_LOG_SERIES = [2 / odd for odd in (1, 3, 5, 7, 9)]
_EXP_SERIES = [1 / math.factorial(power) for power in range(8)]


def log(x: Vector) -> Vector:
    """x is 2^e·m with m within √2 of 1, and log m is the series of 2·artanh((m − 1)/(m + 1))."""
    exponent = (x.bitcast() - _ROOT_HALF_BITS) >> _MANTISSA_BITS
    m = (x.bitcast() - (exponent << _MANTISSA_BITS)).bitcast()
    s = (m - 1) / (m + 1)
    regular = exponent.astype(np.float32) * math.log(2) + s * _polynomial(s * s, _LOG_SERIES)
    not_positive = (x < 0).choose(x.full(math.nan), -math.inf)
    return (x < _TINY).choose(not_positive, (x < math.inf).choose(regular, x))


def exp(x: Vector) -> Vector:
    """x is n·log 2 + r with a small r. 2^n is applied in two halves, so that it overflows where the result does."""
    bounded = (abs(x) < _EXP_RANGE).choose(x, (x < 0).choose(x.full(-_EXP_RANGE), _EXP_RANGE))
    n = (bounded / math.log(2) + (x < 0).choose(x.full(-0.5), 0.5)).truncated()
    r = bounded - n.astype(np.float32) * _LN2_HIGH - n.astype(np.float32) * _LN2_LOW
    half = n >> 1
    return x.equals(x).choose(_polynomial(r, _EXP_SERIES) * _power_of_two(half) * _power_of_two(n - half), x)


def log1p(x: Vector) -> Vector:
    """With Kahan's correction for the rounding of 1 + x."""
    u = x + 1
    return u.equals(1).choose(x, (x < math.inf).choose(log(u) * (x / (u - 1)), x))


def expm1(x: Vector) -> Vector:
    return (abs(x) < math.log(2) / 2).choose(x * _polynomial(x, _EXP_SERIES[1:]), exp(x) - 1)


def logistic(x: Vector) -> Vector:
    return x.full(1) / (exp(-x) + 1)


def tanh(x: Vector) -> Vector:
    t = expm1(abs(x) * -2)
    return (x < 0).choose(t, -t) / (t + 2)


def power(x: Vector, y: Vector) -> Vector:
    """A negative x has only whole powers."""
    size = exp(y * log(abs(x)))
    whole = (abs(y) < _ALL_EVEN).choose(y, 0).truncated()
    has_fraction = (abs(y) < _ALL_EVEN) & (abs(whole.astype(np.float32) - y) > 0)
    of_negative = has_fraction.choose(math.nan, (whole & 1).equals(1).choose(-size, size))
    return y.equals(0).choose(1, (x < 0).choose(of_negative, size))


def integer_power(x: Vector, y: int) -> Vector:
    if y < 0:
        return x.full(1) / integer_power(x, -y)
    if y <= 1:
        return x if y else x.full(1)
    root = integer_power(x, y // 2)
    return root * root * x if y % 2 else root * root


def _polynomial(x: Vector, coefficients: list[float]) -> Vector:
    result = x.full(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result * x + coefficient
    return result


def _power_of_two(n: Vector) -> Vector:
    return ((n + _EXPONENT_BIAS) << _MANTISSA_BITS).bitcast()
