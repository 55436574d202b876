import gzip

import networkx
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import distbp
from distbp import learn
from distbp.hmm import HMM

PARENTS = {"a": [], "b": ["a"], "c": ["a"], "d": ["c", "b"], "é": ["d", "a"]}
STATES = {"a": ["x", "y"], "b": ["lo", "mid", "hi"], "c": ["0.5", "1.5"], "d": ["Ñ", "#1", "p q"]}
STATES["é"] = ["yes", "no"]


def random_network(seed):
    random, network = np.random.default_rng(seed), distbp.BayesianNetwork()
    for name, parents in PARENTS.items():
        shape = [len(STATES[parent]) for parent in parents]
        table = random.dirichlet(np.full(len(STATES[name]), 3.0), shape)
        network.add_node(name, STATES[name], table, parents)
    return network


def rows_of(network, count, share, seed=0):
    rows = distbp.JunctionTree(network).sample(count, seed=seed)
    return np.where(np.random.default_rng(seed).random(rows.shape) < share, -1, rows)


def tables(network):
    return np.concatenate([network.table(v) for v in range(network.num_variables)], axis=None)


@pytest.mark.parametrize("pseudo_count", [0, 0.7])
@pytest.mark.parametrize("share", [0, 0.2, 0.6])
def test_a_step_matches_the_sum_over_all_completions(share, pseudo_count):
    start, rows = random_network(1), rows_of(random_network(0), 400, share)
    rows = rows[(rows >= 0).any(axis=1)]
    s = np.indices(start.states)
    joint = np.prod([start.table(v)[tuple(s[list(start.family(v))])] for v in range(5)], axis=0)
    fits = [joint * np.all((row == s.T) | (row < 0), axis=-1).T for row in rows]
    expected = sum(weights / weights.sum() for weights in fits)
    found = learn.em(start, rows, pseudo_count=pseudo_count, max_iterations=1)
    prior = pseudo_count * np.log(tables(start)).sum()
    assert found.history[0] == pytest.approx(sum(np.log(w.sum()) for w in fits) + prior)
    for v in range(5):
        counts = np.einsum(expected, range(5), start.family(v)) + pseudo_count
        np.testing.assert_allclose(found.model.table(v), counts / counts.sum(-1, keepdims=True))


@pytest.mark.parametrize("seed", range(4))
def test_no_step_lowers_the_likelihood_plus_log_prior(seed):
    rows = rows_of(random_network(seed), 60, 0.4, seed)
    rows[:, seed] = -1
    found = learn.em(random_network(9), rows, pseudo_count=seed % 2 / 2, max_iterations=60)
    assert found.exact and found.iterations > 5 and (np.diff(found.history) > -1e-10).all()


@pytest.mark.parametrize(
    "options",
    [{}, *(pytest.param(o, marks=pytest.mark.slow) for o in ({"method": "loopy"}, {"shards": 2}))],
)
def test_known_tables_are_recovered(options):
    truth = random_network(2)
    found = learn.em(truth, rows_of(truth, 200_000, 0.2), random_start=True, **options)
    assert found.converged
    np.testing.assert_allclose(tables(found.model), tables(truth), atol=0.025)


def test_a_hidden_class_is_found_from_a_bare_structure():
    random = np.random.default_rng(0)
    hidden = random.random(20_000) < 0.3
    data = {f"t{k}": hidden ^ (random.random(len(hidden)) < 0.1) for k in range(4)}
    found = learn.em(networkx.DiGraph([("z", name) for name in data]), data, states={"z": 2})
    np.testing.assert_allclose(np.sort(found.model.table("z")), [0.3, 0.7], atol=0.02)
    with pytest.raises(distbp.InputError, match="if it is hidden, give its states"):
        learn.em({"t0": "z"}, data)


def as_text(rows, separator=",", missing=""):
    cells = [[[*STATES[name], missing][s] for name, s in zip(STATES, row)] for row in rows]  # noqa: B905
    return "".join(separator.join(line) + "\n" for line in [list(STATES), *cells])


SAVED = {
    "clean": as_text,
    "windows": lambda rows: "\ufeff" + as_text(rows).replace("\n", "\r\n"),
    "continental": lambda rows: as_text(rows, ";", "#N/A").replace(".", ","),
    "tabs": lambda rows: as_text(rows, "\t", "NA"),
    "spaced": lambda rows: as_text(rows, " , ", "?"),
    "upper": lambda rows: as_text(rows, missing="n/a").upper(),
    "titled": lambda rows: "Survey, wave 2\n\nsep=,\n" + as_text(rows) + ",,,,\n\n",
    "commented": lambda rows: "# a, b, c, d, é\n" + as_text(rows).replace("\n", "\n# x,y\n\n", 3),
    "quoted": lambda rows: '"' + as_text(rows, '", "').replace("\n", '"\n"')[:-1],
    "decomposed": lambda rows: as_text(rows).replace("é", "e\u0301").replace("0.5", "0.50"),
    "extra column": lambda rows: "".join(
        f"id{n},{line}\n" for n, line in enumerate(as_text(rows).splitlines())
    ),
}


