"""What a solve returns."""

import dataclasses
from typing import Any

import numpy as np

from distbp.display import Rows, Tabular
from distbp.errors import InputError
from distbp.model.arrays import rectangular
from distbp.model.expansion import Expanded
from distbp.model.graph import FactorGraph
from distbp.runtime.report import Report

_SHOWN_STATES = 12  # of one variable, when a result is printed


class Beliefs(Tabular):
    """The variables' distributions, indexed by an id, a name, a node, a slice or an array.

    beliefs[x] has the shape (*x.shape, states), padded with zeros to the largest count in x. It
    raises InputError for a variable that the graph did not have when it was solved.

    Attributes
    ----------
    values : ndarray, shape (states of all variables,)
    offsets : ndarray, shape (variables + 1,)
        Variable v has values[offsets[v] : offsets[v + 1]].
    """

    def __init__(self, graph: FactorGraph, values: np.ndarray) -> None:
        self._graph, self._width = graph, graph.uniform_states
        self.offsets = graph.offsets
        self.values = values[: self.offsets[-1]]

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __iter__(self) -> Any:
        return map(self.at, range(len(self)))

    def __getitem__(self, variables: Any) -> np.ndarray:
        if isinstance(variables, slice):
            return self.at(np.arange(*variables.indices(len(self))))
        ids = self._graph.ids(variables)
        if self._graph.num_variables > len(self) and (last := ids.max(initial=-1)) >= len(self):
            raise InputError(f"variable {self._graph.title(last)} was added after this solve")
        return self.at(ids)

    def at(self, ids: Any) -> np.ndarray:
        """Return the distributions at the positions `ids`, shape (*ids.shape, states)."""
        if self._width:
            return self.values.reshape(-1, self._width).take(ids, axis=0)
        starts = self.offsets[ids][..., None]
        counts = self.offsets[ids + 1][..., None] - starts
        states = np.arange(counts.max(initial=0))
        return np.where(states < counts, self.values[starts + np.minimum(states, counts - 1)], 0.0)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def rows(self, count: int) -> Rows:
        """Return a heading and the first `count` variables with their likeliest states, as text."""
        rows = [("variable", "probabilities")]
        for variable in range(min(len(self), count)):
            belief, titles = self.at(variable), self._graph.state_titles(variable)
            shown = np.sort(np.argsort(-belief, kind="stable")[:_SHOWN_STATES])
            cells = [f"{titles[state]}: {belief[state]:<8.6f}" for state in shown]
            cells += ["..."] * (len(belief) > _SHOWN_STATES)
            rows.append((self._graph.title(variable), "  ".join(cells)))
        return rows

    def __repr__(self) -> str:
        return f"Beliefs({len(self):,} variables)"


def _has_keys(graph: FactorGraph, index: Any) -> bool:
    """Whether an index is made of names or nodes, and not of positions, slices or flags."""
    if graph.nodes and graph.nodes.is_key(index):
        return True
    if isinstance(index, (int, np.integer)):
        return graph.numbers_are_nodes
    parts = index if isinstance(index, tuple) else [index]
    if any(part is None or part is ... or isinstance(part, slice) for part in parts):
        return False
    if graph.nodes is None:
        return parts is not index and rectangular(index, "variables").dtype.kind in "UO"
    first = index[0] if isinstance(index, list) and index else index
    return not (type(first) is bool or getattr(getattr(first, "dtype", None), "kind", "") == "b")


