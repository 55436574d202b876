"""An answer does not depend on names, on order, on how "missing" is written, or on pickling."""

import copy
import itertools
import pickle

import networkx as nx
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import distbp
from distbp import InputError, Potts, Table, gaussian, hmm, ldpc, learn

EDGES = [(0, 1), (1, 2), (1, 3), (3, 4)]  # a tree, so that every method is exact
SEEN = {2: 1, 4: 0}
NAMINGS = {
    "ids": [0, 1, 2, 3, 4],
    "permuted": [3, 0, 4, 1, 2],
    "from one": [1, 2, 3, 4, 5],
    "sparse": [40, -1, 2, 0, 10**12],
    "numpy": list(np.array([5, 3, 1, 0, 9], np.int32)),
    "floats": [2.0, 1.0, 0.5, 7.0, 3.0],
    "strings": list("edcba"),
    "tuples": [(0, 1), (1, 0), (1, 1), (2, 3), (0, 0)],
    "mixed": [1, "1", (0, 1), frozenset({2}), 0],
}


def through_ray(value):
    """A copy whose arrays are read-only, as Ray returns one."""
    buffers = []
    data = pickle.dumps(value, protocol=5, buffer_callback=buffers.append)
    return pickle.loads(data, buffers=[buffer.raw().tobytes() for buffer in buffers])


COPIES = [
    lambda x: x,
    through_ray,
    copy.copy,
    copy.deepcopy,
    lambda x: pickle.loads(pickle.dumps(x)),
]


def model(nodes, seed=0):
    """A graph on these nodes, in a random order; and its joint with SEEN, by brute force."""
    random, network = np.random.default_rng(seed), nx.Graph()
    unaries, tables = random.uniform(0.1, 1, (5, 3)), random.uniform(0.1, 1, (4, 3, 3))
    for v in random.permutation(5):
        network.add_node(nodes[v], unary=Table(unaries[v]))
    for (a, b), table in zip(EDGES, tables, strict=True):
        network.add_edge(nodes[a], nodes[b], potential=Table(table), scope=(nodes[a], nodes[b]))
    for v, state in SEEN.items():
        unaries[v, np.arange(3) != state] = 0
    joint = np.einsum("a,b,c,d,e,ab,bc,bd,de->abcde", *unaries, *tables)
    return distbp.from_networkx(network, states=3), joint


def marginal(joint, *kept):
    return np.einsum(joint, range(5), kept) / joint.sum()


def check_every_method(graph, nodes, evidence, joint, returned=COPIES[0]):
    for method in ("exact", "loopy"):
        result = returned(distbp.marginals(graph, evidence, method=method, tolerance=1e-7))
        assert result.log_z == pytest.approx(np.log(joint.sum()), abs=1e-4)
        for v, node in enumerate(nodes):
            assert_allclose(result.beliefs[node], marginal(joint, v), atol=1e-5)
        assert_allclose(result.beliefs[nodes][3], marginal(joint, 3), atol=1e-5)
    best = np.unravel_index(joint.argmax(), joint.shape)
    for method in ("exact", "loopy", "trws"):
        states = returned(distbp.map_assignment(graph, evidence, method=method)).states
        assert [states[node] for node in nodes] == list(best)
        assert returned(states)[nodes].tolist() == list(best)
    pair, expected = [nodes[3], nodes[0]], marginal(joint, 3, 0)
    assert_allclose(distbp.joint(graph, pair, evidence), expected)
    assert_allclose(distbp.JunctionTree(graph).joint(pair, evidence), expected)
    states, _ = distbp.marginal_map(graph, pair, evidence)
    assert expected[tuple(states)] == expected.max()


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("naming", NAMINGS)
def test_renaming_and_reordering(naming, seed):
    nodes = NAMINGS[naming]
    graph, joint = model(nodes, seed)
    keys, states = [nodes[v] for v in SEEN], list(SEEN.values())
    for evidence in (
        dict(zip(keys, states, strict=True)),
        (keys, states),
        (keys, Table(np.eye(3)[states])),
        pd.Series(states, pd.Index(keys, tupleize_cols=False, dtype=object)),
    ):
        check_every_method(graph, nodes, evidence, joint)
    assert set(map(frozenset, distbp.moral_graph(graph).edges)) == {
        frozenset((nodes[a], nodes[b])) for a, b in EDGES
    }
    again = distbp.from_networkx(distbp.to_networkx(graph))
    for key, state in zip(keys, states, strict=True):
        again.add_unary(key, Table(np.eye(3)[state]))
    check_every_method(again.snapshot(), nodes, None, joint)


