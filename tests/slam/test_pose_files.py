"""Other programs' files, and the user's ids."""

import json
import lzma

import numpy as np
import pandas as pd
import pytest

import distbp
from distbp import slam

ROOT = np.array([[10, 0, 0], [0, 20, 0], [0, 0, 30.0]])
KEY = (ord("x") << 56) + 1


@pytest.fixture
def read(tmp_path):
    def read(text, dialect=None):
        (tmp_path / "a.txt").write_text(text)
        return slam.read(tmp_path / "a.txt", dialect=dialect)

    return read


@pytest.mark.parametrize(
    ("text", "dialect"),
    [
        ("EDGE_SE2 0 1 1 0 0 100 0 0 400 0 900", "g2o"),
        ("EDGE_SE2 0 1 1 0 0 100 0 400 900 0 0", "toro"),
        ("EDGE2 0 1 1 0 0 100 0 400 900 0 0", "toro"),
        ("EDGE2 0 1 1 0 0 10 0 0 20 0 30", "isam"),
        ("ODOMETRY 0 1 1 0 0 10 0 0 20 0 30", "isam"),
        (f"ODOMETRY 0 1 1 0 0 0.01 0 0 0.0025 0 {1 / 900}", "victoria"),
    ],
)
def test_the_content_decides_the_dialect(read, text, dialect):
    for graph in (read(text), read(text, dialect)):
        np.testing.assert_allclose(graph.edges[0].information[0], ROOT.T @ ROOT)
        assert slam.optimize(graph).summary()["dialect"] == dialect


@pytest.mark.parametrize(
    ("text", "dialect", "first_row"),
    [
        ("ODOMETRY 0 1 1 0 0 2 0 0 2 0 2", "victoria", [0.5, 0, 0]),
        ("EDGE2 0 1 1 0 0 9 1 8 7 2 3", "isam", [81, 9, 72]),
        ("EDGE2 0 1 1 0 0 9 1 8 7 2 3", "toro", [9, 1, 2]),
        ("VERTEX2 0 0 0 0\nEDGE2 0 1 1 0 0 4 0 0 4 0 9", "g2o", [4, 0, 0]),
    ],
)
def test_an_ambiguous_file_needs_its_dialect(read, text, dialect, first_row):
    with pytest.raises(distbp.InputError, match=r"a.txt:\d: .*--dialect"):
        read(text)
    np.testing.assert_allclose(read(text, dialect).edges[0].information[0, 0], first_row)


def test_the_edges_of_gtsams_w20000_are_read_row_by_row(read):
    graph = read("EDGE2 0 1 1 0 0 3.16228 0 0 3.16228 0 5")
    np.testing.assert_allclose(graph.edges[0].information[0], np.diag([10, 10, 25]), rtol=1e-5)


def test_clipping_hides_no_misread_file(read):
    with pytest.raises(distbp.InputError, match=r":1: 1 of the 1 .*negative eigenvalue.*--dialect"):
        read("EDGE2 0 1 1 0 0 3.16228 0 0 3.16228 0 5", "toro")
    with pytest.raises(distbp.InputError, match=r":1: .*row by row"):
        read("EDGE_SE2 0 1 1 0 0 1 9 9 1 9 1")


@pytest.mark.parametrize(
    ("name", "cost"),
    [("manhattanOlson3500", 3266.42), ("sphere400", 1266.18), ("cityTrees10000", 4334.46)],
)
@pytest.mark.slow
def test_isam_files_reach_their_least_costs(data, tmp_path, name, cost):
    result = slam.optimize(slam.read(data / "slam" / "isam" / f"{name}.txt.gz"))
    assert (result.report.converged, result.summary()["dialect"]) == (True, "isam")
    assert result.cost == pytest.approx(cost, rel=1e-5)


def test_a_landmark_may_share_its_id_with_a_pose(read, tmp_path):
    graph = read("EDGE2 0 1 1 0 0 10 0 0 20 0 30\nLANDMARK 1 1 0 2 5 0 5\nLANDMARK 0 7 3 3 5 0 5")
    slam.write(graph, tmp_path / "a.g2o")
    slam.write(slam.optimize(slam.read(tmp_path / "a.g2o")), tmp_path / "b.g2o")
    result = slam.optimize(slam.read(tmp_path / "b.g2o"))
    assert (result.ids.tolist(), result.landmark_ids.tolist()) == ([0, 1], [1, 7])
    np.testing.assert_allclose(result.landmarks, [[1, 2], [3, 3]], atol=1e-12)
    with pytest.raises(distbp.InputError, match="both a pose and a landmark"):
        slam.optimize(read("VERTEX_XY 1 0 0\nEDGE_SE2 0 1 1 0 0"))
    graph.fix([1])
    with pytest.raises(distbp.InputError, match="both a pose and a landmark"):
        slam.optimize(graph)


