"""The functions that users call, and the choice of a method."""

import dataclasses
import functools
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from distbp.display import Rows, Tabular, numbers
from distbp.errors import InputError, MemoryLimitError, NotPositiveDefiniteError
from distbp.gaussian import exact, loopy
from distbp.gaussian.analysis import Analysis
from distbp.gaussian.exact import System
from distbp.gaussian.graph import GaussianGraph
from distbp.gaussian.indexed import require_same_index
from distbp.jit import kernel
from distbp.model.arrays import finite, integers, sparse_matrix
from distbp.options import Options
from distbp.runtime import launch
from distbp.runtime.report import Report
from distbp.runtime.stopwatch import Stopwatch

TOLERANCE = 1e-8  # on |information - precision means| / |information|
_LARGE = 150_000  # scalar unknowns from which auto starts with loopy BP, if there are many loops
_MEDIUM, _DENSE_WORK = 20_000, 3000  # or from here, with more multiply-adds for each entry
_PATIENCE = 200  # of its iterations, before auto turns to the clique tree
_TAKES = {field.name for field in dataclasses.fields(Options)} - {"schedule"}
_ITERATIVE = {"damping", "time_limit", "checkpoint", "checkpoint_interval"}


class Solution(Tabular):
    """`means` is flat, or (variables, size) if all variables of a graph have the same size.

    Covariances and the log-determinant are always exact, and are computed on request.
    """

    def __init__(self, solver: "Solver", system: System, means: np.ndarray, report: Report) -> None:
        self._solver, self._system = solver, system
        self.means, self.report = means, report

    def __repr__(self) -> str:
        return f"Solution({len(self._system.sizes):,} variables; {self.report})"

    def rows(self, count: int) -> Rows:
        shown = enumerate(self.means[:count])
        return [("index", "mean"), *((str(index), numbers(mean)) for index, mean in shown)]

    @functools.cached_property
    def log_det(self) -> float:
        """Of the precision."""
        analysis = self._solver.analysis(self._system)
        with exact.factorised(self._system, analysis, self._solver.options) as found:
            return found.outcome.log_det

    def variances(self) -> np.ndarray:
        """Of every scalar unknown, shaped like one column of means."""
        diagonals, sizes = np.einsum("vii->vi", self.covariances()), self._system.sizes
        return self._solver.shaped(diagonals[np.arange(diagonals.shape[1]) < sizes[:, None]], sizes)

    def covariances(self, pairs: ArrayLike | None = None) -> np.ndarray:
        """(variables, size, size), or for any `pairs` of variables (pairs, size, size).

        Blocks are padded with zeros to the largest size.
        """
        system, options, count = self._system, self._solver.options, len(self._system.sizes)
        if pairs is None:
            wanted, analysis = (
                np.arange(count).repeat(2).reshape(-1, 2),
                self._solver.analysis(system),
            )
        else:
            wanted = integers(pairs, "pairs")
            if wanted.shape[1:] != (2,) or (wanted.view(np.uint64) >= count).any():
                raise InputError(f"pairs must have the shape (pairs, 2), with ids below {count}")
            analysis = exact.analyse(system, options, wanted)
        with exact.factorised(system, analysis, options) as found:
            self.log_det = found.outcome.log_det
            return found.covariances(wanted)

    def summary(self) -> dict[str, Any]:
        return self.report.summary(log_det=vars(self).get("log_det"))


