"""Factor beliefs: b(x) is proportional to psi(x) times the messages that reach the factor."""

import math

import numpy as np

from distbp.jit import int64, kernel, uint64
from distbp.kernels.layout import Layout


@kernel
def take_messages(
    layout: Layout,
    message_start: np.ndarray,
    messages: np.ndarray,
    slots: np.ndarray,
    chunks: np.ndarray,
    out: np.ndarray,
) -> None:
    """`slots` and their `chunks` are (arity, factors), and `out` is (factors, arity, states)."""
    for factor in range(len(out)):
        for axis in range(len(slots)):
            chunk = int64(chunks[axis, factor])
            first, start = int64(layout.chunk_slot[chunk]), message_start[chunk]
            width = (message_start[chunk + 1] - start) // (layout.chunk_slot[chunk + 1] - first)
            for s in range(layout.chunk_states[chunk]):
                out[factor, axis, s] = messages[start + (slots[axis, factor] - first) * width + s]


@kernel
def log_beliefs(
    tables: np.ndarray,
    scopes: np.ndarray,
    shape: np.ndarray,
    sent: np.ndarray,
    offsets: np.ndarray,
    beliefs: np.ndarray,
    out: np.ndarray,
) -> None:
    """`out` is (factors, entries), with the largest entry of each row at 0."""
    for factor in range(len(out)):
        row, size = out[factor], 1
        row[0] = 0
        for axis in range(len(shape) - 1, -1, -1):  # the sum over the later axes grows in place
            variable = int64(scopes[factor, axis])
            for s in range(shape[axis] - 1, -1, -1):
                # A message may hold a tiny floor in place of a zero.
                at = offsets[variable] + s
                possible = at < offsets[variable + 1] and beliefs[at] > 0
                message = sent[factor, axis, s] if possible else -math.inf
                for i in range(size):
                    row[uint64(s * size + i)] = row[uint64(i)] + message
            size *= shape[axis]
        table, top = tables[min(factor, len(tables) - 1)], -1e308
        for i in range(size):
            row[i] += table[i]
            top = row[i] if row[i] > top else top
        for i in range(size):
            row[i] -= top


@kernel
def normalise(rows: np.ndarray) -> None:
    """Rows whose largest entry is one; rows of zeros stay."""
    for row in rows:
        total = 0.0
        for value in row:
            total += value
        scale = 1 / max(total, 1.0)
        for i in range(len(row)):
            row[i] *= scale
