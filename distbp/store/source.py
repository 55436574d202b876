"""A store as the source of an engine's shards. The driver sees no rows."""

import dataclasses
import json
import math
import re
from typing import Any

import numpy as np
import pyarrow as pa

from distbp.errors import ContradictionError, InputError
from distbp.io import answers, places
from distbp.io.checkpoints import fingerprint
from distbp.io.places import Place
from distbp.kernels import rows
from distbp.loopy import placement
from distbp.loopy.sources import Finish, flagged
from distbp.options import Options
from distbp.results import Assignment, Marginals, Report
from distbp.runtime import launch
from distbp.runtime.stopwatch import Stopwatch
from distbp.runtime.team import Team
from distbp.store import manifest, variables
from distbp.store.evidence import portable
from distbp.store.manifest import Store
from distbp.store.output import MARKER, OutputFolder
from distbp.store.shard import StoredShard

# Written last: without it, a result is not complete. It is a table of no rows with the result's
# columns, since Polars opens no folder that holds files of another kind.
SUMMARY = "_distbp.parquet"
_JSON_SUMMARY = "_distbp.json"  # in its place in the results of release 0.1
MOST_COLLECTED = 2**26  # states of a result that the driver will hold
_PARTS = r"part-\d{5}\.parquet"
_WRITTEN = re.compile(f"{_PARTS}|{places.TEMPORARY}|{re.escape(MARKER)}")


@dataclasses.dataclass(frozen=True, repr=False)
class StoredResult:
    """A result that the shards wrote as a Parquet dataset."""

    folder: Place
    report: Report
    log_z: float | None = None
    log_value: float | None = None
    bound: float | None = None
    log_z_reason: str | None = None  # why marginals have no log_z

    def __repr__(self) -> str:
        name = "log_z" if self.log_value is None else "log_value"
        value = getattr(self, name)
        shown = f"None ({self.log_z_reason})" if value is None else f"{value:.8g}"
        return f"StoredResult({self.folder}, {name}={shown}; {self.report})"

    def dataset(self) -> Any:
        import pyarrow.dataset

        return pyarrow.dataset.dataset(self.folder.path, filesystem=self.folder.system)

    def summary(self) -> dict[str, Any]:
        if self.log_value is None:
            reason = {"log_z_reason": self.log_z_reason} if self.log_z is None else {}
            return self.report.summary(log_z=self.log_z) | reason
        gap = None if self.bound is None else self.bound - self.log_value
        return self.report.summary(log_value=self.log_value, bound=self.bound, gap=gap)


