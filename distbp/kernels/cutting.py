"""Passes over scopes that cut a graph into shards and link its variables.

The variables of a factor form a ring: each is linked to the next in the scope.
"""

import numpy as np

from distbp.jit import inline, kernel, uint32, uint64


@kernel
def count_scopes(scopes: np.ndarray, weight: int, counts: np.ndarray) -> None:
    """Add `weight` to a variable's count for every factor that it is in."""
    for variable in scopes.flat:
        counts[variable] += weight


@kernel
def link_rings(scopes: np.ndarray, cursor: np.ndarray, neighbours: np.ndarray) -> None:
    """Append to each variable's row, at its `cursor`, the next variable of each ring."""
    factors, arity = scopes.shape
    for row in range(factors):
        variable = scopes[row, arity - 1]
        for axis in range(arity):
            neighbours[cursor[variable]] = scopes[row, axis]
            cursor[variable] += 1
            variable = scopes[row, axis]


@kernel
def rank_in_part(parts: np.ndarray, sizes: np.ndarray, ranks: np.ndarray) -> None:
    for variable in range(len(parts)):
        ranks[variable] = sizes[parts[variable]]
        sizes[parts[variable]] += 1


@kernel
def route_rows(scopes: np.ndarray, parts: np.ndarray, cursor: np.ndarray, rows: np.ndarray) -> None:
    """List each factor at the `cursor` of every part it touches. With empty `rows`, only count."""
    if scopes.shape[1] == 2:  # as a constant, the arity lets the short loops unroll
        _route_rows(scopes, 2, parts, cursor, rows)
    else:
        _route_rows(scopes, scopes.shape[1], parts, cursor, rows)


@inline
def _route_rows(
    scopes: np.ndarray, arity: int, parts: np.ndarray, cursor: np.ndarray, rows: np.ndarray
) -> None:
    for row in range(len(scopes)):
        for axis in range(arity):
            part = uint32(parts[scopes[row, axis]])
            new = True
            for earlier in range(axis):
                new &= parts[scopes[row, earlier]] != part
            if new:
                if len(rows):
                    rows[uint64(cursor[part])] = row
                cursor[part] += 1


@kernel
def localise(
    scopes: np.ndarray,
    rows: np.ndarray,
    parts: np.ndarray,
    ranks: np.ndarray,
    part: int,
    first_ghost: int,
    local: np.ndarray,
    ghosts: np.ndarray,
) -> int:
    """Renumber the scopes `rows` for one part; each mention of an outsider becomes a new ghost.

    Lists the variables that the ghosts stand for, and returns how many there are.
    """
    count = 0
    for at in range(len(rows)):
        for axis in range(scopes.shape[1]):
            variable = scopes[rows[at], axis]
            if parts[variable] == part:
                local[at, axis] = ranks[variable]
            else:
                local[at, axis] = first_ghost + count
                ghosts[count] = variable
                count += 1
    return count


@kernel
def take_turns(
    order: np.ndarray, starts: np.ndarray, neighbours: np.ndarray, turns: np.ndarray
) -> None:
    """Give each vertex the first turn after all its earlier neighbours. `turns` starts as -1."""
    for vertex in order:
        latest = -1
        for entry in range(starts[vertex], starts[vertex + 1]):
            latest = max(latest, turns[neighbours[entry]])
        turns[vertex] = latest + 1