@pytest.mark.parametrize("form", [*SAVED, "gzip", "parquet"])
def test_files_as_people_save_them(form, tmp_path):
    network, rows = random_network(0), rows_of(random_network(1), 50, 0.2)
    path = tmp_path / {"gzip": "d.csv.gz", "parquet": "d.parquet"}.get(form, "d.csv")
    if form == "parquet":
        columns = {
            n: [[*STATES[n], None][s] for s in c] for n, c in zip(STATES, rows.T, strict=True)
        }
        pq.write_table(pa.table(columns), path)
    else:
        text = SAVED.get(form, as_text)(rows).encode()
        path.write_bytes(gzip.compress(text) if form == "gzip" else text)
    assert learn.em(network, path).history == pytest.approx(learn.em(network, rows).history)
    bare = learn.em(PARENTS, path, max_iterations=1).model
    assert bare.states.tolist() == network.states.tolist()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\nx,lo\n\n# note\nx,low\n", r"d.csv:5: b has no state 'low'"),
        ("a,b\nx,lo\n\nx,lo,hi\n", r"d.csv:4: expected 2 cells .* found 3"),
        ("a,é\nx,1\n", "é has no state '1'"),
        ("x,lo\ny,hi\n", "no header line"),
        ("a,b\n", "no rows"),
        ("", "no header line"),
        ("a,A\nx,y\n", "two columns"),
    ],
)
def test_bad_files_are_explained(text, message, tmp_path):
    (tmp_path / "d.csv").write_text(text)
    with pytest.raises(distbp.InputError, match=message):
        learn.em(random_network(0), tmp_path / "d.csv")


@pytest.mark.slow
def test_mangled_files_give_a_fit_or_an_input_error(tmp_path):
    random, network = np.random.default_rng(0), random_network(0)
    clean, refused = as_text(rows_of(network, 5, 0.2)).encode(), 0
    for _ in range(150):
        at, cut = random.integers(len(clean)), random.integers(4)
        noise = bytes(random.choice(list(b'\n,;"# \0\xff9'), random.integers(3)).tolist())
        (tmp_path / "d.csv").write_bytes(clean[:at] + noise + clean[at + cut :])
        try:
            assert np.isfinite(
                learn.em(network, tmp_path / "d.csv", max_iterations=1).history
            ).all()
        except distbp.InputError as error:
            refused += 1
            assert "d.csv" in str(error)
    assert refused > 30


def test_a_misspelt_column_and_an_impossible_row_are_named():
    network = distbp.BayesianNetwork()
    network.add_node("weather", ["sun", "rain"], [1, 0])
    network.add_node("road", ["dry", "wet"], np.eye(2), ["weather"])
    with pytest.raises(distbp.InputError, match="one is 'wether'"):
        learn.em(network, {"wether": ["sun"], "road": ["dry"]})
    for cause in ("sun", None):
        data = {"weather": ["sun", cause], "road": [None, "wet"]}
        with pytest.raises(distbp.InputError, match=r"row 1: .* probability zero"):
            learn.em(network, data)
        assert learn.em(network, data, random_start=True).converged


def test_learned_models_save_and_load(tmp_path):
    path, network = tmp_path / "model.parquet", random_network(0)
    learn.save(network, path)
    again = learn.load(path)
    np.testing.assert_allclose(tables(again), tables(network), rtol=1e-15)
    assert {n: again.parents(n) for n in PARENTS} == PARENTS and again.labels("d") == (
        "Ñ",
        "#1",
        "p q",
    )
    learn.save({"w": np.arange(6.0).reshape(2, 3), "v": 0.1}, path)
    assert {n: w.tolist() for n, w in learn.load(path).items()} == {
        "w": [[0, 1, 2], [3, 4, 5]],
        "v": 0.1,
    }
    learn.save(HMM([0.25, 0.75], np.eye(2)), path)
    assert learn.load(path).start.tolist() == [0.25, 0.75] and learn.load(path).emission is None
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(distbp.InputError, match="not a learned model"):
        learn.load(path)


def test_arrays_lists_and_binned_columns():
    network, rows = random_network(0), rows_of(random_network(1), 50, 0.2)
    masked, expected = np.ma.masked_less(rows, 0), learn.em(network, rows).history
    for data in (masked, masked.tolist(), rows.tolist(), np.where(rows < 0, np.nan, rows)):
        assert learn.em(network, data).history == expected
    binned = pd.DataFrame({"age": pd.cut([1, 2, 3, 30, np.nan], [0, 18, 99])})
    assert learn.em({"age": []}, binned).model.table("age").tolist() == [0.75, 0.25]


def test_arguments_are_not_misread():
    data = {"a": ["N", "A", "NA"]}
    assert learn.em({"a": None}, data, missing="NA").model.labels("a") == ("A", "N")
    rows, states = np.array([[0, 1], [0, 0]]), {0: np.int64(2), 1: 2}
    found = learn.em(networkx.DiGraph([(0, 1)]), rows, states=states)
    assert found.model.table("0").tolist() == [1, 0]
    with pytest.raises(distbp.InputError, match="order of the columns"):
        learn.em({"road": ["rain"]}, rows)
    with pytest.raises(distbp.InputError, match="its own states"):
        learn.em(found.model, rows, states=states)
