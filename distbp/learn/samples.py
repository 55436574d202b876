"""The models and states that users give, checked and divided into parts that share nothing."""

import collections
import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from distbp.errors import InputError
from distbp.learn.features import Features, LogLinear
from distbp.model import components, flat
from distbp.model.arrays import states_or_missing
from distbp.model.graph import FactorGraph
from distbp.model.names import Names

Models = LogLinear | Sequence[LogLinear]


@dataclasses.dataclass(frozen=True)
class Sampled:
    """A model, or some of its connected components, with its samples."""

    number: int  # in the user's list
    source: FactorGraph  # the user's graph
    ids: Sequence[int]  # of the variables in `source`
    graph: FactorGraph
    terms: list[Features]
    states: np.ndarray  # (samples, variables); -1 is missing

    def __getstate__(self) -> dict[str, Any]:
        """Actors need the model alone."""
        return vars(self) | {"states": None}

    def content(self) -> Iterator[Any]:
        """Yield all that defines the model, for a fingerprint."""
        yield from (self.graph.offsets, self.graph.log_unary, self.graph.log_constant)
        for group in self.graph.groups:
            yield from (group.kind.__name__, group.scopes, group.parameters)
        for term in self.terms:
            yield from (term.name, term.scopes, term.features)
            if hasattr(inputs := term.inputs, "indptr"):
                yield from (inputs.data, inputs.indices, inputs.indptr)
            else:
                yield inputs

    def restricted(self, kept: np.ndarray) -> "Sampled":
        """The components whose variables are `kept`, (variables,) of bool."""
        ids, old, graph = np.flatnonzero(kept), self.graph, FactorGraph()
        renumbered = (kept.cumsum() - 1).astype(np.uint32)
        graph.add_variables(len(ids), old.states[ids])
        graph.log_unary[:] = old.log_unary[kept.repeat(old.states)]
        graph.log_constant = old.log_constant * kept[0]

        def inside(groups: Sequence[Any]) -> list[Any]:
            rows = [(group, np.flatnonzero(kept[group.scopes[:, 0]])) for group in groups]
            taken = [group.take(own) for group, own in rows if len(own)]
            return [dataclasses.replace(group, scopes=renumbered[group.scopes]) for group in taken]

        graph.groups += inside(old.groups)
        states = self.states[:, ids]
        return Sampled(self.number, old, ids.tolist(), graph, inside(self.terms), states)


Example = tuple[Sampled, np.ndarray | None]  # a model, and the states that are observed in it


def paired(models: Models, states: Any) -> list[Sampled]:
    """Each model with its checked states."""
    if not isinstance(models, Sequence):
        models, states = [models], [states]
    if not all(isinstance(model, LogLinear) for model in models):
        raise InputError("expected a LogLinear, or a list of them")
    if len(models) != len(states) or not len(models):
        raise InputError(f"there are {len(models)} models, and states for {len(states)}")
    found = []
    for number, (model, given) in enumerate(zip(models, states, strict=True)):
        graph, samples = model.graph, _samples(model.graph, given, number)
        found.append(Sampled(number, graph, range(samples.shape[1]), graph, model.terms, samples))
    return found


def independent(models: Sequence[Sampled]) -> list[list[Sampled]]:
    """Parts that share neither weights nor factors. All that has no weights is one part."""
    firsts = flat.starts([len(model.ids) for model in models])
    scopes, names = [], dict[str, int]()  # each name is a node that follows the variables
    for model, first in zip(models, firsts.astype(np.uint32), strict=False):
        scopes += [group.scopes + first for group in model.graph.groups]
        for term in model.terms:
            linked = np.empty((len(term.scopes), term.scopes.shape[1] + 1), np.uint32)
            linked[:, 0] = names.setdefault(term.name, firsts[-1] + len(names))
            linked[:, 1:] = term.scopes + first
            scopes.append(linked)
    labels = components.label(firsts[-1] + len(names), scopes)[0].astype(np.int64)
    labels[~np.isin(labels, labels[firsts[-1] :])] = -1
    if labels.min() == labels.max():
        return [list(models)]
    parts = collections.defaultdict(list)
    for model, own in zip(models, np.split(labels, firsts[1:]), strict=False):
        for label in (found := np.unique(own)):
            parts[label].append(model if len(found) == 1 else model.restricted(own == label))
    return list(parts.values())


def _samples(graph: FactorGraph, given: Any, number: int) -> np.ndarray:
    """(samples, variables). One sample may have any shape, such as a picture's."""
    titles = _titles(given)
    if titles is not None and (graph.has_names or set(titles) == set(range(graph.num_variables))):
        states = _by_name(graph, given, titles, number)
    else:
        states = states_or_missing(given, "the indices of states")
    count = graph.num_variables
    if not states.size or count not in (states.size, math.prod(states.shape[1:])):
        raise InputError(
            f"model {number} has {count:,} variables, so its states need the shape "
            f"(samples, {count}), not {states.shape}"
        )
    states = states.reshape(-1, count)
    if (wrong := (states < -1) | (states >= graph.states)).any():
        sample, variable = np.argwhere(wrong)[0]
        raise InputError(
            f"model {number}, sample {sample}: variable {graph.title(variable)} has no state "
            f"{states[sample, variable]}"
        )
    return states


def _titles(given: Any) -> list[Any] | None:
    """The column names of a table, or the index of a pandas Series."""
    for attribute in ("column_names", "columns"):
        if hasattr(given, attribute):
            return list(getattr(given, attribute))
    return list(given.keys()) if hasattr(given, "keys") else None


def _by_name(graph: FactorGraph, table: Any, titles: list[Any], number: int) -> np.ndarray:
    """A variable without a column is missing. Integer titles are ids, unless they are names."""
    names = Names(f"variable of model {number}", map(graph.title, range(graph.num_variables)))
    numbered = not any(map(str.isdecimal, names))
    ids = [
        int(graph.ids(int(t))) if numbered and isinstance(t, Integral) else names[str(t)]
        for t in titles
    ]
    if len(np.unique(ids)) < len(ids):
        twice = graph.title(int(np.bincount(ids).argmax()))
        raise InputError(f"model {number}: the states have two columns for variable {twice}")
    cells = [table[title] for title in titles] if isinstance(table, Mapping) else table
    given = states_or_missing(cells, "the indices of states")
    given = np.atleast_2d(given.T if isinstance(table, Mapping) else given)
    states = np.full((len(given), graph.num_variables), -1)
    states[:, ids] = given
    return states
