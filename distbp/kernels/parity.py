"""The check-node rule, on odds p(1) / p(0) in any algebra."""

from distbp.kernels.algebra import Algebra, divide, one, plus, times
from distbp.kernels.simd import Vector
from partitioner.jit import inline


@inline
def exclusive_or(algebra: Algebra, a: Vector, b: Vector) -> Vector:
    """The odds of the sum of two independent bits: (a + b) / (1 + a b). The identity is zero."""
    return divide(algebra, plus(algebra, a, b), plus(algebra, one(algebra), times(algebra, a, b)))
