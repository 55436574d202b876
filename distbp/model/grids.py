"""The edges of grids."""

import itertools
import numbers

import numpy as np
from numpy.typing import ArrayLike

from distbp.errors import InputError
from distbp.model.arrays import integers, real, with_mask

_SPANS = {0: slice(None), 1: slice(None, -1), -1: slice(1, None)}  # of the cells with such a step


def grid_edges(
    variables: ArrayLike, neighbours: int | None = None, mask: ArrayLike | None = None
) -> np.ndarray:
    """Return the pairs of neighbours in a grid.

    Parameters
    ----------
    variables : array_like of int
        The ids, in the shape of the grid.
    neighbours : int, optional
        4 or 8 in two dimensions, and 6, 18 or 26 in three. The default is the fewest.
    mask : array_like of bool, optional
        Only the cells where it is true are joined. A cell that is itself masked, here or in
        `variables`, is left out too.

    Returns
    -------
    ndarray, shape (edges, 2)
        The pairs along axis 0, then along axis 1 and so on, each in C order. Diagonals come last.

    Raises
    ------
    InputError
        If the mask has another shape, or no cell has that number of neighbours.
    """
    given, absent = with_mask(variables, "a grid's variables")
    ids = integers(given, "a grid's variables")
    inside = None if absent is None else ~absent
    if mask is not None:
        chosen, unknown = with_mask(mask, "the mask")
        if chosen.shape != ids.shape:
            raise InputError(f"the mask has the shape {chosen.shape}, the grid {ids.shape}")
        if chosen.dtype != bool or unknown is not None:
            chosen = np.abs(real(mask, "the mask", missing=0)) > 0  # NaN is left out too
        inside = chosen if inside is None else inside & chosen
    firsts, seconds = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
    for step in _steps(ids.ndim, neighbours):
        here, there = (tuple(_SPANS[sign * move] for move in step) for sign in (1, -1))
        kept = ... if inside is None else inside[here] & inside[there]
        firsts.append(ids[here][kept])
        seconds.append(ids[there][kept])
    edges = np.empty((sum(map(np.size, firsts)), 2), np.int64)
    np.concatenate(firsts, axis=None, out=edges[:, 0])
    np.concatenate(seconds, axis=None, out=edges[:, 1])
    return edges


def _steps(dimensions: int, neighbours: int | None) -> list[list[int]]:
    """Return one of each pair of opposite steps, those along fewer axes first."""
    if not isinstance(neighbours, numbers.Real | None):
        raise InputError(f"neighbours must be a number, not {neighbours!r}")
    steps: list[list[int]] = []
    counts = []
    for moved in range(1, dimensions + 1):
        for axes in itertools.combinations(range(dimensions), moved):
            for signs in itertools.product((1, -1), repeat=moved - 1):
                moves = dict(zip(axes, (1, *signs), strict=True))
                steps.append([moves.get(axis, 0) for axis in range(dimensions)])
        counts.append(2 * len(steps))
        # Past six dimensions, the steps are too many to list.
        if neighbours in (None, counts[-1]) or counts[-1] > 1000:
            break
    if neighbours in (None, *counts):
        return steps
    listed = " or ".join(map(str, counts))
    raise InputError(f"a cell in {dimensions} dimensions has {listed} neighbours, not {neighbours}")
