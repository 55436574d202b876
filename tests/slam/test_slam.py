import csv
import json

import numpy as np
import pyarrow.parquet as pq
import pytest
from scipy.linalg import expm, logm
from scipy.spatial.transform import Rotation

import distbp
from distbp import slam
from distbp.slam import residuals
from distbp.slam.problem import Problem


def matrix(pose):
    """A pose as a 4 x 4 matrix, in either dimension."""
    out = np.eye(4)
    planar = len(pose) == 3
    out[:3, :3] = (
        Rotation.from_rotvec([0, 0, pose[2]]) if planar else Rotation.from_quat(pose[3:])
    ).as_matrix()
    out[:3, 3] = [*pose[:2], 0] if planar else pose[:3]
    return out


def pose_of(m, d):
    turn = Rotation.from_matrix(m[:3, :3])
    return np.array([*m[:2, 3], turn.as_rotvec()[2]] if d == 2 else [*m[:3, 3], *turn.as_quat()])


def exp(tangent):
    full = np.array([*tangent[:2], 0, 0, 0, tangent[2]] if len(tangent) == 3 else tangent)
    twist = np.zeros((4, 4))
    twist[:3, :3], twist[:3, 3] = np.cross(np.eye(3), full[3:]), full[:3]
    return expm(twist)


def log(m, d):
    twist = logm(m).real
    return twist[[0, 1, 1], [3, 3, 0]] if d == 2 else twist[[0, 1, 2, 2, 0, 1], [3, 3, 3, 1, 2, 0]]


def jacobian(function, count, step=1e-6):
    return np.transpose([(function(e) - function(-e)) / (2 * step) for e in step * np.eye(count)])


@pytest.mark.parametrize("d", [2, pytest.param(3, marks=pytest.mark.slow)])
@pytest.mark.parametrize("angle", [0, 1e-9, 0.0999, 0.1001, 2, np.pi - 1e-3])
def test_jacobians_match_finite_differences(d, angle):
    random, size = np.random.default_rng(d), 3 * (d - 1)
    a, b, error = (
        exp(random.normal(size=size)),
        exp(random.normal(size=size)),
        random.normal(size=size),
    )
    error[d:] *= angle / np.linalg.norm(error[d:])
    z, point = np.linalg.inv(a) @ b @ exp(-error), random.normal(size=d)
    graph = slam.PoseGraph(d)
    graph.add_poses([0, 1], [pose_of(a, d), pose_of(b, d)])
    graph.add_landmarks([2], point)
    graph.add_edges([0, 1], pose_of(z, d), np.eye(size))
    graph.add_observations([0, 2], np.ones(d), np.eye(d))
    problem, blocks = Problem(graph, False), np.empty((2, size, 2 * size + 1))
    given = (problem.guess, np.ones(2, bool), 0, 1.0, blocks[0].copy(), np.empty(2), blocks.ravel())
    residuals.linearise((0,) * d, problem.factors, *given)

    def edge(delta):
        return log(np.linalg.inv(a @ exp(delta[:size]) @ z) @ b @ exp(delta[size:]), d)

    def sighting(delta):
        return (
            np.linalg.solve(a @ exp(delta[:size]), [*(point + delta[size:]), *[0] * (3 - d), 1])[:d]
            - 1
        )

    np.testing.assert_allclose(-blocks[0, :, -1], error, atol=1e-10)
    np.testing.assert_allclose(blocks[0, :, :-1], jacobian(edge, 2 * size), atol=1e-5)
    np.testing.assert_allclose(-blocks[1, :d, -1], sighting(np.zeros(size + d)), atol=1e-12)
    np.testing.assert_allclose(blocks[1, :d, : size + d], jacobian(sighting, size + d), atol=1e-7)


