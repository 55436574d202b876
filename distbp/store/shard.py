"""A shard that reads its own rows from a store, and writes its own part of the result."""

import math
from typing import Any

import numpy as np
import pyarrow as pa

from distbp.io import answers
from distbp.io.places import Place
from distbp.loopy.pieces import Piece, PieceGroup
from distbp.model.evidence import Observations
from distbp.model.graph import FactorGraph
from distbp.model.groups import FactorGroup
from distbp.model.potentials import LogTable, Truncated
from distbp.store import model as folders
from distbp.store import tables, variables


class StoredShard:
    """Wraps the shard that does the solving. Rows are read again when needed, not kept."""

    def __init__(
        self, number: int, given: tuple[type, Place, dict[str, Any], list[list[int]]]
    ) -> None:
        shard_class, self._folder, self._facts, self._batches = given
        self._number = number
        self._ids, graph = variables.graph_of(self._read(-1))
        groups, self._ghosts, owners, states = self._factors()
        joining = [
            PieceGroup(
                n, g.scopes, g.kind, g.parameters, np.arange(len(g.parameters), dtype=np.uint32)
            )
            for n, g in enumerate(groups)
            if g.arity > 1
        ]
        self._inner = shard_class(
            number, Piece(np.append(graph.states, states).astype(np.uint32), owners, joining)
        )
        pa.default_memory_pool().release_unused()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def prepare(self, evidence: Any, *settings: Any) -> Any:
        self._evidence = evidence
        return self._inner.prepare(*settings, self._observe().log_unary())

    @staticmethod
    def identify(folder: Place, batches: list[list[int]], local: int) -> tuple[int, str | None]:
        """The id and the name of a shard's variable."""
        rows = list(variables.stored(folder, batches))
        ids, graph = variables.graph_of(rows)
        for batch in filter(variables.hidden, rows):
            for row in np.flatnonzero(tables.numbers(batch, "variable", np.uint32) == ids[local]):
                return batch.column("origin")[row].as_py(), None
        return int(ids[local]), graph.name(local)

    def propose(self, method: str) -> tuple[np.ndarray, np.ndarray]:
        """Take the states that the method gives. Returns the ids and states on the boundary."""
        self._states, own = getattr(self._inner, method)(), len(self._ids)
        self._groups = self._factors()[0]
        cut = [g.scopes[(g.scopes >= own).any(axis=1)].ravel() for g in self._groups]
        edge = np.unique(np.concatenate([np.empty(0, np.uint32), *cut]))
        return self._ids[edge[edge < own]], self._states[edge[edge < own]]

    def evaluate(self, ids: np.ndarray, states: np.ndarray) -> float:
        """Given all boundaries: the log value of the factors whose first variable is here."""
        groups, self._groups = self._groups, []
        known = np.append(self._states, states[np.searchsorted(ids, self._ghosts)])
        values = (
            g.log_values(known)[g.scopes[:, 0] < len(self._ids)].sum()
            for g in groups
            if g.arity > 1
        )
        return self._observe().log_value(self._states) + float(sum(values))

    def accept(self) -> None:
        self._best = self._states.astype(np.uint32)

    def result(self, maximising: bool, out: Place | None, summary: dict[str, Any]) -> Any:
        """Write this shard's part to `out`; without one, return the variables' rows and values."""
        batches = [batch for batch in self._read(-1) if not variables.hidden(batch)]
        ids = self._ids[: sum(map(len, batches))]
        values = self._best.astype(np.int64) if maximising else self._inner.beliefs()
        values = values[: len(values) - (len(self._ids) - len(ids)) * (1 if maximising else 2)]
        if out is None:
            return batches, ids, values
        graph = variables.graph_of(batches)[1]
        columns = answers.columns(
            graph,
            values,
            ids,
            "name" in self._facts["titles"],
            "labels" in self._facts["titles"],
        )
        with (out / f"part-{self._number:05}.parquet").writing() as file:
            answers.write_parquet(file, columns, summary)
        return None

    def _read(self, group: int) -> list[pa.RecordBatch]:
        return list(variables.stored(self._folder, self._batches, group))

    def _factors(
        self, unary: bool = False
    ) -> tuple[list[FactorGroup], np.ndarray, np.ndarray, np.ndarray]:
        """Groups on local ids; and the ghosts' variables, shards and state counts."""
        groups, count, most = [], len(self._ids), self._facts["most_states"]
        ghosts = [np.empty((3, 0), np.int64)]
        for number, group in enumerate(self._facts["groups"]):
            if (unary and group["arity"] > 1) or not (batches := self._read(number)):
                continue
            batch, arity = pa.concat_batches(batches), group["arity"]
            ids, owners = (
                tables.numbers(batch, n, t, arity)
                for n, t in (("scope", np.uint32), ("shards", np.uint16))
            )
            outside = np.flatnonzero(owners != self._number)
            mixed = "states" in batch.schema.names
            states = (
                tables.numbers(batch, "states", np.uint32, arity)[outside]
                if mixed
                else np.full(len(outside), most)
            )
            ghosts.append(np.stack((ids[outside], owners[outside], states)))
            local = self._local(ids)
            local[outside], count = count + np.arange(len(outside)), count + len(outside)
            kind: Any = folders.KINDS[group["kind"]]
            if "shared" in group:
                parameters = folders.potential(group, np.array(group["shared"], float)).parameters
                parameters = (
                    kind.within(parameters, most) if issubclass(kind, Truncated) else parameters
                )
            else:
                parameters = np.array(
                    tables.numbers(batch, "parameters", np.float64, math.prod(group["shape"]))
                )
            shaped = parameters.reshape(-1, *group["shape"])
            groups.append(
                FactorGroup(
                    local.reshape(-1, arity),
                    LogTable if issubclass(kind, LogTable) else kind,
                    shaped,
                )
            )
        foreign, shards, counts = np.concatenate(ghosts, axis=1)
        return groups, foreign, shards.astype(np.int32), counts

    def _local(self, ids: np.ndarray) -> np.ndarray:
        """Right for this shard's variables; anything for others."""
        first, span = self._ids[0], int(self._ids[-1] - self._ids[0]) + 1
        if span > 128 * len(self._ids):
            return np.searchsorted(self._ids, ids).astype(np.uint32)
        table = np.empty(span, np.uint32)
        table[self._ids - first] = np.arange(len(self._ids))
        return table.take(ids - first, mode="clip")

    def _observe(self) -> Observations:
        """The evidence about this shard's variables, on a graph of them and their unary factors."""
        graph: FactorGraph = variables.graph_of(self._read(-1))[1]
        graph.groups, given = self._factors(unary=True)[0], self._evidence
        if given is None or not graph.num_variables:
            return Observations(graph, None)
        ids, values = given
        local = np.minimum(np.searchsorted(self._ids, ids), len(self._ids) - 1)
        here = np.flatnonzero(self._ids[local] == ids)
        graph.title = lambda variable: graph.name(variable) or str(self._ids[variable])  # type: ignore[method-assign]
        if isinstance(values, LogTable):
            rows = values.parameters[here if len(values.parameters) > 1 else 0]
            return Observations(graph, (local[here], LogTable(rows)) if len(here) else None)
        if isinstance(values, np.ndarray):
            return Observations(graph, (local[here], values[here]))
        return Observations(graph, {int(local[k]): values[k] for k in here})
