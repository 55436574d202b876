"""Measurements that weigh only some axes, against a dense least-squares solve."""

from pathlib import Path

import numpy as np
import pytest
from scipy.optimize import least_squares
from scipy.spatial.transform import Rotation

import distbp
from distbp import slam

AXES = {2: [0, 1, 5], 3: [0, 1, 2, 3, 4, 5]}


def between(a, b):
    """Poses are rows of a translation and a rotation vector, in either dimension."""
    back = Rotation.from_rotvec(a[:, 3:]).inv()
    turn = back * Rotation.from_rotvec(b[:, 3:])
    return np.hstack((back.apply(b[:, :3] - a[:, :3]), turn.as_rotvec()))


def log(poses):
    angle = np.linalg.norm(poses[:, 3:], axis=1)[:, None, None] + 1e-30
    hat = np.cross(np.eye(3), poses[:, None, 3:])
    v = np.eye(3) + 2 * (np.sin(angle / 2) / angle) ** 2 * hat
    v += (angle - np.sin(angle)) / angle**3 * hat @ hat
    return np.hstack((np.linalg.solve(v, poses[:, :3, None])[..., 0], poses[:, 3:]))


def spatial(values, d):
    poses = np.zeros((len(values), 6))
    poses[:, AXES[d]] = values
    return poses


def given(poses, d):
    if d == 2:
        return poses[:, AXES[2]]
    return np.hstack((poses[:, :3], Rotation.from_rotvec(poses[:, 3:]).as_quat()))


def scene(d, seed, kind, count, noise):
    """A graph without guesses; its whitened residuals as a function; and the true unknowns."""
    random, size, n = np.random.default_rng(seed), len(AXES[d]), 8
    truth = random.normal(size=(n, size)) * ([4] * d + [0.7] * (size - d))
    poses, graph = spatial(truth, d), slam.PoseGraph(d)
    pairs = np.array([*((k, (k + 1) % n) for k in range(n)), (1, 5), (6, 2)])
    steps = between(*poses[pairs.T]) + spatial(noise * random.normal(size=(len(pairs), size)), d)
    weights = np.full((len(pairs), size), 10.0)
    if kind == "edges":  # the value on an axis without weight is arbitrary
        for row, axis in ((2, 0), (8, 1), (9, 0)):
            weights[row, axis], steps[row, axis] = 0, steps[row, axis] + 0.5 * (noise > 0)
    graph.add_edges(pairs, given(steps, d), weights[..., None] ** 2 * np.eye(size))
    at = random.choice(n, count, replace=False)
    points = poses[at, :d] + noise * random.normal(size=(count, d))
    # Unit directions that the fixes measure.
    rows = np.eye(d)[np.full(count, d - 1)] if kind != "slanted" else random.normal(size=(count, d))
    rows = rows / np.linalg.norm(rows, axis=1, keepdims=True)
    priors, held = poses[at].copy(), np.zeros(size)
    if kind in ("positions", "turns"):
        held[slice(d) if kind == "positions" else slice(d, None)] = 5
        priors[:, slice(3, 6) if kind == "positions" else slice(3)] = 0
        graph.add_priors(at, given(priors, d), np.diag(held**2))
    else:
        points = rows * (rows * points).sum(axis=1, keepdims=True)
        graph.add_position_fixes(at, points, 400 * rows[:, :, None] * rows[:, None])

    def errors(unknowns):
        x = spatial(unknowns.reshape(n, size), d)
        edges = weights * log(between(steps, between(*x[pairs.T])))[:, AXES[d]]
        if held.any():
            return np.append(edges, held * log(between(priors, x[at]))[:, AXES[d]])
        return np.append(edges, 20 * (rows * (x[at, :d] - points)).sum(axis=1))

    return graph, errors, truth.ravel()


@pytest.mark.parametrize("d", [2, pytest.param(3, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", ["heights", "slanted", "positions", "turns", "edges"])
@pytest.mark.parametrize(
    "count", [3, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2, 7))]
)
def test_partial_measurements_reach_the_dense_optimum(d, kind, count):
    graph, errors, truth = scene(d, count, kind, count, noise=0.01)
    dense = least_squares(errors, truth, "3-point", xtol=1e-9, ftol=1e-9, max_nfev=25)
    result = slam.optimize(graph)
    assert result.report.converged
    assert result.cost <= dense.cost * (1 + 1e-4)
    found = result.poses
    if d == 3:
        found = np.hstack((found[:, :3], Rotation.from_quat(found[:, 3:]).as_rotvec()))
    assert result.cost == pytest.approx((errors(found.ravel()) ** 2).sum() / 2)
    strengths = np.linalg.svd(dense.jac, compute_uv=False)
    assert result.anchors.tolist() == [0] * int(strengths[-1] < 1e-8 * strengths[0])
    assert not len(result.undetermined)
    assert np.isfinite(result.covariances()).all()


@pytest.mark.slow
def test_height_fixes_leave_only_the_place_and_heading_to_the_anchor():
    result = slam.optimize(slam.read(Path(__file__).with_name("height_fixes.g2o")))
    assert result.report.converged
    assert result.cost < 1e-12
    np.testing.assert_allclose(result.poses[:, :3], result.initial_poses[:, :3], atol=1e-6)
    assert result.anchors.tolist() == [0]


@pytest.mark.parametrize("zero", [0, -1e-7])
@pytest.mark.slow
def test_a_planar_robot_in_a_spatial_graph(zero):
    planar = slam.city(200)[0]
    (pairs, steps, information), graph = planar.edges[0], slam.PoseGraph(3)
    padded = np.tile(zero * np.eye(6), (len(pairs), 1, 1))
    padded[:, np.array(AXES[2])[:, None], AXES[2]] = information
    graph.add_edges(pairs, given(spatial(steps, 2), 3), padded)
    result = slam.optimize(graph)
    assert result.report.converged
    assert result.cost == pytest.approx(slam.optimize(planar).cost, rel=1e-4)
    assert result.undetermined.tolist() == list(range(1, 200))


def test_the_result_lists_what_the_measurements_leave_free():
    graph, turnless = slam.PoseGraph(2), np.diag([1, 1, 0])
    graph.add_edges([[0, 1], [2, 3], [0, 8]], [1, 0, 0.3], np.eye(3))
    graph.add_edges([[1, 2], [0, 4], [4, 1]], [[1, 0, 0], [0, 1, 0], [1, -1, 0]], turnless)
    graph.add_edges([[8, 9]], [1, 0, 0], np.zeros((3, 3)))  # joins nothing
    graph.add_observations([[0, 20], [5, 20]], [2, 2], np.eye(2))  # 5 can circle around 20
    graph.add_observations([[1, 21]], [2, 2], np.diag([1, 0]))
    graph.add_landmarks([22], [0, 0])
    result = slam.optimize(graph)
    assert result.report.converged
    assert result.cost < 1e-12
    fields = result.summary()
    assert (fields["undetermined"], fields["undetermined_landmarks"]) == ([2, 3, 5], [21, 22])
    assert fields["anchors"] == [0, 9]
    assert "5 undetermined" in repr(result)
    with pytest.raises(distbp.NotPositiveDefiniteError, match="pose 2"):
        result.covariances()
