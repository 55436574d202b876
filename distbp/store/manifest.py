"""A shard store: `store.json`, and Arrow files with a record batch for each shard they touch."""

import functools
import hashlib
import itertools
import json
import os
from collections.abc import Iterator
from typing import Any

from distbp.errors import InputError
from distbp.model.graph import FactorGraph
from distbp.runtime.locations import Location
from distbp.store import variables

MANIFEST, FORMAT = "store.json", "distbp-store"


def is_store(path: Any) -> bool:
    """Return whether a local path or an address such as s3:// is the folder of a store."""
    return ("://" in str(path) or os.path.isdir(path)) and (Location.of(path) / MANIFEST).exists()


def write(folder: Location, content: dict[str, Any]) -> None:
    (folder / MANIFEST).write_json(FORMAT, content | {"digest": _digest(content)})


def _digest(content: dict[str, Any]) -> str:
    """Kernels trust the manifest's sizes, so it must be as it was written."""
    kept = {k: v for k, v in content.items() if k not in ("format", "format_version", "digest")}
    return hashlib.sha256(json.dumps(kept, sort_keys=True).encode()).hexdigest()


class Store:
    """A model on disk that is split into shards, as `partition` and `distbp.read` return it.

    It stands in for a `FactorGraph` in `marginals`, `map_assignment` and `Solver`.

    Parameters
    ----------
    folder : str or path
        A local path, or an address such as s3://bucket/store.
    filesystem : pyarrow.fs.FileSystem, optional
        The file system in which `folder` is a path.

    Attributes
    ----------
    folder : Location
        Where the store is.
    num_variables, num_factors : int
        The size of the model. A long parity check counts as the short ones that replace it.
    shards : int
        The number of shards.
    cut : int
        The number of factors that span shards.
    balance : float
        The size of the largest shard over that of the average one.
    fields : dict
        The content of `store.json`.

    Raises
    ------
    InputError
        If `store.json` is missing, or has changed since it was written.
    """

    def __init__(self, folder: Any, filesystem: Any = None) -> None:
        self.folder = Location.of(folder, filesystem)
        self.fields = (file := self.folder / MANIFEST).read_json(FORMAT)
        if self.fields.get("digest") != _digest(self.fields):
            raise InputError(f"{file}: changed since it was written; partition the model again")
        self.shards, self.num_variables = len(self.fields["shards"]), self.fields["variables"]
        self.num_factors = sum(group["factors"] for group in self.fields["groups"])
        self.cut, self.balance = self.fields["cut"], self.fields["balance"]

    def __repr__(self) -> str:
        return f"Store({self.num_variables:,} variables in {self.shards} shards)"

    def variable_batches(self) -> Iterator[Any]:
        """Yield the rows of the model's variables as Arrow record batches, shard by shard."""
        stored = variables.stored(self.folder, [*itertools.chain(*self.fields["shards"])])
        return itertools.filterfalse(variables.hidden, stored)

    @functools.cached_property
    def node_graph(self) -> FactorGraph | None:
        """A graph of the variables alone if they go by networkx nodes, and otherwise None."""
        if variables.NODE not in self.fields["titles"]:
            return None
        return variables.whole_graph(list(self.variable_batches()))

    def summary(self) -> dict[str, Any]:
        """Return the variables, factors, shards, cut and balance as a dict for JSON."""
        sizes = {"variables": self.num_variables, "factors": self.num_factors}
        return sizes | {"shards": self.shards, "cut": self.cut, "balance": self.balance}
