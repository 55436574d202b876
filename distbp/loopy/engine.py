"""The driver of loopy belief propagation: it builds the shards and decides when they are done."""

import contextlib
from collections.abc import Iterator

import numpy as np

from distbp.errors import ContradictionError
from distbp.loopy import arithmetic, decoding, placement, splitting
from distbp.loopy.pieces import Cutter
from distbp.loopy.shard import Check, LocalContradiction, LoopyShard, Settings
from distbp.model.evidence import Observations
from distbp.model.graph import FactorGraph
from distbp.model.groups import merge
from distbp.options import Options
from distbp.results import Assignment, Beliefs, Marginals, Report, States
from distbp.runtime.stopwatch import Stopwatch
from distbp.runtime.worker import Progress


class LoopyEngine:
    """The shards of one graph, kept between solves. After a failure, only `close` is safe."""

    def __init__(self, graph: FactorGraph, options: Options) -> None:
        self._graph, self._options, self._clock = graph, options, Stopwatch()
        with self._clock.phase("start"):
            cluster = placement.connect(options)
        with self._clock.phase("partition"):
            self._groups, self._places = merge(graph.groups)
            self._division = placement.divide(graph, self._groups, options)
            self._forest = splitting.is_forest(graph.num_variables, self._groups)
        with self._clock.phase("start"):
            self._team = placement.start_team(cluster, self._division, self._groups, options)
        try:
            with self._clock.phase("build"):
                cutter = Cutter(self._division, self._groups, compact=options.shards is not None)
                self._team.load(LoopyShard, cutter.piece)
                del cutter
                self._profiles = self._team.call("profile")
        except BaseException:
            self.close(healthy=False)
            raise

    def close(self, healthy: bool = True) -> None:
        self._team.close(healthy)

    def marginals(
        self, observations: Observations, warm: bool, factor_beliefs: bool, last: bool
    ) -> Marginals:
        """With `last`, the shards are freed before the result is put together."""
        checks = self._solve(observations, warm, maximising=False)
        with self._clock.phase("collect"):
            parts = self._team.call("beliefs")
            messages = self._team.call("log_messages") if factor_beliefs else None
            if last:
                self.close()
            values = np.zeros(self._graph.offsets[-1])
            while parts:
                self._division.put(values, len(parts) - 1, parts.pop())
            beliefs = Beliefs(self._graph, values)
            joint = None if messages is None else self._factor_beliefs(messages, beliefs)
        log_z = self._graph.log_constant + sum(check.log_z for check in checks)
        return Marginals(self._graph, beliefs, log_z, self._report(checks), joint)

    def map_assignment(self, observations: Observations, warm: bool) -> Assignment:
        checks = self._solve(observations, warm, maximising=True)
        with self._clock.phase("collect"):
            plans = decoding.take_turns(self._team.call("begin_decoding"))
            self._team.call("plan_decoding", plans.__getitem__)
            for turn in range(1 + max(turns.max(initial=0) for turns, _ in plans)):
                self._team.round("decode", turn)
            states = np.empty(self._graph.num_variables, np.int64)
            for shard, part in enumerate(self._team.call("end_decoding")):
                states[self._division.members(shard)] = part
            value = observations.log_value(states)
        named = States.of(self._graph, states)
        return Assignment(self._graph, named, value, None, self._report(checks))

    def _solve(self, observations: Observations, warm: bool, maximising: bool) -> list[Check]:
        options, team = self._options, self._team
        threshold = options.tolerance / 2
        settings = Settings(
            arithmetic=arithmetic.choose(self._profiles, maximising, options.tolerance),
            schedule=options.schedule,
            threshold=threshold,
            damping=options.damping,
            max_iterations=options.max_iterations,
            time_limit=options.time_limit,
            forest=self._forest,
            warm=warm,
        )
        lockstep = options.deterministic or options.schedule == "synchronous"
        watch = options.progress or (lambda progress: None)
        with self._naming_contradictions():
            with self._clock.phase("build"):
                self._prepare(settings, observations.log_unary())
            with self._clock.phase("solve"):
                while True:
                    (team.run_in_rounds if lockstep else team.run_free)(watch)
                    # If the check fails, changes that were too small to pass on have added up.
                    threshold = max(threshold * 0.7, options.tolerance / 8)
                    checks: list[Check] = team.round("check", threshold)
                    progress = Progress.combine(check.progress for check in checks)
                    watch(progress)
                    if progress.residual <= options.tolerance or any(c.spent for c in checks):
                        return checks

    def _prepare(self, settings: Settings, unary: np.ndarray) -> None:
        self._team.call("prepare", lambda shard: (settings, self._division.take(unary, shard)))

    @contextlib.contextmanager
    def _naming_contradictions(self) -> Iterator[None]:
        try:
            yield
        except LocalContradiction as error:
            shard, local = error.args
            ids = np.arange(self._graph.num_variables)[self._division.members(shard)]
            raise ContradictionError(int(ids[local]), self._graph.name(ids[local])) from None

    def _report(self, checks: list[Check]) -> Report:
        progress = Progress.combine(check.progress for check in checks)
        converged = progress.residual <= self._options.tolerance
        return Report(
            method="loopy",
            exact=False,
            converged=converged,
            residual=progress.residual,
            reason="converged" if converged else next(c.spent for c in checks if c.spent),
            iterations=progress.sweeps,
            updates=progress.updates,
            damping=max(check.damping for check in checks),
            shards=self._team.shards,
            workers=self._team.workers,
            seconds=self._clock.read(),
        )

    def _factor_beliefs(
        self, messages: list[dict[int, list[np.ndarray]]], beliefs: Beliefs
    ) -> list[np.ndarray]:
        """b(x) is proportional to psi(x) times the product of the messages that reach it."""
        merged = []
        for number, group in enumerate(self._groups):
            tables = group.log_tables(self._graph.offsets)
            joint = np.broadcast_to(tables, (len(group), *tables.shape[1:])).copy()
            routes = self._division.route(group)
            for axis, size in enumerate(joint.shape[1:]):
                sent = np.full((len(group), size), -np.inf)
                for rows, shard in zip(routes, messages, strict=True):
                    if len(rows):
                        sent[rows, : shard[number][axis].shape[1]] = shard[number][axis]
                # Messages may hold a tiny floor in place of a zero.
                sent[beliefs[group.scopes[:, axis]] == 0] = -np.inf
                np.moveaxis(joint, axis + 1, 0)[...] += sent.T.reshape(
                    size, -1, *[1] * (group.arity - 1)
                )
            merged.append(_normalise(joint))
        joints = []
        for number, group in enumerate(self._graph.groups):
            if number in self._places:
                joined, span = self._places[number]
                index: list[slice] = [span, *map(slice, group.shape(self._graph.offsets))]
                joints.append(merged[joined][tuple(index)])
            else:
                joints.append(beliefs[group.scopes[:, 0]])
        return joints


def _normalise(logs: np.ndarray) -> np.ndarray:
    axes = tuple(range(1, logs.ndim))
    top = logs.max(axis=axes, keepdims=True)
    weights = np.exp(logs - np.where(top > -np.inf, top, 0))
    return weights / np.maximum(weights.sum(axis=axes, keepdims=True), 1)
