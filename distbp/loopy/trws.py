"""The driver of TRW-S: it tracks the bound and the best assignment, and decides when to stop."""

import dataclasses
import functools
import math
import time
from typing import Any

import numpy as np

from distbp.loopy import arithmetic, fragments
from distbp.loopy.gaps import Gaps
from distbp.loopy.sharded import ShardedEngine
from distbp.loopy.trws_shard import TrwsShard
from distbp.runtime.worker import Progress

_ROUNDING = 1e-3  # the share of the energy that float32 may add to the bound
_HARD = 1e9  # finite costs this many times the small ones would swamp them, and are capped


@dataclasses.dataclass
class _Run:
    deadline: float
    done: int = 0  # iterations
    gaps: Gaps = dataclasses.field(init=False)


class TrwsEngine(ShardedEngine):
    shard_class = TrwsShard
    _precise = False  # whether float32 has proved too coarse
    _closed_in = 0  # the iterations of the last fresh solve, if it closed its gap

    def map_assignment(self, warm: bool) -> Any:
        """After a change, a warm start stands only if it soon proves its answer the best."""
        options = self._options
        run = _Run(time.monotonic() + (options.time_limit or math.inf))
        if warm and self._repeats("map"):
            return self._recovering(
                lambda keep: self._solve(run, keep, options.max_iterations), True
            )
        self.source.forget_best()
        if warm and 0 < 4 * self._closed_in <= options.max_iterations:
            trial = self._recovering(
                lambda keep: self._solve(run, keep, self._closed_in, True), True
            )
            if trial is not None:
                return trial
        self._precise, before = False, run.done
        result = self._recovering(
            lambda keep: self._solve(run, keep, options.max_iterations), False
        )
        self._closed_in = (run.done - before) * (run.gaps.relative_gap <= options.tolerance)
        return result

    def _solve(self, run: _Run, warm: bool, limit: int, trial: bool = False) -> Any:
        """If the answer pays a cost that was capped, go on under a higher cap."""
        hardness, bound = _HARD, math.inf
        while True:
            scale, margin, cap = self._begin(run, warm, hardness)
            with self._clock.phase("solve"):
                reason, progress = self._iterate(run, limit)
            bound = min(bound, run.gaps.bound.sum() + self.source.log_constant + scale + margin)
            if reason != "converged" or run.gaps.finite.min(initial=0) > -cap:
                break
            hardness, warm = hardness * 1e6, True
        if trial and run.gaps.relative_gap > self._options.tolerance:
            return None
        with self._clock.phase("collect"):
            self.source.offer(self._team, "best_states")
        report = self._report("trws", progress, reason)
        return self.source.assignment(
            self._team, float(bound), run.gaps.relative_gap <= 1e-9, report
        )

    @functools.cached_property
    def _components(self) -> tuple[list[np.ndarray], np.ndarray]:
        """By shard, each fragment's component; by component, the norm of its factors' ranges."""
        found, squares = zip(*self._team.call("fragments"), strict=True)
        labels, count = fragments.join(found)
        return labels, np.sqrt(np.bincount(np.concatenate(labels), np.concatenate(squares), count))

    def _by_component(self, parts: list[np.ndarray]) -> np.ndarray:
        labels, count = np.concatenate(self._components[0]), len(self._components[1])
        return np.stack([np.bincount(labels, c, count) for c in np.concatenate(parts).T], axis=1)

    def _begin(self, run: _Run, warm: bool, hardness: float) -> tuple[float, float, float]:
        """Prepare the shards and make the first iteration. See `TrwsShard.prepare`."""
        team = self._team
        chosen = arithmetic.choose_for_trws(self._profiles, self._options.tolerance, self._precise)
        with self._clock.phase("build"):
            scales, margins, caps = zip(
                *self.source.prepare(team, chosen, warm, hardness), strict=True
            )
            # Independent rounding errors add up like a random walk.
            eps = float(np.finfo(chosen.algebra.dtype).eps)
            run.gaps = Gaps(eps * np.minimum(self._components[1], min(caps)))
        with self._clock.phase("solve"):
            if warm and any(team.call("remembers")):
                team.call("recall")
                self._fuse(run)
            self._check(run)
        if chosen.algebra.bits == 32 and sum(margins) > _ROUNDING * abs(run.gaps.bound.sum()):
            self._precise, run.done = True, run.done - 1
            return self._begin(run, warm, hardness)
        self._restore(chosen)
        return sum(scales), sum(margins), min(caps)

    def _check(self, run: _Run) -> None:
        """An iteration that bounds and decodes."""
        run.gaps.add_bounds(self._by_component(self._team.round("iterate", True)))
        run.done += 1
        self._fuse(run)

    def _fuse(self, run: _Run) -> None:
        taken = run.gaps.add_gains(self._by_component(self._team.round("fuse")))
        if taken.any():
            self._team.call("take_shared", [(taken[labels],) for labels in self._components[0]])

    def _iterate(self, run: _Run, limit: int) -> tuple[str, Progress]:
        options, team = dataclasses.replace(self._options, max_iterations=limit), self._team
        # Threads lose nothing by working in lockstep, and then give the same answer every time.
        work = team.run_in_rounds if options.deterministic or not options.shards else team.run_free
        first = run.done - 1
        while True:
            residual = run.gaps.residual(done := run.done - first, options.tolerance)
            reason = options.ending(residual, run.done, run.deadline)
            progress = Progress(residual, run.done * self.source.slots, self.source.slots)
            self._watch(progress)
            if reason != "converged":
                self._checkpoint(last=reason is not None)
            if reason:
                return reason, progress
            # Decoding costs about an iteration, so it grows rarer.
            more = min(1 + done // 4, 4 + done // 20, limit - 1 - run.done)
            team.tell("allow", done + more)
            work(lambda _: None)
            run.done += more
            self._check(run)
