"""exp and log on vectors, within a few units in the last place. Numba's own are scalar calls."""

import math

from distbp.jit import inline
from distbp.kernels import simd
from distbp.kernels.simd import Format, Vector

# ln 2 in two parts, the first with so few bits that its product with an exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = -2.121944400546905827679e-4
_EXP_SERIES = tuple(1 / math.factorial(power) for power in range(14))
_ATANH_SERIES = tuple(2 / (2 * power + 1) for power in range(11))


@inline
def exp(form: Format, x: Vector) -> Vector:
    """Results near or past the ends of the normal range are 0 and inf; NaN gives 0."""
    # With |rest| < 0.347, the first term left out is 5e-9 or 4e-18: below the format's precision.
    bias, degree = (127, 7) if form.bits == 32 else (1023, 13)
    x = simd.minimum(simd.maximum(x, -bias * math.log(2)), (bias + 1) * math.log(2))
    twos = simd.nearest_integer(x * (1 / math.log(2)))
    rest = x - twos * _LN2_HIGH - twos * _LN2_LOW
    series = simd.splat(form, _EXP_SERIES[degree])
    for power in range(degree - 1, -1, -1):
        series = series * rest + _EXP_SERIES[power]
    return series * simd.power_of_two(twos)


@inline
def log(form: Format, x: Vector) -> Vector:
    """For zero and for normal numbers up to an eighth of the largest."""
    # The first term left out is 2e-9 or 7e-19 of the sum: below the format's precision.
    degree = 4 if form.bits == 32 else 10
    twos = simd.exponent(x * math.sqrt(2))
    mantissa = x * simd.power_of_two(0.0 - twos)
    # log m = 2 atanh s with s = (m - 1) / (m + 1), and |s| < 0.172
    s = (mantissa - 1.0) / (mantissa + 1.0)
    series = simd.splat(form, _ATANH_SERIES[degree])
    for power in range(degree - 1, -1, -1):
        series = series * (s * s) + _ATANH_SERIES[power]
    return simd.where(x > 0.0, series * s + twos * math.log(2), -math.inf)