@pytest.mark.parametrize("method", ["exact", pytest.param("loopy", marks=pytest.mark.slow)])
def test_factor_beliefs_and_parity_checks_go_by_node(method):
    nodes = [3, 1, 2]
    graph = distbp.from_networkx(nx.empty_graph(nodes))
    nodes += graph.add_variables(2).tolist()
    assert len(set(nodes)) == 5
    tables = np.random.default_rng(0).uniform(0.1, 1, (5, 2))
    graph.add_factors([[node] for node in nodes], Table(tables))
    graph.add_factors([nodes], distbp.Parity())
    joint = np.einsum("a,b,c,d,e", *tables) * (np.indices((2,) * 5).sum(axis=0) % 2 == 0)
    result = distbp.marginals(graph, method=method, factor_beliefs=True)
    expected = [marginal(joint, v) for v in range(5)]
    for found in (result.beliefs[nodes], result.factor_beliefs[0], list(result.beliefs)):
        assert_allclose(found, expected, atol=1e-5)


def test_a_number_that_is_no_node_is_not_a_position():
    graph = distbp.from_networkx(nx.path_graph([10, 20, 30]), potential=Potts(1))
    cells = distbp.from_networkx(nx.grid_2d_graph(3, 3), potential=Potts(1))
    for network, key in ((graph, 0), (cells, (5, 7))):
        for look_up in (
            distbp.marginals(network).beliefs.__getitem__,
            distbp.map_assignment(network).states.__getitem__,
            lambda key, network=network: distbp.marginals(network, {key: 0}),
        ):
            with pytest.raises(InputError, match=r"graph\.node\("):
                look_up(key)


def test_states_keep_their_names_and_act_as_an_array(tmp_path):
    graph = distbp.from_networkx(nx.path_graph([3, 2, 1]), 3, Potts(1))
    result = distbp.map_assignment(graph, {3: 2, 2: 0, 1: 1})
    for copied in COPIES:
        states = copied(result.states)
        assert (states[3], states["3"], copied(states[1:])[1], states[::-1].copy()[3]) == (
            2,
            2,
            1,
            2,
        )
    assert list(states) == [2, 0, 1] == states[np.array([True] * 3)].tolist()
    assert (np.sort(states)[0], np.median(states), (states + 1)[1], str(states)) == (
        0,
        1,
        1,
        "[2 0 1]",
    )
    assert graph.log_value(pd.Series({1: 1, 2: 0, 3: 2})) == graph.log_value(states)
    with pytest.raises(InputError, match="do not include 3"):
        states[1:][3]
    distbp.write_result(result, tmp_path / "map.csv")
    assert pd.read_csv(tmp_path / "map.csv").values.tolist() == [[3, 2], [2, 0], [1, 1]]
    beliefs, late = distbp.marginals(graph).beliefs, graph.add_variables(())
    with pytest.raises(InputError, match="added after"):
        beliefs[late]


def with_gaps(values):
    """An array with NaN in it, in each other way to write what is missing."""
    gaps = np.isnan(values)
    masked = np.ma.array(np.where(gaps, 1, values), mask=gaps)
    frame = (pd.Series if values.ndim == 1 else pd.DataFrame)(values)
    nulls = masked.tolist()
    polars = pl.Series(nulls) if values.ndim == 1 else pl.DataFrame(nulls, orient="row")
    return [masked, list(masked), nulls, frame, frame.convert_dtypes(), polars, pa.array(nulls)]