def ring(d, count=7, noise=0.03):
    """A loop with a chord and full information matrices: (graph, true poses, edges)."""
    random, size = np.random.default_rng(1), 3 * (d - 1)
    truth = [exp(random.normal(size=size) * 1.5) for _ in range(count)]
    graph, edges = slam.PoseGraph(d), []
    for i, j in [*((k, (k + 1) % count) for k in range(count)), (4, 1)]:
        z, root = (
            np.linalg.inv(truth[i]) @ truth[j] @ exp(noise * random.normal(size=size)),
            3 * np.eye(size) + random.normal(size=(size, size)) / 2,
        )
        graph.add_edges([10 * i, 10 * j], pose_of(z, d), root.T @ root)
        edges.append((i, j, z, root))
    return graph, truth, edges


@pytest.mark.parametrize(
    ("d", "shards"),
    [
        (2, None),
        pytest.param(3, None, marks=pytest.mark.slow),
        pytest.param(3, 3, marks=pytest.mark.slow),
    ],
)
def test_the_optimum_and_its_covariances_match_dense_algebra(d, shards):
    (graph, _, edges), size = ring(d), 3 * (d - 1)
    result = slam.optimize(graph, shards=shards, tolerance=1e-12)

    def stacked(delta):
        moved = [
            matrix(p) @ exp(step)
            for p, step in zip(
                result.poses, [np.zeros(size), *delta.reshape(-1, size)], strict=True
            )
        ]
        return np.concatenate(
            [root @ log(np.linalg.inv(moved[i] @ z) @ moved[j], d) for i, j, z, root in edges]
        )

    errors, slopes = stacked(np.zeros(6 * size)), jacobian(stacked, 6 * size)
    assert (result.anchors.tolist(), result.cost) == ([0], pytest.approx(errors @ errors / 2))
    np.testing.assert_allclose(slopes.T @ errors, 0, atol=1e-6)
    dense = np.einsum("iaib->iab", np.linalg.inv(slopes.T @ slopes).reshape(6, size, 6, size))
    np.testing.assert_allclose(result.covariances(), [0 * dense[0], *dense], atol=1e-6)


@pytest.mark.parametrize("d", [2, pytest.param(3, marks=pytest.mark.slow)])
@pytest.mark.parametrize("holding", ["prior", "fixed", "heading", 1, 2, 3])
def test_only_the_freedom_that_is_left_is_fixed(d, holding):
    (graph, truth, _), size = ring(d, noise=0), 3 * (d - 1)
    graph.add_edges([500, 501], pose_of(truth[0], d), np.eye(size))  # another component
    graph.add_poses([900], pose_of(truth[1], d))  # and a lone pose
    if holding == "fixed":
        graph.add_poses([30], pose_of(truth[3], d))
        graph.fix([30])
    elif isinstance(holding, str):
        graph.add_priors(
            [30], pose_of(truth[3], d), np.diag(np.arange(size) >= d * (holding == "heading"))
        )
    else:
        graph.add_position_fixes(
            [20, 30, 50][:holding], [truth[k][:d, 3] for k in (2, 3, 5)[:holding]], np.eye(d)
        )
    result, whole = slam.optimize(graph), holding in ("prior", "fixed", d, 3)
    assert result.report.converged
    assert result.cost < 1e-15
    assert result.anchors.tolist() == [0, 500, 900][whole:]
    if whole:
        np.testing.assert_allclose([matrix(pose) for pose in result.poses[:7]], truth, atol=1e-7)
    assert np.isfinite(result.covariances()).all()
    if holding == 1:  # the anchor's rotation is held, and the fix alone places pose 20
        np.testing.assert_allclose(result.covariances()[0, d:, d:], 0, atol=1e-6)
        np.testing.assert_allclose(result.covariances()[2, :d, :d], np.eye(d), atol=1e-5)


@pytest.mark.slow
def test_a_million_pose_chain_matches_its_propagated_covariances():
    count, variances = 1_000_000, np.array([0.01, 0.02, 1e-4])
    graph = slam.PoseGraph(2)
    graph.add_edges(np.arange(count - 1)[:, None] + [0, 1], [1, 0, 0], np.diag(1 / variances))
    result, n = slam.optimize(graph), np.arange(count, dtype=float)
    expected = np.einsum("n,ab->nab", n, np.diag(variances))
    expected[:, 1, 1] += variances[2] * (n - 1) * n * (2 * n - 1) / 6
    expected[:, 1, 2] = expected[:, 2, 1] = variances[2] * n * (n - 1) / 2
    assert result.report.converged
    scale = np.sqrt(np.einsum("naa,nbb->nab", expected, expected))
    assert (np.abs(result.covariances() - expected) <= 1e-4 * scale).all()


