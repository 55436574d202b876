"""L-BFGS on an objective with a Gaussian prior."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from distbp.learn.objective import Value
from distbp.methods.em import UNCONVERGED, relative_gain
from distbp.runtime.run import Run, Step

# The rounding of a sum of a million terms: sqrt(1e6) * 1e-16. A line search cannot see less gain.
_NOISE = 1e-13


class Ascent(NamedTuple):
    """Where an ascent ended, and why."""

    value: Value  # without the prior
    history: list[float]  # with it: at the start, and after each step
    residual: float
    reason: str


class _Point(NamedTuple):
    weights: np.ndarray
    value: Value
    total: float  # with the log prior
    descent: np.ndarray  # the gradient of -total, in the scaled units


class _UnconvergedError(Exception):
    """Ends an ascent from inside a line search."""


class Optimiser:
    """Maximises objectives of one independent part of the models, less l2 / 2 * |weights|^2.

    The parts take their steps in turn, but count as if side by side: each has the whole iteration
    limit, and the run's iterations are those of the part with the most.
    """

    def __init__(self, run: Run, l2: float, variances: np.ndarray) -> None:
        self._run, self._l2, self._steps = run, l2, 0
        # In these units no weight's own curvature is far from 1, whatever its features' scale.
        self._units = np.where(l2 + variances > 0, l2 + variances, 1) ** -0.5

    @property
    def exhausted(self) -> str | None:
        """The limit that has been reached, if any."""
        if self._steps >= self._run.options.max_iterations:
            return "iteration limit"
        return "time limit" if self._run.time_left() <= 0 else None

    def ascend(
        self,
        objective: Callable[[np.ndarray], Value],
        weights: np.ndarray,
        first: Value | None = None,
        tolerance: float | None = None,
        impatient: bool = False,
    ) -> Ascent:
        """Improve `weights` in place. `first` is the objective there, if it is known.

        The residual is the larger of `relative_gain` and the relative gain that the gradient
        promises. If `impatient`, end at the first inference that does not converge.
        """
        from scipy.optimize import minimize

        run, units, start = self._run, self._units, weights / self._units
        best = latest = self._point(weights, first or objective(weights))
        history = [best.total]

        def loss(scaled: np.ndarray) -> tuple[float, np.ndarray]:
            nonlocal latest
            if len(history) > 1 or latest is not best or not np.array_equal(scaled, start):
                latest = self._point(at := scaled * units, objective(at))
            if math.isnan(latest.total) or (impatient and not latest.value.converged):
                raise _UnconvergedError
            return -latest.total, latest.descent

        def step(gain: float, iterations: int, reason: str | None) -> Step:
            promise = float(best.descent @ best.descent) / 2 / max(abs(best.total), 1)
            residual = promise if promise <= _NOISE else max(gain, promise)
            if not best.value.converged and residual <= run.tolerance:
                return Step(math.inf, iterations, UNCONVERGED)
            return Step(residual, iterations, reason)

        def accept(_: np.ndarray) -> None:
            nonlocal best
            if latest.total < best.total:  # loopy BP has jumped to another fixed point
                raise StopIteration
            weights[:], best = latest.weights, latest
            history.append(best.total)
            self._steps += 1
            gain = relative_gain(history, run.tolerance)
            if run.review(step(gain, int(self._steps > run.iterations), self.exhausted)):
                raise StopIteration

        def steps(_: bool) -> Iterator[Step]:
            run.reason, endless = "", {"maxiter": 2**31 - 1, "maxfun": 2**31 - 1, "ftol": 0}
            try:
                if len(start):
                    options = endless | {"gtol": 1e-12}  # which only guards against dividing by 0
                    minimize(loss, start, (), "L-BFGS-B", True, callback=accept, options=options)
            except _UnconvergedError:
                yield Step(math.inf, 0, UNCONVERGED)
            if run.reason:
                yield Step(run.residual, 0, run.reason)
            yield step(0.0, 0, "stalled" if best.value.converged else UNCONVERGED)

        run.solve(steps, lambda: None, math.inf, tolerance)
        return Ascent(best.value, history, run.residual, run.reason)

    def _point(self, weights: np.ndarray, value: Value) -> _Point:
        descent = self._l2 * weights
        total = value.log_z - float(descent @ weights) / 2
        descent -= value.gradient
        descent *= self._units
        return _Point(weights, value, total, descent)
