"""The driver of TRW-S: it tracks the bound and the best assignment, and decides when to stop."""

import bisect
import math
import time
from typing import Any

import numpy as np

from distbp.loopy import arithmetic
from distbp.loopy.sharded import ShardedEngine
from distbp.loopy.trws_shard import TrwsShard
from distbp.runtime.worker import Progress

_WINDOW = 10  # the fewest iterations over which a stall is judged


class TrwsEngine(ShardedEngine):
    shard_class = TrwsShard

    def map_assignment(self, warm: bool) -> Any:
        chosen = arithmetic.choose_for_trws(self._profiles, self._options.tolerance)

        def solve(warm: bool) -> Any:
            with self._clock.phase("build"):
                scales, margins = zip(*self._prepare(chosen, chosen, warm), strict=True)
            with self._clock.phase("solve"):
                bound, reason, progress = self._solve(sum(margins), warm)
            with self._clock.phase("collect"):
                self.source.offer(self._team, "best_states")
            bound += self.source.log_constant + sum(scales) + sum(margins)
            return self.source.assignment(
                self._team, bound, False, self._report("trws", progress, reason)
            )

        return self._recovering(solve, warm)

    def _solve(self, margin: float, warm: bool) -> tuple[float, str, Progress]:
        """Values here are scaled so that no factor exceeds 0: minus the value is the energy."""
        options, team = self._options, self._team
        deadline = time.monotonic() + (options.time_limit or math.inf)
        # Threads lose nothing by working in lockstep, and then give the same answer every time.
        run = team.run_in_rounds if options.deterministic or not options.shards else team.run_free
        bound, done = math.inf, 0
        worth = np.zeros(2)  # of the best assignment: minus its zeros, and its finite log value
        if recalled := warm and any(team.call("remembers")):
            team.call("recall")
            worth += np.sum(team.round("fuse"), axis=(0, 1))
            team.tell("allow", 0, True)
        history: list[tuple[int, float, float]] = []
        while True:
            bound, done = min(bound, sum(team.round("iterate", True))), done + 1
            local, shared = np.sum(team.round("fuse"), axis=0)
            improved = not (history or recalled) or tuple(shared) >= (0, 0)
            worth += local + improved * shared
            history.append((done, bound, -math.inf if worth[0] else float(worth[1])))
            residual = _residual(history, margin)
            ending = {
                "converged": residual <= options.tolerance,
                "iteration limit": done >= options.max_iterations,
                "time limit": time.monotonic() > deadline,
            }
            reason = next((reason for reason, holds in ending.items() if holds), None)
            # Decoding costs about an iteration, so it grows rarer.
            allowed = min(done + min(1 + done // 4, 4 + done // 20), options.max_iterations - 1)
            team.tell("allow", allowed, improved)
            progress = Progress(residual, done * self.source.slots, self.source.slots)
            self._watch(progress)
            if reason != "converged":
                self._checkpoint(last=reason is not None)
            if reason:
                return bound, reason, progress
            run(lambda _: None)
            done = max(done, allowed)


def _residual(history: list[tuple[int, float, float]], margin: float) -> float:
    """The gap, or what an iteration has lately taken off it, as a share of the energy."""
    done, bound, best = history[-1]
    energy = max(abs(bound), margin, 1e-300)
    residual = max(bound - best, 0) / energy
    earlier = bisect.bisect_right(history, done - max(_WINDOW, done // 2), key=lambda h: h[0]) - 1
    if earlier >= 0:
        then, old_bound, old_best = history[earlier]
        gained = old_bound - bound + (best - old_best if best > old_best else 0)
        residual = min(residual, gained / (done - then) / energy)
    return residual