def test_missing_evidence_in_every_form():
    nodes = NAMINGS["ids"]
    graph, joint = model(nodes)
    row = np.array([SEEN.get(v, np.nan) for v in nodes])
    forms = [row, *with_gaps(row), *((nodes, states) for states in with_gaps(row))]
    forms += [dict.fromkeys(nodes, gap) | SEEN for gap in (None, np.nan, pd.NA, np.ma.masked)]
    forms += [
        pd.Series(row)[::-1],
        pd.Series(row).fillna(-1)[::-1],
        pd.DataFrame([row]).iloc[:, ::-1],
    ]
    for evidence in forms:
        check_every_method(graph, nodes, evidence, joint)


def weather():
    graph = distbp.FactorGraph()
    labels = [["dry", "wet"], ["wet", "dry"], ["1", "2"]]
    graph.add_variables(3, names=["road", "lawn", "gear"], labels=labels)
    graph.add_factors([["road", "lawn"], ["lawn", "gear"]], Table([[1, 2], [3, 5]]))
    return graph


LIKELY = {"road": [0.2, 0.9], "lawn": [0.4, 0.7]}
FRAME = pd.DataFrame({"wet": [0.4, 0.9], "dry": [0.7, 0.2]}, ["lawn", "road"])
STATES = {"road": 1, "gear": 0}
BY_KEY = [
    (LIKELY, FRAME),
    (LIKELY, {name: row for name, row in FRAME.iterrows()}),
    (LIKELY, FRAME.to_dict("index") | {"gear": None}),
    (([0, 2], [1, 0]), pd.Series({"gear": "1", "lawn": None, "road": "wet"})),
    (([0, 2], [1, 0]), pd.Series({"gear": "1", "road": "wet"}, dtype="category")),
    (([0, 2], [1, 0]), pd.Series({"gear": 0, "lawn": -1, "road": 1})),
    (([0, 2], [1, 0]), (["road", "gear"], pd.Series({"gear": 0, "road": 1}))),
    (([0, 2], [1, 0]), (pd.Series(["road", "gear"], [2, 0]), pd.Series([1, 0], [2, 0]))),
    (([0, 2], [1, 0]), pd.DataFrame({"gear": ["1"], "lawn": [np.nan], "road": ["wet"]}, [7])),
    (([0, 2], [1, 0]), pl.DataFrame({"gear": ["1"], "lawn": [None], "road": [1]})),
    (([0, 2], [1, 0]), pa.table({"gear": [0], "road": [1]})),
    (([2], [1]), {"gear": 2}),
    (([2], [1]), {2: 1}),
    (([1], [1]), pd.DataFrame({"lawn": ["dry"]}, [2])),
]


@pytest.mark.parametrize(("plain", "keyed"), BY_KEY)
def test_an_index_says_what_a_value_is_about(plain, keyed):
    expected, found = (distbp.marginals(weather(), evidence) for evidence in (plain, keyed))
    assert_allclose(found.beliefs[:], expected.beliefs[:])


@pytest.mark.slow
def test_a_store_takes_the_same_evidence(tmp_path):
    store = distbp.store.partition(weather(), 2, tmp_path / "store")
    masked = np.ma.array([1, 1, 0], mask=[0, 1, 0])
    gaps = [(STATES, form) for form in (masked, ([0, 1, 2], masked), STATES | {"lawn": None})]
    with pytest.raises(InputError, match="1 could be the label"):
        distbp.marginals(store, {"gear": 1})
    for plain, keyed in BY_KEY + gaps:
        expected = distbp.marginals(weather(), plain).beliefs[:]
        assert_allclose(distbp.marginals(store, keyed).beliefs[:], expected, atol=1e-5)


