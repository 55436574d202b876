"""From a pose graph to its optimum."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from distbp.errors import InputError
from distbp.io.checkpoints import SavedArrays
from distbp.options import Options
from distbp.results import Report
from distbp.runtime import launch
from distbp.runtime.stopwatch import Stopwatch
from distbp.slam import starts
from distbp.slam.graph import PoseGraph
from distbp.slam.newton import SQUARED, Descent, Keep, Loss, Newton, analyse
from distbp.slam.problem import Problem
from distbp.slam.residuals import LOSSES, POSE
from distbp.slam.result import Estimate

MAX_ITERATIONS = 200
_SCALES = {"squared": 1.0, "huber": 1.345, "cauchy": 2.385}  # 95% efficient on normal noise
_FALSE = {2: 16.27, 3: 22.46}  # the chi-square of a true edge exceeds this once in a thousand
_REJECTING = LOSSES.index("rejecting")


def optimize(
    graph: PoseGraph,
    *,
    robust: bool = False,
    loss: str = "squared",
    loss_scale: float | None = None,
    half_angle: bool = False,
    **options: Any,
) -> Estimate:
    """Minimise half the sum of r' W r. `options` are those of `distbp.Options`.

    `robust` rejects false loop closures. `loss` may be huber or cauchy, for residuals past
    `loss_scale` deviations. `half_angle` weighs 3D rotations as g2o does.
    """
    if (
        loss not in _SCALES
        or not 0 < (scale := _SCALES[loss] if loss_scale is None else loss_scale) < math.inf
    ):
        raise InputError(f"loss must be one of {', '.join(_SCALES)}, and loss_scale positive")
    options.setdefault("max_iterations", MAX_ITERATIONS)
    settings = Options(**options)
    clock, chosen = Stopwatch(), (LOSSES.index(loss), float(scale))
    launch.warm_up(settings.shards is not None, settings.address)
    with clock.phase("build"):
        problem = Problem(graph, half_angle)
        f, guess, growing = problem.factors, starts.guess(problem), starts.needs_growth(problem)
        relative = f.ends[:, 0] < problem.world
        closures = relative & (f.kind == POSE) & ~starts.is_odometry(problem) if robust else None
        f.doubted[:] = relative | (f.kind != POSE) if closures is None else closures
        model = [*f, guess, problem.fixed, chosen, robust]
        saved = SavedArrays(settings.checkpoint, settings.checkpoint_interval, model)
        candidates = saved.restore(guess)

    def keep(number: int, fetch: Callable[[], np.ndarray]) -> None:
        if saved.due:
            saved.save([*candidates[:number], fetch(), *candidates[number + 1 :]])

    with clock.phase("order"):
        analysis = analyse(problem, settings, uses=100 if robust or growing else 6)
    with clock.phase("build"):
        newton = Newton(problem, analysis, settings)
    with newton:
        with clock.phase("initialise"):
            if not candidates:
                candidates = [starts.chordal(newton, guess), starts.align(problem, guess.copy())]
                if robust:
                    candidates = _doubting_starts(newton, *candidates)
                elif growing:
                    candidates.append(starts.grown(newton, candidates[1], chosen))
        with clock.phase("solve"):
            if robust:
                found, active = _best_consensus(newton, candidates, chosen, keep)
            else:
                costs = [problem.evaluate(states, *chosen)[0] for states in candidates]
                candidates = [candidates[int(np.nanargmin(costs))]]
                found = newton.descend(candidates[0], chosen, keep=functools.partial(keep, 0))
                active = np.ones(len(f.kind), bool)
        saved.save([found.states])
        usage = newton.tree.team.final_usage()
    report = dataclasses.replace(
        Report.of_exact(newton.tree.team.workers, clock.read(), analysis.shards),
        method="gauss-newton",
        converged=found.reason == "converged",
        residual=found.residual,
        reason=found.reason,
        restarts=newton.tree.team.restarts,
        usage=usage,
        iterations=float(newton.iterations),
    )
    return Estimate(
        graph, problem, analysis, settings, guess, found.states, chosen, active, half_angle, report
    )


def _doubting_starts(newton: Newton, chordal: np.ndarray, guess: np.ndarray) -> list[np.ndarray]:
    """No one start suits all: growth copes with drift, but is strict with noisy true closures."""
    grown = starts.grown(newton, guess, (_REJECTING, 1.0))
    gentle = (LOSSES.index("cauchy"), _SCALES["cauchy"])
    eased = [newton.descend(s, gentle, steps=20, tolerance=1e-3).states for s in (grown, guess)]
    return [grown, *eased, newton.descend(chordal, steps=5).states]


def _best_consensus(
    newton: Newton, candidates: list[np.ndarray], loss: Loss, keep: Callable[..., None]
) -> tuple[Descent, np.ndarray]:
    """Each rejected edge costs as much as the worst one kept. Later candidates must win by one."""
    price, outcomes = _FALSE[newton.problem.dimensions] / 2, []
    for number, states in enumerate(candidates):
        active = np.ones(len(newton.problem.factors.kind), bool)
        found = _reject(newton, states, loss, active, functools.partial(keep, number))
        candidates[number] = found.states
        outcomes.append((found.cost + price * ((~active).sum() + number), found, active))
    return min(outcomes, key=lambda outcome: outcome[0])[1:]


def _reject(
    newton: Newton, states: np.ndarray, loss: Loss, active: np.ndarray, keep: Keep
) -> Descent:
    """Drop the loop closures that disagree, and solve; repeat until the same ones disagree."""
    problem, limit = newton.problem, _FALSE[newton.problem.dimensions]
    for turn in range(6):
        agreeing = ~problem.factors.doubted | (problem.evaluate(states, *SQUARED)[1] <= limit)
        if turn and (agreeing == active).all():
            break
        active[:] = agreeing
        found = newton.descend(states, loss, active, keep=keep)
        states = found.states
    return found
