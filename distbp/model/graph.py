"""The factor graph: variables, unary potentials and groups of factors, all in columns."""

import bisect
import copy
import dataclasses
import math
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence, Set
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from distbp.errors import ContradictionError, InputError
from distbp.kernels import rows
from distbp.kernels.factors import ARITY
from distbp.model import compiled
from distbp.model.alignment import Axes, axes_of, has_index, row_order, state_order
from distbp.model.arrays import integers, is_pandas, rectangular, writeable
from distbp.model.groups import FactorGroup
from distbp.model.nodes import Nodes
from distbp.model.potentials import LogTable, Parity, Potential, Truncated

MAX_VARIABLES = 2**31 - 1
MAX_STATES = 2**20  # of one variable
MAX_TOTAL_STATES = 2**33  # of all variables together
MAX_ARITY = 60  # of a table: NumPy's arrays have up to 64 axes


class FactorGraph:
    """A product of non-negative factors over discrete variables.

    Variables have the ids 0, 1, ... in the order of their creation, and optionally names. Those of
    a graph from networkx also go by their nodes. If these include numbers other than the ids,
    every number that is given for a variable means a node. Only `node`, `name`, `title`, `labels`
    and `state_titles` always take an id.
    """

    def __init__(self) -> None:
        self.groups: list[FactorGroup] = []
        self.log_constant = 0.0  # a factor of no variables
        self._count = 0
        self._offsets = np.zeros(1, np.int64)
        self._log_unary = np.zeros(0)
        self._state_counts: set[int] = set()
        self._ids: dict[str, int] = {}
        self._names: dict[int, str] = {}
        self._labels: list[tuple[int, int, tuple[str, ...]]] = []  # first id, last id + 1, labels
        self._nodes: Nodes | None = None

    @property
    def num_variables(self) -> int:
        return self._count

    @property
    def num_factors(self) -> int:
        return sum(len(group) for group in self.groups)

    @property
    def offsets(self) -> np.ndarray:
        """Variable v owns entries offsets[v] to offsets[v + 1] of every per-state column."""
        return self._offsets[: self._count + 1]

    @property
    def states(self) -> np.ndarray:
        """The number of states of each variable."""
        return np.diff(self.offsets)

    @property
    def uniform_states(self) -> int | None:
        """The state count, if all variables have the same."""
        return next(iter(self._state_counts)) if len(self._state_counts) == 1 else None

    @property
    def log_unary(self) -> np.ndarray:
        """The per-state column of what `add_unary` and `set_unary` were given."""
        return self._log_unary[: self._offsets[self._count]]

    @property
    def has_names(self) -> bool:
        return bool(self._names)

    @property
    def nodes(self) -> Nodes | None:
        """The networkx nodes that the variables go by, unless names and ids say it all."""
        return self._nodes

    @property
    def numbers_are_nodes(self) -> bool:
        return self._nodes is not None and self._nodes.numbered

    def use_nodes(self, nodes: Sequence[Hashable] | Nodes | None) -> None:
        """Let the variables go by these nodes, one for each in the order of the ids."""
        if isinstance(nodes, Sequence):
            plain = all(isinstance(node, str) or node == at for at, node in enumerate(nodes))
            nodes = None if plain else Nodes(nodes)
        self._nodes = nodes

    @property
    def has_labels(self) -> bool:
        return bool(self._labels)

    @property
    def original(self) -> "FactorGraph":
        """The graph that evidence and results are about: this one, unless an engine derived it."""
        return self

    def __repr__(self) -> str:
        return f"FactorGraph({self.num_variables:,} variables, {self.num_factors:,} factors)"

    def snapshot(self) -> Self:
        """A copy that later changes do not reach. It shares the arrays that never change."""
        twin = object.__new__(type(self))
        vars(twin).update({name: copy.copy(value) for name, value in vars(self).items()})
        return twin

    def __copy__(self) -> Self:
        return self.snapshot()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._offsets, self._log_unary = writeable((self._offsets, self._log_unary))
        self.groups = [
            dataclasses.replace(g, scopes=writeable(g.scopes), parameters=writeable(g.parameters))
            for g in self.groups
        ]

    def add_variables(
        self,
        shape: int | Sequence[int],
        states: ArrayLike | None = None,
        *,
        names: ArrayLike | None = None,
        labels: Sequence[str] | Sequence[Sequence[str]] | None = None,
    ) -> np.ndarray:
        """Create variables and return their ids as an array of that shape.

        `states` is one count or an array of counts; without it, the number of labels, or 2.
        `labels` names the states: one list for all, or a list for each variable.
        Where numbers mean nodes, the result holds new nodes in place of the ids.
        """
        shape = tuple(integers(shape, "the shape").ravel().tolist())
        first, count = self._count, math.prod(shape)
        if min(shape, default=0) < 0 or first + count > MAX_VARIABLES:
            raise InputError(f"a graph holds 0 to {MAX_VARIABLES:,} variables; got shape {shape}")
        states, labels = _in_order_of(names, states), _in_order_of(names, labels)
        runs = _label_runs(labels, first, count)
        if states is None:
            lengths = [len(run[2]) for run in runs] or [2]
            states = lengths[0] if len(lengths) == 1 else np.reshape(lengths, shape)
        counts = _state_counts(states, shape)
        for start, stop, run in runs:
            if (counts[start - first : stop - first] != len(run)).any():
                raise InputError(f"labels {list(run)} do not match the number of states")
        new_ids = self._new_names(names, count)

        alike = count == 1 or counts.strides == (0,)
        distinct = counts[:1] if alike else np.flatnonzero(np.bincount(counts))
        end = self._offsets[first]
        total = end + (distinct[0] * count if len(distinct) == 1 else counts.sum())
        if total > MAX_TOTAL_STATES:
            raise InputError(f"the variables have {total:,} states in all; the limit is 2^33")
        self._log_unary = _reserve(self._log_unary, total)
        self._offsets = _reserve(self._offsets, first + count + 1)
        added = self._offsets[first : first + count + 1]
        added[1:] = counts
        np.add.accumulate(added, out=added)
        self._count += count
        self._state_counts.update(distinct.tolist())
        self._ids.update(new_ids)
        self._names.update((variable, name) for name, variable in new_ids.items())
        self._labels += runs
        if self._nodes is None or not self._nodes.numbered or self.original is not self:
            return np.arange(first, first + count).reshape(shape)
        nodes = np.arange(first, first + count) + self._nodes.shift
        for variable, name in enumerate(map(str, nodes.tolist()) if names is None else (), first):
            if self._ids.setdefault(name, variable) == variable:
                self._names[variable] = name
        return nodes.reshape(shape)

    def add_unary(self, variables: ArrayLike, potential: LogTable) -> None:
        """Multiply variables by a table of shape (states,) or (*variables.shape, states)."""
        ids, tables = self.unary_rows(variables, potential)
        rows.add_rows(self._log_unary, self._offsets, ids, tables.ravel())

    def set_unary(self, variables: ArrayLike, potential: LogTable) -> None:
        """Like `add_unary`, replacing what these variables were given before."""
        ids, tables = self.unary_rows(variables, potential)
        self._log_unary[self._offsets[ids, None] + np.arange(tables.shape[1])] = tables

    def add_factors(self, scopes: ArrayLike, potential: Potential) -> int:
        """Add a factor for each row of `scopes`, (factors, arity); return the group's number."""
        _require_potential(potential)
        ids = self._resolve(scopes)
        if ids.shape == (0,):
            ids = ids.reshape(0, potential.arity or max(potential.parameters.ndim, 1))
        if ids.ndim == 0 or ids.shape[-1] == 0:
            raise InputError(f"scopes must have the shape (factors, arity), not {ids.shape}")
        narrow = checked_scopes(ids.reshape(-1, ids.shape[-1]), self._count)
        self.groups.append(self._group(narrow, ids.shape[:-1], potential))
        return len(self.groups) - 1

    def set_factors(self, group: int, potential: Potential) -> None:
        """Give the factors of a group, by its number from `add_factors`, another potential."""
        _require_potential(potential)
        if not (isinstance(group, int | np.integer) and 0 <= group < len(self.groups)):
            raise InputError(f"there is no group {group!r} among {len(self.groups)}")
        scopes = self.groups[group].scopes
        self.groups[group] = self._group(scopes, (len(scopes),), potential)

    def _group(
        self, narrow: np.ndarray, shape: tuple[int, ...], potential: Potential
    ) -> FactorGroup:
        """`shape` is that in which the factors were given."""
        if potential.arity not in (None, narrow.shape[1]):
            raise InputError(f"{type(potential).__name__} joins {potential.arity} variables")
        parameters = writeable(potential.rows(shape, narrow.shape[1]))
        kind = LogTable if isinstance(potential, LogTable) else type(potential)
        if kind is LogTable:
            self.check_states(narrow, parameters.shape[1:])
            parameters = self._in_state_order(narrow, parameters, getattr(potential, "axes", ()))
        elif kind is Parity:
            for variable in narrow[self._offsets[narrow + 1] - self._offsets[narrow] != 2][:1]:
                raise InputError(f"Parity joins binary variables; {self.title(variable)} is not")
        elif isinstance(potential, Truncated):
            states = self.uniform_states or (self._offsets[narrow + 1] - self._offsets[narrow]).max(
                initial=1
            )
            parameters = potential.within(parameters, int(states))
        if kind.message is not None and len(narrow):
            if narrow.shape[1] > ARITY:
                raise InputError(f"a {kind.__name__} factor joins at most {ARITY:,} variables")
            counts = self._offsets[narrow[0] + 1] - self._offsets[narrow[0]]
            compiled.check_message(kind, parameters[0], counts)
        return FactorGroup(narrow, kind, parameters)

    def ids(self, variables: ArrayLike) -> np.ndarray:
        """The ids of variables given by id, name or node, in the same shape."""
        ids = self._resolve(variables)
        if np.maximum.reduce(ids.view(np.uint64), None, initial=0) >= self._count and ids.size:
            raise self._unknown(ids.ravel())
        return ids

    def named(self, name: str) -> int | None:
        """The id of the variable with this name, if there is one."""
        return self._ids.get(name)

    def node(self, variable: int) -> Hashable:
        """What the variable with this id goes by: its node, else its name, else the id."""
        if self._nodes is not None and variable < len(self._nodes.nodes):
            return self._nodes.nodes[variable]
        number = int(variable) + (self._nodes.shift if self._nodes else 0)
        name = self.name(variable)
        return number if name is None or (self.numbers_are_nodes and name == str(number)) else name

    def name(self, variable: int) -> str | None:
        return self._names.get(variable)

    def title(self, variable: int) -> str:
        """The variable's name, or else its id as text."""
        return self._names.get(variable, str(variable))

    def contradiction(self, variable: int) -> ContradictionError:
        return ContradictionError(int(variable), self.name(int(variable)))

    def state_titles(self, variable: int) -> tuple[str, ...]:
        """The variable's labels, or else its states' numbers as text."""
        count = self._offsets[variable + 1] - self._offsets[variable]
        return self.labels(variable) or tuple(map(str, range(count)))

    def labels(self, variable: int | str) -> tuple[str, ...] | None:
        """The names of a variable's states, if it has them."""
        if not isinstance(variable, int | np.integer):
            return self.labels_at(int(self.ids(variable)))
        if not 0 <= variable < self._count:
            raise self._unknown(np.array([variable], np.int64))
        return self.labels_at(variable)

    def labels_at(self, index: int | np.integer) -> tuple[str, ...] | None:
        """Like `labels`, for an id that is known to exist."""
        run = bisect.bisect_right(self._labels, index, key=lambda run: run[0]) - 1
        return self._labels[run][2] if run >= 0 and index < self._labels[run][1] else None

    def log_value(self, states: Any) -> float:
        """The logarithm of the product of all factors at one assignment."""
        if is_pandas(states) and states.ndim == 1:
            order = row_order(self.ids(states.index).tolist(), range(self._count))
            states = states.iloc[order]
        chosen = integers(states, "states")
        if chosen.shape != (self._count,) or (chosen.view(np.uint64) >= self.states).any():
            raise InputError(f"an assignment needs a valid state for all {self._count} variables")
        value = self.log_constant + self.log_unary[self.offsets[:-1] + chosen].sum()
        return float(value + sum(group.log_values(chosen).sum() for group in self.groups))

    def dense_blocks(self, limit: int) -> list[tuple[np.ndarray, np.ndarray]]:
        """The whole model as pairs: scopes, and log tables (1 or factors, *states) that fit them.

        Refuses a model whose factors have more than `limit` entries in all.
        """
        states = self.states
        with np.errstate(over="ignore"):
            entries = sum(states[g.scopes].prod(axis=1, dtype=float).sum() for g in self.groups)
        if entries > limit:
            raise InputError(f"as tables, the factors have {entries:.3g} entries; limit {limit:,}")
        blocks = [(np.empty((1, 0), np.uint32), np.array([self.log_constant]))]
        blocks = blocks if self.log_constant else []
        for count in sorted(self._state_counts):
            ids = np.flatnonzero(states == count)
            tables = self.log_unary[self.offsets[ids, None] + np.arange(count)]
            given = tables.any(axis=1)
            blocks.append((ids[given, None].astype(np.uint32), tables[given]))
        for group in self.groups:
            blocks += [
                (part.scopes, part.log_tables(self.offsets)) for part in group.by_shape(states)
            ]
        return [block for block in blocks if len(block[0])]

    def unary_rows(self, variables: ArrayLike, potential: LogTable) -> tuple[np.ndarray, ...]:
        """Checked arguments of `add_unary`: flat ids, and logarithms (1 or ids, states)."""
        if not isinstance(potential, LogTable):
            raise InputError("wrap the unary potential: Table(values) or LogTable(values)")
        ids = self.ids(variables)
        axes: Axes = potential.axes
        if len(axes) == 2 and axes[0] and not has_index(variables, axes[0]):
            order = row_order(self.ids(axes[0]).tolist(), ids.ravel().tolist())
            potential = LogTable.from_row(potential.parameters[order])
        tables, scopes = writeable(potential.rows(ids.shape, 1)), ids.reshape(-1, 1)
        self.check_states(scopes, tables.shape[1:])
        return ids.astype(np.uint32).ravel(), self._in_state_order(scopes, tables, axes)

    def _in_state_order(self, scopes: np.ndarray, tables: np.ndarray, axes: Axes) -> np.ndarray:
        """`tables`, (1 or factors, *states), with each axis that has keys ordered by state."""
        if not (axes and len(scopes)):
            return tables
        starts = np.array([run[:2] for run in self._labels], int).ravel()
        for axis, keys in enumerate(axes[-scopes.shape[1] :]):
            if keys is None:
                continue
            if all(key in self._ids for key in keys) and not self.labels_at(scopes[0, axis]):
                raise InputError(
                    f"expected a table by state, but {keys[0]!r} is a variable; "
                    "evidence is one case, so give one row at a time"
                )
            # The variables of one run have the same labels.
            runs = np.searchsorted(starts, scopes[:, axis], "right")
            _, firsts, kinds = np.unique(runs, return_index=True, return_inverse=True)
            states = np.arange(len(keys))
            orders = np.array(
                [
                    states[state_order(keys, self.labels_at(v), self.title(v))]
                    for v in scopes[firsts, axis].tolist()
                ]
            )
            order = orders[:1] if (orders == orders[0]).all() else orders[kinds]
            others = [other + 1 for other in range(scopes.shape[1]) if other != axis]
            tables = np.take_along_axis(tables, np.expand_dims(order, others), axis + 1)
        return np.ascontiguousarray(tables)

    def _resolve(self, variables: Any) -> np.ndarray:
        if type(variables) is not np.ndarray and _is_view(variables):
            variables = list(variables)
        if self._nodes is not None:
            return integers(self._nodes.ids(variables, self._ids, self._count), "variable ids")
        if isinstance(variables, str) and variables in self._ids:
            return np.array(self._ids[variables], np.int64)
        if (given := rectangular(variables, "variables")).dtype.kind not in "UO":
            return integers(given, "variable ids")
        try:
            ids = [self._ids[item] if isinstance(item, str) else item for item in given.flat]
        except KeyError as error:
            raise InputError(f"no variable is named {str(error.args[0])!r}") from None
        return integers(ids, "variable ids").reshape(given.shape)

    def _unknown(self, ids: np.ndarray) -> InputError:
        bad = ids[ids.view(np.uint64) >= self._count][0]
        hint = f"; for the one named '{bad}', give a string" if str(bad) in self._ids else ""
        return InputError(
            f"there is no variable {bad}: the graph has {self._count:,} variables{hint}"
        )

    def check_states(self, scopes: np.ndarray, shape: tuple[int, ...]) -> None:
        if set(shape) == self._state_counts and self.uniform_states:
            return
        wrong = self._offsets[1:].take(scopes) - self._offsets.take(scopes) != shape
        if wrong.any():
            row, axis = np.argwhere(wrong)[0]
            variable = scopes[row, axis]
            raise InputError(
                f"variable {self.title(variable)} has {self.states[variable]} states, "
                f"but axis {axis} of its table, of shape {shape}, has {shape[axis]}"
            )

    def _new_names(self, names: ArrayLike | None, count: int) -> dict[str, int]:
        if names is None:
            return {}
        listed = rectangular(list(names) if _is_view(names) else names, "names").ravel()  # type: ignore[arg-type]
        if len(listed) != count or not all(isinstance(name, str) for name in listed):
            raise InputError(f"names must be {count} strings, one for each variable")
        ids: dict[str, int] = {}
        for name in map(str, listed):
            if name in ids or name in self._ids:
                raise InputError(f"two variables are named {name!r}")
            ids[name] = self._count + len(ids)
        return ids


