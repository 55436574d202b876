"""A batch's fixed and learned factors as flat tables, indexed by variable."""

from collections.abc import Sequence

import numpy as np

from distbp.learn.features import Features
from distbp.learn.kernels import Incidence
from distbp.model import components, flat
from distbp.model.graph import FactorGraph
from distbp.model.groups import FactorGroup
from distbp.model.potentials import LogTable


class Factors:
    """The factors of `graph` and `terms`. The tables of the terms come first."""

    def __init__(self, graph: FactorGraph, terms: Sequence[Features], size: int) -> None:
        """`size` is the number of parameters."""
        self.terms, self._log_constant = terms, graph.log_constant
        blocks = [(term.scopes, term.tables(np.zeros(size))) for term in terms]
        blocks += [block for block in graph.dense_blocks(2**62) if block[0].shape[1]]
        self._groups = groups = [FactorGroup(scopes, LogTable, tables) for scopes, tables in blocks]
        self._bounds = flat.starts([tables.size for _, tables in blocks])
        scopes = flat.scopes(groups, graph.states)
        self._values, row_start, row = flat.parameters(groups)
        self.states, self.arity = graph.states, np.diff(scopes.member_start)
        variable = scopes.variable.astype(np.int64)
        labels, count = components.label(graph.num_variables, [group.scopes for group in groups])
        component, period = labels.astype(np.int64), np.zeros(count, np.int64)
        np.maximum.at(period, component, self.states)
        self.graph = Incidence(
            np.array(graph.offsets),
            component,
            period,
            flat.starts(np.bincount(variable, minlength=graph.num_variables)),
            np.argsort(variable, kind="stable"),
            np.arange(len(self.arity)).repeat(self.arity),
            variable,
            scopes.stride,
            scopes.member_start,
            row_start[row],
        )

    @property
    def has_constraints(self) -> bool:
        """Whether a fixed factor of several variables rules out some of their states."""
        return any(g.arity > 1 and g.parameters.min() == -np.inf for g in self._groups)

    def weighted(self, parameters: np.ndarray) -> FactorGraph:
        """Return a graph with a group of tables for each term, and then for the fixed factors."""
        graph = FactorGraph()
        graph.add_variables(len(self.states), self.states)
        for term in self.terms:
            graph.add_factors(term.scopes, LogTable(term.tables(parameters)))
        graph.groups += self._groups[len(self.terms) :]
        graph.log_constant = self._log_constant
        return graph

    def log_tables(self, parameters: np.ndarray) -> np.ndarray:
        """All tables, end to end. The next call overwrites them."""
        for term, start, stop in zip(self.terms, self._bounds, self._bounds[1:], strict=False):
            self._values[start:stop] = term.tables(parameters).ravel()
        return self._values

    def add_gradient(self, by_entry: np.ndarray, gradient: np.ndarray) -> None:
        """The transpose of `log_tables`."""
        for term, start, stop in zip(self.terms, self._bounds, self._bounds[1:], strict=False):
            sharing = term.entries // (stop - start)
            term.add_expectation(np.tile(by_entry[start:stop] / sharing, sharing), gradient)
