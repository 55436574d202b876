import gzip

import numpy as np
import pytest
from scipy.special import logsumexp

import distbp
from tests import oracles

CLEAN = "MARKOV\n3\n2 3 1\n2\n1 0\n2 1 0\n\n2\n0.25 0.75\n6\n1 2\n3 0\n5e-1 6\n"


def read(tmp_path, text, name="model.uai"):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return distbp.read(tmp_path / name)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r").strip(),
        "\ufeff" + CLEAN.lower(),
        CLEAN.replace(" ", "\t \u00a0\u2003\u3000"),
        CLEAN.replace("\n", "#note\n").replace("e-1", "e\u20131"),
        CLEAN.replace(" ", ","),
        CLEAN.replace(" ", "; "),
        CLEAN.replace("\n", " "),
        "# modèle, 1,5\n\n" + CLEAN.replace("\n", "  // note\n\n"),
    ],
)
def test_the_last_variable_changes_fastest_however_the_file_is_saved(tmp_path, text):
    graph = read(tmp_path, text)
    values = [[np.exp(graph.log_value([a, b, 0])) for a in range(2)] for b in range(3)]
    np.testing.assert_allclose(values, [[0.25, 1.5], [0.75, 0], [0.125, 4.5]])


def test_gzip_and_logarithms(tmp_path):
    graph = read(tmp_path, gzip.compress(b"MARKOV 1 2 2 1 0 0 2 -900 -inf 1 2.5"), "m.LG.GZ")
    assert [graph.log_value([state]) for state in range(2)] == [-897.5, -np.inf]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("MARKOV", "MARKUP", ":1: expected the header"),
        ("\n3\n", "\n1000000000000\n", ":2: the file is too short"),
        ("2 3 1", "2 0 1", ":3: a variable has 1 to"),
        ("2 1 0", "2 1 3", ":6: factor 1: there is no variable 3"),
        ("2 1 0", "2 1 1", ":6: factor 1: the scope repeats"),
        ("\n6\n", "\n5\n", ":10: factor 1: .* 6 entries"),
        ("3 0", "3 x", ":12: expected a number, found 'x'"),
        ("3 0", "3 25%", ":12: expected a number, found '25%'"),
        ("3 0", "3 1.#INF", ":12: expected a number, found '1.#'"),
        ("3 0", "3 -1", ":12: a potential must be"),
        ("3 0", "3 nan", ":12: a potential must be"),
        ("0.25 0.75", "0,25 0,75", ":9: .*decimal comma"),
        ("5e-1 6", "5e-1", ":13: factor 1: the file ends"),
        ("5e-1 6", "5e-1 6\n7", ":14: found 7 after"),
    ],
)
def test_errors_name_the_file_and_the_line(tmp_path, old, new, message):
    with pytest.raises(distbp.InputError, match="model.uai" + message):
        read(tmp_path, CLEAN.replace(old, new))


@pytest.mark.parametrize("ending", [".uai", ".LG", ".uai.gz"])
def test_written_models_read_back(tmp_path, ending):
    random = np.random.default_rng(0)
    for flavour in ("plain", "zeros", "plain"):
        model = oracles.random_forest(random, flavour)
        graph = model.graph()
        graph.log_constant = 1.5
        distbp.write(graph, tmp_path / f"m{ending}")
        copy, joint = distbp.read(tmp_path / f"m{ending}"), model.joint()
        for states in random.integers(joint.shape, size=(30, joint.ndim)):
            assert copy.log_value(states) == pytest.approx(joint[tuple(states)] + 1.5)
    assert distbp.marginals(copy).log_z == pytest.approx(logsumexp(joint) + 1.5)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("2 0 1\n1 2", [[0, 1], [1, 2]]),
        ("1\n2 0 1 1 2\n", [[0, 1], [1, 2]]),
        ("1,1,0", [[1], [0]]),
        ("1.000e+00\n+1 2.0", [[1], [2]]),
        ("2 1 2 1 2", [[1, 1], [2, 2]]),
        ("2 1 2\n1 0", ":2: a variable is given two states"),
        ("1.0\n1.0\n0.5", ":3: expected a whole number"),
        ("0", [[], []]),
        ("1 0", [[], []]),
        ("", [[], []]),
        ("3 0 1", "count"),
        ("1 3 0", "numbered 0 to 2"),
        ("1\n0 2", ":2: a state"),
    ],
)
def test_evidence_in_both_layouts(tmp_path, text, expected):
    graph = read(tmp_path, CLEAN)
    (tmp_path / "e").write_text(text)
    if isinstance(expected, str):
        with pytest.raises(distbp.InputError, match=expected):
            distbp.read_evidence(tmp_path / "e", graph)
    else:
        assert np.array(distbp.read_evidence(tmp_path / "e", graph)).tolist() == expected


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("m.uai", "MARKOV 1 2 2 1 0 0 2 1 1 1 0"),
        ("m.LG", "MARKOV 1 2 2 1 0 0 2 1 1 1 -inf"),
        ("m.fg", "2  1 0 2 2 0 1 1 1  0 1 0 0"),
        ("m.fg", "2  1 0 2 2 0 1 1 1  0 0"),
    ],
)
def test_a_constant_of_zero_is_kept(tmp_path, name, text):
    assert read(tmp_path, text, name).log_constant == -np.inf


@pytest.mark.parametrize(
    ("name", "text"),
    [("m.uai", "MARKOV 1 4 1 1 0 4 {} 0.0e-7 3e-323 2"), ("m.fg", "1 1 0 4 3 0 {} 2 3e-323 3 2")],
)
@pytest.mark.parametrize("tiny", ["2.5e-400", "+0025E-401", "0." + "0" * 399 + "25"])
def test_a_potential_below_the_doubles_stays_possible(tmp_path, name, text, tiny):
    graph = read(tmp_path, text.format(tiny), name)
    expected = np.log([2.5, 1, 3, 2]) - np.log(10) * np.array([400, np.inf, 323, 0])
    np.testing.assert_allclose([graph.log_value([state]) for state in range(4)], expected, 1e-14)
    with pytest.raises(distbp.InputError, match="negative"):
        read(tmp_path, text.format("-1e-400"), name)
