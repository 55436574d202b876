"""Belief propagation for any state counts and arities, with the states in the lanes.

    factor to variable    m(s) = plus over the others' states x of  psi(x, s) * product of n(x_i)
    variable to factor    n(s) = u(s) * product of the other factors' m(s)

Only n is stored, scaled so that its largest entry is one and padded to whole vectors. The products
that leave out one factor come from prefixes and suffixes, so nothing is ever divided out.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from distbp.jit import inline, int64, kernel, overload, prefetch, uint64
from distbp.kernels import simd
from distbp.kernels.algebra import (
    Algebra,
    change,
    damp,
    from_log,
    one,
    plus,
    plus_lanes,
    times,
    to_log,
    width_of,
    zero,
)
from distbp.kernels.factors import ARITY, KIND, factor_message, prefetch_inputs
from distbp.kernels.layout import Layout
from distbp.kernels.simd import Vector

# An entry that falls when its state is already this far below the best has settled: e^-100 is
# 4e-44, so it moves no belief in float64.
_NEGLIGIBLE = -100.0
# A hub has more factors than this. Their product fits float64 for spreads up to (700 - 37) / 17:
# its range ends near e^-700, its precision is e^-37, and the unary is a 17th term. A higher limit
# would allow less spread, and a lower one would send more variables through logarithms.
HUB = 16


class VectorState(NamedTuple):
    messages: np.ndarray  # a padded row per slot
    previous: np.ndarray  # what updates read: `messages` itself, unless synchronous
    unary: np.ndarray  # a padded row per variable: log u, largest entry 0, padding -inf
    beliefs: np.ndarray  # like `unary`; not normalised
    message_start: np.ndarray  # (chunks + 1,)
    unary_start: np.ndarray  # (chunks + 1,)
    terms: np.ndarray  # (slots, 4); see `factors`
    tables: np.ndarray
    scratch: np.ndarray
    workspace: np.ndarray  # for one factor message
    floor: float  # the smallest entry of a message, exact zeros aside


@inline
def peak_of(algebra: Algebra, array: np.ndarray, start: int, width: int) -> float:
    top = simd.load(algebra, array, start)
    for s in range(algebra.lanes, width, algebra.lanes):
        top = simd.maximum(simd.load(algebra, array, start + s), top)
    return simd.largest(top)


@inline
def _scale(algebra: Algebra, state: VectorState, value: Vector, peak: float) -> Vector:
    if algebra.logarithmic:
        return simd.where(value > -math.inf, simd.maximum(value - peak, state.floor), value)
    return simd.maximum(value / peak, state.floor)


@inline
def _bethe_terms(algebra: Algebra, layout: Layout, state: VectorState, chunk: int) -> float:
    """Sum over the chunk of log Z_variable - sum of (1 - 1 / arity) log Z_factor."""
    states = int64(layout.chunk_states[chunk])
    width, log_z = width_of(algebra, states), 0.0
    for row in range(state.unary_start[chunk], state.unary_start[chunk + 1], width):
        mass = simd.load(algebra, state.beliefs, row)
        for s in range(algebra.lanes, width, algebra.lanes):
            mass = plus(algebra, mass, simd.load(algebra, state.beliefs, row + s))
        log_z += simd.largest(to_log(algebra, plus_lanes(algebra, mass)))
    first = int64(layout.chunk_slot[chunk])
    for k in range(layout.chunk_slot[chunk + 1] - first):
        mass = zero(algebra)
        for s in range(0, width, algebra.lanes):
            n = simd.load(algebra, state.previous, state.message_start[chunk] + k * width + s)
            joint = times(algebra, n, simd.load(algebra, state.scratch, k * width + s))
            joint = simd.where(simd.first_lanes(algebra, states - s), joint, zero(algebra))
            mass = joint if s == 0 else plus(algebra, mass, joint)
        share = 1 - 1 / (state.terms[first + k, KIND] & ARITY)
        log_z -= share * simd.largest(to_log(algebra, plus_lanes(algebra, mass)))
    return log_z


def _hub_products(
    algebra: Algebra, state: VectorState, chunk: int, degree: int, width: int, beliefs: np.ndarray
) -> float:
    """The beliefs and the new n, where the plain product could leave the range of a float.

    In probabilities no m is zero, so it can be divided out. Returns the log of the beliefs' scale.
    """
    unary, scratch, removed = state.unary_start[chunk], state.scratch, 0.0
    row = state.unary_start[chunk + 1] - unary
    for start in range(0, row, width):
        for s in range(start, start + width, algebra.lanes):
            total = simd.load(algebra, state.unary, unary + s)
            for first in range(0, degree, HUB):
                product = one(algebra)
                for j in range(first, min(first + HUB, degree)):
                    product = product * simd.load(algebra, scratch, j * row + s)
                total = total + to_log(algebra, product)
            simd.store(beliefs, s, total)
        peak = peak_of(algebra, beliefs, start, width)
        removed += peak
        for s in range(start, start + width, algebra.lanes):
            belief = from_log(algebra, simd.load(algebra, beliefs, s) - peak)
            simd.store(beliefs, s, belief)
            for j in range(degree):
                m = simd.maximum(simd.load(algebra, scratch, j * row + s), 1e-300)  # for padding
                simd.store(scratch, (degree + j) * row + s, belief / m)
    return removed


@overload(_hub_products)
def _only_with_hubs(algebra: Any, *rest: Any) -> Any:
    return _hub_products if algebra.constants["hubs"] else lambda algebra, *rest: 0.0


def update_chunk(
    algebra: Algebra,
    layout: Layout,
    state: VectorState,
    chunk: int,
    forward: bool,
    damping: float,
    checking: bool,
) -> tuple[Vector, float, int]:
    """See `sweep.update_chunk`."""
    position = int64(layout.chunk_position[chunk])
    count = layout.chunk_position[chunk + 1] - position
    first, degree = int64(layout.chunk_slot[chunk]), int64(layout.chunk_degree[chunk])
    states = int64(layout.chunk_states[chunk])
    width = width_of(algebra, states)
    row, scratch = count * width, state.scratch
    # The scratch holds the m, then the new n, each (degree, count, width), then the beliefs.
    cavities = degree * row
    unary = state.unary_start[chunk]
    beliefs, belief = (state.beliefs, unary) if checking else (scratch, 2 * cavities)

    ahead = max(degree * count, 16) * (1 if forward else -1)  # slots, to the next chunk
    for k in range(degree * count):
        prefetch_inputs(algebra, layout, state, first + k, ahead)
        prefetch(state.previous, state.message_start[chunk] + (k + ahead) * width)
        factor_message(algebra, layout, state, first + k, states, k * width)

    hub, log_z = algebra.hubs and degree > HUB, 0.0
    if hub:
        log_z = _hub_products(algebra, state, chunk, degree, width, beliefs[belief:])
    for s in range(0, 0 if hub else row, algebra.lanes):
        product = from_log(algebra, simd.load(algebra, state.unary, unary + s))
        for j in range(degree):
            simd.store(scratch, cavities + j * row + s, product)
            product = times(algebra, product, simd.load(algebra, scratch, j * row + s))
        simd.store(beliefs, belief + s, product)
        product = one(algebra)
        for j in range(degree - 1, -1, -1):
            prefix = simd.load(algebra, scratch, cavities + j * row + s)
            simd.store(scratch, cavities + j * row + s, times(algebra, prefix, product))
            product = times(algebra, product, simd.load(algebra, scratch, j * row + s))

    changes = simd.splat(algebra, 0.0)
    for lane in range(count):
        best = peak_of(algebra, beliefs, belief + lane * width, width) if algebra.logarithmic else 0
        if best == -math.inf:
            return changes, 0.0, position + lane
        for j in range(degree):
            at = j * row + lane * width
            peak = peak_of(algebra, scratch, cavities + at, width)
            for s in range(0, width, algebra.lanes):
                new = _scale(algebra, state, simd.load(algebra, scratch, cavities + at + s), peak)
                old = simd.load(algebra, state.previous, state.message_start[chunk] + at + s)
                moved = change(algebra, new, old)
                if algebra.logarithmic:
                    # The state's weight in the factor's belief, before this update.
                    weight = old + simd.load(algebra, scratch, at + s) - (best - peak)
                    rise = new - old + new * 1e-14  # less the rounding of a huge logarithm
                    moved = simd.where(weight < _NEGLIGIBLE, rise, moved)
                changes = simd.maximum(moved, changes)
                if not checking:
                    if damping > 0:
                        new = damp(algebra, new, old, damping)
                    simd.store(state.messages, state.message_start[chunk] + at + s, new)

    if checking and not algebra.maximising:
        log_z += _bethe_terms(algebra, layout, state, chunk)
    return changes, log_z, -1


def decide(algebra: Algebra, layout: Layout, state: VectorState, chunk: int, lane: int) -> int:
    """See `sweep.decide`."""
    count = int64(layout.chunk_position[chunk + 1] - layout.chunk_position[chunk])
    first, states = int64(layout.chunk_slot[chunk]), int64(layout.chunk_states[chunk])
    width, scratch = width_of(algebra, states), state.scratch
    unary = state.unary_start[chunk] + lane * width
    for s in range(0, width, algebra.lanes):
        simd.store(scratch, width + s, simd.load(algebra, state.unary, unary + s))
    for j in range(layout.chunk_degree[chunk]):
        factor_message(algebra, layout, state, first + j * count + lane, states, 0)
        for s in range(0, width, algebra.lanes):
            # After a dead end in a loopy graph, this prefers the state that breaks fewest factors.
            m = simd.maximum(simd.load(algebra, scratch, s), state.floor)
            simd.store(scratch, width + s, simd.load(algebra, scratch, width + s) + m)
    best = 0
    for s in range(1, states):
        if scratch[width + s] > scratch[width + best]:
            best = s
    for j in range(layout.chunk_degree[chunk]):
        at = state.message_start[chunk] + (j * count + lane) * width
        for s in range(0, width, algebra.lanes):
            simd.store(state.messages, at + s, zero(algebra))
        state.messages[at + best] = 0
    return best


@kernel
def set_unary(
    algebra: Algebra,
    layout: Layout,
    unary: np.ndarray,
    offsets: np.ndarray,
    floor: float,
    out: np.ndarray,
) -> tuple[float, int]:
    """Load a ragged column of logarithms into padded rows, from 0 down to `floor`.

    Returns the log of what normalising removed, and a variable with no possible state or -1.
    """
    removed, at = 0.0, 0
    for position in range(len(offsets) - 1):
        variable, later = layout.order[position], layout.order[min(position + 8, len(offsets) - 2)]
        prefetch(unary, offsets[later])
        prefetch(unary, offsets[later + 1] - 1)
        start, states = offsets[variable], offsets[variable + 1] - offsets[variable]
        top = -math.inf
        for s in range(states):
            top = unary[uint64(start + s)] if unary[uint64(start + s)] > top else top
        if top == -math.inf:
            return 0.0, int64(variable)
        removed += top
        for s in range(states):
            out[uint64(at + s)] = max(unary[uint64(start + s)] - top, floor)
        for s in range(states, width_of(algebra, states)):
            out[uint64(at + s)] = -math.inf
        at += width_of(algebra, states)
    return removed, -1


@kernel
def start_messages(algebra: Algebra, layout: Layout, state: VectorState, chunks: int) -> None:
    """Let each variable of the first `chunks` chunks send its unary potential."""
    for chunk in range(chunks):
        row = state.unary_start[chunk + 1] - state.unary_start[chunk]
        for s in range(0, row, algebra.lanes):
            u = from_log(algebra, simd.load(algebra, state.unary, state.unary_start[chunk] + s))
            n = _scale(algebra, state, u, 0.0 if algebra.logarithmic else 1.0)
            for j in range(layout.chunk_degree[chunk]):
                simd.store(state.messages, state.message_start[chunk] + j * row + s, n)


@kernel
def read_beliefs(
    algebra: Algebra, layout: Layout, state: VectorState, offsets: np.ndarray, out: np.ndarray
) -> None:
    """A ragged column of probabilities, by local id."""
    at = 0
    for position in range(len(offsets) - 1):
        variable = layout.order[position]
        start, states = offsets[variable], offsets[variable + 1] - offsets[variable]
        width = width_of(algebra, states)
        peak = peak_of(algebra, state.beliefs, at, width)
        mass = 0.0
        for s in range(states):
            belief = np.float64(state.beliefs[uint64(at + s)])
            out[uint64(start + s)] = math.exp(belief - peak) if algebra.logarithmic else belief
            mass += out[uint64(start + s)]
        for s in range(states):
            out[uint64(start + s)] /= mass
        at += width
