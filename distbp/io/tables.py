"""Dense tables that a file lists one by one, gathered into groups."""

import numpy as np

from distbp.errors import InputError
from distbp.io.files import PathLike
from distbp.kernels import rows
from distbp.model.graph import FactorGraph
from distbp.model.potentials import LogTable

MAX_ENTRIES = 2**29  # in all tables, where a file does not spell each one out


def require_doubles(blocks: list[tuple[np.ndarray, np.ndarray]], path: PathLike) -> None:
    if any(np.abs(logs).max(where=logs > -np.inf, initial=0) > 708 for _, logs in blocks):
        raise InputError(f"{path}: a potential is past the range of a double; write a .LG file")


def spans(values: np.ndarray, starts: np.ndarray, size: int) -> np.ndarray:
    """(starts, size): values[start : start + size] for each start."""
    return np.lib.stride_tricks.sliding_window_view(values, size)[starts]


def add_tables(
    graph: FactorGraph,
    scope_starts: np.ndarray,
    variables: np.ndarray,
    table_starts: np.ndarray,
    values: np.ndarray,
    kind: type[LogTable],
    first_fastest: bool = False,
) -> None:
    """Add factors with ragged scopes, as a group for each shape of table."""
    states = graph.states
    keys = np.empty(len(table_starts), np.uint64)
    rows.hash_rows(states[variables], scope_starts, keys)
    order = np.argsort(keys, kind="stable")
    alike = np.split(order, np.flatnonzero(np.diff(keys[order])) + 1) if len(order) else []
    for factors in sorted(alike, key=lambda factors: factors[0]):
        arity = scope_starts[factors[0] + 1] - scope_starts[factors[0]]
        if not arity:
            graph.log_constant += float(kind(values[table_starts[factors]]).parameters.sum())
            continue
        scopes = spans(variables, scope_starts[factors], arity)
        scopes = scopes[:, ::-1] if first_fastest else scopes
        shape = states[scopes[0]]
        tables = spans(values, table_starts[factors], shape.prod())
        if (tables[-1] == tables[0]).all() and (tables == tables[0]).all():
            tables = tables[:1]
        graph.add_factors(scopes, kind(tables.reshape(-1, *shape)))
