"""A shard store: `store.json`, and Arrow files with a record batch for each shard they touch."""

from typing import Any

from distbp.io.places import Place

MANIFEST, FORMAT = "store.json", "distbp-store"


class Store:
    """Stands in for a `FactorGraph` in `marginals` and `map_assignment`."""

    def __init__(self, folder: Any, filesystem: Any = None) -> None:
        self.folder = Place.of(folder, filesystem)
        self.facts = (self.folder / MANIFEST).read_json(FORMAT)
        with (self.folder / MANIFEST).reading():
            self.shards, self.num_variables = len(self.facts["shards"]), self.facts["variables"]
            self.num_factors = sum(group["factors"] for group in self.facts["groups"])
            self.cut, self.balance = self.facts["cut"], self.facts["balance"]

    def __repr__(self) -> str:
        return f"Store({self.num_variables:,} variables in {self.shards} shards)"

    def summary(self) -> dict[str, Any]:
        sizes = {"variables": self.num_variables, "factors": self.num_factors}
        return sizes | {"shards": self.shards, "cut": self.cut, "balance": self.balance}
