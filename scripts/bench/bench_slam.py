"""Pose graphs against GTSAM and g2o."""

import csv
import tempfile
import time
from collections.abc import Iterator
from statistics import geometric_mean
from typing import Any

import numpy as np
from harness import DATA, Row, duration, faster, fastest, goal, measure, size, times

LEFT_OUT = ("victoria_park", "manhattanOlson")  # the peers have no way to start on these


def convert(source: str | int, path: str, solved: bool = False) -> dict:
    """As g2o, with a guess for every pose."""
    from distbp import slam

    graph, truth = slam.city(source) if isinstance(source, int) else (slam.read(source), None)
    if solved:
        graph.poses = [(graph.poses[0][0], truth)]
    if not graph.poses:
        result = slam.optimize(graph)
        graph.add_poses(result.ids, result.initial_poses)
    slam.write(graph, path)
    return {}


def solve_ours(path: str, repeats: int, options: dict, sampled: int = 0) -> dict:
    from distbp import slam

    graph = slam.read(path)
    if repeats == 1:
        slam.optimize(slam.city(5000)[0], **options)
    seconds, result = fastest(lambda: slam.optimize(graph, **options), repeats)
    found = {"seconds": seconds, "phases": result.report.seconds, "cost": result.cost}
    if sampled:
        slam.optimize(graph).covariances()
        seconds, blocks = fastest(result.covariances, 1)
        found |= {"seconds": seconds, "phases": {}, "check": blocks[::sampled].tolist()}
    return found


def solve_gtsam(path: str, dimensions: int, target: float, repeats: int, sampled: int = 0) -> dict:
    """The fastest of its starts and factorisations that reaches the target."""
    import gtsam

    graph, guess = gtsam.readG2o(path, dimensions == 3)
    held = gtsam.noiseModel.Isotropic.Sigma(3 * (dimensions - 1), 1e-6)
    graph.add(
        gtsam.PriorFactorPose3(0, guess.atPose3(0), held)
        if dimensions == 3
        else gtsam.PriorFactorPose2(0, guess.atPose2(0), held)
    )

    def solve(start: Any, solver: str) -> Any:
        settings = gtsam.GaussNewtonParams()
        settings.setLinearSolverType(solver)
        optimizer = gtsam.GaussNewtonOptimizer(graph, start(), settings)
        while optimizer.error() > target * 1.0001 and optimizer.iterations() < 12:
            optimizer.iterate()
        return optimizer

    relaxed = gtsam.InitializePose3.initialize if dimensions == 3 else gtsam.lago.initialize
    starts, best = (
        [lambda: guess, lambda: relaxed(graph)][: 1 if repeats == 1 else 2],
        (np.inf, None),
    )
    for solver in ("MULTIFRONTAL_CHOLESKY", "MULTIFRONTAL_QR"):
        for start in starts if best[1] is None else ():
            try:
                seconds, optimizer = fastest(lambda: solve(start, solver), repeats)  # noqa: B023
            except (RuntimeError, ValueError):
                continue
            if optimizer.error() <= target * 1.0001 and seconds < best[0]:
                best = (seconds, optimizer)
    if not sampled:
        return {"seconds": best[0]}
    best[1].iterate()
    start = time.perf_counter()
    marginals = gtsam.Marginals(graph, best[1].values())
    blocks = np.array([marginals.marginalCovariance(key) for key in range(guess.size())])
    seconds = time.perf_counter() - start
    return {
        "seconds": seconds,
        "check": np.roll(blocks, 3 * (dimensions == 3), (1, 2))[::sampled].tolist(),
    }


