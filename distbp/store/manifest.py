"""A shard store: `store.json`, and Arrow files with a record batch for each shard they touch."""

import hashlib
import json
from typing import Any

from distbp.errors import InputError
from distbp.runtime.locations import Location

MANIFEST, FORMAT = "store.json", "distbp-store"


def write(folder: Location, fields: dict[str, Any]) -> None:
    (folder / MANIFEST).write_json(FORMAT, fields | {"digest": _digest(fields)})


def _digest(fields: dict[str, Any]) -> str:
    """Kernels trust the manifest's sizes, so it must be as it was written."""
    kept = {k: v for k, v in fields.items() if k not in ("format", "format_version", "digest")}
    return hashlib.sha256(json.dumps(kept, sort_keys=True).encode()).hexdigest()


class Store:
    """Stands in for a `FactorGraph` in `marginals` and `map_assignment`."""

    def __init__(self, folder: Any, filesystem: Any = None) -> None:
        self.folder = Location.of(folder, filesystem)
        self.fields = (self.folder / MANIFEST).read_json(FORMAT)
        if self.fields.get("digest") != _digest(self.fields):
            raise InputError(
                f"{self.folder / MANIFEST}: changed since it was written; partition the model again"
            )
        self.shards, self.num_variables = len(self.fields["shards"]), self.fields["variables"]
        self.num_factors = sum(group["factors"] for group in self.fields["groups"])
        self.cut, self.balance = self.fields["cut"], self.fields["balance"]

    def __repr__(self) -> str:
        return f"Store({self.num_variables:,} variables in {self.shards} shards)"

    def summary(self) -> dict[str, Any]:
        sizes = {"variables": self.num_variables, "factors": self.num_factors}
        return sizes | {"shards": self.shards, "cut": self.cut, "balance": self.balance}
