"""Gauss-Newton on the shards of a pose graph."""

import functools
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np

from distbp.errors import NotPositiveDefiniteError
from distbp.gaussian.analysis import Analysis, TreePiece, localise
from distbp.gaussian.tree_team import HOPELESS, SINGULAR, Outcome, TreeTeam
from distbp.methods.exact.trees import moralise
from distbp.options import Options
from distbp.runtime.worker import Progress
from distbp.slam import gauge
from distbp.slam.problem import Problem
from distbp.slam.residuals import Factors
from distbp.slam.shard import PosePiece, PoseShard

_STRIKES = 4  # full steps that may fail to beat the best cost before a line search
_ACCURATE = 1e10  # condition numbers up to which the information form gives good covariances
# Ridges, as shares of a node's information. The first holds free directions: rounding then moves
# them by 1e-4 of a residual. The others find them, and lie far above the rounding of R, 1e-32.
_HOLDING, _PROBING = 1e-12, (1e-20, 1e-24)
Loss = tuple[int, float]
Keep = Callable[[Callable[[], np.ndarray]], None]  # may fetch the best states so far
SQUARED: Loss = (0, 1.0)


class Descent(NamedTuple):
    states: np.ndarray
    cost: float
    residual: float  # the largest share of a part's cost that further steps are expected to remove
    reason: str


def analyse(problem: Problem, options: Options, uses: int) -> Analysis:
    """The variables are the nodes that are not fixed, in order."""
    variable = np.where(problem.fixed, -1, np.cumsum(~problem.fixed) - 1)
    ends, sizes = (
        variable[problem.factors.ends],
        np.where(problem.is_pose, problem.tangent, problem.dimensions),
    )
    graph = moralise(int(variable.max()) + 1, np.arange(0, ends.size + 1, 2), ends.ravel())
    analysis = Analysis(graph, sizes[~problem.fixed], options, uses)
    analysis.require_room(options)
    return analysis


def not_determined(problem: Problem, node: int) -> NotPositiveDefiniteError:
    kind = "pose" if problem.is_pose[node] else "landmark"
    return NotPositiveDefiniteError(
        f"the measurements do not fully determine {kind} {problem.ids[node]}"
    )


def _ranks(pins: np.ndarray) -> np.ndarray:
    return pins.any(axis=2).sum(axis=1)


def _recovering(stage: Callable[..., Any]) -> Callable[..., Any]:
    """A stage starts from states that the driver holds, so after a loss it can start again."""

    @functools.wraps(stage)
    def attempt(self: "Newton", *arguments: Any, **keywords: Any) -> Any:
        return self.tree.team.recovering(lambda _: stage(self, *arguments, **keywords))

    return attempt


