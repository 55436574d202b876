"""Passes over a shard's blocks, for binary or vector messages.

pending[block] is the largest change among the block's inputs since its last update. For a block
of ghosts, it is the largest change among the messages that their owner is waiting for.
unsent[block] adds up the block's own changes while they are too small to wake its readers.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from distbp.jit import inline, int64, kernel, overload, uint32
from distbp.kernels import binary, simd, vector
from distbp.kernels.algebra import Algebra, change, log_change
from distbp.kernels.layout import Layout
from distbp.kernels.simd import Vector

State = binary.BinaryState | vector.VectorState


def _by_form(stub: Callable[..., Any]) -> Callable[..., Any]:
    """In kernels, call the function of the same name from the module that fits `state`."""

    @overload(stub)
    def choose(algebra: Any, layout: Any, state: Any, *rest: Any) -> Any:
        form = binary if state.instance_class is binary.BinaryState else vector
        return getattr(form, stub.__name__)

    return stub


@_by_form
def update_chunk(
    algebra: Algebra,
    layout: Layout,
    state: State,
    chunk: int,
    forward: bool,
    damping: float,
    checking: bool,
) -> tuple[Vector, float, int]:
    """Recompute the messages that a chunk's variables send.

    Returns the undamped changes, the chunk's share of the Bethe log Z, and the position of a
    variable with no possible state or -1. `checking` stores beliefs in place of the messages.
    """
    raise TypeError("only kernels can call this")


@_by_form
def decide(algebra: Algebra, layout: Layout, state: State, chunk: int, lane: int) -> int:
    """Fix one variable in its best state, and let its messages say so. Max-product only."""
    raise TypeError("only kernels can call this")


@inline
def _wake(layout: Layout, pending: np.ndarray, block: int, moved: float) -> None:
    for entry in range(layout.reader_start[block], layout.reader_start[block + 1]):
        reader = layout.readers[entry]
        pending[reader] = moved if moved > pending[reader] else pending[reader]


@kernel
def sweep(
    algebra: Algebra,
    layout: Layout,
    state: State,
    pending: np.ndarray,
    unsent: np.ndarray,
    blocks: np.ndarray,
    forward: bool,
    threshold: float,
    budget: int,
    damping: float,
    checking: bool,
) -> tuple[int, float, float, int]:
    """Update those of `blocks` that are pending above `threshold`, until `budget` updates are done.

    `checking` changes no message and sets `pending` to the true residuals. Returns the updates,
    the largest residual, the Bethe log Z and the position of a contradiction or -1.
    """
    updates, worst, log_z = 0, 0.0, 0.0
    for block in blocks:
        if pending[block] <= threshold:
            continue
        if updates >= budget:
            break
        first, last = int64(layout.block_chunk[block]), int64(layout.block_chunk[block + 1])
        changes = simd.splat(algebra, 0.0)
        for step in range(last - first):
            chunk = uint32(first + step if forward else last - 1 - step)
            moved, share, failed = update_chunk(
                algebra, layout, state, chunk, forward, damping, checking
            )
            if failed >= 0:
                return updates, worst, log_z, failed
            changes = simd.maximum(moved, changes)
            log_z += share
        residual = log_change(algebra, np.float64(simd.largest(changes)))
        updates += int64(layout.chunk_slot[last] - layout.chunk_slot[first])
        worst = max(worst, residual)
        pending[block] = residual if checking or damping > 0 else 0.0
        unsent[block] = 0.0 if checking else unsent[block] + residual
        if not checking and unsent[block] > threshold:
            _wake(layout, pending, block, unsent[block])
            unsent[block] = 0.0
    return updates, worst, log_z, -1


@kernel
def absorb(
    algebra: Algebra,
    layout: Layout,
    messages: np.ndarray,
    block_message: np.ndarray,
    pending: np.ndarray,
    first_block: int,
    last_block: int,
    values: np.ndarray,
) -> None:
    """Overwrite a run of ghost blocks with padded `values`, and wake the blocks that read them."""
    origin = block_message[first_block]
    for block in range(first_block, last_block):
        changes, end = simd.splat(algebra, 0.0), block_message[block + 1]
        for at in range(block_message[block], end, algebra.lanes):
            used = simd.first_lanes(algebra, end - at)
            new = simd.load(algebra, values, at - origin)
            old = simd.load(algebra, messages, at)
            changes = simd.maximum(simd.where(used, change(algebra, new, old), 0.0), changes)
            simd.store_where(used, messages, at, new)
        _wake(layout, pending, block, log_change(algebra, np.float64(simd.largest(changes))))


@kernel
def decode(
    algebra: Algebra,
    layout: Layout,
    state: State,
    positions: np.ndarray,
    chunks: np.ndarray,
    states: np.ndarray,
) -> None:
    """Decide the variables at `positions` in turn, each given the earlier choices."""
    for position in positions:
        chunk = chunks[position]
        lane = int64(position - layout.chunk_position[chunk])
        states[layout.order[position]] = decide(algebra, layout, state, chunk, lane)