class Solver:
    """Solves one model after another, and analyses each pattern of entries only once."""

    def __init__(self, *, accelerate: bool = True, **options: Any) -> None:
        self.options = Options.of({"tolerance": TOLERANCE} | options, "a Gaussian solve", _TAKES)
        self._accelerate, method = accelerate, self.options.method
        if method == "trws":
            raise InputError("a Gaussian model takes the methods auto, exact and loopy")
        if method == "exact":
            self.options.require("the exact method", _TAKES - _ITERATIVE)
            if not accelerate:
                raise InputError("the exact method cannot honour accelerate=False; leave that out")
        if accelerate and self.options.damping:
            raise InputError("only plain Gaussian BP can honour damping; it needs accelerate=False")
        self._analysed: tuple[tuple[np.ndarray, ...], Analysis] | None = None

    def __repr__(self) -> str:
        return f"gaussian.Solver(method={self.options.method!r})"

    def __getstate__(self) -> dict[str, Any]:
        """Without the progress callback, which may not pickle; a `Solution` holds its solver."""
        return vars(self) | {"options": dataclasses.replace(self.options, progress=None)}

    def solve(self, precision: Any, information: ArrayLike | None = None) -> Solution:
        clock, options = Stopwatch(), self.options
        launch.warm_up(options.shards is not None, options.address)
        with clock.phase("build"):
            if information is not None:
                require_same_index(precision, information, "the precision and the information")
                information = finite(information, "the information")
            system = _system(precision, information)
        means, report, log_det = self._means(system, clock)
        if information is None or information.ndim != 2:
            means = self.shaped(means[:, 0], system.sizes)
        solution = Solution(self, system, means, report)
        if log_det is not None:
            solution.log_det = log_det
        return solution

    def _means(self, system: System, clock: Stopwatch) -> tuple[np.ndarray, Report, float | None]:
        """Also the log-determinant, if it came with them."""
        options = self.options
        if options.method == "loopy":
            return *loopy.solve(system, options, self._accelerate, clock), None
        if options.method == "auto" and _is_large(system):
            means, report = loopy.solve(system, options, self._accelerate, clock, _PATIENCE)
            if report.reason in ("converged", "time limit") or options.max_iterations <= _PATIENCE:
                return means, report, None
        try:
            with clock.phase("order"):
                analysis = self.analysis(system)
        except MemoryLimitError:
            if options.method == "exact":
                raise
            return *loopy.solve(system, options, self._accelerate, clock), None
        with clock.phase("solve"), exact.factorised(system, analysis, options) as found:
            team = found.tree.team
            means, usage = found.means(), team.final_usage()
        report = dataclasses.replace(
            Report.of_exact(team.workers, clock.read(), analysis.shards),
            residual=loopy.residual(system, means),
            restarts=team.restarts,
            usage=usage,
        )
        return means, report, found.outcome.log_det

    def analysis(self, system: System) -> Analysis:
        scopes = () if system.rows is None else system.rows[:2]
        pattern = (system.sizes, system.precision.indptr, system.precision.indices, *scopes)
        known = self._analysed[0] if self._analysed else ()
        if len(known) != len(pattern) or not all(map(np.array_equal, known, pattern)):
            self._analysed = (pattern, exact.analyse(system, self.options))
        assert self._analysed is not None
        return self._analysed[1]

    @staticmethod
    def shaped(values: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        uniform = len(sizes) and sizes[0] > 1 and (sizes == sizes[0]).all()
        return values.reshape(len(sizes), -1) if uniform else values


def solve(precision: Any, information: ArrayLike | None = None, **options: Any) -> Solution:
    """Find the means of a Gaussian model.

    Parameters
    ----------
    precision
        A `GaussianGraph`, or a symmetric sparse or dense matrix.
    information
        With a matrix: (unknowns,), or (unknowns, sides) for several right sides.
    **options
        Those of `distbp.Options`, except `schedule`. `accelerate=False` makes the loopy method
        plain BP, which alone takes `damping`. `method="exact"` takes no `time_limit` and no
        `checkpoint`.

    Returns
    -------
    Solution

    Raises
    ------
    InputError
        If the input is malformed, or an option is invalid or cannot be honoured.
    NotPositiveDefiniteError
        If the precision is indefinite, or singular to working precision.
    DivergenceError
        If plain BP runs away.
    """
    return Solver(**options).solve(precision, information)


def _is_large(system: System) -> bool:
    """Whether loopy BP is likely to end long before the clique tree would."""
    matrix, unknowns = system.precision, system.precision.shape[0]
    if unknowns != len(system.sizes) or unknowns <= _MEDIUM or matrix.nnz <= 3.4 * unknowns:
        return False
    return unknowns > _LARGE or loopy.dense_work(matrix) > _DENSE_WORK * matrix.nnz


def _system(precision: Any, information: np.ndarray | None) -> System:
    from scipy import sparse

    if isinstance(precision, GaussianGraph):
        if information is not None:
            raise InputError("a GaussianGraph holds its own information")
        matrix, vector = precision.matrix()
        return System(precision.sizes, matrix, vector[:, None], precision.rows())
    if hasattr(precision, "isna") and hasattr(precision, "T"):  # a table of pandas
        require_same_index(precision, precision.T, "the rows and the columns of the precision")
    given = sparse_matrix(precision, "the precision")
    if given.shape[0] != given.shape[1]:
        raise InputError(f"the precision must be a square matrix, not of shape {given.shape}")
    if given.nnz >= 2**31:
        raise InputError("the precision may have up to 2^31 - 1 entries")
    arrays = (
        finite(given.data, "the precision"),
        given.indices.astype(np.int32),
        given.indptr.astype(np.int32),
    )
    matrix = sparse.csr_array(arrays, given.shape)
    matrix.sum_duplicates()
    count = matrix.shape[0]
    for row in np.flatnonzero(matrix.diagonal() <= 0)[:1]:
        raise NotPositiveDefiniteError(
            f"the precision matrix is not positive definite: diagonal entry {row} is not positive"
        )
    if not _mirrored(matrix.indptr, matrix.indices, matrix.data, matrix.indptr[:-1].copy()):
        scale = sparse.diags_array(matrix.diagonal() ** -0.5)
        if abs(scale @ (matrix - matrix.T) @ scale).max() > 1e-9:
            raise InputError("the precision must be symmetric, with both triangles given")
        matrix = ((matrix + matrix.T) / 2).tocsr()
        matrix.sum_duplicates()
    vector = np.zeros(count) if information is None else information
    if vector.ndim not in (1, 2) or len(vector) != count or vector.shape[1:] == (0,):
        raise InputError(
            f"the information needs the shape ({count},) or ({count}, sides), not {vector.shape}"
        )
    return System(
        np.ones(count, np.int64),
        matrix,
        np.ascontiguousarray(vector if vector.ndim == 2 else vector[:, None]),
        None,
    )


@kernel
def _mirrored(
    starts: np.ndarray, columns: np.ndarray, values: np.ndarray, cursor: np.ndarray
) -> bool:
    """Whether a matrix with sorted rows equals its transpose."""
    for row in range(len(cursor)):
        for entry in range(starts[row], starts[row + 1]):
            other, at = columns[entry], cursor[columns[entry]]
            if at == starts[other + 1] or columns[at] != row or values[at] != values[entry]:
                return False
            cursor[other] += 1
    return True
