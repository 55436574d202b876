import numpy as np
import pytest
from scipy.special import logsumexp

import distbp
from distbp.hmm import HMM
from tests import oracles


def random_model(random, states, zeros):
    transition = random.dirichlet(np.ones(states), states)
    if zeros:
        transition = np.triu(transition) + 3 * np.eye(states)
    rows = (random.dirichlet(np.ones(states)), transition / transition.sum(axis=1, keepdims=True))
    return HMM(*rows, random.dirichlet(np.ones(5), states))


def check(model, logs, **given):
    with np.errstate(divide="ignore"):
        table, unaries = np.log(model.transition), logs.copy()
        unaries[0] += np.log(model.start)
    posterior, log_z = oracles.chain_marginals(unaries, table)
    np.testing.assert_allclose(model.smooth(**given), posterior, atol=1e-9)
    assert model.log_likelihood(**given) == pytest.approx(log_z, rel=1e-11)
    half = len(logs) // 2
    np.testing.assert_allclose(
        model.filter(**given)[half],
        oracles.chain_marginals(unaries[: half + 1], table)[0][-1],
        atol=1e-9,
    )
    best, path = unaries[0], model.viterbi(**given)
    for unary in unaries[1:]:
        best = (best[:, None] + table).max(axis=0) + unary
    assert unaries[np.arange(len(path)), path].sum() + table[
        path[:-1], path[1:]
    ].sum() == pytest.approx(best.max())


@pytest.mark.parametrize("states", [1, 3, 4, pytest.param(21, marks=pytest.mark.slow)])
@pytest.mark.parametrize("zeros", [False, True])
def test_against_a_plain_forward_backward_pass(states, zeros):
    random = np.random.default_rng(states)
    model = random_model(random, states, zeros)
    for steps in (1, 1500):
        obs = random.integers(5, size=steps)
        check(model, np.log(model.emission.T[obs]), obs=obs)
        for scale in (1, 900):
            logs = scale * random.normal(size=(steps, states)) - 2000
            check(model, logs, log_likelihoods=logs)


@pytest.mark.slow
def test_a_state_that_underflows_can_still_win():
    model = HMM([0.5, 0.5], np.eye(2), [[0.9, 0.1], [0.1, 0.9]])
    obs = [0] * 1000 + [1] * 1001
    np.testing.assert_allclose(model.smooth(obs), [[0.1, 0.9]] * 2001)
    assert model.log_likelihood(obs) == pytest.approx(
        1000 * np.log(0.09) + logsumexp(np.log([0.05, 0.45]))
    )


def test_a_ragged_batch_equals_its_sequences():
    random = np.random.default_rng(0)
    model = random_model(random, 3, False)
    batch = [random.integers(5, size=size) for size in (30_000, 0, 1, 50_000, 7)]
    for query in (model.smooth, model.filter, model.viterbi, model.log_likelihood):
        for together, obs in zip(query(batch), batch, strict=True):
            np.testing.assert_array_equal(together, query(obs))
    joined = model.viterbi(np.concatenate(batch), lengths=list(map(len, batch)))
    np.testing.assert_array_equal(joined, np.concatenate(model.viterbi(batch)))


def test_impossible_and_invalid_observations():
    model = HMM([1, 0], np.eye(2), np.eye(2))
    assert model.log_likelihood([[0, 1], [0, 0]]).tolist() == [-np.inf, 0]
    for query in (model.smooth, model.viterbi):
        with pytest.raises(distbp.InputError, match="step 1 of sequence 1"):
            query([[0], [0, 1]])
    with pytest.raises(distbp.InputError, match="step 1 has 2"):
        model.smooth([0, 2])
    with pytest.raises(distbp.InputError, match="sums to 2, not to 1"):
        HMM([1, 1], np.eye(2))


@pytest.mark.parametrize("zeros", [False, True])
def test_a_step_of_baum_welch_matches_the_sum_over_all_paths(zeros):
    model, batch = random_model(np.random.default_rng(1), 3, zeros), [[0, 4, 2, 2, 1], [3, 1]]
    counts = [np.zeros(3), np.zeros((3, 3)), np.zeros((3, 5))]
    for obs in batch:
        paths = np.indices([3] * len(obs)).reshape(len(obs), -1).T
        places = [(paths[:, :1],), (paths[:, :-1], paths[:, 1:]), (paths, obs)]
        tables = (model.start, model.transition, model.emission)
        weights = np.prod(
            [t[at].prod(axis=1) for t, at in zip(tables, places, strict=True)], axis=0
        )
        for count, at in zip(counts, places, strict=True):
            np.add.at(count, at, weights[:, None] / weights.sum())
    model.fit(batch, max_iterations=1)
    for found, count in zip((model.start, model.transition, model.emission), counts, strict=True):
        np.testing.assert_allclose(found, count / count.sum(axis=-1, keepdims=True))
    assert (np.diff(model.fit(batch, max_iterations=30).log_likelihoods) > -1e-12).all()
