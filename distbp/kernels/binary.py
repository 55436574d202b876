"""Belief propagation for pairwise models of binary variables, a variable in each lane.

A message is the ratio r = n(1) / n(0). A pairwise table without zeros is a coupling
[[1, w], [w, 1]] times unary terms, which the variables absorb. Then

    factor to variable    m = (w + r) / (1 + w r)
    variable to factor    r = u * (product of all m) / m

Every m is finite and positive, so dividing one out is safe. A zero in u survives in the belief.
"""

import math
from typing import NamedTuple

import numpy as np

from distbp.jit import inline, int64, kernel
from distbp.kernels import simd
from distbp.kernels.algebra import (
    Algebra,
    change,
    damp,
    divide,
    from_log,
    one,
    plus,
    times,
    to_log,
)
from distbp.kernels.layout import Layout
from distbp.kernels.parity import sum_of_bits
from distbp.kernels.simd import Vector


class BinaryState(NamedTuple):
    messages: np.ndarray  # (slots,)
    previous: np.ndarray  # what updates read: `messages` itself, unless synchronous
    unary: np.ndarray  # (variables,) log u
    beliefs: np.ndarray  # (variables,) b(1) / b(0)
    coupling: np.ndarray  # (slots,) w, or one vector of it if all are equal
    coupling_mask: int  # -1, or 0 if all are equal
    scratch: np.ndarray
    # Ratios stay within floor and 1 / floor: past that they no longer change any m.
    floor: float


@inline
def _saturate(algebra: Algebra, state: BinaryState, ratio: Vector) -> Vector:
    floor = simd.splat(algebra, state.floor)
    return simd.minimum(simd.maximum(ratio, floor), divide(algebra, one(algebra), floor))


@inline
def _bethe_term(algebra: Algebra, r: Vector, sent: Vector, m0: Vector, m: Vector) -> Vector:
    """log m(0) - log(Z_factor) / 2, plus terms that cancel between an edge's ends."""
    unit = one(algebra)
    incoming = divide(algebra, m0, plus(algebra, unit, r))
    outgoing = divide(
        algebra, plus(algebra, unit, sent), plus(algebra, unit, times(algebra, sent, m))
    )
    return to_log(algebra, times(algebra, incoming, outgoing)) * 0.5


def update_chunk(
    algebra: Algebra,
    layout: Layout,
    state: BinaryState,
    chunk: int,
    forward: bool,
    damping: float,
    checking: bool,
) -> tuple[Vector, float, int]:
    """See `sweep.update_chunk`."""
    position = layout.chunk_position[chunk]
    count = int64(layout.chunk_position[chunk + 1] - position)
    first, degree = int64(layout.chunk_slot[chunk]), int64(layout.chunk_degree[chunk])
    used = simd.first_lanes(algebra, count)
    field = simd.load(algebra, state.unary, position)

    product, bethe = one(algebra), simd.splat(algebra, 0.0)
    for j in range(degree):
        slot = first + j * count
        r = simd.gather(algebra, state.previous, layout.partner, slot)
        w = simd.load(algebra, state.coupling, slot & state.coupling_mask)
        m0, m1 = sum_of_bits(algebra, w, r)
        m = divide(algebra, m1, m0)
        simd.store(state.scratch, j * algebra.lanes, m)
        product = times(algebra, product, m)
        if checking and not algebra.maximising:
            bethe = bethe + _bethe_term(algebra, r, simd.load(algebra, state.previous, slot), m0, m)
    belief = times(algebra, from_log(algebra, field), product)

    changes = simd.splat(algebra, 0.0)
    for j in range(degree):
        slot = first + j * count
        m = simd.load(algebra, state.scratch, j * algebra.lanes)
        new = _saturate(algebra, state, divide(algebra, belief, m))
        old = simd.load(algebra, state.previous, slot)
        changes = simd.maximum(change(algebra, new, old), changes)
        if not checking:
            if damping > 0:
                new = damp(algebra, new, old, damping)
            simd.store_where(used, state.messages, slot, new)

    log_z = 0.0
    if checking:
        simd.store_where(used, state.beliefs, position, belief)
        u0 = from_log(algebra, simd.minimum(0.0 - field, 0.0))
        u1 = from_log(algebra, simd.minimum(field, 0.0))
        bethe = bethe + to_log(algebra, plus(algebra, u0, times(algebra, u1, product)))
        log_z = simd.total(simd.where(used, bethe, 0.0))
    return simd.where(used, changes, 0.0), log_z, -1


def decide(algebra: Algebra, layout: Layout, state: BinaryState, chunk: int, lane: int) -> int:
    """See `sweep.decide`."""
    position = layout.chunk_position[chunk]
    count = int64(layout.chunk_position[chunk + 1] - position)
    slots = range(layout.chunk_slot[chunk] + lane, int64(layout.chunk_slot[chunk + 1]), count)
    belief = simd.splat(algebra, state.unary[position + lane])
    for slot in slots:
        w = simd.splat(algebra, state.coupling[slot & state.coupling_mask])
        r = simd.splat(algebra, state.messages[layout.partner[slot]])
        m0, m1 = sum_of_bits(algebra, w, r)
        belief = belief + (m1 - m0)
    best = 1 if simd.largest(belief) > 0 else 0
    for slot in slots:
        state.messages[slot] = -state.floor if best else state.floor
    return best


@kernel
def set_unary(
    layout: Layout, unary: np.ndarray, absorbed: np.ndarray, state: BinaryState
) -> tuple[float, int]:
    """Load (variables, 2) logarithms, and `absorbed` by position unless it is empty.

    Returns the log of what normalising removed, and a variable with no possible state or -1.
    """
    removed = 0.0
    for position in range(len(unary)):
        variable = layout.order[position]
        u0, u1 = unary[variable, 0], unary[variable, 1]
        if len(absorbed):
            u1 += absorbed[position]
        top = u0 if u0 > u1 else u1
        if top == -math.inf:
            return 0.0, int64(variable)
        removed += top
        state.unary[position] = u1 - u0
    return removed, -1


@kernel
def start_messages(algebra: Algebra, layout: Layout, state: BinaryState, chunks: int) -> None:
    """Let each variable of the first `chunks` chunks send its unary potential."""
    for chunk in range(chunks):
        position = layout.chunk_position[chunk]
        count = int64(layout.chunk_position[chunk + 1] - position)
        ratio = from_log(algebra, simd.load(algebra, state.unary, position))
        ratio = _saturate(algebra, state, ratio)
        for slot in range(layout.chunk_slot[chunk], layout.chunk_slot[chunk + 1], count):
            simd.store_where(simd.first_lanes(algebra, count), state.messages, slot, ratio)


@kernel
def read_beliefs(algebra: Algebra, layout: Layout, state: BinaryState, out: np.ndarray) -> None:
    """(variables, 2) probabilities, by local id."""
    for position in range(len(out)):
        ratio = np.float64(state.beliefs[position])
        if algebra.logarithmic:
            odds, larger = math.exp(-abs(ratio)), ratio > 0
        else:
            odds, larger = min(ratio, 1 / ratio), ratio > 1
        variable, share = layout.order[position], 1 / (1 + odds)
        out[variable, np.uint8(larger)] = share
        out[variable, np.uint8(not larger)] = odds * share
