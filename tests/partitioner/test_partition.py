import networkx as nx
import numpy as np
import pymetis
import pytest
from scipy import sparse

from partitioner import partition


def lattice(side):
    path = sparse.diags_array([1.0, 1.0], offsets=[-1, 1], shape=(side, side))
    return sparse.kronsum(path, path, format="csr")


def test_a_large_grid_is_cut_about_as_well_as_by_metis_alone():
    matrix = lattice(300)
    found = partition(matrix, 8)
    edges = sparse.triu(matrix).tocoo()
    assert found.cut == (found.parts[edges.row] != found.parts[edges.col]).sum()
    assert found.balance == pytest.approx(np.bincount(found.parts).max() * 8 / 300**2)
    assert found.balance <= 1.05
    rows = pymetis.CSRAdjacency(matrix.indptr.astype(np.int64), matrix.indices.astype(np.int64))
    assert found.cut <= 1.15 * pymetis.part_graph(8, rows).edge_cuts
    assert (partition(matrix, 8).parts == found.parts).all()


def test_direction_and_self_loops_are_ignored():
    matrix = lattice(20)
    directed = sparse.triu(matrix) + sparse.eye_array(400)
    assert (partition(directed, 4).parts == partition(matrix, 4).parts).all()


def test_networkx_graphs_and_weights():
    found = partition(nx.barbell_graph(20, 0), 2)
    assert (found.cut, found.balance) == (1, 1)
    ring = nx.cycle_graph(40)
    nx.set_edge_attributes(ring, 5.0, "weight")
    ring[7][8]["weight"] = ring[27][28]["weight"] = 0.25
    assert partition(ring, 2, weighted=True).cut == 0.5
    weights = np.where(np.arange(900) < 100, 20, 1)
    parts = partition(lattice(30), 4, vertex_weights=weights).parts
    assert np.bincount(parts, weights).max() <= 1.05 * weights.sum() / 4


@pytest.mark.parametrize("graph", [nx.empty_graph(50_000), nx.star_graph(50_000), nx.path_graph(7)])
def test_graphs_that_metis_mishandles_are_balanced(graph):
    assert partition(graph, 7).balance <= 1.05


def test_fewer_vertices_than_parts():
    assert len(partition(nx.Graph(), 3).parts) == 0
    assert len(set(partition(nx.path_graph(3), 9).parts)) == 3


@pytest.mark.parametrize(
    ("graph", "options", "message"),
    [
        (np.ones((2, 3)), {}, "square"),
        (-np.ones((2, 2)), {"weighted": True}, "negative"),
        (np.ones((2, 2)), {"vertex_weights": [1, np.nan]}, "finite"),
        (np.ones((2, 2)), {"seed": -1}, "seed"),
    ],
)
def test_bad_input_is_refused(graph, options, message):
    with pytest.raises(ValueError, match=message):
        partition(graph, 2, **options)
