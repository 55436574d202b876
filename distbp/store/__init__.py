"""Graphs larger than one process: a model on disk, its shard store, and solving from that."""

from distbp.store.manifest import Store
from distbp.store.model import ModelWriter
from distbp.store.partitioning import partition
from distbp.store.result import StoredResult

__all__ = ["ModelWriter", "Store", "StoredResult", "partition"]
