"""The functions that users call, and the choice of a method."""

import contextlib
import operator
import os
import sys
import weakref
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from distbp.errors import InputError, MemoryLimitError
from distbp.exact import elimination, separate
from distbp.exact.junction import JunctionTree
from distbp.exact.layout import Layout
from distbp.io import models
from distbp.io.places import Place
from distbp.loopy import search
from distbp.loopy.engine import LoopyEngine
from distbp.loopy.sources import GraphSource
from distbp.loopy.trws import TrwsEngine
from distbp.model.evidence import Evidence, Observations
from distbp.model.expansion import Expanded, expand, needs_expansion
from distbp.model.graph import FactorGraph
from distbp.options import Options
from distbp.results import Assignment, Marginals
from distbp.runtime import launch
from distbp.runtime.stopwatch import Stopwatch
from distbp.store import manifest
from distbp.store.manifest import Store
from distbp.store.model import Model
from distbp.store.source import MOST_COLLECTED, StoreSource, clear_for_result, is_resumed

_FEW_LOOPS = 64


def marginals(
    graph: FactorGraph, evidence: Evidence = None, *, factor_beliefs: bool = False, **options: Any
) -> Marginals:
    """Each variable's distribution, and log Z. `options` are the fields of `Options`."""
    if isinstance(graph, Store):
        return _solve_store(graph, evidence, False, factor_beliefs, **options)
    with Solver(graph, **options) as solver:
        return solver._marginals(evidence, factor_beliefs, warm=False, last=True)


def map_assignment(graph: FactorGraph, evidence: Evidence = None, **options: Any) -> Assignment:
    """The most probable joint assignment. `options` are the fields of `Options`."""
    if isinstance(graph, Store):
        return _solve_store(graph, evidence, True, False, **options)
    with Solver(graph, **options) as solver:
        return solver.map_assignment(evidence, warm=False)


def _solve_store(
    store: Store,
    evidence: Evidence,
    maximising: bool,
    joints: bool,
    out: Any = None,
    **options: Any,
) -> Any:
    """With `out`, the shards write their results there as a Parquet dataset."""
    if options.get("shards") not in (None, store.shards):
        raise InputError(
            f"this store has {store.shards} shards; partition the model again to change that"
        )
    options["shards"] = store.shards
    settings, clock = Options(**options), Stopwatch()
    pairwise = all(group["arity"] <= 2 for group in store.facts["groups"])
    if (
        joints
        or settings.method == "exact"
        or (settings.method == "trws" and not (maximising and pairwise))
    ):
        raise InputError(
            "a store takes loopy, or trws for pairwise MAP, and gives no factor beliefs"
        )
    if out is None and store.facts["states"] > MOST_COLLECTED:
        raise InputError("this result is too large for the driver; name a folder for it as out")
    source = StoreSource(store, settings, clock)
    source.ask(evidence, None if out is None else Place.of(out))
    if out is not None:
        if settings.checkpoint is not None and Place.of(out).holds(Place.of(settings.checkpoint)):
            raise InputError("the checkpoints need a folder outside that of the result")
        if not is_resumed(Place.of(out), settings.checkpoint):
            clear_for_result(Place.of(out))
    kind = TrwsEngine if maximising and pairwise and settings.method != "loopy" else LoopyEngine
    engine, healthy = kind(source, settings, clock), False
    try:
        result = engine.map_assignment(False) if maximising else engine.marginals(False)  # type: ignore[union-attr]
        healthy = True
        return result
    finally:
        engine.close(healthy)


def read(path: Any, filesystem: Any = None, *, dialect: str | None = None) -> Any:
    """A `FactorGraph` from a model file or folder, or a `Store`; folders may be addresses."""
    if filesystem is None and "://" not in str(path) and not os.path.isdir(path):
        return models.read(path, dialect)
    if dialect is not None:
        raise InputError(f"{path} is a folder; only a file has a dialect")
    folder = Place.of(path, filesystem)
    return Store(folder) if (folder / manifest.MANIFEST).exists() else Model(folder).load()


