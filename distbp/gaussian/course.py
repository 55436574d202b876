"""The course of a loopy Gaussian solve: its right sides, when to stop, and what a loss leaves."""

import math
import time
from typing import Any

import numpy as np

from distbp.gaussian.balance import Balance
from distbp.gaussian.exact import System
from distbp.io.checkpoints import SavedArrays
from distbp.options import Options
from distbp.runtime.team import Team
from distbp.runtime.worker import Progress

_NOTE_EVERY = 25  # iterations on actors: gathering the means costs about one
_ESCAPE = 1e-3  # the chance that the probe misses a direction


class Course:
    """The driver notes the means now and then; a new actor or a new driver goes on from them.

    When `probing`, a matrix in doubt gets one more side, of noise. Steps of positive curvature
    cannot shrink its part along an eigenvalue of zero or less, so solving it settles the doubt.
    """

    def __init__(
        self,
        system: System,
        options: Options,
        order: Any,
        bounds: np.ndarray,
        probing: bool,
    ) -> None:
        """Shard s has the rows order[bounds[s] : bounds[s + 1]]."""
        self._sides, self._options = list(system.information.T), options
        self._order, self._cuts, self._given = order, bounds[1:-1], len(self._sides)
        self._balance = Balance(system.precision)
        if doubtful := probing and not self._balance.dominant():
            self._sides.append(np.random.default_rng(0).standard_normal(bounds[-1]))
        self._deadline = time.monotonic() + (options.time_limit or math.inf)
        matrix, zeros = system.precision, np.zeros((bounds[-1], len(self._sides)))
        model = [doubtful, matrix.indptr, matrix.indices, matrix.data, system.information]
        self._saved = SavedArrays(options.checkpoint, options.checkpoint_interval, model)
        self._means: np.ndarray = (self._saved.restore(zeros) or [zeros])[0]
        self.endings: list[tuple[float, int, str]] = []  # by side: residual, iterations, reason
        self.iterations = self._noted = 0  # of the present side

    @property
    def means(self) -> np.ndarray:
        return np.ascontiguousarray(self._means[:, : self._given])

    def begin(self, team: Team) -> bool:
        """Give the shards the first unfinished side, scaled to a norm of 1. False if none is."""
        while (side := len(self.endings)) < len(self._sides) and not self._sides[side].any():
            self.endings.append((0.0, 0, "converged"))
        if side == len(self._sides):
            return False
        column, means = self._sides[side][self._order], self._means[self._order, side]
        top, self._share = np.abs(column).max(), self._balance.light_share(self._sides[side])
        self._scale = top * math.sqrt(np.einsum("i,i", column / top, column / top))
        parts = [np.split(part / self._scale, self._cuts) for part in (column, means) if part.any()]
        team.call("start", list(zip(*parts, strict=True)))
        team.round("begin")
        self.iterations = self._noted
        return True

    def review(
        self, team: Team, residual: float, weight: float, lowest: bool = False
    ) -> str | None:
        """Why to end, if it is time to. `weight` scales the shards' `movement`.

        At the `lowest` residual that rounding allows, stiff links cannot ask for a lower one.
        """
        options, share = self._options, 1.0 if lowest else self._share
        # Whether an actor was lost must not show in the bits of a deterministic run.
        exposed = options.shards is not None and not options.deterministic
        if self._saved.due or (exposed and self.iterations >= self._noted + _NOTE_EVERY):
            self._note(team)
        if len(self.endings) == self._given:  # the probe, whose own tolerance is _ESCAPE / norm
            residual *= self._scale / _ESCAPE * options.tolerance
        elif (residual := residual / share) <= options.tolerance:
            # A few heavy diagonal entries can make that so while the means still move.
            moved, largest = np.max(team.call("movement"), axis=0)
            residual = max(residual, float(abs(weight) * moved / (largest or 1)))
        self._residual = residual
        if options.progress:
            options.progress(Progress(residual, self.iterations, 1))
        return options.ending(residual, self.iterations, self._deadline)

    def end(self, team: Team, reason: str) -> None:
        self._note(team, last=reason != "converged")
        self.endings.append((self._residual, self.iterations, reason))
        self._noted = 0

    def _note(self, team: Team, last: bool = False) -> None:
        found = np.concatenate(team.call("means"))
        self._means[self._order, len(self.endings)] = found * self._scale
        self._noted = self.iterations
        if last or self._saved.due:
            self._saved.save([self._means])