def _is_view(values: Any) -> bool:
    """Whether `values` are ordered keys that NumPy cannot read: `network.edges` or `d.keys()`."""
    if isinstance(values, (str, int, list, set, frozenset)):
        return False
    return isinstance(values, Set)


def _in_order_of(names: Any, values: Any) -> Any:
    """A mapping or Series that has an entry for each name, as a list; anything else as it is."""
    if names is None or values is None or type(values) is list:
        return values
    if not (isinstance(values, Mapping) or is_pandas(values)):
        return values
    keys = list(values) if isinstance(values, Mapping) else next(iter(axes_of(values)), None)
    if not keys or has_index(names, keys) or not all(isinstance(key, str) for key in keys):
        return values
    items = list(values.values()) if isinstance(values, Mapping) else values.to_numpy().tolist()
    return [items[row] for row in row_order(keys, np.ravel(np.array(names, object)).tolist())]


def _require_potential(potential: Any) -> None:
    if not isinstance(potential, Potential):
        raise InputError("wrap the potential: Table(values), LogTable(values) or Potts(weight)")


def checked_scopes(scopes: np.ndarray, variables: int) -> np.ndarray:
    """(factors, arity) ids as uint32, none of them unknown or twice in a scope."""
    narrow = np.empty(scopes.shape, np.uint32)
    row = rows.narrow_scopes(scopes, variables, narrow)
    if row < 0 and scopes.shape[1] > rows.SHORT:
        repeats = (np.diff(np.sort(narrow)) == 0).any(axis=1)
        row = repeats.argmax() if repeats.any() else -1
    if row < 0:
        return narrow
    ids = np.sort(scopes[row])
    if ids[0] < 0 or ids[-1] >= variables:
        unknown = ids[0] if ids[0] < 0 else ids[-1]
        raise InputError(f"scope {row}: there is no variable {unknown} among {variables:,}")
    raise InputError(f"scope {row} repeats a variable: {ids[1:][np.diff(ids) == 0][0]}")


