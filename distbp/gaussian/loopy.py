"""The drivers of loopy Gaussian BP. Both stop on the residual of the linear system."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import partitioner
from distbp.errors import DivergenceError, MemoryLimitError, NotPositiveDefiniteError
from distbp.gaussian import exact
from distbp.gaussian.balance import Balance
from distbp.gaussian.course import Course
from distbp.gaussian.exact import System
from distbp.gaussian.loopy_shard import DIVERGED, KrylovShard, PlainShard
from distbp.options import Options
from distbp.runtime import launch
from distbp.runtime.report import Report
from distbp.runtime.stopwatch import Stopwatch
from distbp.runtime.team import Team, cores
from partitioner.traversal import Traversal, breadth_first

_THREAD_ENTRIES = 300_000
_HALVINGS = range(4, 32, 2)  # clusters of 16 rows, or larger until the coarse problem is cheap
_COARSE_WORK = 3000  # multiply-adds that it may take for each entry of the matrix
_TANGLED = 20  # entries in a row: such a graph is nothing like a tree
_LOCAL_CUT = 0.02  # runs of rows that cut a smaller share of the entries need no METIS
_STEP_WEIGHT = 0.01  # the last step may move the means by 100 times the tolerance
_INDEFINITE = "the precision matrix is not positive definite, or is singular to working precision"


def residual(system: System, means: np.ndarray) -> float:
    scale = np.maximum(np.abs(system.information).max(axis=0, initial=0), 1e-300)
    errors = np.linalg.norm((system.information - system.precision @ means) / scale, axis=0)
    return float((errors / np.maximum(np.linalg.norm(system.information / scale, axis=0), 1)).max())


def solve(
    system: System, options: Options, accelerate: bool, clock: Stopwatch, patience: float = math.inf
) -> tuple[np.ndarray, Report]:
    with clock.phase("partition"):
        balance = Balance(system.precision)
        matrix, order, bounds = _divide(balance.matrix, options)
        course = Course(system, balance, options, order, bounds, accelerate, patience)
    with clock.phase("start"):
        team = launch.start(
            len(bounds) - 1, 50 * matrix.nnz + 150 * matrix.shape[0], *options.placement
        )

    def rows(shard: int) -> tuple[np.ndarray, ...]:
        starts = matrix.indptr[bounds[shard] : bounds[shard + 1] + 1]
        entries = slice(starts[0], starts[-1])
        return starts, matrix.indices[entries], matrix.data[entries], bounds

    def attempt(_: bool) -> None:
        with contextlib.ExitStack() as stack:
            with clock.phase("build"):
                correct = accelerate and stack.enter_context(_coarse_solver(team, matrix.nnz))
            with clock.phase("solve"):
                while course.begin(team):
                    _gradients(team, correct, course) if correct else _plain(team, options, course)

    try:
        with clock.phase("build"):
            team.load(KrylovShard if accelerate else PlainShard, rows)
        team.recovering(attempt)
        usage = team.final_usage()
    except BaseException:
        team.close(healthy=False)
        raise
    team.close()
    left, iterations, reason = course.ending
    return course.means, Report(
        method="loopy",
        exact=False,
        converged=reason == "converged",
        residual=left,
        reason=reason,
        iterations=iterations,
        updates=iterations * (matrix.nnz - matrix.shape[0]),
        damping=options.damping or 0.0,
        shards=team.shards,
        workers=team.workers,
        seconds=clock.read(),
        restarts=team.restarts,
        usage=usage,
    )


def dense_work(matrix: Any) -> float:
    """A guess at the multiply-adds of elimination: a level of a search is a separator."""
    return float(np.bincount(_search(matrix).level).max(initial=0)) ** 3


def _search(matrix: Any) -> Traversal:
    return breadth_first(matrix.indptr.astype(np.uint32), matrix.indices.astype(np.uint32))


def _even_runs(matrix: Any, shards: int) -> np.ndarray:
    bounds = np.searchsorted(matrix.indptr, np.arange(shards) * matrix.nnz / shards)
    return np.append(bounds, matrix.shape[0])


def _divide(matrix: Any, options: Options) -> tuple[Any, Any, np.ndarray]:
    """The matrix with each shard's rows in a run, their old numbers, and the runs' bounds."""
    threads = 2 if options.deterministic else options.workers or cores()
    shards = options.shards or max(1, min(threads, matrix.nnz // _THREAD_ENTRIES))
    bounds = _even_runs(matrix, shards)
    sample = np.random.default_rng(0).integers(max(matrix.nnz, 1), size=min(20_000, matrix.nnz))
    ends = (
        np.searchsorted(matrix.indptr, sample.astype(np.int32), "right") - 1,
        matrix.indices[sample],
    )
    if np.not_equal(*np.searchsorted(bounds, ends, "right")).sum() <= _LOCAL_CUT * len(sample):
        return matrix, slice(None), bounds
    if options.shards is None:  # between threads a cut costs too little to pay for METIS
        order = _search(matrix).order
        matrix = matrix[order][:, order].sorted_indices()
        return matrix, order, _even_runs(matrix, shards)
    parts = partitioner.partition(
        matrix, shards, vertex_weights=np.diff(matrix.indptr), seed=options.seed
    ).parts
    order = np.argsort(parts, kind="stable")
    return (
        matrix[order][:, order].sorted_indices(),
        order,
        np.searchsorted(parts[order], np.arange(shards + 1)),
    )


def _plain(team: Team, options: Options, course: Course) -> None:
    before, best = course.iterations, 1.0
    # On its way to a nearly free direction, the probe's residual can reach the condition number.
    growth = 1e16 if course.probing else 1e8
    while True:
        sweeps = course.iterations + max(4, course.iterations // 8)
        course.iterations = min(sweeps, options.max_iterations)
        team.tell("allow", course.iterations - before, options.damping or 0.0)
        (team.run_in_rounds if options.deterministic else team.run_free)(lambda _: None)
        with np.errstate(all="ignore"):
            left = math.sqrt(sum(team.round("check")))
        if not left < growth * max(best := min(best, left), 1e-8):
            raise DivergenceError(DIVERGED)
        if reason := course.review(team, left, 1.0, true=True):
            return course.end(team, reason)


@contextlib.contextmanager
def _coarse_solver(team: Team, entries: int) -> Iterator[Callable[[Any], list[np.ndarray]]]:
    """Exact messages on the graph of the clusters. Maps the shards' right sides to corrections."""
    from scipy import sparse

    local = Options(workers=1, memory_limit=max(40 * entries, 1e8))
    for halvings in _HALVINGS:
        first = np.cumsum([0, *team.tell("cluster", halvings)])
        team.call("number", [(start,) for start in first])
        blocks, touched = zip(*team.round("coarse_rows"), strict=True)
        parts = [
            sparse.csr_array((b.data, ids[b.indices], b.indptr), (b.shape[0], first[-1]))
            for b, ids in zip(blocks, touched, strict=True)
        ]
        coarse = sparse.vstack(parts, "csr")
        allowed = _COARSE_WORK * entries + 1e8
        tangled = coarse.nnz > _TANGLED * first[-1] and halvings < _HALVINGS[-1]
        if tangled and dense_work(coarse) > 30 * allowed:
            continue  # even finding an order would take long
        system = System(
            np.ones(first[-1], np.int64),
            (coarse + coarse.T).tocsr() / 2,
            np.zeros((first[-1], 1)),
            None,
        )
        with contextlib.suppress(MemoryLimitError):
            analysis = exact.analyse(system, local, uses=0)
            if analysis.work.sum() <= allowed:
                break
    try:
        with exact.factorised(system, analysis, local) as factorisation:
            places = [analysis.rank[ids] for ids in touched]
            joined = np.concatenate(places)

            def correct(sides: Any) -> list[np.ndarray]:
                summed = np.bincount(joined, np.concatenate(sides), first[-1])
                (found,) = factorisation.tree.team.tell("solve_again", summed)
                return [found[ranks] for ranks in places]

            yield correct
    except NotPositiveDefiniteError:
        raise NotPositiveDefiniteError(_INDEFINITE) from None


