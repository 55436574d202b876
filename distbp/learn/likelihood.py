"""Fitting log-linear models, and their likelihood: the choice of an objective and an estimate."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from distbp.errors import InputError
from distbp.learn import composite
from distbp.learn.ascent import Ascent, Problem
from distbp.learn.bethe import Propagation
from distbp.learn.data import Data, batches
from distbp.learn.factors import has_small_tables
from distbp.learn.features import Space
from distbp.learn.objective import Objective, Value, settings
from distbp.learn.result import Fit, Likelihood
from distbp.learn.samples import Example, Models, independent, paired
from distbp.options import Options

Weights = Mapping[str, ArrayLike]

# The rate of contraction up to which Bethe's likelihood is used. On an Ising grid that is a true
# coupling of 0.5, which it overestimates by 0.07. At a rate of 1 it has several maxima.
_WEAK = 0.85
_SPREAD = 0.02  # the share of a log-likelihood by which the two best kinds of start may differ
_ERROR = 0.05  # of Bethe's log-likelihood: up to 3.7% on critical grids with 2 to 4 states
_ROUGH = 1e-4  # the tolerance of the fit that only serves to fill in missing states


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
    """Learn the weights that maximise log p(states) - l2 / 2 * |weights|^2, by L-BFGS.

    Where inference is not exact, Bethe's estimate stands in for log p if the couplings are weak,
    and a composite likelihood if they are strong. Parts that share no weights are fitted apart.

    Parameters
    ----------
    models
        A `LogLinear`, or a list of them.
    states
        (samples, variables) indices of states, or those of each model in the list. A table goes
        by its column names. A state of -1, None, NaN, a null or a masked one is missing.
    l2
        The precision of the Gaussian prior on each weight.
    weights
        The start, by name. The default is zeros.
    tolerance
        End when steps gain less than this share of the objective.
    max_iterations
        The most steps for each objective.
    **options
        `method`, `schedule`, `damping`, `deterministic`, `memory_limit` and `seed` of the
        inference, and `shards`, `workers`, `address` and `placement_timeout`.

    Returns
    -------
    Fit
        The weights by name as `model`, their `log_likelihood`, and the `objective` that was used.

    Raises
    ------
    InputError
        For states that do not fit their model or have probability zero, or any other option.
    """
    checked = settings(tolerance, max_iterations, options)
    if not 0 <= l2 < math.inf:
        raise InputError(f"l2 must be 0 or more; got {l2}")
    sampled = paired(models, states)
    space = Space(sampled)
    if not space.size:
        raise InputError("the models have no weights to learn; see add_features")
    found = space.unpack(np.zeros(space.size) if weights is None else space.pack(weights))
    fits = [_fit(data, found, l2, checked) for data in map(Data, independent(sampled))]
    for part in fits:
        found |= part.model
    steps = max(len(part.history) for part in fits)
    history = sum(np.pad(part.history, (0, steps - len(part.history)), "edge") for part in fits)
    failure = next(filter(None, (part.log_likelihood_reason for part in fits)), None)
    return Fit(
        found,
        None if failure else sum(part.log_likelihood or 0.0 for part in fits),
        np.asarray(history).tolist(),
        next((part.reason for part in fits if not part.converged), "converged"),
        all(part.exact for part in fits),
        failure,
        any(part.composite for part in fits),
    )


def log_likelihood(models: Models, states: Any, weights: Weights, **options: Any) -> Likelihood:
    """Compute log p(states) and its gradient; Bethe's estimates, where inference is not exact.

    Parameters
    ----------
    models, states, **options
        As for `fit`.
    weights
        Arrays by name, such as a fit's `model`.

    Returns
    -------
    tuple
        The value, and the gradient by the name of the weights. If no estimate can be trusted,
        both are None and the tuple's `reason` says why.

    Raises
    ------
    InputError
        As for `fit`, and for weights that are not given or have the wrong shape.
    """
    checked, sampled = settings(1, 1, options), paired(models, states)
    space = Space(sampled)
    total, gradient = 0.0, space.unpack(space.pack(weights))
    for data in map(Data, independent(sampled)):
        parameters = data.space.pack(weights)
        with _objective(data.free + data.observed, checked) as log_z:
            value = data.likelihood(parameters, log_z(parameters))
        if not value.exact and not _is_weak(data, parameters, value):
            value, failure = _estimate(data, parameters, checked)
            if failure:
                failed = Likelihood((None, None))
                failed.reason = failure
                return failed
        total, gradient = (
            total + min(value.log_z, 0.0),
            gradient | data.space.unpack(value.gradient),
        )
    return Likelihood((total, gradient))


def _fit(data: Data, weights: Weights, l2: float, options: Options) -> Fit:
    """Fit one part, from `weights`."""
    start = data.space.pack(weights)
    problem = Problem(l2, data.variances, options.tolerance, options.max_iterations)
    tabular = all(has_small_tables(model.graph) for model in data.models)
    with _objective(data.free + data.observed, options) as log_z:

        def likelihood(parameters: np.ndarray) -> Value:
            return data.likelihood(parameters, log_z(parameters))

        if len(start):
            found = problem.ascend(likelihood, start, impatient=tabular)
        else:
            found = Ascent(start, fixed := likelihood(start), [fixed.log_z], "converged")
    ended, switched = found.reason in ("converged", "iteration limit"), False
    value, failure = found.value.log_z, None
    if not (found.value.exact or (ended and _is_weak(data, found.parameters, found.value))):
        (value, *_), failure = _estimate(data, found.parameters, options)
        if tabular and len(start):
            rival = _fit_composite(data, problem, start, options)
            (theirs, *_), their_failure = _estimate(data, rival.parameters, options)
            # A composite likelihood is consistent only if the model could have made the data.
            # Otherwise its maximum can be far from the most likely weights.
            if switched := bool(failure) or not value > (1 - _ERROR) * theirs + len(start):
                found, value, failure = rival, theirs, their_failure
    return Fit(
        data.space.unpack(found.parameters),
        None if failure else min(value, 0.0),  # above 0 only by rounding
        found.history,
        found.reason,
        found.value.exact and not switched,
        failure,
        switched,
    )


def _fit_composite(data: Data, problem: Problem, start: np.ndarray, options: Options) -> Ascent:
    local = composite.Composite(data)
    with _objective(composite.conditioned(data), options) as log_z:

        def objective(parameters: np.ndarray) -> Value:
            return Value.total([local(parameters), log_z(parameters)], len(parameters))

        if data.observed:
            start = problem._replace(tolerance=_ROUGH).ascend(objective, start).parameters
            local.complete(start)
        return problem.ascend(objective, start)


@contextlib.contextmanager
def _objective(
    examples: Sequence[tuple[int, Example]], options: Options
) -> Iterator[Callable[[np.ndarray], Value]]:
    """The weighted sum of the examples' log Z."""
    if not examples:
        yield lambda parameters: Value.total([], len(parameters))
        return
    with Objective(batches(examples), options) as objective:
        yield objective


