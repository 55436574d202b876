"""The search for a good elimination order. A clique's size is the product of its vertices'."""

import itertools
import math

import numpy as np

from distbp.methods.exact import greedy
from distbp.methods.exact.trees import CliqueTree, Graph, clique_tree
from partitioner.traversal import breadth_first

ORDERS = ("auto", *greedy.RULES, "sweep")
_STEP = 16  # a step of the search takes as long as this many clique entries
# Times the limit. Restarts would have to take 12 binary variables off the widest clique, so they
# are not tried.
_HOPELESS = 2.0**12
_MOST_STEPS = 100_000_000  # as long as six passes over the tables of the default memory limit
# Vertices in the first part of a graph that is tried alone. That many of a binary grid have cliques
# of about 2^40 entries, which is the default limit times _HOPELESS.
_SAMPLE = 1500


def total_size(tree: CliqueTree, log_sizes: np.ndarray) -> float:
    return float(np.exp(np.minimum(np.add(*tree.sums(log_sizes)), 600)).sum())


def sweep(graph: Graph) -> np.ndarray:
    """A breadth-first search from a far corner, reversed: perfect on trees, good on grids."""
    found = breadth_first(*graph)
    corners = found.order[np.flatnonzero(np.diff(found.component, append=len(found.order)))]
    return breadth_first(*graph, roots=corners).order[::-1].astype(np.int64)


def search(
    graph: Graph, log_sizes: np.ndarray, rule: str, late: np.ndarray, limit: float, seed: int
) -> tuple[CliqueTree | None, float]:
    """The smallest tree found and its size; the `late` vertices go last.

    Restarts go on while they take less time than they could save, or may yet get below `limit`.
    If all orders lie far past it there is no tree, and the size is a lower bound for those tried.
    """
    ceiling = min(limit * _HOPELESS, 2.0**200)
    best: CliqueTree | np.ndarray | None = None
    size, steps, count = ceiling, 0, len(log_sizes)
    if rule in ("auto", "sweep"):
        order = sweep(graph)
        order = np.concatenate((order[~late[order]], order[late[order]]))
        tree = clique_tree(graph, order, int(late.sum()), math.log2(ceiling))
        if tree is not None and (found := total_size(tree, log_sizes)) < size:
            best, size = tree, found
        if rule == "sweep" or size <= _STEP * 8 * (count + len(graph[1])):
            return (best, size) if isinstance(best, CliqueTree) else (None, size)
        if isinstance(best, CliqueTree) and _without_fill(graph, best):
            return best, size
    random = np.random.default_rng(seed)
    rules = greedy.RULES if rule == "auto" else (rule,)
    if rule == "auto" and not np.ptp(log_sizes):
        rules = ("min-fill", "min-fill", "min-degree")
    for attempt, name in enumerate(itertools.cycle(rules)):
        spread = 1e-9 if attempt < 2 else random.choice([1e-3, 0.1, 0.5])
        noise = 1 + spread * random.random(count)
        order, found, taken = greedy.eliminate(graph, log_sizes, name, noise, late, size)  # type: ignore[assignment]
        steps += taken + 2000
        if order is not None:
            best, size = order, found
        worth = size / 3 if size <= limit else limit * limit / size
        if best is None or steps > min(worth / _STEP, _MOST_STEPS):
            break
    if isinstance(best, np.ndarray):
        return clique_tree(graph, best, int(late.sum())), size
    return best, size


def _without_fill(graph: Graph, tree: CliqueTree) -> bool:
    """Whether the tree joins no more pairs than the graph lists. Repeated edges can mislead it."""
    inside, outside = np.diff(tree.residual_start), np.diff(tree.separator_start)
    if inside @ (2 * outside + inside - 1) > len(graph[1]):
        return False
    rows = np.arange(len(tree.order)).repeat(np.diff(graph[0]))
    return bool(inside @ (2 * outside + inside - 1) == len(np.unique(rows << 32 | graph[1])))


def part_is_too_large(graph: Graph, log_sizes: np.ndarray, limit: float) -> bool:
    """Whether some ball of the graph alone lies far past the limit: a quick refusal."""
    count, size = len(log_sizes), _SAMPLE
    if 2 * size > count or len(graph[1]) < 2 * count:
        return False
    starts, neighbours = graph
    reached = breadth_first(*graph, roots=np.array([count // 2 + math.isqrt(count) // 2])).order
    ranks, widths = np.full(count, count, np.int32), np.diff(starts)
    while 2 * size <= count:
        ranks[reached[:size]], degrees = np.arange(size), widths[reached[:size]].astype(np.int64)
        ends = np.cumsum(degrees)
        entries = np.arange(ends[-1]) + (starts[reached[:size]] - ends + degrees).repeat(degrees)
        others = ranks[neighbours[entries]]
        kept = np.concatenate(([0], np.cumsum(others < size)))
        ball = kept[np.append(0, ends)].astype(np.uint32), others[others < size].astype(np.uint32)
        sizes, none = log_sizes[reached[:size]], np.zeros(size, bool)
        if clique_tree(ball, sweep(ball), widest=math.log(limit) / sizes.mean()) is None:
            rule = ("min-degree", np.ones(size), none, limit * _HOPELESS)
            if greedy.eliminate(ball, sizes, *rule)[0] is None:
                return True
        size *= 4
    return False
