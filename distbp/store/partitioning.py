"""From a model on disk to a shard store. One task finds the parts, and many route the rows."""

import math
import secrets
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from distbp.columns import to_arrow
from distbp.errors import InputError
from distbp.io import models
from distbp.model.graph import FactorGraph
from distbp.model.potentials import LogTable, Truncated
from distbp.options import Options
from distbp.runtime import locations
from distbp.runtime.locations import Location
from distbp.sharding.subgraphs import route
from distbp.store import manifest, tables, variables
from distbp.store import model as folders
from distbp.store.manifest import Store
from distbp.store.model import Model, ModelWriter
from distbp.store.output import OutputFolder
from partitioner.streaming import partition_stream

_OPTIONS = ("shards", "workers", "address", "seed")
_FILES = rf"rows/\d{{7,}}\.arrow|(model|checks)/(model\.json|{folders.FILES})"
Assigned = tuple[
    np.ndarray, np.ndarray
]  # by variable: the shard, and the state count (or just one)


def partition(
    model: Any,
    shards: int,
    out: Any,
    *,
    filesystem: Any = None,
    dialect: str | None = None,
    **options: Any,
) -> Store:
    """Split a model folder, a model file or a `FactorGraph` into a store in the new folder `out`.

    Parameters
    ----------
    model
        A path, the address of a model folder, or a graph.
    shards
        The number of parts: a few for each core that will solve the model.
    out
        A new or empty folder, or one that an interrupted call left.
    filesystem
        A `pyarrow.fs` file system for both folders.
    dialect
        The order of a UAI file's tables. By default, the file's content decides.
    **options
        `workers`, `address` and `seed`, as in `distbp.Options`.

    Returns
    -------
    Store

    Raises
    ------
    InputError
        If the model or an option is invalid, or `out` holds anything else.
    """
    from distbp.runtime.ray.tasks import Tasks

    settings = Options.of(options | {"shards": shards}, "partition", _OPTIONS)
    folder = Location.of(out, filesystem)
    source = None if isinstance(model, FactorGraph) else Location.of(model, filesystem)
    from_file = source is not None and not source.names_a_folder()
    if dialect is not None and not from_file:
        raise InputError("only a model file has a dialect; leave that out")
    if source is not None and folder.holds(source):
        raise InputError(f"{folder} holds the model; name a new folder for the store")
    output = OutputFolder(folder, _FILES)
    output.clear()
    try:
        output.begin()
        described = None if source is None or from_file else Model(source)
        if described is None:
            with ModelWriter(folder / "model") as writer:
                writer.add_graph(models.read(model, dialect) if from_file else model)
            described = Model(folder / "model")
        visible = described.variables
        described.split_checks(folder / "checks")
        tasks = Tasks(settings.address, settings.workers)
        locations.require_seen(
            described.folder, tasks.on_every_node((described.folder / folders.MANIFEST).exists)
        )
        with locations.visible(folder, required=True) as probe:
            locations.require_seen(folder, tasks.on_every_node(probe.exists))
        fields, assigned = tasks.keep(_assign, described, shards, settings.seed)
        work = [(-1, piece) for piece in described.variable_pieces] + described.factor_pieces
        common = (described.groups, fields["most_states"], visible, shards, assigned)
        routed = tasks.map(
            _route, ((*job, folder / f"rows/{n:07}.arrow", *common) for n, job in enumerate(work))
        )
        fields |= _describe(described, [group for group, _ in work], routed, shards)
        fields["variables"] = visible
        (folder / "model").remove()
        (folder / "checks").remove()
        output.finish(lambda: manifest.write(folder, fields))
    except BaseException:
        output.discard()
        raise
    return Store(folder)


