"""Gauss-Newton on the shards of a pose graph."""

import functools
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np

from distbp.errors import NotPositiveDefiniteError
from distbp.exact.trees import moralise
from distbp.gaussian.analysis import Analysis, TreePiece, localise
from distbp.gaussian.tree_team import HOPELESS, SINGULAR, Outcome, TreeTeam
from distbp.options import Options
from distbp.runtime.worker import Progress
from distbp.slam.problem import Problem
from distbp.slam.residuals import Factors
from distbp.slam.shard import PosePiece, PoseShard

_STRIKES = 4  # full steps that may fail to beat the best cost before a line search
_ACCURATE = 1e10  # condition numbers up to which the information form gives good covariances
Loss = tuple[int, float]
Keep = Callable[[Callable[[], np.ndarray]], None]  # may fetch the best states so far
SQUARED: Loss = (0, 1.0)


class Descent(NamedTuple):
    states: np.ndarray
    cost: float
    residual: float  # the share of the cost that the last step, and all to come, expected to remove
    reason: str


def analyse(problem: Problem, options: Options, uses: int) -> Analysis:
    """The variables are the nodes that are not fixed, in order."""
    variable = np.where(problem.fixed, -1, np.cumsum(~problem.fixed) - 1)
    ends, sizes = (
        variable[problem.factors.ends],
        np.where(problem.is_pose, problem.tangent, problem.dimensions),
    )
    graph = moralise(int(variable.max()) + 1, np.arange(0, ends.size + 1, 2), ends.ravel())
    return Analysis(graph, sizes[~problem.fixed], options, uses)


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
            return PosePiece(piece, local, problem.is_pose[variables], problem.dimensions)

        self.tree = TreeTeam(analysis, options, PoseShard, contents, starts, 4 * f.root.nbytes)
        self._own = self._free[analysis.tree.order]
        self._stiffness = float(np.einsum("kab,kab->", f.root, f.root))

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
        """Take full steps, even uphill for a while; search along the step only if that fails."""
        cost = best = self._start(states, loss, active, unborn)
        tolerance, strikes, patience = tolerance or self.options.tolerance, 0, _STRIKES
        noise = (
            self._stiffness * (1e-15 * (1 + np.abs(states).max())) ** 2
        )  # of rounding, in the cost
        reason, residual, before = "iteration limit", math.inf, math.inf
        for _ in range(steps or self.options.max_iterations):
            expected = self._solve(HOPELESS, damp=True).gain / 2
            # If steps shrink by a ratio, those to come add up to a geometric series.
            ratio, before = min(expected / before, 0.95), expected or math.inf
            residual = expected / (1 - ratio) / (cost + noise / tolerance + 1e-300)
            cost, self.iterations = self._all("move", 1.0, not strikes), self.iterations + 1
            share = 1.0
            while not (cost < best or patience or residual <= tolerance or share < 1e-6):
                share /= 4
                cost = self._all("move", share, True)
            best, strikes = (cost, 0) if cost < best else (best, strikes + 1)
            if not strikes:
                keep(lambda: self._gather("own_states", states))
            if self.options.progress:
                self.options.progress(Progress(residual, self.iterations, 1))
            if residual <= tolerance and strikes <= 1:
                reason = "converged"
            elif strikes and not patience:
                reason = "stalled"
            elif self.late:
                reason = "time limit"
            else:
                if strikes > patience or not math.isfinite(cost):
                    cost, strikes, patience = self._all("retreat"), 0, 0
                continue
            break
        if strikes:
            self._all("retreat")
        return Descent(self._gather("own_states", states), best, residual, reason)

    @_recovering
    def covariances(self, states: np.ndarray, loss: Loss, active: np.ndarray) -> np.ndarray:
        """(nodes, tangent, tangent), zero for fixed nodes and beyond a landmark's size."""
        self._start(states, loss, active, None)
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
        self._start(states, loss, active, None)
        self._solve(_ACCURATE, damp=True)
        ends, size = self.problem.factors.ends[factors], self.problem.tangent
        pairs = ends[:, [[0, 0], [0, 1], [1, 0], [1, 1]]]
        moving = ~self.problem.fixed[pairs].any(axis=2)
        blocks = np.zeros((len(ends), 4, size, size))
        if moving.any():
            blocks[moving] = self.tree.covariances(np.searchsorted(self._free, pairs[moving]))
        return blocks.reshape(-1, 2, 2, size, size).swapaxes(2, 3).reshape(-1, 2 * size, 2 * size)

    def _start(
        self, states: np.ndarray, loss: Loss, active: np.ndarray | None, unborn: np.ndarray | None
    ) -> float:
        chosen = np.ones(len(self.problem.factors.kind), bool) if active is None else active
        ridge = np.zeros(len(states)) if unborn is None else unborn * 1.0
        return sum(
            self.tree.team.call(
                "start",
                lambda n: (
                    self._of(states, n),
                    chosen[self._rows[n]],
                    self._of_variables(ridge, n),
                    *loss,
                ),
            )
        )

    def _solve(self, limit: float, damp: bool) -> Outcome:
        """In the information form while its condition stays below `limit`."""
        outcome = self.tree.solve(self.rooted)
        if not self.rooted and not outcome.condition < limit:
            self.rooted, outcome = True, self.tree.solve(True)
        if not outcome.condition < SINGULAR and damp:  # free directions stay as they are
            self.tree.team.tell("stiffen", 1e-14 * self._stiffness / len(self._free) or 1.0)
            outcome = self.tree.solve(True)
        if not outcome.condition < SINGULAR:
            node = self._free[outcome.weakest]
            kind = "pose" if self.problem.is_pose[node] else "landmark"
            raise NotPositiveDefiniteError(
                f"the measurements do not fully determine {kind} {self.problem.ids[node]}"
            )
        return outcome

    def _all(self, method: str, *arguments: Any) -> float:
        return sum(self.tree.team.tell(method, *arguments))

    def _of(self, values: np.ndarray, shard: int) -> np.ndarray:
        return values.take(self._nodes[shard], axis=0)

    def _of_variables(self, values: np.ndarray, shard: int) -> np.ndarray:
        return values[self._nodes[shard][: len(self.tree.ranks[shard])]]

    def _gather(self, method: str, states: np.ndarray) -> np.ndarray:
        found = states.copy()
        found[self._own] = np.concatenate(self.tree.team.call(method))
        return found
