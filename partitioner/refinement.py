"""Improving a partition by moving single vertices across its boundary."""

import numpy as np

from distbp.jit import int64, kernel
from partitioner.contraction import edge_weight
from partitioner.graph import Graph

_PASSES = 8


def refine(
    graph: Graph, parts: np.ndarray, loads: np.ndarray, limit: int, boundary: np.ndarray
) -> None:
    """Change `parts` and `loads` in place, keeping each load within `limit` where it can.

    `boundary` flags at least the vertices with a neighbour in another part, and stays that way.
    """
    gains, touched = np.zeros(len(loads), np.int64), np.empty(len(loads), np.uint32)
    for _ in range(_PASSES):
        candidates = np.flatnonzero(boundary)
        saved = _move(graph, parts, loads, limit, boundary, candidates, gains, touched)
        if saved == 0:
            break


@kernel
def _move(
    graph: Graph,
    parts: np.ndarray,
    loads: np.ndarray,
    limit: int,
    boundary: np.ndarray,
    candidates: np.ndarray,
    ties: np.ndarray,
    touched: np.ndarray,
) -> int:
    """Take each move that does not raise the cut: level moves open the way to better ones."""
    saved = 0
    for vertex in candidates:
        home, weight, count = parts[vertex], graph.vertex_weights[vertex], 0
        for entry in range(graph.starts[vertex], graph.starts[vertex + 1]):
            if graph.neighbours[entry] != vertex:
                part = parts[graph.neighbours[entry]]
                if ties[part] == 0:
                    touched[count] = part
                    count += 1
                ties[part] += edge_weight(graph, entry)
        boundary[vertex] = count > (ties[home] > 0)
        held, best, best_ties = ties[home], -1, 0
        for at in range(count):
            part = touched[at]
            if part != home and loads[part] + weight <= limit and ties[part] > best_ties:
                best, best_ties = int64(part), ties[part]
            ties[part] = 0
        if best < 0 or loads[home] == weight or (best_ties < held and loads[home] <= limit):
            continue
        parts[vertex] = best
        loads[home] -= weight
        loads[best] += weight
        saved += abs(best_ties - held)
        for entry in range(graph.starts[vertex], graph.starts[vertex + 1]):
            boundary[graph.neighbours[entry]] = True
    return saved


@kernel
def cut_weight(graph: Graph, parts: np.ndarray, vertices: np.ndarray) -> int:
    """The weight of the cut edges, given all `vertices` that have any."""
    twice = 0
    for vertex in vertices:
        for entry in range(graph.starts[vertex], graph.starts[vertex + 1]):
            if parts[graph.neighbours[entry]] != parts[vertex]:
                twice += edge_weight(graph, entry)
    return twice // 2
