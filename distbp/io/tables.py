"""Dense tables that a file lists one by one, gathered into groups."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from distbp.errors import InputError
from distbp.io.files import PathLike
from distbp.kernels import rows
from distbp.model.graph import FactorGraph
from distbp.model.potentials import LogTable

MAX_ENTRIES = 2**29  # 4 GB in all tables, where a file does not spell each one out
_LOG_RANGE = 708  # the smallest normal double is exp(-708.4), and the largest exp(709.8)


def require_doubles(blocks: list[tuple[np.ndarray, np.ndarray]], path: PathLike) -> None:
    """Raise `InputError` unless a double can hold the exponential of every log potential."""
    if any(np.abs(logs).max(where=logs > -np.inf, initial=0) > _LOG_RANGE for _, logs in blocks):
        raise InputError(f"{path}: a potential is past the range of a double; write a .LG file")


class Listing(NamedTuple):
    """Factors with scopes of any length, one after the other."""

    states: np.ndarray  # (variables,)
    scope_starts: np.ndarray  # (factors + 1,) into `variables`
    variables: np.ndarray
    table_starts: np.ndarray  # (factors,) into `values`
    values: np.ndarray

    def by_shape(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield scopes (factors, arity) and flat tables (factors, entries) of one shape each."""
        keys = np.empty(len(self.table_starts), np.uint64)
        rows.hash_rows(self.states[self.variables], self.scope_starts, keys)
        order = np.argsort(keys, kind="stable")
        alike = np.split(order, np.flatnonzero(np.diff(keys[order])) + 1) if len(order) else []
        for factors in sorted(alike, key=lambda factors: factors[0]):
            arity = self.scope_starts[factors[0] + 1] - self.scope_starts[factors[0]]
            scopes = sliding_window_view(self.variables, arity)[self.scope_starts[factors]]
            size = self.states[scopes[0]].prod()
            yield scopes, sliding_window_view(self.values, size)[self.table_starts[factors]]

    def graph(
        self, kind: type[LogTable], names: list[str] | None = None, first_fastest: bool = False
    ) -> FactorGraph:
        """Return the model, with a group for each shape of table."""
        graph = FactorGraph()
        graph.add_variables(len(self.states), self.states, names=names)
        for scopes, tables in self.by_shape():
            if not scopes.size:
                graph.log_constant += float(kind(tables).parameters.sum())
                continue
            scopes = scopes[:, ::-1] if first_fastest else scopes
            if (tables[-1] == tables[0]).all() and (tables == tables[0]).all():
                tables = tables[:1]
            graph.add_factors(scopes, kind(tables.reshape(-1, *self.states[scopes[0]])))
        return graph
