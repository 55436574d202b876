import csv
import json
import lzma
import os
import subprocess
import sys

import numpy as np
import pyarrow.parquet as pq
import pytest

import distbp
from distbp.vision.scenes import scene

pytestmark = pytest.mark.slow


def test_a_bad_input_spoils_nothing_and_a_rerun_skips_what_is_unchanged(command, tmp_path):
    (tmp_path / "sub").mkdir()
    paths = [tmp_path / name for name in ("a.uai", "sub/a.uai", "bad.uai", "city.g2o")]
    for path, table in zip(paths, ("1 3", "2 3", "1 x"), strict=False):
        path.write_text(f"MARKOV 1 2 1 1 0 2 {table}")
    distbp.slam.write(distbp.slam.city(50)[0], paths[3])
    pair = [tmp_path / "left.png", tmp_path / "right.png"]
    for picture, path in zip(scene(40, 60, 8), pair, strict=False):
        distbp.vision.write_image(picture, path)

    def run():
        status, out, _ = command(
            "batch", *paths, "--pair", *pair, "--out", tmp_path / "out", "--json"
        )
        return (
            status,
            json.loads(out),
            list(csv.DictReader((tmp_path / "out/summary.csv").read_text().splitlines())),
        )

    status, fields, rows = run()
    assert (status, fields["converged"] + fields["stopped_improving"], fields["failed"]) == (
        2,
        4,
        1,
    )
    assert [float(row["log_z"]) for row in rows[:2]] == pytest.approx(np.log([4, 5]))
    assert "bad.uai:1: expected a number" in rows[2]["error"]
    assert pq.read_table(rows[1]["output"])["probabilities"][0].as_py() == pytest.approx([0.4, 0.6])
    paths[2].write_text(paths[0].read_text())
    paths[0].write_text("MARKOV 1 2 1 1 0 2 1 9")
    status, fields, rows = run()
    assert (status, [row["skipped"] for row in rows]) == (
        0,
        ["false", "true", "false", "true", "true"],
    )
    assert float(rows[0]["log_z"]) == pytest.approx(np.log(10))
    (tmp_path / "out/left.png.npy").unlink()
    (tmp_path / "out/city.g2o.parquet").write_bytes(b"")
    assert [row["skipped"] for row in run()[2]] == ["true"] * 3 + ["false"] * 2


def test_an_input_that_stopped_improving_is_finished(command, tmp_path):
    graph, random = distbp.FactorGraph(), np.random.default_rng(0)
    edges = distbp.grid_edges(graph.add_variables((8, 8), 3))
    graph.add_factors(edges, distbp.LogTable(random.normal(size=(len(edges), 3, 3))))
    distbp.write(graph, path := tmp_path / "glass.uai")
    seen, options = [], {"task": "map", "method": "trws"}
    table = distbp.batch.run([path], tmp_path / "out", progress=seen.append, **options)
    assert table["status"].to_pylist() == ["stopped improving"]
    assert seen == [distbp.Progress(done=1, total=1)]
    arguments = ("--task", "map", "--method", "trws", "--out", tmp_path / "again", "--json")
    status, out, _ = command("batch", path, *arguments)
    assert (status, json.loads(out)["stopped_improving"]) == (0, 1)


def test_a_model_folder_is_an_input(tmp_path):
    with distbp.store.ModelWriter(tmp_path / "model") as writer:
        writer.add_variables(2, 3)
    for skipped in (False, True):
        (row,) = distbp.batch.run([tmp_path / "model"], tmp_path / "out").to_pylist()
        assert (row["log_z"], row["skipped"]) == (pytest.approx(np.log(9)), skipped)


def first_probability(path):
    return pq.read_table(path)["probabilities"][0][0].as_py()


