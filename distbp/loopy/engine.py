"""The driver of loopy belief propagation: it decides when the shards are done."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from distbp.loopy import arithmetic, decoding
from distbp.loopy.shard import Check, LoopyShard, Settings
from distbp.loopy.sharded import ShardedEngine
from distbp.loopy.sources import GraphSource
from distbp.results import Report
from distbp.runtime.worker import Progress

_FIRST_DECODING = 30  # iterations; a max-product run that lasts longer is decoded now and then
_MOST_TIGHTENINGS = 50  # each costs a few sweeps, so more would cost as much as a fresh solve


class LoopyEngine(ShardedEngine):
    shard_class = LoopyShard
    tolerates_cuts = True
    _unique: bool | None = None  # whether sum-product provably has one fixed point

    def marginals(self, warm: bool) -> Any:
        def solve(warm: bool) -> Any:
            checks = self._solve(warm, maximising=False)
            has_zeros = max(profile.spread for profile in self._profiles) == math.inf
            doubtful = has_zeros and not self.source.forest
            return self.source.marginals(
                self._team, *self._log_z(checks), doubtful, self._summarise(checks)
            )

        # Where there are several fixed points, a warm start would stay near the last one.
        keep = warm and (
            self._plainly_unique() or self._repeats("marginals") or self._proves_unique()
        )
        return self._recovering(solve, keep)

    def map_assignment(self, warm: bool) -> Any:
        def solve(warm: bool) -> Any:
            checks = self._solve(warm, maximising=True)
            with self._clock.phase("collect"):
                self._decode()
            converged = max(check.progress.residual for check in checks) <= self._options.tolerance
            optimal = self.source.forest and converged
            return self.source.assignment(self._team, None, optimal, self._summarise(checks))

        if not (repeated := warm and self._repeats("map")):
            self.source.forget_best()
        return self._recovering(solve, repeated or (warm and self.source.forest))

    def renew(self) -> bool:
        """Take over a graph's new potentials, and keep the messages. False if that cannot be."""
        assert isinstance(self.source, GraphSource)
        if (pieces := self.source.renewed()) is not None:
            self._unique = None
            self._profiles = self._team.recovering(
                lambda _: self._team.call("renew", lambda shard: (pieces(shard).groups,))
            )
        return pieces is not None

    def _plainly_unique(self) -> bool:
        """The test of `uniqueness`, as if every factor and variable were the worst one."""
        spread, degree, arity = np.max([(p.spread, p.degree, p.arity) for p in self._profiles], 0)
        weak = spread < math.inf and (degree - 1) * (arity - 1) * math.tanh(spread / 2) < 1
        return weak or self.source.forest

    def _proves_unique(self) -> bool:
        def tighten(again: bool) -> bool:
            self._team.call("begin_distances")
            before = math.inf
            for _ in range(_MOST_TIGHTENINGS):
                left = sum(self._team.round("tighten_distances"))
                if not 0 < left < 0.99 * before:
                    break
                before = left
            return not left

        if self._unique is None and self._solves:
            has_zeros = max(profile.spread for profile in self._profiles) == math.inf
            self._unique = not has_zeros and self._team.recovering(tighten)
        return bool(self._unique)

    def _log_z(self, checks: list[Check]) -> tuple[float | None, str | None]:
        """The Bethe estimate, or None and the reason if it cannot be right."""
        constant = self.source.log_constant
        log_z = constant + sum(check.log_z for check in checks)
        low, high = constant + np.sum(self._team.call("log_z_bounds"), axis=0)
        # Each of the estimate's terms is rounded, perhaps to float32.
        below, above = 1e-6 * (self.source.slots + np.abs([low, high]))
        if low - below <= log_z <= high + above:
            return float(log_z), None
        return None, (
            f"the Bethe estimate lies outside {low:.6g} to {high:.6g}, "
            "the bounds that the tables themselves set"
        )

    def _decode(self) -> None:
        plans = decoding.take_turns(self._team.call("begin_decoding"))
        self._team.call("plan_decoding", plans)
        for turn in range(1 + max(turns.max(initial=0) for turns, _ in plans)):
            self._team.round("decode", turn)
        self.source.offer(self._team, "end_decoding")

    def _solve(self, warm: bool, maximising: bool) -> list[Check]:
        options, team, forest = self._options, self._team, self.source.forest
        threshold, limit = options.tolerance / 2, options.max_iterations
        allowed = min(_FIRST_DECODING, limit) if maximising and not forest else limit
        settings = Settings(
            arithmetic=arithmetic.choose(self._profiles, maximising, options.tolerance),
            schedule=options.schedule,
            threshold=threshold,
            damping=options.damping,
            allowed=allowed,
            time_limit=options.time_limit,
            forest=forest,
            warm=warm,
        )
        lockstep = options.deterministic or options.schedule == "synchronous"
        with self._clock.phase("build"):
            self.source.prepare(team, settings)
            self._restore(settings.arithmetic)
        with self._clock.phase("solve"):
            while True:
                if not (team.run_in_rounds if lockstep else team.run_free)(self._watch, self._due):
                    self._checkpoint()
                    continue
                # If the check fails, changes that were too small to pass on have added up.
                threshold = max(threshold * 0.7, options.tolerance / 8)
                checks: list[Check] = team.round("check", threshold)
                progress = Progress.combine(check.progress for check in checks)
                self._watch(progress)
                spent = {check.spent for check in checks} - {None}
                if progress.residual <= options.tolerance:
                    return checks
                if spent == {"iteration limit"} and allowed < limit:
                    self._decode()
                    allowed = min(allowed + allowed // 3, limit)
                    team.round("allow", allowed)
                elif spent:
                    self._checkpoint(last=True)
                    return checks

    def _summarise(self, checks: list[Check]) -> Callable[[], Report]:
        progress = Progress.combine(check.progress for check in checks)
        converged = progress.residual <= self._options.tolerance
        reason = "converged" if converged else max(check.spent or "" for check in checks)
        return self._report("loopy", progress, reason, max(check.damping for check in checks))
