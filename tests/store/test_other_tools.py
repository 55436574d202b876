"""Model folders from Spark, Polars, DuckDB and pandas, and result folders for them."""

import json
import tracemalloc

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import distbp

TABLES = np.random.default_rng(0).uniform(0.1, 1, (2, 2, 3))
UNARY = [[0.0, 0.5], [0.1, 0.2, 0.3], [1.0, 0.0]]
VARIABLES = pa.table(
    {"variable": [0, 1, 2], "states": [2, 3, 2], "log_unary": UNARY, "name": ["a/b", "7", None]}
).append_column("labels", [[["no", "yes"], None, ["off", "on"]]])
PAIRS = pa.table(
    {"scope": [[0, 1], [2, 1]], "parameters": TABLES.reshape(2, 6).tolist(), "day": [1, None]}
)
LOG_Z = np.log(np.einsum("ab,cb,a,b,c", *TABLES, *map(np.exp, UNARY)))


def describe(folder, **changes):
    group = {"folder": "pairs", "kind": "Table", "arity": 2, "shape": [2, 3], "factors": 2}
    fields = {"format": "distbp-model", "format_version": 1, "variables": 3, "groups": [group]}
    (folder / "model.json").write_text(json.dumps(fields | changes))
    return folder


def spark(table, folder, keys):
    name = "part-{i}-c000.snappy.parquet"
    pq.write_to_dataset(table, folder, partition_cols=keys, basename_template=name)
    for file in list(folder.rglob("*.parquet")):
        file.with_name(f".{file.name}.crc").write_bytes(b"crc")
    (folder / "_SUCCESS").touch()
    (folder / "_temporary/0").mkdir(parents=True)
    pq.write_table(table, folder / "_temporary/0/part-0.parquet")


def polars(table, folder, keys):
    pl.from_arrow(table).write_parquet(folder, partition_by=keys)


def polars_ipc(table, folder, _):
    folder.mkdir()
    pl.from_arrow(table).write_ipc(folder / "table.arrow")


def duck(table, folder, keys):
    duckdb.sql(
        f"COPY (FROM \"table\") TO '{folder}' (FORMAT parquet, PARTITION_BY ({','.join(keys)}))"
    )


def pandas(table, folder, keys):
    table.to_pandas().astype({keys[0]: "category"}).to_parquet(
        folder, partition_cols=keys[1:] or keys
    )


def written(folder, write):
    folder.mkdir(exist_ok=True)
    write(VARIABLES, folder / "variables", ["states", "name"])
    write(PAIRS, folder / "pairs", ["day"])
    return describe(folder)


WRITERS = pytest.mark.parametrize("write", [spark, polars, polars_ipc, duck, pandas])


@WRITERS
def test_partitioned_tables_are_read(tmp_path, write):
    graph = distbp.read(written(tmp_path, write))
    assert distbp.marginals(graph).log_z == pytest.approx(LOG_Z)
    assert [*map(graph.name, range(3))] == ["a/b", "7", None]


@pytest.mark.slow
@WRITERS
def test_from_their_model_to_a_result_that_they_open(tmp_path, write):
    store = distbp.store.partition(written(tmp_path / "model", write), 3, tmp_path / "store")
    out = tmp_path / "out"
    assert distbp.marginals(store, out=out).log_z == pytest.approx(LOG_Z)
    for names in (
        pl.read_parquet(out)["variable"],
        pl.scan_parquet(out).collect()["variable"],
        pl.read_parquet(out / "*.parquet")["variable"],
        duckdb.read_parquet(str(out)).df()["variable"],
        duckdb.read_parquet(f"{out}/*.parquet").df()["variable"],
        pd.read_parquet(out)["variable"],
        pq.read_table(out)["variable"].to_pylist(),
    ):
        assert sorted(names) == ["2", "7", "a/b"]


def with_parameters(folder, column):
    for name, table in (
        ("variables", VARIABLES),
        ("pairs", PAIRS.set_column(1, "parameters", column)),
    ):
        (folder / name).mkdir(exist_ok=True)
        pq.write_table(table, folder / name / "000000_0")
    return describe(folder)


@pytest.mark.parametrize(
    "column",
    [
        lambda tables: pa.array(tables.tolist()),
        lambda tables: pl.Series(tables).to_arrow(),
        pa.FixedShapeTensorArray.from_numpy_ndarray,
    ],
)
def test_tables_as_nested_lists_or_tensors(tmp_path, column):
    graph = distbp.read(with_parameters(tmp_path, column(TABLES)))
    assert distbp.marginals(graph).log_z == pytest.approx(LOG_Z)
    with pytest.raises(distbp.InputError, match="parameters needs lists"):
        distbp.read(with_parameters(tmp_path, column(TABLES.transpose(0, 2, 1).copy())))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("states=__HIVE_DEFAULT_PARTITION__", "states has nulls"),
        ("states=two", "states does not hold"),
        ("states=3.5", "states does not hold"),
        ("backup", "column=value"),
    ],
)
def test_a_wrong_subfolder_is_named(tmp_path, name, message):
    (written(tmp_path, spark) / "variables/states=3").rename(tmp_path / "variables" / name)
    with pytest.raises(distbp.InputError, match=f"{name}.*{message}"):
        distbp.read(tmp_path)


def test_a_huge_declared_count_takes_no_memory(tmp_path):
    describe(written(tmp_path, spark), variables=2**32 - 2)
    tracemalloc.start()
    with pytest.raises(distbp.InputError, match="has 3 rows"):
        distbp.read(tmp_path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1e8


@pytest.mark.slow
def test_a_constant_of_zero_is_kept(tmp_path):
    model = describe(written(tmp_path / "model", spark), log_constant="-inf")
    for given, name in ((model, "folder"), (distbp.read(model), "graph")):
        assert distbp.store.partition(given, 2, tmp_path / name).fields["log_constant"] == "-inf"
