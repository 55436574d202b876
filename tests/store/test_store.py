"""Stores against the same models in memory."""

import json
import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import distbp
import partitioner
from distbp import store
from partitioner import streaming
from tests import oracles


def test_a_mixed_model_gives_the_same_answers_from_a_store(tmp_path):
    random = np.random.default_rng(0)
    graph = oracles.random_loopy(random, 80, [1, 2, 3, 5], [1, 2, 3]).graph()
    graph.add_variables(2, names=["a", "b"], labels=["off", "on"])
    graph.add_factors([[0, 80], [81, 3]], distbp.TruncatedLinear([0.2, -0.1]))
    graph.log_constant = 2.5
    made = store.partition(graph, 5, tmp_path / "s")
    for evidence in (None, {"a": "on", 7: 0, "b": [1, 3]}, ([80, 81], [0, 1])):
        ours, expected = (distbp.marginals(g, evidence, method="loopy") for g in (made, graph))
        np.testing.assert_allclose(ours.beliefs[:], expected.beliefs[:], atol=1e-5)
        assert ours.log_z == pytest.approx(expected.log_z, abs=1e-4)
    assert ours.report.cut == made.cut
    best = distbp.map_assignment(distbp.read(tmp_path / "s"), {"a": "on"})
    assert (best.states["a"], best.log_value) == (1, pytest.approx(graph.log_value(best.states)))
    for evidence, message in (
        ({"c": 0}, "does not have"),
        ({"a": "dim"}, "no state"),
        ({"a": [0, 0]}, "'a'"),
    ):
        with pytest.raises(distbp.InputError, match=message):
            distbp.marginals(made, evidence)


def test_the_commands_from_a_generated_folder_to_a_dataset(command, tmp_path):
    model, shards, out = (tmp_path / name for name in ("model", "<b>store", "out"))
    assert command("generate", "grid", "60x50", "--states", 3, "--out", model)[0] == 0
    assert command("partition", model, "--shards", 4, "--out", shards)[0] == 0
    graph = distbp.generate.grid((60, 50), 3)
    np.testing.assert_array_equal(distbp.read(model).log_unary, graph.log_unary)
    words = ("--observe", "5=2", "--json", "--report", tmp_path / "run.html")
    status, printed, _ = command("solve", shards, "--out", out, *words)
    expected, table = distbp.marginals(graph, {5: 2}), pq.read_table(out).sort_by("variable")
    assert (status, json.loads(printed)["log_z"]) == (0, pytest.approx(expected.log_z))
    np.testing.assert_allclose(table["probabilities"].to_pylist(), expected.beliefs[:], atol=1e-5)
    page = (tmp_path / "run.html").read_text()
    assert ("<polyline" in page, "<b>" in page, "http" in page) == (True, False, False)
    assert "not empty" in command("solve", shards, "--out", out)[2]
    facts = json.loads(
        command("solve", shards, "--task=map", "--out", tmp_path / "map", "--json")[1]
    )
    states = pq.read_table(tmp_path / "map").sort_by("variable")["state"].to_pylist()
    assert (facts["method"], facts["log_value"]) == ("trws", pytest.approx(graph.log_value(states)))
    assert facts["bound"] >= distbp.map_assignment(graph).log_value


def foreign(folder, scopes):
    """A model as another tool would write it."""
    for name, columns in (
        ("variables", {"variable": [2, 0, 1], "states": [2, 2, 2]}),
        ("pairs", {"scope": scopes}),
    ):
        (folder / name).mkdir(parents=True)
        pq.write_table(pa.table(columns), folder / name / "x.parquet", row_group_size=2)
    group = {
        "folder": "pairs",
        "kind": "Table",
        "arity": 2,
        "shape": [2, 2],
        "shared": [1, 2, 3, 0],
    }
    facts = {"format": "distbp-model", "format_version": 1, "variables": 3, "groups": [group]}
    (folder / "model.json").write_text(json.dumps(facts))
    return folder


def test_parquet_from_another_tool(tmp_path):
    good = foreign(tmp_path / "good", [[0, 1], [1, 2]])
    for model in (distbp.read(good), store.partition(good, 7, tmp_path / "s")):
        assert distbp.marginals(model).log_z == pytest.approx(np.log(4 * 3 + 2 * 3))
    with pytest.raises(distbp.InputError, match=r"x.parquet: scope 1: there is no variable 3"):
        store.partition(foreign(tmp_path / "bad", [[0, 1], [1, 3]]), 2, tmp_path / "t")
    assert not (tmp_path / "t").exists()


def test_a_shuffled_stream_is_cut_nearly_as_well_as_in_memory(monkeypatch):
    from scipy import sparse

    monkeypatch.setattr(streaming, "COARSE", 15_000)
    random = np.random.default_rng(0)
    edges = random.permutation(
        distbp.grid_edges(random.permutation(250_000).reshape(500, 500))
    ).astype(np.uint32)
    parts = streaming.partition_stream(
        250_000, lambda: [(p, 1) for p in np.array_split(edges, 9)], 8
    )
    whole = partitioner.partition(
        sparse.coo_array((np.ones(len(edges)), edges.T), (250_000,) * 2), 8
    )
    assert (parts[edges[:, 0]] != parts[edges[:, 1]]).sum() <= 1.5 * whole.cut
    assert np.bincount(parts).max() <= 1.06 * 250_000 / 8


def test_a_path_that_only_the_driver_sees_is_refused(tmp_path):
    graph, descriptor = distbp.generate.grid((5, 5)), os.open(tmp_path, os.O_RDONLY)
    store.partition(graph, 2, tmp_path / "s")
    private = f"/proc/self/fd/{descriptor}"  # another process has something else under this name
    for work in (
        lambda: distbp.marginals(distbp.read(f"{private}/s")),
        lambda: distbp.marginals(distbp.read(tmp_path / "s"), out=f"{private}/out"),
        lambda: store.partition(graph, 2, f"{private}/t"),
    ):
        with pytest.raises(distbp.InputError, match="some node cannot see"):
            work()
    os.close(descriptor)
