"""Pose graphs under limits, lost actors and checkpoints."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import distbp
from distbp import slam
from distbp.runtime import checkpoints
from tests.runtime.faults import kill_an_actor
from tests.storage import full_disk

EARLIER = Path(__file__).with_name("checkpoints")  # written by commit 3261914


def square(step=1.0):
    """Twelve poses around a loop that does not quite close."""
    graph, ids = slam.PoseGraph(2), np.arange(12)
    graph.add_poses(ids, [0, 0, 0])
    steps = np.column_stack((step + ids % 3 / 4 - 1.25, ids % 2 / 2, np.zeros(12)))
    graph.add_edges(np.column_stack((ids, (ids + 1) % 12)), steps, np.eye(3))
    return graph


def graphs(step=1.0):
    anchored, fixed, negative = (square(step) for _ in range(3))
    fixed.add_position_fixes([5], [3, 4], np.eye(2))
    negative.add_edges([2, 7], [1, 1, 0], np.diag([1, 1, -1e-7]))
    return {"anchored": anchored, "position_fix": fixed, "negative": negative}


@pytest.mark.parametrize("name", ["anchored", "position_fix", "negative"])
def test_checkpoints_of_the_earlier_release_resume(tmp_path, name):
    folder, fresh = shutil.copytree(EARLIER / name, tmp_path / name), slam.optimize(graphs()[name])
    with pytest.raises(distbp.InputError, match="another model"):
        slam.optimize(graphs()[name], checkpoint=folder, robust=True)
    resumed = slam.optimize(graphs()[name], checkpoint=folder)
    assert resumed.report.iterations == 1 < fresh.report.iterations
    assert resumed.cost == pytest.approx(fresh.cost, rel=1e-4)
    with pytest.raises(distbp.InputError, match="another model"):
        slam.optimize(graphs(2.0)[name], checkpoint=folder)


def test_an_earlier_checkpoint_that_cannot_be_verified_does_not_mislead(tmp_path):
    folder = shutil.copytree(EARLIER, tmp_path / "earlier")
    other = graphs(2.0)
    found = slam.optimize(other["position_fix"], checkpoint=folder / "position_fix")
    assert found.cost == pytest.approx(slam.optimize(other["position_fix"]).cost, rel=1e-4)
    with pytest.raises(distbp.InputError, match="another model"):
        slam.optimize(other["anchored"], checkpoint=folder / "anchored")


@pytest.mark.slow
def test_a_lost_actor_changes_neither_the_budget_nor_the_poses():
    distbp.shutdown()  # no spare actors of other tests
    city, options = slam.city(2000)[0], {"shards": 4, "tolerance": 1e-30, "max_iterations": 3}
    estimate = slam.optimize(city, shards=4, progress=kill_an_actor())
    assert estimate.report.restarts == 1
    np.testing.assert_allclose(estimate.poses, slam.optimize(city).poses, atol=1e-6)
    whole = slam.optimize(city, **options)
    for when in (2, 3):
        strike, sweeps = kill_an_actor(after=when), []

        def count(progress, strike=strike, sweeps=sweeps):
            sweeps.append(progress.sweeps)
            strike(progress)

        found = slam.optimize(city, progress=count, **options)
        assert (found.report.restarts, found.report.iterations) == (1, 3)
        assert sweeps == sorted(sweeps)
        np.testing.assert_array_equal(found.poses, whole.poses)


def test_growing_a_start_does_not_count_against_the_iteration_limit():
    graph, ids, random = slam.PoseGraph(2), np.arange(60), np.random.default_rng(0)
    graph.add_edges(np.column_stack((ids, ids + 1)), [1, 0, 0], np.eye(3))
    seen = np.column_stack((2 * (ids % 5) - ids, np.ones(60))) + random.normal(size=(60, 2))
    graph.add_observations(np.column_stack((ids, 100 + ids % 5)), seen, np.eye(2))
    report = slam.optimize(graph, max_iterations=2, tolerance=1e-14).report
    assert (report.iterations, report.reason) == (2, "iteration limit")


def test_slam_resumes(tmp_path):
    city = slam.city(500)[0]
    first, second = (slam.optimize(city, checkpoint=tmp_path) for _ in range(2))
    assert second.report.iterations == 1 < first.report.iterations
    with pytest.raises(distbp.InputError, match="another model"):
        slam.optimize(slam.city(500, seed=1)[0], checkpoint=tmp_path)


def test_robust_slam_resumes_with_all_its_starts(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "_SHARE", 1e9)
    city, steps, resumed_steps = slam.city(500)[0], [], []
    whole = slam.optimize(city, robust=True, progress=steps.append)

    def stop(_):
        if any(tmp_path.iterdir()):
            raise KeyboardInterrupt

    options = {"robust": True, "checkpoint": tmp_path, "checkpoint_interval": 1e-6}
    with pytest.raises(KeyboardInterrupt):
        slam.optimize(city, progress=stop, **options)
    assert len(list(tmp_path.glob("*/*.arrow"))) == 4
    resumed = slam.optimize(city, progress=resumed_steps.append, **options)
    assert "initialise" not in resumed.report.seconds
    assert len(resumed_steps) < len(steps) / 2
    np.testing.assert_allclose(resumed.poses, whole.poses, atol=1e-3)


@pytest.mark.parametrize("failures", [1, np.inf])
def test_a_solve_outlives_a_full_disk(tmp_path, monkeypatch, caplog, failures):
    monkeypatch.setattr(checkpoints, "_SHARE", 1e9)
    saving = {"checkpoint": full_disk(tmp_path, failures), "checkpoint_interval": 1e-9}
    city = slam.city(200)[0]
    np.testing.assert_allclose(slam.optimize(city, **saving).poses, slam.optimize(city).poses)
    assert caplog.text.count("No space left") == 1
    assert any(tmp_path.glob("*/checkpoint.json")) == (failures == 1)
