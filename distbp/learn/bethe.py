"""log Z where loopy BP may have several fixed points.

Each fixed point describes one mode of the distribution, such as the two signs of a magnet. So Z is
estimated by the sum of Bethe's Z over the distinct fixed points that BP reaches from several
starts, in each connected component.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from distbp.learn import kernels
from distbp.learn.factors import Factors

_SWEEPS, _TOLERANCE = 1000, 1e-7
_DISTINCT = 0.01  # in a belief; runs to one fixed point end 1e-4 apart or less
_SHIFTED = 16  # the most states for which all shifts are starts: the cost grows with their cube
# From a mean branching of 1, correlations never die out, and loops matter at every length.
_BRANCHING = 0.85


class Estimate(NamedTuple):
    log_z: float
    gradient: np.ndarray
    spread: float  # by how much the second best kind of start falls short of the best
    failure: str | None


class FixedPoint(NamedTuple):
    sent: np.ndarray  # by the variables
    beliefs: np.ndarray
    log_z: np.ndarray  # by component; -inf where BP did not converge


class Propagation:
    """BP on one batch at given parameters."""

    def __init__(self, factors: Factors, parameters: np.ndarray) -> None:
        self._factors, self._graph, self._size = factors, factors.graph, len(parameters)
        graph, logs = factors.graph, factors.log_tables(parameters)
        tops = np.maximum.reduceat(logs, factors.row_start[:-1])
        self._tables = np.exp(logs - tops.repeat(np.diff(factors.row_start)))
        self._scales = tops[factors.row]
        widths = np.diff(graph.message_start)
        self._owner = graph.variable.repeat(widths)  # of each entry of the messages
        self._state = np.arange(len(self._owner)) - graph.message_start[:-1].repeat(widths)
        self._of_member = graph.component[graph.variable]
        self._of_factor = self._of_member[graph.member_start[:-1]]

    def completed(self, observed: np.ndarray) -> np.ndarray:
        """`observed`, with a probable state for each missing one."""
        beliefs, starts = self._run(observed, observed, 20)[2], self._graph.offsets[:-1]
        best = beliefs == np.maximum.reduceat(beliefs, starts).repeat(self._factors.states)
        return np.maximum.reduceat(best * np.arange(len(best)), starts) - starts

    def estimate(self, samples: np.ndarray) -> Estimate:
        """Start from uniform messages, from constant states and from the first and last sample."""
        graph, points = self._graph, list[FixedPoint]()
        starts = [np.full(samples.shape[1], -1), np.zeros(samples.shape[1], int), *samples[:1]]
        best = np.full((len(starts) + 1, len(graph.period)), -np.inf)
        for kind, start in enumerate([*starts, *samples[1:][-1:]]):
            for point in map(self._fixed_point, self._shifted(start)):
                best[kind] = np.maximum(best[kind], point.log_z)
                for old in points:
                    moved = np.abs(old.beliefs - point.beliefs) > _DISTINCT
                    apart = self._sum(graph.component, np.add.reduceat(moved, graph.offsets[:-1]))
                    point.log_z[(apart == 0) & (old.log_z > -np.inf)] = -np.inf
                points += [point] if point.log_z.max() > -np.inf else []
        second, first = np.sort(best, axis=0)[-2:]
        gradient, expected = np.zeros(self._size), np.zeros(len(self._tables))
        if second.min() == -np.inf:
            return Estimate(0.0, gradient, 0.0, "loopy BP does not converge at these weights")
        log_z, branching = np.logaddexp.reduce([point.log_z for point in points]), 0
        for point in points:
            weights = np.exp(point.log_z - log_z)
            self._add_beliefs(point.sent, weights, expected)
            branching += weights * self._branching(point)
        self._factors.add_gradient(expected, gradient)
        loops = self._sum(self._of_factor, self._factors.arity - 1) >= np.bincount(graph.component)
        failure = "correlations reach too far around the loops for Bethe's estimate of log Z"
        return Estimate(
            float(log_z.sum() + self._factors.log_constant),
            gradient,
            float((first - second).sum()),
            failure if (branching * loops).max() > _BRANCHING else None,
        )

    def _shifted(self, start: np.ndarray) -> Iterator[np.ndarray]:
        states = self._factors.states
        for shift in range(states.max() if start.max() >= 0 and states.max() <= _SHIFTED else 1):
            yield np.where(start < 0, -1, (start + shift) % states)

    def _run(self, start: np.ndarray, clamped: np.ndarray, sweeps: int) -> tuple[np.ndarray, ...]:
        """The messages sent and received, the beliefs, and each component's residual."""
        graph, given = self._graph, start[self._owner]
        sent = np.where(given < 0, 1 / self._factors.states[self._owner], given == self._state)
        arrays = sent, np.ones(len(sent)), np.empty(graph.offsets[-1])
        residuals = np.zeros((2, len(graph.period)))
        kernels.propagate(graph, self._tables, clamped, sweeps, _TOLERANCE, *arrays, residuals)
        return *arrays, residuals[0]

    def _fixed_point(self, start: np.ndarray) -> FixedPoint:
        """log Z = sum of log Z_factor + sum of log Z_variable - sum of log Z_member."""
        graph = self._graph
        sent, received, beliefs, residuals = self._run(start, np.full(len(start), -1), _SWEEPS)
        sums = self._add_beliefs(sent, np.zeros(len(residuals)), np.empty(0))
        logs = np.bincount(graph.offsets[self._owner] + self._state, np.log(received), len(beliefs))
        with np.errstate(divide="ignore", invalid="ignore"):
            members = np.log(np.add.reduceat(sent * received, graph.message_start[:-1]))
            log_z = self._sum(self._of_factor, np.log(sums) + self._scales)
            log_z += self._sum(graph.component, np.logaddexp.reduceat(logs, graph.offsets[:-1]))
            log_z -= self._sum(self._of_member, members)
        log_z[~((residuals <= _TOLERANCE) & np.isfinite(log_z))] = -np.inf
        return FixedPoint(sent, beliefs, log_z)

    def _add_beliefs(self, sent: np.ndarray, weights: np.ndarray, out: np.ndarray) -> np.ndarray:
        sums = np.empty(len(self._scales))
        kernels.factor_beliefs(self._graph, self._tables, sent, weights, sums, out)
        return sums

    def _branching(self, point: FixedPoint) -> np.ndarray:
        """By component: the mean factor by which a correlation grows from one step to the next."""
        shares = np.empty(len(self._of_member))
        kernels.correlations(self._graph, self._tables, point.sent, point.beliefs, shares)
        shares, variable = np.nan_to_num(shares), self._graph.variable
        others = np.bincount(variable, shares)[variable] - shares
        onward = self._sum(self._of_member, shares * others)
        return onward / (self._sum(self._of_member, shares) + 1e-300)

    def _sum(self, component: np.ndarray, values: np.ndarray) -> np.ndarray:
        return np.bincount(component, values, len(self._graph.period)).astype(float)