@pytest.mark.parametrize("first", [["mon"], ["mon", "tue"]])
def test_namesakes_keep_their_own_outputs_from_batch_to_batch(tmp_path, first):
    outputs = {}

    def write(day, table):
        (tmp_path / day).mkdir(exist_ok=True)
        (tmp_path / day / "m.uai").write_text(f"MARKOV 1 2 1 1 0 2 {table}")

    def run(*days):
        table = distbp.batch.run([tmp_path / day / "m.uai" for day in days], tmp_path / "out")
        for day, output in zip(days, table["output"].to_pylist(), strict=True):
            assert outputs.setdefault(day, output) == output
        return table["skipped"].to_pylist()

    write("mon", "1 3")
    write("tue", "1 3")
    run(*first)
    run("tue")
    assert run("mon", "tue") + run("mon") == [True] * 3
    write("mon", "1 4")
    run("mon")
    assert list(map(first_probability, outputs.values())) == pytest.approx([0.2, 0.25])


def test_a_change_behind_a_linked_folder_is_seen(tmp_path):
    (model := tmp_path / "model").mkdir()
    for weight in (1, 3):
        graph = distbp.FactorGraph()
        graph.add_unary(graph.add_variables(1), distbp.Table([weight, 1]))
        with distbp.store.ModelWriter(tmp_path / str(weight)) as writer:
            writer.add_graph(graph)
        for name in ("model.json", "variables"):
            (model / name).unlink(missing_ok=True)
            (model / name).symlink_to(tmp_path / str(weight if name == "variables" else 1) / name)
        output = distbp.batch.run([model], tmp_path / "out")["output"][0].as_py()
        assert first_probability(output) == pytest.approx(weight / (weight + 1))


def test_a_name_that_is_not_utf_8(tmp_path):
    paths = [tmp_path / os.fsdecode(name) for name in (b"caf\xe9.uai", b"missing\xe9.uai")]
    paths[0].write_text("MARKOV 1 2 1 1 0 2 1 3")
    main = "from distbp.cli import main; main()"
    words = [sys.executable, "-c", main, "batch", *paths, "--out", tmp_path / "out", "--json"]
    ended = subprocess.run(words, capture_output=True)
    assert (ended.returncode, b"Traceback" in ended.stderr) == (2, False)
    assert first_probability(tmp_path / "out" / "caf\\xe9.uai.parquet") == pytest.approx(0.25)
    assert "missing\\xe9" in (tmp_path / "out" / "summary.csv").read_text()


@pytest.mark.parametrize(
    ("name", "option"),
    [
        ("m.uai.xz", {"robust": True}),
        ("m.uai", {"dialect": "toro"}),
        ("m.uai", {"checkpoint_interval": 1}),
        ("m.bif", {"dialect": "pgmpy"}),
        ("g.g2o.bz2", {"task": "map"}),
        ("g.g2o", {"method": "loopy"}),
        ("g.g2o", {"damping": 0.5}),
    ],
)
def test_an_option_that_no_input_can_honour_is_refused(tmp_path, name, option):
    with pytest.raises(distbp.InputError, match=f"honour {next(iter(option))}"):
        distbp.batch.run([tmp_path / name], tmp_path / "out", **option)
    assert not (tmp_path / "out").exists()


def test_packed_inputs_take_the_options_that_fit_them(command, tmp_path):
    model, city, out = tmp_path / "m.uai.xz", tmp_path / "city.g2o.bz2", tmp_path / "out"
    # P(parent) = (0.3, 0.7), and the child changes slowest: P(child = 0) = 0.3 * 0.9 + 0.7 * 0.2.
    model.write_bytes(lzma.compress(b"BAYES 2 2 2 2 1 0 2 0 1 2 .3 .7 4 .9 .2 .1 .8"))
    distbp.slam.write(distbp.slam.city(50)[0], city)
    options = ("--dialect", "pgmpy", "--method", "loopy", "--robust")
    assert command("batch", model, city, *options, "--out", out)[0] == 0
    rows = csv.DictReader((out / "summary.csv").read_text().splitlines())
    assert [row["method"] for row in rows] == ["loopy", "gauss-newton"]
    words = ("--shards", 2, "--out", tmp_path / "store")
    assert command("partition", model, "--dialect", "pgmpy", *words)[0] == 0
    for child in (
        pq.read_table(out / "m.uai.xz.parquet")["probabilities"][1].as_py(),
        distbp.marginals(distbp.read(tmp_path / "store")).beliefs[1],
    ):
        assert child[0] == pytest.approx(0.41)
