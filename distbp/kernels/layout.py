"""Where a shard keeps its messages, and the passes that work it out.

A *slot* holds the message from one variable to one factor. Variables stand in breadth-first order,
ghosts last. A *chunk* is a run of variables from one level with equal degrees and state counts,
updated together: of its `count` variables, the i-th has its j-th slot at first + j * count + i.
A *block* is a run of chunks, the unit that residuals steer.
"""

from typing import NamedTuple

import numpy as np

from distbp.jit import inline, int64, kernel, prefetch, uint32, uint64
from distbp.kernels.simd import MAX_LANES

_CHUNK_ENTRIES = 4096  # at most 32 kB, so that a chunk's messages stay in the first-level cache
# The lookup from slots to blocks has an entry per 2 ** COARSE slots. That makes it a sixteenth of
# the size, and so likelier to stay in the cache, at the price of a short search from each entry.
COARSE = 4


class Layout(NamedTuple):
    """Arrays of uint32. Those that hold starts have a closing entry."""

    order: np.ndarray  # (variables and ghosts,) the local id at each position
    chunk_position: np.ndarray  # (chunks + 1,)
    chunk_slot: np.ndarray  # (chunks + 1,)
    chunk_degree: np.ndarray  # (chunks,)
    chunk_states: np.ndarray  # (chunks,)
    partner: np.ndarray  # (slots,) the next slot in the ring of the same factor
    block_chunk: np.ndarray  # (blocks + 1,)
    reader_start: np.ndarray  # (blocks + 1,)
    readers: np.ndarray  # the blocks that share a factor with each block


@kernel
def shape_keys(
    order: np.ndarray,
    level: np.ndarray,
    starts: np.ndarray,
    states: np.ndarray,
    own: int,
    keys: np.ndarray,
) -> None:
    """Drop the ghosts from `order` and `level`, and key the rest by degree and state count."""
    kept = 0
    for rank in range(len(order)):
        # A step takes a few cycles, so the prefetch is far ahead.
        variable, later = order[rank], order[min(rank + 32, len(order) - 1)]
        prefetch(starts, later)
        prefetch(states, later)
        if variable < own:
            order[kept], level[kept] = variable, level[rank]
            degree = starts[variable + 1] - starts[variable]
            # 2048 keys keep the counting sort in the first-level cache; rarer kinds share one.
            keys[kept] = min(degree, 63) * 32 + min(states[variable], 31)
            kept += 1


@kernel
def form_chunks(
    order: np.ndarray,
    level: np.ndarray,
    starts: np.ndarray,
    states: np.ndarray,
    width: int,
    chunks: np.ndarray,
    cursor: np.ndarray,
) -> int:
    """Fill rows (position, slot, degree, states) of `chunks`, and return their number.

    cursor[v] becomes (v's first slot, the distance between its slots).
    """
    position = slot = made = 0
    while position < len(order):
        first = order[position]
        degree, size = int64(starts[first + 1] - starts[first]), int64(states[first])
        most = min(width, _CHUNK_ENTRIES // max(degree * size, 1), len(order) - position)
        count = 1
        while count < most and level[position + count] == level[position]:
            other = order[position + count]
            if starts[other + 1] - starts[other] != degree or states[other] != size:
                break
            count += 1
        for lane in range(count):
            # Three vectors of 16 variables ahead, since a chunk's loads come in a burst.
            later = order[uint64(min(position + lane + 48, len(order) - 1))]
            prefetch(cursor, 2 * later)
            prefetch(starts, later)
            prefetch(states, later)
            variable = order[uint64(position + lane)]
            cursor[variable, 0], cursor[variable, 1] = slot + lane, count
        chunks[made, 0], chunks[made, 1] = position, slot
        chunks[made, 2], chunks[made, 3] = degree, size
        position, slot, made = position + count, slot + count * degree, made + 1
    chunks[made, 0], chunks[made, 1] = position, slot
    return made


@kernel
def assign_slots(
    scopes: np.ndarray,
    cursor: np.ndarray,
    ghost_owner: np.ndarray,
    partner: np.ndarray,
    first_slots: np.ndarray,
    exports: np.ndarray,
) -> int:
    """Give each factor a slot at each of its variables.

    Lists in `exports` the pairs (slot, shard that has a ghost of it), and returns their number.
    """
    own = len(cursor) - len(ghost_owner)
    exported = 0
    for row in range(len(scopes)):
        if scopes.shape[1] == 2:  # as a constant, the arity lets the short loops unroll
            first_slots[row], highest = _join_ring(scopes, row, 2, cursor, partner)
        else:
            first_slots[row], highest = _join_ring(scopes, row, scopes.shape[1], cursor, partner)
        if highest < own:
            continue
        slot = first_slots[row]
        for variable in scopes[row]:
            listed = exported
            for other in scopes[row]:
                if variable < own <= other:
                    new = True
                    for earlier in range(listed, exported):
                        new &= exports[earlier, 1] != ghost_owner[other - own]
                    if new:
                        exports[exported, 0], exports[exported, 1] = slot, ghost_owner[other - own]
                        exported += 1
            slot = partner[slot]
    return exported


@inline
def _join_ring(
    scopes: np.ndarray, row: int, arity: int, cursor: np.ndarray, partner: np.ndarray
) -> tuple[int, int]:
    """Returns the factor's first slot and its highest variable."""
    later = uint64(min(row + 32, len(scopes) - 1))  # far ahead, since a step is cheap
    first = slot = cursor[scopes[row, 0], 0]
    highest = uint32(0)
    for axis in range(arity):
        prefetch(partner, cursor[scopes[later, axis], 0])
        variable = scopes[row, axis]
        following = cursor[variable, 0]
        if axis:
            partner[slot] = following
        cursor[variable, 0] = following + cursor[variable, 1]
        slot, highest = following, max(highest, variable)
    partner[slot] = first
    return first, highest


@kernel
def find_readers(
    block_slot: np.ndarray,
    coarse: np.ndarray,
    partner: np.ndarray,
    pairwise: bool,
    stamp: np.ndarray,
    reader_start: np.ndarray,
    readers: np.ndarray,
) -> None:
    """List the blocks that each block shares a factor with. `stamp` starts as -1."""
    count = 0
    for block in range(len(block_slot) - 1):
        low = high = uint32(0)  # the slots of the block that was found last
        for slot in range(block_slot[block], block_slot[block + 1]):
            member = partner[slot]
            while member != slot:
                if not low <= member < high:
                    other = coarse[member >> COARSE]
                    while block_slot[other + 1] <= member:
                        other += 1
                    low, high = block_slot[other], block_slot[other + 1]
                    readers[count] = other
                    count += stamp[other] != block
                    stamp[other] = block
                if pairwise:
                    break
                member = partner[member]
        reader_start[block + 1] = count


@kernel
def slot_positions(layout: Layout, positions: np.ndarray) -> None:
    """The position of the variable that each slot belongs to."""
    for chunk in range(len(layout.chunk_degree)):
        slot = layout.chunk_slot[chunk]
        for _ in range(layout.chunk_degree[chunk]):
            for position in range(layout.chunk_position[chunk], layout.chunk_position[chunk + 1]):
                positions[slot] = position
                slot += 1


def padded(size: int, dtype: np.dtype | type) -> np.ndarray:
    """Zeros, with room for a vector that starts at the last entry; aligned to a cache line."""
    itemsize = np.dtype(dtype).itemsize
    raw = np.zeros(size + MAX_LANES + 64 // itemsize, dtype)
    start = -raw.ctypes.data % 64 // itemsize
    return raw[start : start + size + MAX_LANES]
