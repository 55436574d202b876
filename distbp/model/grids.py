"""The edges of grids."""

import numpy as np
from numpy.typing import ArrayLike

from distbp.model.graph import integers


def grid_edges(variables: ArrayLike) -> np.ndarray:
    """(edges, 2): the neighbours along axis 0, then along axis 1 and so on, each in C order."""
    ids = integers(variables, "a grid's variables")
    before = [(slice(None),) * axis for axis in range(ids.ndim)]
    pairs = [(ids[(*axes, slice(-1))], ids[(*axes, slice(1, None))]) for axes in before]
    edges = np.empty((sum(first.size for first, _ in pairs), 2), np.int64)
    start = 0
    for first, second in pairs:
        stop = start + first.size
        np.stack((first, second), axis=-1, out=edges[start:stop].reshape(*first.shape, 2))
        start = stop
    return edges
