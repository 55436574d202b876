"""Files as pgmpy and pyAgrum write them. `scripts/peer_models.py` made those in `peers/`."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

import distbp
from distbp.io import models

PEERS = Path(__file__).parent / "peers"
RECORDED = json.loads((PEERS / "posteriors.json").read_text())
UAI = [name for name in RECORDED if name.endswith(".uai")]
# A child of three states that is its parent plus one. Each row and each column sums to one.
SHIFT = "BAYES\n2\n3 3\n2\n1 0\n2 0 1\n\n3\n0.5 0.3 0.2\n9\n0.0 1.0 0.0 0.0 0.0 1.0 1.0 0.0 0.0"


def read(tmp_path, text, dialect=None):
    (tmp_path / "m.uai").write_text(text)
    return models.read(tmp_path / "m.uai", dialect)


def check(graph, name):
    beliefs = distbp.marginals(graph, dict([RECORDED[name]["observed"]])).beliefs
    for variable, expected in RECORDED[name]["posteriors"]:
        np.testing.assert_allclose(beliefs[variable], expected, atol=1e-5)  # files have 6 digits


@pytest.mark.parametrize("name", RECORDED)
def test_files_give_the_posteriors_of_the_program_that_wrote_them(tmp_path, name):
    check(distbp.read(PEERS / name), name)
    trimmed = re.sub(r" +\n", "\n", (PEERS / name).read_text("utf-8"))
    (tmp_path / name).write_text(trimmed, "utf-8-sig", newline="\r\n")
    check(distbp.read(tmp_path / name), name)


@pytest.mark.parametrize("name", UAI)
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("\n", "\n\n"),
        ("\n", " \n"),
        ("\n", " # a\n"),
        (" +", ";"),
        ("\n+", "\n"),
        (" +", "\t"),
        ("(?m)^ +", ""),
        ("^", "# a\n"),
    ],
)
def test_a_file_that_was_respaced_is_read_right_or_asks_for_the_dialect(tmp_path, name, old, new):
    text = re.sub(old, new, (PEERS / name).read_text())
    check(read(tmp_path, text, dialect := name.split("_")[0]), name)
    try:
        graph = read(tmp_path, text)
    except distbp.InputError as error:
        assert f"--dialect {dialect}" in str(error)
    else:
        check(graph, name)


def test_pyagrum_without_its_comments(tmp_path):
    with pytest.raises(distbp.InputError, match="--dialect pyagrum"):
        read(tmp_path, re.sub("#.*", "", (PEERS / "pyagrum_1.uai").read_text()))
    with pytest.raises(distbp.InputError, match="missing or changed"):
        read(tmp_path, re.sub("# {.*", "", (PEERS / "pyagrum_1_markov.uai").read_text()))


def test_tables_that_fit_two_orders(tmp_path):
    def child(text, dialect=None):
        return distbp.marginals(read(tmp_path, text, dialect)).beliefs[1]

    with pytest.raises(distbp.InputError, match="--dialect standard or --dialect pgmpy"):
        child(SHIFT)
    np.testing.assert_allclose(child(SHIFT, "standard"), [0.2, 0.5, 0.3])
    np.testing.assert_allclose(child(SHIFT, "pgmpy"), [0.3, 0.2, 0.5])
    for other_layout in ("\n\n9\n", "\n9 "):
        np.testing.assert_allclose(child(SHIFT.replace("\n9\n", other_layout)), [0.2, 0.5, 0.3])
    symmetric = "BAYES\n2\n2 2\n2\n1 0\n2 0 1\n\n2\n1.0 0.0\n4\n0.9 0.1 0.1 0.9"
    np.testing.assert_allclose(child(symmetric), [0.9, 0.1])
    with pytest.raises(distbp.InputError, match="the dialect is one of"):
        child(SHIFT, "other")


@pytest.mark.parametrize("flavour", ["plain", "absorbed", "unnormalised"])
@pytest.mark.parametrize("comment", ["", " # P({0} | parents)", "  # table {0}"])
def test_standard_files_are_used_as_written(tmp_path, flavour, comment):
    random, scopes = np.random.default_rng(0), [[0], [0, 1], [1, 0, 2], [0, 2, 1, 3]]
    for _ in range(20):
        sizes = np.sort(random.integers(2, 4, 4))
        tables = [random.dirichlet(np.ones(sizes[s[-1]]), sizes[s[:-1]]) for s in scopes]
        if flavour == "absorbed":
            tables[1][..., 0] = tables[2][0] = 0
        elif flavour == "unnormalised":
            tables = [table * random.uniform(0.5, 2, table.shape) for table in tables]
        lines = ["BAYES", "4", " ".join(map(str, sizes)), "4"]
        lines += [f"{len(s)} {' '.join(map(str, s))}{comment.format(s[-1])}" for s in scopes]
        lines += ["", *(f"{t.size}\n{' '.join(map(str, t.ravel()))}" for t in tables)]
        joint = np.einsum("a,ab,bac,acbd->abcd", *tables)
        graph = read(tmp_path, "\n".join(lines))
        np.testing.assert_allclose(distbp.joint(graph, range(4)), joint / joint.sum())


def test_pgmpy_tables_that_were_rounded(tmp_path):
    text = "BAYES\n2\n2 3\n2\n1 0\n2 0 1\n\n2\n1.0 0.0\n6\n0.3 0.8 0.3 0.1 0.3 0.1"
    np.testing.assert_allclose(distbp.marginals(read(tmp_path, text)).beliefs[1], [1 / 3] * 3)


def test_the_commands_take_a_dialect(command, tmp_path):
    (path := tmp_path / "m.uai").write_text(SHIFT)
    assert command("solve", path)[0] == command("info", path)[0] == 2
    assert command("info", path, "--dialect", "standard")[0] == 0
    assert command("convert", path, tmp_path / "out.uai", "--dialect", "pgmpy")[0] == 0
    for words in ((path, "--dialect", "pgmpy"), (tmp_path / "out.uai",)):
        assert command("solve", *words, "--out", tmp_path / "a.MAR")[0] == 0
        written = (tmp_path / "a.MAR").read_text().split()[-3:]
        np.testing.assert_allclose(np.array(written, float), [0.3, 0.2, 0.5])


@pytest.mark.parametrize(("dialect", "child"), [("pgmpy", 2), ("pyagrum", 1)])
def test_a_child_of_two_parents_has_the_marginal_that_its_table_gives(dialect, child):
    graph = distbp.read(Path(__file__).with_name(f"bayes_{dialect}.uai"))
    assert distbp.marginals(graph).beliefs[child][0] == pytest.approx(0.417)
