"""A store as a source of shards: solvers, factor beliefs and polishing, against memory."""

import numpy as np
import pyarrow.parquet as pq
import pytest

import distbp
from distbp.store.source import StoreSource
from tests import oracles
from tests.runtime.faults import kill_an_actor

pytestmark = pytest.mark.slow
EVIDENCE = [None, {"a": "on", 7: 0, "b": [1, 3]}, ([60, 61], [0, 1])]


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """A graph with mixed state counts, unary groups, names and wide groups; and its store."""
    random = np.random.default_rng(1)
    graph = oracles.random_loopy(random, 60, [1, 2, 3, 5], [1, 2, 3], factors=0.8).graph()
    graph.add_variables(2, names=["a", "b"], labels=["off", "on"])
    graph.add_factors([[0, 60], [61, 3]], distbp.TruncatedLinear([0.2, -0.1]))
    graph.add_factors(np.arange(40).reshape(2, 20).T, distbp.Potts(0.3))
    graph.add_factors(np.arange(20, 60).reshape(20, 2), distbp.Potts(random.normal(0, 0.2, 20)))
    graph.add_factors([["a"], ["b"]], distbp.Table([1, 2]))
    graph.log_constant = 2.5
    return graph, distbp.store.partition(graph, 4, tmp_path_factory.mktemp("mixed") / "store")


def by_scope(result):
    """Return the sorted pairs (scope, belief without its padding) of all factors."""
    states, found = result.graph.states, []
    for group, joints in zip(result.graph.groups, result.factor_beliefs, strict=True):
        for scope, joint in zip(group.scopes.tolist(), joints, strict=True):
            found.append((scope, joint[tuple(map(slice, states[scope]))]))
    return in_order(found)


def in_order(pairs):
    return sorted(pairs, key=lambda pair: (pair[0], pair[1].round(3).tolist()))


def assert_same(found, expected):
    assert [scope for scope, _ in found] == [scope for scope, _ in expected]
    for (_, ours), (_, theirs) in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5, strict=True)


def written(folder):
    rows = pq.read_table(folder).to_pylist()
    return in_order((r["scope"], np.reshape(r["probabilities"], r["shape"])) for r in rows)


def test_factor_beliefs_are_those_in_memory(mixed, tmp_path):
    graph, store = mixed
    with distbp.Solver(store) as solver:
        for number, evidence in enumerate(EVIDENCE):
            expected = distbp.marginals(graph, evidence, method="loopy", factor_beliefs=True)
            result = solver.marginals(evidence, factor_beliefs=True)
            assert result.log_z == pytest.approx(expected.log_z, abs=1e-4)
            np.testing.assert_allclose(result.beliefs["b"], expected.beliefs["b"], atol=2e-5)
            assert_same(by_scope(result), by_scope(expected))
            solver.marginals(evidence, factor_beliefs=True, out=tmp_path / f"out{number}")
            assert_same(written(tmp_path / f"out{number}-factors"), by_scope(expected))
    states = np.zeros(graph.num_variables, int)
    assert result.graph.log_value(states) == pytest.approx(graph.log_value(states))


def test_only_short_parity_checks_get_beliefs(tmp_path):
    graph, random = distbp.FactorGraph(), np.random.default_rng(0)
    x = graph.add_variables(12)
    graph.add_unary(x, distbp.LogTable(random.normal(size=(12, 2))))
    for scopes, odd in (([[0, 1]], 1), ([[1, 2, 3]], 0), ([[3, 4, 5, 6]], 1), ([x[6:]], 0)):
        graph.add_factors(scopes, distbp.Parity(odd))
    store = distbp.store.partition(graph, 14, tmp_path / "store")  # some shards are empty
    expected = by_scope(distbp.marginals(graph, factor_beliefs=True))[:2]
    assert_same(by_scope(distbp.marginals(store, factor_beliefs=True)), expected)
    distbp.marginals(store, factor_beliefs=True, out=tmp_path / "out")
    assert_same(written(tmp_path / "out-factors"), expected)
    best = distbp.map_assignment(store)
    assert best.log_value == pytest.approx(distbp.map_assignment(graph).log_value)


