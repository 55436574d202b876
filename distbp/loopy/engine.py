"""The driver of loopy belief propagation: it decides when the shards are done."""

import functools
import math
from collections.abc import Callable

import numpy as np

from distbp.loopy import arithmetic, decoding, splitting
from distbp.loopy.shard import Check, LoopyShard, Settings
from distbp.loopy.sharded import ShardedEngine
from distbp.model.evidence import Observations
from distbp.results import Assignment, Beliefs, Marginals, Report
from distbp.runtime.worker import Progress

_FIRST_DECODING = 30  # iterations; a max-product run that lasts longer is decoded now and then


class LoopyEngine(ShardedEngine):
    shard_class = LoopyShard
    tolerates_cuts = True

    @functools.cached_property
    def _forest(self) -> bool:
        return splitting.is_forest(self._graph.num_variables, self._groups)

    def marginals(
        self, observations: Observations, warm: bool, factor_beliefs: bool, last: bool
    ) -> Marginals:
        """With `last`, the shards are freed before the result is put together."""
        checks = self._solve(observations, warm)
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
        return Marginals(self._graph, beliefs, log_z, self._summarise(checks), joint)

    def map_assignment(self, observations: Observations, warm: bool) -> Assignment:
        best, top = np.empty(0), -math.inf

        def decode() -> None:
            nonlocal best, top
            plans = decoding.take_turns(self._team.call("begin_decoding"))
            self._team.call("plan_decoding", plans.__getitem__)
            for turn in range(1 + max(turns.max(initial=0) for turns, _ in plans)):
                self._team.round("decode", turn)
            states = self._gather_states(self._team.call("end_decoding"))
            if (value := observations.log_value(states)) >= top:
                best, top = states, value

        checks = self._solve(observations, warm, decode)
        with self._clock.phase("collect"):
            decode()
        report = self._summarise(checks)
        optimal = self._forest and report.converged and top > -math.inf
        return self._assignment(observations, best, top, None, report, optimal)

    def _solve(
        self, observations: Observations, warm: bool, decode: Callable[[], None] | None = None
    ) -> list[Check]:
        """Run max-product if there is something to `decode` with, otherwise sum-product."""
        options, team = self._options, self._team
        threshold, limit = options.tolerance / 2, options.max_iterations
        allowed = min(_FIRST_DECODING, limit) if decode and not self._forest else limit
        settings = Settings(
            arithmetic=arithmetic.choose(self._profiles, bool(decode), options.tolerance),
            schedule=options.schedule,
            threshold=threshold,
            damping=options.damping,
            allowed=allowed,
            time_limit=options.time_limit,
            forest=self._forest,
            warm=warm,
        )
        lockstep = options.deterministic or options.schedule == "synchronous"
        with self._naming_contradictions():
            with self._clock.phase("build"):
                self._prepare(observations, settings)
            with self._clock.phase("solve"):
                while True:
                    (team.run_in_rounds if lockstep else team.run_free)(self._watch)
                    # If the check fails, changes that were too small to pass on have added up.
                    threshold = max(threshold * 0.7, options.tolerance / 8)
                    checks: list[Check] = team.round("check", threshold)
                    progress = Progress.combine(check.progress for check in checks)
                    self._watch(progress)
                    spent = {check.spent for check in checks} - {None}
                    if progress.residual <= options.tolerance:
                        return checks
                    if decode and spent == {"iteration limit"} and allowed < limit:
                        decode()
                        allowed = min(allowed + allowed // 3, limit)
                        team.round("allow", allowed)
                    elif spent:
                        return checks

    def _summarise(self, checks: list[Check]) -> Report:
        progress = Progress.combine(check.progress for check in checks)
        converged = progress.residual <= self._options.tolerance
        reason = "converged" if converged else max(check.spent or "" for check in checks)
        return self._report("loopy", progress, reason, max(check.damping for check in checks))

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
