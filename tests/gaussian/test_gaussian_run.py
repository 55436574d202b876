"""Gaussian solves under limits, lost actors and checkpoints."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from scipy import sparse

import distbp
from distbp import gaussian
from distbp.runtime import checkpoints
from tests.runtime.faults import kill_an_actor
from tests.storage import full_disk

EARLIER = Path(__file__).with_name("checkpoints")  # written by commit 3261914


def diffusion(side, diagonal=2.01):
    path = sparse.diags_array([-1.0, diagonal, -1.0], offsets=[-1, 0, 1], shape=(side, side))
    matrix = sparse.kronsum(path, path, "csr")
    means = np.random.default_rng(0).normal(size=(side * side, 2)) + 1
    return matrix, matrix @ means, means


@pytest.mark.slow
@pytest.mark.parametrize("accelerate", [True, False])
def test_a_loopy_solve_goes_on_from_its_means(accelerate, monkeypatch):
    distbp.shutdown()  # no spare actors of other tests
    monkeypatch.setattr("distbp.gaussian.loopy._FETCH_EVERY", 3)
    matrix, information, means = diffusion(40)
    strike, seen = kill_an_actor(), []

    def watch(progress):
        seen.append(progress.residual)
        if progress.residual < 1e-4:
            strike(progress)

    options = {"method": "loopy", "shards": 4, "accelerate": accelerate}
    found = gaussian.solve(matrix, information[:, 0], progress=watch, **options)
    assert found.report.restarts == 1
    assert max(seen[np.argmax(np.less(seen, 1e-4)) :]) < 1e-2
    np.testing.assert_allclose(found.means, means[:, 0], atol=1e-5)

    # A loss in the middle or after the last step changes neither the budget nor the bits.
    options |= {"deterministic": True, "max_iterations": 6}
    whole = gaussian.solve(matrix, information[:, 0], **options)
    for when in (3, 6):
        strike, sweeps = kill_an_actor(after=when), []

        def count(progress, strike=strike, sweeps=sweeps):
            sweeps.append(progress.sweeps)
            strike(progress)

        found = gaussian.solve(matrix, information[:, 0], progress=count, **options)
        assert (found.report.restarts, found.report.iterations, sweeps[-1]) == (1, 6, 6)
        assert sweeps == sorted(sweeps)
        np.testing.assert_array_equal(found.means, whole.means)


@pytest.mark.slow
def test_a_factorisation_that_loses_an_actor_is_worked_out_again():
    matrix, information, means = diffusion(40)
    found = gaussian.solve(matrix, information, method="exact", shards=4, progress=kill_an_actor())
    assert found.report.restarts == 1
    np.testing.assert_allclose(found.means, means, atol=1e-10)


@pytest.mark.parametrize("accelerate", [True, False])
def test_a_loopy_solve_resumes(tmp_path, monkeypatch, accelerate):
    monkeypatch.setattr(checkpoints, "_SHARE", 1e9)
    matrix, information, means = diffusion(40)
    options, seen = {"method": "loopy", "accelerate": accelerate, "checkpoint": tmp_path}, []

    def stop(progress):
        if progress.residual < 1e-5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        gaussian.solve(matrix, information, checkpoint_interval=1e-6, progress=stop, **options)
    found = gaussian.solve(matrix, information, progress=seen.append, **options)
    assert seen[0].residual < 1e-4
    np.testing.assert_allclose(found.means, means, atol=1e-5)
    with pytest.raises(distbp.InputError, match="another model"):
        gaussian.solve(matrix, information + 1, **options)


@pytest.mark.parametrize("name", ["accelerated", "probed", "plain"])
def test_checkpoints_of_the_earlier_release_resume(tmp_path, name):
    matrix, folder = diffusion(8, 2.0)[0], shutil.copytree(EARLIER / name, tmp_path / name)
    matrix = matrix @ matrix if name == "probed" else matrix
    options = {"method": "loopy", "accelerate": name != "plain"}
    fresh, resumed = [], []
    gaussian.solve(matrix, np.ones(64), progress=fresh.append, **options)
    found = gaussian.solve(
        matrix, np.ones(64), progress=resumed.append, checkpoint=folder, **options
    )
    assert resumed[0].residual < fresh[0].residual / 2
    np.testing.assert_allclose(found.means, np.linalg.inv(matrix.toarray()).sum(axis=1), rtol=1e-5)


@pytest.mark.parametrize("side", [1, 12])
@pytest.mark.parametrize("method", ["exact", "auto"])
def test_exact_means_are_saved_and_need_no_second_factorisation(
    tmp_path, monkeypatch, method, side
):
    matrix, information, means = diffusion(side)
    given = {"information": information, "checkpoint": tmp_path}
    gaussian.solve(matrix, method="loopy", max_iterations=1, **given)  # is no exact answer
    first = gaussian.solve(matrix, method=method, **given)
    monkeypatch.delattr(gaussian.exact, "Factorisation")
    second = gaussian.solve(matrix, method=method, **given)
    assert second.report.exact and second.report.converged
    assert second.log_det == pytest.approx(np.linalg.slogdet(matrix.toarray())[1])
    np.testing.assert_array_equal(second.means, first.means)
    np.testing.assert_allclose(second.means, means, atol=1e-10)


def test_a_time_limit_leaves_exact_without_an_answer_and_auto_with_a_rough_one(tmp_path):
    matrix, information, _ = diffusion(30)
    with pytest.raises(distbp.TimeLimitError):
        gaussian.solve(matrix, information, method="exact", time_limit=1e-9, checkpoint=tmp_path)
    assert not any(tmp_path.iterdir())
    report = gaussian.solve(matrix, information, time_limit=1e-9).report
    assert (report.method, report.reason, report.converged) == ("loopy", "time limit", False)


def test_an_exact_solve_has_converged_only_within_the_tolerance():
    matrix, information, _ = diffusion(12)
    report = gaussian.solve(matrix, information, tolerance=1e-30).report
    assert (report.exact, report.finished, report.converged) == (True, True, False)


def test_auto_goes_on_from_its_trial_within_one_budget(monkeypatch):
    monkeypatch.setattr(gaussian.exact.Exact, "rough_seconds", lambda _: np.inf)
    monkeypatch.setattr(gaussian.solving, "_TRIAL", 3)
    (matrix, information, means), seen = diffusion(30), []
    assert gaussian.solve(matrix, information).report.method == "exact"
    options = {"memory_limit": 1, "max_iterations": 5, "progress": seen.append}
    assert gaussian.solve(matrix, information[:, 0], **options).report.iterations == 5
    assert seen[-1].sweeps == 5
    np.testing.assert_allclose(
        gaussian.solve(matrix, information, memory_limit=1).means, means, atol=1e-6
    )


@pytest.mark.parametrize("failures", [2, np.inf])
def test_a_solve_outlives_a_full_disk(tmp_path, monkeypatch, caplog, failures):
    monkeypatch.setattr(checkpoints, "_SHARE", 1e9)
    saving = {"checkpoint": full_disk(tmp_path, failures), "checkpoint_interval": 1e-9}
    matrix, information, means = diffusion(9, 2.1)
    found = gaussian.solve(matrix, information, method="loopy", **saving)
    np.testing.assert_allclose(found.means, means, atol=1e-5)
    assert caplog.text.count("No space left") == 1
    assert any(tmp_path.glob("*/checkpoint.json")) == (failures == 2)