def test_a_number_that_could_be_a_label_or_a_name_is_refused():
    with pytest.raises(InputError, match="1 could be the label '1' or the position"):
        distbp.marginals(weather(), {"gear": 1})
    graph = distbp.FactorGraph()
    x = graph.add_variables(2, names=["1", "2"], labels=["True", "False"])
    with pytest.raises(InputError, match="could be an id or the name '1'"):
        distbp.marginals(graph, {1: 0})
    assert distbp.map_assignment(graph, {x[1]: 1, "1": True}).states.tolist() == [0, 1]


def test_a_table_of_many_cases_is_not_taken_for_likelihoods():
    graph = distbp.from_networkx(nx.path_graph("ab"), potential=Potts(1))
    with pytest.raises(InputError, match="one row at a time"):
        distbp.marginals(graph, pd.DataFrame({"a": [1, 1], "b": [0, 1]}))


def test_the_tables_of_a_network_go_by_label():
    net = distbp.BayesianNetwork()
    net.add_node("sky", ["sun", "rain"], pd.Series({"rain": 0.2, "sun": 0.8}))
    table = pd.DataFrame({"wet": [0.9, 0.3], "dry": [0.1, 0.7]}, ["rain", "sun"])
    net.add_node("road", ["dry", "wet"], table, ["sky"])
    assert_allclose(distbp.marginals(net).beliefs["road"], [0.58, 0.42])
    with pytest.raises(InputError, match="its states are a, b"):
        net.add_node("odd", ["a", "b"], pd.Series({"a": 0.5, "c": 0.5}))


@pytest.mark.parametrize("returned", COPIES[1:])
@pytest.mark.parametrize("naming", ["ids", "from one", "strings"])
def test_a_pickled_graph_is_solved_and_changed(naming, returned):
    nodes = NAMINGS[naming]
    graph, joint = model(nodes)
    graph = returned(graph)
    check_every_method(graph, nodes, {nodes[v]: s for v, s in SEEN.items()}, joint, returned)
    graph.add_unary(nodes[2], returned(Table([0, 1, 0])))
    extra = graph.add_variables((), 3)
    graph.set_unary(extra, Table([1, 0, 0]))
    graph.add_factors([[extra, nodes[4]]], returned(Table(np.eye(3))))
    check_every_method(returned(graph), nodes, None, joint)


@pytest.mark.slow
def test_a_graph_from_a_ray_task():
    from distbp.runtime.ray.tasks import Tasks

    nodes = NAMINGS["from one"]
    graph, joint = model(nodes)
    (graph,) = Tasks(None, 1).map(copy.copy, [(graph,)])
    graph.add_unary(nodes[2], Table([0, 1, 0]))
    check_every_method(graph, nodes, {nodes[4]: 0}, joint)
    (result,) = Tasks(None, 1).map(distbp.map_assignment, [(graph, {nodes[4]: 2})])
    assert result.states[nodes[4]] == 2


def test_a_pickled_network_with_many_children():
    net = distbp.BayesianNetwork()
    net.add_node("class", ["a", "b"], [0.5, 0.5])
    for child in range(1500):
        net.add_node(f"x{child}", ["0", "1"], [[0.9, 0.1], [0.3, 0.7]], ["class"])
    net = through_ray(net)
    net.add_node("last", ["0", "1"], np.eye(2), ["x7"])
    assert_allclose(distbp.marginals(net, {"last": 1}).beliefs["class"], [1 / 8, 7 / 8])


START, MOVES = [0.6, 0.4], np.array([[0.7, 0.3], [0.4, 0.6]])
EMITS = np.array([[0.5, 0.4, 0.1], [0.1, 0.3, 0.6]])
SYMBOLS = np.array([np.nan, 0, 2, np.nan, 1])


