"""The rows of variables, in a model folder or in a store."""

import collections
import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from distbp.errors import InputError
from distbp.kernels import rows
from distbp.model import flat
from distbp.model.graph import MAX_STATES, MAX_TOTAL_STATES, FactorGraph
from distbp.model.potentials import LogTable
from distbp.runtime.locations import Location
from distbp.store import tables

COLUMNS, TITLES = ("variable", "states", "log_unary"), ("name", "labels")


def column(batch: pa.RecordBatch, name: str) -> list:
    """Of names or labels, with None where there are none."""
    return batch.column(name).to_pylist() if name in batch.schema.names else [None] * len(batch)


def graph_of(batches: list[pa.RecordBatch]) -> tuple[np.ndarray, FactorGraph]:
    """Their ids, rising, and a graph of just these variables in that order."""
    ids, states, unary = [np.empty(0, np.uint32)], [np.empty(0, np.uint32)], [np.empty(0)]
    for batch in batches:
        ids.append(tables.numbers(batch, "variable", np.uint32))
        states.append(_states(batch))
        unary.append(_log_unary(batch, states[-1]))
    joined, counts = np.concatenate(ids), np.concatenate(states)
    order, graph = np.argsort(joined, kind="stable"), FactorGraph()
    if any(set(TITLES) & set(batch.schema.names) for batch in batches):
        names, labels = ([item for b in batches for item in column(b, c)] for c in TITLES)
        for row in order.tolist():
            graph.add_variables((), counts[row], names=names[row], labels=labels[row])
    else:
        graph.add_variables(len(order), counts[order])
    values = np.concatenate(unary)
    rows.take_rows(values, flat.starts(counts), order.astype(np.uint32), graph.log_unary)
    return joined[order], graph


def _log_unary(batch: pa.RecordBatch, states: np.ndarray) -> np.ndarray:
    if "log_unary" not in batch.schema.names:
        return np.zeros(states.sum())
    return LogTable(tables.numbers(batch, "log_unary", np.float64, states)).parameters


def _states(batch: pa.RecordBatch) -> np.ndarray:
    states = tables.numbers(batch, "states", np.uint32)
    if len(states) and not 1 <= states.min() <= states.max() <= MAX_STATES:
        raise InputError(f"a variable has from 1 to {MAX_STATES:,} states")
    if states.sum() > MAX_TOTAL_STATES:
        raise InputError("the limit is 2^33 states in all")
    return states


def check(batch: pa.RecordBatch) -> None:
    """What can be seen in these rows alone."""
    if set(TITLES) & set(batch.schema.names):
        graph_of([batch])
    else:
        _log_unary(batch, _states(batch))


def census(
    folder: Location, pieces: Sequence[tables.Piece], count: int
) -> tuple[np.ndarray, list[str]]:
    """Check that each id has one row and no name two. Returns the states, and the title columns."""
    _require_rows(folder, pieces, count)
    states, titled, hashes = np.zeros(count, np.uint32), set[str](), [np.empty(0, np.int64)]
    for piece in pieces:
        with tables.naming(piece.file):
            batch = piece.read()
            ids = tables.numbers(batch, "variable", np.uint32)
            for stray in ids[ids >= count][:1]:
                raise InputError(f"there is no variable {stray}: model.json has {count:,}")
            rising = ids if (ids[1:] > ids[:-1]).all() else np.sort(ids)
            for twice in np.append(rising[1:][rising[1:] == rising[:-1]], ids[states[ids] > 0])[:1]:
                raise InputError(f"variable {twice} has more than one row")
            states[ids] = _states(batch)
            titled |= set(TITLES) & set(batch.schema.names) if len(batch) else set()
            hashes.append(np.fromiter(map(hash, _names(batch)), np.int64))
    if not states.all():
        raise InputError(f"{folder}: variable {states.argmin()} has no row")
    values, uses = np.unique(np.concatenate(hashes), return_counts=True)
    suspects, seen = set(values[uses > 1].tolist()), collections.Counter[str]()
    for piece in pieces if suspects else ():
        seen.update(name for name in _names(piece.read()) if hash(name) in suspects)
        for name in itertools.islice((name for name in seen if seen[name] > 1), 1):
            raise InputError(f"{piece.file}: more than one variable is named {name!r}")
    return states, sorted(titled)


def _require_rows(folder: Location, pieces: Sequence[tables.Piece], count: int) -> None:
    """Find a 16th of the rows before memory is taken for them all, unless that is under 16 MB."""
    found = 0
    for piece in pieces:
        if count <= max(16 * found, 1 << 22):
            return
        found += piece.read().num_rows
    if count > max(16 * found, 1 << 22):
        raise InputError(f"{folder} has {found:,} rows, but model.json says {count:,} variables")


def _names(batch: pa.RecordBatch) -> Iterator[str]:
    listed = column(batch, "name") if "name" in batch.schema.names else []
    if not all(name is None or isinstance(name, str) for name in listed):
        raise InputError("the column name does not hold text")
    return (name for name in listed if name is not None)


def stored(folder: Location, batches: list[list[int]], group: int = -1) -> Iterator[pa.RecordBatch]:
    """A store's rows of variables, or of one group of factors, among these batches."""
    for number, file, at in batches:
        if number == group:
            yield (folder / f"rows/{file:07}.arrow").read_batch(at)


def hidden(variables: pa.RecordBatch) -> bool:
    """In a store: whether these are the inner bits of parity checks, which come last."""
    return "origin" in variables.schema.names
