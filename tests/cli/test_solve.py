import csv
import json
import os

import numpy as np
import pyarrow.parquet as pq
import pytest

import distbp
from distbp.methods import registry
from distbp.methods.exact.method import Exact

PAIR = "MARKOV 2 2 3 1 2 0 1 6 1 2 3 4 5 5"  # Z = 20


@pytest.fixture
def pair(tmp_path):
    (tmp_path / "pair.uai").write_text(PAIR)
    return tmp_path / "pair.uai"


def test_every_output_format(command, pair, tmp_path):
    for ending in ("parquet", "csv", "MAR", "PR"):
        status, out, _ = command("solve", pair, "--out", tmp_path / f"out.{ending}", "--json")
        assert status == 0
    fields = json.loads(out)
    assert fields["log_z"] == pytest.approx(np.log(20))
    assert {"method", "exact", "converged", "residual", "shards", "seconds"} <= set(fields)
    expected = [0.3, 0.7, 0.25, 0.35, 0.4]
    table = pq.read_table(tmp_path / "out.parquet").to_pydict()
    assert table["variable"] == [0, 1]
    assert np.concatenate(table["probabilities"]) == pytest.approx(expected)
    rows = csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
    assert [float(row["probability"]) for row in rows] == pytest.approx(expected)
    word, *numbers = (tmp_path / "out.MAR").read_text().split()
    assert word == "MAR"
    assert np.array(numbers, float) == pytest.approx([2, 2, 0.3, 0.7, 3, 0.25, 0.35, 0.4])
    assert float((tmp_path / "out.PR").read_text().split()[1]) == pytest.approx(np.log10(20))


def test_map_with_an_observation(command, pair, tmp_path):
    words = ("solve", pair, "--task", "map", "--observe", "0=0")
    status, out, _ = command(*words, "--out", tmp_path / "x.MAP", "--json")
    assert (status, json.loads(out)["log_value"]) == (0, pytest.approx(np.log(3)))
    assert (tmp_path / "x.MAP").read_text().split() == ["MAP", "2", "0", "2"]


def test_not_converging_exits_with_3_and_still_writes(command, tmp_path):
    model, out = tmp_path / "g.uai.gz", tmp_path / "g.parquet"
    assert command("generate", "grid", "8x8", "--out", model)[0] == 0
    status, _, errors = command(
        "solve", model, "--method=loopy", "--max-iterations=1", "--out", out
    )
    assert (status, "not converged" in errors) == (3, True)
    assert pq.read_table(out).num_rows == 64


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--observe", "9=0"], "no variable '9'"),
        (["--observe", "1=3"], "0 to 2"),
        (["--observe", "1=0", "--observe", "1=1"], "variable 1"),
        (["--evidence", "absent.evid"], "absent.evid: No such file"),
        (["--out", "x.MAP"], "must end in"),
        (["--out", "absent/x.csv"], "does not exist"),
        (["--tolerance", "-1"], "positive"),
    ],
)
def test_bad_input_exits_with_2(command, pair, words, message):
    status, out, errors = command("solve", pair, *words)
    assert (status, out) == (2, "")
    assert message in errors


def test_a_failed_write_keeps_the_earlier_file(command, pair, tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    (tmp_path / "x.csv").write_text("earlier")
    monkeypatch.setattr(os, "fsync", full)
    status, _, errors = command("solve", pair, "--out", tmp_path / "x.csv")
    assert (status, "No space left" in errors) == (1, True)
    assert (tmp_path / "x.csv").read_text() == "earlier"
    assert len(os.listdir(tmp_path)) == 2


def test_names_stay_text_in_a_spreadsheet(tmp_path):
    graph = distbp.FactorGraph()
    graph.add_variables(1, names=["=1+1"], labels=['a,"b"', "@c"])
    distbp.write_result(distbp.marginals(graph), tmp_path / "x.csv")
    rows = list(csv.reader((tmp_path / "x.csv").read_text().splitlines()))
    assert rows[1:] == [["'=1+1", "0", 'a,"b"', "0.5"], ["'=1+1", "1", "'@c", "0.5"]]


def test_a_method_that_joins_the_registry_can_be_named(command, pair, monkeypatch):
    class Mine(Exact):
        name = "mine"

    assert command("solve", pair, "--method", "mine")[0] == 2
    monkeypatch.setattr(registry, "METHODS", [*registry.METHODS, Mine])
    assert "mine" in command("solve", "--help")[1]
    status, out, _ = command("solve", pair, "--method", "mine", "--json")
    assert (status, json.loads(out)["log_z"]) == (0, pytest.approx(np.log(20)))


def test_generate_and_info(command, tmp_path):
    model = tmp_path / "r.uai"
    command("generate", "random", 90, "--states=3-5", "--arity=3", "--degree=2", "--out", model)
    fields = json.loads(command("info", model, "--json")[1])
    assert (fields["variables"], fields["factors_by_arity"]) == (90, {"1": 90, "3": 60})
    assert (fields["fewest_states"], fields["most_states"]) == (3, 5)
