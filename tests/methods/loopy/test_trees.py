"""On forests belief propagation is exact, so brute force is the reference."""

import numpy as np
import pytest
from scipy.special import logsumexp

import distbp
from distbp.methods import arithmetic
from distbp.options import SCHEDULES
from tests import oracles
from tests.tiers import slow

FLAVOURS = ("plain", "strong", "zeros", "ties", "constraints", "extreme")


def assert_exact(model, tolerance=1e-7, **options):
    graph, joint = model.graph(), model.joint()
    if joint.max() == -np.inf:
        for solve in (distbp.marginals, distbp.map_assignment):
            with pytest.raises(distbp.ContradictionError, match=r"variable \d+"):
                solve(graph, method="loopy", **options)
        return
    with distbp.Solver(graph, method="loopy", **options) as solver:
        result, best = solver.marginals(factor_beliefs=True), solver.map_assignment()
    assert result.report.converged
    assert best.report.converged
    np.testing.assert_allclose(result.beliefs[:], oracles.marginals(joint), atol=tolerance)
    assert result.log_z == pytest.approx(logsumexp(joint), abs=10 * tolerance)
    for (scope, _), belief in zip(model.factors, result.factor_beliefs, strict=True):
        np.testing.assert_allclose(belief[0], oracles.marginal(joint, scope), atol=tolerance)
    assert joint[tuple(best.states)] == pytest.approx(joint.max(), abs=1e-9)
    assert best.log_value == pytest.approx(joint.max(), abs=1e-9)


def forests(seed, count):
    random = np.random.default_rng(seed)
    for flavour in FLAVOURS:
        for number in range(count):
            yield oracles.random_forest(random, flavour, binary=number % 3 == 1)


@pytest.mark.parametrize("shards", [1, 2, 7])
@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.slow
def test_forests_on_threads(schedule, shards, scatter):
    scatter(shards)
    for model in forests([shards, len(schedule)], 12):
        assert_exact(model, schedule=schedule, tolerance=1e-7)


@pytest.mark.parametrize("shards", [1, 2, 7])
@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.slow
def test_forests_on_ray(schedule, shards):
    for model in forests([shards, len(schedule), 1], 2):
        assert_exact(model, 2e-5, schedule=schedule, shards=shards)


@pytest.mark.parametrize("shards", [1, 3])
def test_forests_in_the_arithmetic_of_large_models(shards, scatter, as_large):
    scatter(shards)
    for model in forests(shards, 12):
        assert_exact(model, 2e-5)


@pytest.mark.slow
def test_forests_with_damping_set_by_hand(scatter):
    scatter(2)
    for model in forests(5, 6):
        assert_exact(model, 1e-4, damping=0.5)


