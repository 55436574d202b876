"""Users' potentials, against brute force and against the same potentials as tables."""

import itertools
import math

import numpy as np
import pytest
from scipy import stats
from scipy.special import logsumexp

import distbp
from distbp import InputError, LogTable, Potential
from tests import oracles


class Spread(Potential):
    @staticmethod
    def log_value(parameters, states):
        weight, allowed = parameters
        if states.max() - states.min() > allowed:
            return -np.inf
        return -weight * states[0] * (states.max() - states.min())


class AtMostOne(Potential):
    @staticmethod
    def log_value(parameters, states):
        return 0.0 if states.sum() <= 1 else -np.inf

    @staticmethod
    def message(parameters, incoming, target, plus, out):
        none, one = 0.0, -np.inf
        for i in range(len(incoming)):
            if i != target:
                one = plus(one + incoming[i, 0], none + incoming[i, 1])
                none += incoming[i, 0]
        out[0], out[1] = plus(none, one), none


class Total(Potential):
    """A log weight for each value of the sum of (position % 2 + 1) * state."""

    @staticmethod
    def log_value(parameters, states):
        return parameters[states[::2].sum() + 2 * states[1::2].sum()]

    @staticmethod
    def message(parameters, incoming, target, plus, out):
        sums = np.full(len(parameters), -np.inf)
        sums[0] = 0
        for i in range(len(incoming)):
            if i != target:
                for total in range(len(sums) - 1, -1, -1):
                    sums[total] += incoming[i, 0]
                    for s in range(1, min(incoming.shape[1], total // (i % 2 + 1) + 1)):
                        sums[total] = plus(
                            sums[total], sums[total - s * (i % 2 + 1)] + incoming[i, s]
                        )
        for s in range(len(out)):
            shift = s * (target % 2 + 1)
            for total in range(len(sums) - shift):
                out[s] = plus(out[s], sums[total] + parameters[total + shift])


def table_of(kind, parameters, shape):
    cases = itertools.product(*map(range, shape))
    return np.reshape([kind.log_value(parameters, np.array(case)) for case in cases], shape)


def twins(random, counts, scopes, zeros=0.0):
    """A graph of `Total` factors, the same graph with tables, and the log of its joint."""
    own, tables, joint = distbp.FactorGraph(), distbp.FactorGraph(), np.zeros(counts)
    states, unary = np.indices(counts), random.normal(size=sum(counts))
    for graph in (own, tables):
        graph.add_variables(len(counts), counts)
        graph.log_unary[:] = unary
        graph.add_factors([[0, 1]], distbp.Potts(0.2))
    joint -= 0.2 * (states[0] != states[1])
    joint += sum(unary[start + axis] for start, axis in zip(own.offsets, states, strict=False))
    for scope in scopes:
        weights = 0.5 * random.normal(size=30)
        weights[1:][random.random(29) < zeros] = -np.inf
        table = table_of(Total, weights, np.take(counts, scope))
        own.add_factors([scope], Total(*weights))
        tables.add_factors([scope], LogTable(table))
        joint += table[tuple(states[scope])]
    return own, tables, joint


@pytest.mark.parametrize("weights", [0.3, [0.3, -0.2]])
def test_a_potential_needs_only_its_value(weights):
    counts, scopes = [2, 4, 3, 3, 2], [[0, 1, 2], [4, 3, 2]]
    graph = distbp.FactorGraph()
    graph.add_variables(5, counts)
    graph.add_factors(scopes, Spread(weights, 2))
    states, joint = np.indices(counts), np.zeros(counts)
    for scope, weight in zip(scopes, np.broadcast_to(weights, 2), strict=True):
        joint += table_of(Spread, (weight, 2), np.take(counts, scope))[tuple(states[scope])]
    result = distbp.marginals(graph)
    np.testing.assert_allclose(result.beliefs[:], oracles.marginals(joint), atol=1e-12)
    assert result.log_z == pytest.approx(logsumexp(joint))
    assert graph.log_value([1, 2, 1, 0, 1]) == pytest.approx(joint[1, 2, 1, 0, 1])
    copy = distbp.from_networkx(distbp.to_networkx(graph))
    assert distbp.marginals(copy).log_z == pytest.approx(result.log_z)


def test_a_value_may_be_any_python_code_and_replaces_that_of_a_parent():
    class Normal(distbp.Potts):
        @staticmethod
        def log_value(parameters, states):
            return stats.norm.logpdf(states[0] - states[1], scale=parameters[0])

    expected = stats.norm.logpdf(np.subtract(*np.indices((3, 4))), scale=2)
    np.testing.assert_allclose(Normal.tables(Normal(2).rows((1,), 2), (3, 4))[0], expected)


@pytest.mark.slow
def test_large_tables_are_the_same_whether_or_not_the_value_compiles():
    class Interpreted(Potential):
        @staticmethod
        def log_value(parameters, states):
            return -math.fsum(states.tolist())

    a, b = np.indices((600, 500))
    np.testing.assert_array_equal(Interpreted.tables(np.empty((1, 0)), a.shape)[0], -a - b)
    expected = np.where(abs(a - b) > 9, -np.inf, -0.5 * a * abs(a - b))
    np.testing.assert_array_equal(Spread.tables(np.array([[0.5, 9]]), a.shape)[0], expected)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (staticmethod(lambda parameters, states: np.nan), "log values of Wrong must not be NaN"),
        (staticmethod(lambda parameters, states: parameters[3]), "Wrong.log_value.*IndexError"),
        (staticmethod(lambda parameters, states: states), "Wrong.log_value"),
        (lambda self, parameters, states: 0.0, "static method Wrong.log_value"),
        (Potential.log_value, "Wrong.log_value.*must define it"),
    ],
)
def test_a_wrong_value_names_its_class(value, message):
    graph = distbp.FactorGraph()
    graph.add_factors([graph.add_variables(2)], type("Wrong", (Potential,), {"log_value": value})())
    with pytest.raises(InputError, match=message):
        distbp.marginals(graph)


