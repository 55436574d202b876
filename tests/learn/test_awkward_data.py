"""Data on which a climb could stop early, or lose a state."""

import numpy as np
import pytest
from scipy.special import expit

import distbp
from distbp import learn


@pytest.mark.parametrize(
    ("centre", "spread", "l2"), [(5e4, 2e4, 1), (1.7e9, 3e7, 1), (0, 1e-6, 0), (2000, 10, 0)]
)
def test_inputs_of_any_scale_reach_the_optimum_of_newtons_method(centre, spread, l2):
    random = np.random.default_rng(0)
    z = random.normal(size=(500, 3))
    y = random.random(500) < expit(0.5 + z @ [1, 2, -1])
    inputs = np.column_stack(
        (z[:, 0] ** 0, centre + spread * z[:, 0], 40 + 10 * z[:, 1], z[:, 2] > 0)
    )
    graph = distbp.FactorGraph()
    x, model = graph.add_variables(500, 2), learn.LogLinear(graph)
    model.add_features(x[:, None], "w", [[0], [1]], inputs=inputs)
    w = np.zeros(4)
    for _ in range(30):
        p = expit(inputs @ w)
        curvature = inputs.T * p * (1 - p) @ inputs + l2 * np.eye(4)
        w += np.linalg.solve(curvature, inputs.T @ (y - p) - l2 * w)
    found = learn.fit(model, y[None], l2=l2)
    assert found.converged
    np.testing.assert_allclose(expit(inputs @ found.model["w"][:, 0]), p, atol=1e-3)


@pytest.mark.slow
def test_jumps_between_fixed_points_do_not_stall_a_fit():
    graph = distbp.FactorGraph()
    x, model = graph.add_variables((6, 6), 2), learn.LogLinear(graph)
    model.add_features(x[..., None], "field", [[0], [1]])
    model.add_features(distbp.grid_edges(x), "coupling", np.eye(2)[..., None])
    samples = distbp.JunctionTree(model.weighted({"field": 0.1, "coupling": 1.5})).sample(
        100, seed=1
    )
    found = learn.fit(model, samples, method="loopy")
    assert (np.diff(found.history) >= 0).all()
    assert found.converged
    for name, exact in learn.fit(model, samples).model.items():
        assert found.model[name] == pytest.approx(exact, abs=0.05)


def test_em_leaves_the_plateau_at_its_start():
    random = np.random.default_rng(0)
    a = random.integers(0, 2, 2000)
    data, parents = (
        {"a": a, "b": a ^ (random.random(2000) < 0.1)},
        {"H": ["a"], "G": ["H"], "b": ["G"]},
    )
    counts = np.bincount(2 * a + data["b"])
    found = learn.em(parents, data, states={"H": 2, "G": 2}, seed=7)
    assert found.log_likelihood == pytest.approx(counts @ np.log(counts / 2000), abs=0.1)


@pytest.mark.parametrize("values", [["AA", "Aa", "aa"], ["Na", "K", "Ca"]])
def test_values_whose_case_may_matter_need_their_states(values):
    with pytest.raises(distbp.InputError, match="give its states"):
        learn.em({"g": []}, {"g": values})
    found = learn.em({"g": []}, {"g": values}, states={"g": values})
    np.testing.assert_allclose(found.model.table("g"), 1 / 3)
