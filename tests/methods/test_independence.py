"""An answer depends neither on earlier solves nor on an unrelated part of the model."""

import numpy as np
import pytest

import distbp
from tests import oracles


def add_grid(graph, side, potential, field=0.0, states=2, seed=0):
    x = graph.add_variables((side, side), states)
    noise = np.random.default_rng(seed).normal(size=(side, side, states))
    graph.add_unary(x, distbp.LogTable(field * noise))
    graph.add_factors(distbp.grid_edges(x), potential)
    return x


@pytest.mark.parametrize("shards", [1, 3])
def test_a_warm_solve_leaves_the_phase_that_old_evidence_chose(shards, scatter):
    scatter(shards)
    graph = distbp.FactorGraph()
    x = add_grid(graph, 40, distbp.Potts(1.5))
    with distbp.Solver(graph, method="loopy") as solver:
        solver.marginals({0: 0})
        for warm, state in ((True, 1), (False, 0), (True, 1)):
            result = solver.marginals({0: state}, warm=warm)
            assert result.beliefs[x[20, 20]][state] == pytest.approx(0.997, abs=1e-3)
            assert result.log_z == pytest.approx(6.45, abs=0.01)


@pytest.mark.parametrize("seed", range(12))
def test_warm_solves_are_no_worse_than_fresh_ones(seed):
    random, graph = np.random.default_rng(seed), distbp.FactorGraph()
    states, coupling = 2 + seed % 2, [0.3, 0.8, 2.0][seed % 3]
    weights = coupling * (random.normal(size=264) if seed % 4 == 0 else np.ones(264))
    x = add_grid(graph, 12, distbp.Potts(weights), 0.2, states, seed)
    with distbp.Solver(graph, method="loopy") as loopy, distbp.Solver(graph, method="trws") as trws:
        for task in ("marginals", "marginals", "marginals", "map", "map", "map"):
            evidence = (random.choice(x.ravel(), 4, replace=False), random.integers(states))
            graph.set_factors(0, distbp.Potts(weights * random.uniform(0.9, 1.1)))
            if task == "marginals":
                warm, fresh = (
                    loopy.marginals(evidence),
                    distbp.marginals(graph, evidence, method="loopy"),
                )
                np.testing.assert_allclose(warm.beliefs[:], fresh.beliefs[:], atol=1e-4)
            for solver in (loopy, trws) if task == "map" else ():
                fresh = distbp.map_assignment(graph, evidence, method=solver.options.method)
                assert solver.map_assignment(evidence).log_value >= fresh.log_value - 2e-3


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.slow
def test_a_warm_solve_is_cheap_beside_hubs_and_a_few_strong_edges(shards, scatter):
    scatter(shards)
    random, graph = np.random.default_rng(0), distbp.FactorGraph()
    weights = np.where(random.random(19_800) < 0.02, 3.0, 0.3)
    x = add_grid(graph, 100, distbp.Potts(weights), 0.5)
    hub = int(graph.add_variables((), 2))
    graph.add_factors([[hub, v] for v in x[::10, 0]], distbp.Potts(0.3))
    with distbp.Solver(graph, method="loopy") as solver:
        cold = solver.marginals().report.updates
        assert solver.marginals({5050: 1}).report.updates < 0.7 * cold


def penalty(graph, cost, arity=2):
    """A separate component that must pay `cost`."""
    y = graph.add_variables(arity, 2)
    graph.add_unary(y[0], distbp.Table([1, 0]))
    graph.add_unary(y[1:], distbp.Table([0, 1]))
    table = np.full((2,) * arity, -cost)
    table[(0,) * arity] = 0
    graph.add_factors([y], distbp.LogTable(table))
    return y


@pytest.mark.parametrize("other", ["penalty", "huge penalty", "heavy grid", "joined penalty"])
@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.slow
def test_trws_is_not_stopped_by_the_energy_of_something_else(other, shards, scatter):
    scatter(shards)
    graph = distbp.FactorGraph()
    x = add_grid(graph, 60, distbp.Potts(1.0), 0.6)
    alone = distbp.map_assignment(graph, method="trws", tolerance=1e-7)
    if other == "heavy grid":
        add_grid(graph, 80, distbp.Potts(1e6), 5e6)
    else:
        y = penalty(graph, 1e14 if other == "huge penalty" else 1e9)
    if other == "joined penalty":
        graph.add_factors([[0, y[0]]], distbp.Potts(1e-9))
    beside = distbp.map_assignment(graph, method="trws", tolerance=1e-7)
    np.testing.assert_array_equal(beside.states[x], alone.states[x])


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("method", ["auto", "exact", "loopy", "trws"])
def test_a_separate_component_changes_no_answer(method, seed):
    random = np.random.default_rng(seed)
    arities, flavour = [2] if method == "trws" else [2, 3], "weak" if method == "loopy" else "plain"
    model = oracles.random_loopy(random, 8, [2, 3], arities, flavour, 2)
    graph, joint, options = model.graph(), model.joint(), {"method": method}
    other = distbp.FactorGraph()
    for target in (graph, other):
        add_grid(target, 6 if method == "exact" else 45, distbp.Potts(0.4), 0.5)
        penalty(target, 1e9 if seed % 2 else 3.0)
    best = distbp.map_assignment(graph, **options)
    assert joint[tuple(best.states[:8])] == pytest.approx(joint.max())
    assert best.log_value == pytest.approx(graph.log_value(best.states))
    if method != "loopy":
        apart = distbp.map_assignment(other, **options)
        assert best.bound == pytest.approx(
            apart.bound + joint.max(), abs=0.1 + 5 * (method == "trws")
        )
    if method != "trws":
        alone, apart, beside = (
            distbp.marginals(g, factor_beliefs=True, tolerance=1e-9, **options)
            for g in (model.graph(), other, graph)
        )
        np.testing.assert_allclose(beside.beliefs[:8], alone.beliefs[:], atol=1e-7)
        assert beside.log_z == pytest.approx(alone.log_z + apart.log_z, abs=1e-4)
        for found, wanted in zip(beside.factor_beliefs, alone.factor_beliefs, strict=False):
            np.testing.assert_allclose(found, wanted, atol=1e-7)
