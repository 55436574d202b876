"""Potts models on grids, with a sampler and a log Z that share no code with distbp."""

import numpy as np
from scipy.sparse import coo_array, csgraph

import distbp
from distbp import learn


def edges_of(shape):
    x = np.arange(np.prod(shape)).reshape(shape)
    pairs = ((x[:-1], x[1:]), (x[:, :-1], x[:, 1:]))
    return np.concatenate([np.stack(pair, -1).reshape(-1, 2) for pair in pairs])


def potts(shape, states=2, signs=None, prefix=""):
    """The field favours the last state, and the coupling favours equal ones."""
    graph = distbp.FactorGraph()
    x, model = graph.add_variables(shape, states), learn.LogLinear(graph)
    model.add_features(x[..., None], prefix + "field", np.eye(states)[:, -1:])
    equal = np.eye(states)[..., None]
    equal = equal if signs is None else signs[:, None, None, None] * equal
    model.add_features(edges_of(shape), prefix + "coupling", equal)
    return model


def swendsen_wang(shape, states, field, coupling, count, seed=0, thinning=5):
    """(count, variables). `field` is one for all or one for each variable."""
    random, edges, size = np.random.default_rng(seed), edges_of(shape), np.prod(shape)
    x, samples = random.integers(states, size=size), []
    for _ in range(60 + count * thinning):
        bonds = edges[
            (np.diff(x[edges]) == 0)[:, 0] & (random.exponential(size=len(edges)) < coupling)
        ]
        links = coo_array((np.ones(len(bonds)), bonds.T), (size, size))
        clusters, labels = csgraph.connected_components(links, directed=False)
        scores = random.gumbel(size=(clusters, states))
        scores[:, -1] += np.bincount(labels, np.broadcast_to(field, size))
        samples.append(x := scores.argmax(axis=1)[labels])
    return np.array(samples[60::thinning])


def transfer_log_z(shape, states, field, coupling):
    """By a transfer matrix, one cell at a time. `coupling` is one for all or one for each edge."""
    (height, width), equal = shape, np.eye(states)
    coupling = np.broadcast_to(coupling, len(edges_of(shape)))
    down = np.vstack((np.zeros(width), coupling[: (height - 1) * width].reshape(-1, width)))
    along = coupling[(height - 1) * width :].reshape(height, -1)
    row, log_z = np.full(states**width, float(states) ** -width), 0.0
    for y, x in np.ndindex(shape):
        row = np.exp(down[y, x] * equal + field * equal[-1, :, None]) @ row.reshape(
            states**x, states, -1
        )
        if x:
            row = row.reshape(states ** (x - 1), states, states, -1)
            row = row * np.exp(along[y, x - 1] * equal)[..., None]
        log_z += np.log(total := row.sum())
        row /= total
    return log_z


def true_log_likelihood(shape, states, samples, weights, signs=1):
    field, coupling = (np.ravel(weights[name])[0] for name in ("field", "coupling"))
    equal = np.diff(samples[:, edges_of(shape)])[..., 0] == 0
    score = field * (samples == states - 1).sum() + (coupling * signs * equal).sum()
    return score - len(samples) * transfer_log_z(shape, states, field, coupling * signs)
