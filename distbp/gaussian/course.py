"""The course of a loopy Gaussian solve: its right sides, when to stop, and what a loss leaves."""

import math
import time
from typing import Any

import numpy as np

from distbp.gaussian.balance import Balance
from distbp.gaussian.exact import System
from distbp.options import Options
from distbp.runtime.checkpoints import SavedArrays
from distbp.runtime.team import Team
from distbp.runtime.worker import Progress

_NOTE_EVERY = 25  # iterations on actors: gathering the means costs about one
# The chance that the probe misses a direction is the norm of its residual. Rounding limits the
# true residual, but not the one in the recurrence of conjugate gradients.
_ESCAPE, _TRUE_ESCAPE = 1e-9, 1e-3
_ERROR = 1000  # plain BP may leave an error in the means of this many times the tolerance


class Course:
    """The driver notes the means now and then; a new actor or a new driver goes on from them.

    A side is solved when it is so in each connected component, on that component's own scale.

    A matrix in doubt gets one more side g, of noise: the probe. Steps of positive curvature cannot
    shrink its part along an eigenvalue of zero or less, so solving it shows that there is none.
    Plain BP has no coarse step that would find a nearly free direction, so there the probe's
    solution y also measures the other sides' errors e: y' r = g' e, whose variance is |e|^2.
    """

    def __init__(
        self,
        system: System,
        balance: Balance,
        options: Options,
        order: Any,
        bounds: np.ndarray,
        accelerated: bool,
        patience: float,
    ) -> None:
        """Shard s has the rows order[bounds[s] : bounds[s + 1]] of `balance.matrix`.

        A side ends after `patience` iterations. The probe gets twice that for its further digits.
        """
        self._patience = patience
        self._sides = [side / balance.scale for side in system.information.T]
        self._order, self._cuts, self._given = order, bounds[1:-1], len(self._sides)
        self._balance, self._options, self._accelerated = balance, options, accelerated
        doubtful = accelerated and not balance.dominant()
        if doubtful or (not accelerated and balance.least_slack() < 1 / _ERROR):
            self._sides.append(np.random.default_rng(0).standard_normal(bounds[-1]))
        self._deadline = time.monotonic() + (options.time_limit or math.inf)
        matrix, self._means = system.precision, np.zeros((bounds[-1], len(self._sides)))
        model = [doubtful, matrix.indptr, matrix.indices, matrix.data, system.information]
        self._saved = SavedArrays(options.checkpoint, options.checkpoint_interval, model)
        self._width = self._given + doubtful  # of a saved array; the probe of plain BP has its own
        if restored := self._saved.restore(self._means[:, : self._width].copy()):
            columns = np.hstack(restored)[:, : len(self._sides)]
            self._means[:, : columns.shape[1]] = columns
        # By side: the residual, the iterations and the reason.
        self._endings = {n: (0.0, 0, "converged") for n, b in enumerate(self._sides) if not b.any()}
        self.iterations = self._noted = self._side = 0  # of the present side
        self._spent: dict[int, int] = {}  # iterations, by side that is taken up again

    @property
    def means(self) -> np.ndarray:
        return np.ascontiguousarray(self._means[:, : self._given])

    @property
    def probing(self) -> bool:
        return self._side == self._given

    @property
    def ending(self) -> tuple[float, int, str]:
        """Of the side that is furthest from solved. A probe that passed does not count."""
        return max(
            ending
            for side, ending in self._endings.items()
            if side < self._given or ending[2] != "converged"
        )

    def begin(self, team: Team) -> bool:
        """Give the shards the first unfinished side, scaled to a norm of 1. False if none is."""
        if not (left := [side for side in range(len(self._sides)) if side not in self._endings]):
            return False
        balance, self._side, self._recurrence = self._balance, left[0], math.inf
        column = self._sides[self._side]
        if self.probing:
            self._scale = np.sqrt(np.einsum("i,i", column, column))[None]
        else:
            # Each component's light rows get the same norm. One without information stays at zero.
            norms = balance.norms(column)
            self._shares = balance.light_shares(column, norms)
            total = np.linalg.norm((norms > 0) / self._shares)
            self._scale = balance.by_row(norms * self._shares * total)
            self._norms = np.where(norms > 0, 1 / self._shares / total, math.inf)
        unit = np.where(self._scale > 0, self._scale, 1)
        given = (part for part in (column, self._means[:, self._side]) if part.any())
        team.call("start", list(zip(*(self._split(part / unit) for part in given), strict=True)))
        if balance.count > 1:
            team.call("label", [(part, balance.count) for part in self._split(balance.component)])
        team.round("begin")
        self.iterations = self._noted = max(self._noted, self._spent.get(self._side, 0))
        return True

    def review(
        self, team: Team, residual: float, weight: float, true: bool = False, lowest: bool = False
    ) -> str | None:
        """Why to end, if it is time to. `weight` scales the shards' `movement`.

        The norm `residual` is `true` if it was computed from the means. At the `lowest` one that
        rounding allows, stiff links cannot ask for a lower one.
        """
        options = self._options
        # Whether an actor was lost must not show in the bits of a deterministic run.
        exposed = options.shards is not None and not options.deterministic
        if self._saved.due or (exposed and self.iterations >= self._noted + _NOTE_EVERY):
            self._note(team)
        if self.probing:
            residual = self._escape(residual * float(self._scale[0]), true) * options.tolerance
        else:
            residual = self._relative(team, residual, weight, true, lowest)
            if residual <= options.tolerance and self._side in self._spent:
                self._note(team)
                residual = max(residual, self._error(self._side))
        self._residual = residual
        if options.progress:
            options.progress(Progress(residual, self.iterations, 1))
        tired = self.iterations >= self._patience * (1 + self.probing)
        return options.ending(residual, math.inf if tired else self.iterations, self._deadline)

    def end(self, team: Team, reason: str) -> None:
        self._note(team, last=reason != "converged")
        self._endings[self._side], self._noted = (self._residual, self.iterations, reason), 0
        if self.probing and reason == "converged" and not self._accelerated:
            for side in range(self._given):
                _, iterations, ended = self._endings[side]
                if ended == "converged" and self._error(side) > self._options.tolerance:
                    self._spent[side] = iterations
                    del self._endings[side]

    def _relative(
        self, team: Team, residual: float, weight: float, true: bool, lowest: bool
    ) -> float:
        """The largest relative residual of a component; or, far from the end, their mean."""
        norms, tolerance = self._norms * (1 if lowest else self._shares), self._options.tolerance
        residual /= float(np.linalg.norm(norms[norms < math.inf]))
        if len(norms) > 1 and (true or residual <= tolerance):
            residual = float((np.sqrt(np.sum(team.call("squares"), axis=0)) / norms).max())
        if residual > tolerance:
            return residual
        # A few heavy diagonal entries can make that small while the means still move.
        moved, largest = np.max(team.call("movement"), axis=0)[:, norms < math.inf]
        return max(residual, float(abs(weight) * (moved / np.where(largest > 0, largest, 1)).max()))

    def _escape(self, residual: float, true: bool) -> float:
        """The probe's residual, as a multiple of what it may be."""
        if not true:
            self._recurrence = residual
            return residual / _ESCAPE
        recurrence = min(residual, self._recurrence) if self._accelerated else 0.0
        return max(residual / _TRUE_ESCAPE, recurrence / _ESCAPE)

    def _error(self, side: int) -> float:
        """The probe's estimate of the largest relative error of a component, over `_ERROR`."""
        balance, means = self._balance, self._means[:, side]
        errors = balance.sums(self._means[:, -1] * (self._sides[side] - balance.matrix @ means))
        return float((np.abs(errors) / np.maximum(balance.norms(means), 1e-300)).max()) / _ERROR

    def _split(self, values: np.ndarray) -> list[np.ndarray]:
        return np.split(values[self._order], self._cuts)

    def _note(self, team: Team, last: bool = False) -> None:
        found = np.concatenate(team.call("means"))
        scale = self._scale if len(self._scale) == 1 else self._scale[self._order]
        self._means[self._order, self._side], self._noted = found * scale, self.iterations
        if last or self._saved.due:
            first, rest = np.hsplit(self._means, [self._width])
            self._saved.save([first, *([rest.repeat(self._width, axis=1)] if rest.size else [])])
