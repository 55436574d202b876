"""A new method takes one module and one line in the registry."""

import json

import numpy as np
import pytest

import distbp
from distbp.methods import registry
from tests.methods.toy import MeanField
from tests.runtime.faults import kill_an_actor


@pytest.fixture(autouse=True)
def register(monkeypatch):
    monkeypatch.setattr(registry, "METHODS", [*registry.METHODS, MeanField])


@pytest.fixture(scope="module")
def graph():
    return distbp.generate.grid((20, 20), coupling=0.4)


def assert_mean_field(graph, beliefs):
    spins, (a, b) = beliefs[:, 1] - beliefs[:, 0], graph.groups[0].scopes.T
    pulls = np.bincount(a, spins[b], 400) + np.bincount(b, spins[a], 400)
    fields = np.diff(graph.log_unary.reshape(-1, 2))[:, 0] + 0.4 * pulls
    np.testing.assert_allclose(spins, np.tanh(fields / 2), atol=1e-4)


def test_it_gets_limits_and_checkpoints(graph, tmp_path):
    whole = distbp.marginals(graph, method="toy")
    assert_mean_field(graph, whole.beliefs[:])
    first = distbp.marginals(graph, method="toy", max_iterations=9, checkpoint=tmp_path)
    second = distbp.marginals(graph, method="toy", checkpoint=tmp_path)
    assert (first.report.reason, second.report.reason) == ("iteration limit", "converged")
    assert second.report.iterations == whole.report.iterations - 9
    with pytest.raises(distbp.InputError, match="damping"):
        distbp.marginals(graph, method="toy", damping=0.5)
    with pytest.raises(distbp.InputError, match="task"):
        distbp.map_assignment(graph, method="toy")


def test_it_gets_the_command(graph, tmp_path, command):
    with distbp.store.ModelWriter(tmp_path / "model") as writer:
        writer.add_graph(graph)
    status, out, _ = command("solve", tmp_path / "model", "--method", "toy", "--json")
    assert (status, json.loads(out)["method"]) == (0, "toy")


@pytest.mark.slow
@pytest.mark.parametrize("stored", [False, True])
def test_it_gets_ray_stores_and_recovery(graph, stored, tmp_path):
    distbp.shutdown()  # no spare actors of other tests
    model = distbp.store.partition(graph, 3, tmp_path / "store") if stored else graph
    result = distbp.marginals(model, method="toy", shards=3, progress=kill_an_actor())
    assert (result.report.converged, result.report.restarts) == (True, 1)
    assert_mean_field(graph, result.beliefs[:])


def test_auto_takes_the_most_accurate_method_that_fits_the_limits():
    graph = distbp.generate.grid((17, 17))
    for options, method in (
        ({}, "exact"),
        ({"memory_limit": 1e5}, "loopy"),
        ({"time_limit": 1e-3}, "loopy"),
    ):
        assert distbp.marginals(graph, **options).report.method == method
    assert distbp.map_assignment(graph, memory_limit=1e5).report.method == "trws"
    assert distbp.map_assignment(graph, time_limit=1e-9).report.method == "trws"
    with pytest.raises(distbp.InputError, match=r"trws.*damping"):
        distbp.map_assignment(graph, memory_limit=1e5, damping=0.5)
