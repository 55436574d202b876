"""An estimate depends on the measurements of its own component, and on nothing else."""

import pickle

import numpy as np
import pytest

import distbp
from distbp import slam


def loop(seed, count=30, noise=0.25):
    """(pairs, poses, information) of a ring with chords. Its noise takes many steps."""
    random = np.random.default_rng(seed)
    angles = np.arange(count) * 2 * np.pi / count
    places = 5 * np.exp(1j * angles)
    first = np.append(np.arange(count), random.integers(count, size=6))
    second = (first + np.append(np.ones(count, int), random.integers(2, 9, 6))) % count
    seen = (places[second] - places[first]) * np.exp(-1j * angles[first])
    steps = np.column_stack((seen.real, seen.imag, angles[second] - angles[first]))
    steps += noise * random.normal(size=steps.shape)
    return np.column_stack((first, second)), steps, np.diag([30.0, 3, 1])


def graph_of(*groups):
    graph = slam.PoseGraph(2)
    for group in groups:
        graph.add_edges(*group)
    return graph


def shape(poses):
    """The poses as seen from the first, which no gauge changes."""
    back = np.exp(-1j * poses[0, 2])
    return np.array([(poses[:, :2] - poses[0, :2]) @ [1, 1j], np.exp(1j * poses[:, 2])]) * back


def read_only_copy(value):
    """As a Ray task receives it."""
    buffers = []
    data = pickle.dumps(value, 5, buffer_callback=buffers.append)
    return pickle.loads(data, buffers=[bytes(buffer.raw()) for buffer in buffers])


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("other", ["costly", "exact", "far", "free"])
def test_a_separate_component_changes_nothing(seed, other):
    alone = slam.optimize(graph_of(loop(seed)))
    pairs, steps, information = loop(9, noise=0.0 if other == "exact" else 1e-4)
    information = information * (np.diag([1, 0, 0]) if other == "free" else 1e17)
    graph = graph_of((pairs - 100, steps, information), loop(seed))
    graph.add_poses([-100], [1e9 * (other == "far"), 0, 0])
    result = slam.optimize(graph)
    assert result.report.converged
    np.testing.assert_allclose(result.poses[30:], alone.poses, atol=1e-9)


@pytest.mark.parametrize("seed", range(4))
def test_renaming_and_reordering_change_nothing(seed):
    (pairs, steps, information), random = loop(seed, noise=0.1), np.random.default_rng(seed)
    names, order = random.integers(-(2**62), 2**62, 30), random.permutation(len(pairs))
    first = slam.optimize(graph_of((pairs, steps, information)), tolerance=1e-13)
    second = slam.optimize(
        graph_of((names[pairs[order]], steps[order], information)), tolerance=1e-13
    )
    renamed = second.poses[np.searchsorted(second.ids, names)]
    np.testing.assert_allclose(shape(renamed), shape(first.poses), atol=1e-5)


@pytest.mark.slow
def test_graphs_and_estimates_survive_pickling(tmp_path):
    graph = graph_of(loop(0))
    graph.add_position_fixes([3], [1, 2], np.eye(2))
    graph.add_observations([[1, 50], [2, 50]], [1, 1], np.eye(2))
    result = slam.optimize(graph, progress=lambda _: None)
    np.testing.assert_array_equal(slam.optimize(read_only_copy(graph)).poses, result.poses)
    copy = read_only_copy(result)
    assert copy.summary() == result.summary()
    np.testing.assert_array_equal(copy.covariances(), result.covariances())
    slam.write(copy, tmp_path / "a.g2o")
    assert slam.optimize(slam.read(tmp_path / "a.g2o")).cost == pytest.approx(result.cost, 1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_a_resumed_run_is_no_worse(seed, tmp_path):
    graph = graph_of(loop(seed))
    costs = [slam.optimize(graph, checkpoint=tmp_path, max_iterations=n).cost for n in (1, 2, 200)]
    assert costs == sorted(costs, reverse=True)
    assert costs[-1] == pytest.approx(slam.optimize(graph).cost, rel=1e-4)


def test_options_are_honoured_or_refused(command, tmp_path):
    graph = graph_of(loop(0))
    refused = {"method": "loopy", "damping": 0.5, "schedule": "priority", "loss_scale": 2, "tol": 1}
    for name, value in refused.items():
        with pytest.raises(distbp.InputError, match=name):
            slam.optimize(graph, **{name: value})
    with pytest.raises(distbp.MemoryLimitError):
        slam.optimize(graph, memory_limit=100)
    assert slam.optimize(graph, method="exact", memory_limit=1e6).report.converged
    slam.write(graph, tmp_path / "a.g2o")
    assert command("slam", tmp_path / "a.g2o", "--memory-limit", "100")[0] == 2


@pytest.mark.slow
def test_shards_agree_on_components_pins_and_what_is_undetermined():
    pairs, steps, information = loop(1)
    graph = graph_of(
        loop(0), (pairs + 100, steps, information), ([0, 50], [1, 0, 0], np.diag([1, 1, 0]))
    )
    graph.add_position_fixes([103, 120], [[0, 1], [0, 3]], np.diag([0, 4]))
    one, many = slam.optimize(graph), slam.optimize(graph, shards=5)
    assert (many.anchors.tolist(), many.undetermined.tolist()) == ([0, 100], [50])
    np.testing.assert_allclose(many.poses, one.poses, atol=1e-5)
