"""Gaussian models against dense algebra."""

import contextlib
from fractions import Fraction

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
@pytest.mark.parametrize("options", [{"workers": 1}, {"workers": 5}, {"shards": 7}])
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
@pytest.mark.parametrize("shards", [None, 5])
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
def test_public_matrices(data, command, tmp_path, name):
    from scipy.io import mmread

    path = data / "slam" / "mtx" / f"{name}.mtx.gz"
    assert command("solve", path, "--variances", "--out", tmp_path / "x.csv")[0] == 0
    inverse = np.linalg.inv(mmread(path).toarray())
    _, means, variances = np.loadtxt(tmp_path / "x.csv", delimiter=",", skiprows=1).T
    np.testing.assert_allclose(means, inverse.sum(axis=1), atol=1e-8 * np.abs(means).max())
    np.testing.assert_allclose(variances, np.diag(inverse), rtol=1e-7)


def rational_smoother(f, g, h, v, root, y):
    """Conditioning in exact arithmetic, on states that are linear in unit noises."""
    exact = np.vectorize(Fraction, [object])
    f, g, h, v, root = map(exact, (f, g, h, v, root))
    steps, size, outputs = len(y), len(f), len(h)
    noises = exact(np.eye(steps * (size + outputs))).reshape(steps, size + outputs, -1)
    states = [root @ noises[0, :size]]
    for noise in noises[1:]:
        states.append(f @ states[-1] + g @ noise[:size])
    mean, covariance = 0 * noises[0, 0], exact(np.eye(noises.shape[2]))
    for state, noise, row in zip(states, noises, y, strict=True):
        for line, value in zip(h @ state + v @ noise[size:], row, strict=True):
            if not np.isnan(value) and (variance := line @ (gain := covariance @ line)):
                mean = mean + gain * (Fraction(value) - line @ mean) / variance
                covariance = covariance - np.outer(gain, gain) / variance
    found = [(state @ mean, state @ covariance @ state.T) for state in states]
    return [np.array(part, float) for part in zip(*found, strict=True)]


@pytest.mark.parametrize("seed", range(12))
def test_kalman_with_singular_noises_vague_priors_and_mixed_units(seed):
    random = np.random.default_rng(seed)
    units, steps = 2.0 ** random.integers(-25, 25, (3, 1)), 5
    f, h = (
        random.integers(-2, 3, (3, 3)) * units / units.T,
        random.integers(-2, 3, (2, 3)) / units.T,
    )
    g, root, v = (random.integers(-2, 3, (n, n)) * (random.random(n) < 0.6) for n in (3, 3, 2))
    g, root = g * units, root * units * 2.0 ** (20 * (seed % 2))
    state, y = root @ random.integers(-3, 4, 3), np.empty((steps, 2))
    for row in y:
        row[:] = h @ state + v @ random.integers(-3, 4, 2)
        state = f @ state + g @ random.integers(-3, 4, 3)
    y[random.random(y.shape) < 0.2] = np.nan
    found = gaussian.StateSpace(f, g @ g.T, h, v @ v.T, np.zeros(3), root @ root.T).smooth(y)
    means, covariances = rational_smoother(f, g, h, v * 1.0, root, y)
    np.testing.assert_allclose(found.means / units.T, means / units.T, rtol=1e-6, atol=1e-5)
    area = units * units.T
    np.testing.assert_allclose(found.covariances / area, covariances / area, rtol=1e-6, atol=1e-5)


def test_kalman_without_noise_is_a_line_fit_far_from_the_origin():
    t = np.arange(20_000)
    y = 5e6 + 0.01 * np.random.default_rng(0).normal(size=len(t)) + t
    model = [[[1, 1], [0, 1]], np.zeros((2, 2)), [[1, 0]], 1e-4, [0, 0], 1e20 * np.eye(2)]
    found, design = gaussian.StateSpace(*model).smooth(y), np.stack((t * 0 + 1.0, t), axis=1)
    np.testing.assert_allclose(
        found.means[:, 0], np.polyval(np.polyfit(t, y, 1), t), atol=1e-6, rtol=0
    )
    expected = 1e-4 * np.linalg.inv(design.T @ design)
    np.testing.assert_allclose(found.covariances[0], expected, rtol=1e-6)
    model[3], model[5] = 0.0, np.eye(2)
    with pytest.raises(distbp.InputError, match="observation 2 has no noise, and contradicts"):
        gaussian.StateSpace(*model).filter([1, 2, 4])


