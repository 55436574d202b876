"""Evidence: observed states and likelihoods, folded into the unary potentials."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from distbp.errors import InputError
from distbp.kernels import rows
from distbp.model.arrays import integers, rectangular
from distbp.model.graph import FactorGraph
from distbp.model.potentials import LogTable, Table

# A mapping from variables to states or likelihoods; a pair (variables, states or a table of
# likelihoods); or a state for every variable, with -1 for those not observed.
Evidence = Mapping[Any, Any] | tuple[ArrayLike, ArrayLike | LogTable] | ArrayLike | None


class Observations:
    """Evidence checked against one graph."""

    def __init__(self, graph: FactorGraph, evidence: Evidence) -> None:
        self._solved, graph = graph, graph.original
        self._graph = graph
        self.likelihoods: list[tuple[np.ndarray, ...]] = []  # ids, logarithms (1 or ids, states)
        variables, states = self._split(evidence)
        ids = graph.ids(variables)
        states = rectangular(states, "observed states")
        try:
            given = np.broadcast_to(states, ids.shape).ravel()
        except ValueError:
            raise InputError(
                f"evidence gives states of shape {np.shape(states)} "
                f"for variables of shape {ids.shape}"
            ) from None
        self.variables = ids.ravel()
        self.states = self._state_indices(given)

    def log_unary(self) -> np.ndarray:
        """The per-state column of all one-variable factors and the evidence. Do not change it."""
        graph, offsets = self._solved, self._solved.offsets
        terms = [(g.scopes.ravel(), g.parameters) for g in graph.groups if g.arity == 1]
        if not (terms or self.likelihoods or len(self.variables)):
            return graph.log_unary
        unary = graph.log_unary.copy()
        for ids, tables in terms:
            rows.add_rows(unary, offsets, ids, tables.ravel())
        return self.applied_to(unary)

    def applied_to(self, unary: np.ndarray) -> np.ndarray:
        """Add the evidence to a per-state column, in place."""
        offsets = self._graph.offsets
        for ids, tables in self.likelihoods:
            rows.add_rows(unary, offsets, ids, tables.ravel())
        if len(self.variables):
            counts = offsets[self.variables + 1] - offsets[self.variables]
            indicators = np.full(counts.sum(), -np.inf)
            indicators[np.cumsum(counts) - counts + self.states] = 0
            rows.add_rows(unary, offsets, self.variables.astype(np.uint32), indicators)
        return unary

    def log_value(self, states: np.ndarray) -> float:
        """The log of the model times the evidence, at an assignment."""
        if (states[self.variables] != self.states).any():
            return -np.inf
        weights = (LogTable.log_values(logs, states[ids]).sum() for ids, logs in self.likelihoods)
        return self._solved.log_value(states) + float(sum(weights))

    def _split(self, evidence: Evidence) -> tuple[Any, Any]:
        """Record the likelihoods; return the observed variables and their states."""
        if evidence is None:
            return [], []
        if isinstance(evidence, Mapping):
            observed = {}
            for variable, value in evidence.items():
                if isinstance(value, LogTable) or rectangular(value, "likelihoods").ndim > 0:
                    table = value if isinstance(value, LogTable) else Table(value)
                    self.likelihoods.append(self._graph.unary_rows(variable, table))
                else:
                    observed[variable] = value
            return list(observed), np.array(list(observed.values()), object)
        if isinstance(evidence, tuple):
            if len(evidence) != 2:
                raise InputError("evidence given as a tuple must be (variables, states)")
            if not isinstance(evidence[1], LogTable):
                return evidence
            self.likelihoods.append(self._graph.unary_rows(evidence[0], evidence[1]))
            return [], []
        states = integers(evidence, "observed states").ravel()
        if len(states) != self._graph.num_variables:
            raise InputError(
                f"an array of evidence needs {self._graph.num_variables} states, "
                f"with -1 where nothing is observed; got {len(states)}"
            )
        return np.flatnonzero(states != -1), states[states != -1]

    def _state_indices(self, given: np.ndarray) -> np.ndarray:
        if given.dtype.kind in "UO":
            given = np.array([*map(self._index, self.variables.tolist(), given.tolist())])
        states = integers(given.view(np.uint8) if given.dtype == bool else given, "observed states")
        counts = self._graph.offsets[self.variables + 1] - self._graph.offsets[self.variables]
        for row in np.flatnonzero((states < 0) | (states >= counts))[:1]:
            raise InputError(
                f"evidence puts variable {self._graph.title(self.variables[row])} in state "
                f"{states[row]}, but its states are 0 to {counts[row] - 1}"
            )
        return states

    def _index(self, variable: int, state: Any) -> Any:
        if not isinstance(state, str):
            return state
        labels = self._graph.labels(variable)
        if labels is None or state not in labels:
            known = f"its states are {', '.join(labels)}" if labels else "its states are numbered"
            raise InputError(
                f"variable {self._graph.title(variable)} has no state {state!r}: {known}"
            )
        return labels.index(state)