@pytest.mark.slow
def test_an_hmm_sums_over_missing_symbols():
    likelihoods = np.array([[1, 1] if np.isnan(s) else EMITS[:, int(s)] for s in SYMBOLS])
    joint = np.einsum("a,ab,bc,cd,de,a,b,c,d,e->abcde", START, *[MOVES] * 4, *likelihoods)
    logs = np.where(np.isnan(SYMBOLS)[:, None], np.nan, np.log(likelihoods))
    forms = [{"obs": o} for o in (SYMBOLS, *with_gaps(SYMBOLS), *with_gaps(SYMBOLS[:, None]))]
    forms += [{"log_likelihoods": form} for form in with_gaps(logs)]
    chain = through_ray(hmm.HMM(START, MOVES, EMITS))
    for form in forms:
        assert chain.log_likelihood(**form) == pytest.approx(np.log(joint.sum()))
        assert_allclose(chain.smooth(**form), [marginal(joint, v) for v in range(5)])
        assert_allclose(chain.filter(**form)[-1], marginal(joint, 4))
        assert joint[tuple(chain.viterbi(**form))] == joint.max()
    counts = np.array([marginal(joint, v) for v in (1, 4, 2)]).T
    for form in with_gaps(SYMBOLS):
        fitted = through_ray(chain).fit([form, form], max_iterations=1)
        assert_allclose(fitted.emission, counts / counts.sum(axis=1, keepdims=True))
    ragged = [[0, None, 2], [1]]
    for batch in (pd.Series(ragged), pl.Series(ragged), pa.array(ragged)):
        assert_allclose(chain.log_likelihood(batch), [chain.log_likelihood(s) for s in ragged])


def test_an_hmm_from_tables_with_an_index():
    states = ["sun", "rain"]
    chain = hmm.HMM(
        pd.Series(START, states),
        pd.DataFrame(MOVES, states, states).iloc[::-1, ::-1],
        pd.DataFrame(EMITS, states).iloc[::-1, ::-1],
    )
    assert_allclose(chain.transition, MOVES)
    assert_allclose(chain.emission, EMITS)
    logs = pd.DataFrame(np.log(EMITS.T), columns=states).iloc[:, ::-1]
    assert_allclose(chain.smooth(log_likelihoods=logs), chain.smooth([0, 1, 2]))


@pytest.mark.slow
def test_kalman_with_missing_observations():
    space = gaussian.StateSpace(1.0, 0.5, [[1], [2]], np.eye(2), 0.0, 3.0)
    y = np.array([[1, np.nan], [np.nan, np.nan], [0.5, 2.5]])
    prior = 3 + 0.5 * np.minimum.outer(range(3), range(3))
    sensors = np.array([[1, 0, 0], [0, 0, 1], [0, 0, 2]])
    means = np.linalg.solve(np.linalg.inv(prior) + sensors.T @ sensors, sensors.T @ [1, 0.5, 2.5])
    for form in (through_ray(y), *with_gaps(y)):
        assert_allclose(through_ray(space).smooth(form).means[:, 0], means)
    named = gaussian.StateSpace(1.0, 0.5, pd.DataFrame([1, 2], ["u", "v"]), np.eye(2), 0.0, 3.0)
    assert_allclose(named.smooth(pd.DataFrame({"v": y[:, 1], "u": y[:, 0]})).means[:, 0], means)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3)))[::2])
@pytest.mark.slow
def test_a_gaussian_graph_reordered_and_pickled(order):
    graph = gaussian.GaussianGraph()
    x = graph.add_variables(3)[list(order)]
    graph.add_measurements([x[:2], x[1:]], [-1, 1], pd.Series([1.0, 2.0]))
    graph = through_ray(graph)
    graph.add_measurements([[x[0]], graph.add_variables(1)], [1], through_ray(np.array([5.0, 0])))
    result = through_ray(gaussian.solve(through_ray(graph)))
    assert_allclose(np.ravel(result.means)[x], [5, 6, 8])


