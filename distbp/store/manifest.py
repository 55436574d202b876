"""A shard store: `store.json`, and Arrow files with a record batch for each shard they touch."""

import hashlib
import json
from typing import Any

from distbp.errors import InputError
from distbp.io.places import Place

MANIFEST, FORMAT = "store.json", "distbp-store"


def write(folder: Place, facts: dict[str, Any]) -> None:
    (folder / MANIFEST).write_json(FORMAT, facts | {"digest": _digest(facts)})


def _digest(facts: dict[str, Any]) -> str:
    """Kernels trust the manifest's sizes, so it must be as it was written."""
    kept = {k: v for k, v in facts.items() if k not in ("format", "format_version", "digest")}
    return hashlib.sha256(json.dumps(kept, sort_keys=True).encode()).hexdigest()


class Store:
    """Stands in for a `FactorGraph` in `marginals` and `map_assignment`."""

    def __init__(self, folder: Any, filesystem: Any = None) -> None:
        self.folder = Place.of(folder, filesystem)
        self.facts = (self.folder / MANIFEST).read_json(FORMAT)
        if self.facts.get("digest") != _digest(self.facts):
            raise InputError(
                f"{self.folder / MANIFEST}: changed since it was written; partition the model again"
            )
        self.shards, self.num_variables = len(self.facts["shards"]), self.facts["variables"]
        self.num_factors = sum(group["factors"] for group in self.facts["groups"])
        self.cut, self.balance = self.facts["cut"], self.facts["balance"]

    def __repr__(self) -> str:
        return f"Store({self.num_variables:,} variables in {self.shards} shards)"

    def summary(self) -> dict[str, Any]:
        sizes = {"variables": self.num_variables, "factors": self.num_factors}
        return sizes | {"shards": self.shards, "cut": self.cut, "balance": self.balance}