def _state_counts(states: ArrayLike, shape: tuple[int, ...]) -> np.ndarray:
    counts = integers(states, "state counts")
    if counts.shape == shape == () and 1 <= counts <= MAX_STATES:
        return counts.reshape(1)
    if counts.size and not 1 <= counts.min() <= counts.max() <= MAX_STATES:
        raise InputError(f"a variable has 1 to {MAX_STATES:,} states")
    try:
        return np.broadcast_to(counts, shape).reshape(-1)
    except ValueError:
        raise InputError(f"states of shape {counts.shape} do not fit the shape {shape}") from None


def _label_runs(labels: Any, first: int, count: int) -> list[tuple[int, int, tuple[str, ...]]]:
    if labels is None:
        return []
    if not isinstance(labels, Collection):
        raise InputError(f"labels must be a list of strings, not {labels!r}")
    if all(isinstance(label, str) or np.isscalar(label) for label in labels):
        runs = [(first, first + count, tuple(labels))]
    elif len(labels) == count and all(isinstance(run, Iterable) for run in labels):
        runs = [(first + at, first + at + 1, tuple(run)) for at, run in enumerate(labels)]
    else:
        raise InputError(f"give one list of labels, or {count} lists: one for each variable")
    for _, _, run in runs:
        if not all(isinstance(label, str) for label in run) or len(set(run)) < len(run):
            raise InputError(f"the labels of a variable must be distinct strings, not {list(run)}")
    return runs


def _reserve(buffer: np.ndarray, size: int) -> np.ndarray:
    """`buffer`, or a copy padded with zeros; doubling keeps many small additions linear."""
    if size <= len(buffer):
        return buffer
    grown = np.zeros(max(size, 2 * len(buffer)), buffer.dtype)
    grown[: len(buffer)] = buffer
    return grown
