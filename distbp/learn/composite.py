"""A composite likelihood: a sum of conditional log-likelihoods that need no log Z of the model.

Each term is a true conditional, so the maximum is consistent at any strength of the couplings.

- A whole sample gives Besag's pseudo-likelihood, the sum of log p(x_v | all others).
- A sample with missing states gives log p(one half of its observed states | the other half), both
  ways round. The given half pins BP to the sample's own mode.
- Neither sees which mode a sample is in, which is nearly all that it tells about a weak field. So
  each connected component adds log p(x | x is one of its cyclic shifts); for spins, x or -x.
"""

import numpy as np

from distbp.learn import kernels
from distbp.learn.bethe import Propagation
from distbp.learn.data import Data, Example, Stack
from distbp.learn.objective import Value

# Completing a sample overstates its mode's lead by some share. That moves a weight by about the
# same share of 1 / variables, so smaller components with missing states get no shifts.
_COMPLETED = 64
_MIXING = 16  # rounds of hashing: a variable's half depends on all states within this distance


class Composite:
    """The terms of whole samples, and the shifts."""

    def __init__(self, data: Data) -> None:
        self._stacks = data.stacks
        self._whole = [np.where(_incomplete(stack), -1, stack.samples) for stack in self._stacks]
        self._shifted = self._whole

    def complete(self, parameters: np.ndarray) -> None:
        """Let samples with missing states have shifts too, by filling in probable states."""
        self._shifted = [whole.copy() for whole in self._whole]
        for stack, shifted in zip(self._stacks, self._shifted, strict=True):
            propagation, part = (
                Propagation(stack.factors, parameters),
                stack.factors.graph.component,
            )
            for given, row in zip(stack.samples, shifted, strict=True):
                if (
                    wanted := (row < 0) & (np.bincount(part, given >= 0) >= _COMPLETED)[part]
                ).any():
                    filled = propagation.completed(given)
                    if stack.graph.log_value(filled) > -np.inf:
                        row[wanted] = filled[wanted]

    def __call__(self, parameters: np.ndarray) -> Value:
        gradient = np.zeros(len(parameters))
        return Value(float(self._terms(parameters, gradient).sum()), gradient, True, True)

    def upper_bound(self, parameters: np.ndarray) -> float:
        """On the log-likelihood, before `complete`.

        p(x) is at most any conditional. Variables without a common factor are independent given
        the rest, and the variables fall into one more such set than any of them has neighbours.
        """
        singles, shifts = self._terms(parameters, np.zeros(len(parameters))).T
        neighbours = [
            np.bincount(f.graph.variable, f.arity[f.graph.factor] - 1).max(initial=0)
            for f, *_ in self._stacks
        ]
        return float(np.minimum(singles / np.add(neighbours, 1), shifts).sum())

    def _terms(self, parameters: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """(stacks, 2): the pseudo-likelihood and the term of the shifts. Adds their gradient."""
        terms = np.empty((len(self._stacks), 2))
        for at, (factors, *_) in enumerate(self._stacks):
            graph, tables = factors.graph, factors.log_tables(parameters)
            slopes, entries = np.zeros(len(tables)), np.empty_like(graph.table_start)
            scores = np.empty((len(graph.period), graph.period.max()))
            terms[at] = (
                kernels.conditionals(graph, tables, self._whole[at], entries, scores[0], slopes),
                kernels.shifts(graph, tables, self._shifted[at], scores, slopes),
            )
            factors.add_gradient(slopes, gradient)
        return terms


def conditioned(data: Data) -> list[tuple[int, Example]]:
    """The terms of samples with missing states, as weights of the log Z of examples."""
    terms = []
    for stack in data.stacks:
        if stack.samples.min() >= 0:
            continue
        # A whole component has its terms already. Observing it throughout cancels it here.
        sides = np.where(_incomplete(stack), _halves(stack), -1)
        for sampled, columns in stack.members:
            for row, side in zip(sampled.states, sides[:, columns], strict=True):
                if row.min() < 0:
                    terms.append((2, sampled.example(row)))
                    terms += [(-1, sampled.example(np.where(side == s, -1, row))) for s in (0, 1)]
    return terms


def _incomplete(stack: Stack) -> np.ndarray:
    """(samples, variables): whether the variable's component has a missing state."""
    part = stack.factors.graph.component
    found = np.zeros((len(stack.samples), part.max() + 1), bool)
    samples, variables = np.nonzero(stack.samples < 0)
    found[samples, part[variables]] = True
    return found[:, part]


def _halves(stack: Stack) -> np.ndarray:
    """(samples, variables) of 0 or 1. A hash of the states around each variable decides, so that
    the halves are as good as random, and yet the same in any order of the variables.
    """
    from scipy import sparse

    graph, codes = stack.factors.graph, (stack.samples.T + 2).astype(np.uint64)
    members, shape = (graph.factor, graph.variable), (len(graph.table_start), len(codes))
    scopes = sparse.csr_array((np.ones(len(graph.factor), np.uint64), members), shape)
    for _ in range(_MIXING):
        codes = (codes + scopes.T @ (scopes @ codes)) * np.uint64(0x9E3779B97F4A7C15)
        codes ^= codes >> np.uint64(29)
    return (codes.T >> np.uint64(63)).astype(np.int8)
