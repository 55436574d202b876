"""Greedy elimination. Each vertex's fill is kept up to date as edges come and vertices go."""

import math
from typing import NamedTuple

import numpy as np

from distbp.jit import inline, int64, kernel, uint64
from distbp.methods.exact.trees import Graph

RULES = ("min-fill", "weighted-min-fill", "min-degree")
_DONE, _TOO_COSTLY, _FULL = range(3)
_EDGES, _HEAP, _STEPS = range(3)  # what `counts` holds


class _Game(NamedTuple):
    by_fill: bool
    weight: np.ndarray  # a missing edge counts as the product of its ends' weights
    log_size: np.ndarray
    noise: np.ndarray  # on each vertex's score
    around: np.ndarray  # the sum of the neighbours' weights
    fill: np.ndarray
    clique: np.ndarray  # the sum of log_size over a vertex and its neighbours
    key: np.ndarray
    degree: np.ndarray  # -1 once eliminated
    covered: np.ndarray  # the largest separator that it has been part of
    head: np.ndarray  # of its list of neighbours
    heap: np.ndarray
    place: np.ndarray  # in the heap, or -1
    listed: np.ndarray
    links: np.ndarray  # (2 edges, 2): a neighbour, and the list's next entry
    edges: np.ndarray  # a hash table
    counts: np.ndarray


def eliminate(
    graph: Graph,
    log_sizes: np.ndarray,
    rule: str,
    noise: np.ndarray,
    late: np.ndarray,
    limit: float,
) -> tuple[np.ndarray | None, float, int]:
    """An order with the vertices flagged `late` last, the total size of its cliques, and the steps
    that it took. No order is returned once the size passes `limit`.
    """
    count, room = len(log_sizes), 2 * len(graph[1]) + 1024
    weights = np.exp(log_sizes) if rule == "weighted-min-fill" else np.ones(count)
    while True:
        floats, whole = np.zeros((4, count)), np.zeros((6, count), np.int64)
        floats[2], whole[2], whole[4] = log_sizes, -1, -1
        tables = np.empty((2 * room, 2), np.int32), np.zeros(2 << room.bit_length(), np.uint64)
        game = _Game(
            rule != "min-degree",
            weights,
            log_sizes,
            noise,
            *floats,
            *whole,
            *tables,
            np.zeros(3, np.int64),
        )  # type: ignore[call-arg]
        order = np.empty(count, np.int64)
        outcome, total = _play(game, *graph, late, limit, order)
        if outcome != _FULL:
            return order if outcome == _DONE else None, total, int(game.counts[_STEPS])
        room *= 4


@inline
def _cell(game: _Game, a: int, b: int) -> tuple[int, int]:
    """Where the edge is in the hash table, or would be; and its code."""
    code, mask = uint64(min(a, b)) << uint64(32) | uint64(max(a, b)), uint64(len(game.edges) - 1)
    at = code * uint64(0x9E3779B97F4A7C15) >> uint64(32) & mask
    while game.edges[at] != 0 and game.edges[at] != code:
        at = at + uint64(1) & mask
    return at, code


@inline
def _sift(game: _Game, vertex: int, at: int) -> None:
    key = game.key[vertex]
    while at > 0 and game.key[game.heap[(at - 1) >> 1]] > key:
        game.heap[at] = game.heap[(at - 1) >> 1]
        game.place[game.heap[at]], at = at, (at - 1) >> 1
    while 2 * at + 1 < game.counts[_HEAP]:
        child = 2 * at + 1
        if child + 1 < game.counts[_HEAP]:
            child += game.key[game.heap[child + 1]] < game.key[game.heap[child]]
        if game.key[game.heap[child]] >= key:
            break
        game.heap[at] = game.heap[child]
        game.place[game.heap[at]], at = at, child
    game.heap[at], game.place[vertex] = vertex, at