@pytest.mark.slow
def test_sensor_data_offsets_and_missing_information(command, tmp_path):
    text = b"""# M\xfcnchen
    PARAMS_SE2OFFSET 3 0.5 0 1.5707963267948966
    VERTEX_SE2 0 0 0 0
    ROBOTLASER1 0 -1.57 3.14 0.01 80 0.1 0 2 1.5 1.6 0 0 0 0 0 0 0 0 0 0 0 0 1e9 host 1e9
    VERTEX_TAG door 0 0 0 0 0 0 1e9 host 1e9
    EDGE_SE2 0 1 1 0 0
    EDGE_SE2 0 1 4 0 0 2 0 0 1 0 1
    EDGE_SE2_POINTXY_OFFSET 1 5 3 2 0 1 0 1
    """
    (tmp_path / "a.g2o.xz").write_bytes(lzma.compress(text))
    fields = json.loads(
        command("slam", tmp_path / "a.g2o.xz", "--json", "--out", tmp_path / "b.csv")[1]
    )
    assert (fields["skipped_lines"], fields["missing_information"]) == (2, 1)
    found = pd.read_csv(tmp_path / "b.csv")[["x", "y"]]
    np.testing.assert_allclose(found, [[0, 0], [3, 0], [3.5, 2]], atol=1e-9)


@pytest.mark.parametrize(
    "head", ["EDGE_SE3_PRIORXYZ 4", "EDGE_SE3_XYZ_PRIOR 4", "EDGE_SE3_XYZ_PRIOR 4 0"]
)
@pytest.mark.slow
def test_position_priors_in_space(read, head):
    identity = "1 0 0 1 0 1"
    result = slam.optimize(
        read(
            f"{head} 1 2 3 {identity}\nEDGE_SE3_TRACKXYZ 4 9 0 2 0 0 {identity}\n"
            f"EDGE_POINTXYZ_PRIOR 9 1 4 3 {identity}"
        )
    )
    np.testing.assert_allclose([result.poses[0, :3], *result.landmarks], [[1, 2, 3], [1, 4, 3]])


def test_only_an_observation_may_use_a_sensor_offset(read):
    with pytest.raises(distbp.InputError, match=":2: only the identity"):
        read("PARAMS_SE2OFFSET 1 1 0 0\nEDGE_SE2_OFFSET 0 1 1 1 1 0 0")


def chain(ids):
    graph = slam.PoseGraph(2)
    graph.add_edges(pd.DataFrame({"i": ids[:-1], "j": ids[1:]}), [1, 0, 0], np.eye(3))
    return graph


@pytest.mark.parametrize("ids", [[KEY, KEY + 1, KEY + 2], [-(2**63), 2**53 + 1, 2**63 - 1]])
def test_wide_ids_pass_through_every_format(command, tmp_path, ids):
    slam.write(chain(ids), tmp_path / "a.g2o")
    for name in ("b.csv", "b.parquet", "b.g2o"):
        printed = command("slam", tmp_path / "a.g2o", "--json", "--out", tmp_path / name)[1]
        assert json.loads(printed)["anchors"] == ids[:1]
    assert pd.read_csv(tmp_path / "b.csv")["id"].tolist() == ids
    assert pd.read_parquet(tmp_path / "b.parquet")["id"].tolist() == ids
    assert slam.optimize(slam.read(tmp_path / "b.g2o")).ids.tolist() == ids


def test_tum_times_differ_as_floats(tmp_path):
    stamps = [1_700_000_000 * 10**9, 1_700_000_001 * 10**9]
    for ids, times in (([KEY, KEY + 1, KEY + 5], [1, 2, 6]), (stamps, stamps)):
        slam.write(slam.optimize(chain(ids)), tmp_path / "a.tum")
        assert np.loadtxt(tmp_path / "a.tum")[:, 0].tolist() == times
    with pytest.raises(distbp.InputError, match=r"write \.csv"):
        slam.write(slam.optimize(chain([KEY, KEY + 1, KEY + (1 << 56)])), tmp_path / "b.tum")
    assert not (tmp_path / "b.tum").exists()


def test_gaps_rounded_ids_and_shuffled_columns_are_refused():
    graph, table = slam.PoseGraph(2), pd.DataFrame({"id": [5, 6], "x": 0.0, "y": 1.0, "a": 2.0})
    for ids, guesses, message in (
        (pd.Series([KEY, None], dtype="Int64"), np.zeros(3), "missing"),
        (table.id, np.ma.masked_equal(table[["x", "y", "a"]].to_numpy(), 1), "missing"),
        (table.id * 1.0, np.zeros(3), "integers"),
        (pd.Series([2**63], dtype="uint64"), np.zeros(3), "below"),
        (table.id, table[["x", "y", "a"]][::-1], "different orders"),
    ):
        with pytest.raises(distbp.InputError, match=message):
            graph.add_poses(ids, guesses)
