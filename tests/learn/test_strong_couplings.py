"""Models on which loopy BP has several fixed points, or none."""

import numpy as np
import pytest

import distbp
from distbp import learn
from tests.learn import spins

STRIP = (30, 8)


def values(fit):
    return np.concatenate(list(fit.model.values()), axis=None)


@pytest.mark.parametrize(("field", "coupling"), [(0.02, 0.7), (0.005, 0.88), (-0.002, 1.2)])
@pytest.mark.slow
def test_a_magnet_is_recovered_with_the_sign_of_its_field(field, coupling):
    samples = spins.swendsen_wang((32, 32), 2, field, coupling, 30)
    found = learn.fit(spins.potts((32, 32)), samples)
    assert found.converged and found.objective == "composite likelihood" and not found.exact
    assert found.model["field"] == pytest.approx(field, rel=0.6)
    assert found.model["coupling"] == pytest.approx(coupling, abs=0.04)


@pytest.mark.parametrize(
    ("shape", "states", "coupling"), [(STRIP, 2, 0.9), (STRIP, 2, 1.5), ((40, 4), 4, 1.5)]
)
@pytest.mark.slow
def test_the_fit_is_near_exact_maximum_likelihood(shape, states, coupling):
    model = spins.potts(shape, states)
    samples = spins.swendsen_wang(shape, states, 0.004, coupling, 60)
    exact, found = (learn.fit(model, samples, method=method) for method in ("exact", "loopy"))
    assert exact.objective == "likelihood"
    assert (np.abs(values(found) - values(exact)) < (0.005, 0.05)).all()
    true = spins.true_log_likelihood(shape, states, samples, found.model)
    assert found.log_likelihood == pytest.approx(true, rel=0.04)
    again = learn.log_likelihood(model, samples, found.model, method="loopy")[0]
    assert again == pytest.approx(found.log_likelihood)


@pytest.mark.parametrize("kind", ["antiferromagnet", "glass", "cold glass"])
@pytest.mark.slow
def test_negative_couplings_give_true_weights_and_no_false_likelihood(kind):
    signs = np.random.default_rng(0).normal(size=len(spins.edges_of(STRIP)))
    signs = -np.ones_like(signs) if kind == "antiferromagnet" else signs
    model, coupling = spins.potts(STRIP, 2, signs), {"glass": 0.8, "cold glass": 3}.get(kind, 1.2)
    tree = distbp.JunctionTree(model.weighted({"field": 0.1, "coupling": coupling}))
    found = learn.fit(model, samples := tree.sample(100, seed=0), method="loopy")
    exact = values(learn.fit(model, samples, method="exact"))
    assert found.converged and values(found) == pytest.approx(exact, rel=0.04, abs=0.04)
    true = spins.true_log_likelihood(STRIP, 2, samples, found.model, signs)
    pair = learn.log_likelihood(model, samples, found.model, method="loopy")
    if kind == "cold glass":
        assert pair == (None, None) and found.log_likelihood is None
        assert pair.reason == found.log_likelihood_reason and pair.reason in repr(found)
    else:
        assert (pair[0], found.log_likelihood) == pytest.approx((true, true), rel=0.03)


@pytest.mark.slow
def test_each_edge_may_have_its_own_weight():
    edges, graph = spins.edges_of((6, 6)), distbp.FactorGraph()
    graph.add_variables(36, 2)
    model, truth = learn.LogLinear(graph), np.random.default_rng(0).uniform(0.5, 1.5, (60, 1))
    model.add_features(edges, "edges", np.eye(2)[..., None], np.eye(60))
    samples = distbp.JunctionTree(model.weighted({"edges": truth})).sample(4000, seed=0)
    exact, found = (learn.fit(model, samples, method=method) for method in ("exact", "loopy"))
    assert found.converged and np.abs(values(found) - values(exact)).mean() < 0.04


