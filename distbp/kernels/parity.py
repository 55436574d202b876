"""The check-node rule, on odds p(1) / p(0) in any algebra."""

from distbp.jit import inline
from distbp.kernels.algebra import Algebra, divide, one, plus, times
from distbp.kernels.simd import Vector


@inline
def sum_of_bits(algebra: Algebra, a: Vector, b: Vector) -> tuple[Vector, Vector]:
    """The weights of an even and an odd sum of two independent bits: 1 + a b, and a + b."""
    return plus(algebra, one(algebra), times(algebra, a, b)), plus(algebra, a, b)


@inline
def exclusive_or(algebra: Algebra, a: Vector, b: Vector) -> Vector:
    """The odds of that sum. The identity is zero."""
    even, odd = sum_of_bits(algebra, a, b)
    return divide(algebra, odd, even)
