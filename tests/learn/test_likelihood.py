import numpy as np
import pytest
from scipy import sparse
from scipy.special import logsumexp

import distbp
from distbp import learn
from distbp.learn import data

RING = np.array([[0, 1], [1, 2], [2, 3], [3, 4], [4, 0], [1, 3]])


def example(random):
    """A loopy model with every form of features, and its log joint written out by hand."""
    graph = distbp.FactorGraph()
    x = graph.add_variables(5, 3)
    fixed, shared = random.normal(size=(5, 3)), np.arange(18.0).reshape(3, 3, 2) % 5 / 5
    own, both = random.normal(size=(6, 3, 3, 2)), random.normal(size=(2, 3, 3, 3, 2))
    inputs, gates = (
        random.normal(size=(5, 4)) * (random.random((5, 4)) < 0.6),
        random.random((6, 2)),
    )
    graph.add_unary(x, distbp.LogTable(fixed))
    graph.add_factors([[0, 2]], distbp.Potts(0.3))
    model, triples = learn.LogLinear(graph), [[0, 1, 2], [4, 2, 3]]
    model.add_features(x[:, None], "seen", inputs=sparse.csr_array(inputs))
    model.add_features(RING, "table")
    model.add_features(RING, "tied", shared)
    model.add_features(RING, "tied", own)
    model.add_features(RING, "gated", shared, gates)
    model.add_features(triples, "gated", both, gates[:2])

    def joint(w):
        s = np.indices([3] * 5)
        total = sum((fixed + inputs @ w["seen"])[v][s[v]] for v in x) - 0.3 * (s[0] != s[2])
        for f, (a, b) in enumerate(RING):
            table = w["table"] + (shared + own[f]) @ w["tied"] + shared @ (gates[f] @ w["gated"])
            total = total + table[s[a], s[b]]
        for f, (a, b, c) in enumerate(triples):
            total = total + (both[f] @ (gates[f] @ w["gated"]))[s[a], s[b], s[c]]
        return total

    return model, joint


def problem(seed, count=4):
    random = np.random.default_rng(seed)
    models, joints = zip(*(example(random) for _ in range(count)), strict=True)
    weights = {n: 0.2 * random.normal(size=shape) for n, shape in models[0].weight_shapes.items()}
    states = [random.integers(-1 if k % 2 else 0, 3, (1 + k, 5)) for k in range(count)]
    return models, joints, states, weights


@pytest.mark.parametrize("batch", [5, 1000])
def test_the_likelihood_matches_brute_force(batch, monkeypatch):
    monkeypatch.setattr(data, "BATCH_VARIABLES", batch)
    models, joints, states, weights = problem(0)
    expected = sum(
        logsumexp(joint(weights)[tuple(slice(None) if s < 0 else s for s in row)])
        - logsumexp(joint(weights))
        for joint, rows in zip(joints, states, strict=True)
        for row in rows
    )
    assert learn.log_likelihood(models, states, weights)[0] == pytest.approx(expected, abs=1e-10)
    log_z = distbp.marginals(models[0].weighted(weights)).log_z
    assert log_z == pytest.approx(logsumexp(joints[0](weights)))


@pytest.mark.parametrize(
    ("method", "error"), [("exact", 1e-7), pytest.param("loopy", 1e-5, marks=pytest.mark.slow)]
)
def test_gradients_match_finite_differences(method, error):
    models, _, states, weights = problem(1)
    gradient = learn.log_likelihood(models, states, weights, method=method)[1]
    for name, values in weights.items():
        for index in np.ndindex(values.shape):
            step = np.zeros(values.shape)
            step[index] = 1e-5
            up, down = (
                learn.log_likelihood(models, states, weights | {name: values + s}, method=method)[0]
                for s in (step, -step)
            )
            assert gradient[name][index] == pytest.approx((up - down) / 2e-5, abs=error)


def test_the_fit_is_a_stationary_point_of_the_penalised_likelihood():
    models, _, states, _ = problem(2)
    found = learn.fit(models, states, l2=0.5, tolerance=1e-13)
    value, gradient = learn.log_likelihood(models, states, found.model)
    assert found.converged and found.exact and found.log_likelihood == pytest.approx(value)
    assert (np.diff(found.history) > 0).all()
    for name, values in found.model.items():
        np.testing.assert_allclose(gradient[name], 0.5 * values, atol=1e-4)
    assert learn.fit(models, states, max_iterations=2).reason == "iteration limit"


def ising(side):
    graph = distbp.FactorGraph()
    x, model = graph.add_variables((side, side), 2), learn.LogLinear(graph)
    model.add_features(x[..., None], "field", [[0], [1]])
    model.add_features(distbp.grid_edges(x), "coupling", np.eye(2)[..., None])
    return model


@pytest.mark.parametrize(("method", "hidden"), [("exact", 0), ("loopy", 0), ("exact", 0.05)])
@pytest.mark.slow
def test_known_weights_are_recovered(method, hidden):
    model, truth = ising(5), {"field": 0.3, "coupling": 0.4}
    samples = distbp.JunctionTree(model.weighted(truth)).sample(4000, seed=0)
    samples[np.random.default_rng(0).random(samples.shape) < hidden] = -1
    found = learn.fit(model, samples, method=method)
    assert found.converged and found.exact == (method == "exact")
    assert found.model == pytest.approx(truth, abs=0.03)


def test_examples_too_large_together_are_solved_exactly_apart():
    models, states = [ising(8)] * 8, np.random.default_rng(0).integers(2, size=(8, 8, 8))
    weights, needed = (
        {"field": 0.1, "coupling": 0.2},
        distbp.JunctionTree(ising(8).weighted({"field": 0, "coupling": 1})).memory,
    )
    tight = learn.log_likelihood(models, states, weights, method="exact", memory_limit=2 * needed)
    assert tight[0] == pytest.approx(learn.log_likelihood(models, states, weights)[0])


@pytest.mark.slow
def test_ray_gives_the_same_fit():
    models, _, states, _ = problem(3)
    here, there = learn.fit(models, states), learn.fit(models, states, shards=2)
    assert there.log_likelihood == pytest.approx(here.log_likelihood, rel=1e-6)


def test_bad_input_is_named():
    model = ising(2)
    for call, message in [
        (lambda: model.add_features([[0, 0]], "w"), "repeats"),
        (lambda: model.add_features([[0, 9]], "w"), "no variable 9"),
        (lambda: model.add_features([[0, 1]], "w", np.ones((3, 3, 1))), "features need the shape"),
        (lambda: model.add_features([[0]], "w", [[np.nan], [0]]), "finite"),
        (lambda: model.add_features([[0]], "w", inputs=np.ones((2, 2))), "inputs need the shape"),
        (lambda: model.add_features([[0, 1]], "field"), "used in the shapes"),
        (lambda: model.weighted({"field": 1}), "weights 'coupling' are not given"),
        (lambda: learn.fit(model, [0, 1, 2, 0]), "variable 2 has no state 2"),
        (lambda: learn.fit(model, [0, 1]), "need the shape"),
        (lambda: learn.fit([model], []), "1 models"),
        (lambda: distbp.marginals(model), "expected a FactorGraph"),
    ]:
        with pytest.raises(distbp.InputError, match=message):
            call()
    model.graph.add_factors([[0, 1]], distbp.Potts(np.inf))
    for states in ([0, 1, 0, 0], [0, 1, -1, 0]):
        with pytest.raises(distbp.InputError, match=r"model 1.*probability zero"):
            learn.fit([ising(2), model], [[0] * 4, states])
