"""Gaussian models against dense algebra."""

import contextlib

import numpy as np
import pytest
from scipy import sparse

import distbp
from distbp import gaussian
from distbp.gaussian import analysis


def random_graph(random, count, measurements):
    """(graph, precision, information, the unknowns of each variable)"""
    graph, sizes = gaussian.GaussianGraph(), random.integers(1, 5, count)
    graph.add_variables(count, sizes)
    spans = np.split(np.arange(sizes.sum()), np.cumsum(sizes)[:-1])
    precision, information = np.zeros((sizes.sum(),) * 2), np.zeros(sizes.sum())
    scopes = [
        random.choice(count, min(count, random.integers(2, 4)), replace=False) for _ in range(count)
    ]
    for scope in [*np.arange(count)[:, None], *scopes]:
        own = np.concatenate([spans[variable] for variable in scope])
        a = random.normal(
            size=(len(own) + 3 if len(scope) == 1 else random.integers(1, 5), len(own))
        )
        b, root = random.normal(size=len(a)), random.normal(size=(len(a), len(a)))
        weight = np.linalg.inv(root @ root.T + np.eye(len(a)))
        precision[np.ix_(own, own)] += a.T @ weight @ a
        information[own] += a.T @ weight @ b
        if measurements:
            graph.add_measurements([scope], a, b, np.linalg.inv(weight))
        else:
            graph.add_factors([scope], a.T @ weight @ a, a.T @ weight @ b)
    return graph, precision, information, spans


def grid(side, observed=0.01, seed=0):
    random = np.random.default_rng(seed)
    path = sparse.diags_array([-1.0, -1.0], offsets=[-1, 1], shape=(side, side))
    links, seen = sparse.kronsum(path, path), random.random(side * side) < observed
    return (
        links + sparse.diags_array(10 * seen - links.sum(axis=1))
    ).tocsr(), 10 * seen * random.normal(size=len(seen))


@pytest.mark.parametrize("form", ["information", "measurements", "square root"])
@pytest.mark.parametrize(
    "options", [{"workers": 1}, {"workers": 5}, pytest.param({"shards": 7}, marks=pytest.mark.slow)]
)
def test_exact_messages(form, options, monkeypatch):
    monkeypatch.setattr(analysis, "_THREAD", 1)
    monkeypatch.setattr(gaussian.exact, "_ACCURATE", 0 if form == "square root" else 1e7)
    random = np.random.default_rng(len(form))
    for count in (1, 2, 9, 150):
        graph, precision, information, spans = random_graph(random, count, form != "information")
        result, covariance = gaussian.solve(graph, **options), np.linalg.inv(precision)
        assert result.report.exact
        np.testing.assert_allclose(result.means.ravel(), covariance @ information, atol=1e-9)
        np.testing.assert_allclose(result.variances().ravel(), np.diag(covariance), atol=1e-9)
        assert result.log_det == pytest.approx(np.linalg.slogdet(precision)[1], abs=1e-8)
        pairs = random.integers(count, size=(12, 2))
        for (a, b), block in zip(pairs, result.covariances(pairs), strict=True):
            expected = covariance[np.ix_(spans[a], spans[b])]
            np.testing.assert_allclose(block[: len(spans[a]), : len(spans[b])], expected, atol=1e-9)


@pytest.mark.parametrize("accelerate", [True, False])
@pytest.mark.parametrize("shards", [None, pytest.param(5, marks=pytest.mark.slow)])
def test_loopy_means(accelerate, shards):
    precision, information = grid(30, 0.2)
    order = np.random.default_rng(0).permutation(900)
    precision, sides = (
        precision[order][:, order],
        np.stack((information[order], np.ones(900)), axis=1),
    )
    result = gaussian.solve(
        precision, sides, method="loopy", accelerate=accelerate, shards=shards, tolerance=1e-11
    )
    assert (result.report.converged, result.report.method) == (True, "loopy")
    inverse = np.linalg.inv(precision.toarray())
    np.testing.assert_allclose(result.means, inverse @ sides, atol=1e-8)
    np.testing.assert_allclose(result.variances(), np.diag(inverse), atol=1e-10)


