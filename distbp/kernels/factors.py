"""Messages from factors to variables, with the states in the lanes.

Each slot has a row of `terms` that says how to compute the message coming back along it. A table
is stored once per axis, rotated so that the receiving variable is last. Its rows are not padded:
the lanes past a row's end hold the next row, and the unary's padding turns them into zeros.
"""

import math
from typing import Any

import numpy as np

from distbp.jit import inline, int64, kernel, overload, prefetch, uint32, uint64
from distbp.kernels import callbacks, distances, simd
from distbp.kernels.algebra import Algebra, from_log, plus, times, width_of, zero
from distbp.kernels.elementary import exp, log
from distbp.kernels.layout import Layout
from distbp.kernels.parity import sum_of_bits
from distbp.kernels.simd import Vector

# Columns of `terms`: where the partner's message starts, its states, the kind, the parameters.
# For a *wide* table, of three variables or more, SIZE is its entries and ORIGIN a row past the
# slots' own, from which the other variables' origins and sizes are listed, two to a row.
ORIGIN, SIZE, KIND, TABLE = range(4)
# A kind holds the arity in its low bits; a dense table has no others. That of a user's message is
# CALLBACK + arity + (the slot's axis << AXIS), and its TABLE is a record of `callbacks`.
ARITY, AXIS = 0x3FFF, 17
POTTS, LINEAR, QUADRATIC, PARITY, CALLBACK = 0x4002, 0x8002, 0xC002, 0x10003, 0x14000


@inline
def contract(
    algebra: Algebra,
    weights: np.ndarray,
    origin: int,
    rows: int,
    tables: np.ndarray,
    table: int,
    stride: int,
) -> Vector:
    """plus over i < rows of weights[origin + i] * tables[table + i * stride + lane]"""
    result = zero(algebra)
    for i in range(rows):
        weight = simd.splat(algebra, weights[uint64(origin + i)])
        term = times(algebra, weight, simd.load(algebra, tables, table + i * stride))
        result = simd.maximum(term, result) if algebra.logarithmic else term + result
    if algebra.maximising or not algebra.logarithmic:
        return result
    # Knowing the largest term, a sum in logarithms needs only one log.
    mass = simd.splat(algebra, 0.0)
    for i in range(rows):
        term = simd.load(algebra, tables, table + i * stride) + weights[uint64(origin + i)]
        mass = mass + exp(algebra, term - result)
    return result + log(algebra, mass)


@inline
def _member(state: Any, listed: int, k: int) -> tuple[int, int]:
    """The ORIGIN and SIZE of the k-th other variable of a wide table."""
    row, column = uint64(listed + (k >> 1)), uint64(2 * (k & 1))
    return int64(state.terms[row, column]), int64(state.terms[row, column + uint64(1)])


