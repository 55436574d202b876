"""From a model on disk to a shard store. One task finds the parts, and many route the rows."""

import collections
import math
import secrets
from collections.abc import Iterator
from typing import Any, TypedDict, Unpack

import numpy as np
import pyarrow as pa

from distbp.columns import to_arrow
from distbp.errors import InputError
from distbp.io import models
from distbp.io.files import errors_in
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

_FILES = rf"rows/\d{{7,}}\.arrow|(model|checks)/(model\.json|{folders.FILES})"
Assigned = tuple[np.ndarray, np.ndarray]  # each variable's shard, and its states (or one for all)


class PartitionOptions(TypedDict, total=False):
    """The keyword arguments of `partition`. `distbp.Options` describes each."""

    workers: int | None
    address: str | None
    seed: int


def partition(
    model: Any,
    shards: int,
    out: Any,
    *,
    filesystem: Any = None,
    dialect: str | None = None,
    **options: Unpack[PartitionOptions],
) -> Store:
    """Split a model folder, a model file or a `FactorGraph` into a store in the new folder `out`.

    Parameters
    ----------
    model : str, path or FactorGraph
        A path, the address of a model folder, or a graph.
    shards : int
        The number of parts: a few for each core that will solve the model.
    out : str or path
        A new or empty folder, or one that an interrupted call left.
    filesystem : pyarrow.fs.FileSystem, optional
        The file system for both folders.
    dialect : {"standard", "pgmpy", "pyagrum"}, optional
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
    ClusterError
        If Ray cannot be reached, or keeps losing a task.
    """
    takes = ("shards", *PartitionOptions.__annotations__)
    settings = Options.of({**options, "shards": shards}, "partition", takes)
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
        if source is None or from_file:
            with ModelWriter(source := folder / "model") as writer:
                writer.add_graph(models.read(model, dialect) if from_file else model)
        content = _write_rows(Model(source), folder, shards, settings)
        (folder / "model").remove()
        (folder / "checks").remove()
        with output.finishing():
            manifest.write(folder, content)
    finally:
        output.discard()  # keeps a finished store
    return Store(folder)


def _write_rows(model: Model, folder: Location, shards: int, options: Options) -> dict[str, Any]:
    """Write the store's files of rows, and return the content of its manifest."""
    from distbp.runtime.ray.tasks import Tasks

    visible = model.variables
    model.split_checks(folder / "checks")
    tasks, source = Tasks(options.address, options.workers), model.folder
    locations.require_seen(source, tasks.on_every_node((source / folders.MANIFEST).exists))
    with locations.visible(folder, required=True) as probe:
        locations.require_seen(folder, tasks.on_every_node(probe.exists))
    sizes, assigned = tasks.keep(_assign, model, shards, options.seed)
    work = [(-1, rows) for rows in model.variable_rows] + model.factor_rows
    common = (model.groups, sizes["most_states"], visible, shards, assigned)
    jobs = ((*job, folder / f"rows/{n:07}.arrow", *common) for n, job in enumerate(work))
    routed = tasks.map(_route, jobs)

    batches, loads = [list[list[int]]() for _ in range(shards)], np.zeros(shards)
    found = collections.Counter[int]()
    for file, ((number, _), (by_shard, count, _)) in enumerate(zip(work, routed, strict=True)):
        found[number] += count
        for position, (shard, size) in enumerate(by_shard.items()):
            batches[shard].append([number, file, position])  # the group, or -1 for variables
            loads[shard] += size * (model.groups[number]["arity"] if number >= 0 else 1)
    model.require_rows(found)
    return sizes | {
        "id": secrets.token_hex(8),
        "variables": visible,
        "log_constant": str(model.log_constant),
        "groups": [group | {"factors": found[n]} for n, group in enumerate(model.groups)],
        "cut": sum(cut for *_, cut in routed),
        "balance": float(loads.max() / loads.mean()) if loads.any() else 1.0,
        "shards": batches,
    }


def _assign(model: Model, shards: int, seed: int) -> tuple[dict[str, Any], Assigned]:
    """Return the manifest's entries about the variables, and the shard of each."""
    count = model.variables
    states, titles = variables.survey(model.folder / "variables", model.variable_batches, count)
    most, total = int(states.max(initial=1)), int(states.sum(dtype=np.int64))
    states = states[:1].copy() if total == most * count else states

    def edges() -> Iterator[tuple[np.ndarray, int]]:
        for number, rows in model.factor_rows:
            group = model.groups[number]
            with errors_in(rows.file):
                scopes = folders.scopes_of(group, rows.read("scope"), count)
            # A factor reads its table, or else two messages. A binary pair, of 4 numbers, weighs 1.
            work = max(1, max(math.prod(group["shape"]), 2 * total // max(count, 1)) // 4)
            for axis in range(group["arity"] - 1):
                yield np.ascontiguousarray(scopes[:, axis : axis + 2]), work

    sizes = {"states": total, "most_states": most, "titles": titles}
    return sizes, (partition_stream(count, edges, shards, seed), states)


def _route(
    number: int,
    source: tables.RowGroup,
    out: Location,
    groups: list[folders.Group],
    most: int,
    visible: int,
    shards: int,
    assigned: Assigned,
) -> tuple[dict[int, int], int, int]:
    """Write rows of the group `number`, or of variables if it is -1, as a batch for each shard.

    Returns the numbers of rows by shard, of all rows, and of those that span shards.
    """
    parts, states = assigned
    with errors_in(source.file):
        if not (batch := source.read()).num_rows:
            return {}, 0, 0
        if number < 0:
            scopes = np.array(tables.numbers(batch, "variable", np.uint32))[:, None]
            variables.check(batch)
            kept = variables.COLUMNS + variables.TITLES + ("origin",) * int(scopes[0, 0] >= visible)
            columns = {c: tables.without_views(batch[c]) for c in kept if c in batch.schema.names}
        else:
            scopes, potential = folders.factors_of(group := groups[number], batch, len(parts))
            counts, values = states[scopes] if len(states) > 1 else states, potential.parameters
            if isinstance(potential, LogTable) and (counts != group["shape"]).any():
                raise InputError(f"the tables' shape {group['shape']} does not fit their variables")
            if isinstance(potential, Truncated):  # as a graph in memory holds them
                values = potential.within(values, most)
            columns = {"scope": tables.lists(scopes), "shards": tables.lists(parts[scopes])}
            columns |= {"states": tables.lists(counts)} if len(states) > 1 else {}
            columns |= {} if "shared" in group else {"parameters": tables.lists(values)}
    batch = pa.record_batch(columns)
    rows = {shard: own for shard, own in enumerate(route(scopes, parts, shards)) if len(own)}
    taken = (batch if len(r) == len(batch) else batch.take(to_arrow(r)) for r in rows.values())
    out.write_batches(list(taken))
    cut = np.zeros(len(scopes), bool)
    for axis in range(1, scopes.shape[1] if len(rows) > 1 else 0):
        cut |= parts[scopes[:, axis]] != parts[scopes[:, 0]]
    pa.default_memory_pool().release_unused()
    return {shard: len(own) for shard, own in rows.items()}, len(scopes), int(cut.sum())
