"""Evidence in each form that users give, taken apart without a model at hand."""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from distbp.errors import InputError
from distbp.model.alignment import axes_of, has_index, label_index
from distbp.model.arrays import is_pandas, real, states_or_missing, with_gaps, with_mask
from distbp.model.potentials import LogTable, Table
from distbp.model.variables import Variables

_PLAIN = frozenset({int, str, bool, np.int64, np.str_})


@dataclasses.dataclass(frozen=True)
class Entry:
    """A value of an evidence mapping whose key has become an id already, as on a store."""

    value: Any
    unobserved: bool  # as in `Findings`
    was_name: bool = False  # of the key

    @property
    def parameters(self) -> Any:
        """What identifies this evidence in a checkpoint."""
        return getattr(self.value, "given", getattr(self.value, "parameters", self.value))


@dataclasses.dataclass
class Findings:
    """Observed states and likelihoods. What is missing among `states` is still there."""

    variables: Any = ()
    states: Any = ()  # fit the shape of `variables`
    likelihoods: list[tuple[Any, LogTable]] = dataclasses.field(default_factory=list)
    by_id: bool = False  # `variables` are ids, whatever else the model's variables go by
    by_key: bool = False  # they were keys of a mapping, so a number may spell a name or a label
    index: list[Any] | None = None  # the variables that `states` are in the order of, if others
    unobserved: bool = False  # whether -1 means missing
    were_names: Collection[int] = ()  # ids among `variables` that the user gave as names

    @property
    def keys(self) -> list[Any]:
        """The variables of states and of likelihoods, if they came `by_key`."""
        lists = (key if isinstance(key, list) else [key] for key, _ in self.likelihoods)
        return [*self.variables, *itertools.chain(*lists)]


def split(evidence: Any, count: int) -> Findings:
    """Take apart evidence about a model of `count` variables."""
    if isinstance(evidence, Mapping):
        return _from_items(list(evidence), list(evidence.values()))
    if isinstance(evidence, tuple):
        if len(evidence) != 2:
            raise InputError("evidence given as a tuple must be (variables, states)")
        variables, values = evidence
        if isinstance(values, LogTable):
            return Findings(likelihoods=[evidence])
        if len(axes := axes_of(values)) == 1 and not has_index(variables, axes[0]):
            return Findings(variables, values, index=axes[0])
        return Findings(variables, values)
    if is_pandas(evidence) and evidence.ndim == 1:
        return _from_series(evidence)
    if axes_of(evidence) and (found := _from_table(evidence)):
        return found
    states = states_or_missing(evidence, "observed states").ravel()
    if len(states) != count:
        raise InputError(
            f"an array of evidence needs {count} states, "
            f"with -1 where nothing is observed; got {len(states)}"
        )
    return Findings(np.flatnonzero(states != -1), states[states != -1], by_id=True)


def _from_items(keys: list[Any], values: list[Any], unobserved: bool = False) -> Findings:
    if values and isinstance(values[0], Entry):
        found = _from_items(list(np.array(keys)), [e.value for e in values], values[0].unobserved)
        found.were_names = [key for key, entry in zip(keys, values, strict=True) if entry.was_name]
        return found
    if set(map(type, values)) <= _PLAIN:
        return Findings(keys, values, by_key=True, unobserved=unobserved)
    found = Findings([], [], by_key=True, unobserved=unobserved)
    for key, value in zip(keys, values, strict=True):
        if isinstance(value, LogTable):
            found.likelihoods.append((key, value))
            continue
        given = [*value.values()] if isinstance(value, Mapping) else value
        array, mask = with_mask(given, "evidence")
        missing = mask is not None and mask.all()
        if array.ndim and not missing:
            found.likelihoods.append((key, _Likelihoods(value)))
        else:
            found.variables.append(key)
            found.states.append(None if missing else array.item())
    return found


class _Likelihoods(Table):
    """A table that keeps the keys of a Series, a DataFrame or a mapping."""

    def __init__(self, values: Any) -> None:
        mapped = isinstance(values, Mapping)
        self.given = real([*values.values()] if mapped else values, "likelihoods")
        super().__init__(self.given)
        self.axes = (list(values),) if mapped else axes_of(values)


