"""Splitting a graph, and starting the team that will hold its shards."""

import weakref
from collections.abc import Sequence

import numpy as np

from distbp.loopy import splitting
from distbp.loopy.pieces import Division
from distbp.model.graph import FactorGraph
from distbp.model.groups import FactorGroup
from distbp.options import Options
from distbp.runtime import launch
from distbp.runtime.team import Team, cores

_THREAD_WORK = 150_000  # binary messages that make a thread worth starting
_DETERMINISTIC_SHARDS = 8  # the most; it must not depend on the machine

# The latest METIS partition of each graph, with what it was made for.
_partitions: weakref.WeakKeyDictionary[FactorGraph, tuple[tuple[int, ...], np.ndarray]]
_partitions = weakref.WeakKeyDictionary()


def divide(
    graph: FactorGraph, groups: Sequence[FactorGroup], options: Options, tolerates_cuts: bool
) -> Division:
    count, shards = graph.num_variables, options.shards
    states = graph.offsets[-1] / max(count, 1)
    if shards is None:
        worthwhile = max(1, splitting.total_work(groups, states) // _THREAD_WORK)
        if options.deterministic:
            shards = min(_DETERMINISTIC_SHARDS, 1 << worthwhile.bit_length() - 1)
        else:
            shards = min(options.workers or cores(), worthwhile)
        parts = splitting.id_runs(count, groups, states, shards, splitting.THREAD_CUT)
        if parts is None:
            shards = shards if tolerates_cuts else 1
            parts = splitting.breadth_first_runs(count, groups, states, shards)
        return Division(graph.offsets, parts, shards)
    purpose = (count, len(graph.groups), shards, options.seed)
    if graph not in _partitions or _partitions[graph][0] != purpose:
        parts = splitting.metis_parts(count, groups, states, shards, options.seed)
        _partitions[graph] = (purpose, parts)
    return Division(graph.offsets, _partitions[graph][1], shards)


def start_team(division: Division, groups: Sequence[FactorGroup], options: Options) -> Team:
    return launch.start(division.shards, _memory(division.offsets, groups), *options.placement)


def _memory(offsets: np.ndarray, groups: Sequence[FactorGroup]) -> int:
    """Bytes that all shards need together at their peak, if they compute in float64."""
    variables, states = len(offsets) - 1, int(offsets[-1])
    width = 1 if states == 2 * variables else -(-states // max(4 * variables, 1)) * 4
    needed = 48 * variables + 32 * states
    for group in groups:
        tables = len(group.parameters) * group.entries * (group.arity + 1)
        needed += group.scopes.size * (32 + 16 * max(width, group.arity - 1)) + 8 * tables
    return needed