@inline
def _table_message(algebra: Algebra, state: Any, slot: int, states: int, out: int) -> None:
    origin, rows = int64(state.terms[slot, ORIGIN]), int64(state.terms[slot, SIZE])
    tables, table = state.tables, int64(state.terms[slot, TABLE])
    others = int64(state.terms[slot, KIND]) - 1
    if others > 1:
        listed, entries = origin, uint32(rows)
        # One leading axis after another is summed out, into alternate halves of the workspace.
        for k in range(others - 1):
            origin, rows = _member(state, listed, k)
            entries, half = uint32(entries // uint32(rows)), (k & 1) * (len(state.workspace) >> 1)
            for s in range(0, entries, algebra.lanes):
                part = contract(algebra, state.previous, origin, rows, tables, table + s, entries)
                simd.store(state.workspace, half + s, part)
            simd.store(state.workspace, half + entries, zero(algebra))
            tables, table = state.workspace, half
        origin, rows = _member(state, listed, others - 1)
    for s in range(0, width_of(algebra, states), algebra.lanes):
        m = contract(algebra, state.previous, origin, rows, tables, table + s, states)
        simd.store(state.scratch, out + s, m)


@inline
def _potts_message(algebra: Algebra, state: Any, slot: int, states: int, out: int) -> None:
    """m(s) = low * (plus of all n) + gain * n(s), where low + gain = 1. Attractive only."""
    origin, size = int64(state.terms[slot, ORIGIN]), int64(state.terms[slot, SIZE])
    table = state.terms[slot, TABLE]
    mass = distances.mass(algebra, state.previous, origin, size)
    base = times(algebra, mass, simd.splat(algebra, state.tables[table]))
    gain = simd.splat(algebra, state.tables[table + 1])
    for s in range(0, width_of(algebra, states), algebra.lanes):
        n = distances.entries(algebra, state.previous, origin, size, s)
        simd.store(state.scratch, out + s, plus(algebra, base, times(algebra, gain, n)))


@inline
def _bit(algebra: Algebra, state: Any, slot: int) -> tuple[float, Vector, bool]:
    """Of the partner's message: the larger logarithm, the log odds against it, and its state."""
    at = uint64(state.terms[slot, ORIGIN])
    n0, n1 = state.previous[at], state.previous[at + uint64(1)]
    return max(n0, n1), simd.splat(algebra, -abs(n1 - n0)), n1 > n0


@inline
def _parity_message(algebra: Algebra, layout: Layout, state: Any, slot: int, out: int) -> None:
    """A check on three bits. Its zeros keep the model in logarithms."""
    top_a, a, one_a = _bit(algebra, state, slot)
    top_b, b, one_b = _bit(algebra, state, layout.partner[slot])
    likely, unlikely = sum_of_bits(algebra, a, b)
    favoured = one_a ^ one_b ^ (state.tables[state.terms[slot, TABLE]] > 0)
    m = simd.where(simd.first_lanes(algebra, 1), likely, unlikely)
    if favoured:
        m = simd.where(simd.first_lanes(algebra, 1), unlikely, likely)
    simd.store(state.scratch, out, m + (top_a + top_b))


def _rare_message(
    algebra: Algebra, layout: Layout, state: Any, slot: int, states: int, out: int
) -> None:
    if algebra.logarithmic and _kind(algebra, state, slot) == PARITY:
        _parity_message(algebra, layout, state, slot, out)
        return
    origin, size = int64(state.terms[slot, ORIGIN]), int64(state.terms[slot, SIZE])
    table, squared = int64(state.terms[slot, TABLE]), state.terms[slot, KIND] == QUADRATIC
    distances.message(algebra, state, origin, size, table, squared, states, out)


_built_in_message = inline(_rare_message)


def _any_message(
    algebra: Algebra, layout: Layout, state: Any, slot: int, states: int, out: int
) -> None:
    """Like `_rare_message`, in a model with users' messages. Those run in float64 logarithms."""
    kind = _kind(algebra, state, slot)
    if kind < CALLBACK:
        _built_in_message(algebra, layout, state, slot, states, out)
        return
    arity, target, incoming = kind & ARITY, kind >> AXIS, state.workspace
    member, width = uint64(slot), 0
    for _ in range(arity):
        width = max(width, int64(state.terms[member, SIZE]))
        member = uint64(layout.partner[member])
    for step in range(1, arity + 1):  # around the ring, which ends at the target
        origin, size = int64(state.terms[member, ORIGIN]), int64(state.terms[member, SIZE])
        row = (target + step if target + step < arity else target + step - arity) * width
        for s in range(size):
            incoming[uint64(row + s)] = state.previous[uint64(origin + s)] if step < arity else 0.0
        for s in range(size, width):
            incoming[uint64(row + s)] = -math.inf
        member = uint64(layout.partner[member])
    simd.store(state.scratch, out + width_of(algebra, states) - algebra.lanes, zero(algebra))
    record = state.tables[state.terms[slot, TABLE] :]
    callbacks.message(record, incoming, arity, width, target, state.scratch[out:], states)


@overload(_rare_message)
def _only_if_needed(algebra: Any, *rest: Any) -> Any:
    if algebra.constants["callbacks"]:
        return _any_message
    return _rare_message if algebra.constants["banded"] else lambda algebra, *rest: None


@inline
def _kind(algebra: Algebra, state: Any, slot: int) -> int:
    if algebra.band:
        return QUADRATIC if algebra.squared else LINEAR
    return int64(state.terms[slot, KIND])


@inline
def factor_message(
    algebra: Algebra, layout: Layout, state: Any, slot: int, states: int, out: int
) -> None:
    """Write to scratch[out:] the message from the factor at `slot` to the slot's variable."""
    slot = uint64(slot)
    kind = _kind(algebra, state, slot)
    if kind <= ARITY:
        _table_message(algebra, state, int64(slot), states, out)
    elif kind == POTTS:
        _potts_message(algebra, state, slot, states, out)
    else:
        _rare_message(algebra, layout, state, slot, states, out)


@inline
def log_row(algebra: Algebra, state: Any, slot: int, other: int, states: int, s: int) -> Vector:
    """From state s on, a pairwise log potential given the `other` end. Max-product only."""
    kind, table = _kind(algebra, state, slot), state.terms[slot, TABLE]
    if kind <= ARITY:
        return simd.load(algebra, state.tables, table + other * states + s)
    apart = simd.lane_numbers(algebra) + (s - other)
    apart = simd.maximum(apart, 0.0 - apart)
    if kind == POTTS:
        return simd.where(apart > 0.0, simd.splat(algebra, state.tables[table]), 0.0)
    weight, cap = -state.tables[table], state.tables[table + 1]
    return distances.log_potential(apart, weight, cap, kind == QUADRATIC)


@inline
def prefetch_inputs(algebra: Algebra, layout: Layout, state: Any, slot: int, ahead: int) -> None:
    """Prefetch what the message `ahead` slots further on will read."""
    last = len(layout.partner) - simd.MAX_LANES - 1
    later = uint64(min(max(slot + ahead, 0), last))
    prefetch(state.tables, state.terms[later, TABLE])
    prefetch(state.tables, state.terms[later, TABLE] + 16)  # a table may span two lines
    # Twice as far, since the addresses above are read from `terms`, which has 4 columns.
    prefetch(state.terms, 4 * (slot + 2 * ahead))
    origin, kind = int64(state.terms[later, ORIGIN]), _kind(algebra, state, later)
    if 2 < kind <= ARITY:
        for k in range(kind - 1):
            prefetch(state.previous, _member(state, origin, k)[0])
        return
    prefetch(state.previous, origin)
    if kind == PARITY:
        prefetch(state.previous, state.terms[layout.partner[later], ORIGIN])
        prefetch(state.terms, 4 * layout.partner[uint64(min(max(slot + 2 * ahead, 0), last))])


@kernel
def describe_slots(layout: Layout, message_start: np.ndarray, terms: np.ndarray) -> None:
    """Put each slot's own message start and state count into ORIGIN and SIZE."""
    for chunk in range(len(layout.chunk_degree)):
        first, last = int64(layout.chunk_slot[chunk]), int64(layout.chunk_slot[chunk + 1])
        width = (message_start[chunk + 1] - message_start[chunk]) // max(last - first, 1)
        for slot in range(first, last):
            terms[slot, ORIGIN] = message_start[chunk] + (slot - first) * width
            terms[slot, SIZE] = layout.chunk_states[chunk]


@inline
def _prefetch_rings(
    first_slots: np.ndarray, factor: int, partner: np.ndarray, terms: np.ndarray
) -> None:
    # Dependent loads: a ring's first slot 16 factors ahead, its second 10, and the tables 5.
    if factor + 16 < len(first_slots):
        prefetch(partner, first_slots[factor + 16])
        prefetch(terms, 4 * first_slots[factor + 16])
        prefetch(partner, partner[first_slots[factor + 10]])
        prefetch(terms, 4 * partner[first_slots[factor + 10]])


@kernel
def link_terms(
    first_slots: np.ndarray,
    partner: np.ndarray,
    arity: int,
    kind: int,
    entries: int,
    terms: np.ndarray,
) -> None:
    """Turn ORIGIN and SIZE into the partner's, and put the table space per slot into TABLE."""
    for factor in range(len(first_slots)):
        slot = first_slots[factor]
        _prefetch_rings(first_slots, factor, partner, terms)
        origin, size = terms[slot, ORIGIN], terms[slot, SIZE]
        for axis in range(arity):
            following = partner[slot]
            last = axis == arity - 1
            terms[slot, ORIGIN] = origin if last else terms[following, ORIGIN]
            terms[slot, SIZE] = size if last else terms[following, SIZE]
            terms[slot, KIND], terms[slot, TABLE] = kind, entries
            slot = following


@kernel
def list_members(
    first_slots: np.ndarray, partner: np.ndarray, arity: int, rows: np.ndarray, terms: np.ndarray
) -> None:
    """After `link_terms`, for wide tables: write each slot's list at rows[slot]."""
    for factor in range(len(first_slots)):
        _prefetch_rings(first_slots, factor, partner, terms)
        slot, entries = first_slots[factor], 1
        for _ in range(arity):
            member, entries = slot, entries * terms[slot, SIZE]
            for k in range(arity - 1):
                terms[rows[slot] + (k >> 1), 2 * (k & 1)] = terms[member, ORIGIN]
                terms[rows[slot] + (k >> 1), 2 * (k & 1) + 1] = terms[member, SIZE]
                member = partner[member]
            slot = partner[slot]
        for _ in range(arity):
            terms[slot, ORIGIN], terms[slot, SIZE] = rows[slot], entries
            slot = partner[slot]


@kernel
def place_tables(
    algebra: Algebra,
    doubles: simd.Format,
    first_slots: np.ndarray,
    partner: np.ndarray,
    parameters: np.ndarray,
    rows: np.ndarray,
    top: np.ndarray,
    rotations: np.ndarray,
    dense: bool,
    shared_start: int,
    own_slots: int,
    terms: np.ndarray,
    tables: np.ndarray,
) -> None:
    """Write each factor's rotated parameters, less their `top`, where TABLE points.

    Those of `dense` factors are logarithms, and are converted to the algebra.

    With `shared_start` >= 0 there is one table: its rotations go there and TABLE points to them.
    `rotations` is (arity, entries and padding): where each entry of a rotated table comes from.
    """
    arity, entries = len(rotations), parameters.shape[1]
    for factor in range(len(first_slots)):
        _prefetch_rings(first_slots, factor, partner, terms)
        slot, later = first_slots[factor], first_slots[min(factor + 5, len(first_slots) - 1)]
        row = rows[factor if shared_start < 0 else 0]
        for axis in range(arity):
            if shared_start >= 0:
                terms[slot, TABLE] = shared_start + axis * entries
            if slot < own_slots if shared_start < 0 else factor == 0:
                at, scale = uint64(terms[slot, TABLE]), top[factor]
                for entry in range(0, entries, algebra.lanes):
                    order = axis * rotations.shape[1] + entry
                    values = simd.gather(doubles, parameters[row], rotations, order) - scale
                    values = simd.convert(algebra, values)
                    used = simd.first_lanes(algebra, entries - entry)
                    values = from_log(algebra, values) if dense else values
                    simd.store_where(used, tables, int64(at) + entry, values)
            # Up to four lines; the processor follows a longer table by itself.
            for entry in range(0, min(entries + 15, 64), 16):
                prefetch(tables, terms[later, TABLE] + entry)
            slot, later = partner[slot], partner[later]


@kernel
def leave_logarithms(algebra: Algebra, values: np.ndarray) -> None:
    """Convert a padded array of logarithms to the algebra, in place."""
    for at in range(0, len(values) - algebra.lanes + 1, algebra.lanes):
        simd.store(values, at, from_log(algebra, simd.load(algebra, values, at)))