@inline
def _rescore(game: _Game, vertex: int) -> None:
    if game.place[vertex] >= 0:
        score = game.fill[vertex] if game.by_fill else game.degree[vertex]
        game.key[vertex] = (score + game.clique[vertex] / 1024) * game.noise[vertex]
        _sift(game, vertex, game.place[vertex])


@inline
def _living(game: _Game, entry: int) -> int:
    """The first entry of a list, from this one on, whose neighbour is not eliminated."""
    while entry >= 0 and game.degree[game.links[entry, 0]] < 0:
        entry = int64(game.links[entry, 1])
    return entry


@inline
def _connect(game: _Game, a: int, b: int) -> None:
    at, code = _cell(game, a, b)
    game.counts[_STEPS] += 1
    if game.edges[at] == code:
        return
    common = 0.0
    if game.by_fill:
        few, many = (a, b) if game.degree[a] < game.degree[b] else (b, a)
        entry = game.head[few] = _living(game, game.head[few])
        game.counts[_STEPS] += game.degree[few]
        while entry >= 0:
            third = int64(game.links[entry, 0])
            if game.edges[_cell(game, third, many)[0]] != 0:
                common += game.weight[third]
                game.fill[third] -= game.weight[a] * game.weight[b]
                _rescore(game, third)
            following = _living(game, int64(game.links[entry, 1]))
            game.links[entry, 1], entry = following, following
    game.edges[at] = code
    for end in range(2):
        vertex, other = (b, a) if end else (a, b)
        game.fill[vertex] += game.weight[other] * (game.around[vertex] - common)
        game.around[vertex] += game.weight[other]
        game.clique[vertex] += game.log_size[other]
        game.degree[vertex] += 1
        entry = 2 * game.counts[_EDGES] + end
        game.links[entry, 0], game.links[entry, 1] = other, game.head[vertex]
        game.head[vertex] = entry
    game.counts[_EDGES] += 1


@kernel
def _play(
    game: _Game,
    starts: np.ndarray,
    neighbours: np.ndarray,
    late: np.ndarray,
    limit: float,
    order: np.ndarray,
) -> tuple[int, float]:
    for vertex in range(len(order)):
        for entry in range(starts[vertex], starts[vertex + 1]):
            if neighbours[entry] < vertex:
                _connect(game, vertex, int64(neighbours[entry]))
    total, done = 0.0, 0
    for turn in range(2):
        for vertex in range(len(order)):
            if late[vertex] == turn:
                game.place[vertex] = game.counts[_HEAP]
                game.counts[_HEAP] += 1
                _rescore(game, vertex)
        while game.counts[_HEAP]:
            vertex = game.heap[0]
            game.counts[_HEAP] -= 1
            _sift(game, game.heap[game.counts[_HEAP]], 0)
            order[done], game.place[vertex], degree = vertex, -1, game.degree[vertex]
            done += 1
            if game.covered[vertex] <= degree:  # otherwise its clique is not maximal
                total += math.exp(game.clique[vertex])
            if total > limit:
                return _TOO_COSTLY, total
            if 2 * game.counts[_EDGES] + degree * degree > len(game.links):
                return _FULL, total
            entry = game.head[vertex]
            for at in range(degree):
                entry = _living(game, entry)
                game.listed[at], entry = game.links[entry, 0], int64(game.links[entry, 1])
            for at in range(0 if game.by_fill and game.fill[vertex] < 0.5 else degree):
                for earlier in range(at):
                    _connect(game, game.listed[at], game.listed[earlier])
            game.degree[vertex] = -1
            game.counts[_STEPS] += 4 * degree + 8
            for other in game.listed[:degree]:
                game.around[other] -= game.weight[vertex]
                strangers = game.around[other] - (game.around[vertex] - game.weight[other])
                game.fill[other] -= game.weight[vertex] * strangers
                game.clique[other] -= game.log_size[vertex]
                game.degree[other] -= 1
                game.covered[other] = max(game.covered[other], degree)
                _rescore(game, other)
    return _DONE, total
