"""MAP on image grids, against graph cuts."""

import sys
import tempfile
from collections.abc import Iterator
from typing import Any

import numpy as np
from harness import DATA, ROOT, Row, faster, fastest, goal, measure, peak_bytes, size, times

WEIGHT, CAP = 20, 2


def save_costs(name: str, path: str) -> dict:
    from distbp.vision import matching, scenes

    sys.path.append(str(ROOT))
    from tests import middlebury

    if name == "tsukuba":
        np.save(path, middlebury.costs(DATA, name)[1])
    else:
        left, right, _ = scenes.scene(1080, 1920, 64)
        np.save(path, np.minimum(matching.differences(left, right, 64, 10), 60).astype(np.uint8))
    return {}


def energy(costs: np.ndarray, labels: np.ndarray) -> float:
    steps = (np.minimum(np.abs(np.diff(labels, axis=axis)), CAP).sum() for axis in (0, 1))
    return float(
        np.take_along_axis(costs, labels[..., None], 2).sum(dtype=float) + WEIGHT * sum(steps)
    )


def expand(path: str, repeats: int) -> dict:
    from maxflow.fastmin import aexpansion_grid

    costs = np.load(path).astype(np.int64)
    numbers = np.arange(costs.shape[2])
    pairs = WEIGHT * np.minimum(np.abs(numbers - numbers[:, None]), CAP)
    seconds, labels = fastest(lambda: aexpansion_grid(costs, pairs), repeats)
    found = energy(costs, labels.astype(int))
    return {"seconds": seconds, "energy": found, "note": f"energy {found:,.0f}"}


def pass_messages(path: str, target: float, repeats: int) -> dict:
    import distbp
    from distbp.vision.labelling import grid_model

    costs = np.load(path)

    def solve(**options: Any) -> Any:
        def rows(some: slice) -> np.ndarray:
            return costs[some].astype(np.float32, copy=False)

        graph = grid_model(
            costs.shape, costs.shape[2], rows, lambda _: distbp.TruncatedLinear(WEIGHT, CAP)
        )
        best = distbp.map_assignment(graph, **options)
        return best.states.reshape(costs.shape[:2]), best.report

    for limit in (4, 6, 8, 11, 14, 18, 22, 26, 30, 35, 40, 50, 60, 80, 100, 150, 200):
        seconds, (labels, report) = fastest(lambda n=limit: solve(max_iterations=n), 1)
        if energy(costs, labels) <= target:
            break
    else:
        raise AssertionError("the peer's energy was not reached")
    seconds, (labels, report) = fastest(lambda: solve(max_iterations=limit), repeats)
    note = f"energy {energy(costs, labels):,.0f} after {limit} iterations"
    return {"seconds": seconds, "phases": report.seconds, "note": note, "bytes": peak_bytes()}


def race(name: str, work: str, repeats: int, target: float | None) -> Iterator[Row]:
    with tempfile.NamedTemporaryFile(suffix=".npy") as file:
        measure(save_costs, name, file.name)
        theirs = measure(expand, file.name, min(repeats, 3), peer="peers")
        ours = measure(pass_messages, file.name, theirs["energy"], repeats)
    yield faster(work, ours, "PyMaxflow alpha-expansion", theirs, target)
    if name == "scene":
        peak = ours["bytes"]
        yield Row("Peak memory of that pair", size(peak), "", "", goal(peak <= 4e9, "4 GB"))


def tsukuba() -> Iterator[Row]:
    return race("tsukuba", "Tsukuba, to the peer's final energy", 9, 10)


def large() -> Iterator[Row]:
    return race(
        "scene", "Generated 1920 x 1080 pair, 64 labels, to the peer's final energy", 1, None
    )


def message_seconds(labels: int, task: str) -> dict:
    import distbp

    graph = distbp.FactorGraph()
    x = graph.add_variables([int(2400 / labels**0.5)] * 2, labels)  # the same memory for each
    graph.add_unary(x, distbp.LogTable(3 * np.random.default_rng(0).random((*x.shape, labels))))
    graph.add_factors(distbp.grid_edges(x), distbp.TruncatedLinear(1, 3))
    reports = [getattr(distbp, task)(graph, workers=1, max_iterations=20).report for _ in range(3)]
    return {"seconds": min(report.seconds["solve"] / report.updates for report in reports)}


def labels() -> Iterator[Row]:
    for task, name in (("map_assignment", "TRW-S"), ("marginals", "sum-product")):
        few, many = (measure(message_seconds, count, task)["seconds"] for count in (16, 256))
        work, aim = f"Time per message, {name}, 256 labels", goal(many <= 16 * few, "at most 16x")
        yield Row(
            work, f"{many * 1e9:.0f} ns", f"16 labels: {few * 1e9:.0f} ns", times(many / few), aim
        )


CASES = (tsukuba, large, labels)