@pytest.mark.parametrize("accelerate", [True, False])
def test_a_few_heavy_rows_do_not_pass_for_convergence(accelerate):
    matrix = grid(20, 0.01)[0] + sparse.diags_array(1e12 * (np.arange(400) == 7))
    means = 100 + np.random.default_rng(0).normal(size=400)
    found = gaussian.solve(matrix, matrix @ means, method="loopy", accelerate=accelerate)
    assert found.report.converged
    np.testing.assert_allclose(found.means, means, rtol=1e-5)


@pytest.mark.parametrize("variance", [1e-4, 1e-8, 1e-11])
def test_stiff_links_do_not_pass_for_convergence(variance, monkeypatch):
    monkeypatch.setattr("distbp.gaussian.solving._is_large", lambda _: True)
    random, graph = np.random.default_rng(0), gaussian.GaussianGraph()
    edges = distbp.grid_edges(graph.add_variables(10_000).reshape(100, 100))
    heights = 10 + np.sin(np.arange(10_000) / 900)
    for pairs, covariance in ((edges, 1.0), (random.choice(10_000, (60, 2), False), variance)):
        graph.add_measurements(pairs, [[-1, 1]], np.diff(heights[pairs]), covariance=covariance)
    graph.add_measurements([[0]], [[1]], heights[:1])
    np.testing.assert_allclose(gaussian.solve(graph).means, heights, atol=1e-5, rtol=0)


@pytest.mark.parametrize("coupling", [1.0, 1.00001])
def test_loopy_does_not_accept_a_singular_part_without_information(coupling):
    matrix = sparse.block_diag((grid(30, 0.1)[0], [[1, coupling], [coupling, 1]]), "csr")
    with contextlib.suppress(distbp.NotPositiveDefiniteError):
        found = gaussian.solve(matrix, np.arange(902) < 900, method="loopy", max_iterations=300)
        assert not found.report.converged


@pytest.mark.parametrize("steps", [1, 2, 40])
def test_kalman_against_the_textbook_recursions(steps):
    random = np.random.default_rng(0)
    f, q = np.array([[1, 0.5], [0, 1]]), np.outer([0.125, 0.5], [0.125, 0.5])  # a singular noise
    h, r, y = (
        np.array([[1, 0], [1, 1.0]]),
        np.array([[1, 0.3], [0.3, 2]]),
        random.normal(size=(steps, 2)),
    )
    y[random.random(y.shape) < 0.3] = np.nan
    mean, covariance, filtered = np.ones(2), 3 * np.eye(2), []
    model = gaussian.StateSpace(f, q, h, r, mean, covariance)
    for row in y:
        seen = ~np.isnan(row)
        gain = (
            covariance
            @ h[seen].T
            @ np.linalg.inv(h[seen] @ covariance @ h[seen].T + r[seen][:, seen])
        )
        filtered.append(
            (mean + gain @ (row - h @ mean)[seen], covariance - gain @ h[seen] @ covariance)
        )
        mean, covariance = f @ filtered[-1][0], f @ filtered[-1][1] @ f.T + q
    smoothed = filtered[-1:]
    for mean, covariance in filtered[-2::-1]:
        ahead = f @ covariance @ f.T + q
        gain, later = covariance @ f.T @ np.linalg.inv(ahead), smoothed[0]
        smoothed.insert(
            0,
            (mean + gain @ (later[0] - f @ mean), covariance + gain @ (later[1] - ahead) @ gain.T),
        )
    for found, expected in ((model.filter(y), filtered), (model.smooth(y), smoothed)):
        for ours, theirs in zip(found, zip(*expected, strict=True), strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-7)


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