def solve_g2o(path: str, dimensions: int) -> dict:
    """As many steps as its own cost needs to settle within 0.01%."""
    import g2opy as g2o

    def run(steps: int, watch: bool) -> tuple[float, list[float]]:
        optimizer = g2o.SparseOptimizer()
        solver = (
            g2o.BlockSolverSE3(g2o.LinearSolverEigenSE3())
            if dimensions == 3
            else g2o.BlockSolverSE2(g2o.LinearSolverEigenSE2())
        )
        optimizer.set_algorithm(g2o.OptimizationAlgorithmGaussNewton(solver))
        optimizer.load(path)
        optimizer.vertex(0).set_fixed(True)
        start, costs = time.perf_counter(), []
        optimizer.initialize_optimization()
        for _ in range(steps if watch else 1):
            optimizer.optimize(1 if watch else steps)
            if watch:
                optimizer.compute_active_errors()
                costs.append(optimizer.active_chi2())
                if len(costs) > 1 and abs(costs[-1] / costs[-2] - 1) < 1e-4:
                    break
        return time.perf_counter() - start, costs

    steps = len(run(12, True)[1]) - 1
    return {"seconds": min(run(steps, False)[0] for _ in range(1 if dimensions == 3 else 3))}


def references() -> Iterator[tuple[dict, str]]:
    for row in csv.DictReader((DATA / "slam" / "reference.csv").read_text().splitlines()):
        if int(row["poses"]) >= 1000 and not row["name"].startswith(LEFT_OUT):
            with tempfile.NamedTemporaryFile(suffix=".g2o") as file:
                measure(convert, str(DATA / "slam" / row["file"]), file.name)
                yield row, file.name


def public() -> Iterator[Row]:
    ours, theirs = {}, {}
    for row, path in references():
        name, dimensions, target = row["name"], int(row["dim"]), float(row["best_cost"])
        ours[name] = measure(solve_ours, path, 7, {})["seconds"]
        gtsam = measure(solve_gtsam, path, dimensions, target, 2, peer="peers")["seconds"]
        # From these files' guesses, Gauss-Newton ends in a worse minimum.
        stuck = float(row["lm_from_file_guess_cost"]) > 1.01 * target and dimensions == 3
        theirs[name] = min(
            gtsam,
            np.inf if stuck else measure(solve_g2o, path, dimensions, peer="peers")["seconds"],
        )
    ratios = [theirs[name] / ours[name] for name in ours]
    cells = [
        ", ".join(f"{name} {duration(s)}" for name, s in side.items()) for side in (ours, theirs)
    ]
    mean, work = geometric_mean(ratios), "Public pose graphs, initialisation included"
    yield Row(
        work,
        cells[0],
        f"the faster of GTSAM and g2o: {cells[1]}",
        f"{times(mean)}, least {times(min(ratios))}",
        goal(mean >= 2 and min(ratios) >= 1, "2x"),
    )


def covariances() -> Iterator[Row]:
    for row, path in references():
        if row["name"] in ("M3500", "sphere2500"):
            ours = measure(solve_ours, path, 2, {}, 50)
            theirs = measure(
                solve_gtsam, path, int(row["dim"]), float(row["best_cost"]), 2, 50, peer="peers"
            )
            errors = np.abs(np.subtract(ours["check"], theirs["check"])).max(axis=(1, 2))
            assert (errors <= 1e-3 * np.abs(ours["check"]).max(axis=(1, 2)) + 1e-9).all()
            yield faster(f"Covariances of all poses, {row['name']}", ours, "GTSAM", theirs, 10)


def million(peer: bool = True) -> Iterator[Row]:
    with tempfile.NamedTemporaryFile(suffix=".g2o") as file:
        measure(convert, 1_000_000, file.name)
        if peer:
            ours = measure(solve_ours, file.name, 1, {})
            measure(convert, 1_000_000, file.name, True)  # GTSAM's own starts do not converge here
            theirs = measure(solve_gtsam, file.name, 2, ours["cost"], 1, peer="peers")
            yield faster("A city of 1 M poses", ours, "GTSAM, from the true poses", theirs, 3)
            share = ours["bytes"] / theirs["bytes"]
            yield Row(
                "Peak memory of that city",
                size(ours["bytes"]),
                f"GTSAM: {size(theirs['bytes'])}",
                f"{share:.0%}",
                goal(share <= 0.5, "at most half"),
            )
            return
        one, two = (measure(solve_ours, file.name, 1, {"shards": count}) for count in (1, 2))
        yield faster("That city on two Ray actors", two, "one actor", one, 1.5)


def actors() -> Iterator[Row]:
    return million(peer=False)


CASES = (public, covariances, million, actors)
