"""The driver of loopy belief propagation: it decides when the shards are done."""

import math
from collections.abc import Callable
from typing import Any

from distbp.loopy import arithmetic, decoding
from distbp.loopy.shard import Check, LoopyShard, Settings
from distbp.loopy.sharded import ShardedEngine
from distbp.loopy.sources import GraphSource
from distbp.results import Report
from distbp.runtime.worker import Progress

_FIRST_DECODING = 30  # iterations; a max-product run that lasts longer is decoded now and then


class LoopyEngine(ShardedEngine):
    shard_class = LoopyShard
    tolerates_cuts = True
    _last = ""  # of a model with zeros: the fingerprint of its last solve

    def marginals(self, warm: bool) -> Any:
        def solve(warm: bool) -> Any:
            checks = self._solve(warm, maximising=False)
            log_z = self.source.log_constant + sum(check.log_z for check in checks)
            return self.source.marginals(self._team, log_z, self._summarise(checks))

        return self._recovering(solve, self._may_keep(warm))

    def map_assignment(self, warm: bool) -> Any:
        def solve(warm: bool) -> Any:
            checks = self._solve(warm, maximising=True)
            with self._clock.phase("collect"):
                self._decode()
            converged = max(check.progress.residual for check in checks) <= self._options.tolerance
            optimal = self.source.forest and converged
            return self.source.assignment(self._team, None, optimal, self._summarise(checks))

        return self._recovering(solve, self._may_keep(warm))

    def renew(self) -> bool:
        """Take over a graph's new potentials, and keep the messages. False if that cannot be."""
        assert isinstance(self.source, GraphSource)
        if (pieces := self.source.renewed()) is not None:
            self._profiles = self._team.recovering(
                lambda _: self._team.call("renew", lambda shard: (pieces(shard).groups,))
            )
        return pieces is not None

    def _may_keep(self, warm: bool) -> bool:
        """Zeros in a loop would keep the mark of old evidence for ever."""
        if max(profile.spread for profile in self._profiles) < math.inf or self.source.forest:
            return warm
        before, self._last = self._last, self.source.fingerprint()
        return warm and before == self._last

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
