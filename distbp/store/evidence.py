"""Evidence about a store. Names become ids here, by a scan of one batch at a time."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from distbp.errors import InputError
from distbp.io.uai import read_evidence
from distbp.model import findings
from distbp.model.alignment import has_index, row_order
from distbp.model.arrays import integers, rectangular
from distbp.model.evidence import Observations
from distbp.model.graph import FactorGraph
from distbp.model.observing import Catalogue, parse_observation
from distbp.model.potentials import LogTable
from distbp.store import tables, variables
from distbp.store.manifest import Store


def read_observations(model: FactorGraph | Store, path: str | None, texts: Iterable[str]) -> Any:
    """Return as one piece of evidence a file in UAI's format and observations NAME=STATE."""
    if isinstance(model, Store):
        model = model.node_graph or model
    titles = Catalogue.of(model) if isinstance(model, FactorGraph) else _catalogue(model)
    typed = [parse_observation(titles, text) for text in texts]
    if isinstance(model, FactorGraph) and model.numbers_are_nodes:
        typed = [(model.node(variable), state) for variable, state in typed]  # type: ignore[misc]
    listed = zip(*(c.tolist() for c in read_evidence(path, model)), strict=True) if path else ()
    return tuple(map(list, zip(*listed, *typed, strict=True))) or None


def _catalogue(store: Store) -> Catalogue:
    def titles() -> Iterator[tuple[int, str]]:
        for number, name in _scan(store, "name"):
            yield number, str(number) if name is None else name

    def labels(variable: int) -> list[str] | None:
        return next((found for number, found in _scan(store, "labels") if number == variable), None)

    return Catalogue(store.num_variables, titles, labels)


def _scan(store: Store, column: str) -> Iterator[tuple[int, Any]]:
    """Yield each variable's id and its entry in a column of titles, if the store has that."""
    for batch in store.variable_batches() if column in store.fields["titles"] else ():
        ids = tables.numbers(batch, "variable", np.uint32).tolist()
        yield from zip(ids, variables.column(batch, column), strict=True)


def portable(store: Store, evidence: Any) -> tuple[np.ndarray, Any] | None:
    """Return ids and their states or likelihoods, for each shard to pick its own from."""
    if evidence is None:
        return None
    if store.node_graph:
        return _by_node(store.node_graph, evidence)
    found = findings.split(evidence, store.num_variables)
    if found.by_key:
        return _entries(store, found)
    for keys, table in found.likelihoods:
        ids = _ids(store, keys)
        if not (axes := getattr(table, "axes", ())):
            return ids.ravel(), LogTable(table.rows(ids.shape, 1))  # (1 or variables, states)
        if len(axes) == 2 and axes[0] and not has_index(keys, axes[0]):
            rows = row_order(_ids(store, axes[0]).tolist(), ids.ravel().tolist())
        else:
            rows = np.arange(ids.size) % len(table.rows(ids.shape, 1))
        return ids.ravel(), [findings.Entry(row, False) for row in findings.each_row(table, rows)]
    ids, order = _ids(store, found.variables), None
    if found.index is not None:
        order = row_order(_ids(store, found.index).tolist(), ids.ravel().tolist())
        order = order.reshape(ids.shape)
    return findings.observed(found, ids, order)


def _by_node(graph: FactorGraph, evidence: Any) -> tuple[np.ndarray, Any]:
    seen = Observations(graph, evidence)
    if not seen.likelihoods:
        return seen.variables, seen.states
    ids = np.unique(np.concatenate([seen.variables, *(ids for ids, _ in seen.likelihoods)]))
    logs, offsets = seen.applied_to(np.zeros(graph.offsets[-1])), graph.offsets
    return ids, [findings.Entry(LogTable(logs[offsets[v] : offsets[v + 1]]), False) for v in ids]


def _entries(store: Store, found: findings.Findings) -> tuple[np.ndarray, Any]:
    """Evidence by key. Only the shards know the labels, so they get each value as it was given."""
    keys = found.keys
    if not all(map(np.isscalar, keys)):
        raise InputError("for a store, each key of the evidence is one id or name")
    everything = _ids(store, keys, by_key=True)
    if len(np.unique(everything)) < len(everything):
        raise InputError("the evidence names a variable twice")
    ids, states = findings.observed(found, everything[: len(found.variables)])
    if found.unobserved and not found.likelihoods and "labels" not in store.fields["titles"]:
        return ids[states != -1], states[states != -1]
    values = states.tolist()
    for key, table in found.likelihoods:
        values += findings.each_row(table, slice(None)) if isinstance(key, list) else [table]
    ids = np.append(ids, everything[len(found.variables) :])
    named = {v for v, key in zip(everything.tolist(), keys, strict=True) if isinstance(key, str)}
    pairs = zip(ids.tolist(), values, strict=True)
    return ids, [findings.Entry(value, found.unobserved, v in named) for v, value in pairs]


def _ids(store: Store, given: Any, by_key: bool = False) -> np.ndarray:
    array = keys = rectangular(given, "variables")
    if array.dtype.kind in "UO" or (by_key and "name" in store.fields["titles"]):
        listed = given if by_key else array.ravel().tolist()
        wanted = {str(key) for key in listed if by_key or isinstance(key, str)}
        named = _scan(store, "name") if wanted else ()
        known = {name: number for number, name in named if name in wanted}
        if unknown := [key for key in listed if isinstance(key, str) and key not in known]:
            raise InputError(f"the evidence names {unknown[0]!r}, which the store does not have")
        names = (name for _, name in _scan(store, "name"))
        findings.refuse_ambiguous(listed if by_key else (), known.get, names)
        keys = rectangular([known.get(key, key) for key in listed], "variables")
    ids = integers(keys, "variable ids").reshape(array.shape)
    if len(strays := ids[(ids < 0) | (ids >= store.num_variables)]):
        raise InputError(f"the evidence names variable {strays[0]}, which the store does not have")
    return ids
