"""Exact answers for the components that allow it, in a graph that as a whole does not.

The approximate method then sees those components fixed in their best states.
"""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np

from distbp.errors import ContradictionError
from distbp.exact.junction import JunctionTree
from distbp.exact.layout import Layout
from distbp.model import components, flat
from distbp.model.evidence import Observations
from distbp.model.graph import FactorGraph
from distbp.model.groups import put_padded
from distbp.options import Options
from distbp.results import Marginals
from distbp.runtime.stopwatch import Stopwatch

HUGE = 250_000  # variables from which looking for an order would be felt beside a loopy solve
_ATTEMPTS = 12  # at an order: enough to find one hard component among 32 by halving


@dataclasses.dataclass
class ExactPart:
    """Some components of a graph, and their answers."""

    variables: np.ndarray  # ids in the whole graph
    entries: np.ndarray  # their places in its per-state columns
    rows: list[np.ndarray]  # for each of its groups, the factors that lie here
    states: np.ndarray  # the best ones
    log_value: float  # of those states
    marginals: Marginals | None

    @property
    def log_ratio(self) -> float:
        """What fixing the states takes off log Z."""
        return (self.marginals.log_z or 0.0) - self.log_value if self.marginals else 0.0

    def fill(self, beliefs: np.ndarray, joints: list[np.ndarray] | None) -> None:
        """Put the exact marginals into the whole graph's per-state column and factor beliefs."""
        assert self.marginals is not None
        beliefs[self.entries] = self.marginals.beliefs.values
        exact = self.marginals.factor_beliefs or ()
        for whole, rows, part in zip(joints or (), self.rows, exact, strict=True):
            if len(rows):
                put_padded(whole, rows, part)


def solve_components(
    graph: FactorGraph, observed: Observations, options: Options, marginals: bool, joints: bool
) -> Iterator[ExactPart]:
    """Solve those components with loops whose junction trees fit, from the smallest up.

    Trees are left to message passing, unless a wide factor in one would rule out TRW-S.
    """
    groups = [group for group in graph.groups if group.arity > 1]
    labels, count = components.label(graph.num_variables, [group.scopes for group in groups])
    if count < 2:
        return
    wanted = components.cycle_counts(labels, count, groups) > 0
    for group in groups:
        if group.arity > 2 and not marginals:
            wanted[labels[group.scopes[:, 0]]] = True
    sizes = np.bincount(labels)
    ranked = np.flatnonzero(wanted)[np.argsort(sizes[wanted], kind="stable")]
    if len(ranked) < 2 and sizes[ranked].sum() > graph.num_variables / 2:
        return  # that one is why the whole graph did not fit
    ranked, unary = ranked[sizes[ranked] <= HUGE], observed.log_unary()
    waiting = [part for part in (ranked[-1:], ranked[:-1]) if len(part)]
    for _ in range(_ATTEMPTS):
        if not waiting:
            break
        chosen = waiting.pop()
        if part := _solve(graph, unary, np.isin(labels, chosen), options, marginals, joints):
            yield part
        elif len(chosen) > 1:
            waiting += np.array_split(chosen, 2)[::-1]


def _solve(
    graph: FactorGraph,
    unary: np.ndarray,
    inside: np.ndarray,
    options: Options,
    marginals: bool,
    joints: bool,
) -> ExactPart | None:
    ids, local, part = np.flatnonzero(inside), np.cumsum(inside, dtype=np.uint32) - 1, FactorGraph()
    part.add_variables(len(ids), graph.states[ids])
    rows = [np.flatnonzero(inside[group.scopes[:, 0]]) for group in graph.groups]
    for group, own in zip(graph.groups, rows, strict=True):
        part.groups.append(dataclasses.replace(group.take(own), scopes=local[group.scopes[own]]))
    entries = flat.runs(graph.offsets[ids], part.states)
    try:
        layout = Layout(part, unary[entries])
        layout.triangulate(options.memory_limit, seed=options.seed, hurry=True)
        if layout.tree is None or layout.needed > options.memory_limit:
            return None
        tree = JunctionTree.of(
            layout, dataclasses.replace(options, memory_limit=math.inf), Stopwatch()
        )
        best = tree.map_assignment()
        found = tree.marginals(factor_beliefs=joints) if marginals else None
    except ContradictionError as error:
        raise graph.contradiction(int(ids[error.variable])) from None
    return ExactPart(ids, entries, rows, best.states, best.log_value, found)
