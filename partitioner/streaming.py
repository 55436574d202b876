"""Partitioning a graph that is read one batch of edges at a time.

A few passes merge each vertex with its neighbour of lowest hash, whatever the order of ids and
edges. The small graph that is left gets partitioned, and the band along its cut is then refined at
full resolution. Memory is a few numbers for each vertex, and none for each edge.
"""

from collections.abc import Callable, Iterable

import numpy as np

from distbp.jit import inline, kernel, uint32
from partitioner.contraction import contract
from partitioner.graph import Graph
from partitioner.multilevel import improve, partition

# Each call starts a pass: pairs of uint32 edges (edges, 2) and the work that each gives its ends.
Edges = Callable[[], Iterable[tuple[np.ndarray, int]]]

# These two bound the memory. An edge takes 8 bytes as a pair, 8 in the rows and 16 once merged:
# under 1 GB for all that are held, which allows 100 neighbours for each coarse vertex.
COARSE = 600_000  # vertices that are partitioned in memory
_HELD = 30_000_000
_CLUSTER = 64  # the most vertices that merge at once, so that a hub's cluster stays light


def partition_stream(count: int, edges: Edges, parts: int, seed: int = 0) -> np.ndarray:
    """Return the part of each of `count` vertices, as uint16."""
    labels, size, crossing = np.arange(count, dtype=np.uint32), count, 0
    while size > COARSE:
        lowest = np.arange(size, dtype=np.uint32)
        crossing = sum(_hook(pairs, labels, seed + size, lowest) for pairs, _ in edges())
        before = size
        size = _relabel(lowest, np.empty_like(lowest), np.zeros(size, np.uint8), labels)
        del lowest
        if size > 0.9 * before:  # too little for another pass over all edges
            break
    weights = np.zeros(size, np.int64)
    _count(labels, weights)
    # `crossing` was counted before the last merge, which is taken to leave a third of those edges.
    coarse = _gather(edges, labels, weights, stride=1 + crossing // (3 * _HELD))
    found = partition(coarse, parts, seed=seed).parts
    rows = np.arange(size).repeat(np.diff(coarse.starts))
    boundary = np.zeros(size, bool)
    boundary[rows[found[rows] != found[coarse.neighbours]]] = True
    assigned = _take(found.astype(np.uint16), labels)
    if size == count or weights[boundary].sum() > _HELD:
        return assigned
    band = np.flatnonzero(_take(boundary, labels))
    labels[:] = assigned  # outside the band, each part is one heavy vertex
    labels[band] = parts + np.arange(len(band))
    weights = np.zeros(parts + len(band), np.int64)
    _count(labels, weights)
    start = np.append(np.arange(parts), assigned[band]).astype(np.int32)
    assigned[band] = improve(_gather(edges, labels, weights, 1), start, parts)[parts:]
    return assigned


def _take(values: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return values[labels], 2^22 at a time, since NumPy first widens all indices to 8 bytes."""
    return np.concatenate(
        [values[slab] for slab in np.array_split(labels, 1 + (len(labels) >> 22))]
    )


def _gather(edges: Edges, labels: np.ndarray, weights: np.ndarray, stride: int) -> Graph:
    """Return the labels' graph, from every `stride`-th edge between them; add work to `weights`."""
    kept = [np.empty((0, 2), np.uint32)]
    for pairs, work in edges():
        out = np.empty(pairs.shape, np.uint32)
        kept.append(out[: _cross(pairs, labels, work, weights, out) : stride].copy())
    starts = np.zeros(len(weights) + 2, np.uint32)
    for pairs in kept:
        _count(pairs.ravel(), starts[2:])
    neighbours = np.empty(np.cumsum(starts, out=starts)[-1], np.uint32)
    while kept:
        _link(kept.pop(), starts[1:], neighbours)
    graph = Graph(starts[:-1], neighbours, np.empty(0, np.uint32), weights)
    return contract(graph, np.arange(len(weights), dtype=np.uint32), weights)


@inline
def _hash(vertex: int, salt: int) -> int:
    """Return a one-to-one hash, so that following the lowest neighbour never leads in a cycle."""
    mixed = uint32(uint32(vertex + salt) * 0x7FEB352D)
    mixed = uint32((mixed ^ (mixed >> 15)) * 0x6C8E9CF5)
    return mixed ^ (mixed >> 16)


@kernel
def _hook(pairs: np.ndarray, labels: np.ndarray, salt: int, lowest: np.ndarray) -> int:
    """Point each label at its neighbour of lowest hash, and count the edges between labels."""
    crossing = 0
    for row in range(len(pairs)):
        a, b = labels[pairs[row, 0]], labels[pairs[row, 1]]
        if a != b:
            lowest[a] = b if _hash(b, salt) < _hash(lowest[a], salt) else lowest[a]
            lowest[b] = a if _hash(a, salt) < _hash(lowest[b], salt) else lowest[b]
            crossing += 1
    return crossing


@kernel
def _relabel(
    lowest: np.ndarray, current: np.ndarray, members: np.ndarray, labels: np.ndarray
) -> int:
    """Merge labels that lead to one root into clusters, and return the number of those."""
    for vertex in range(len(lowest)):
        while lowest[lowest[vertex]] != lowest[vertex]:
            lowest[vertex] = lowest[lowest[vertex]]
    count = 0
    for vertex in range(len(lowest)):
        root = lowest[vertex]
        if members[root] == 0:
            current[root], count = count, count + 1
        members[root], lowest[vertex] = (members[root] + 1) % _CLUSTER, current[root]
    for vertex in range(len(labels)):
        labels[vertex] = lowest[labels[vertex]]
    return count


@kernel
def _count(labels: np.ndarray, counts: np.ndarray) -> None:
    for label in labels:
        counts[label] += 1


@kernel
def _cross(
    pairs: np.ndarray, labels: np.ndarray, work: int, weights: np.ndarray, out: np.ndarray
) -> int:
    count = 0
    for row in range(len(pairs)):
        a, b = labels[pairs[row, 0]], labels[pairs[row, 1]]
        weights[a] += work
        weights[b] += work
        out[count, 0], out[count, 1] = a, b
        count += a != b
    return count


@kernel
def _link(pairs: np.ndarray, cursor: np.ndarray, neighbours: np.ndarray) -> None:
    for row in range(len(pairs)):
        for end in range(2):
            neighbours[cursor[pairs[row, end]]] = pairs[row, 1 - end]
            cursor[pairs[row, end]] += 1
