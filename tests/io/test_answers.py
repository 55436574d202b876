import csv
import dataclasses
import json

import networkx
import pyarrow.parquet as pq
import pytest

import distbp
from tests.io.test_uai import CLEAN


def test_without_an_estimate_of_log_z(command, tmp_path, monkeypatch):
    (model := tmp_path / "m.uai").write_text(CLEAN)
    solved = distbp.marginals(distbp.read(model))
    result = dataclasses.replace(solved, log_z=None, log_z_reason="the messages ran away")
    monkeypatch.setattr(distbp, "marginals", lambda *_, **__: result)
    status, out, _ = command("solve", model, "--out", tmp_path / "a.MAR")
    assert (status, "ran away" in out, (tmp_path / "a.MAR").exists()) == (0, True, True)
    for words in (("--task", "logz"), ("--out", tmp_path / "a.PR")):
        status, out, error = command("solve", model, *words, "--json")
        assert (status, json.loads(out)["log_z"], "ran away" in error) == (3, None, True)
    with pytest.raises(distbp.InputError, match="ran away"):
        distbp.write_result(result, tmp_path / "a.PR")
    assert not (tmp_path / "a.PR").exists()


@pytest.mark.parametrize("nodes", [[1, 2, 3], [10, -1, 0], [(0, 1), (0, 0), "a"]])
def test_results_are_written_under_the_nodes(tmp_path, nodes):
    graph = distbp.from_networkx(networkx.path_graph(nodes), potential=distbp.Potts(1.0))
    for result in (distbp.marginals(graph), distbp.map_assignment(graph)):
        distbp.write_result(result, tmp_path / "a.parquet")
        distbp.write_result(result, tmp_path / "a.csv")
        with open(tmp_path / "a.csv") as file:
            rows = dict.fromkeys(row["variable"] for row in csv.DictReader(file))
        stored = pq.read_table(tmp_path / "a.parquet")["variable"].to_pylist()
        assert list(rows) == list(map(str, stored)) == list(map(str, nodes))
