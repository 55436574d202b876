"""Exact inference on a linear system: its analysis, and its rows for each shard."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from distbp.errors import NotPositiveDefiniteError
from distbp.gaussian.analysis import Analysis, TreePiece, localise
from distbp.gaussian.fronts import Entries, Rows
from distbp.gaussian.tree_shard import NO_ENTRIES, NO_ROWS, LinearShard
from distbp.gaussian.tree_team import HOPELESS, SINGULAR, Outcome, TreeTeam
from distbp.kernels import rows as columns
from distbp.methods.exact import trees
from distbp.model import flat
from distbp.options import Options

_ACCURATE = 1e7  # condition numbers up to which the information form keeps nine digits


class System(NamedTuple):
    sizes: np.ndarray  # of the variables
    precision: Any  # a symmetric CSR array
    information: np.ndarray  # (unknowns, sides)
    rows: Rows | None  # the same as measurements, if it is known in that form


def analyse(
    system: System,
    options: Options,
    pairs: np.ndarray | None = None,
    uses: int = 1,
) -> Analysis:
    """A tree in which `pairs` of variables share a clique too."""
    count, matrix = len(system.sizes), system.precision
    starts: np.ndarray | None
    members: np.ndarray | None
    if system.rows is not None:
        starts, members = system.rows.member_start, system.rows.variable
    elif count == matrix.shape[0] and pairs is None:
        starts = members = None
    else:
        owners, entries = np.arange(count).repeat(system.sizes), matrix.tocoo()
        members = np.stack((owners[entries.row], owners[entries.col]), axis=1)
        members = members[members[:, 0] < members[:, 1]].ravel()
        starts = np.arange(0, len(members) + 1, 2)
    if starts is None or members is None:
        graph = matrix.indptr.astype(np.uint32), matrix.indices.astype(np.uint32)
    else:
        if pairs is not None:
            starts = np.append(starts, len(members) + 2 * np.arange(1, len(pairs) + 1))
            members = np.append(members, pairs)
        graph = trees.moralise(count, starts, members)
    analysis = Analysis(graph, system.sizes, options, uses)
    analysis.require_room(options)
    return analysis


@dataclasses.dataclass
class Factorisation:
    """Shards that hold the factorisation and the means. After a loss they work them out again."""

    system: System
    tree: TreeTeam
    rooted: bool = False
    outcome: Outcome = dataclasses.field(init=False)

    def solve(self) -> None:
        self.outcome = self.tree.team.recovering(lambda _: self.tree.solve(self.rooted))

    def means(self) -> np.ndarray:
        """(unknowns, sides)"""
        found = np.empty(self.system.information.shape)
        parts = self._ask(lambda: self.tree.team.call("means"))
        found[_unknowns(self.system, self.tree.analysis)] = np.concatenate(parts, axis=1).T
        return found

    def covariances(self, pairs: np.ndarray) -> np.ndarray:
        return self._ask(lambda: self.tree.covariances(pairs))

    def _ask(self, question: Callable[[], Any]) -> Any:
        def attempt(again: bool) -> Any:
            if again:
                self.tree.solve(self.rooted)
            return question()

        return self.tree.team.recovering(attempt)


@contextlib.contextmanager
def factorised(system: System, analysis: Analysis, options: Options) -> Iterator[Factorisation]:
    sizes = system.sizes[analysis.tree.order]
    given, sides = system.rows, system.information.shape[1]
    if given is None:
        upper, information, offsets = (
            _upper(system, analysis),
            system.information[_unknowns(system, analysis)],
            flat.starts(sizes),
        )
        factor_start, size = None, 2 * upper.data.nbytes
    else:
        ranked = analysis.rank[given.variable]
        factor_start, order = analysis.homes(np.minimum.reduceat(ranked, given.member_start[:-1]))
        size = 2 * given.values.nbytes

    def contents(shard: int, piece: TreePiece, ranks: np.ndarray) -> tuple[Any, ...]:
        rows, entries = NO_ROWS, NO_ENTRIES
        if given is not None and factor_start is not None:
            rows = _take(
                given._replace(variable=ranked),
                order[slice(*factor_start[analysis.bounds[shard : shard + 2]])],
            )
            rows = rows._replace(variable=localise(rows.variable, ranks, piece.own))
        elif piece.own:
            unknowns = flat.runs(offsets[ranks], sizes[ranks])
            low, high = offsets[ranks[0]], offsets[ranks[0] + piece.own]
            span = slice(*upper.indptr[[low, high]])
            local = localise(upper.indices[span].astype(np.int64), unknowns, high - low)
            starts = upper.indptr[low : high + 1].astype(np.int64) - span.start
            entries = Entries(starts, local, upper.data[span], information[low:high])
        return piece, sizes[ranks], rows, entries, sides

    with TreeTeam(analysis, options, LinearShard, contents, factor_start, size) as tree:
        found = Factorisation(system, tree)
        found.solve()
        if given is not None and found.outcome.condition > _ACCURATE:
            found.rooted = True
            found.solve()
        if sound := found.outcome.condition < (SINGULAR if found.rooted else HOPELESS):
            yield found
    if not sound:
        raise NotPositiveDefiniteError(
            "the precision matrix is not positive definite, or is singular to working precision: "
            f"variable {found.outcome.weakest} is not determined"
        )


def _unknowns(system: System, analysis: Analysis) -> np.ndarray:
    """The scalar unknowns in the order of elimination."""
    order = analysis.tree.order
    return (
        order
        if len(order) == len(system.information)
        else flat.runs(flat.starts(system.sizes)[order], system.sizes[order])
    )


def _upper(system: System, analysis: Analysis) -> Any:
    from scipy import sparse

    unknowns = _unknowns(system, analysis)
    matrix = system.precision[unknowns]
    places = trees.inverse(unknowns)[matrix.indices]
    kept = places >= np.arange(len(unknowns)).repeat(np.diff(matrix.indptr))
    return sparse.csr_array(
        (matrix.data[kept], places[kept], flat.starts(kept)[matrix.indptr]), matrix.shape
    )


def _take(rows: Rows, factors: np.ndarray) -> Rows:
    arity, sizes = np.diff(rows.member_start)[factors], (rows.height * rows.width)[factors]
    members, values = flat.runs(rows.member_start[factors], arity), np.zeros(sizes.sum() + 8)
    columns.take_spans(rows.values, rows.place[factors], sizes, values)
    shapes = (flat.starts(sizes)[:-1], rows.height[factors], rows.width[factors])
    return Rows(flat.starts(arity), rows.variable[members], rows.column[members], *shapes, values)