@pytest.mark.slow
def test_a_pickled_code_decodes_erasures():
    code = ldpc.Code.quasi_cyclic([[0, 3, 5, 0, -1], [2, -1, 1, 4, 0]], 16)
    messages = np.random.default_rng(0).integers(2, size=(2, code.k))
    words, code = code.encode(messages), through_ray(code)
    assert_array_equal(code.encode(through_ray(messages)), words)
    llr = 2.0 - 4.0 * words
    llr[:, [3, 40]] = np.nan
    expected = code.decode(through_ray(np.nan_to_num(llr).astype(np.float32)))
    assert_array_equal(expected.bits, words)
    for form in with_gaps(llr):
        assert_array_equal(code.decode(form).posterior, expected.posterior)


def cases(seed=0):
    random = np.random.default_rng(seed)
    rows = (random.random((60, 1)) < random.random((60, 3))).astype(float)
    return np.where(random.random(rows.shape) < 0.2, np.nan, rows)


@pytest.mark.slow
def test_em_with_missing_cells_and_other_names():
    rows, names = cases(), list("abc")
    structure = {"a": [], "b": ["a"], "c": ["b"]}
    expected = learn.em(structure, np.nan_to_num(rows, nan=-1).astype(int)).model
    frame, masked = pd.DataFrame(rows, columns=names), np.ma.masked_invalid(rows)
    forms = [rows, masked, masked.tolist(), frame[names[::-1]], frame.convert_dtypes()]
    forms += [pl.DataFrame(rows, names), frame.astype("category")]
    forms += [{"a": frame.a, "b": frame.b[::-1], "c": frame.c}]
    forms += [dict(zip(names, c, strict=True)) for c in zip(*map(with_gaps, rows.T), strict=True)]
    for form in forms:
        found = through_ray(learn.em(structure, form, missing=["-"])).model
        assert_allclose(found.table("c"), expected.table("c"))
    numbered = learn.em(nx.DiGraph([(2, 0), (0, 1)]), pd.DataFrame(rows, columns=[2, 0, 1])).model
    assert numbered.parents(0) == [2] and numbered.d_separated(2, 1, given=0)
    assert_allclose(
        distbp.marginals(numbered, {2: 1}).beliefs[1],
        distbp.marginals(expected, {"a": 1}).beliefs["c"],
    )


def test_em_on_a_column_from_cut():
    bins = pd.cut([1, 7, 7, 12, 12, 12, np.nan], [0, 5, 10, 20])
    net = learn.em({"age": []}, pd.DataFrame({"age": bins, "note": [1, "x"] * 3 + [None]})).model
    assert net.labels("age") == ("(0, 5]", "(5, 10]", "(10, 20]")
    assert_allclose(net.table("age"), [1 / 6, 2 / 6, 3 / 6])
    assert distbp.marginals(net, {"age": bins[1]}).log_z == pytest.approx(np.log(2 / 6))


def test_masked_cells_of_a_grid_have_no_edges():
    ids, hidden = np.arange(4).reshape(2, 2), np.array([[0, 0], [0, 1]], bool)
    for edges in (
        distbp.grid_edges(np.ma.array(ids, mask=hidden)),
        distbp.grid_edges(ids, mask=np.ma.array(np.ones((2, 2), bool), mask=hidden)),
        distbp.grid_edges(ids, mask=[[1, 1], [1, np.nan]]),
    ):
        assert edges.tolist() == [[0, 2], [0, 1]]


GAP = np.ma.array([1, 0], mask=[0, 1])


@pytest.mark.parametrize(
    "call",
    [
        lambda: Table(GAP),
        lambda: Potts([1.0, None]),
        lambda: weather().add_factors([GAP], Potts(1)),
        lambda: distbp.marginals(weather(), {"road": GAP}),
        lambda: hmm.HMM(GAP, MOVES),
        lambda: ldpc.Code([GAP]),
        lambda: ldpc.Code([[1, 1]]).syndrome(GAP),
        lambda: gaussian.StateSpace([GAP, GAP], *[np.eye(2)] * 3, START, np.eye(2)).filter(MOVES),
    ],
)
def test_a_gap_is_refused_where_it_has_no_meaning(call):
    with pytest.raises(InputError, match="missing values"):
        call()


