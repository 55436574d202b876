"""A solver follows changes to the factors' potentials."""

import numpy as np
import pytest

import distbp
from tests.tiers import slow


@pytest.mark.parametrize(
    "options", [{"method": "exact"}, {"method": "loopy"}, *slow({"method": "loopy", "shards": 3})]
)
@pytest.mark.parametrize("states", [2, 3])
def test_new_potentials_give_what_a_new_solver_gives(states, options):
    random, graph = np.random.default_rng(states), distbp.FactorGraph()
    x = graph.add_variables((6, 6), states)
    graph.add_unary(x, distbp.LogTable(random.normal(size=(6, 6, states))))
    edges = distbp.grid_edges(x)
    group = graph.add_factors(edges[:40], distbp.Potts(0.2))
    graph.add_factors(edges[40:], distbp.Potts(0.3))
    zeros = np.ones((states, states))
    zeros[0, 1] = 0
    tables = distbp.LogTable(0.3 * random.normal(size=(40, states, states)))
    with distbp.Solver(graph, tolerance=1e-10, **options) as solver:
        for potential in (
            distbp.Potts(0.1),
            distbp.Potts(0.4),
            tables,
            distbp.Table(zeros),
            tables,
        ):
            graph.set_factors(group, potential)
            found = solver.marginals(factor_beliefs=True)
            fresh = distbp.marginals(
                graph, factor_beliefs=True, tolerance=1e-10, method=options["method"]
            )
            assert found.log_z == pytest.approx(fresh.log_z, abs=1e-8)
            np.testing.assert_allclose(found.factor_beliefs[0], fresh.factor_beliefs[0], atol=1e-8)
            best = distbp.map_assignment(graph, method="exact").log_value
            assert options["method"] == "loopy" or solver.map_assignment().log_value == best


def test_a_small_change_starts_from_the_last_messages():
    graph = distbp.FactorGraph()
    x = graph.add_variables((30, 30), 3)
    graph.add_unary(x, distbp.LogTable(0.3 * np.random.default_rng(0).normal(size=(30, 30, 3))))
    group = graph.add_factors(distbp.grid_edges(x), distbp.Potts(0.68))
    with distbp.Solver(graph, method="loopy") as solver:
        cold = solver.marginals().report.updates
        graph.set_factors(group, distbp.Potts(0.6801))
        assert 0 < solver.marginals().report.updates < cold / 2
