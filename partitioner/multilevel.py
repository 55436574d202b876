"""Contract the graph, let METIS split the small one, and refine on the way back."""

import dataclasses
import operator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from partitioner import metis
from partitioner.contraction import coarsen, contract
from partitioner.graph import Graph, adjacency, from_adjacency
from partitioner.refinement import cut_weight, refine

_IMBALANCE = 1.03
# METIS gets a graph of at most this many vertices, or this many for each part.
_COARSE, _COARSE_PER_PART = 20_000, 300
_SMOOTHING = 6  # levels at which given parts are refined


@dataclasses.dataclass(frozen=True, eq=False)
class Partition:
    parts: np.ndarray  # (vertices,) int32, in the order of the rows or of graph.nodes
    cut: float  # the number, or the weight, of the edges between parts
    balance: float  # the heaviest part over the mean


def partition(
    graph: Any,
    parts: int,
    *,
    vertex_weights: ArrayLike | None = None,
    weighted: bool = False,
    seed: int = 0,
) -> Partition:
    """Split a SciPy adjacency matrix, a networkx graph or a `Graph` into parts of equal weight.

    Direction and self-loops are ignored. With `weighted`, the matrix entries or the edges'
    "weight" attributes weigh the cut; otherwise each edge counts once.
    """
    if not 1 <= operator.index(parts) <= 2**24:
        raise ValueError(f"the number of parts must be from 1 to 2^24, not {parts}")
    if not 0 <= operator.index(seed) < 2**31:
        raise ValueError(f"the seed must be from 0 to 2^31 - 1, not {seed}")
    matrix = None
    if not isinstance(graph, Graph):
        matrix = adjacency(graph, weighted)
        graph = from_adjacency(matrix, weighted, vertex_weights)
    assigned, loads, boundary = _split(graph, int(parts), int(seed))
    cut: float = cut_weight(graph, assigned, np.flatnonzero(boundary))
    if weighted and matrix is not None:
        edges = matrix.tocoo()
        cut = float(edges.data[assigned[edges.row] != assigned[edges.col]].sum() / 2)
    return Partition(assigned, cut, float(loads.max() / loads.mean()) if loads.any() else 1.0)


def improve(graph: Graph, parts: np.ndarray, count: int) -> np.ndarray:
    """Smooth ragged parts by refining at several scales. The first `count` vertices stay put."""
    found, everyone = _split(graph, count, 0, parts)[0], np.arange(graph.vertices)
    better = cut_weight(graph, found, everyone) < cut_weight(graph, parts, everyone)
    return found if better and (found[:count] == parts[:count]).all() else parts


def _split(
    graph: Graph, count: int, seed: int, start: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each vertex's part, each part's weight, and flags that cover the boundary."""
    total = int(graph.vertex_weights.sum())
    target = max(_COARSE, _COARSE_PER_PART * count)
    levels: list[tuple[Graph, np.ndarray]] = []
    while count > 1 and (graph.vertices > target if start is None else len(levels) < _SMOOTHING):
        # No cluster may grow far past its share, or the parts cannot be balanced.
        light = total if start is None else int(np.median(graph.vertex_weights)) * graph.vertices
        coarse, clusters = coarsen(graph, 4 * light // graph.vertices + 1)
        levels.append((graph, clusters))
        if start is not None:
            start, fine = np.empty(coarse.vertices, np.int32), start
            start[clusters] = fine
        shrunk, graph = coarse.vertices < 0.9 * graph.vertices, coarse
        if not shrunk:
            break

    parts = _metis(graph, count, seed) if start is None else start.copy()
    loads = np.bincount(parts, graph.vertex_weights, count).astype(np.int64)
    limit = max(int(_IMBALANCE * total / count), -(-total // count))
    boundary = np.ones(graph.vertices, bool)
    refine(graph, parts, loads, limit, boundary)
    while levels:
        graph, clusters = levels.pop()
        parts, boundary = parts.take(clusters), boundary.take(clusters)
        refine(graph, parts, loads, limit, boundary)
    return parts, loads, boundary


def _metis(graph: Graph, count: int, seed: int) -> np.ndarray:
    if count == 1:
        return np.zeros(graph.vertices, np.int32)
    if graph.vertices < 2 * count:
        return _deal(graph.vertex_weights, count)
    simple = contract(graph, np.arange(graph.vertices, dtype=np.uint32), graph.vertex_weights)
    if not len(simple.neighbours):
        return _deal(graph.vertex_weights, count)
    return np.asarray(metis.part_graph(simple, count, seed), np.int32)


def _deal(weights: np.ndarray, count: int) -> np.ndarray:
    """Heaviest first, back and forth over the parts: for graphs that METIS mishandles."""
    turn = np.arange(len(weights)) % (2 * count)
    parts = np.empty(len(weights), np.int32)
    parts[np.argsort(-weights, kind="stable")] = np.minimum(turn, 2 * count - 1 - turn)
    return parts
