"""Lost actors, interrupted drivers and damaged checkpoints, on the embedded Ray."""

import os
import signal

import numpy as np
import psutil
import pytest
from scipy import sparse

import distbp
from distbp.gaussian import exact
from distbp.runtime import checkpoints
from distbp.runtime.ray import actors


def own_actors():
    """Without those that an earlier test paused, which Ray takes a while to end."""
    children = psutil.Process().children(recursive=True)
    actors = [p for p in children if p.name().startswith("ray::ShardActor")]
    return [actor for actor in actors if actor.status() not in ("zombie", "stopped")]


def fault(number=signal.SIGKILL, times=1):
    """A progress callback that signals one of this process's actors."""
    left = [times]

    def strike(_):
        if left[0] > 0:
            left[0] -= 1
            for actor in own_actors()[: 1 if times == 1 else None]:
                os.kill(actor.pid, number)

    return strike


@pytest.fixture(scope="module")
def graph():
    distbp.shutdown()  # no spare actors of other tests
    return distbp.generate.grid((300, 300), coupling=0.6, field=0.2)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_lost_or_paused_actor_is_replaced(graph, number, monkeypatch):
    reference = distbp.marginals(graph, tolerance=1e-9)
    distbp.marginals(graph, shards=4)  # compiled, so that the short silence is no false alarm
    monkeypatch.setattr(actors, "SILENCE", 3.0)
    result = distbp.marginals(graph, shards=4, schedule="synchronous", progress=fault(number))
    assert result.report.converged
    assert result.report.restarts >= 1
    np.testing.assert_allclose(result.beliefs[:], reference.beliefs[:], atol=1e-4)


def test_every_sharded_solver_recovers(graph):
    reference = distbp.map_assignment(graph)
    best = distbp.map_assignment(graph, shards=4, progress=fault())
    assert best.report.restarts == 1
    assert best.bound >= reference.log_value
    assert best.log_value == pytest.approx(graph.log_value(best.states))
    assert best.log_value == pytest.approx(reference.log_value, rel=1e-3)

    city = distbp.slam.city(2000)[0]
    estimate = distbp.slam.optimize(city, shards=4, progress=fault())
    assert estimate.report.restarts == 1
    np.testing.assert_allclose(estimate.poses, distbp.slam.optimize(city).poses, atol=1e-6)


def diffusion(side):
    path = sparse.diags_array([-1.0, 2.01, -1.0], offsets=[-1, 0, 1], shape=(side, side))
    matrix = sparse.kronsum(path, path, "csr")
    means = np.random.default_rng(0).normal(size=(side * side, 2)) + 1
    return matrix, matrix @ means, means


@pytest.mark.parametrize("accelerate", [True, False])
def test_a_loopy_gaussian_solve_goes_on_from_its_means(accelerate, monkeypatch):
    monkeypatch.setattr("distbp.gaussian.course._NOTE_EVERY", 3)
    matrix, information, means = diffusion(40)
    strike, seen = fault(), []

    def watch(progress):
        seen.append(progress.residual)
        if progress.residual < 1e-4:
            strike(progress)

    options = {"method": "loopy", "shards": 4, "accelerate": accelerate, "progress": watch}
    found = distbp.gaussian.solve(matrix, information[:, 0], **options)
    assert found.report.restarts == 1
    assert max(seen[np.argmax(np.less(seen, 1e-4)) :]) < 1e-2
    np.testing.assert_allclose(found.means, means[:, 0], atol=1e-5)


def test_a_factorisation_that_loses_an_actor_is_worked_out_again(monkeypatch):
    matrix, information, means = diffusion(40)
    strike, original = fault(), exact.Factorisation.means
    monkeypatch.setattr(exact.Factorisation, "means", lambda self: strike(0) or original(self))
    found = distbp.gaussian.solve(matrix, information, method="exact", shards=4)
    assert found.report.restarts == 1
    np.testing.assert_allclose(found.means, means, atol=1e-10)


def test_a_shard_that_keeps_failing_ends_the_run_with_the_cause(graph, monkeypatch):
    monkeypatch.setattr("distbp.runtime.team.MOST_LOSSES", 2)
    with pytest.raises(distbp.ClusterError, match=r"gave up after 2 attempts: the actor of shards"):
        distbp.marginals(graph, shards=2, schedule="synchronous", progress=fault(times=99))