def joint(
    graph: FactorGraph, variables: ArrayLike, evidence: Evidence = None, **options: Any
) -> np.ndarray:
    """The exact posterior of a few variables, an axis for each, by variable elimination."""
    settings = _exact_options(options)
    ids = elimination.query_ids(graph, variables, settings.memory_limit)
    graph = expand(graph)
    unary = Observations(graph, evidence).log_unary()
    table, constraints = elimination.joint(graph, unary, ids, settings)
    # There is no posterior if the evidence is impossible, even where the query does not reach.
    start = np.zeros(graph.num_variables, np.int64)
    if constraints and search.find_possible(graph, constraints, unary, start, 1e7) is None:
        layout = Layout(graph, unary, constraints)
        layout.triangulate(settings.memory_limit, seed=settings.seed)
        if (
            layout.needed <= settings.memory_limit
            or search.find_possible(graph, constraints, unary, start) is None
        ):
            JunctionTree.of(layout, settings, Stopwatch()).log_z()
    return table


def marginal_map(
    graph: FactorGraph, variables: ArrayLike, evidence: Evidence = None, **options: Any
) -> tuple[np.ndarray, float]:
    """The exact best states of `variables` with all others summed out, and the log of that sum."""
    ids, graph = elimination.query_ids(graph, variables), expand(graph)
    unary = Observations(graph, evidence).log_unary()
    return elimination.marginal_map(graph, unary, ids, _exact_options(options))


def _exact_options(given: dict[str, Any]) -> Options:
    options = Options(**given)
    if options.method not in ("auto", "exact"):
        raise InputError(f"this query is always exact; it has no method {options.method!r}")
    return options


def shutdown() -> None:
    """End the actors kept for later solves, and the embedded Ray. This also happens at exit."""
    if cluster := sys.modules.get("distbp.runtime.cluster"):
        cluster.shutdown()


