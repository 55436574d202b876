"""The course of a loopy Gaussian solve: its right sides, when to stop, and what a loss leaves."""

import math
import time
from typing import Any

import numpy as np

from distbp.gaussian.exact import System
from distbp.io.checkpoints import SavedArrays
from distbp.options import Options
from distbp.runtime.team import Team
from distbp.runtime.worker import Progress

_NOTE_EVERY = 25  # iterations on actors: gathering the means costs about one
_NOTHING = (0.0, 0, "converged")  # the ending of a side of zeros


class Course:
    """The driver notes the means now and then; a new actor or a new driver goes on from them."""

    def __init__(self, system: System, options: Options, order: Any, bounds: np.ndarray) -> None:
        """Shard s has the rows order[bounds[s] : bounds[s + 1]]."""
        self._information, self._options = system.information, options
        self._order, self._cuts = order, bounds[1:-1]
        self._deadline = time.monotonic() + (options.time_limit or math.inf)
        matrix = system.precision
        model = ["gaussian", matrix.indptr, matrix.indices, matrix.data, system.information]
        self._saved = SavedArrays(options.checkpoint, options.checkpoint_interval, model)
        (self.means,) = self._saved.restore(system.information) or [
            np.zeros(system.information.shape)
        ]
        self.endings: list[tuple[float, int, str]] = []  # by side: residual, iterations, reason
        self.iterations = self._noted = 0  # of the present side

    def begin(self, team: Team) -> bool:
        """Give the shards the first unfinished side, scaled to a norm of 1. False if none is."""
        if (side := len(self.endings)) == self.means.shape[1]:
            return False
        column, means = self._information[self._order, side], self.means[self._order, side]
        scale = np.abs(column).max(initial=0)
        self._scale = scale and scale * math.sqrt(np.einsum("i,i", column / scale, column / scale))
        parts = [np.split(column / (self._scale or 1), self._cuts)]
        if means.any():
            parts.append(np.split(means / self._scale, self._cuts))
        team.call("start", list(zip(*parts, strict=True)))
        team.round("begin")
        self.iterations = self._noted
        return True

    def review(self, team: Team, residual: float) -> str | None:
        """Why to end, if it is time to."""
        options = self._options
        # Whether an actor was lost must not show in the bits of a deterministic run.
        exposed = options.shards is not None and not options.deterministic
        if self._saved.due or (exposed and self.iterations >= self._noted + _NOTE_EVERY):
            self._note(team)
        if options.progress:
            options.progress(Progress(residual, self.iterations, 1))
        endings = {
            "converged": residual <= options.tolerance,
            "iteration limit": self.iterations >= options.max_iterations,
            "time limit": time.monotonic() > self._deadline,
        }
        return next((reason for reason, holds in endings.items() if holds), None)

    def end(self, team: Team, residual: float, reason: str) -> None:
        self._note(team, last=reason != "converged")
        self.endings.append((residual, self.iterations, reason) if self._scale else _NOTHING)
        self._noted = 0

    def _note(self, team: Team, last: bool = False) -> None:
        found = np.concatenate(team.call("means"))
        self.means[self._order, len(self.endings)] = found * self._scale
        self._noted = self.iterations
        if last or self._saved.due:
            self._saved.save([self.means])
