"""The driver of exact Gaussian messages: one round for each level, up and down."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np

from distbp.gaussian.analysis import Analysis, TreePiece, localise
from distbp.options import Options
from distbp.runtime import launch

# The information form loses about 1e-16 times the condition number, and its root half the digits.
HOPELESS, SINGULAR = 1e15, 1e28


class Outcome(NamedTuple):
    log_det: float
    gain: float  # b' A^-1 b
    condition: float  # an estimate; infinite if a pivot failed
    weakest: int  # the variable that is determined least


class TreeTeam:
    def __init__(
        self,
        analysis: Analysis,
        options: Options,
        shard_class: type,
        contents: Callable[[int, TreePiece, np.ndarray], Any],
        factor_start: np.ndarray | None,
        factor_bytes: int,
    ) -> None:
        """contents(shard, piece, the ranks of its variables) goes to `shard_class`."""
        self.analysis = analysis
        self.ranks: dict[int, np.ndarray] = {}

        def rows(shard: int) -> Any:
            piece, self.ranks[shard] = analysis.piece(shard, factor_start)
            return contents(shard, piece, self.ranks[shard])

        memory = int(1.5 * analysis.bytes + 2 * factor_bytes + 200 * len(analysis.sizes))
        self.team = launch.start(analysis.shards, memory, *options.placement)
        try:
            self.team.load(shard_class, rows)
        except BaseException:
            self.team.close(healthy=False)
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        self.team.close(healthy=kind is None)

    def variables(self, shard: int) -> np.ndarray:
        return self.analysis.tree.order[self.ranks[shard]]

    def solve(self, rooted: bool) -> Outcome:
        """Factorise, in the square-root form if `rooted`, and find the means."""
        log_det = gain = 0.0
        for level in range(self.analysis.levels):
            run = self.team.round if level else self.team.tell
            for shard, (part, gained, failed) in enumerate(run("eliminate", level, rooted)):
                if failed >= 0:
                    return Outcome(0.0, 0.0, np.inf, int(self.variables(shard)[failed]))
                log_det, gain = log_det + part, gain + gained
        sums, tops, variables = zip(*self._down("substitute"), strict=True)
        shard = int(np.argmax(tops))
        weakest = (
            int(self.analysis.tree.order[self.ranks[shard][variables[shard]]])
            if variables[shard] >= 0
            else -1
        )
        return Outcome(log_det, gain, sum(sums), weakest)

    def covariances(self, pairs: np.ndarray) -> np.ndarray:
        """(pairs, size, size), padded with zeros. Each pair must share a clique."""
        analysis, ranks = self.analysis, self.analysis.rank[pairs]
        starts, order = analysis.homes(np.minimum(ranks[:, 0], ranks[:, 1]))
        size = int(analysis.sizes[pairs].max(initial=0))

        def request(shard: int) -> tuple[Any, ...]:
            first, last = analysis.bounds[shard : shard + 2]
            own = np.diff(analysis.tree.residual_start[[first, last]])[0]
            local = localise(ranks[order[starts[first] : starts[last]]], self.ranks[shard], own)
            return starts[first : last + 1] - starts[first], local, size

        self.team.call("request", request)
        blocks = np.empty((len(pairs), size, size))
        blocks[order] = np.concatenate(self._down("invert"))
        return blocks

    def _down(self, method: str) -> list[Any]:
        top = self.analysis.levels - 1
        answers = self.team.tell(method, top)
        for level in range(top - 1, -1, -1):
            answers = self.team.round(method, level)
        return answers
