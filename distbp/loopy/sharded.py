"""What the drivers of loopy BP and TRW-S share: building the shards and collecting from them."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np

from distbp.errors import ContradictionError
from distbp.loopy import placement, search
from distbp.loopy.pieces import Cutter
from distbp.loopy.shard import LocalContradiction
from distbp.model.evidence import Observations
from distbp.model.graph import FactorGraph
from distbp.model.groups import merge
from distbp.options import Options
from distbp.results import Assignment, Report, States
from distbp.runtime import launch
from distbp.runtime.stopwatch import Stopwatch
from distbp.runtime.worker import Progress


class ShardedEngine:
    """The shards of one graph, kept between solves. After a failure, only `close` is safe."""

    shard_class: ClassVar[type]
    tolerates_cuts: ClassVar[bool] = False  # whether threads pay even if most factors are cut

    def __init__(self, graph: FactorGraph, options: Options, clock: Stopwatch) -> None:
        self._graph, self._options, self._clock = graph, options, clock
        self._watch = options.progress or (lambda progress: None)
        with self._clock.phase("start"):
            launch.warm_up(options.shards is not None, options.address)
        with self._clock.phase("partition"):
            self._groups, self._places = merge(graph.groups)
            self._slots = sum(group.scopes.size for group in self._groups)
            self._division = placement.divide(graph, self._groups, options, self.tolerates_cuts)
        with self._clock.phase("start"):
            self._team = placement.start_team(self._division, self._groups, options)
        try:
            with self._clock.phase("build"):
                cutter = Cutter(self._division, self._groups, compact=options.shards is not None)
                self._team.load(self.shard_class, cutter.piece)
                del cutter
                self._profiles = self._team.call("profile")
        except BaseException:
            self.close(healthy=False)
            raise

    def close(self, healthy: bool = True) -> None:
        self._team.close(healthy)

    def _prepare(self, observations: Observations, *settings: Any) -> list[Any]:
        unary = observations.log_unary()
        return self._team.call("prepare", lambda n: (*settings, self._division.take(unary, n)))

    def _gather_states(self, parts: list[np.ndarray]) -> np.ndarray:
        states = np.empty(self._graph.num_variables, np.int64)
        for shard, part in enumerate(parts):
            states[self._division.members(shard)] = part
        return states

    def _assignment(
        self,
        observations: Observations,
        states: np.ndarray,
        value: float,
        bound: float | None,
        report: Report,
        optimal: bool = False,
    ) -> Assignment:
        """Polish an assignment by local search, unless it is known to be `optimal`."""
        if bound is not None:
            optimal = bound - value <= 1e-9 * max(1, abs(bound))
        if not optimal:
            with self._clock.phase("polish"):
                problem = (self._graph, self._groups, observations)
                states, value = search.improve(*problem, states, value, bound, self._options.seed)
        report = dataclasses.replace(report, seconds=report.seconds | self._clock.read())
        if value == -math.inf:
            reason = "no assignment of non-zero probability was found"
            report = dataclasses.replace(report, converged=False, reason=reason)
        bound = None if bound is None else max(bound, value)
        return Assignment(self._graph, States.of(self._graph, states), value, bound, report)

    @contextlib.contextmanager
    def _naming_contradictions(self) -> Iterator[None]:
        try:
            yield
        except LocalContradiction as error:
            shard, local = error.args
            ids = np.arange(self._graph.num_variables)[self._division.members(shard)]
            raise ContradictionError(int(ids[local]), self._graph.name(ids[local])) from None

    def _report(self, method: str, progress: Progress, reason: str, damping: float = 0.0) -> Report:
        return Report(
            method=method,
            exact=False,
            converged=reason == "converged",
            residual=progress.residual,
            reason=reason,
            iterations=progress.sweeps,
            updates=progress.updates,
            damping=damping,
            shards=self._team.shards,
            workers=self._team.workers,
            seconds=self._clock.read(),
        )
