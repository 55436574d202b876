"""A proof that sum-product has only one fixed point, so that where it starts cannot matter.

Measure the distance between two messages by the range of their log ratio. A factor whose log table
has the range R, once terms of single variables are removed, passes on at most tanh(R / 2) times the
summed distances of its inputs, and a variable at most their sum (Mooij and Kappen, 2007). Take two
fixed points, in units of their largest distance: all distances start at 1 or less, and that rule
tightens the bounds. If all fall below 1, the largest distance was zero.
"""

import numpy as np

from distbp.model.potentials import LogTable
from distbp.sharding.structure import Factors, Structure


class DistanceBounds:
    """The bounds for one shard, by slot. Those of ghosts come from their owners."""

    def __init__(self, structure: Structure) -> None:
        self._structure, self._positions = structure, structure.slot_positions()
        self._factors = [
            (structure.slots_of(factors), np.tanh(_interaction(factors) / 2))
            for factors in structure.factors
        ]
        self.bounds = np.ones(len(self._positions))

    def tighten(self) -> float:
        """Apply the rule once. Returns the sum of the new bounds that are still 1 or more."""
        bounds, own, incoming = self.bounds, self._structure.slots, np.zeros_like(self.bounds)
        for slots, strength in self._factors:
            incoming[slots] = strength * (bounds[slots].sum(axis=0) - bounds[slots])
        sent = (np.bincount(self._positions, incoming)[self._positions] - incoming)[:own]
        np.minimum(bounds[:own], sent, out=bounds[:own])
        return float(sent[bounds[:own] > 1 - 1e-9].sum())


def _interaction(factors: Factors) -> np.ndarray:
    """For each of the factors' rows, an upper bound on R."""
    spread = factors.ranges[1]
    if factors.kind is not LogTable:
        return spread
    tables, axes = factors.parameters[factors.rows], range(1, factors.arity + 1)
    for axis in axes:
        tables -= tables.mean(axis=tuple(other for other in axes if other != axis), keepdims=True)
    return np.minimum(spread, np.ptp(tables, axis=tuple(axes)))
