"""Kalman filtering and smoothing: square-root messages along a chain."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from distbp.errors import InputError
from distbp.gaussian import exact
from distbp.gaussian.graph import GaussianGraph, symmetric
from distbp.model.arrays import finite
from distbp.options import Options

_FLOOR = 1e-14  # a variance of zero becomes this share of the largest in the model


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

    def smooth(self, observations: ArrayLike, **options: Any) -> Estimates:
        """Each state given all observations."""
        system, seen = self._system(observations, 0)
        settings = Options(**options)
        with exact.factorised(system, exact.analyse(system, settings), settings) as found:
            blocks = found.covariances(np.arange(len(seen)).repeat(2).reshape(-1, 2))
            return Estimates(found.means().reshape(len(seen), -1), blocks)

    def filter(self, observations: ArrayLike) -> Estimates:
        """Each state given the observations up to then: the past's message, times its own."""
        system, seen = self._system(observations, 1)  # the last clique holds two states
        settings, size = Options(workers=1, memory_limit=np.inf), seen.shape[2] - 1
        analysis = exact.analyse(system, settings, order=np.arange(len(seen) + 1))
        with exact.factorised(system, analysis, settings, keep=True) as found:
            (messages,) = found.tree.team.call("kept_messages")
        assert system.rows is not None
        prior = system.rows.values[: size * (size + 1)].reshape(1, size, -1)
        predicted = np.concatenate((prior, messages.reshape(-1, size, size + 1)))
        roots = np.asarray(np.linalg.qr(np.concatenate((predicted, seen), axis=1), mode="r"))[
            :, :size
        ]
        inverse = np.linalg.inv(roots[..., :size])
        return Estimates((inverse @ roots[..., size:])[..., 0], inverse @ inverse.swapaxes(1, 2))

    def _system(self, observations: ArrayLike, extra: int) -> tuple[exact.System, np.ndarray]:
        """Also each step's whitened observation rows."""
        mean, sensor = (
            finite(self.mean, "the mean").ravel(),
            np.atleast_2d(finite(self.observation, "the observation matrix")),
        )
        size, outputs = len(mean), len(sensor)
        y = np.asarray(observations, float)
        y = y[:, None] if y.ndim == 1 else y
        if y.shape[1:] != (outputs,) or not len(y) or sensor.shape != (outputs, size):
            raise InputError(
                f"need an observation matrix (outputs, {size}) and observations (steps, outputs)"
            )
        step, moving, sensing, starting = (
            finite(np.atleast_2d(getattr(self, name)), name, (1, count, count))[0]
            for name, count in (
                ("transition", size),
                ("transition_covariance", size),
                ("observation_covariance", outputs),
                ("covariance", size),
            )
        )
        floor = _FLOOR * (
            min(filter(None, (np.abs(c).max() for c in (moving, sensing))), default=1.0)
        )
        seen, missing = np.zeros((len(y), outputs, size + 1)), np.isnan(y)
        patterns, kinds = (
            np.unique(missing, axis=0, return_inverse=True)
            if missing.any()
            else (missing[:1], np.zeros(len(y)))
        )
        for kind, absent in enumerate(patterns):
            steps, whitening = kinds == kind, _whitening(sensing[~absent][:, ~absent], floor)
            seen[steps, : len(whitening), :size] = whitening @ sensor[~absent]
            seen[steps, : len(whitening), size] = (
                finite(y[steps][:, ~absent], "the observations") @ whitening.T
            )
        graph, first = GaussianGraph(), _whitening(starting, floor)
        x = graph.add_variables(len(y) + extra, size)
        graph.add_measurements(x[:1, None], first, first @ mean)
        graph.add_measurements(x[: len(y), None], seen[..., :size], seen[..., size])
        if len(x) > 1:
            rows = _whitening(moving, floor) @ np.hstack((-step, np.eye(size)))
            graph.add_measurements(np.stack((x[:-1], x[1:]), axis=1), rows, np.zeros(size))
        return exact.System(graph.sizes, None, np.zeros((len(x) * size, 1)), graph.rows()), seen


def _whitening(covariance: np.ndarray, floor: float) -> np.ndarray:
    if not covariance.size:
        return covariance
    scales = np.sqrt(np.where(np.diag(covariance) > 0, np.diag(covariance), floor))
    variances, axes = np.linalg.eigh(
        symmetric(covariance, "a covariance") / np.outer(scales, scales)
    )
    if variances[0] < -1e-9:
        raise InputError("a covariance must not have a negative eigenvalue")
    variances += (np.diag(covariance) == 0) @ axes**2
    return (axes / np.sqrt(np.maximum(variances, _FLOOR))).T / scales