def equality_chain(random, length, states, structured):
    """Strong unaries that cancel overall, so every one of them decides the answer."""
    unaries = np.log(10) * random.integers(-30, 1, (length // 2, states))
    opposed = np.log(1e-30) - unaries + 0.1 * random.normal(size=unaries.shape)
    unaries = np.concatenate((unaries, opposed))
    graph = distbp.FactorGraph()
    x = random.permutation(graph.add_variables(len(unaries), states))
    graph.add_unary(x, distbp.LogTable(unaries))
    equality = distbp.Potts(np.inf) if structured else distbp.Table(np.eye(states))
    graph.add_factors(distbp.grid_edges(x), equality)
    return graph, unaries.sum(axis=0)


@pytest.mark.parametrize("shards", [None, *slow(1, 2, 7)])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_equality_chains_with_tiny_unaries(schedule, shards):
    random = np.random.default_rng(0)
    for length, states, structured in ((6, 2, False), (80, 2, True), (60, 3, False)):
        graph, totals = equality_chain(random, length, states, structured)
        options = {"method": "loopy", "schedule": schedule, "shards": shards}
        result, best = distbp.marginals(graph, **options), distbp.map_assignment(graph, **options)
        assert result.report.converged
        expected = np.tile(np.exp(totals - logsumexp(totals)), (length, 1))
        np.testing.assert_allclose(result.beliefs[:], expected, atol=1e-5)
        assert result.log_z == pytest.approx(logsumexp(totals), abs=1e-5)
        assert best.log_value == pytest.approx(totals.max(), abs=1e-8)


@pytest.mark.slow
def test_a_long_shuffled_chain_takes_a_few_sweeps():
    graph, totals = equality_chain(np.random.default_rng(1), 200_000, 2, True)
    result = distbp.marginals(graph, method="loopy")
    assert result.report.converged
    assert result.report.iterations < 10
    assert result.log_z == pytest.approx(logsumexp(totals), rel=1e-10)


def test_hard_evidence_reaches_the_far_end_as_an_exact_zero():
    graph = distbp.FactorGraph()
    x = graph.add_variables(500, 3)
    graph.add_factors(distbp.grid_edges(x), distbp.Table(np.eye(3)))
    result = distbp.marginals(graph, {250: 1}, method="loopy")
    assert (result.beliefs[x] == [0, 1, 0]).all()


@pytest.mark.parametrize("states", [2, 3, 4, 5, 8, 9, 16, 17, 33, 100, 1000])
@pytest.mark.parametrize("potential", ["table", "zeros", 1.5, -1.5, 900.0, -900.0])
@pytest.mark.slow
def test_every_state_count(states, potential):
    random = np.random.default_rng(states)
    length = max(4, 12_000 // states**2 * 8 + 4) if states < 100 else 12
    unaries = 2 * random.normal(size=(min(length, 6000), states))
    if isinstance(potential, str):
        table = oracles.log_table(random, (states, states), potential)
        np.fill_diagonal(table, 0.0)
        given = distbp.LogTable(table)
    else:
        table, given = -potential * (1 - np.eye(states)), distbp.Potts(potential)
    graph = distbp.FactorGraph()
    x = graph.add_variables(len(unaries), states)
    graph.add_unary(x, distbp.LogTable(unaries))
    graph.add_factors(distbp.grid_edges(x), given)
    beliefs, log_z = oracles.chain_marginals(unaries, table)
    result = distbp.marginals(graph, method="loopy")
    np.testing.assert_allclose(result.beliefs[x], beliefs, atol=1e-5)
    np.testing.assert_allclose(result.beliefs[x].sum(axis=1), 1, atol=1e-12)
    assert result.log_z == pytest.approx(log_z, rel=1e-6)
    best = unaries[0]
    for unary in unaries[1:]:
        best = (best[:, None] + table).max(axis=0) + unary
    assert distbp.map_assignment(graph, method="loopy").log_value == pytest.approx(best.max())


@pytest.mark.parametrize("states", [2, 3])
@pytest.mark.slow
def test_a_hub_with_100_000_neighbours(states):
    random = np.random.default_rng(2)
    half = random.normal(size=(100_000 // states, states))
    leaves = np.concatenate([np.roll(half, shift, axis=1) for shift in range(states)])
    leaves = leaves[np.argsort(leaves.argmax(axis=1), kind="stable")]  # the lead changes hands
    table = -1.0 + np.eye(states)
    graph = distbp.FactorGraph()
    hub, x = graph.add_variables(1, states), graph.add_variables(len(leaves), states)
    prior = np.arange(1.0, states + 1)
    graph.add_unary(hub, distbp.Table(prior))
    graph.add_unary(x, distbp.LogTable(leaves))
    graph.add_factors(np.stack((x, np.zeros_like(x)), axis=1), distbp.LogTable(table))
    result = distbp.marginals(graph, method="loopy")
    totals = np.log(prior) + logsumexp(leaves[:, :, None] + table, axis=1).sum(axis=0)
    assert result.report.converged
    np.testing.assert_allclose(result.beliefs[0], prior / prior.sum(), atol=1e-6)
    assert result.log_z == pytest.approx(logsumexp(totals), rel=1e-10)


@pytest.mark.parametrize("shards", [1, 2, 7])
@pytest.mark.slow
def test_ties_on_a_large_tree_do_not_break_its_constraints(shards, scatter):
    scatter(shards)
    random = np.random.default_rng(3)
    graph = distbp.FactorGraph()
    x = random.permutation(graph.add_variables(3001))
    parents = random.integers(np.arange(1, 3001, 2))
    odd = np.indices((2, 2, 2)).sum(axis=0) % 2
    graph.add_factors(np.stack((x[1::2], x[parents], x[2::2]), axis=1), distbp.Table(odd))
    assert distbp.map_assignment(graph, method="loopy").log_value == 0


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.slow
def test_hubs_past_the_range_of_a_double_stay_in_probabilities(shards, scatter, monkeypatch):
    scatter(shards)
    random, graph = np.random.default_rng(0), distbp.FactorGraph()
    hubs, leaves = graph.add_variables(3, 5), graph.add_variables((3, 800), 3)
    graph.add_unary(leaves, distbp.LogTable(random.normal(size=(3, 800, 3))))
    for hub, own in zip(hubs, leaves, strict=True):
        tables = 0.05 * random.normal(size=(800, 5, 3)) + [0, 3, 0]
        graph.add_factors(np.column_stack((np.full(800, hub), own)), distbp.LogTable(tables))
    graph.add_factors([hubs], distbp.LogTable(random.normal(size=(5, 5, 5))))
    chosen, choose = [], arithmetic.choose
    monkeypatch.setattr(arithmetic, "choose", lambda *a: chosen.append(choose(*a)) or chosen[-1])
    for evidence in (None, {0: 2, 7: 1}):
        found = distbp.marginals(graph, evidence, method="loopy", tolerance=1e-10)
        exact = distbp.marginals(graph, evidence, method="exact")
        np.testing.assert_allclose(found.beliefs[:], exact.beliefs[:], atol=1e-9)
        assert found.log_z == pytest.approx(exact.log_z, abs=1e-7)
    assert chosen[0].algebra.hubs and not chosen[0].algebra.logarithmic
