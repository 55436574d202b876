"""A model from networkx keeps its nodes in a model folder and in a store."""

import json

import networkx as nx
import numpy as np
import pyarrow as pa
import pytest

import distbp

NODES = [
    [2, 0, 10, 1],
    [np.int64(3), np.int64(1), -2, 0.5],
    [1, "1", (0, 2), "x"],
    [(0, 1), (1, 0), (0, 0), (1, (2, 3))],
]


def chain(nodes):
    network = nx.path_graph(nodes)
    for number, node in enumerate(nodes):
        network.nodes[node]["unary"] = distbp.Table([1, 1 + number])
    return distbp.from_networkx(network, potential=distbp.Potts(0.7))


def saved(graph, folder):
    with distbp.store.ModelWriter(folder) as writer:
        writer.add_graph(graph)
    return folder


def assert_same_by_node(model, graph, nodes):
    for evidence in ({nodes[0]: 1}, ([nodes[1]], [0]), {nodes[2]: [1, 5], nodes[3]: 0}):
        found, expected = (distbp.marginals(m, evidence) for m in (model, graph))
        for node in nodes:
            np.testing.assert_allclose(found.beliefs[node], expected.beliefs[node], atol=1e-5)


@pytest.mark.parametrize("nodes", NODES)
def test_a_model_folder_keeps_the_nodes(tmp_path, nodes):
    loaded = distbp.read(saved(graph := chain(nodes), tmp_path))
    assert [*map(loaded.node, range(4))] == nodes
    assert_same_by_node(loaded, graph, nodes)


def test_a_position_is_refused_where_numbers_are_nodes(tmp_path):
    with distbp.store.ModelWriter(tmp_path) as writer:
        writer.add_graph(chain(NODES[0][:3]))
        writer.add_variables(1, unary=distbp.Table([1, 9]))
    beliefs = distbp.marginals(distbp.read(tmp_path)).beliefs
    assert beliefs[3] == pytest.approx([0.1, 0.9])
    with pytest.raises(distbp.InputError, match="1 is not a node"):
        beliefs[1]


@pytest.mark.parametrize("texts", [["1", "2", "{}", "4"], ["1", "2", "x", "4"], ["1"] * 4])
def test_wrong_nodes_are_refused(tmp_path, texts):
    (file,) = saved(chain(NODES[0]), tmp_path).glob("variables/*")
    table = pa.ipc.open_file(file.read_bytes()).read_all()
    table = table.drop_columns("node_json").append_column("node_json", [texts])
    with pa.ipc.new_file(file, table.schema) as writer:
        writer.write_table(table)
    with pytest.raises(distbp.InputError, match="node_json"):
        distbp.read(tmp_path)


@pytest.mark.parametrize("stored", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_command_observes_nodes_and_evidence_files_count_positions(command, tmp_path, stored):
    model = saved(graph := chain(NODES[0]), tmp_path / "model")
    if stored:
        distbp.store.partition(model, 2, model := tmp_path / "store")
    (tmp_path / "e.evid").write_text("1 2 0")
    words = ("--observe", "2=1", "--evidence", tmp_path / "e.evid", "--json")
    expected = distbp.marginals(graph, {2: 1, 10: 0}).log_z
    assert json.loads(command("solve", model, *words)[1])["log_z"] == pytest.approx(expected)


@pytest.mark.slow
@pytest.mark.parametrize("nodes", [NODES[0], NODES[3]])
def test_a_store_keeps_the_nodes(tmp_path, nodes):
    store = distbp.store.partition(graph := chain(nodes), 2, tmp_path)
    assert_same_by_node(store, graph, nodes)
    assert distbp.map_assignment(store, {nodes[2]: 0}).states[nodes[2]] == 0
    with pytest.raises(distbp.InputError, match="not a node"):
        distbp.marginals(store, {3 if nodes == NODES[0] else (3, 3): 0})