def test_parameters_must_fit_the_factors():
    graph = distbp.generate.grid((3,))
    with pytest.raises(InputError, match="Spread differ in shape"):
        Spread([1, 2], [1, 2, 3])
    with pytest.raises(InputError, match=r"Spread of shape .* does not fit"):
        graph.add_factors([[0, 1], [1, 2]], Spread([1, 2, 3], 1))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_a_message_gives_what_the_table_gives(seed):
    random = np.random.default_rng(seed)
    counts = random.integers(1, 5, 7).tolist()
    scopes = [random.permutation(7)[:arity].tolist() for arity in (1, 2, 3, 3, 4, 5)]
    own, tables, joint = twins(random, counts, scopes, zeros=0.15 * (seed % 2))
    how = {"method": "loopy", "tolerance": 1e-10, "factor_beliefs": True}
    how["schedule"] = ["sweep", "synchronous", "priority"][seed % 3]
    found, expected = (distbp.marginals(graph, {3: 0}, **how) for graph in (own, tables))
    assert found.report.converged
    np.testing.assert_allclose(found.beliefs[:], expected.beliefs[:], atol=1e-8)
    assert found.log_z == pytest.approx(expected.log_z)
    for ours, theirs in zip(found.factor_beliefs, expected.factor_beliefs, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-8)
    assert distbp.marginals(own).log_z == pytest.approx(logsumexp(joint))
    np.testing.assert_allclose(distbp.joint(own, [2, 5]), oracles.marginal(joint, (2, 5)))
    best = distbp.map_assignment(own, method="loopy")
    assert best.log_value == pytest.approx(joint[tuple(best.states)])
    assert best.log_value == pytest.approx(distbp.map_assignment(tables, method="loopy").log_value)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["auto", "loopy", "trws"])
def test_pairs_with_a_message_suit_every_method(method):
    own, _, joint = twins(np.random.default_rng(0), [3, 4, 2, 5, 3], [[1, 2], [3, 1], [4, 3]])
    assert distbp.map_assignment(own, method=method).log_value == pytest.approx(joint.max())


def one_choice(count, kind=AtMostOne):
    graph, gains = distbp.FactorGraph(), np.random.default_rng(count).normal(size=count)
    x = graph.add_variables(count)
    graph.add_unary(x, LogTable(np.column_stack((np.zeros(count), gains))))
    graph.add_factors([x], kind())
    return graph, gains


@pytest.mark.parametrize("count", [30, 200, pytest.param(1500, marks=pytest.mark.slow)])
def test_a_factor_too_large_for_a_table_is_solved_by_its_message(count):
    graph, gains = one_choice(count)
    result = distbp.marginals(graph, {0: 0}, factor_beliefs=True)
    log_z = logsumexp([0, *gains[1:]])
    assert (result.report.method, result.factor_beliefs) == ("loopy", [None])
    assert result.log_z == pytest.approx(log_z)
    np.testing.assert_allclose(result.beliefs[1:][:, 1], np.exp(gains[1:] - log_z))
    with pytest.raises(distbp.ContradictionError):
        distbp.marginals(graph, {0: 1, 7: 1})
    with pytest.raises(distbp.MemoryLimitError):
        distbp.marginals(graph, method="exact")


@pytest.mark.slow
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("where", [{}, {"deterministic": True}, {"shards": 3}])
def test_an_assignment_problem_gets_its_best_matching(where, tied):
    from scipy.optimize import linear_sum_assignment

    class ExactlyOne(Potential):  # a local class travels to the actors by value
        @staticmethod
        def log_value(parameters, states):
            return 0.0 if states.sum() == 1 else -np.inf

        @staticmethod
        def message(parameters, incoming, target, plus, out):
            out[1] = 0
            for i in range(len(incoming)):
                if i != target:
                    out[0] = plus(out[0] + incoming[i, 0], out[1] + incoming[i, 1])
                    out[1] += incoming[i, 0]

    graph, gains = distbp.FactorGraph(), np.random.default_rng(1).normal(size=(32, 32)) * (not tied)
    x = graph.add_variables(gains.shape)
    graph.add_unary(x, LogTable(np.stack((0 * gains, gains), -1)))
    graph.add_factors(np.vstack((x, x.T)), ExactlyOne())
    best = gains[linear_sum_assignment(gains, maximize=True)].sum()
    decoded = distbp.map_assignment(graph, max_iterations=300, **where)
    assert decoded.log_value == pytest.approx(best)
    found = distbp.marginals(graph, tolerance=1e-9, **where)
    np.testing.assert_allclose([found.beliefs[x][..., 1].sum(axis) for axis in (0, 1)], 1, 1e-6)
    assert found.log_z == pytest.approx(distbp.marginals(graph).log_z)


