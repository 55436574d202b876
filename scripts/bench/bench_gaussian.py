"""The means of a Gaussian grid, against algebraic multigrid."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from harness import Row, duration, faster, fastest, goal, measure, times


def grid(side: int) -> tuple[Any, np.ndarray]:
    """A Laplacian, with 1% of the cells observed at precision 10."""
    from scipy import sparse

    random = np.random.default_rng(0)
    path = sparse.diags_array([-1.0, -1.0], offsets=[-1, 1], shape=(side, side))
    links, seen = sparse.kronsum(path, path), 10.0 * (random.random(side * side) < 0.01)
    return (links + sparse.diags_array(seen - links.sum(axis=1))).tocsr(), seen * random.normal(
        size=len(seen)
    )


def solve_ours(side: int, repeats: int, options: dict) -> dict:
    from distbp import gaussian

    precision, information = grid(side)
    gaussian.solve(*grid(400), **options)
    seconds, result = fastest(lambda: gaussian.solve(precision, information, **options), repeats)
    assert np.linalg.norm(precision @ result.means - information) <= 1e-8 * np.linalg.norm(
        information
    )
    steps = result.report.iterations
    return {
        "seconds": seconds,
        "phases": result.report.seconds,
        "note": f"{steps} iterations",
        "steps": steps,
    }


def solve_pyamg(side: int) -> dict:
    import pyamg

    precision, information = grid(side)
    seconds, means = fastest(
        lambda: pyamg.ruge_stuben_solver(precision).solve(information, tol=1e-8, accel="cg"), 2
    )
    assert np.linalg.norm(precision @ means - information) <= 1e-7 * np.linalg.norm(information)
    return {"seconds": seconds}


def means() -> Iterator[Row]:
    ours = measure(solve_ours, 1000, 4, {})
    yield faster(
        "Gaussian grid, 1000 x 1000, to 1e-8",
        ours,
        "PyAMG",
        measure(solve_pyamg, 1000, peer="peers"),
        2,
    )
    large = measure(solve_ours, 3000, 1, {})["seconds"]
    ratio, against = large / ours["seconds"], f"1000 x 1000: {duration(ours['seconds'])}"
    yield Row(
        "Gaussian grid, 3000 x 3000",
        duration(large),
        against,
        f"{times(ratio)} the time",
        goal(ratio <= 12, "at most 12x"),
    )
    one, many = (
        measure(solve_ours, 1000, 1, options)["steps"]
        for options in ({"workers": 1}, {"shards": 16})
    )
    yield Row(
        "Gaussian grid, iterations on 16 Ray shards",
        str(many),
        f"one shard: {one}",
        times(many / one),
        goal(many <= 2 * one, "at most 2x"),
    )


CASES = (means,)
