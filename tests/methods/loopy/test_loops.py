"""Graphs with loops, against a plain NumPy belief propagation."""

import numpy as np
import pytest

import distbp
from distbp.options import SCHEDULES
from tests import oracles
from tests.tiers import slow

KINDS = [([2], [2]), ([1, 2, 3, 7], [2]), ([2, 3], [1, 2, 3, 4]), ([16], [2])]


def loopy(graph, evidence=None, **options):
    return distbp.marginals(graph, evidence, method="loopy", **options)


def frustrated(side, strength, seed=0):
    random = np.random.default_rng(seed)
    graph = distbp.generate.grid((side, side), coupling=0.0, field=0.3)
    edges = distbp.grid_edges(np.arange(side * side).reshape(side, side))
    graph.add_factors(edges, distbp.Potts(strength * random.normal(size=len(edges))))
    return graph


@pytest.mark.parametrize(("counts", "arities"), KINDS)
def test_weak_coupling_matches_plain_bp(counts, arities, scatter, as_large):
    model = oracles.random_loopy(np.random.default_rng(len(counts)), 60, counts, arities)
    beliefs, log_z = oracles.plain_bp(model)
    graph = model.graph()
    results = [loopy(graph, shards=3)]
    for shards, schedule in zip((1, 2, 7, 2, 1, 1), 2 * SCHEDULES, strict=True):
        scatter(shards)
        results.append(loopy(graph, schedule=schedule))
    for result in results:
        assert result.report.converged
        assert not result.report.exact
        np.testing.assert_allclose(result.beliefs[:], beliefs, atol=1e-4)
        assert result.log_z == pytest.approx(log_z, abs=1e-3)


@pytest.mark.slow
def test_a_large_grid_has_one_fixed_point_wherever_it_runs():
    graph = distbp.generate.grid((400, 300))
    reference = loopy(graph, workers=1, tolerance=1e-10)
    for options in ({}, {"shards": 2}, {"shards": 16}, {"shards": 3, "schedule": "priority"}):
        result = loopy(graph, **options)
        assert result.report.residual <= 1e-5
        np.testing.assert_allclose(result.beliefs[:], reference.beliefs[:], atol=2e-5)
        assert result.log_z == pytest.approx(reference.log_z, rel=1e-6)


@pytest.mark.parametrize("shards", [None, *slow(5)])
@pytest.mark.slow
def test_deterministic_runs_repeat_bit_for_bit(shards):
    graph = frustrated(300, 1.0)
    options = {"shards": shards, "deterministic": True, "max_iterations": 30}
    first, *others = (loopy(graph, workers=workers, **options) for workers in (2, 2, 1))
    for other in others:
        assert other.beliefs.values.tobytes() == first.beliefs.values.tobytes()
        assert other.log_z == first.log_z


@pytest.mark.slow
def test_damping_rises_only_when_the_run_oscillates():
    graph = distbp.generate.grid((1, 12), coupling=0.0, field=0.2)
    graph.add_factors(np.transpose(np.triu_indices(12, 1)), distbp.Potts(-0.4))
    assert not loopy(graph, schedule="synchronous", damping=0.0).report.converged
    report = loopy(graph, schedule="synchronous").report
    assert report.converged
    assert report.damping > 0
    slow = loopy(distbp.generate.grid((200, 200), coupling=0.69, field=0.02)).report
    assert (slow.converged, slow.damping) == (True, 0)


def test_damping_does_not_shrink_the_residual():
    report = loopy(frustrated(10, 1.0), damping=0.999999, max_iterations=20).report
    assert (report.converged, report.reason) == (False, "iteration limit")
    assert report.residual > 0.1


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({}, "stalled"),
        ({"max_iterations": 3}, "iteration limit"),
        ({"time_limit": 1e-9}, "time limit"),
    ],
)
@pytest.mark.parametrize("shards", [None, *slow(2)])
def test_a_run_that_gives_up_says_so(options, reason, shards):
    result = loopy(frustrated(12, 8.0), shards=shards, **options)
    assert (result.report.converged, result.report.reason) == (False, reason)
    assert result.report.residual > 1e-5
    assert np.isfinite(result.beliefs.values).all()


@pytest.mark.parametrize("states", [2, 3])
@pytest.mark.parametrize("shards", [None, *slow(3)])
@pytest.mark.slow
def test_a_warm_start_reaches_the_same_answer_with_less_work(states, shards):
    graph = distbp.generate.grid((150, 150), states)
    with distbp.Solver(graph, method="loopy", shards=shards) as solver:
        solver.marginals({5: 0})
        graph.set_unary([77], distbp.LogTable(np.arange(states)))
        warm = solver.marginals({9: 1})
    cold = loopy(graph, {9: 1})
    np.testing.assert_allclose(warm.beliefs[:], cold.beliefs[:], atol=2e-5)
    assert warm.report.updates < cold.report.updates / 2


def test_withdrawn_evidence_leaves_no_trace_in_a_loop_of_constraints():
    graph = distbp.FactorGraph()
    graph.add_variables(3)
    graph.add_factors([[0, 1], [1, 2], [2, 0]], distbp.Table([[1, 1], [0, 1]]))
    with distbp.Solver(graph, method="loopy") as solver:
        solver.marginals({0: 1})
        assert solver.marginals({0: 0}).beliefs[1].tolist() == [1, 0]


@pytest.mark.parametrize("shards", [None, *slow(2)])
def test_a_contradiction_names_a_variable(shards):
    graph = distbp.FactorGraph()
    graph.add_variables(3, names=["rain", "wet", "mud"])
    graph.add_factors([[0, 1], [1, 2]], distbp.Potts(np.inf))
    with pytest.raises(distbp.ContradictionError, match=r"rain|wet|mud"):
        loopy(graph, {"rain": 0, "mud": 1}, shards=shards)


@pytest.mark.parametrize("shards", [None, *slow(4)])
@pytest.mark.parametrize("variables", [0, 1, 3])
def test_graphs_without_factors(variables, shards):
    graph = distbp.FactorGraph()
    graph.add_variables(variables, 3)
    assert loopy(graph, shards=shards).log_z == pytest.approx(variables * np.log(3))
    assert distbp.map_assignment(graph, method="loopy", shards=shards).log_value == 0


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.slow
def test_rounding_does_not_keep_a_random_graph_awake(workers):
    report = loopy(distbp.generate.random_graph(50_000, states=(3, 7)), workers=workers).report
    assert (report.converged, report.damping) == (True, 0)
    assert report.iterations < 60