def test_an_undetermined_pose_is_named():
    graph = slam.PoseGraph(2)
    graph.add_edges([[0, 1], [1, 2]], [1, 0, 0], [np.eye(3), np.diag([1, 1, 0])])
    result = slam.optimize(graph)
    assert result.cost < 1e-20
    with pytest.raises(distbp.NotPositiveDefiniteError, match="pose 2"):
        result.covariances()


@pytest.mark.slow
def test_false_loop_closures_in_a_generated_city():
    graph, _ = slam.city(1500, noise=0.5)
    clean, random = slam.optimize(graph), np.random.default_rng(0)
    assert slam.optimize(graph, robust=True).cost > 0.97 * clean.cost
    false = np.sort(random.choice(1500, (40, 2), replace=False))
    graph.add_edges(false, random.normal(size=(40, 3)), graph.edges[0].information[0])
    errors = {}
    for name, options in (
        ("robust", {"robust": True}),
        ("cauchy", {"loss": "cauchy"}),
        ("huber", {"loss": "huber"}),
        ("plain", {}),
    ):
        result = slam.optimize(graph, **options)
        errors[name] = np.abs(result.poses - clean.poses)[:, :2].mean()
        if name == "robust":
            assert {*map(tuple, false.tolist())} <= {*map(tuple, result.rejected.tolist())}
    assert max(errors["robust"], errors["cauchy"]) < 0.1
    assert errors["huber"] < errors["plain"]


@pytest.mark.parametrize("false", [0, 5])
def test_the_only_closure_of_a_drifting_lap_is_kept(false):
    noise, odometry = np.array([0.05, 0.05, 0.01]), np.stack((range(200), range(1, 201)), axis=1)
    for seed in range(5):
        random, graph = np.random.default_rng(seed), slam.PoseGraph(2)
        steps = [1, 0, np.pi / 100] + noise * random.normal(size=(200, 3))
        graph.add_edges(odometry % 200, steps, np.diag(noise**-2))
        plain = slam.optimize(graph)
        ends = random.integers(80, size=(false, 2)) + np.array([0, 100])
        graph.add_edges(ends, random.normal(size=(false, 3)), np.diag(noise**-2))
        result = slam.optimize(graph, robust=True)
        assert result.rejected_edges.tolist() == list(range(200, 200 + false))
        assert result.cost == pytest.approx(plain.cost, rel=1e-3)


def test_starts_that_a_time_limit_cut_short_are_not_saved(tmp_path):
    graph = slam.city(300)[0]
    result = slam.optimize(graph, robust=True, checkpoint=tmp_path, time_limit=1e-9)
    assert (result.report.reason, list(tmp_path.iterdir())) == ("time limit", [])


@pytest.mark.slow
def test_public_graphs_reach_their_reference_costs(data):
    for row in csv.DictReader((data / "slam" / "reference.csv").read_text().splitlines()):
        if row["name"] in ("victoria_park", "manhattanOlson_false1000"):
            continue
        graph, robust = slam.read(data / "slam" / row["file"]), "inliers" in row["name"]
        result = slam.optimize(graph, robust=robust)
        assert result.report.converged
        assert result.cost == pytest.approx(float(row["best_cost"]), rel=1e-4), row["name"]
        if robust:
            assert result.rejected_edges.tolist() == list(range(5598, 6598))
        elif not len(result.landmarks):
            assert result.initial_cost == pytest.approx(float(row["initial_cost"]), rel=1e-6)
            sharded = slam.optimize(graph, shards=8)
            np.testing.assert_allclose(np.sin(sharded.poses - result.poses), 0, atol=1e-6)
    sphere = slam.read(data / "slam" / "sphere2500.g2o.gz")
    assert slam.optimize(sphere, half_angle=True).cost == pytest.approx(363.6425554, rel=1e-4)