def _is_weak(data: Data, parameters: np.ndarray, likelihood: Value) -> bool:
    """Whether BP has one fixed point, and the likelihood that it gave can be right."""
    return (
        likelihood.converged
        and likelihood.log_z <= 0
        and all(has_small_tables(model.graph) for model in data.models)
        and all(stack.factors.contracts(parameters, _WEAK) for stack in data.stacks)
    )


def _estimate(data: Data, parameters: np.ndarray, options: Options) -> tuple[Value, str | None]:
    """The likelihood under strong couplings, NaN if unknown; and why it is not to be reported."""
    unknown = Value(math.nan, parameters, False, False)
    if not all(has_small_tables(model.graph) for model in data.models):
        return unknown, "the fixed factors are too large to search for BP's other fixed points"
    with _objective(data.observed, options) as log_z:
        parts, spread = [log_z(parameters)], 0.0
    if not parts[0].converged:
        return unknown, "loopy BP does not converge on the missing states at these weights"
    for factors, _, samples, _ in data.stacks:
        found, count = Propagation(factors, parameters).estimate(samples), len(samples)
        if found.failure:
            return unknown, found.failure
        parts.append(Value(-count * found.log_z, -count * found.gradient, False, True))
        spread += count * found.spread
    value = data.likelihood(parameters, Value.total(parts, len(parameters)))
    rounding = 1e-12 * sum(abs(part.log_z) for part in parts)
    if not value.log_z <= composite.Composite(data).upper_bound(parameters) + rounding:
        return unknown, "Bethe's estimate is above a proved bound on the log-likelihood"
    if spread > _SPREAD * -value.log_z + rounding:
        return value, "loopy BP has many fixed points at these weights, which disagree on log Z"
    return value, None
