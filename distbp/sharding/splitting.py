"""Which shard owns each variable."""

from collections.abc import Sequence

import numpy as np

import partitioner
from distbp.kernels import cutting
from distbp.model.components import rings
from distbp.model.groups import FactorGroup
from partitioner.traversal import breadth_first

# Runs of ids make good shards if they cut less than this share of the work. Threads copy a boundary
# for about the price of its updates; between actors it costs tens of times as much.
THREAD_CUT, _ACTOR_CUT = 0.02, 0.0005
_SAMPLED_CUTS = 100  # cut factors in a sample, at that share: the estimate is then good to 10%


def slot_work(group: FactorGroup, states: float) -> int:
    """The cost of one message of `group`, in binary pairwise messages."""
    return max(1, int(max(group.entries, 2 * states)) // 4)


def total_work(groups: Sequence[FactorGroup], states: float) -> int:
    return sum(group.scopes.size * slot_work(group, states) for group in groups)


def metis_parts(
    count: int, groups: Sequence[FactorGroup], states: float, shards: int, seed: int
) -> np.ndarray:
    """Parts of equal work with few factors between them."""
    if (parts := id_runs(count, groups, states, shards, _ACTOR_CUT)) is not None:
        return parts  # METIS could not pay for itself
    links = [group.scopes for group in groups if group.arity == 2]
    for group in groups:
        if group.arity > 2:
            following = np.roll(group.scopes, -1, axis=1)
            links.append(np.stack((group.scopes, following), axis=-1).reshape(-1, 2))
    weights = _work(count, groups, states)
    graph = partitioner.Graph(*rings(count, links), np.empty(0, np.uint32), weights)
    return partitioner.partition(graph, shards, seed=seed).parts


def breadth_first_runs(
    count: int, groups: Sequence[FactorGroup], states: float, shards: int
) -> np.ndarray:
    """Parts for threads, where a cut costs too little to pay for METIS."""
    order = breadth_first(*rings(count, [group.scopes for group in groups])).order
    passed = np.cumsum(_work(count, groups, states)[order])
    parts = np.empty(count, np.int32)
    parts[order] = _runs(np.searchsorted(passed, np.arange(1, shards) / shards * passed[-1]), count)
    return parts


def id_runs(
    count: int, groups: Sequence[FactorGroup], states: float, shards: int, limit: float
) -> np.ndarray | None:
    """Runs of ids with equal work, if they cut at most the share `limit` of a sample of it."""
    factors = sum(len(group) for group in groups)
    if shards == 1 or not factors:
        return _runs(np.arange(1, shards) * count // shards, count)
    random, size = np.random.default_rng(0), min(int(_SAMPLED_CUTS / limit), 16 * factors)
    samples = [
        group.scopes[random.integers(len(group), size=1 + size * len(group) // factors)]
        for group in groups
    ]
    weights = [np.full(s.shape, slot_work(g, states)) for g, s in zip(groups, samples, strict=True)]
    ends, work = (np.concatenate(arrays, axis=None) for arrays in (samples, weights))
    targets = np.arange(1, shards) / shards
    bounds = np.quantile(ends, targets, weights=work, method="inverted_cdf").astype(np.int64)
    cut = sum(
        weight[np.ptp(np.searchsorted(bounds, sample, side="right"), axis=1) > 0].sum()
        for sample, weight in zip(samples, weights, strict=True)
    )
    return _runs(bounds, count) if cut <= limit * work.sum() else None


def _runs(bounds: np.ndarray, count: int) -> np.ndarray:
    return np.arange(len(bounds) + 1, dtype=np.int32).repeat(np.diff([0, *bounds, count]))


def _work(count: int, groups: Sequence[FactorGroup], states: float) -> np.ndarray:
    work = np.ones(count, np.int64)
    for group in groups:
        cutting.count_scopes(group.scopes, slot_work(group, states), work)
    return work
