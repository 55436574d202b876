"""Structured potentials against their dense tables."""

import numpy as np
import pytest

import distbp
from tests import oracles

POTENTIALS = [
    (distbp.TruncatedLinear, 1, [0, 0.4, 1, 2, 3.5, 7, 21, np.inf]),
    (distbp.TruncatedQuadratic, 2, [0.5, 1, 7, 16, 400, np.inf]),
]


def pair(counts, unaries, potential):
    graph = distbp.FactorGraph()
    x = graph.add_variables((*unaries[0].shape[:1], 2), counts)
    for end, unary in enumerate(unaries):
        graph.add_unary(x[:, end], distbp.LogTable(unary))
    graph.add_factors(x, potential)
    return graph


@pytest.mark.parametrize(
    "counts", [(2, 2), (3, 3), (5, 19), (16, 16), (17, 4), (70, 70), (1000, 1000)]
)
@pytest.mark.parametrize("scale", [0.3, 300.0])
def test_messages_equal_those_of_the_dense_table(counts, scale, as_large):
    """Each factor joins two variables of its own, so beliefs show its messages."""
    random = np.random.default_rng(counts)
    apart = np.abs(np.subtract.outer(*map(np.arange, counts)))
    for kind, power, caps in POTENTIALS:
        for cap in caps:
            weights = (
                scale * np.array([1, 0.01, -0.5, 0]) / (min(cap, apart.max() ** power) or 1) * 4
            )
            unaries = [scale * random.normal(size=(4, count)) for count in counts]
            unaries[0][:, 1] = -np.inf
            tables = -weights[:, None, None] * np.minimum(apart**power, cap)
            joint = tables + unaries[0][:, :, None] + unaries[1][:, None, :]
            top = joint.max(axis=(1, 2))
            joint = np.exp(joint - top[:, None, None])
            graph = pair(counts, unaries, kind(weights, cap))
            result = distbp.marginals(graph, method="loopy")
            assert result.log_z == pytest.approx(
                (top + np.log(joint.sum(axis=(1, 2)))).sum(), abs=1e-4
            )
            joint /= joint.sum(axis=(1, 2), keepdims=True)
            for end in range(2):
                beliefs = result.beliefs[np.arange(end, 8, 2)]
                np.testing.assert_allclose(beliefs, joint.sum(axis=2 - end), rtol=3e-5, atol=1e-12)
            for method in ("loopy", "trws"):
                best = distbp.map_assignment(graph, method=method)
                assert best.log_value == pytest.approx(top.sum(), rel=1e-6)
            assert best.bound == pytest.approx(top.sum(), abs=1e-3 * scale)


@pytest.mark.parametrize(
    ("shape", "neighbours", "reach"),
    [((4, 5), 4, 1), ((4, 5), 8, 2), ((3, 4, 2), 6, 1), ((3, 4, 2), 26, 3)],
)
def test_grid_neighbourhoods_with_a_mask(shape, neighbours, reach):
    mask = np.random.default_rng(0).random(shape) < 0.8
    x = np.arange(mask.size).reshape(shape)
    cells = np.argwhere(np.ones(shape))
    steps = np.abs(cells[:, None] - cells)
    near = (steps.max(axis=2) == 1) & (steps.sum(axis=2) <= reach) & np.outer(mask, mask)
    edges = distbp.grid_edges(x, neighbours, mask)
    assert sorted(map(sorted, edges.tolist())) == np.argwhere(np.triu(near)).tolist()


@pytest.mark.slow
def test_an_infinite_weight_does_not_leak_into_the_table_beside_it():
    for seed in range(20):
        random = np.random.default_rng(seed)
        model = oracles.Model(
            [np.array([0, -np.inf]) if v == 0 else np.zeros(2) for v in range(9)], []
        )
        for child, weight in enumerate(random.permutation([np.inf] * 3 + [-1] + [np.nan] * 4), 1):
            scope = (int(random.integers(child)), child)
            if np.isnan(weight):
                model.factors.append((scope, random.normal(size=(2, 2))))
            else:
                model.add_potts(scope, weight)
        result = distbp.marginals(model.graph(), method="loopy")
        np.testing.assert_allclose(result.beliefs[:], oracles.marginals(model.joint()), atol=1e-6)
