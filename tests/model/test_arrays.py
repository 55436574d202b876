"""Arrays that no kernel may see."""

import numpy as np
import pytest
from scipy import sparse

import distbp
import partitioner
from distbp import gaussian, ldpc, vision

RAGGED = [[1, 0], [1]]


def corrupt(form):
    return form(([1.0, 1.0], [0, 10**9], [0, 1, 2]), shape=(2, 2))


@pytest.mark.parametrize(
    "matrix", [corrupt(sparse.csc_array), corrupt(sparse.csr_array), RAGGED, [["a"]], [[None]]]
)
def test_bad_matrices(matrix):
    for call in (ldpc.Code, lambda given: gaussian.solve(given, [1, 1])):
        with pytest.raises(distbp.InputError):
            call(matrix)
    with pytest.raises((ValueError, TypeError)):
        partitioner.partition(matrix, 2)


@pytest.mark.parametrize(
    "call",
    [
        lambda: ldpc.Code([[1, 1]]).decode(RAGGED),
        lambda: ldpc.Code([[1, 1]]).syndrome(RAGGED),
        lambda: ldpc.Code.quasi_cyclic([[0, 1]], 4, [2**62]),
        lambda: ldpc.Code.quasi_cyclic([[0, 1]], 2.5),
        lambda: vision.denoise(RAGGED),
        lambda: vision.denoise(np.eye(4), levels=2.5),
        lambda: distbp.FactorGraph().add_variables(2, labels=3),
        lambda: distbp.marginals(distbp.generate.grid((2, 2)), {0: RAGGED}),
        lambda: distbp.marginals(distbp.generate.grid((2, 2)), ([0, 1], RAGGED)),
    ],
)
def test_bad_arguments(call):
    with pytest.raises(distbp.InputError):
        call()


@pytest.mark.parametrize("seed", range(10))
def test_a_network_refuses_exactly_the_tables_that_close_a_cycle(seed):
    random, network, reach = np.random.default_rng(seed), distbp.BayesianNetwork(), np.eye(12) > 0
    network.add_variables(12, 1)
    for child in random.permutation(12).tolist():
        parents = random.choice(12, 2, replace=False).tolist()
        if reach[child, parents].any():
            with pytest.raises(distbp.InputError, match="its own ancestor"):
                network.set_table(child, [[[1]]], parents)
        else:
            network.set_table(child, [[[1]]], parents)
            reach |= np.outer(reach[:, parents].any(axis=1), reach[child])
