"""From a pose graph to its optimum."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from distbp.errors import InputError
from distbp.options import Options, choose
from distbp.runtime import launch
from distbp.runtime.checkpoints import SavedArrays
from distbp.runtime.report import Report
from distbp.runtime.stopwatch import Stopwatch
from distbp.slam import consensus, starts
from distbp.slam.graph import PoseGraph
from distbp.slam.newton import Newton, analyse
from distbp.slam.problem import Problem
from distbp.slam.residuals import LOSSES, POSE, SCALES
from distbp.slam.result import Estimate

MAX_ITERATIONS = 200
_TAKES = {field.name for field in dataclasses.fields(Options)} - {"schedule", "damping"}


def optimize(
    graph: PoseGraph,
    *,
    robust: bool = False,
    loss: str = "squared",
    loss_scale: float | None = None,
    half_angle: bool = False,
    **options: Any,
) -> Estimate:
    """Find the poses and landmarks that minimise half the sum of r' W r.

    Parameters
    ----------
    graph
        The measurements, and any guesses.
    robust
        Whether to reject false loop closures.
    loss, loss_scale
        "squared", or "huber" or "cauchy" to soften residuals past `loss_scale` deviations.
    half_angle
        Whether to weigh 3D rotations as g2o does.
    **options
        Those of `distbp.Options`, except `schedule` and `damping`. Each step is exact, so `method`
        is "auto" or "exact". There is no `memory_limit` unless you give one.

    Returns
    -------
    Estimate

    Raises
    ------
    InputError
        If the graph has no poses, or an option is invalid or cannot be honoured.
    MemoryLimitError
        If the factorisation needs more than `memory_limit` for each shard.
    """
    if (
        loss not in SCALES
        or not 0 < (scale := SCALES[loss] if loss_scale is None else loss_scale) < math.inf
    ):
        raise InputError(f"loss must be one of {', '.join(SCALES)}, and loss_scale positive")
    if loss == "squared" and loss_scale is not None:
        raise InputError("loss_scale needs the loss huber or cauchy")
    defaults = {"max_iterations": MAX_ITERATIONS, "memory_limit": math.inf}
    settings = Options.of(defaults | options, "slam.optimize", _TAKES)
    choose("method", settings.method, ("auto", "exact"))
    clock, chosen = Stopwatch(), (LOSSES.index(loss), float(scale))
    launch.warm_up(settings.shards is not None, settings.address)
    with clock.phase("build"):
        problem = Problem(graph, half_angle)
        f, guess, growing = problem.factors, starts.guess(problem), starts.needs_growth(problem)
        relative = f.ends[:, 0] < problem.world
        closures = relative & (f.kind == POSE) & ~starts.is_odometry(problem) if robust else None
        f.doubted[:] = relative | (f.kind != POSE) if closures is None else closures
        measured = (column[: len(f.kind) - len(problem.floating)] for column in f)
        model = [*measured, guess, problem.fixed, chosen, robust]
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
                candidates = [starts.cheapest(problem, candidates, chosen)]
                found = newton.descend(candidates[0], chosen, keep=functools.partial(keep, 0))
                active = np.ones(len(f.kind), bool)
            undetermined = newton.undetermined(found.states, active)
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
    settings = dataclasses.replace(settings, progress=None)  # a callback may not pickle
    solved, point = (problem, analysis, settings), (found.states, chosen, active)
    return Estimate(graph, solved, guess, point, undetermined, half_angle, report)