def each_row(table: LogTable, order: Any) -> list[Any]:
    """Return these rows of a table with an index as tables that keep the keys of the states."""
    rows = [_Likelihoods.from_row(row) for row in np.atleast_2d(table.parameters)[order]]
    for row in rows:
        row.axes = table.axes[-1:]
    return rows


def _from_series(series: Any) -> Findings:
    if series.dtype.kind == "O":
        return _from_items(series.index.tolist(), series.tolist(), unobserved=True)
    return Findings(series.index.tolist(), series, by_key=True, unobserved=True)


def _from_table(table: Any) -> Findings | None:
    """Read one row or column of states, or a row of likelihoods for each variable; else None."""
    (rows, columns), (height, width) = axes_of(table), table.shape
    if not is_pandas(table):
        if height != 1:
            return None
        (case,) = pa.chunked_array(table).to_pylist()
        return _from_items(list(case), list(case.values()), unobserved=True)
    if height == 1 and (columns or width > 1):
        named = rows and isinstance(rows[0], str)
        if not (named and (width == 1 or _has_fractions(table))):
            return _from_series(table.astype(object).iloc[0])
    if width == 1:
        return _from_series(table.iloc[:, 0]) if rows else None
    seen = table.dropna(how="all")
    likelihoods = (seen.index.tolist(), _Likelihoods(seen.reset_index(drop=True)))
    return Findings(likelihoods=[likelihoods] if len(seen) else [], by_key=True)


def _has_fractions(table: Any) -> bool:
    values = with_mask(table, "evidence")[0]
    return values.dtype.kind == "f" and bool((values % 1 > 0).any())


def observed(found: Findings, ids: np.ndarray, rows: Any = None) -> tuple[np.ndarray, np.ndarray]:
    """Return the flat ids and states without the missing ones. `rows` reorders the states."""
    states, mask = with_gaps(found.states, "observed states")
    if found.by_key and isinstance(found.states, list) and bool in set(map(type, found.states)):
        states = np.array(found.states, object)  # True may spell a label that 1 does not
    if rows is not None:
        states, mask = states[rows], None if mask is None else mask[rows]
    if found.by_key and states.ndim == 1 < ids.ndim:  # each key was a tuple of variables
        ids = ids.T
    try:
        flat = states if states.shape == ids.shape else np.broadcast_to(states, ids.shape)
    except ValueError:
        raise InputError(
            f"evidence gives states of shape {states.shape} for variables of shape {ids.shape}"
        ) from None
    seen: Any = ... if mask is None else ~np.broadcast_to(mask, ids.shape)
    return ids[seen].ravel(), flat[seen].ravel()


def state_index(state: Any, variables: Variables, variable: int, by_key: bool) -> Any:
    """Return the number of a state that is given by label or by number."""
    labels = variables.labels(variable) or ()
    if not isinstance(state, (str, int, float, np.generic)):
        state = str(state)  # such as an interval of pandas.cut
    found = label_index(state, labels) if isinstance(state, str) or (by_key and labels) else None
    if found is None and isinstance(state, str):
        title, known = variables.title(variable), ", ".join(labels) or "numbered"
        raise InputError(f"variable {title} has no state {state!r}: its states are {known}")
    if found is None:
        return state
    if found != state and type(state) is not bool and state in range(len(labels)):
        raise InputError(
            f"for variable {variables.title(variable)}, {state} could be the label "
            f"{labels[found]!r} or the position of the label {labels[int(state)]!r}; write the "
            "label as a string, or give positions as (variables, states)"
        )
    return found


def refuse_ambiguous(keys: Any, named: Callable[[str], int | None], names: Iterable[Any]) -> None:
    """Refuse a key that is one variable's id and spells another's name, if all `names` are numbers.

    Such names were nodes before the model was saved. NumPy's integers pass as ids, since those are
    what `add_variables` returns.
    """
    key = next((k for k in keys if type(k) is int and named(str(k)) not in (None, k)), None)
    if key is not None and all(name is None or name.lstrip("-").isdecimal() for name in names):
        raise InputError(
            f"the evidence has the key {key}, which could be an id or the name '{key}'; "
            "write the name as a string, or give ids as (ids, states)"
        )
