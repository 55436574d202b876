"""Passes over columns: ragged rows, scopes and tables.

A ragged column holds row v at values[offsets[v] : offsets[v + 1]].
"""

import numpy as np

from distbp.jit import int64, kernel, uint64
from distbp.kernels import simd

# Comparing all pairs takes arity / 2 steps for each variable, and a sort log2(arity) dearer ones.
SHORT = 64  # variables in a scope, up to which comparing all pairs takes the place of a sort


@kernel
def take_rows(values: np.ndarray, offsets: np.ndarray, ids: np.ndarray, out: np.ndarray) -> None:
    """Pack the rows `ids` into `out`."""
    at = 0
    for row in ids:
        for entry in range(offsets[row], offsets[row + 1]):
            out[uint64(at)] = values[uint64(entry)]
            at += 1


@kernel
def add_rows(values: np.ndarray, offsets: np.ndarray, ids: np.ndarray, packed: np.ndarray) -> None:
    """Add `packed` to the rows `ids`, starting over when it runs out: one row can serve all."""
    at = 0
    for row in ids:
        if at == len(packed):
            at = 0
        for entry in range(offsets[row], offsets[row + 1]):
            values[uint64(entry)] += packed[uint64(at)]
            at += 1


@kernel
def narrow_scopes(scopes: np.ndarray, variables: int, out: np.ndarray) -> int:
    """Copy (factors, arity) ids; return the first row with one out of range, or -1.

    A repeated id counts too, in scopes of up to SHORT.
    """
    factors, arity = scopes.shape
    for row in range(factors):
        for axis in range(arity):
            variable = scopes[row, axis]
            if uint64(variable) >= uint64(variables):
                return row
            for earlier in range(axis if arity <= SHORT else 0):
                if scopes[row, earlier] == variable:
                    return row
            out[row, axis] = variable
    return -1


@kernel
def table_ranges(
    form: simd.Format, tables: np.ndarray, rows: np.ndarray, top: np.ndarray, spread: np.ndarray
) -> None:
    """For `rows` of logarithms: the largest (0 if all are -inf) and its lead on the smallest."""
    for at in range(len(rows)):
        highs, lows = simd.splat(form, -np.inf), simd.splat(form, np.inf)
        start, entries = int64(rows[at]) * tables.shape[1], tables.shape[1]
        if entries < form.lanes:
            for entry in range(entries):
                highs = simd.maximum(tables[rows[at], entry], highs)
                lows = simd.minimum(tables[rows[at], entry], lows)
        else:
            for entry in range(0, entries, form.lanes):  # the last vector overlaps the one before
                values = simd.load(form, tables, start + min(entry, entries - form.lanes))
                highs, lows = simd.maximum(values, highs), simd.minimum(values, lows)
        high, low = simd.largest(highs), -simd.largest(0.0 - lows)
        top[at] = high if high > -np.inf else 0.0
        spread[at] = top[at] - low


@kernel
def take_spans(values: np.ndarray, starts: np.ndarray, sizes: np.ndarray, out: np.ndarray) -> None:
    """Pack values[start : start + size] for each span into `out`."""
    at = 0
    for span in range(len(starts)):
        for entry in range(sizes[span]):
            out[uint64(at + entry)] = values[uint64(starts[span] + entry)]
        at += sizes[span]


@kernel
def hash_rows(values: np.ndarray, offsets: np.ndarray, out: np.ndarray) -> None:
    """A 64-bit hash of each row of integers."""
    for row in range(len(out)):
        mixed = uint64(offsets[row + 1] - offsets[row])
        for entry in range(offsets[row], offsets[row + 1]):
            # The multiplier is 2^64 over the golden ratio; the shift brings high bits down.
            mixed = (mixed + uint64(1)) * uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ (mixed >> uint64(29))) + uint64(values[entry])
        out[row] = mixed


@kernel
def suffix_products(values: np.ndarray, offsets: np.ndarray) -> None:
    """Replace each entry by the product of those after it in its row."""
    for row in range(len(offsets) - 1):
        product = 1
        for entry in range(offsets[row + 1] - 1, offsets[row] - 1, -1):
            values[entry], product = product, product * values[entry]


@kernel
def put_spans(
    values: np.ndarray, starts: np.ndarray, sizes: np.ndarray, packed: np.ndarray
) -> None:
    """The reverse of `take_spans`."""
    at = 0
    for span in range(len(starts)):
        for entry in range(sizes[span]):
            values[uint64(starts[span] + entry)] = packed[uint64(at + entry)]
        at += sizes[span]
