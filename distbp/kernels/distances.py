"""Messages through potentials of the distance d between two states, without their tables.

    psi(d) = exp(-weight * min(d ** power, cap))

The *band* is the largest d below the cap. A message costs O(states x band), or O(states) where the
linear potential is a pair of geometric scans. A factor's parameters are (-weight, cap, band):
never +inf, since the spare lanes of a dense table's last row may read them.
"""

from typing import Any

import numpy as np

from distbp.jit import inline, int64, uint64
from distbp.kernels import simd
from distbp.kernels.algebra import Algebra, from_log, plus, plus_lanes, times, width_of, zero
from distbp.kernels.elementary import exp, log
from distbp.kernels.simd import Vector

# A band of b costs 2 b shifted products for each vector. The two scans cost log2(lanes) each and a
# carry, which is about 8 in all for 8 or 16 lanes. So bands up to 4 do without the scans.
NARROW = 4


@inline
def entries(algebra: Algebra, array: np.ndarray, origin: int, size: int, s: int) -> Vector:
    """The vector at state s of a message, with zeros outside it. s is a multiple of the lanes."""
    if algebra.vectors and not 0 <= s < width_of(algebra, size):
        return zero(algebra)
    values = simd.load(algebra, array, origin + (s if uint64(s) < uint64(size) else 0))
    return simd.where(simd.first_lanes(algebra, size - s if s >= 0 else 0), values, zero(algebra))


@inline
def mass(algebra: Algebra, array: np.ndarray, origin: int, size: int) -> Vector:
    """`plus` over a whole message, in every lane."""
    total = entries(algebra, array, origin, size, 0)
    for s in range(algebra.lanes, width_of(algebra, size), algebra.lanes):
        total = plus(algebra, total, entries(algebra, array, origin, size, s))
    return plus_lanes(algebra, total)


@inline
def log_potential(distances: Vector, weight: float, cap: float, squared: bool) -> Vector:
    """Scaled so that the largest is 0."""
    cost = simd.minimum(distances * distances if squared else distances, cap)
    if weight < 0:
        return (cost - cap) * -weight
    return simd.where(cost > 0.0, cost * -weight, 0.0)  # a weight may be infinite


@inline
def _decay(algebra: Algebra, rate: float, steps: Vector) -> Vector:
    return from_log(algebra, steps * -rate)


@inline
def _scan_step(algebra: Algebra, total: Vector, moved: Vector, rate: float, steps: int) -> Vector:
    return plus(
        algebra, total, times(algebra, moved, _decay(algebra, rate, simd.splat(algebra, steps)))
    )


@inline
def _scans(algebra: Algebra, state: Any, origin: int, size: int, width: int, rate: float) -> None:
    """Fill the workspace with the decaying sums over t <= s, then with those over t >= s."""
    nothing, lanes = zero(algebra), simd.lane_numbers(algebra)
    carry = nothing
    for s in range(0, width, algebra.lanes):
        f = entries(algebra, state.previous, origin, size, s)
        f = _scan_step(algebra, f, simd.slide_up(nothing, f, 1), rate, 1)
        f = _scan_step(algebra, f, simd.slide_up(nothing, f, 2), rate, 2)
        if algebra.lanes > 4:
            f = _scan_step(algebra, f, simd.slide_up(nothing, f, 4), rate, 4)
        if algebra.lanes > 8:
            f = _scan_step(algebra, f, simd.slide_up(nothing, f, 8), rate, 8)
        f = plus(algebra, f, times(algebra, carry, _decay(algebra, rate, lanes + 1.0)))
        carry = simd.splat(algebra, simd.lane(f, algebra.lanes - 1))
        simd.store(state.workspace, s, f)
    carry = nothing
    for s in range(width - algebra.lanes, -1, -algebra.lanes):
        g = entries(algebra, state.previous, origin, size, s)
        g = _scan_step(algebra, g, simd.slide_down(g, nothing, 1), rate, 1)
        g = _scan_step(algebra, g, simd.slide_down(g, nothing, 2), rate, 2)
        if algebra.lanes > 4:
            g = _scan_step(algebra, g, simd.slide_down(g, nothing, 4), rate, 4)
        if algebra.lanes > 8:
            g = _scan_step(algebra, g, simd.slide_down(g, nothing, 8), rate, 8)
        g = plus(algebra, g, times(algebra, carry, _decay(algebra, rate, algebra.lanes - lanes)))
        carry = simd.splat(algebra, simd.lane(g, 0))
        simd.store(state.workspace, width + s, g)


