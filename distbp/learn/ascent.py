"""L-BFGS on an objective with a Gaussian prior."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from distbp.learn.objective import Value
from distbp.options import settled

_FLAT = 1e-8  # the tolerance at which a failed line search is still the optimum


class Point(NamedTuple):
    parameters: np.ndarray
    value: Value
    total: float  # with the prior
    promise: float  # what a step along the gradient would gain at a curvature of 1

    def is_flat(self, tolerance: float) -> bool:
        return self.promise <= tolerance * max(abs(self.total), 1)


class Ascent(NamedTuple):
    parameters: np.ndarray
    value: Value
    history: list[float]
    reason: str


class _UnconvergedError(Exception):
    """Ends an ascent from inside a line search."""


class Problem(NamedTuple):
    l2: float
    variances: np.ndarray  # of the features
    tolerance: float
    max_iterations: int

    def ascend(
        self, objective: Callable[[np.ndarray], Value], start: np.ndarray, impatient: bool = False
    ) -> Ascent:
        """Maximise objective - l2 / 2 * |parameters|^2.

        If `impatient`, end at the first inference that does not converge.
        """
        from scipy.optimize import minimize

        l2, variances, tolerance, max_iterations = self
        # In these units no weight's own curvature is far from 1, whatever its features' scale.
        units = np.where(l2 + variances > 0, l2 + variances, 1) ** -0.5
        tried, history = list[Point](), list[float]()

        def loss(scaled: np.ndarray) -> tuple[float, np.ndarray]:
            parameters = scaled * units
            value = objective(parameters)
            total = value.log_z - l2 / 2 * (parameters @ parameters)
            slope = (value.gradient - l2 * parameters) * units
            tried[1:] = [Point(parameters, value, total, float(slope @ slope) / 2)]
            history.extend([] if history else [total])
            if math.isnan(total) or (impatient and not value.converged):
                raise _UnconvergedError
            return -total, -slope

        def note(_: np.ndarray) -> None:
            """`tried` has the last step's point, then the latest one that was evaluated."""
            if tried[-1].total < history[-1]:  # loopy BP has jumped to another fixed point
                raise StopIteration
            tried[0] = tried[-1]
            history.append(tried[0].total)
            if settled(history, tolerance) and tried[0].is_flat(tolerance):
                raise StopIteration

        limits = {"maxiter": max_iterations, "maxfun": 2**31 - 1, "ftol": 0, "gtol": 1e-12}
        try:
            minimize(loss, start / units, (), "L-BFGS-B", True, callback=note, options=limits)
            converged = tried[0].value.converged
        except _UnconvergedError:
            converged = False
        if not converged:
            reason = "inference did not converge"
        elif len(history) > max_iterations and not settled(history, tolerance):
            reason = "iteration limit"
        else:
            reason = "converged" if tried[0].is_flat(max(tolerance, _FLAT)) else "stalled"
        return Ascent(tried[0].parameters, tried[0].value, history, reason)
