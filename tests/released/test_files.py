"""Files that a release wrote open whole, and give the values that it gave. See write.py."""

import json
import logging
import shutil
from pathlib import Path

import numpy as np
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest

import distbp
from tests.released import write

FILES = Path(__file__).with_name("files")
VALUES = json.loads((FILES / "values.json").read_text())


@pytest.fixture(autouse=True)
def copy_of_the_files(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FILES, tmp_path / "files"))


def assert_same_values(found, expected):
    assert found.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], atol=1e-12, err_msg=name)


def assert_same_table(found, expected, tolerance):
    assert found.schema.equals(expected.schema)
    for name in expected.column_names:
        for new, old in zip(found[name].to_pylist(), expected[name].to_pylist(), strict=True):
            assert new == (pytest.approx(old, abs=tolerance) if name == "probabilities" else old)


def test_a_model_folder_keeps_its_names_labels_and_potentials():
    graph = distbp.read("model")
    assert {group.kind.__name__ for group in graph.groups} >= {
        "LogTable",
        "Potts",
        "TruncatedLinear",
        "TruncatedQuadratic",
        "Parity",
    }
    assert_same_values(write.model_values(graph), VALUES["model"])


@pytest.mark.parametrize("task", ["marginals", "map"])
def test_result_files_have_the_same_columns_values_and_summary(task):
    write.write_results("-today")
    old, new = pq.read_table(f"{task}.parquet"), pq.read_table(f"{task}-today.parquet")
    assert_same_table(new, old, 1e-12)
    before, now = (json.loads(table.schema.metadata[b"distbp"]) for table in (old, new))
    assert before.keys() <= now.keys()
    for key in before.keys() & {"format_version", "log_z", "log_value", "exact", "converged"}:
        assert now[key] == pytest.approx(before[key])


def test_learned_files():
    assert_same_values(write.learned_values(), VALUES["learned"])


@pytest.mark.slow
def test_a_store_gives_the_result_folder_that_it_gave():
    new = distbp.marginals(distbp.read("store"), write.EVIDENCE, out="today", deterministic=True)
    old = pyarrow.dataset.dataset("result").to_table().sort_by("variable")
    assert len(old) == 144
    assert_same_table(new.dataset().to_table().sort_by("variable"), old, 2e-5)
    before = json.loads(Path("result/_distbp.json").read_text())
    now = json.loads(pq.read_schema("today/_distbp.parquet").metadata[b"distbp"])
    assert before.keys() - {"format"} <= now.keys()
    assert now["log_z"] == pytest.approx(before["log_z"], rel=1e-6)
    with pytest.raises(distbp.InputError, match="empty"):  # it is known as a finished result
        distbp.marginals(distbp.read("store"), out="result")


@pytest.mark.slow
def test_a_resumed_run_replaces_an_unconverged_result_folder():
    summary, checkpoint = Path("result/_distbp.json"), Path("checkpoints/store").resolve()
    # Such a summary names its checkpoints by their absolute path, which no stored file can have.
    unconverged = {"converged": False, "checkpoint": str(checkpoint)}
    summary.write_text(json.dumps(json.loads(summary.read_text()) | unconverged))
    options = {"out": "result", "checkpoint": checkpoint, "deterministic": True}
    result = distbp.marginals(distbp.read("store"), write.EVIDENCE, **options)
    assert result.report.converged and result.dataset().count_rows() == 144
    assert not summary.exists()


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=() if n == "marginals" else pytest.mark.slow) for n in write.SOLVES],
)
def test_checkpoints_resume(name, caplog):
    afresh, _ = write.SOLVES[name]()
    with caplog.at_level(logging.INFO, "distbp"):
        resumed, answer = write.SOLVES[name](checkpoint=f"checkpoints/{name}")
    assert "resuming from" in caplog.text and "torn" not in caplog.text
    assert resumed.converged and resumed.iterations < afresh.iterations
    np.testing.assert_allclose(answer, VALUES[name], rtol=1e-6, atol=2e-5)