def _assign(model: Model, shards: int, seed: int) -> tuple[dict[str, Any], Assigned]:
    states, titled = variables.census(
        model.folder / "variables", model.variable_pieces, model.variables
    )
    most, total = int(states.max(initial=1)), int(states.sum(dtype=np.int64))
    states = states[:1].copy() if total == most * len(states) else states

    def edges() -> Iterator[tuple[np.ndarray, int]]:
        for number, piece in model.factor_pieces:
            group = model.groups[number]
            with tables.naming(piece.file):
                scopes = folders.scopes_of(group, piece.read("scope"), model.variables)
            work = max(1, max(math.prod(group["shape"]), 2 * total // max(model.variables, 1)) // 4)
            for axis in range(group["arity"] - 1):
                yield np.ascontiguousarray(scopes[:, axis : axis + 2]), work

    fields = {
        "states": total,
        "most_states": most,
        "titles": titled,
    }
    return fields, (partition_stream(model.variables, edges, shards, seed), states)


def _route(
    number: int,
    piece: tables.Piece,
    out: Location,
    groups: list[folders.Group],
    most: int,
    visible: int,
    shards: int,
    assigned: Assigned,
) -> tuple[dict[int, int], int, int]:
    """Returns the rows of each shard that has any, the piece's rows, and those that are cut."""
    parts, states = assigned
    with tables.naming(piece.file):
        if not (batch := piece.read()).num_rows:
            return {}, 0, 0
        if number < 0:
            scopes = np.array(tables.numbers(batch, "variable", np.uint32))[:, None]
            variables.check(batch)
            kept = (
                *variables.COLUMNS,
                *variables.TITLES,
                *["origin"] * int(scopes[0, 0] >= visible),
            )
            present = [name for name in kept if name in batch.schema.names]
            batch = tables.batch({name: tables.without_views(batch[name]) for name in present})
        else:
            scopes, potential = folders.factors_of(groups[number], batch, len(parts))
            counts = states[scopes] if len(states) > 1 else states
            if isinstance(potential, LogTable) and (counts != groups[number]["shape"]).any():
                raise InputError(
                    f"the tables' shape {groups[number]['shape']} does not fit their variables"
                )
            columns = {"scope": tables.lists(scopes), "shards": tables.lists(parts[scopes])}
            columns |= {"states": tables.lists(counts)} if len(states) > 1 else {}
            if "shared" not in groups[number]:
                columns["parameters"] = tables.lists(_parameters(potential, most))
            batch = tables.batch(columns)
    rows = {shard: own for shard, own in enumerate(route(scopes, parts, shards)) if len(own)}
    out.write_batches(
        [batch if len(own) == len(batch) else batch.take(to_arrow(own)) for own in rows.values()]
    )
    cut = np.zeros(len(scopes), bool)
    for axis in range(1, scopes.shape[1] if len(rows) > 1 else 0):
        cut |= parts[scopes[:, axis]] != parts[scopes[:, 0]]
    pa.default_memory_pool().release_unused()
    return {shard: len(own) for shard, own in rows.items()}, len(scopes), int(cut.sum())


def _parameters(potential: Any, states: int) -> np.ndarray:
    """As a graph in memory would hold them."""
    return (
        potential.within(potential.parameters, states)
        if isinstance(potential, Truncated)
        else potential.parameters
    )


def _describe(model: Model, numbers: list[int], routed: list[Any], shards: int) -> dict[str, Any]:
    groups = [group | {"factors": 0} for group in model.groups]
    batches, loads = [list[list[int]]() for _ in range(shards)], np.zeros(shards)
    for file, (number, (rows, count, _)) in enumerate(zip(numbers, routed, strict=True)):
        for position, (shard, size) in enumerate(rows.items()):
            batches[shard].append([number, file, position])  # the group, or -1 for variables
            loads[shard] += size * (groups[number]["arity"] if number >= 0 else 1)
        if number >= 0:
            groups[number]["factors"] += count
    model.require_rows({number: group["factors"] for number, group in enumerate(groups)})
    return {
        "id": secrets.token_hex(8),
        "log_constant": str(model.log_constant),
        "groups": groups,
        "cut": sum(cut for *_, cut in routed),
        "balance": float(loads.max() / loads.mean()) if loads.any() else 1.0,
        "shards": batches,
    }
