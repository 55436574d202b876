"""Merging a new decoding into the best one so far, region by region.

The variables at which two assignments differ fall into connected regions. No factor joins two of
them, so each region can take the better side by itself, and the result is as good as either.
"""

import math

import numpy as np

from distbp.jit import inline, int64, kernel, uint64
from distbp.kernels import simd
from distbp.kernels.algebra import Algebra, width_of
from distbp.kernels.factors import log_row
from distbp.kernels.layout import Layout
from distbp.kernels.trws import LATER, TrwsState
from partitioner.traversal import unite


@inline
def _count(gain: tuple[float, float], term: float, sign: float) -> tuple[float, float]:
    """A gain is (zeros avoided, the finite log value won), compared in that order."""
    return (gain[0], gain[1] + sign * term) if term > -math.inf else (gain[0] - sign, gain[1])


@kernel
def weigh(
    algebra: Algebra,
    layout: Layout,
    state: TrwsState,
    chunks: int,
    best: np.ndarray,
    parent: np.ndarray,
    gains: np.ndarray,
) -> None:
    """Link the regions in `parent`, each node to a later one, and note each variable's gain.

    The last node gathers the regions that go on in another shard; at first, with `best` all -1,
    that is everything.
    """
    outside, new = len(parent) - 1, state.states
    for chunk in range(chunks):
        first, states = int64(layout.chunk_position[chunk]), int64(layout.chunk_states[chunk])
        count = int64(layout.chunk_position[chunk + 1]) - first
        for lane in range(count):
            here = uint64(first + lane)
            if new[here] == best[here]:
                continue
            known, width = best[here] >= 0, width_of(algebra, states)
            unary = state.unary_start[chunk] + lane * width
            gain = _count((0.0, 0.0), state.unary[uint64(unary + new[here])], 1.0)
            if known:
                gain = _count(gain, state.unary[uint64(unary + best[here])], -1.0)
            else:
                parent[here] = outside
            for j in range(layout.chunk_degree[chunk]):
                slot = uint64(layout.chunk_slot[chunk] + lane + j * count)
                there = state.others[slot]
                differs = new[there] != best[there]
                if differs and known and (there < here or there >= outside):
                    unite(parent, int64(here), min(int64(there), outside))
                if differs and state.roles[slot] & LATER:
                    continue  # the other end counts this edge
                row = log_row(algebra, state, slot, new[there], states, new[here])
                gain = _count(gain, simd.lane(row, 0), 1.0)
                if known:
                    row = log_row(algebra, state, slot, best[there], states, best[here])
                    gain = _count(gain, simd.lane(row, 0), -1.0)
            gains[here, 0], gains[here, 1] = gain


@kernel
def settle(
    state: TrwsState,
    best: np.ndarray,
    parent: np.ndarray,
    gains: np.ndarray,
    shared: np.ndarray,
    totals: np.ndarray,
) -> int:
    """Take the local regions that gain, and list in `shared` the variables of those that go on in
    another shard. Returns the length of that list.

    Adds the gains of the two kinds of region to `totals`, (fragments, 4).
    """
    outside, listed, new = len(parent) - 1, 0, state.states
    for node in range(outside):
        if new[node] == best[node] or parent[node] == node:
            continue
        for term in range(2):
            if parent[node] == outside:
                totals[state.fragment[node], 2 + term] += gains[node, term]
            else:
                gains[parent[node], term] += gains[node, term]
    for node in range(outside - 1, -1, -1):
        if new[node] == best[node]:
            continue
        root = parent[node] = parent[uint64(parent[node])]
        if root == outside:
            shared[listed], listed = node, listed + 1
        elif gains[root, 0] > 0 or (gains[root, 0] == 0 and gains[root, 1] >= 0):
            best[node] = new[node]
            for term in range(2 if root == node else 0):
                totals[state.fragment[node], term] += gains[root, term]
    return listed