@pytest.mark.slow
def test_a_large_grid_takes_few_iterations_on_any_number_of_shards():
    precision, information = grid(420)
    one, many = (
        gaussian.solve(precision, information, **o) for o in ({"workers": 1}, {"shards": 16})
    )
    assert one.report.method == "loopy"
    assert many.report.iterations <= 2 * one.report.iterations < 100
    for result in (one, many):
        assert np.linalg.norm(precision @ result.means - information) <= 1e-8 * np.linalg.norm(
            information
        )
    np.testing.assert_allclose(
        gaussian.solve(precision, information, method="exact").means, one.means, atol=1e-6
    )


def test_divergence_and_indefinite_matrices_are_errors():
    crowded = np.full((6, 6), 0.6) + 0.4 * np.eye(6)
    with pytest.raises(distbp.DivergenceError, match="diverged"):
        gaussian.solve(crowded, np.arange(6), method="loopy", accelerate=False)
    np.testing.assert_allclose(
        crowded @ gaussian.solve(crowded, np.arange(6), method="loopy").means,
        np.arange(6),
        atol=1e-7,
    )
    singular = grid(12, 0)[0]
    for matrix in (singular, singular - 0.1 * sparse.eye_array(144), -singular):
        for method in ("exact", "loopy"):
            with pytest.raises(distbp.NotPositiveDefiniteError, match="not positive definite"):
                gaussian.solve(matrix, np.arange(144), method=method)
    with pytest.raises(distbp.InputError, match="symmetric"):
        gaussian.solve(np.triu(crowded), np.ones(6))


@pytest.mark.parametrize("seed", range(6))
def test_loopy_finds_a_negative_direction_that_the_information_never_reaches(seed):
    random = np.random.default_rng(seed)
    noise = random.normal(size=(30, 30)) * (random.random((30, 30)) < 0.2)
    block = np.triu(noise, 1) + np.triu(noise, 1).T
    block -= np.linalg.eigvalsh(block)[0] * (1 - 10.0 ** -(2 + seed % 3)) * np.eye(30)
    matrix = sparse.block_diag((grid(30, 0.1)[0], block), "csr")
    for height in (1.0, 0.0):
        with pytest.raises(distbp.NotPositiveDefiniteError):
            gaussian.solve(matrix, height * (np.arange(930) < 900), method="loopy")


def test_the_command_writes_a_report(command, tmp_path):
    from scipy.io import mmwrite

    mmwrite(tmp_path / "a.mtx", grid(12, 0.1)[0])
    words = ("--method", "loopy", "--report", tmp_path / "run.html")
    assert command("solve", tmp_path / "a.mtx", *words)[0] == 0
    assert "<polyline" in (tmp_path / "run.html").read_text()


@pytest.mark.parametrize("name", ["494_bus", "LFAT5", "bcsstk13"])
@pytest.mark.slow
def test_public_matrices(data, command, tmp_path, name):
    from scipy.io import mmread

    path = data / "slam" / "mtx" / f"{name}.mtx.gz"
    assert command("solve", path, "--variances", "--out", tmp_path / "x.csv")[0] == 0
    inverse = np.linalg.inv(mmread(path).toarray())
    _, means, variances = np.loadtxt(tmp_path / "x.csv", delimiter=",", skiprows=1).T
    np.testing.assert_allclose(means, inverse.sum(axis=1), atol=1e-8 * np.abs(means).max())
    np.testing.assert_allclose(variances, np.diag(inverse), rtol=1e-7)


@pytest.mark.parametrize("accelerate", [True, False])
def test_a_few_heavy_rows_do_not_pass_for_convergence(accelerate):
    matrix = grid(20, 0.01)[0] + sparse.diags_array(1e12 * (np.arange(400) == 7))
    means = 100 + np.random.default_rng(0).normal(size=400)
    found = gaussian.solve(matrix, matrix @ means, method="loopy", accelerate=accelerate)
    assert found.report.converged
    np.testing.assert_allclose(found.means, means, rtol=1e-5)


@pytest.mark.parametrize("variance", [1e-4, 1e-8, 1e-11])
def test_stiff_links_do_not_pass_for_convergence(variance, monkeypatch):
    monkeypatch.setattr(gaussian.exact.Exact, "rough_seconds", lambda _: np.inf)
    random, graph = np.random.default_rng(0), gaussian.GaussianGraph()
    edges = distbp.grid_edges(graph.add_variables(10_000).reshape(100, 100))
    heights = 10 + np.sin(np.arange(10_000) / 900)
    for pairs, covariance in ((edges, 1.0), (random.choice(10_000, (60, 2), False), variance)):
        graph.add_measurements(pairs, [[-1, 1]], np.diff(heights[pairs]), covariance=covariance)
    graph.add_measurements([[0]], [[1]], heights[:1])
    np.testing.assert_allclose(gaussian.solve(graph).means, heights, atol=1e-5, rtol=0)


