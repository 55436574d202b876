"""Where an engine's shards come from, and where their results go."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from distbp.errors import ContradictionError
from distbp.exact.separate import ExactPart
from distbp.io.checkpoints import fingerprint
from distbp.kernels import joints
from distbp.loopy import placement, search, splitting
from distbp.loopy.pieces import Cutter, Piece
from distbp.model.evidence import Observations
from distbp.model.graph import FactorGraph
from distbp.model.groups import merge
from distbp.options import Options
from distbp.results import Assignment, Beliefs, Marginals, Report
from distbp.runtime.stopwatch import Stopwatch
from distbp.runtime.team import Team

Finish = Callable[[], Report]  # the report, with the clock as it then stands
_SEARCH_STEPS = 4_000_000  # about 20 ms


class Source(Protocol):
    """A graph in memory or a shard store, with the evidence of the present solve."""

    slots: int
    log_constant: float

    @property
    def forest(self) -> bool: ...

    def start(self) -> Team: ...

    def load(self, team: Team, shard_class: type) -> None: ...

    def prepare(self, team: Team, *settings: Any) -> list[Any]:
        """Call each shard's `prepare` with these and its log unaries."""

    def fingerprint(self) -> str: ...

    def contradiction(self, shard: int, local: int) -> ContradictionError: ...

    def marginals(
        self, team: Team, log_z: float | None, reason: str | None, doubtful: bool, finish: Finish
    ) -> Any:
        """`reason` says why `log_z` is None. If `doubtful`, no assignment may be possible."""

    def forget_best(self) -> None: ...

    def offer(self, team: Team, method: str) -> None:
        """Take the states that this method of the shards gives, if they are the best so far."""

    def assignment(self, team: Team, bound: float | None, optimal: bool, finish: Finish) -> Any: ...


def flagged(report: Report, value: float) -> Report:
    reason = "no assignment of non-zero probability was found"
    return (
        report if value > -math.inf else dataclasses.replace(report, converged=False, reason=reason)
    )


