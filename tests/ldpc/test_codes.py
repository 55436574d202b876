import csv
import json

import numpy as np
import pytest
from scipy import sparse

import distbp
from distbp import ldpc
from distbp.ldpc import encoder, simulation

HAMMING = np.array([[1, 1, 0, 1, 1, 0, 0], [1, 0, 1, 1, 0, 1, 0], [0, 1, 1, 1, 0, 0, 1]])
WORDS = np.indices([2] * 7).reshape(7, -1).T
ALIST = "3 2\n2 2\n# degrees\n1 2 1\n2 2\n1 0\n1 2\n2 0\n1 2\n2 3\n"


@pytest.mark.parametrize("schedule", ["layered", "flooding"])
@pytest.mark.parametrize("rule", ["sum-product", "min-sum"])
def test_one_check_gives_the_exact_posteriors(rule, schedule):
    random = np.random.default_rng(0)
    llr, syndromes = 3 * random.normal(size=(40, 7)), random.integers(2, size=(40, 1))
    llr[:, 0] = 0
    found = ldpc.Code(np.ones((1, 7))).decode(
        llr,
        rule,
        1,
        schedule=schedule,
        normalisation=1 if rule == "min-sum" else None,
        syndrome=syndromes,
    )
    scores = np.where(WORDS.sum(axis=1) % 2 == syndromes, -llr @ WORDS.T, -np.inf)
    total = np.logaddexp.reduce if rule == "sum-product" else np.max
    expected = [
        total(scores[:, bit == 0], axis=1) - total(scores[:, bit == 1], axis=1) for bit in WORDS.T
    ]
    np.testing.assert_allclose(found.posterior, np.transpose(expected), atol=2e-5)


@pytest.mark.parametrize("in_order", [2**26, -1])
@pytest.mark.parametrize("seed", range(6))
def test_encoding_spans_the_code_of_any_matrix(seed, in_order, monkeypatch):
    monkeypatch.setattr(encoder, "_IN_ORDER", in_order)
    matrix = (np.random.default_rng(seed).random((4, 7)) < 0.5).astype(int)
    matrix = np.vstack((matrix, matrix[0] ^ matrix[1], np.zeros(7, int)))  # rank-deficient
    code = ldpc.Code(matrix)
    messages = WORDS[: 2**code.k, 7 - code.k :]
    words = code.encode(messages)
    assert sorted(words.tolist()) == WORDS[~(WORDS @ matrix.T % 2).any(axis=1)].tolist()
    assert (words[:, code.information] == messages).all()


@pytest.mark.parametrize("rule", ["sum-product", "min-sum"])
def test_erasures_and_infinite_ratios(rule):
    code = ldpc.Code(HAMMING, punctured=[6])
    word = code.encode([1, 0, 1, 1])
    llr = np.where(word, -np.inf, np.inf)[:6]
    llr[1] = 0
    found = code.decode(llr, rule)
    assert (found.bits.tolist(), found.success) == (word.tolist(), True)
    assert not code.decode(np.zeros(7), rule).success
    clash = code.decode([-np.inf, *[np.inf] * 6], rule, 2000)
    assert (clash.success, clash.iterations, np.isnan(clash.posterior).any()) == (
        False,
        2000,
        False,
    )