def interrupted(graph, folder, solve=distbp.marginals, **options):
    def stop(progress):
        if progress.sweeps > 15:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        solve(graph, checkpoint=folder, checkpoint_interval=1e-6, progress=stop, **options)
    return sorted(folder.iterdir())


def test_an_interrupted_run_resumes_and_a_torn_checkpoint_falls_back(
    graph, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(checkpoints, "_SHARE", 1e9)
    options = {"shards": 3, "schedule": "synchronous"}
    cold = distbp.marginals(graph, **options)
    _, newest = interrupted(graph, tmp_path, **options)
    (newest / "shard-1.arrow").write_bytes((newest / "shard-1.arrow").read_bytes()[:5000])
    resumed = distbp.marginals(graph, checkpoint=tmp_path, **options)
    assert "torn" in caplog.text
    assert resumed.report.iterations < cold.report.iterations - 10
    np.testing.assert_allclose(resumed.beliefs[:], cold.beliefs[:], atol=1e-4)
    with pytest.raises(distbp.InputError, match="another model"):
        distbp.marginals(graph, {0: 1}, checkpoint=tmp_path, **options)


@pytest.mark.parametrize("solve", [distbp.marginals, distbp.map_assignment])
def test_a_run_that_a_limit_ends_can_be_continued(graph, tmp_path, solve):
    options = {"checkpoint": tmp_path, "max_iterations": 4, "workers": 2}
    first, second = (solve(graph, **options) for _ in range(2))
    if solve is distbp.marginals:
        assert second.report.residual < first.report.residual / 1.5
    else:
        assert second.bound < first.bound - 1
    for change, cause in (
        ({"workers": 1}, "shards or threads"),
        ({"tolerance": 1e-10}, "tolerance"),
    ):
        with pytest.raises(distbp.InputError, match=cause):
            solve(graph, **options | change)


def test_a_full_disk_leaves_the_earlier_checkpoint_whole(graph, tmp_path, monkeypatch, caplog):
    before = interrupted(graph, tmp_path, distbp.map_assignment)

    def full(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("pyarrow.ipc.new_file", full)
        best = distbp.map_assignment(graph, checkpoint=tmp_path, checkpoint_interval=1e-6)
    assert best.report.converged
    assert "No space left" in caplog.text
    assert sorted(tmp_path.iterdir()) == before
    assert distbp.map_assignment(graph, checkpoint=tmp_path).report.converged


def test_slam_resumes(tmp_path):
    city = distbp.slam.city(500)[0]
    first, second = (distbp.slam.optimize(city, checkpoint=tmp_path) for _ in range(2))
    assert second.report.iterations == 1 < first.report.iterations
    with pytest.raises(distbp.InputError, match="another model"):
        distbp.slam.optimize(distbp.slam.city(500, seed=1)[0], checkpoint=tmp_path)


def test_robust_slam_resumes_with_all_its_starts(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "_SHARE", 1e9)
    city = distbp.slam.city(500)[0]
    whole = distbp.slam.optimize(city, robust=True)

    def stop(_):
        if any(tmp_path.iterdir()):
            raise KeyboardInterrupt

    options = {"robust": True, "checkpoint": tmp_path, "checkpoint_interval": 1e-6}
    with pytest.raises(KeyboardInterrupt):
        distbp.slam.optimize(city, progress=stop, **options)
    assert len(list(tmp_path.glob("*/*.arrow"))) == 4
    resumed = distbp.slam.optimize(city, **options)
    assert resumed.report.iterations < whole.report.iterations / 2
    np.testing.assert_allclose(resumed.poses, whole.poses, atol=1e-3)


@pytest.mark.parametrize("accelerate", [True, False])
def test_a_loopy_gaussian_solve_resumes(tmp_path, monkeypatch, accelerate):
    monkeypatch.setattr(checkpoints, "_SHARE", 1e9)
    matrix, information, means = diffusion(40)
    options = {"method": "loopy", "accelerate": accelerate, "checkpoint": tmp_path}
    seen = []

    def stop(progress):
        if progress.residual < 1e-5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        distbp.gaussian.solve(
            matrix, information, checkpoint_interval=1e-6, progress=stop, **options
        )
    found = distbp.gaussian.solve(matrix, information, progress=seen.append, **options)
    assert seen[0].residual < 1e-4
    np.testing.assert_allclose(found.means, means, atol=1e-5)
    with pytest.raises(distbp.InputError, match="another model"):
        distbp.gaussian.solve(matrix, information + 1, **options)