class Newton:
    def __init__(self, problem: Problem, analysis: Analysis, options: Options) -> None:
        self.problem, self.options, self.iterations, self.rooted = problem, options, 0, False
        self._deadline = time.monotonic() + (options.time_limit or math.inf)
        self._free, f = np.flatnonzero(~problem.fixed), problem.factors
        rank = np.full(len(problem.fixed), len(self._free))
        rank[self._free] = analysis.rank
        ranked = rank[f.ends]
        lowest = np.minimum(ranked[:, 0], ranked[:, 1])
        moving = np.flatnonzero(lowest < len(self._free))
        starts, order = analysis.homes(lowest[moving])
        self._nodes: dict[int, np.ndarray] = {}
        self._rows: dict[int, np.ndarray] = {}

        def contents(shard: int, piece: TreePiece, ranks: np.ndarray) -> PosePiece:
            rows = self._rows[shard] = moving[
                order[slice(*starts[analysis.bounds[shard : shard + 2]])]
            ]
            local = Factors(*(column.take(rows, axis=0) for column in f))
            fixed = problem.fixed[local.ends]
            others, places = np.unique(local.ends[fixed], return_inverse=True)
            local.ends[:] = localise(
                np.where(fixed, -1, ranked.take(rows, axis=0)), ranks, piece.own
            )
            local.ends[fixed] = len(ranks) + places
            variables = self._free[analysis.tree.order[ranks]]
            self._nodes[shard] = np.append(variables, others)
            parts = problem.part[self._nodes[shard]], problem.parts
            return PosePiece(piece, local, problem.is_pose[variables], problem.dimensions, *parts)

        self.tree = TreeTeam(analysis, options, PoseShard, contents, starts, 4 * f.root.nbytes)
        self._own = self._free[analysis.tree.order]
        self._stiffness = np.bincount(problem.factor_part, problem.traces, problem.parts + 1)[:-1]
        self._loose = problem.loosely_held()

    @property
    def late(self) -> bool:
        return time.monotonic() > self._deadline

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        self.tree.__exit__(*error)

    @_recovering
    def relax(
        self, states: np.ndarray, turning: bool, weights: np.ndarray, held: np.ndarray
    ) -> np.ndarray:
        """See `PoseShard.relax`."""
        self.tree.team.call(
            "relax",
            lambda n: (
                self._of(states, n),
                turning,
                weights[self._rows[n]],
                self._of_variables(held, n),
            ),
        )
        return (
            self._gather("relaxed", states)
            if self.tree.solve(False).condition < math.inf
            else states
        )

    @_recovering
    def descend(
        self,
        states: np.ndarray,
        loss: Loss = SQUARED,
        active: np.ndarray | None = None,
        unborn: np.ndarray | None = None,
        steps: int | None = None,
        tolerance: float | None = None,
        keep: Keep = lambda _: None,
    ) -> Descent:
        """Take full steps, even uphill for a while; search along the step only if that fails.

        Each of the problem's parts has its own step length and best states, and ends on its own.
        """
        problem, steps = self.problem, steps or self.options.max_iterations
        ridge = self._holding(states, active) if unborn is None else unborn * 1.0
        pins, tolerance = problem.pins(states), tolerance or self.options.tolerance
        cost = best = self._start(states, loss, active, ridge, pins)
        noise = self._stiffness * (1e-15 * self._extents(states)) ** 2  # of rounding, in the cost
        strikes, patience = np.zeros(len(cost), int), np.full(len(cost), _STRIKES)
        residual = before = np.full(len(cost), math.inf)
        running, stalled, roots = np.ones(len(cost), bool), False, pins
        while steps and running.any():
            outcome = self._solve(HOPELESS, damp=True)
            expected = (np.array([outcome.gain]) if len(cost) == 1 else self._all("gains")) / 2
            # If steps shrink by a ratio, those to come add up to a geometric series.
            ratio = np.minimum(expected / before, 0.95)
            before = np.where(expected > 0, expected, math.inf)
            with np.errstate(over="ignore"):
                left = expected / (1 - ratio) / (cost + noise / tolerance + 1e-300)
            residual, shares = np.where(running, left, residual), running * 1.0
            cost, steps, self.iterations = self._all("move", shares), steps - 1, self.iterations + 1
            searching = (patience == 0) & ~(residual <= tolerance)
            while (shorter := searching & ~(cost < best) & (shares >= 1e-6)).any():
                shares = np.where(shorter, shares / 4, shares)
                cost = self._all("move", shares)
            improved = running & (cost < best)
            best, strikes = np.where(improved, cost, best), np.where(improved, 0, strikes + running)
            running &= ~((residual <= tolerance) & (strikes <= 1))
            stuck = running & (strikes > 0) & (patience == 0)
            running, stalled = running & ~stuck, stalled or bool(stuck.any())
            back = (strikes > patience * running) | ~np.isfinite(cost)
            if problem.floating and (failing := back & running).any():
                roots = self._damp(self._gather("own_states", states), pins, roots, failing)
            self.tree.team.tell("settle", improved, back & running.any())
            cost, strikes, patience = np.where(back, best, cost), strikes * ~back, patience * ~back
            if improved.any():
                keep(lambda: self._gather("own_states", states))
            if self.options.progress:
                self.options.progress(Progress(float(residual.max()), self.iterations, 1))
            if self.late:
                break
        reason = "stalled" if stalled else "converged"
        if running.any():
            reason = "time limit" if self.late else "iteration limit"
        found = self._gather("own_states", states)
        # A motion that no factor saw at the start may be seen now, as when a straight path bends.
        if reason == "converged" and (_ranks(problem.pins(found)) < _ranks(pins)).any():
            if steps:
                return self.descend(found, loss, active, unborn, steps, tolerance, keep)
            reason = "iteration limit"
        return Descent(found, float(best.sum()), float(residual.max(initial=0)), reason)

    @_recovering
    def undetermined(self, states: np.ndarray, active: np.ndarray | None) -> np.ndarray:
        """Flags the nodes that can move, beyond the gauge, and change no residual to first order.

        Their variances grow as a small ridge shrinks, and those of the others do not.
        """
        problem, spreads = self.problem, np.zeros((2, len(states)))
        loose = self._loose if active is None or active.all() else problem.loosely_held(active)
        for spread, share in zip(spreads, _PROBING if loose.any() else (), strict=False):
            self._start(states, SQUARED, active, share * loose * self._scales)
            if self.tree.solve(True).condition == math.inf:
                return loose
            spread[self._own] = np.concatenate(self.tree.team.call("own_spreads"))
        return spreads[1] > math.sqrt(_PROBING[0] / _PROBING[1]) * spreads[0]

    @_recovering
    def covariances(self, states: np.ndarray, loss: Loss, active: np.ndarray) -> np.ndarray:
        """(nodes, tangent, tangent), zero for fixed nodes and beyond a landmark's size."""
        self._start(states, loss, active)
        self._solve(_ACCURATE, damp=False)
        found = self.tree.covariances(np.arange(len(self._free)).repeat(2).reshape(-1, 2))
        blocks = np.zeros((len(states), self.problem.tangent, self.problem.tangent))
        blocks[self._free, : found.shape[1], : found.shape[1]] = found
        return blocks

    @_recovering
    def joint_covariances(
        self, states: np.ndarray, loss: Loss, active: np.ndarray, factors: np.ndarray
    ) -> np.ndarray:
        """(factors, 2 tangent, 2 tangent), of the two poses of each of these factors."""
        self._start(states, loss, active, self._holding(states, active))
        self._solve(_ACCURATE, damp=True)
        ends, size = self.problem.factors.ends[factors], self.problem.tangent
        pairs = ends[:, [[0, 0], [0, 1], [1, 0], [1, 1]]]
        moving = ~self.problem.fixed[pairs].any(axis=2)
        blocks = np.zeros((len(ends), 4, size, size))
        if moving.any():
            blocks[moving] = self.tree.covariances(np.searchsorted(self._free, pairs[moving]))
        return blocks.reshape(-1, 2, 2, size, size).swapaxes(2, 3).reshape(-1, 2 * size, 2 * size)

    @functools.cached_property
    def _scales(self) -> np.ndarray:
        """What each node's ridge is a share of."""
        return np.where(self.problem.stiffness > 0, self.problem.stiffness, 1.0)

    def _holding(self, states: np.ndarray, active: np.ndarray | None) -> np.ndarray | None:
        """A ridge under which undetermined directions stay as they are."""
        if not self._loose.any():
            return None
        return _HOLDING * self._scales * self.undetermined(states, active)

    def _damp(
        self, states: np.ndarray, pins: np.ndarray, roots: np.ndarray, failing: np.ndarray
    ) -> np.ndarray:
        """Add `gauge.damping` to the pins of the `failing` parts. Returns all the GAUGE roots."""
        problem, roots = self.problem, roots.copy()
        for root, pin, part in zip(roots, pins, problem.floating, strict=True):
            if failing[problem.part[part.anchor]]:
                rows = gauge.damping(problem.factors, part, states, problem.dimensions)
                root[:] = np.linalg.qr(np.vstack((pin, rows)), "r")
        self.tree.team.call("pin", lambda n: (self._of_gauges(roots, n),))
        return roots

    def _extents(self, states: np.ndarray) -> np.ndarray:
        """1 + the largest coordinate in each part."""
        if self.problem.parts == 1 == self.problem.component[-1]:
            return np.array([1 + np.abs(states).max()])
        largest = np.zeros(self.problem.parts + 1)
        sizes = np.abs(states).max(axis=1)[self.problem.factors.ends].max(axis=1)
        np.maximum.at(largest, self.problem.factor_part, sizes)
        return 1 + largest[:-1]

    def _start(
        self,
        states: np.ndarray,
        loss: Loss,
        active: np.ndarray | None,
        ridge: np.ndarray | None = None,
        pins: np.ndarray | None = None,
    ) -> np.ndarray:
        chosen = np.ones(len(self.problem.factors.kind), bool) if active is None else active
        added = np.zeros(len(states)) if ridge is None else ridge
        roots = self.problem.pins(states) if pins is None else pins

        def given(n: int) -> tuple[Any, ...]:
            own = chosen[self._rows[n]], self._of_variables(added, n), self._of_gauges(roots, n)
            return self._of(states, n), *own, *loss

        return np.sum(self.tree.team.call("start", given), axis=0)

    def _solve(self, limit: float, damp: bool) -> Outcome:
        """In the information form while its condition stays below `limit`."""
        outcome = self.tree.solve(self.rooted)
        if not self.rooted and not outcome.condition < limit:
            self.rooted, outcome = True, self.tree.solve(True)
        if not outcome.condition < SINGULAR and damp:  # free directions stay as they are
            self.tree.team.call("stiffen", lambda n: (1e-14 * self._of_variables(self._scales, n),))
            outcome = self.tree.solve(True)
        if not outcome.condition < SINGULAR:
            raise not_determined(self.problem, self._free[outcome.weakest])
        return outcome

    def _all(self, method: str, *arguments: Any) -> np.ndarray:
        return np.sum(self.tree.team.tell(method, *arguments), axis=0)

    def _of(self, values: np.ndarray, shard: int) -> np.ndarray:
        return values.take(self._nodes[shard], axis=0)

    def _of_variables(self, values: np.ndarray, shard: int) -> np.ndarray:
        return values[self._nodes[shard][: len(self.tree.ranks[shard])]]

    def _of_gauges(self, values: np.ndarray, shard: int) -> np.ndarray:
        rows, first = self._rows[shard], len(self.problem.factors.kind) - len(values)
        return values[rows[rows >= first] - first]

    def _gather(self, method: str, states: np.ndarray) -> np.ndarray:
        found = states.copy()
        found[self._own] = np.concatenate(self.tree.team.call(method))
        return found