class StoreSource:
    forest = False  # finding out would take the whole graph

    def __init__(self, store: Store, options: Options, clock: Stopwatch) -> None:
        self._store, self._options, self._clock, self._facts = store, options, clock, store.facts
        self._groups = [group for group in store.facts["groups"] if group["arity"] > 1]
        self.slots = sum(group["factors"] * group["arity"] for group in self._groups)
        self.log_constant = float(store.facts["log_constant"])

    def ask(self, evidence: Any, out: Place | None) -> None:
        self._evidence, self._out, self._value = portable(self._store, evidence), out, -math.inf
        self._output = None if out is None else OutputFolder(out, _PARTS)

    def start(self) -> Team:
        shapes = [
            (g["factors"], g["arity"], math.prod(g["shape"]), "shared" in g) for g in self._groups
        ]
        memory = placement.memory(
            self._store.num_variables, self._facts["states"], shapes, self._store.shards
        )
        return launch.start(self._store.shards, memory, *self._options.placement)

    def load(self, team: Team, shard_class: type) -> None:
        folder, facts = (
            self._store.folder,
            {name: fact for name, fact in self._facts.items() if name != "shards"},
        )
        places.require_seen(folder, team.everywhere((folder / manifest.MANIFEST).exists))
        team.load(
            StoredShard, lambda shard: (shard_class, folder, facts, self._facts["shards"][shard])
        )

    def prepare(self, team: Team, *settings: Any) -> list[Any]:
        self._value = -math.inf  # a new actor does not know the best states so far
        if self._out is not None:
            with places.visible(self._out, required=True) as probe:
                places.require_seen(self._out, team.everywhere(probe.exists))
        return team.tell("prepare", self._evidence, *settings)

    def fingerprint(self) -> str:
        keys, values = self._evidence or (np.empty(0), [])
        listed = values if isinstance(values, list) else [values]
        given = [np.asarray(getattr(part, "parameters", part)) for part in (keys, *listed)]
        return fingerprint(
            [
                self._facts["id"],
                *(part.tolist() if part.dtype == object else part for part in given),
            ]
        )

    def contradiction(self, shard: int, local: int) -> ContradictionError:
        ids = StoredShard.identify(self._store.folder, self._facts["shards"][shard], local)
        return ContradictionError(*ids)

    def forget_best(self) -> None:
        self._value = -math.inf

    def marginals(
        self, team: Team, log_z: float | None, reason: str | None, doubtful: bool, finish: Finish
    ) -> Marginals | StoredResult:
        if self._out is not None:
            return self._write(team, self._out, False, finish, log_z=log_z, log_z_reason=reason)
        graph, parts = self._collect(team, False)
        values = np.zeros(graph.offsets[-1])
        for _, ids, part in parts:
            rows.add_rows(values, graph.offsets, ids, part)
        return Marginals.of(graph, values, log_z, finish(), log_z_reason=reason)

    def offer(self, team: Team, method: str) -> None:
        ids, states = map(np.concatenate, zip(*team.tell("propose", method), strict=True))
        order = np.argsort(ids)
        value = self.log_constant + sum(team.tell("evaluate", ids[order], states[order]))
        if value >= self._value:
            self._value = value
            team.call("accept")

    def assignment(
        self, team: Team, bound: float | None, optimal: bool, finish: Finish
    ) -> Assignment | StoredResult:
        value = self._value
        bound = None if bound is None else max(bound, value)
        if self._out is not None:
            return self._write(
                team,
                self._out,
                True,
                lambda: flagged(finish(), value),
                log_value=value,
                bound=bound,
            )
        graph, parts = self._collect(team, True)
        states = np.empty(graph.num_variables, np.int64)
        for _, ids, part in parts:
            states[ids] = part
        return Assignment.of(graph, states, value, bound, flagged(finish(), value))

    def _collect(self, team: Team, maximising: bool) -> tuple[Any, list[Any]]:
        with self._clock.phase("collect"):
            parts = team.tell("result", maximising, None, {})
            return variables.graph_of([batch for part in parts for batch in part[0]])[1], parts

    def _write(
        self, team: Team, out: Place, maximising: bool, finish: Finish, **values: Any
    ) -> StoredResult:
        assert self._output is not None
        with self._clock.phase("write"):
            resumed = is_resumed(out, self._options.checkpoint)
            self._output.begin()
            if resumed:  # the summary goes first, as it sorts before the parts
                for name in out.names():
                    if name in (SUMMARY, _JSON_SUMMARY) or re.fullmatch(_PARTS, name):
                        (out / name).remove()
            team.tell("result", maximising, out, {})
        result, saved = StoredResult(out, finish(), **values), self._options.checkpoint
        facts = result.summary() | {"checkpoint": saved and str(Place.of(saved))}
        self._output.finish(lambda: _write_summary(out, facts))
        return result


def _schema(file: Place) -> Any:
    import pyarrow.parquet as pq

    with file.reading():
        return pq.read_schema(file.path, filesystem=file.system)


def _write_summary(out: Place, facts: dict[str, Any]) -> None:
    columns = {field.name: pa.nulls(0, field.type) for field in _schema(out / "part-00000.parquet")}
    with (out / SUMMARY).writing() as file:
        answers.write_parquet(file, columns, facts)


def read_summary(out: Place) -> dict[str, Any]:
    """Return the summary of a complete result folder; raise `InputError` for any other folder."""
    if (out / _JSON_SUMMARY).exists():
        return (out / _JSON_SUMMARY).read_json("distbp-result")
    try:
        return json.loads((_schema(out / SUMMARY).metadata or {})[b"distbp"])
    except (KeyError, json.JSONDecodeError):
        raise InputError(f"{out / SUMMARY} is not the summary of a result") from None


def is_resumed(out: Place, checkpoint: Any) -> bool:
    """Whether `out` has just the unconverged result of the run that these checkpoints continue."""
    others = [name for name in out.names() if not _WRITTEN.fullmatch(name)]
    if checkpoint is None or others not in ([SUMMARY], [_JSON_SUMMARY]):
        return False
    facts, saved = read_summary(out), Place.of(checkpoint)
    return (
        facts.get("checkpoint") == str(saved) and not facts.get("converged") and bool(saved.names())
    )


def clear_for_result(out: Place) -> None:
    """Make the folder, or empty it of what a run that never finished has left."""
    OutputFolder(out, _PARTS).clear()
