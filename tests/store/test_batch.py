import csv
import json

import numpy as np
import pyarrow.parquet as pq
import pytest

import distbp
from distbp.vision.scenes import scene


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

    status, facts, rows = run()
    assert (status, facts["converged"], facts["failed"]) == (2, 4, 1)
    assert [float(row["log_z"]) for row in rows[:2]] == pytest.approx(np.log([4, 5]))
    assert "bad.uai:1: expected a number" in rows[2]["error"]
    assert pq.read_table(rows[1]["output"])["probabilities"][0].as_py() == pytest.approx([0.4, 0.6])
    paths[2].write_text(paths[0].read_text())
    paths[0].write_text("MARKOV 1 2 1 1 0 2 1 9")
    status, facts, rows = run()
    assert (status, [row["skipped"] for row in rows]) == (
        0,
        ["false", "true", "false", "true", "true"],
    )
    assert float(rows[0]["log_z"]) == pytest.approx(np.log(10))
    (tmp_path / "out/left.png.npy").unlink()
    (tmp_path / "out/city.g2o.parquet").write_bytes(b"")
    assert [row["skipped"] for row in run()[2]] == ["true"] * 3 + ["false"] * 2


def test_a_model_folder_is_an_input(tmp_path):
    with distbp.store.ModelWriter(tmp_path / "model") as writer:
        writer.add_variables(2, 3)
    for skipped in (False, True):
        (row,) = distbp.batch.run([tmp_path / "model"], tmp_path / "out").to_pylist()
        assert (row["log_z"], row["skipped"]) == (pytest.approx(np.log(9)), skipped)
