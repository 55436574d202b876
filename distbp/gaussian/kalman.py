"""Kalman filtering and smoothing: square-root messages along a chain."""

import dataclasses
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from distbp.errors import InputError
from distbp.gaussian import kalman_kernels as kernels
from distbp.gaussian.graph import symmetric
from distbp.model.arrays import finite, real


class Estimates(NamedTuple):
    means: np.ndarray  # (steps, size)
    covariances: np.ndarray  # (steps, size, size)


@dataclasses.dataclass(frozen=True)
class StateSpace:
    """x(t + 1) = transition x(t) + noise and y(t) = observation x(t) + noise.

    `mean` and `covariance` are the prior of the first state. Observations are (steps, outputs),
    with NaN where one is missing.
    """

    transition: ArrayLike
    transition_covariance: ArrayLike
    observation: ArrayLike
    observation_covariance: ArrayLike
    mean: ArrayLike
    covariance: ArrayLike

    def smooth(self, observations: ArrayLike) -> Estimates:
        """Each state given all observations."""
        return self._estimate(observations, smoothing=True)

    def filter(self, observations: ArrayLike) -> Estimates:
        """Each state given the observations up to then."""
        return self._estimate(observations, smoothing=False)

    def _estimate(self, observations: ArrayLike, smoothing: bool) -> Estimates:
        mean, y = finite(self.mean, "the mean").ravel(), real(observations, "the observations")
        sensor = np.atleast_2d(finite(self.observation, "the observation matrix"))
        size, outputs = len(mean), len(sensor)
        y = y[:, None] if y.ndim == 1 else y
        if y.shape[1:] != (outputs,) or not y.size or not size or sensor.shape != (outputs, size):
            raise InputError(
                f"need an observation matrix (outputs, {size}) and observations (steps, outputs)"
            )
        if np.isinf(y).any():
            raise InputError("the observations must be finite, or NaN where one is missing")
        roots = [
            _root(self._square(name, size)) for name in ("covariance", "transition_covariance")
        ]
        sensing = _root(self._square("observation_covariance", outputs))
        exact = not sensing.any(axis=1).all()
        step = self._square("transition", size).copy()
        chain = kernels.Chain(step, sensor.copy(), np.array(roots), sensing.copy(), exact)
        side = 2 * size + outputs
        work = kernels.Work(np.empty((side, side)), *map(np.zeros, (side, side, outputs, size)))
        means, found = np.tile(mean, (len(y), 1)), np.empty((len(y), size, size))
        links = np.empty((len(y) * smoothing, 2 * size + 1, size))
        if (failed := kernels.forward(chain, work, y, means, found, links)) >= 0:
            raise InputError(f"observation {failed} has no noise, and contradicts what is certain")
        if smoothing:
            kernels.backward(work, means, found, links, np.eye(size + 1, size))
        del links
        with np.errstate(all="ignore"):
            covariances = found.swapaxes(1, 2) @ found
        if not (np.isfinite(means).all() and np.isfinite(covariances).all()):
            raise InputError("the states or their covariances grow past the range of a float")
        return Estimates(means, covariances)

    def _square(self, name: str, size: int) -> np.ndarray:
        return finite(np.atleast_2d(getattr(self, name)), name, (1, size, size))[0]


def _root(covariance: np.ndarray) -> np.ndarray:
    """R with R' R = covariance, and a row of zeros for each direction without variance."""
    deviations = np.sqrt(np.abs(np.diag(covariance)))
    scales = np.where(deviations > 0, deviations, 1)
    variances, axes = np.linalg.eigh(
        symmetric(covariance, "a covariance") / scales / scales[:, None]
    )
    if variances[0] < -1e-9:
        raise InputError("a covariance must not have a negative eigenvalue")
    variances[variances < 1e-15 * len(variances)] = 0
    return np.sqrt(variances)[:, None] * axes.T * deviations
