"""Variable elimination: one pass, over only what a single query depends on."""

import math

import numpy as np
from numpy.typing import ArrayLike

from distbp.errors import InputError, MemoryLimitError
from distbp.jit import kernel
from distbp.methods.exact import trees
from distbp.methods.exact.layout import Layout
from distbp.methods.exact.propagator import Propagator
from distbp.model import flat, search
from distbp.model.graph import FactorGraph
from distbp.model.groups import FactorGroup, merge
from distbp.model.potentials import LogTable
from distbp.options import Options
from partitioner.traversal import breadth_first

# The most by which the log of a row's sum may miss 0: the rounding of a few hundred terms.
_NORMALISED = 1e-13


def query_ids(
    graph: FactorGraph, variables: ArrayLike, memory_limit: float = math.inf
) -> np.ndarray:
    ids = graph.ids(variables).ravel()
    if len(np.unique(ids)) < len(ids):
        raise InputError("a query must not repeat a variable")
    if (size := 8 * math.exp(min(np.log(graph.states[ids]).sum(), 600))) > memory_limit:
        raise MemoryLimitError(size, memory_limit)
    return ids


def joint(
    graph: FactorGraph, unary: np.ndarray, ids: np.ndarray, options: Options
) -> tuple[np.ndarray, list[FactorGroup]]:
    """The posterior of `ids`; and the factors with zeros that it did not have to look at."""
    layout, apart = _pruned(graph, unary, ids, connected=True)
    layout.triangulate(options.memory_limit, seed=options.seed, late=ids, together=True)
    engine = Propagator(layout, options)
    ranks = engine.rank[ids][engine.rank[ids] >= 0]
    engine.collect(layout.unary, extra=int(engine.plan.states[ranks].prod()))
    table = engine.table(engine.tree.owners()[ranks.min()], ranks) if len(ranks) else np.ones(())
    return with_fixed(layout, ids, table), [group for group in apart if len(group)]


def require_possible(
    graph: FactorGraph, constraints: list[FactorGroup], unary: np.ndarray, options: Options
) -> None:
    """Raise `ContradictionError` unless some assignment meets the `constraints` and the unaries."""
    start = np.zeros(graph.num_variables, np.int64)
    if not constraints or search.find_possible(graph, constraints, unary, start, 1e7) is not None:
        return  # that took 0.3 s at most
    layout = Layout(graph, unary, constraints)
    layout.triangulate(options.memory_limit, seed=options.seed)
    fits = layout.needed <= options.memory_limit
    if fits or search.find_possible(graph, constraints, unary, start) is None:
        Propagator(layout, options).collect(unary)


def with_fixed(layout: Layout, ids: np.ndarray, table: np.ndarray) -> np.ndarray:
    """The joint of `ids`, from that of the free ones among them."""
    whole = np.zeros(layout.states[ids])
    index = (slice(None) if layout.vertex[v] >= 0 else layout.fixed_states[v] for v in ids)
    whole[tuple(index)] = table
    return whole


def marginal_map(
    graph: FactorGraph, unary: np.ndarray, ids: np.ndarray, options: Options
) -> tuple[np.ndarray, float]:
    """The best states of `ids` with all else summed out, and the log of that sum."""
    layout, _ = _pruned(graph, unary, ids, connected=False)
    layout.triangulate(options.memory_limit, seed=options.seed, late=ids)
    engine = Propagator(layout, options)
    maximising = np.isin(engine.variables[engine.tree.residual_start[:-1]], ids)
    value = engine.collect(layout.unary, maximising, engine.largest_residual)
    return engine.descend()[0, ids], value


def _pruned(
    graph: FactorGraph, unary: np.ndarray, ids: np.ndarray, connected: bool
) -> tuple[Layout, list[FactorGroup]]:
    """Drop barren variables with their tables; if `connected`, also what cannot reach `ids`.

    Also returns those of the latter factors that have zeros.
    """
    whole = Layout(graph, unary, merge(graph.groups)[0])
    scopes, groups, count = whole.scopes, whole.groups, graph.num_variables
    if not groups:
        return whole, []
    heights = np.maximum.reduceat(unary, whole.offsets[:-1])
    idle = heights == np.minimum.reduceat(unary, whole.offsets[:-1])
    idle[ids] = False
    kept = np.ones(len(scopes.member_start) - 1, bool)
    normalised = np.concatenate([_normalised(group) for group in groups])
    degrees = np.bincount(scopes.variable, minlength=count)
    barren = np.zeros(count, bool)
    _drop_barren(scopes, normalised, idle, degrees, *np.zeros((2, count), np.int64), kept, barren)
    unary = unary.copy()
    unary[barren.repeat(whole.states)] = -np.inf  # fixed in any state, they count once
    unary[whole.offsets[:-1][barren]] = heights[barren]
    relevant = kept.copy()
    if connected:
        arities = np.diff(scopes.member_start)
        members = np.where(kept.repeat(arities), whole.vertex[scopes.variable], -1)
        found = breadth_first(*trees.moralise(len(whole.free), scopes.member_start, members))
        component = np.append(found.component[trees.inverse(found.order)].astype(np.int64), -1)
        apart = (members >= 0) & ~np.isin(component[members], component[whole.vertex[ids]])
        kept &= ~np.logical_or.reduceat(apart, scopes.member_start[:-1])
    hard = np.concatenate([group.has_zeros() for group in groups])
    return Layout(graph, unary, _select(groups, kept)), _select(groups, relevant & ~kept & hard)


def _select(groups: list[FactorGroup], chosen: np.ndarray) -> list[FactorGroup]:
    parts = np.split(chosen, flat.starts([len(group) for group in groups])[1:-1])
    return [group.take(np.flatnonzero(part)) for group, part in zip(groups, parts, strict=True)]


def _normalised(group: FactorGroup) -> np.ndarray:
    """For each factor, whether it sums to one over its last variable."""
    if group.kind is not LogTable:
        return np.zeros(len(group), bool)
    sums = np.logaddexp.reduce(group.parameters, axis=-1).reshape(len(group.parameters), -1)
    return np.broadcast_to((np.abs(sums) <= _NORMALISED).all(axis=1), len(group))


@kernel
def _drop_barren(
    scopes: flat.Scopes,
    normalised: np.ndarray,
    idle: np.ndarray,
    degrees: np.ndarray,
    factor_sums: np.ndarray,
    waiting: np.ndarray,
    kept: np.ndarray,
    barren: np.ndarray,
) -> None:
    """A variable in one factor only finds it as the sum of the numbers of its factors."""
    for factor in range(len(kept)):
        for member in range(scopes.member_start[factor], scopes.member_start[factor + 1]):
            factor_sums[scopes.variable[member]] += factor
    for start in range(len(idle)):
        waiting[0], top = start, 1
        while top:
            top -= 1
            variable = waiting[top]
            factor = factor_sums[variable]
            if not (idle[variable] and degrees[variable] == 1 and normalised[factor]):
                continue
            if scopes.variable[scopes.member_start[factor + 1] - 1] != variable:
                continue
            kept[factor], barren[variable] = False, True
            for member in range(scopes.member_start[factor], scopes.member_start[factor + 1]):
                other = scopes.variable[member]
                degrees[other], factor_sums[other] = degrees[other] - 1, factor_sums[other] - factor
                if degrees[other] == 1:
                    waiting[top], top = other, top + 1