def _gradients(team: Team, correct: Callable[[Any], list[np.ndarray]], course: Course) -> None:
    """Deflated conjugate gradients. The first step solves the coarse problem alone."""
    best = math.inf
    while True:
        sides = team.call("coarse_residual")
        team.round_each("direct", [(found, 0.0) for found in correct(sides)])
        step, before = 1.0, math.inf
        while True:
            squares, products, sides = zip(*team.tell("smooth", step), strict=True)
            weight = step * (_STEP_WEIGHT * (sum(products) > 0))
            # The coarse step alone says nothing of how far the means still have to move.
            telling = before < math.inf or not weight
            if telling and course.review(team, math.sqrt(sum(squares)), weight):
                break
            keep, before = sum(products) / before, sum(products)
            course.iterations += 1
            given = [(found, keep) for found in correct(sides)]
            slopes, curvatures = zip(*team.round_each("direct", given), strict=True)
            if sum(curvatures) == 0 == sum(slopes):  # the coarse problem was the whole problem
                break
            if not sum(curvatures) > 0:
                raise NotPositiveDefiniteError(_INDEFINITE)
            step = sum(slopes) / sum(curvatures)
        team.call("share_means")
        left = math.sqrt(sum(team.round("check")))  # the recurrence drifts from the true residual
        lowest = left > best / 2
        reason = course.review(team, left, weight, true=True, lowest=lowest)
        if reason := reason or ("stalled" if lowest else None):
            return course.end(team, reason)
        best = left