@inline
def _less(algebra: Algebra, a: Vector, b: Vector) -> Vector:
    """The x with plus(x, b) = a, for a >= b."""
    if algebra.logarithmic:
        return a + log(algebra, 1.0 - exp(algebra, b - a))
    return a - b


@inline
def _gain(
    algebra: Algebra, state: Any, gains: int, d: int, weight: float, cap: float, squared: bool
) -> Vector:
    """What a state at distance d adds. Only sums need it worked out beforehand."""
    if algebra.maximising:
        return log_potential(simd.splat(algebra, d), weight, cap, squared)
    return simd.splat(algebra, state.workspace[uint64(gains + d)])


@inline
def message(
    algebra: Algebra,
    state: Any,
    origin: int,
    size: int,
    table: int,
    squared: bool,
    states: int,
    out: int,
) -> None:
    """Write to scratch[out:] the message for the `size` entries at previous[origin:]."""
    weight, cap = -state.tables[uint64(table)], state.tables[uint64(table + 1)]
    band, longest = int64(state.tables[uint64(table + 2)]), max(size, states)
    width, nothing = width_of(algebra, longest), zero(algebra)
    far = from_log(algebra, simd.splat(algebra, min(-weight * cap, 0.0)))  # psi past the band
    attractive, whole = weight >= 0, cap >= longest - 1
    if algebra.band:
        attractive, band, squared = True, algebra.band, algebra.squared > 0
    scanned = attractive and band > NARROW and not squared and (algebra.maximising or whole)
    if scanned or not attractive:
        _scans(algebra, state, origin, size, width, weight if attractive else 0.0)
    base = nothing
    if attractive and (algebra.maximising or not scanned):
        # Every state gives `far`, and those in the band give the rest.
        base = times(algebra, far, mass(algebra, state.previous, origin, size))

    if scanned:
        for s in range(0, width_of(algebra, states), algebra.lanes):
            above = entries(algebra, state.workspace, width, width, s + algebra.lanes)
            above = simd.slide_down(simd.load(algebra, state.workspace, width + s), above, 1)
            m = _scan_step(algebra, simd.load(algebra, state.workspace, s), above, weight, 1)
            simd.store(state.scratch, out + s, plus(algebra, m, base))
        return

    band, gains = algebra.band or min(band, longest - 1), 2 * width
    for d in range(0, 0 if algebra.maximising else band + 1, algebra.lanes):
        gain = from_log(
            algebra, log_potential(simd.lane_numbers(algebra) + d, weight, cap, squared)
        )
        simd.store(state.workspace, gains + d, _less(algebra, gain, far) if attractive else gain)
    centre, following = nothing, entries(algebra, state.previous, origin, size, 0)
    for s in range(0, width_of(algebra, states), algebra.lanes):
        below, centre = centre, following
        above = following = entries(algebra, state.previous, origin, size, s + algebra.lanes)
        left = right = centre
        m = plus(
            algebra,
            base,
            times(algebra, left, _gain(algebra, state, gains, 0, weight, cap, squared)),
        )
        for d in range(1, band + 1):
            if d > 1 and (d - 1) & (algebra.lanes - 1) == 0:
                below = entries(algebra, state.previous, origin, size, s - (d - 1) - algebra.lanes)
                above = entries(algebra, state.previous, origin, size, s + (d - 1) + algebra.lanes)
            left, below = simd.slide_up(below, left, 1), simd.slide_up(nothing, below, 1)
            right, above = simd.slide_down(right, above, 1), simd.slide_down(above, nothing, 1)
            gain = _gain(algebra, state, gains, d, weight, cap, squared)
            m = plus(algebra, m, times(algebra, gain, plus(algebra, left, right)))
        simd.store(state.scratch, out + s, m)
    if not attractive:  # the states past the band count in full, and nothing is subtracted
        for s in range(states):
            total = simd.splat(algebra, state.scratch[out + s])
            if s > band:
                total = plus(algebra, total, simd.splat(algebra, state.workspace[s - band - 1]))
            if s + band + 1 < size:
                beyond = state.workspace[width + s + band + 1]
                total = plus(algebra, total, simd.splat(algebra, beyond))
            state.scratch[out + s] = simd.lane(total, 0)