def laplacian(side, weights):
    edges = distbp.grid_edges(np.arange(side * side).reshape(side, side))
    links = sparse.coo_array((weights(len(edges)), tuple(edges.T)), (side * side,) * 2)
    return sparse.csgraph.laplacian(links + links.T)


@pytest.mark.parametrize("share", [0.3, 0.5, 0.7, 0.9])
def test_a_majority_of_stiff_links_does_not_pass_for_convergence(share):
    random = np.random.default_rng(0)
    matrix = laplacian(50, lambda count: np.where(random.random(count) < share, 1e7, 1.0))
    matrix, means = matrix + 0.01 * sparse.eye_array(2500), 5 + random.normal(size=2500)
    found = gaussian.solve(matrix, matrix @ means, method="loopy")
    assert found.report.converged
    np.testing.assert_allclose(found.means, means, atol=1e-4, rtol=0)


def test_edge_aware_smoothing_converges_at_the_rounding_floor():
    picture = np.random.default_rng(0).random((6, 6)).repeat(10, axis=0).repeat(10, axis=1).ravel()
    steps = np.diff(picture[distbp.grid_edges(np.arange(3600).reshape(60, 60))]).ravel()
    matrix = laplacian(60, lambda _: 100 / (np.abs(steps) ** 1.2 + 1e-4)) + sparse.eye_array(3600)
    found = gaussian.solve(matrix, picture, method="loopy")
    assert found.report.converged
    np.testing.assert_allclose(found.means, sparse.linalg.spsolve(matrix.tocsc(), picture), 1e-8)


@pytest.mark.parametrize("iterations", [1, 3, 8])
def test_resuming_beside_precise_measurements_does_not_pass_for_convergence(iterations, tmp_path):
    random = np.random.default_rng(0)
    pins = 1e12 * (np.arange(2500) % 601 == 7)
    matrix, means = laplacian(50, np.ones) + sparse.diags_array(pins + 1e-4), random.random(2500)
    given = {"information": matrix @ means, "method": "loopy", "checkpoint": tmp_path}
    assert not gaussian.solve(matrix, max_iterations=iterations, **given).report.converged
    found = gaussian.solve(matrix, **given)
    assert found.report.converged
    np.testing.assert_allclose(found.means, means, atol=1e-5, rtol=0)


@pytest.mark.parametrize("size", [1, 2, 3, 40])
def test_loopy_when_the_coarse_step_leaves_nothing(size):
    path = sparse.diags_array([-1.0, 3.0, -1.0], offsets=[-1, 0, 1], shape=(size, size))
    for matrix in (path, sparse.eye_array(size), sparse.diags_array(np.arange(size) + 0.7)):
        for means in (np.ones(size), np.arange(size) + 0.1):
            found = gaussian.solve(matrix, matrix @ means, method="loopy")
            assert found.report.converged
            np.testing.assert_allclose(found.means, means, rtol=1e-6)


@pytest.mark.parametrize("coupling", [1.0, 1.00001])
def test_loopy_does_not_accept_a_singular_part_without_information(coupling):
    matrix = sparse.block_diag((grid(30, 0.1)[0], [[1, coupling], [coupling, 1]]), "csr")
    with contextlib.suppress(distbp.NotPositiveDefiniteError):
        found = gaussian.solve(matrix, np.arange(902) < 900, method="loopy", max_iterations=300)
        assert not found.report.converged


@pytest.mark.slow
def test_auto_iterates_on_a_tangled_graph_that_elimination_would_fill():
    random, count = np.random.default_rng(0), 100_000
    ends = np.arange(1, count).repeat(3)
    links = sparse.coo_array(
        (np.ones(len(ends)), (ends, (ends * random.random(len(ends)) ** 2).astype(int))),
        (count, count),
    )
    precision = sparse.csgraph.laplacian(links + links.T) + 0.01 * sparse.eye_array(count)
    means = random.normal(size=count)
    found = gaussian.solve(precision, precision @ means, tolerance=1e-12, workers=2)
    assert found.report.method == "loopy" and found.report.converged
    np.testing.assert_allclose(found.means, means, atol=1e-7)
