"""Maximum likelihood for log-linear models.

log p(x) = weights . features(x) - log Z. Where some of x is missing, the first term becomes the
log Z of the graph with the rest observed.
"""

import bisect
import collections
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from distbp.errors import ContradictionError, InputError
from distbp.learn.features import Features, LogLinear, Space
from distbp.learn.objective import BATCH_VARIABLES, Objective, Value, runs, settings
from distbp.learn.result import Fit
from distbp.model import flat
from distbp.model.arrays import integers, rectangular
from distbp.model.evidence import Observations
from distbp.model.graph import FactorGraph
from distbp.model.groups import merge
from distbp.options import Options, settled

Models = LogLinear | Sequence[LogLinear]
Weights = Mapping[str, ArrayLike]

_COUNTED = 1 << 22  # entries
_FLAT = 1e-8  # the tolerance at which a failed line search is still the optimum


def fit(
    models: Models,
    states: Any,
    *,
    l2: float = 1.0,
    weights: Weights | None = None,
    tolerance: float = 1e-9,
    max_iterations: int = 500,
    **options: Any,
) -> Fit:
    """Maximise log p(states) - l2 / 2 * |weights|^2 by L-BFGS, from `weights` or from zeros.

    Give one model and `states` (samples, variables), or a list of models and the states of each.
    A state of -1 is missing. It ends when steps gain less than `tolerance` of the objective.
    """
    from scipy.optimize import minimize

    checked = settings(tolerance, max_iterations, options)
    if not 0 <= l2 < math.inf:
        raise InputError(f"l2 must be 0 or more; got {l2}")
    data = _Data(models, states)
    if not data.space.size:
        raise InputError("the models have no weights to learn; see add_features")
    start = np.zeros(data.space.size) if weights is None else data.space.pack(weights)
    # In these units no weight's own curvature is far from 1, whatever its features' scale.
    curvature = l2 + data.variances
    units = np.where(curvature > 0, curvature, 1) ** -0.5
    tried: list[_Point] = []
    with data.objective(checked) as objective:

        def loss(scaled: np.ndarray) -> tuple[float, np.ndarray]:
            parameters = scaled * units
            value = data.likelihood(objective, parameters)
            total = value.log_z - l2 / 2 * (parameters @ parameters)
            slope = (value.gradient - l2 * parameters) * units
            tried[1:] = [_Point(parameters, value, total, float(slope @ slope) / 2)]
            history.extend([] if history else [total])
            return -total, -slope

        def note(_: np.ndarray) -> None:
            """`tried` has the last step's point, then the latest one that was evaluated."""
            if tried[-1].total < history[-1]:  # loopy BP has jumped to another fixed point
                raise StopIteration
            tried[0] = tried[-1]
            history.append(tried[0].total)
            if settled(history, tolerance) and tried[0].is_flat(tolerance):
                raise StopIteration

        history: list[float] = []
        limits = {"maxiter": max_iterations, "maxfun": 2**31 - 1, "ftol": 0, "gtol": 1e-12}
        minimize(loss, start / units, jac=True, method="L-BFGS-B", callback=note, options=limits)
    parameters, last, *_ = tried[0]
    if not last.converged:
        reason = "inference did not converge"
    elif len(history) > max_iterations and not settled(history, tolerance):
        reason = "iteration limit"
    else:
        reason = "converged" if tried[0].is_flat(max(tolerance, _FLAT)) else "stalled"
    return Fit(data.space.unpack(parameters), last.log_z, history, reason, last.exact)


class _Point(NamedTuple):
    parameters: np.ndarray
    value: Value
    total: float  # with the prior
    promise: float  # what a step along the gradient would gain at a curvature of 1

    def is_flat(self, tolerance: float) -> bool:
        return self.promise <= tolerance * max(abs(self.total), 1)


def log_likelihood(
    models: Models, states: Any, weights: Weights, **options: Any
) -> tuple[float, dict[str, np.ndarray]]:
    """log p(states), and its gradient by the name of the weights."""
    data = _Data(models, states)
    parameters = data.space.pack(weights)
    with data.objective(settings(1, 1, options)) as objective:
        value = data.likelihood(objective, parameters)
    return value.log_z, data.space.unpack(value.gradient)


class _Example(NamedTuple):
    number: int
    graph: FactorGraph
    terms: list[Features]
    observed: np.ndarray | None


@dataclasses.dataclass
class _Examples:
    """A batch."""

    examples: Sequence[_Example]
    weight: float

    @property
    def entries(self) -> int:
        return sum(term.entries for example in self.examples for term in example.terms)

    def build(self) -> tuple[FactorGraph, list[Features]]:
        graph, groups, unaries = FactorGraph(), [], []
        states = [example.graph.states for example in self.examples]
        graph.add_variables(sum(map(len, states)), np.concatenate(states))
        alike = collections.defaultdict(list)
        for (_, part, terms, observed), first in zip(self.examples, self._firsts(), strict=False):
            unaries.append(Observations(part, observed).log_unary())
            groups += [dataclasses.replace(g, scopes=g.scopes + first) for g in part.groups]
            graph.log_constant += part.log_constant
            for term in terms:
                alike[term.kind].append((term, first))
        graph.log_unary[:] = np.concatenate(unaries)
        graph.groups += merge(groups)[0]
        return graph, [Features.join(*zip(*parts, strict=True)) for parts in alike.values()]

    def halves(self) -> list["_Examples"]:
        middle = len(self.examples) // 2
        parts = (self.examples[:middle], self.examples[middle:])
        return [_Examples(part, self.weight) for part in parts if middle]

    def explain(self, error: Exception) -> Exception:
        if not isinstance(error, ContradictionError):
            return error
        firsts = self._firsts()
        at = bisect.bisect(firsts, error.variable) - 1
        example = self.examples[at]
        cause = example.graph.contradiction(error.variable - firsts[at])
        return InputError(f"model {example.number}: {cause}")

    def _firsts(self) -> list[int]:
        return flat.starts([example.graph.num_variables for example in self.examples]).tolist()


