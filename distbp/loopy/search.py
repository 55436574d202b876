"""Improving a decoded assignment: first make it possible, then make it better."""

import math
from collections.abc import Sequence

import numpy as np

from distbp.kernels import search as kernels
from distbp.kernels.search import Flat, Search
from distbp.loopy import splitting
from distbp.model import flat
from distbp.model.evidence import Observations
from distbp.model.graph import FactorGraph
from distbp.model.groups import FactorGroup
from distbp.model.potentials import LogTable, Potts, TruncatedLinear, TruncatedQuadratic
from partitioner.traversal import breadth_first, sort_by

_KINDS = {
    LogTable: kernels.TABLE,
    Potts: kernels.POTTS,
    TruncatedLinear: kernels.LINEAR,
    TruncatedQuadratic: kernels.QUADRATIC,
}
_ANNEALING = 60_000_000  # factor evaluations
_SWEEPS = range(100, 2001)  # annealing with fewer is not worth starting, nor going on with more
_BACKTRACKING = 1_000_000_000  # steps, beyond a few for each table entry
_HEATS = (0.5, 1.0, 0.25, 2.0)  # first temperatures, in typical leads, while the budget lasts
_DESCENT = 30  # sweeps


def improve(
    graph: FactorGraph,
    groups: Sequence[FactorGroup],
    observations: Observations,
    states: np.ndarray,
    value: float,
    bound: float | None,
    seed: int,
) -> tuple[np.ndarray, float]:
    """An assignment at least as good, and its log value."""
    members = sum(group.scopes.size for group in groups)
    per_sweep = (members / max(graph.num_variables, 1) + 1) * graph.offsets[-1]
    sweeps = min(
        int(_ANNEALING / max(per_sweep, 1)), _SWEEPS[-1], 20 * graph.num_variables + _SWEEPS[0]
    )
    if not groups or (bound is not None and value > -math.inf and sweeps not in _SWEEPS):
        return states, value  # on a large graph, TRW-S leaves little for single moves
    model, hard = _flatten(graph, groups, observations.log_unary())
    found = states.copy() if value > -math.inf else _satisfy(graph, groups, model, hard, states)
    if found is None:
        return states, value
    candidates = [states, found]
    lead = _descend(model, found) / len(found)
    random = np.random.default_rng(seed)
    noise = random.gumbel(size=1 << 16)
    for heat in _HEATS[: int(_ANNEALING / per_sweep / sweeps)] if sweeps in _SWEEPS else ():
        annealed = found.copy()
        for temperature in lead * np.geomspace(heat, 1 / 40, sweeps):
            kernels.resample(model, annealed, temperature, noise, random.integers(len(noise)))
        _descend(model, annealed)
        candidates.append(annealed)
    values = [value, *map(observations.log_value, candidates[1:])]
    return candidates[np.argmax(values)], max(values)


def _descend(model: Flat, states: np.ndarray) -> float:
    """Make single moves while they gain. Returns the summed leads of the states chosen."""
    for _ in range(_DESCENT):
        moves, leads = kernels.resample(model, states, 0.0, np.zeros(1), 0)
        if not moves:
            break
    return leads


def _satisfy(
    graph: FactorGraph,
    groups: Sequence[FactorGroup],
    model: Flat,
    hard: np.ndarray,
    preferred: np.ndarray,
) -> np.ndarray | None:
    """Backtrack with restarts, each deciding first the variables that failed most."""
    count, total = graph.num_variables, len(model.unary)
    rings = splitting.rings(count, [group.scopes for group in groups])
    nearby = breadth_first(*rings).order.astype(np.int64)
    states, blame = np.zeros(count, np.int64), np.zeros(count, np.int64)
    budget = 100_000 + 20 * sum(g.scopes.size * max(g.entries, total / count) for g in groups)
    limit = _BACKTRACKING / 4 + 2 * budget
    while budget <= limit:
        alive = model.unary > -np.inf
        search = Search(
            alive=alive,
            left=np.add.reduceat(alive, model.offsets[:-1], dtype=np.int64),
            trail=np.empty((total, 2), np.int64),
            decisions=np.empty((count, 3), np.int64),
            queue=np.empty(len(hard), np.int64),
            queued=np.zeros(len(hard), bool),
            hard=hard,
            supported=np.empty(total, bool),
            blame=blame,
            counts=np.zeros(3, np.int64),
        )
        order = nearby[np.argsort(-blame[nearby], kind="stable")]
        outcome, culprit = kernels.backtrack(model, search, order, preferred, int(budget), states)
        if outcome == kernels.EXHAUSTED:
            raise graph.contradiction(culprit)
        if outcome == kernels.FOUND:
            return states
        budget *= 1.3
    return None


def _flatten(
    graph: FactorGraph, groups: Sequence[FactorGroup], unary: np.ndarray
) -> tuple[Flat, np.ndarray]:
    """The model for the kernels, and which factors have zeros."""
    scopes, given = flat.scopes(groups, graph.states), flat.parameters(groups)
    kinds = np.repeat([_KINDS[group.kind] for group in groups], [len(group) for group in groups])
    owners = np.arange(len(kinds), dtype=np.uint32).repeat(np.diff(scopes.member_start))
    model = Flat(
        graph.offsets,
        unary,
        *scopes,
        kind=kinds.astype(np.uint8),
        table=given.row_start[given.row],
        parameters=given.values,
        factor_start=flat.starts(np.bincount(scopes.variable, minlength=graph.num_variables)),
        factors=sort_by(scopes.variable, owners)[0],
    )
    return model, np.logical_or.reduceat(np.isinf(given.values), given.row_start[:-1])[given.row]
