"""Cutting a graph into subgraphs: the rows that each shard is built from."""

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np

from distbp.kernels import cutting, rows
from distbp.model.groups import FactorGroup
from distbp.model.potentials import Potential
from partitioner.traversal import sort_by


@dataclasses.dataclass
class LocalGroup:
    """The factors of one group that touch a subgraph, in the group's order."""

    number: int
    scopes: np.ndarray  # (factors, arity) local ids
    kind: type[Potential]
    parameters: np.ndarray
    rows: np.ndarray  # each factor's row of `parameters`; a single row serves all


@dataclasses.dataclass
class Subgraph:
    """Local ids count a shard's own variables, then its ghosts.

    A ghost stands for another shard's variable in one factor.
    """

    states: np.ndarray  # (variables + ghosts,)
    ghost_owner: np.ndarray  # (ghosts,)
    groups: list[LocalGroup]

    @property
    def variables(self) -> int:
        return len(self.states) - len(self.ghost_owner)


class Partition:
    """The variables of each shard; moves columns between the graph's order and the shards'."""

    def __init__(self, offsets: np.ndarray, parts: np.ndarray, shards: int) -> None:
        self.offsets, self.parts, self.shards = offsets, parts, shards
        self.members: list[slice | np.ndarray]  # by shard, an index of its ids in rising order
        if (parts[1:] >= parts[:-1]).all():
            bounds = np.searchsorted(parts, np.arange(shards + 1, dtype=parts.dtype)).tolist()
            self.members = list(map(slice, bounds, bounds[1:]))
        else:
            (ids,) = sort_by(parts.view(np.uint32), np.arange(len(parts), dtype=np.uint32))
            self.members = list(np.split(ids, np.cumsum(np.bincount(parts, minlength=shards))))

    def states(self, index: slice | np.ndarray) -> np.ndarray:
        counts = self.offsets[:-1][index]
        out = np.empty(len(counts), np.uint32)
        return np.subtract(self.offsets[1:][index], counts, out=out, casting="unsafe")

    def take(self, column: np.ndarray, shard: int) -> np.ndarray:
        """The shard's rows of a per-state column."""
        members = self.members[shard]
        if isinstance(members, slice):
            return column[self.offsets[members.start] : self.offsets[members.stop]]
        packed = np.empty(self.states(members).sum())
        rows.take_rows(column, self.offsets, members, packed)
        return packed

    def put(self, column: np.ndarray, shard: int, packed: np.ndarray) -> None:
        """The reverse of `take`, into a column of zeros."""
        members = self.members[shard]
        if isinstance(members, slice):
            self.take(column, shard)[:] = packed
        else:
            rows.add_rows(column, self.offsets, members, packed)

    def route(self, group: FactorGroup) -> list[np.ndarray]:
        """For each shard, the rows of `group` that touch it."""
        return route(group.scopes, self.parts, self.shards)


def route(scopes: np.ndarray, parts: np.ndarray, shards: int) -> list[np.ndarray]:
    ends = np.zeros(shards + 1, np.int64)
    cutting.route_rows(scopes, parts, ends[1:], np.empty(0, np.uint32))
    np.cumsum(ends, out=ends)
    routed = np.empty(ends[-1], np.uint32)
    cutting.route_rows(scopes, parts, ends[:-1].copy(), routed)
    return [routed[start:stop] for start, stop in itertools.pairwise(ends)]


class Splitter:
    """Makes the subgraph of any shard; several threads may ask at once."""

    def __init__(self, partition: Partition, groups: Sequence[FactorGroup], compact: bool) -> None:
        """Subgraphs that are not `compact` refer to the graph's parameters in place of a copy."""
        self._partition, self._groups, self._compact = partition, groups, compact
        self._routes = [partition.route(group) for group in groups]
        self._ranks = np.empty(len(partition.parts), np.uint32)
        cutting.rank_in_part(partition.parts, np.zeros(partition.shards, np.int64), self._ranks)

    def subgraph(self, shard: int) -> Subgraph:
        parts = self._partition.parts
        states = self._partition.states(self._partition.members[shard])
        ghosts, groups, count = [np.empty(0, np.uint32)], [], len(states)
        for number, (group, routes) in enumerate(zip(self._groups, self._routes, strict=True)):
            routed = routes[shard]
            if not len(routed):
                continue
            scopes = np.empty((len(routed), group.arity), np.uint32)
            outsiders = np.empty(len(routed) * (group.arity - 1), np.uint32)
            added = cutting.localise(
                group.scopes, routed, parts, self._ranks, shard, count, scopes, outsiders
            )
            ghosts.append(outsiders[:added])
            count += added
            used = np.zeros(1, np.uint32) if group.shared else routed
            parameters = group.parameters
            if self._compact:
                parameters, used = parameters[used], np.arange(len(used), dtype=np.uint32)
            groups.append(LocalGroup(number, scopes, group.kind, parameters, used))
        outsiders = np.concatenate(ghosts)
        states = np.concatenate((states, self._partition.states(outsiders)))
        return Subgraph(states, parts[outsiders], groups)
