"""The arithmetic of messages. Every update is written once, in these terms.

| Algebra                     | times | plus              |
|-----------------------------|-------|-------------------|
| sum-product, probabilities  | a * b | a + b             |
| sum-product, logarithms     | a + b | log(e^a + e^b)    |
| max-product, logarithms     | a + b | max(a, b)         |
"""

import dataclasses
import math

from distbp.jit import inline, int64
from distbp.kernels import simd
from distbp.kernels.elementary import exp, log
from distbp.kernels.simd import Format, Vector

# Finite logarithms stop here, so that no sum of them overflows into an exact zero.
LOG_FLOOR = -1e250


@dataclasses.dataclass(frozen=True)
class Algebra(Format):
    logarithmic: bool
    maximising: bool
    banded: bool = False  # whether to compile the messages of `distances` and of parity checks
    # What holds for a whole large model becomes a constant, and its loops and tests vanish.
    vectors: int = 0  # in every message, if that is 1 or 2
    band: int = 0  # the widest, if all factors are attractive, narrow and of one power
    squared: bool = False  # that power is 2
    hubs: bool = False  # whether, in probabilities, products of many messages go by logarithms
    # Whether to compile calls of users' messages. Checkpoints know an algebra by its repr.
    callbacks: bool = dataclasses.field(default=False, repr=False)


@inline
def width_of(algebra: Algebra, states: int) -> int:
    """The entries of a message: the states, rounded up to whole vectors."""
    if algebra.vectors:
        return algebra.vectors * algebra.lanes
    return (int64(states) + algebra.lanes - 1) & -algebra.lanes


@inline
def zero(algebra: Algebra) -> Vector:
    return simd.splat(algebra, -math.inf if algebra.logarithmic else 0.0)


@inline
def one(algebra: Algebra) -> Vector:
    return simd.splat(algebra, 0.0 if algebra.logarithmic else 1.0)


@inline
def times(algebra: Algebra, a: Vector, b: Vector) -> Vector:
    return a + b if algebra.logarithmic else a * b


@inline
def divide(algebra: Algebra, a: Vector, b: Vector) -> Vector:
    return a - b if algebra.logarithmic else a / b


@inline
def plus(algebra: Algebra, a: Vector, b: Vector) -> Vector:
    if not algebra.logarithmic:
        return a + b
    top = simd.maximum(a, b)
    if algebra.maximising:
        return top
    return top + log(algebra, 1.0 + exp(algebra, simd.minimum(a, b) - top))


@inline
def plus_lanes(algebra: Algebra, a: Vector) -> Vector:
    """`plus` over the lanes of `a`, in every lane."""
    if not algebra.logarithmic:
        return simd.splat(algebra, simd.total(a))
    top = simd.splat(algebra, simd.largest(a))
    if algebra.maximising:
        return top
    return top + log(algebra, simd.splat(algebra, simd.total(exp(algebra, a - top))))


@inline
def from_log(algebra: Algebra, a: Vector) -> Vector:
    return a if algebra.logarithmic else exp(algebra, a)


@inline
def to_log(algebra: Algebra, a: Vector) -> Vector:
    return a if algebra.logarithmic else log(algebra, a)


@inline
def damp(algebra: Algebra, new: Vector, old: Vector, damping: float) -> Vector:
    """new^(1 - damping) old^damping. A zero on either side is not blended: `new` stands."""
    gap = to_log(algebra, divide(algebra, old, new))
    gap = simd.where(simd.maximum(gap, 0.0 - gap) < math.inf, gap, 0.0)
    return times(algebra, new, from_log(algebra, gap * damping))


@inline
def change(algebra: Algebra, new: Vector, old: Vector) -> Vector:
    """|log(new / old)|, or an upper bound that is tight for small changes. NaN for two zeros."""
    if algebra.logarithmic:
        return simd.maximum(new - old, old - new)
    return simd.maximum(new - old, old - new) / simd.minimum(new, old)


@inline
def log_change(algebra: Algebra, bound: float) -> float:
    """Turn the largest `change` into |log(new / old)|."""
    return bound if algebra.logarithmic else math.log1p(bound)