@pytest.mark.slow
def test_messages_that_have_not_converged_give_no_log_z():
    own, _, _ = twins(np.random.default_rng(0), [2, 3, 2, 3], [[0, 1, 2], [1, 2, 3], [3, 0]])
    result = distbp.marginals(own, method="loopy", max_iterations=1)
    assert (result.report.converged, result.log_z) == (False, None)
    assert "not converged" in result.log_z_reason


@pytest.mark.slow
def test_a_solver_takes_new_parameters_for_a_message():
    own, _, _ = twins(np.random.default_rng(0), [2, 3, 2, 3], [[1, 2, 3]])
    with distbp.Solver(own, method="loopy") as solver:
        for potential in (Total(*np.cos(range(9))), Spread(1, 1), Total(*np.sin(range(12)))):
            solver.marginals()
            own.set_factors(1, potential)
            assert solver.marginals().log_z == pytest.approx(distbp.marginals(own).log_z)


@pytest.mark.slow
def test_a_noisy_or_needs_no_exact_maximum():
    class NoisyOr(Potential):
        """The last variable is off with the probability prod(parameters ** states)."""

        exact_maximum = False

        @staticmethod
        def log_value(parameters, states):
            off = (np.log(parameters) * states[:-1]).sum()
            return np.log(-np.expm1(off)) if states[-1] else off

        @staticmethod
        def message(parameters, incoming, target, plus, out):
            total = off = 0.0
            for i in range(len(parameters)):
                if i != target:
                    total += np.logaddexp(incoming[i, 0], incoming[i, 1])
                    off += np.logaddexp(incoming[i, 0], incoming[i, 1] + np.log(parameters[i]))
            for s in range(2):
                low = off + (s * np.log(parameters[target]) if target < len(parameters) else 0)
                high = total + np.log(-np.expm1(low - total))
                if target < len(parameters):
                    out[s] = plus(low + incoming[-1, 0], high + incoming[-1, 1])
                else:
                    out[s] = high if s else low

    graph, misses = distbp.FactorGraph(), np.linspace(0.5, 0.9, 40)
    x = graph.add_variables(41)
    graph.add_unary(x[:-1], distbp.Table([0.99, 0.01]))
    graph.add_factors([x], NoisyOr(*misses))
    assert distbp.marginals(graph, {40: 1}).log_z == pytest.approx(
        np.log(1 - np.prod(0.99 + 0.01 * misses))
    )
    best = distbp.map_assignment(graph, {40: 1})
    (cause,) = np.flatnonzero(best.states[:-1])  # which one is up to the approximation
    assert best.log_value == pytest.approx(np.log(0.99**39 * 0.01 * (1 - misses[cause])))


def _uncompiled(parameters, incoming, target, plus, out):
    out[0] = stats.norm.logpdf(1)


def _out_of_bounds(parameters, incoming, target, plus, out):
    out[2] = 0


def _subtracting(parameters, incoming, target, plus, out):
    out[0] = out[1] = incoming[:, 0].sum()
    for i in range(len(incoming)):
        if i != target:
            out[0] = plus(out[0], out[1] - incoming[i, 0] + incoming[i, 1])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "message"),
    [(_uncompiled, "does not compile"), (_out_of_bounds, "IndexError"), (_subtracting, "nan")],
)
def test_a_wrong_message_is_refused_when_it_is_added(function, message):
    with pytest.raises(InputError, match=f"Wrong.message.*{message}"):
        one_choice(40, type("Wrong", (AtMostOne,), {"message": staticmethod(function)}))


@pytest.mark.slow
@pytest.mark.parametrize("solve", [distbp.marginals, distbp.map_assignment])
@pytest.mark.parametrize("where", [{}, {"shards": 2}])
def test_a_message_that_fails_later_names_its_class(solve, where):
    class Fragile(Potential):
        @staticmethod
        def log_value(parameters, states):
            return 0.0

        @staticmethod
        def message(parameters, incoming, target, plus, out):
            out[:] = plus(incoming[1 - target, 0], incoming[1 - target, 1]) + 0 / parameters[0]

    graph = distbp.generate.grid((4,))
    graph.add_factors([[0, 2], [1, 3]], Fragile([1, 0]))
    with pytest.raises(InputError, match=r"Fragile.message gave NaN.*\[0.\]"):
        solve(graph, method="loopy", **where)
