"""What the drivers of loopy BP and TRW-S share: the team, its recovery, and checkpoints."""

import math
import time
from collections.abc import Callable
from typing import Any, ClassVar

from distbp.errors import ContradictionError, OutputError
from distbp.io import places
from distbp.io.checkpoints import Checkpoints, fingerprint
from distbp.loopy.arithmetic import Arithmetic
from distbp.loopy.shard import LocalContradiction
from distbp.loopy.sources import Source
from distbp.options import Options
from distbp.results import Report
from distbp.runtime.stopwatch import Stopwatch
from distbp.runtime.worker import Progress


class ShardedEngine:
    """The shards of one graph, kept between solves. After a failure, only `close` is safe."""

    shard_class: ClassVar[type]
    tolerates_cuts: ClassVar[bool] = False  # whether threads pay even if most factors are cut

    def __init__(self, source: Source, options: Options, clock: Stopwatch) -> None:
        self.source, self._options, self._clock = source, options, clock
        self._watch = options.progress or (lambda progress: None)
        self._checkpoints: Checkpoints | None = None
        self._solves, self._last = 0, (-1, "", "")  # the number, task and model of a solve
        with clock.phase("start"):
            self._team = source.start()
        try:
            with clock.phase("build"):
                source.load(self._team, self.shard_class)
                self._profiles = self._team.recovering(lambda _: self._team.call("profile"))
        except BaseException:
            self.close(healthy=False)
            raise

    def close(self, healthy: bool = True) -> None:
        self._team.close(healthy)

    def _repeats(self, task: str) -> bool:
        """Whether the last solve had this task, model and evidence."""
        before, self._last = self._last, (self._solves, task, self.source.fingerprint())
        return before == (self._solves - 1, *self._last[1:])

    def _recovering(self, solve: Callable[[bool], Any], warm: bool) -> Any:
        """After a loss the survivors go on from their messages, unless the bits must repeat."""
        if self.source.log_constant == -math.inf:
            raise ContradictionError(None)
        resume = not self._options.deterministic
        self._solves += 1
        try:
            return self._team.recovering(lambda again: solve(resume if again else warm))
        except LocalContradiction as error:
            raise self.source.contradiction(*error.args) from None

    def _restore(self, chosen: Arithmetic) -> None:
        """Shards that have no messages of their own take those of the last checkpoint."""
        options, team = self._options, self._team
        if options.checkpoint is not None:
            run = {
                "method or task": f"{self.shard_class.__name__} {chosen.algebra.maximising}",
                "number of shards or threads": str(team.shards),
                "model, evidence or seed": self.source.fingerprint(),
                "tolerance or kind of processor": fingerprint([chosen.algebra, chosen.binary]),
            }
            self._checkpoints = Checkpoints(options.checkpoint, run, options.checkpoint_interval)
            with places.visible(self._checkpoints.folder) as probe:
                places.require_seen(self._checkpoints.folder, team.everywhere(probe.exists))
            self._checkpoints.restore(
                lambda folder, sums: all(team.call("restore", [(folder, s) for s in sums]))
            )

    @property
    def _due(self) -> float:
        return self._checkpoints.due if self._checkpoints else math.inf

    def _checkpoint(self, last: bool = False) -> None:
        """If one is due, or if a limit ends the run: the next one goes on from there."""
        if self._checkpoints and (last or time.monotonic() >= self._due):
            with self._clock.phase("checkpoint"):
                self._checkpoints.save(self._save)

    def _save(self, generation: places.Place) -> list[str]:
        fingerprints, failures = zip(*self._team.tell("save", generation), strict=True)
        if any(failures):
            raise OutputError(max(failures))
        return list(fingerprints)

    def _report(
        self, method: str, progress: Progress, reason: str, damping: float = 0.0
    ) -> Callable[[], Report]:
        team, usage = self._team, self._team.usage()
        cut = round(sum(profile.cut for profile in self._profiles))
        work = (progress.sweeps, progress.updates, damping, team.shards, team.workers)
        outcome = (method, False, reason == "converged", progress.residual, reason)
        return lambda: Report(*outcome, *work, self._clock.read(), team.restarts, usage, cut)