class _Data:
    """Examples, reduced to the likelihood's terms: constant + weights . counts + sum of log Z."""

    def __init__(self, models: Models, states: Any) -> None:
        if not isinstance(models, Sequence):
            models, states = [models], [states]
        if not all(isinstance(model, LogLinear) for model in models):
            raise InputError("expected a LogLinear, or a list of them")
        if len(models) != len(states) or not len(models):
            raise InputError(f"there are {len(models)} models, and states for {len(states)}")
        self.space, self._constant = Space(models), 0.0
        self.variances = np.zeros(self.space.size)  # of the features, under uniform states
        self._counts, self._waiting = np.zeros(self.space.size), 0
        self._seen: dict[Any, list[tuple[Features, np.ndarray, int]]] = collections.defaultdict(
            list
        )
        self._examples: dict[int, list[_Example]] = collections.defaultdict(list)  # by weight
        for number, (model, given) in enumerate(zip(models, states, strict=True)):
            graph, terms = model.graph, self.space.terms(model)
            samples = _samples(graph, given, number)
            self._examples[-len(samples)].append(_Example(number, graph, terms, None))
            whole = samples.min(axis=1) >= 0
            self._observe(graph, terms, samples[whole].T, number, whole)
            if not whole.all():
                rows, counts = np.unique(samples[~whole], axis=0, return_counts=True)
                for row, count in zip(rows, counts.tolist(), strict=True):
                    self._examples[count].append(_Example(number, graph, terms, row))
        self._count()

    def _observe(
        self,
        graph: FactorGraph,
        terms: list[Features],
        columns: np.ndarray,
        number: int,
        whole: np.ndarray,
    ) -> None:
        """`columns` is (variables, samples), of the samples that are `whole`."""
        fixed = graph.log_constant + graph.log_unary[graph.offsets[:-1, None] + columns].sum(axis=0)
        fixed += sum(group.log_values(columns).sum(axis=0) for group in graph.groups)
        for row in np.flatnonzero(whole)[fixed == -math.inf][:1]:
            raise InputError(
                f"model {number}: its fixed factors give sample {row} probability zero"
            )
        self._constant += fixed.sum()
        for term in terms:
            entries = np.arange(len(term.scopes))[:, None]
            for variables, count in zip(term.scopes.T, term.states, strict=True):
                entries = entries * count + columns[variables]
            seen = np.bincount(entries.ravel(), None, term.entries)
            self._seen[term.kind].append((term, seen, len(whole)))
            self._waiting += term.entries
        if self._waiting > _COUNTED:
            self._count()

    def _count(self) -> None:
        """Many terms at a time, since each call touches all of their weights."""
        while self._seen:
            terms, seen, samples = zip(*self._seen.popitem()[1], strict=True)
            joined = Features.join(terms, [0] * len(terms))
            joined.add_expectation(np.concatenate(seen, dtype=float), self._counts)
            uniform = np.repeat(samples, [term.entries for term in terms]) / math.prod(
                joined.states
            )
            joined.squared().add_expectation(uniform, self.variances)
        self._waiting = 0

    def objective(self, options: Options) -> Objective:
        batches = [
            _Examples(examples[run], weight)
            for weight, examples in self._examples.items()
            for run in runs([example.graph.num_variables for example in examples], BATCH_VARIABLES)
        ]
        return Objective(batches, options)

    def likelihood(self, objective: Objective, parameters: np.ndarray) -> Value:
        value = objective(parameters)
        total = float(self._constant + parameters @ self._counts + value.log_z)
        return value._replace(log_z=total, gradient=self._counts + value.gradient)


def _samples(graph: FactorGraph, given: Any, number: int) -> np.ndarray:
    """(samples, variables). One sample may have any shape, such as a picture's."""
    states = rectangular(given, "states")
    states = integers(
        states.view(np.uint8) if states.dtype == bool else states, "the indices of states"
    )
    count = graph.num_variables
    if not states.size or count not in (states.size, math.prod(states.shape[1:])):
        raise InputError(
            f"model {number} has {count:,} variables, so its states need the shape "
            f"(samples, {count}), not {states.shape}"
        )
    states = states.reshape(-1, count)
    for sample, variable in np.argwhere((states < -1) | (states >= graph.states))[:1]:
        raise InputError(
            f"model {number}, sample {sample}: variable {graph.title(variable)} has no state "
            f"{states[sample, variable]}"
        )
    return states
