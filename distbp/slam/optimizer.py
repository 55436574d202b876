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
from distbp.slam import consensus, starts
from distbp.slam.graph import PoseGraph
from distbp.slam.newton import Newton, analyse
from distbp.slam.problem import Problem
from distbp.slam.residuals import LOSSES, POSE, SCALES
from distbp.slam.result import Estimate

MAX_ITERATIONS = 200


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
        loss not in SCALES
        or not 0 < (scale := SCALES[loss] if loss_scale is None else loss_scale) < math.inf
    ):
        raise InputError(f"loss must be one of {', '.join(SCALES)}, and loss_scale positive")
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

    with clock.phase("order"):
        analysis = analyse(problem, settings, uses=100 if robust or growing else 6)
    with clock.phase("build"):
        newton = Newton(problem, analysis, settings)

    def keep(number: int, fetch: Callable[[], np.ndarray]) -> None:
        if saved.due and not newton.late:
            saved.save([*candidates[:number], fetch(), *candidates[number + 1 :]])

    with newton:
        with clock.phase("initialise"):
            if not (whole := bool(candidates)):
                candidates = [starts.chordal(newton, guess), starts.align(problem, guess.copy())]
                if robust:
                    candidates = consensus.doubting_starts(newton, *candidates)
                elif growing:
                    candidates.append(starts.grown(newton, candidates[1], chosen))
                whole = not ((robust or growing) and newton.late)
        with clock.phase("solve"):
            if robust:
                found, active = consensus.best(newton, candidates, chosen, keep)
            else:
                costs = [problem.evaluate(states, *chosen)[0] for states in candidates]
                candidates = [candidates[int(np.nanargmin(costs))]]
                found = newton.descend(candidates[0], chosen, keep=functools.partial(keep, 0))
                active = np.ones(len(f.kind), bool)
        if whole:  # starts that the time limit cut short could lead a later run astray
            saved.save(candidates if robust and found.reason != "converged" else [found.states])
        else:
            found = found._replace(reason="time limit")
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
