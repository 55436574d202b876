"""Evidence about a store. Names become ids here, by a scan of one batch at a time."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from distbp.errors import InputError
from distbp.model.arrays import integers
from distbp.model.observing import Catalogue
from distbp.model.potentials import LogTable
from distbp.store import tables, variables
from distbp.store.manifest import Store


def catalogue(store: Store) -> Catalogue:
    def titles() -> Iterator[tuple[int, str]]:
        for number, name in _scan(store, "name"):
            yield number, str(number) if name is None else name

    def labels(variable: int) -> list[str] | None:
        return next((found for number, found in _scan(store, "labels") if number == variable), None)

    return Catalogue(store.num_variables, titles, labels)


def _scan(store: Store, column: str) -> Iterator[tuple[int, Any]]:
    """Each variable's id and its entry in a column of titles; nothing if the store has none."""
    listed = itertools.chain(*store.facts["shards"]) if column in store.facts["titles"] else ()
    batch: pa.RecordBatch
    for batch in itertools.filterfalse(variables.hidden, variables.stored(store.folder, [*listed])):
        ids = tables.numbers(batch, "variable", np.uint32).tolist()
        yield from zip(ids, variables.column(batch, column), strict=True)


def portable(store: Store, evidence: Any) -> tuple[np.ndarray, Any] | None:
    """(ids, their states or likelihoods), for each shard to pick its own from."""
    if evidence is None:
        return None
    if isinstance(evidence, Mapping):
        if not all(map(np.isscalar, evidence)):
            raise InputError("for a store, each key of the evidence is one id or name")
        ids = _ids(store, np.array(list(evidence), object))
        if len(np.unique(ids)) < len(ids):
            raise InputError("the evidence names a variable twice")
        return ids, list(evidence.values())
    if isinstance(evidence, tuple) and len(evidence) == 2:
        keys, values = evidence
        if isinstance(values, LogTable):
            values = LogTable(values.rows(np.shape(keys), 1))  # (1 or variables, states)
        else:
            try:
                values = np.broadcast_to(values, np.shape(keys)).ravel()
            except ValueError:
                raise InputError("the evidence needs a state for each of its variables") from None
        return _ids(store, keys), values
    states = integers(evidence, "observed states").ravel()
    if len(states) != store.num_variables:
        raise InputError(
            f"an array of evidence needs {store.num_variables} states, "
            "with -1 where none is observed"
        )
    return np.flatnonzero(states != -1), states[states != -1]


def _ids(store: Store, keys: Any) -> np.ndarray:
    if np.asarray(keys).dtype.kind in "UO":
        keys = np.array(keys, object).ravel().tolist()
        wanted = {key for key in keys if isinstance(key, str)}
        named = _scan(store, "name") if wanted else ()
        known = {name: number for number, name in named if name in wanted}
        for name in sorted(wanted - set(known))[:1]:
            raise InputError(f"the evidence names {name!r}, which the store does not have")
        keys = [known.get(key, key) for key in keys]
    ids = integers(keys, "variable ids").ravel()
    for stray in ids[(ids < 0) | (ids >= store.num_variables)][:1]:
        raise InputError(f"the evidence names variable {stray}, which the store does not have")
    return ids
