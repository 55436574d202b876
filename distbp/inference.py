"""The functions that users call."""

import contextlib
import sys
import weakref
from collections.abc import Iterator
from typing import Any, Self

from distbp.errors import InputError
from distbp.loopy.engine import LoopyEngine
from distbp.loopy.trws import TrwsEngine
from distbp.model.evidence import Evidence, Observations
from distbp.model.graph import FactorGraph
from distbp.options import Options
from distbp.results import Assignment, Marginals


def marginals(
    graph: FactorGraph, evidence: Evidence = None, *, factor_beliefs: bool = False, **options: Any
) -> Marginals:
    """Each variable's distribution, and log Z. `options` are the fields of `Options`."""
    with (
        Solver(graph, **options) as solver,
        solver._engine_for(evidence, "marginals") as (engine, observed),
    ):
        return engine.marginals(observed, False, factor_beliefs, last=True)


def map_assignment(graph: FactorGraph, evidence: Evidence = None, **options: Any) -> Assignment:
    """The most probable joint assignment. `options` are the fields of `Options`."""
    with Solver(graph, **options) as solver:
        return solver.map_assignment(evidence)


def shutdown() -> None:
    """End the actors kept for later solves, and the embedded Ray. This also happens at exit."""
    if cluster := sys.modules.get("distbp.runtime.cluster"):
        cluster.shutdown()


class Solver:
    """Keeps a graph's shards and messages, so that each solve starts where the last one ended.

    Between solves the evidence and the graph's unaries may change. New variables or factors are
    picked up too, at the price of building the shards again.
    """

    def __init__(self, graph: FactorGraph, **options: Any) -> None:
        if not isinstance(graph, FactorGraph):
            raise InputError(f"expected a FactorGraph, not {type(graph).__name__}")
        self.graph, self.options = graph, Options(**options)
        self._engine: Any = None
        self._built_for: tuple[Any, ...] = ()

    def marginals(
        self, evidence: Evidence = None, *, factor_beliefs: bool = False, warm: bool = True
    ) -> Marginals:
        with self._engine_for(evidence, "marginals") as (engine, observed):
            return engine.marginals(observed, warm, factor_beliefs, last=False)

    def map_assignment(self, evidence: Evidence = None, *, warm: bool = True) -> Assignment:
        with self._engine_for(evidence, "map") as (engine, observed):
            return engine.map_assignment(observed, warm)

    def close(self) -> None:
        """Free the shards. A later solve builds them again."""
        self._close(healthy=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _close(self, healthy: bool) -> None:
        if self._engine is not None:
            engine, self._engine = self._engine, None
            self._finalizer.detach()
            engine.close(healthy)

    def _choose(self, task: str) -> type:
        method = self.options.method
        pairwise = all(group.arity <= 2 or not len(group) for group in self.graph.groups)
        if method == "trws" and task != "map":
            raise InputError("trws finds MAP assignments; for marginals use auto or loopy")
        if method == "trws" and not pairwise:
            raise InputError("trws needs factors of at most two variables; use auto or loopy")
        return TrwsEngine if task == "map" and pairwise and method != "loopy" else LoopyEngine

    @contextlib.contextmanager
    def _engine_for(self, evidence: Evidence, task: str) -> Iterator[tuple[Any, Observations]]:
        observed = Observations(self.graph, evidence)
        kind = self._choose(task)
        size = (kind, self.graph.num_variables, len(self.graph.groups))
        if size != self._built_for:
            self.close()
        if self._engine is None:
            self._engine, self._built_for = kind(self.graph, self.options), size
            self._finalizer = weakref.finalize(self, self._engine.close)
            self._finalizer.atexit = False
        try:
            yield self._engine, observed
        except BaseException:
            self._close(healthy=False)
            raise