class States(np.ndarray):
    """An array with a state for each variable, which names and nodes can index too.

    Slices, copies and pickles keep the names. What is computed from it is a plain array.
    """

    _graph: FactorGraph | None = None
    _ids = range(0)  # of the variables that it holds

    @classmethod
    def of(cls, graph: FactorGraph | None, states: np.ndarray, ids: range | None = None) -> Any:
        """Return the `states` of the variables `ids`; a plain array if `graph` has no names."""
        if graph is None or not graph.has_names:
            return states
        named = states.view(cls)
        named._graph, named._ids = graph, range(len(states)) if ids is None else ids
        return named

    def __getitem__(self, index: Any) -> Any:
        found = self.view(np.ndarray)[self._positions(index)]
        return self.of(self._graph, found, self._ids[index]) if isinstance(index, slice) else found

    def __setitem__(self, index: Any, value: Any) -> None:
        self.view(np.ndarray)[self._positions(index)] = value

    def _positions(self, index: Any) -> Any:
        """Return `index`, with names and nodes replaced by their places in this array."""
        if (graph := self._graph) is None or not _has_keys(graph, index):
            return index
        ids = graph.ids(index)
        places, off = np.divmod(ids - self._ids.start, self._ids.step)
        if (absent := (off != 0) | (places < 0) | (places >= len(self))).any():
            raise InputError(f"these states do not include {graph.title(int(ids[absent][0]))}")
        return places

    def __iter__(self) -> Any:
        return iter(self.view(np.ndarray))

    def __reversed__(self) -> Any:
        return iter(self.view(np.ndarray)[::-1])

    def __repr__(self) -> str:
        return "States" + repr(self.view(np.ndarray)).removeprefix("array")

    def __str__(self) -> str:
        return str(self.view(np.ndarray))

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else array.view(np.ndarray)

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        """NumPy's own functions index by position."""
        plain = tuple(arg.view(np.ndarray) if isinstance(arg, States) else arg for arg in args)
        return super().__array_function__(func, types, plain, kwargs)

    def copy(self, order: Any = "C") -> Any:
        return self.of(self._graph, self.view(np.ndarray).copy(order), self._ids)

    def astype(self, *args: Any, **options: Any) -> Any:
        return self.of(self._graph, self.view(np.ndarray).astype(*args, **options), self._ids)

    __copy__ = copy
    __deepcopy__: Any = None  # so that a deep copy is made as a pickle is, and not as an array's

    def __reduce_ex__(self, protocol: Any) -> Any:
        return States.of, (self._graph, self.view(np.ndarray), self._ids)


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Marginals(Tabular):
    """What `marginals` returns.

    Attributes
    ----------
    graph : FactorGraph
    beliefs : Beliefs
        The distribution of each variable.
    log_z : float or None
        The log of the sum, over all assignments, of the model times the evidence. Loopy BP gives
        the Bethe estimate.
    report : Report
        The method, and whether it is exact and has converged.
    factor_beliefs : list or None
        On request, an array (factors, *states) for each of `graph.groups`, or None for a group
        whose tables would be too large.
    log_z_reason : str or None
        Why `log_z` is None.
    """

    graph: FactorGraph
    beliefs: Beliefs
    log_z: float | None
    report: Report
    factor_beliefs: list[Any] | None = None
    log_z_reason: str | None = None

    @classmethod
    def of(
        cls,
        solved: FactorGraph,
        values: np.ndarray,
        log_z: float | str,
        report: Report,
        joints: list[Any] | None = None,
    ) -> "Marginals":
        """Return the result for the original of the graph that was `solved`.

        `values` is its per-state column of beliefs, and `joints` are its factor beliefs. `log_z` is
        a number, or the reason why there is none. The `report` is kept as it is.
        """
        if joints is not None and isinstance(solved, Expanded):
            joints = solved.original_beliefs(joints)
        value, reason = (None, log_z) if isinstance(log_z, str) else (log_z, None)
        return cls(solved.original, Beliefs(solved.original, values), value, report, joints, reason)

    def summary(self) -> dict[str, Any]:
        """Return the report and log Z as a dict that JSON can hold."""
        reason = {"log_z_reason": self.log_z_reason} if self.log_z is None else {}
        return self.report.summary(log_z=self.log_z) | reason

    def rows(self, count: int) -> Rows:
        return self.beliefs.rows(count)

    def __repr__(self) -> str:
        log_z = f"None ({self.log_z_reason})" if self.log_z is None else f"{self.log_z:.8g}"
        return f"Marginals({len(self.beliefs):,} variables, log_z={log_z}; {self.report})"


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Assignment(Tabular):
    """What `map_assignment` returns.

    Attributes
    ----------
    graph : FactorGraph
    states : ndarray of int, shape (variables,)
        If the variables have names or nodes, those index it too.
    log_value : float
        The log of the model times the evidence, at `states`.
    bound : float or None
        An upper bound on the best log value, where the method proves one.
    report : Report
        The method, and whether it is exact and has converged.
    """

    graph: FactorGraph
    states: np.ndarray
    log_value: float
    bound: float | None
    report: Report

    @classmethod
    def of(
        cls, solved: FactorGraph, states: np.ndarray, value: float, bound: Any, report: Report
    ) -> "Assignment":
        """Return the result for the original of the graph that was `solved`.

        Its `states` have the log `value`. The `bound` and the `report` are kept as they are.
        """
        graph = solved.original
        return cls(graph, States.of(graph, states[: graph.num_variables]), value, bound, report)

    @property
    def gap(self) -> float | None:
        """The most by which the best assignment's log value can exceed this one's."""
        return None if self.bound is None else self.bound - self.log_value

    def summary(self) -> dict[str, Any]:
        """Return the report, the log value, the bound and the gap as a dict that JSON can hold."""
        return self.report.summary(log_value=self.log_value, bound=self.bound, gap=self.gap)

    def rows(self, count: int) -> Rows:
        chosen = enumerate(self.states[:count].tolist())
        titled = [(self.graph.title(v), self.graph.state_titles(v)[state]) for v, state in chosen]
        return [("variable", "state"), *titled]

    def __repr__(self) -> str:
        value = f"log_value={self.log_value:.8g}"
        value += "" if self.gap is None else f", gap={self.gap:.3g}"
        return f"Assignment({len(self.states):,} variables, {value}; {self.report})"
