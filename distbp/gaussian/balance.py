"""What the weights of a matrix's rows say about it."""

import functools
import math
from typing import Any

import numpy as np

from partitioner.jit import int64, kernel, uint64
from partitioner.traversal import root_of, sort_by, unite

_STIFF = 1000  # a row with this many times the coupling of the light ones has a stiff link


class Balance:
    def __init__(self, matrix: Any) -> None:
        self._matrix, (self._diagonal, self._coupling) = matrix, np.empty((2, matrix.shape[0]))
        rows = (matrix.indptr, matrix.indices, matrix.data)
        self._weakest = _weigh(*rows, self._diagonal, self._coupling)

    def dominant(self) -> bool:
        """Definite at a glance: no row outweighs its diagonal, and each component has slack."""
        shares, matrix = self._coupling / self._diagonal, self._matrix
        if shares.max(initial=0) > 1 + 1e-14:
            return False
        slack, parent = shares < 1 - 1e-12, np.arange(len(shares) + 1, dtype=np.uint32)
        rows = (matrix.indptr, matrix.indices, matrix.data)
        return bool(slack.all() or _all_reach(*rows, slack, parent))

    def light_share(self, side: np.ndarray) -> float:
        """The share of a right side's norm that is left once heavy rows count as light ones.

        Across a stiff link, a residual that is small beside the whole norm can hide a large error.
        """
        if self._coupling.max() <= (limit := _STIFF * self._light):
            return 1.0
        side = side / np.abs(side).max()
        light = side * np.minimum(limit / 100 / self._diagonal, 1)
        return max(float(np.linalg.norm(light) / np.linalg.norm(side)), 1e-100)

    @functools.cached_property
    def _light(self) -> float:
        """The coupling of the light rows or, if less, the weakest hold on a stiff cluster."""
        if self._coupling.max() <= _STIFF * self._weakest:
            return math.inf
        sample = self._coupling[:: 1 + len(self._coupling) // 9973]
        light = np.quantile(sample[sample > 0], 0.1) if sample.any() else math.inf
        links = self._matrix.tocoo()
        upper = (links.row < links.col) & (links.data != 0)
        weights = np.abs(links.data[upper])
        falling = (1024 - np.frexp(weights)[1]).astype(np.uint32)
        edges = sort_by(falling, links.row[upper], links.col[upper], weights)
        slack = np.maximum(self._diagonal - self._coupling, 0)
        parent = np.arange(len(slack), dtype=np.uint32)
        return float(min(light, _weakest_hold(*edges, self._diagonal.copy(), slack, parent)))


@kernel
def _weigh(
    starts: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
    diagonal: np.ndarray,
    coupling: np.ndarray,
) -> float:
    """Each row's diagonal entry, and the summed sizes of its others. Returns the weakest link."""
    weakest = math.inf
    for row in range(len(diagonal)):
        own = others = 0.0
        for entry in range(starts[row], starts[row + 1]):
            value, on = values[uint64(entry)], columns[uint64(entry)] == row
            own, others = own + value * on, others + abs(value) * (not on)
            weakest = min(weakest, math.inf if on or value == 0 else abs(value))
        diagonal[row], coupling[row] = own, others
    return weakest


@kernel
def _weakest_hold(
    rows: np.ndarray,
    columns: np.ndarray,
    weights: np.ndarray,
    heaviest: np.ndarray,
    slack: np.ndarray,
    parent: np.ndarray,
) -> float:
    """Merge clusters along falling weights. Two are held together by the link and their slack."""
    weakest = math.inf
    for link in range(len(weights)):
        a, b = root_of(parent, int64(rows[link])), root_of(parent, int64(columns[link]))
        if a == b:
            continue
        hold = weights[link] + min(slack[a], slack[b])
        if _STIFF * hold < min(heaviest[a], heaviest[b]):
            weakest = min(weakest, hold)
        unite(parent, a, b)
        heaviest[max(a, b)], slack[max(a, b)] = max(heaviest[a], heaviest[b]), slack[a] + slack[b]
    return weakest


@kernel
def _all_reach(
    starts: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
    marked: np.ndarray,
    parent: np.ndarray,
) -> bool:
    """Whether non-zero entries lead from each row to a marked one, which joins the last node."""
    for row in range(len(marked)):
        if marked[row]:
            unite(parent, row, len(marked))
        for entry in range(starts[row], starts[row + 1]):
            if columns[uint64(entry)] < row and values[uint64(entry)] != 0:
                unite(parent, row, int64(columns[uint64(entry)]))
    roots = 0
    for row in range(len(marked)):
        roots += parent[row] == row
    return roots == 0