class Solver:
    """Keeps a graph's shards and messages, so that each solve starts where the last one ended.

    Between solves the evidence, the unaries and the potentials may change. New variables or
    factors are picked up too, at the price of building the shards again.
    """

    def __init__(self, graph: FactorGraph, **options: Any) -> None:
        if not isinstance(graph, FactorGraph):
            raise InputError(f"expected a FactorGraph, not {type(graph).__name__}")
        self.graph, self.options = graph, Options(**options)
        self._engine: Any = None
        self._kind: type | None = None
        self._solved, self._size = graph, (-1, -1)  # what the engines see, and for what size
        self._groups = list(graph.groups)  # as of the last solve
        self._layout: Layout | None = None

    def __repr__(self) -> str:
        return f"Solver({self.graph!r}, method={self.options.method!r})"

    def marginals(
        self, evidence: Evidence = None, *, factor_beliefs: bool = False, warm: bool = True
    ) -> Marginals:
        return self._marginals(evidence, factor_beliefs, warm, last=False)

    def map_assignment(self, evidence: Evidence = None, *, warm: bool = True) -> Assignment:
        observed, clock = self._observe(evidence), Stopwatch()
        if tree := self._exact(observed, clock):
            return tree.map_assignment()
        parts = self._exact_parts(observed, clock, False, False)
        settled = np.zeros(self._solved.num_variables * bool(parts), bool)
        for part in parts:
            settled[part.variables] = True
        wide = [group for group in self._solved.groups if group.arity > 2 and len(group)]
        pairwise = all(parts and settled[group.scopes[:, 0]].all() for group in wide)
        if self.options.method == "trws" and not pairwise:
            raise InputError("trws needs factors of at most two variables; use auto or loopy")
        kind = TrwsEngine if pairwise and self.options.method != "loopy" else LoopyEngine
        with self._sharded(kind, clock) as engine:
            engine.source.ask(observed, parts)
            return engine.map_assignment(warm)

    def close(self) -> None:
        """Free the shards. A later solve builds them again."""
        self._close(healthy=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _marginals(
        self, evidence: Evidence, factor_beliefs: bool, warm: bool, last: bool
    ) -> Marginals:
        if self.options.method == "trws":
            raise InputError("trws finds MAP assignments; for marginals use auto, exact or loopy")
        observed, clock = self._observe(evidence), Stopwatch()
        if tree := self._exact(observed, clock):
            try:
                return tree.marginals(factor_beliefs=factor_beliefs)
            except MemoryLimitError:  # factor beliefs may need more than the tree does
                if self.options.method == "exact":
                    raise
        parts = self._exact_parts(observed, clock, True, factor_beliefs)
        with self._sharded(LoopyEngine, clock) as engine:
            engine.source.ask(observed, parts, factor_beliefs, last)
            return engine.marginals(warm)

    def _exact_parts(
        self, observed: Observations, clock: Stopwatch, marginals: bool, joints: bool
    ) -> list[separate.ExactPart]:
        if self.options.method != "auto":
            return []
        with clock.phase("order"):
            return list(
                separate.solve_components(self._solved, observed, self.options, marginals, joints)
            )

    def _observe(self, evidence: Evidence) -> Observations:
        """Catch up with changes to the graph, and check the evidence against it."""
        graph, before, self._groups = self.graph, self._groups, list(self.graph.groups)
        size = (graph.num_variables, len(graph.groups))
        altered = any(map(operator.is_not, before, graph.groups))
        if self._size != size or (
            altered and (self._solved is not graph or needs_expansion(graph))
        ):
            self.close()
            self._solved, self._size, self._layout = expand(graph), size, None
        elif altered and not self._renewed():
            self.close()
        elif isinstance(self._solved, Expanded):
            self._solved.refresh()
        return Observations(self._solved, evidence)

    def _renewed(self) -> bool:
        """Whether the shards could take the graph's new potentials and keep their messages."""
        if self._engine is None or self._kind is not LoopyEngine:
            return False
        with self._sharded(LoopyEngine, Stopwatch()) as engine:
            return bool(engine.renew())

    def _exact(self, observed: Observations, clock: Stopwatch) -> JunctionTree | None:
        """The tree to answer with, if the method asks for one or auto finds that it fits."""
        graph, options, auto = self._solved, self.options, self.options.method == "auto"
        if not auto and options.method != "exact":
            return None
        with clock.phase("order"):
            if auto and is_huge(graph, len(observed.variables)):
                return None
            layout = Layout(graph, observed.log_unary())
            if not (self._layout and layout.adopt(self._layout)):
                layout.triangulate(options.memory_limit, seed=options.seed, hurry=auto)
            self._layout = layout
        if auto and (layout.tree is None or layout.needed > options.memory_limit):
            return None
        return JunctionTree.of(layout, options, clock)

    def _close(self, healthy: bool) -> None:
        if self._engine is not None:
            engine, self._engine = self._engine, None
            self._finalizer.detach()
            engine.close(healthy)

    @contextlib.contextmanager
    def _sharded(self, kind: type[LoopyEngine | TrwsEngine], clock: Stopwatch) -> Iterator[Any]:
        if kind is not self._kind:
            self.close()
        if self._engine is None:
            with clock.phase("start"):
                launch.warm_up(self.options.shards is not None, self.options.address)
            with clock.phase("partition"):
                source = GraphSource(
                    self._solved, self.options, kind.tolerates_cuts, kind is TrwsEngine, clock
                )
            self._engine, self._kind = kind(source, self.options, clock), kind
            self._finalizer = weakref.finalize(self, self._engine.close)
            self._finalizer.atexit = False
        try:
            yield self._engine
        except BaseException:
            self._close(healthy=False)
            raise


def is_huge(graph: FactorGraph, observed: int = 0) -> bool:
    """Whether even looking for an elimination order would be felt beside a loopy solve."""
    joins = sum(len(group) * (group.arity - 1) for group in graph.groups)
    return (
        graph.num_variables - observed > separate.HUGE and joins > graph.num_variables + _FEW_LOOPS
    )
