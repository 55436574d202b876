"""Independent answers: brute force and a textbook belief propagation, in float64 NumPy."""

import dataclasses
import functools

import numpy as np
from scipy.special import logsumexp

import distbp


@dataclasses.dataclass
class Model:
    """Plain lists, so that the oracles share nothing with FactorGraph."""

    unaries: list  # a log vector per variable
    factors: list  # (scope, log table)
    potts: dict = dataclasses.field(default_factory=dict)  # factor number -> weight

    def graph(self):
        graph = distbp.FactorGraph()
        graph.add_variables(len(self.unaries), [len(unary) for unary in self.unaries])
        for variable, unary in enumerate(self.unaries):
            graph.add_unary(variable, distbp.LogTable(unary))
        for number, (scope, table) in enumerate(self.factors):
            structured = number in self.potts
            potential = distbp.Potts(self.potts[number]) if structured else distbp.LogTable(table)
            graph.add_factors([scope], potential)
        return graph

    def add_potts(self, scope, weight):
        a, b = np.indices([len(self.unaries[v]) for v in scope])
        self.potts[len(self.factors)] = weight
        self.factors.append((scope, np.where(a != b, -weight, 0.0)))

    def joint(self):
        axes = np.indices([len(unary) for unary in self.unaries], sparse=True)
        terms = [*(((v,), unary) for v, unary in enumerate(self.unaries)), *self.factors]
        return sum(table[tuple(axes[v] for v in scope)] for scope, table in terms)


def marginal(joint, scope):
    others = tuple(axis for axis in range(joint.ndim) if axis not in scope)
    kept = np.exp(logsumexp(joint, axis=others) - logsumexp(joint))
    return kept.transpose(np.argsort(np.argsort(scope)))


def padded(rows):
    width = max(map(len, rows))
    return np.array([np.pad(row, (0, width - len(row))) for row in rows])


def marginals(joint):
    return padded([marginal(joint, (variable,)) for variable in range(joint.ndim)])


def log_table(random, shape, flavour):
    if flavour == "ties":
        return np.log(2) * random.integers(0, 2, shape)
    if flavour == "constraints":
        return np.where(random.random(shape) < 0.3, -np.inf, 0.0)
    table = random.normal(size=shape)
    if flavour == "zeros":
        table[random.random(shape) < 0.25] = -np.inf
    if flavour == "extreme":
        table += np.log(10) * random.choice([-300, -30, 0, 0, 300], shape)
    return table * {"weak": 0.25, "strong": 20}.get(flavour, 1)


def random_forest(random, flavour, binary=False, size=9):
    """Shuffled ids, arities 2 to 4, some Potts factors, one-state and isolated variables."""
    counts = [2] * size if binary else random.choice([1, 2, 2, 3, 3, 5], size)
    flat = flavour == "constraints"
    model = Model([np.zeros(n) if flat else log_table(random, n, flavour) for n in counts], [])
    fresh, placed = list(random.permutation(size)), []
    while fresh:
        if not placed or random.random() < 0.12:
            placed.append(fresh.pop())
            continue
        joining = 1 if binary else min(len(fresh), random.choice([1, 1, 1, 2, 3]))
        new = [fresh.pop() for _ in range(joining)]
        scope = tuple(random.permutation([random.choice(placed), *new]).tolist())
        placed += new
        if len(scope) == 2 and random.random() < 0.3:
            model.add_potts(scope, -min(log_table(random, 1, flavour)[0], 700))
        else:
            model.factors.append((scope, log_table(random, [counts[v] for v in scope], flavour)))
    return model


def random_loopy(random, size, counts, arities, flavour="weak", factors=1.5):
    states = random.choice(counts, size)
    model = Model([random.normal(size=count) for count in states], [])
    for _ in range(int(factors * size)):
        scope = tuple(random.choice(size, random.choice(arities), replace=False).tolist())
        if len(scope) == 2 and random.random() < 0.3:
            model.add_potts(scope, log_table(random, 1, flavour)[0])
        else:
            model.factors.append((scope, log_table(random, states[list(scope)], flavour)))
    return model


def plain_bp(model, tolerance=1e-11):
    """Synchronous sum-product on positive tables: beliefs, and log Z from the Bethe entropy."""
    messages = [[np.zeros(size) for size in table.shape] for _, table in model.factors]
    for _ in range(1000):
        totals = [unary.copy() for unary in model.unaries]
        for (scope, _), sent in zip(model.factors, messages, strict=True):
            for variable, message in zip(scope, sent, strict=True):
                totals[variable] += message
        change, joints = 0, []
        for (scope, table), sent in zip(model.factors, messages, strict=True):
            cavities = [totals[v] - message for v, message in zip(scope, sent, strict=True)]
            joint = np.exp(table + functools.reduce(np.add.outer, cavities))
            joints.append(joint / joint.sum())
            for axis, cavity in enumerate(cavities):
                new = np.log(np.einsum(joint, range(joint.ndim), [axis])) - cavity
                change = max(change, np.abs(new - new.max() - sent[axis]).max())
                sent[axis] = new - new.max()
        if change < tolerance:
            break
    else:
        raise AssertionError("the reference did not converge")
    beliefs = [np.exp(total - logsumexp(total)) for total in totals]
    degrees = np.bincount([v for scope, _ in model.factors for v in scope], minlength=len(totals))
    log_z = sum(
        (b * (t - np.log(b))).sum() for b, (_, t) in zip(joints, model.factors, strict=True)
    )
    for belief, unary, degree in zip(beliefs, model.unaries, degrees, strict=True):
        log_z += (belief * (unary + (degree - 1) * np.log(belief))).sum()
    return padded(beliefs), log_z


def chain_marginals(unaries, table):
    """Forward-backward in logarithms: (marginals, log Z)."""
    forward, backward = np.zeros_like(unaries), np.zeros_like(unaries)
    for step in range(1, len(unaries)):
        passed = forward[step - 1] + unaries[step - 1]
        forward[step] = np.logaddexp.reduce(passed[:, None] + table, axis=0)
        backward[-step - 1] = np.logaddexp.reduce(table + backward[-step] + unaries[-step], axis=1)
    joint = forward + backward + unaries
    return np.exp(joint - logsumexp(joint, axis=1, keepdims=True)), logsumexp(joint[0])