class GraphSource:
    def __init__(
        self,
        graph: FactorGraph,
        options: Options,
        tolerates_cuts: bool,
        pairwise: bool,
        clock: Stopwatch,
    ) -> None:
        """If `pairwise`, wider factors are left out: they must lie in the exact parts."""
        self._graph, self._options, self._clock = graph, options, clock
        self._groups, self._places = merge(graph.groups)
        self._left_out = [group for group in self._groups if pairwise and group.arity > 2]
        self._groups = [group for group in self._groups if not pairwise or group.arity == 2]
        self.slots = sum(group.scopes.size for group in self._groups)
        self._division = placement.divide(graph, self._groups, options, tolerates_cuts)
        self.forget_best()

    def ask(
        self,
        observations: Observations,
        parts: Sequence[ExactPart],
        factor_beliefs: bool = False,
        last: bool = False,
    ) -> None:
        """With `last`, threads give up their shards before the result is put together."""
        self._observations, self._joints, self._last = observations, factor_beliefs, last
        self._parts, self.log_constant = parts, self._graph.log_constant
        states = np.zeros(self._graph.num_variables * bool(parts), np.int64)
        for part in parts:
            observations.variables = np.append(observations.variables, part.variables)
            observations.states = np.append(observations.states, part.states)
            states[part.variables] = part.states
            self.log_constant += part.log_ratio
        self.log_constant += sum(group.log_values(states).sum() for group in self._left_out)

    def forget_best(self) -> None:
        self._best = np.empty(0, np.int64)

    @functools.cached_property
    def forest(self) -> bool:
        return splitting.is_forest(self._graph.num_variables, self._groups)

    def start(self) -> Team:
        return placement.start_team(self._division, self._groups, self._options)

    def load(self, team: Team, shard_class: type) -> None:
        team.load(shard_class, self._pieces())

    def renewed(self) -> Callable[[int], Piece] | None:
        """The pieces with the graph's present potentials, if its groups still merge as they did."""
        groups, places = merge(self._graph.groups)
        if places != self._places:
            return None
        self._groups[:] = groups  # in place: a lost shard is cut from this list again
        return self._pieces()

    def _pieces(self) -> Callable[[int], Piece]:
        return Cutter(self._division, self._groups, compact=self._options.shards is not None).piece

    def prepare(self, team: Team, *settings: Any) -> list[Any]:
        unary = self._observations.log_unary()
        return team.call("prepare", lambda shard: (*settings, self._division.take(unary, shard)))

    def fingerprint(self) -> str:
        factors = [part for g in self._groups for part in (g.kind.__name__, g.scopes, g.parameters)]
        return fingerprint(
            [self._graph.offsets, self._observations.log_unary(), self._division.parts, *factors]
        )

    def contradiction(self, shard: int, local: int) -> ContradictionError:
        members = np.arange(self._graph.num_variables)[self._division.members(shard)]
        return self._graph.contradiction(members[local])

    def marginals(
        self, team: Team, log_z: float | None, reason: str | None, doubtful: bool, finish: Finish
    ) -> Marginals:
        with self._clock.phase("collect"):
            parts = team.call("beliefs")
            messages = team.call("log_messages") if self._joints else None
            if self._last and self._options.shards is None:
                team.close()
            values = np.zeros(self._graph.offsets[-1])
            while parts:
                self._division.put(values, len(parts) - 1, parts.pop())
            beliefs = Beliefs(self._graph, values)
            joint = None if messages is None else self._factor_beliefs(messages, beliefs)
            for part in self._parts:
                part.fill(values, joint)
            if doubtful:
                self._look_for_contradiction(values)
        return Marginals.of(self._graph, values, log_z, finish(), joint, log_z_reason=reason)

    def offer(self, team: Team, method: str) -> None:
        states = np.empty(self._graph.num_variables, np.int64)
        for shard, part in enumerate(team.call(method)):
            states[self._division.members(shard)] = part
        if len(self._best):
            unary = self._observations.log_unary()
            states = search.fuse(self._graph, self._groups, unary, self._best, states)
        self._best = states

    def assignment(
        self, team: Team, bound: float | None, optimal: bool, finish: Finish
    ) -> Assignment:
        """Polished by local search, unless it is known to be `optimal`."""
        value = self._observations.log_value(states := self._best)
        if not optimal or value == -math.inf:
            with self._clock.phase("polish"):
                problem = (self._graph, self._groups, self._observations.log_unary(), states)
                # On a large graph, TRW-S leaves little for single moves.
                how = (value > -math.inf, bound is None, self._options.seed)
                self._best = search.improve(*problem, *how)
                if self._best is not states:
                    value = self._observations.log_value(self._best)
        bound = None if bound is None else max(bound, value)
        return Assignment.of(self._graph, self._best.copy(), value, bound, flagged(finish(), value))

    def _look_for_contradiction(self, beliefs: np.ndarray) -> None:
        """Messages notice only what arc consistency does. Backtrack for a little while."""
        graph, starts = self._graph, self._graph.offsets[:-1]
        peaks = np.flatnonzero(beliefs == np.maximum.reduceat(beliefs, starts).repeat(graph.states))
        likeliest = peaks[np.searchsorted(peaks, starts)] - starts
        if self._observations.log_value(likeliest) == -math.inf:
            unary, steps = self._observations.log_unary(), _SEARCH_STEPS + 20 * self.slots
            search.find_possible(graph, self._groups, unary, likeliest, steps)

    def _factor_beliefs(
        self, messages: list[dict[int, np.ndarray]], beliefs: Beliefs
    ) -> list[np.ndarray]:
        """b(x) is proportional to psi(x) times the product of the messages that reach it."""
        merged = []
        for number, group in enumerate(self._groups):
            tables = group.log_tables(self._graph.offsets)
            joint, shape = np.empty((len(group), *tables.shape[1:])), np.array(tables.shape[1:])
            sent = np.full((len(group), group.arity, shape.max()), -np.inf)
            for routed, shard in zip(self._division.route(group), messages, strict=True):
                if len(routed):
                    sent[routed, :, : shard[number].shape[2]] = shard[number]
            flat = joint.reshape(len(group), -1)
            given = (group.scopes, shape, sent, beliefs.offsets, beliefs.values)
            joints.log_beliefs(np.ascontiguousarray(tables).reshape(len(tables), -1), *given, flat)
            joints.normalise(np.exp(flat, out=flat))
            merged.append(joint)
        found = []
        for number, group in enumerate(self._graph.groups):
            if number in self._places:
                joined, span = self._places[number]
                whole = len(group) == len(merged[joined])
                sizes = () if whole else group.shape(self._graph.offsets)
                index: list[slice] = [span, *map(slice, sizes)]
                found.append(merged[joined][tuple(index)])
            else:
                found.append(beliefs.at(group.scopes[:, 0]))
        return found
