"""Balanced graph partitioning: METIS behind input checks and a cheap contraction."""

from partitioner.graph import Graph
from partitioner.multilevel import Partition, partition

__all__ = ["Graph", "Partition", "partition"]
