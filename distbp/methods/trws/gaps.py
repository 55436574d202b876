"""The bound and the best value of each connected component, and when TRW-S is done with it.

Values are scaled so that no factor exceeds 0, so minus a value is an energy.
"""

import bisect
from typing import NamedTuple

import numpy as np

_WINDOW = 10  # the fewest iterations over which a stall is judged: they hold three checks
# A gap is still closing if the bound took this share off it in the second half of the run. Without
# that, a 300 x 300 grid in the tests ends before a region of 36 flips.
_CLOSING = 0.03


class Record(NamedTuple):
    """The components that are still open, after some number of iterations."""

    iterations: int
    bound: np.ndarray  # the lowest so far
    best: np.ndarray
    latest: np.ndarray  # the last iteration's bound, which on shards may rise


class Gaps:
    def __init__(self, rounding: np.ndarray) -> None:
        """`rounding` has for each component a difference of values that means nothing."""
        count = len(rounding)
        self.bound, self._latest = np.full(count, np.inf), np.full(count, np.inf)
        self.zeros, self.finite = np.zeros((2, count))  # the best assignment's, and its other terms
        self._rounding, self.energy = rounding, np.ones(count)
        self._open, self._residuals = np.arange(count), np.zeros(count)
        self._history: list[Record] = []
        self._decoded = False

    @property
    def best(self) -> np.ndarray:
        return np.where(self.zeros > 0, -np.inf, self.finite)

    @property
    def relative_gap(self) -> float:
        """The largest gap of any component, as a share of its energy."""
        gaps = np.maximum(self.bound - self.best - self._rounding, 0)
        return float((gaps / self.energy).max(initial=0))

    def add_bounds(self, bounds: np.ndarray) -> None:
        """Take an iteration's `TrwsState.bounds`, summed by component."""
        self._latest, outlying = bounds.T
        self.bound = np.minimum(self.bound, self._latest)
        self.energy = np.maximum(np.abs(self._latest - outlying), self._rounding + 1e-100)

    def add_gains(self, gains: np.ndarray) -> np.ndarray:
        """Take the totals of `fusion.settle`. Returns where to take the shared regions too."""
        taken = (gains[:, 2] > 0) | ((gains[:, 2] == 0) & (gains[:, 3] >= 0)) | (not self._decoded)
        self.zeros -= gains[:, 0] + taken * gains[:, 2]
        self.finite += gains[:, 1] + taken * gains[:, 3]
        self._decoded = True
        return taken

    def remaining(self, iterations: int, tolerance: float) -> float:
        """Return what there still is to gain, as a share of the energy, in the worst component.

        A component that is within `tolerance` is not judged again.
        """
        which, history = self._open, self._history
        history.append(Record(iterations, self.bound[which], self.best[which], self._latest[which]))
        half = iterations - max(_WINDOW, iterations // 2)
        del history[: max(bisect.bisect_right(history, half, key=lambda r: r.iterations) - 1, 0)]
        remaining = _remaining(history, history[0].iterations <= half, self._rounding[which])
        self._residuals[which] = remaining / self.energy[which]
        if not (going := self._residuals[which] > tolerance).all():
            self._open = which[going]
            history[:] = [Record(r.iterations, *(c[going] for c in r[1:])) for r in history]
        return float(self._residuals.max(initial=0))


def _remaining(history: list[Record], long_enough: bool, rounding: np.ndarray) -> np.ndarray:
    """The gap or, if smaller, what an iteration has lately taken off it."""
    then, now = history[0], history[-1]
    gap = np.maximum(now.bound - now.best - rounding, 0)
    if not long_enough:
        return gap
    # One lucky low bound must not hide that the others are still on their way down.
    gained = np.max([record.latest for record in history], axis=0) - now.bound - rounding
    improved = now.best > then.best
    gained[improved] += now.best[improved] - then.best[improved]
    # A large region flips only when the bound is nearly there, so a wide gap earns more patience.
    patience = np.where(then.bound - now.bound > _CLOSING * gap, gap / 100, 0)
    return np.minimum(gap, np.maximum(gained / (now.iterations - then.iterations), patience))