def test_a_solver_starts_warm_and_forgets_old_evidence(tmp_path):
    graph = distbp.generate.grid((40, 40), coupling=0.3)
    store = distbp.store.partition(graph, 3, tmp_path / "store")
    with distbp.Solver(store, deterministic=True) as solver:
        cold = solver.marginals()
        for evidence in ({5: 1}, {900: 0}, None):
            result, expected = solver.marginals(evidence), distbp.marginals(graph, evidence)
            np.testing.assert_allclose(result.beliefs[:], expected.beliefs[:], atol=1e-4)
            assert result.report.iterations < cold.report.iterations / 2
        assert solver.marginals(warm=False).report.iterations == cold.report.iterations
        with pytest.raises(distbp.ContradictionError):
            solver.marginals({3: [0, 0]})
        assert solver.map_assignment({5: 1}).states[5] == 1
        assert solver.marginals().log_z == pytest.approx(cold.log_z)


def test_assignments_are_valued_rightly_under_changing_evidence(mixed):
    graph, store = mixed
    with distbp.Solver(store) as solver:
        for evidence in ({"a": "on"}, {"a": "off", 7: 0}, None):
            best, exact = solver.map_assignment(evidence), distbp.map_assignment(graph, evidence)
            assert best.log_value == pytest.approx(graph.log_value(best.states))
            assert exact.log_value - 0.1 < best.log_value < exact.log_value + 1e-9
            assert not evidence or best.states["a"] == (evidence["a"] == "on")


@pytest.mark.parametrize("method", ["loopy", "trws"])
def test_polishing_improves_an_assignment(tmp_path, method, monkeypatch):
    graph, random = distbp.FactorGraph(), np.random.default_rng(0)
    x = graph.add_variables((16, 16))
    graph.add_unary(x, distbp.LogTable(random.normal(0, 0.1, (16, 16, 2))))
    graph.add_factors(edges := distbp.grid_edges(x), distbp.Potts(random.normal(size=len(edges))))
    store, optimum = distbp.store.partition(graph, 4, tmp_path / "s"), distbp.map_assignment(graph)
    options = {"method": method, "max_iterations": 60, "deterministic": True}
    best = distbp.map_assignment(store, out=tmp_path / "out", **options)
    states = best.dataset().to_table().sort_by("variable")["state"].to_pylist()
    assert best.log_value == pytest.approx(graph.log_value(states))
    monkeypatch.setattr(StoreSource, "polish", lambda source, *_, **__: source._value)
    plain = distbp.map_assignment(store, **options)
    assert plain.log_value < best.log_value <= optimum.log_value + 1e-9
    assert best.log_value > 0.95 * optimum.log_value


def test_a_lost_actor_changes_no_answer(tmp_path):
    distbp.shutdown()  # no spare actors of other tests
    graph = distbp.generate.grid((200, 200), coupling=0.6, field=0.2)
    store, evidence = distbp.store.partition(graph, 4, tmp_path / "store"), {7: 1}
    options = {"factor_beliefs": True, "schedule": "synchronous"}
    result = distbp.marginals(store, evidence, progress=kill_an_actor(), **options)
    expected = distbp.marginals(graph, evidence, **options)
    assert result.report.restarts >= 1
    ours, theirs = (np.lexsort(r.graph.groups[0].scopes.T) for r in (result, expected))
    np.testing.assert_allclose(
        result.factor_beliefs[0][ours], expected.factor_beliefs[0][theirs], atol=1e-4
    )
    best = distbp.map_assignment(store, evidence, progress=kill_an_actor())
    assert (best.report.restarts, best.states[7]) == (1, 1)
    assert best.log_value == pytest.approx(graph.log_value(best.states))
    assert best.log_value == pytest.approx(distbp.map_assignment(graph, evidence).log_value, 1e-3)