G2O = """VERTEX_SE2 6989586621679009793 1 0 0
EDGE_SE2 6989586621679009793 6989586621679009795 1 0 0.5 4 1 0 5 2 6
EDGE_SE2 6989586621679009793 6989586621679009795 2 1 0.4 1 0 0 1 0 1
FIX 6989586621679009793
"""


def test_formats_agree_and_round_trip(command, tmp_path):
    toro = (
        G2O.replace("EDGE_SE2", "edge2")
        .replace("4 1 0 5 2 6", "4 1 5 6 0 2")
        .replace(" 1 0 0 1 0 1", "")
    )
    (tmp_path / "a.g2o").write_text(G2O)
    (tmp_path / "b.graph").write_text("\ufeff# TORO\r\n" + toro.replace(" ", "\t") + "EQUIV 1 2")
    first = json.loads(
        command("slam", tmp_path / "a.g2o", "--json", "--out", tmp_path / "c.g2o")[1]
    )
    words = (
        "--json",
        "--covariances",
        "--out",
        tmp_path / "d.parquet",
        "--plot",
        tmp_path / "p.png",
    )
    second = json.loads(command("slam", tmp_path / "b.graph", *words)[1])
    third = json.loads(
        command("slam", tmp_path / "c.g2o", "--json", "--out", tmp_path / "e.tum")[1]
    )
    assert [second["cost"], third["initial_cost"]] == pytest.approx([first["cost"]] * 2)
    assert (second["equiv_lines"], second["weighting"]) == (1, "full-angle")
    table = pq.read_table(tmp_path / "d.parquet").to_pydict()
    assert (table["id"][1], len(table["covariance"][1])) == (6989586621679009795, 9)
    assert (tmp_path / "e.tum").read_text().splitlines()[1] == "1 1 0 0 0 0 0 1"
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")


def test_indefinite_information_is_clipped_and_counted(tmp_path):
    (tmp_path / "a.g2o").write_text(G2O.replace("4 1 0 5 2 6", "1 9 0 1 0 1"))
    assert slam.optimize(slam.read(tmp_path / "a.g2o")).summary()["clipped_information"] == 1


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("FIX", "EDGE_SE2_MIXTURE", ":4: unknown tag"),
        ("FIX 6989586621679009793", "FIX 7", ":4: FIX needs"),
        (" 2 1 0.4", " 2 0.4", ":3: EDGE_SE2 takes 11 numbers; found 10"),
        ("FIX 6989586621679009793", "FIX 6.989586621679009793e18", ":4: .*plain digits"),
        (
            "FIX 6989586621679009793",
            "PARAMS_SE3OFFSET 0 nan 0 0 0 0 0 1",
            ":4: numbers must be finite",
        ),
        ("FIX 6989586621679009793", "LANDMARK 1 2 0 0 1 3 9", ":4: .*positive definite"),
        ("0.5", "nan", ":2: numbers must be finite"),
        ("795 1 0", "793 1 0", ":2: an edge must join"),
        ("FIX", "VERTEX_SE3:QUAT 1 0 0 0 0 0 0", ":4: .* 2D graph"),
    ],
)
def test_errors_name_the_line(tmp_path, old, new, message):
    (tmp_path / "a.g2o").write_text(G2O.replace(old, new))
    with pytest.raises(distbp.InputError, match="a.g2o" + message):
        slam.read(tmp_path / "a.g2o")


@pytest.mark.parametrize("robust", [False, True])
def test_a_graph_without_measurements_keeps_its_guesses(robust):
    graph, guesses = slam.PoseGraph(), [[0.0, 1.0, 0.5], [2.0, 3.0, -1.0]]
    graph.add_poses([4, 7], guesses)
    result = slam.optimize(graph, robust=robust)
    assert result.report.converged and not result.covariances().any()
    np.testing.assert_allclose(result.poses, guesses)