@pytest.mark.slow
def test_a_conditional_field_with_strong_couplings():
    random, models, states = np.random.default_rng(0), [], []
    for seed in range(8):
        inputs, graph = random.normal(size=24 * 24), distbp.FactorGraph()
        x, model = graph.add_variables(24 * 24, 2), learn.LogLinear(graph)
        model.add_features(x[:, None], "input", [[0], [1]], inputs[:, None])
        model.add_features(spins.edges_of((24, 24)), "coupling", np.eye(2)[..., None])
        models.append(model)
        states.append(spins.swendsen_wang((24, 24), 2, 0.4 * inputs, 1.0, 1, seed))
    assert values(learn.fit(models, states)) == pytest.approx([0.4, 1.0], abs=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("share", [0.05, 0.5])
def test_missing_states_under_strong_couplings(share):
    model, samples = spins.potts(STRIP), spins.swendsen_wang(STRIP, 2, 0.005, 1.1, 40)
    samples[np.random.default_rng(0).random(samples.shape) < share] = -1
    exact, found = (learn.fit(model, samples, method=method) for method in ("exact", "loopy"))
    assert found.converged and (np.abs(values(found) - values(exact)) < (0.003, 0.06)).all()
    true = learn.log_likelihood(model, samples, found.model, method="exact")[0]
    assert found.log_likelihood == pytest.approx(true, rel=0.04)


@pytest.mark.parametrize("field", [-0.05, 0, 0.001, 0.05])
@pytest.mark.slow
def test_the_likelihood_counts_both_signs_of_a_magnet(field):
    samples, weights = spins.swendsen_wang(STRIP, 2, 0, 1.6, 10), {"field": field, "coupling": 1.6}
    value = learn.log_likelihood(spins.potts(STRIP), samples, weights, method="loopy")[0]
    assert value == pytest.approx(spins.true_log_likelihood(STRIP, 2, samples, weights), abs=1)


@pytest.mark.parametrize("coupling", [0.3, 1])
def test_one_sample_is_enough(coupling):
    found = learn.fit(spins.potts((32, 32)), spins.swendsen_wang((32, 32), 2, 0, coupling, 1))
    assert found.objective == "composite likelihood"
    assert values(found)[1] == pytest.approx(coupling, abs=0.15)


@pytest.mark.slow
def test_weak_couplings_are_not_overestimated():
    """Bethe's likelihood has its maximum at 0.57."""
    found = learn.fit(spins.potts((32, 32)), spins.swendsen_wang((32, 32), 2, 0, 0.5, 100))
    assert found.converged and values(found) == pytest.approx([0, 0.5], abs=0.015)


@pytest.mark.slow
def test_a_field_on_variables_that_constraints_freeze():
    """No variable can change alone, so the pseudo-likelihood says nothing about the field."""
    graph = distbp.FactorGraph()
    x, model = graph.add_variables((20, 3), 2), learn.LogLinear(graph)
    graph.add_factors(x, distbp.Parity())
    graph.add_factors(np.stack((x[:-1, :2], x[1:, :2]), axis=-1), distbp.Potts(0.2))
    model.add_features(x[..., None], "field", [[0], [1]])
    samples = distbp.JunctionTree(model.weighted({"field": 0.2})).sample(300, seed=0)
    exact, found = (learn.fit(model, samples, method=method) for method in ("exact", "loopy"))
    assert values(found) == pytest.approx(values(exact), abs=0.02)


@pytest.mark.slow
def test_a_model_that_cannot_have_made_the_data_gets_likely_weights():
    """Smooth blobs: the pseudo-likelihood overrates the coupling, and predicts worse."""
    from scipy.ndimage import gaussian_filter

    random, models, states = np.random.default_rng(0), [], []
    for _ in range(20):
        clean = gaussian_filter(random.normal(size=(40, 8)), 2.5).ravel() > 0
        inputs, graph = 2.0 * clean - 1 + random.normal(0, 1.2, 320), distbp.FactorGraph()
        x, model = graph.add_variables(320, 2), learn.LogLinear(graph)
        model.add_features(x[:, None], "input", [[0], [1]], inputs[:, None])
        model.add_features(spins.edges_of((40, 8)), "coupling", np.eye(2)[..., None])
        models.append(model)
        states.append(clean)
    best, found = (learn.fit(models, states, method=method) for method in ("exact", "loopy"))
    true = learn.log_likelihood(models, states, found.model, method="exact")[0]
    assert true == pytest.approx(best.log_likelihood, rel=0.05)
