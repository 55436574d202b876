"""The Ray job: one solve for each seed, which asks for its fault part of the way through."""

import json
import os
import random
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import ray
from scipy import sparse
from scipy.sparse.csgraph import maximum_flow
from scipy.sparse.linalg import spsolve

import distbp


def publish(name: str, text: str) -> None:
    Path("draft").write_text(text)
    Path("draft").rename(name)


def asking(seed: int, calls: int) -> Callable[[Any], None]:
    """A progress callback that waits, at one of its first calls, until the fault has struck."""
    left = [random.Random(seed).randrange(calls)]

    def progress(_: Any) -> None:
        left[0] -= 1
        if left[0] == -1 and not Path(f"struck-{seed}").exists():
            publish(f"ready-{seed}", str(os.getpid()))
            while not Path(f"struck-{seed}").exists():
                time.sleep(0.005)

    return progress


def marginals(seed: int, **options: Any) -> tuple[float, Any]:
    model = graph = distbp.generate.grid((300, 300), coupling=0.6, field=0.2, seed=seed)
    if seed % 8 == 0:
        store = Path(f"store-{seed}")
        model = (
            distbp.read(store)
            if store.exists()
            else distbp.store.partition(graph, options["shards"], store)
        )
    schedule = "synchronous" if seed % 3 == 0 else "sweep"
    result = distbp.marginals(
        model, schedule=schedule, progress=asking(seed, 10 if seed % 3 == 0 else 1), **options
    )
    return np.abs(
        result.beliefs[:] - distbp.marginals(graph, tolerance=1e-9).beliefs[:]
    ).max(), result


def assignment(seed: int, **options: Any) -> tuple[float, Any]:
    """A loose relaxation: decoded values vary from run to run, so the bound shows the progress."""
    graph = distbp.generate.grid((120, 120), states=4, coupling=0.6, seed=seed)
    best = distbp.map_assignment(graph, progress=asking(seed, 3), **options)
    tight, hasty = (distbp.map_assignment(graph, tolerance=t) for t in (1e-7, 1e-4))
    assert tight.log_value <= best.bound < hasty.bound, (tight, best, hasty)
    assert best.log_value <= tight.bound, (best, tight)
    return abs(best.log_value - graph.log_value(best.states)), best


def optimum(seed: int, **options: Any) -> tuple[float, Any]:
    """A binary attractive model, where TRW-S must reach the value of a minimum cut."""
    chance, graph = np.random.default_rng(seed), distbp.FactorGraph()
    x = graph.add_variables((120, 120), 2)
    edges, ids, source, sink = distbp.grid_edges(x), x.ravel(), x.size, x.size + 1
    gains, weights = chance.integers(-1000, 1001, x.size), chance.integers(1000, size=len(edges))
    graph.add_unary(ids, distbp.LogTable(np.outer(gains, [0, 1e-3])))
    graph.add_factors(edges, distbp.Potts(weights * 1e-3))
    terminals = np.where(gains > 0, [0 * ids + source, ids], [ids, 0 * ids + sink])
    arcs = np.hstack((edges.T, edges.T[::-1], terminals))
    capacities = np.concatenate((weights, weights, abs(gains))).astype(np.int32)
    cut = maximum_flow(sparse.csr_array((capacities, arcs), (sink + 1,) * 2), source, sink)
    value = (gains.clip(0).sum() - cut.flow_value) * 1e-3
    best = distbp.map_assignment(graph, tolerance=1e-10, progress=asking(seed, 10), **options)
    assert best.bound >= value - 1e-9, (best, value)
    return max(best.bound - value, abs(graph.log_value(best.states) - value)), best


def poses(seed: int, **options: Any) -> tuple[float, Any]:
    graph = distbp.slam.city(3000, seed=seed)[0]
    result = distbp.slam.optimize(graph, tolerance=1e-10, progress=asking(seed, 3), **options)
    return np.abs(
        np.sin(result.poses - distbp.slam.optimize(graph, tolerance=1e-13).poses)
    ).max(), result


def means(seed: int, **options: Any) -> tuple[float, Any]:
    path = sparse.diags_array([-1.0, 2.01, -1.0], offsets=[-1, 0, 1], shape=(100, 100))
    matrix, vector = (
        sparse.kronsum(path, path, "csr"),
        np.random.default_rng(seed).normal(size=10_000),
    )
    result = distbp.gaussian.solve(
        matrix, vector, method="loopy", progress=asking(seed, 8), **options
    )
    return np.abs(result.means - spsolve(matrix, vector)).max(), result


folder, head, count = sys.argv[1:]
os.chdir(folder)
assert distbp.__file__.startswith(folder), "the job must run the built wheel"
ray.init(address=f"{head}:6379", _node_ip_address=head)
for number in range(int(count)):
    if not Path(f"done-{number}").exists():
        solve = (marginals, assignment if number % 8 == 1 else optimum, poses, means)[number % 4]
        saving = {"checkpoint": f"saved-{number}", "checkpoint_interval": 0.01}
        error, found = solve(number, shards=2 + number % 3, workers=2, **saving)
        assert found.report.finished and error < 1e-4 and Path(f"struck-{number}").exists(), (
            error,
            found,
        )
        publish(
            f"done-{number}",
            json.dumps(f"{solve.__name__}: error {error:.1e}, {found.report.restarts} restarts"),
        )
