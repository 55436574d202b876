"""The driver of TRW-S: it tracks the bound and the best assignment, and decides when to stop."""

import bisect
import dataclasses
import math
import time
from typing import Any

import numpy as np

from distbp.loopy import arithmetic
from distbp.loopy.sharded import ShardedEngine
from distbp.loopy.trws_shard import TrwsShard
from distbp.runtime.worker import Progress

_WINDOW = 10  # the fewest iterations over which a stall is judged
_CLOSING = 0.03  # a gap is still closing if the bound took this share off it in the second half
_ROUNDING = 1e-3  # the share of the energy that float32 may add to the bound
_HARD = 1e9  # finite costs this many times the small ones would swamp them, and are capped
History = list[tuple[int, float, float, float]]  # by check: iterations, bound, best, latest


@dataclasses.dataclass
class _Run:
    """Values are scaled so that no factor exceeds 0: minus the value is the energy."""

    deadline: float
    done: int = 0  # iterations
    bound: float = math.inf  # the lowest so far
    latest: float = math.inf  # the last iteration's bound, which on shards may rise
    # Of the best assignment: minus its zeros, and its finite log value. Empty if there is none.
    worth: np.ndarray = dataclasses.field(default_factory=lambda: np.empty(0))

    @property
    def best(self) -> float:
        return -math.inf if self.worth[0] else float(self.worth[1])


class TrwsEngine(ShardedEngine):
    shard_class = TrwsShard
    _precise = False  # whether float32 has proved too coarse

    def map_assignment(self, warm: bool) -> Any:
        return self._recovering(self._solve, warm)

    def _solve(self, warm: bool) -> Any:
        """If the answer pays a cost that was capped, go on under a higher cap."""
        run = _Run(time.monotonic() + (self._options.time_limit or math.inf))
        hardness, bound = _HARD, math.inf
        while True:
            scale, margin, cap = self._begin(run, warm, hardness)
            with self._clock.phase("solve"):
                reason, progress = self._iterate(run, margin)
            bound = min(bound, run.bound + self.source.log_constant + scale + margin)
            if reason != "converged" or run.worth[1] > -cap:
                break
            hardness, warm = hardness * 1e6, True
        with self._clock.phase("collect"):
            self.source.offer(self._team, "best_states")
        report = self._report("trws", progress, reason)
        return self.source.assignment(self._team, bound, False, report)

    def _begin(self, run: _Run, warm: bool, hardness: float) -> tuple[float, float, float]:
        """Prepare the shards and make the first iteration. See `TrwsShard.prepare`."""
        team = self._team
        chosen = arithmetic.choose_for_trws(self._profiles, self._options.tolerance, self._precise)
        with self._clock.phase("build"):
            scales, margins, caps = zip(
                *self.source.prepare(team, chosen, warm, hardness), strict=True
            )
        with self._clock.phase("solve"):
            run.bound, run.worth = math.inf, np.empty(0)
            if warm and any(team.call("remembers")):
                team.call("recall")
                self._fuse(run)
            self._check(run)
        if chosen.algebra.bits == 32 and sum(margins) > _ROUNDING * abs(run.bound):
            self._precise, run.done = True, run.done - 1
            return self._begin(run, warm, hardness)
        self._restore(chosen)
        return sum(scales), sum(margins), min(caps)

    def _check(self, run: _Run) -> None:
        """An iteration that bounds and decodes."""
        run.latest, run.done = sum(self._team.round("iterate", True)), run.done + 1
        run.bound = min(run.bound, run.latest)
        self._fuse(run)

    def _fuse(self, run: _Run) -> None:
        local, shared = np.sum(self._team.round("fuse"), axis=0)
        if taken := not len(run.worth) or tuple(shared) >= (0, 0):
            self._team.call("take_shared")
        run.worth = local + taken * shared + (run.worth if len(run.worth) else 0)

    def _iterate(self, run: _Run, margin: float) -> tuple[str, Progress]:
        options, team = self._options, self._team
        # Threads lose nothing by working in lockstep, and then give the same answer every time.
        work = team.run_in_rounds if options.deterministic or not options.shards else team.run_free
        history: History = []
        first = run.done - 1
        while True:
            history.append((done := run.done - first, run.bound, run.best, run.latest))
            residual = _residual(history, margin)
            reason = options.ending(residual, run.done, run.deadline)
            progress = Progress(residual, run.done * self.source.slots, self.source.slots)
            self._watch(progress)
            if reason != "converged":
                self._checkpoint(last=reason is not None)
            if reason:
                return reason, progress
            # Decoding costs about an iteration, so it grows rarer.
            more = min(1 + done // 4, 4 + done // 20, options.max_iterations - 1 - run.done)
            team.tell("allow", done + more)
            work(lambda _: None)
            run.done += more
            self._check(run)


def _residual(history: History, margin: float) -> float:
    """The gap, or what an iteration has lately taken off it, as a share of the energy."""
    done, bound, best, _ = history[-1]
    energy = max(abs(bound), margin, 1e-300)
    gap = max(bound - best, 0)
    earlier = bisect.bisect_right(history, done - max(_WINDOW, done // 2), key=lambda h: h[0]) - 1
    if earlier < 0:
        return gap / energy
    then, old_bound, old_best, _ = history[earlier]
    # One lucky low bound must not hide that the others are still on their way down.
    highest = max(latest for *_, latest in history[earlier:])
    gained = highest - bound + (best - old_best if best > old_best else 0)
    # A large region flips only when the bound is nearly there, so a wide gap earns more patience.
    patience = gap / 100 if old_bound - bound > _CLOSING * gap else 0
    return min(gap, max(gained / (done - then), patience)) / energy