def regular(bits, random):
    """Three ones in a column and six in a row, less those that coincide."""
    places = (random.permutation(3 * bits) // 6, np.arange(3 * bits) // 3)
    return sparse.csr_array((np.ones(3 * bits, bool), places))


def pivot_columns(matrix):
    """By plain elimination, from the last column to the first."""
    rest, pivots = matrix.astype(bool), []
    for column in reversed(range(matrix.shape[1])):
        if len(rows := np.flatnonzero(rest[:, column])):
            rest[rows] ^= rest[rows[0]].copy()
            pivots.append(column)
    return pivots


@pytest.mark.parametrize("in_order", [2**26, -1])
@pytest.mark.parametrize("seed", range(8))
@pytest.mark.slow
def test_encoding_with_many_spare_checks(seed, in_order, monkeypatch):
    monkeypatch.setattr(encoder, "_IN_ORDER", in_order)
    random = np.random.default_rng(seed)
    matrix = (
        regular(900, random).toarray() if seed % 2 else random.random((150, 100 + 46 * seed)) < 0.1
    )
    matrix = np.vstack((matrix[:40] ^ matrix[40:80], matrix, matrix[:3]))
    code, pivots = ldpc.Code(matrix), pivot_columns(matrix)
    assert code.k == code.n - len(pivots)
    if in_order > 0:
        assert code.information.tolist() == np.delete(np.arange(code.n), pivots).tolist()
    messages = random.integers(2, size=(70, code.k))
    words = code.encode(messages)
    assert not (words @ matrix.T.astype(int) % 2).any()
    assert (words[:, code.information] == messages).all()


@pytest.mark.slow
def test_long_codes_encode_wherever_their_parity_bits_stand():
    random, checks = np.random.default_rng(0), 20_000
    stairs = sparse.eye_array(checks) + sparse.eye_array(checks, k=-1)
    matrix = sparse.hstack((stairs, regular(2 * checks, random)), "csr")
    code = ldpc.Code(sparse.vstack((matrix, matrix[[5]])))
    assert code.k == 2 * checks
    assert not code.syndrome(code.encode(random.integers(2, size=(3, code.k)))).any()
    assert ldpc.Code.quasi_cyclic(np.eye(1000, 2000, dtype=int) - 1, 128).n == 256_000
    with pytest.raises(distbp.InputError, match="too large to encode"):
        ldpc.Code.quasi_cyclic([[0, 1], [0, 1]], 50_000).encode([0])


@pytest.mark.parametrize("rule", ["sum-product", "min-sum"])
@pytest.mark.parametrize("size", [np.int8(127), np.int16(32767), 1e30])
def test_large_ratios_are_still_corrected(rule, size):
    random = np.random.default_rng(0)
    code = ldpc.Code(regular(900, random))
    words = code.encode(random.integers(2, size=(30, code.k)))
    llr = np.where(words ^ (random.random(words.shape) < 0.005), -size, size)
    found = code.decode(llr, rule)
    assert found.success.all()
    assert (found.bits == words).all()
    assert ldpc.Code([[1, 1]]).decode([np.inf, -size], rule).bits.tolist() == [0, 0]


def test_an_interrupt_keeps_the_finished_levels(command, tmp_path, monkeypatch):
    def batch(code, channel, level, *_):
        if level > 1:
            raise KeyboardInterrupt
        return np.array([1000, 100, 100])

    monkeypatch.setattr(simulation, "_batch", batch)
    (tmp_path / "a.alist").write_text(ALIST)
    status, printed, _ = command("ldpc", tmp_path / "a.alist", 0, 1, 2, "--json")
    assert (status, [point["level"] for point in json.loads(printed)["points"]]) == (1, [0, 1])


def test_progress_counts_the_levels():
    code, seen = ldpc.Code([[1, 1, 0], [0, 1, 1]]), []
    points = ldpc.simulate(code, [0.1, 0.2], "bsc", max_frames=100, progress=seen.append)
    assert [(now.done, now.total) for now in seen] == [(1, 2), (2, 2)]
    assert [point.level for point in points] == [0.1, 0.2]


@pytest.mark.slow
def test_files_and_the_command(command, tmp_path):
    path = tmp_path / "repeat.alist"
    path.write_text(ALIST)
    assert ldpc.read(path).matrix.toarray().tolist() == [[1, 1, 0], [0, 1, 1]]
    words = ("ldpc", path, 0.2, "--channel=bsc", "--errors=3000", "--max-frames=50000", "--json")
    local, on_ray = (
        json.loads(command(*words, *more)[1])
        for more in (["--plot", tmp_path / "p.png"], ["--shards", 3])
    )
    assert local == on_ray
    assert local["points"][0]["fer"] == pytest.approx(3 * 0.2**2 * 0.8 + 0.2**3, abs=0.005)
    path.write_text(ALIST.replace("2 3\n", "1 3\n"))
    with pytest.raises(distbp.InputError, match="alist:7: each entry"):
        ldpc.read(path)
    (tmp_path / "a.qc").write_text("2 1 3\n1 0\n0 1")
    code = ldpc.read(tmp_path / "a.qc")
    assert (code.matrix.toarray()[0].tolist(), code.punctured.tolist()) == (
        [0, 1, 0, 1, 0, 0],
        [0, 1, 2],
    )


@pytest.mark.parametrize(
    "curve",
    [
        "AWGN_N576_K288_flooding_SPA_i100_WiMAX",
        "AWGN_N576_K288_hlayered_SPA_i100_WiMAX",
        "AWGN_N576_K288_hlayered_NMS_i100_WiMAX",
        "AWGN_N648_K540_hlayered_NMS_i10_Wi-Fi",
        "AWGN_N648_K540_hlayered_SPA_i10_Wi-Fi",
        "AWGN_N648_K540_hlayered_SPA_i20_Wi-Fi",
        "AWGN_N128_K64_hlayered_SPA_i50_CCSDS",
    ],
)
def test_published_curves(data, curve):
    folder = data / "discrete" / "ldpc"
    rows = csv.DictReader((folder / "curves.tsv").read_text().splitlines(), delimiter="\t")
    rows = [row for row in rows if row["curve"] == curve and float(row["fer"]) >= 1e-3]
    points = ldpc.simulate(
        ldpc.read(folder / "matrices" / rows[0]["matrix"]),
        [float(row["noise"]) for row in rows],
        rule="min-sum" if "NMS" in curve else "sum-product",
        schedule="flooding" if "flooding" in curve else "layered",
        normalisation=float(rows[0]["normalisation"] or 1) if "NMS" in curve else None,
        max_iterations=int(rows[0]["max_iterations"]),
    )
    for row, point in zip(rows, points, strict=True):
        deviation = (
            1 / int(row["frame_errors"]) + 1 / point.frame_errors
        ) ** 0.5  # of the log ratio
        assert abs(np.log(point.fer / float(row["fer"]))) <= 3.5 * deviation, (
            row["noise"],
            row["fer"],
            point,
        )