@pytest.mark.parametrize("odd", ["x", {"x": object()}, [[1], 2.5], object(), 1j, {1.5}])
def test_odd_arguments_are_input_errors(odd):
    code, chain = ldpc.Code([[1, 1, 0], [0, 1, 1]]), hmm.HMM(START, MOVES, EMITS)
    keyed, parents, data = model(NAMINGS["from one"])[0], {"a": []}, {"a": [0, 1]}
    calls = [
        *(
            lambda name=name: code.decode([1, 1, 1], **{"rule": "min-sum", name: odd})
            for name in (
                "rule",
                "max_iterations",
                "schedule",
                "normalisation",
                "syndrome",
                "workers",
            )
        ),
        *(
            lambda name=name: ldpc.simulate(**{"code": code, "levels": 1, name: odd})
            for name in ("code", "levels", "channel", "errors", "seed", "progress", "unknown")
        ),
        *(
            lambda name=name: distbp.generate.random_graph(**{"variables": 5, name: odd})
            for name in ("variables", "degree", "states", "arity", "coupling", "field", "seed")
        ),
        *(
            lambda call=call: call(odd)
            for call in (code.decode, code.encode, ldpc.Code, chain.smooth, chain.fit)
        ),
        *(
            lambda call=call: call(odd)
            for call in (distbp.from_networkx, distbp.grid_edges, distbp.generate.grid, keyed.ids)
        ),
        lambda: chain.filter(log_likelihoods=odd),
        lambda: chain.fit([0, 1], pseudo_count=odd),
        lambda: chain.filter([0, 1], lengths=odd),
        lambda: distbp.marginals(weather(), odd),
        lambda: distbp.marginals(weather(), {"road": odd}),
        lambda: distbp.marginals(keyed, (odd, 1)),
        lambda: distbp.marginals(weather()).beliefs[odd],
        lambda: distbp.grid_edges([[0, 1]], odd),
        lambda: distbp.BayesianNetwork().add_node("a", ["x"], [1], odd),
        lambda: learn.em(parents, odd),
        lambda: learn.em(odd, data),
        lambda: learn.em(parents, data, pseudo_count=odd),
        lambda: learn.em(parents, data, states=odd),
    ]
    for call in calls:
        with pytest.raises(InputError):
            call()


def test_a_table_with_an_index_goes_by_it():
    graph = distbp.FactorGraph()
    graph.add_variables(2, names=["sky", "road"], labels=[["sun", "rain"], ["dry", "wet"]])
    graph.add_unary("sky", distbp.Table(pd.Series({"rain": 1, "sun": 3})))
    table = pd.DataFrame([[0.8, 0.2], [0.1, 0.9]], ["rain", "sun"], ["wet", "dry"])
    graph.add_factors([["sky", "road"]], distbp.Table(table))
    np.testing.assert_allclose(distbp.marginals(graph).beliefs["road"], [0.725, 0.275])


def test_files_of_evidence_and_results_keep_to_the_solved_variables(tmp_path):
    graph = distbp.from_networkx(nx.path_graph([2, 7, 0]), potential=distbp.Potts(1.0))
    (tmp_path / "first.evid").write_text("1 0 1")
    evidence = distbp.read_evidence(tmp_path / "first.evid", graph)
    result = distbp.marginals(graph, evidence)
    assert result.beliefs[2].tolist() == [0, 1]
    assert distbp.JunctionTree(graph).max_marginals(evidence)[np.array([2])].tolist() == [[0, 1]]
    graph.add_variables(4, 3)
    distbp.write_result(result, tmp_path / "out.csv")
    assert pd.read_csv(tmp_path / "out.csv")["variable"].tolist() == [2, 2, 7, 7, 0, 0]
