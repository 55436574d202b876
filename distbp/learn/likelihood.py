"""Fitting log-linear models, and their likelihood: the choice of an objective and an estimate."""

import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Unpack

import numpy as np
from numpy.typing import ArrayLike

from distbp.errors import InputError
from distbp.learn import composite
from distbp.learn.ascent import Ascent, Optimiser
from distbp.learn.bethe import NoEstimateError, Propagation
from distbp.learn.data import Data, batches
from distbp.learn.features import Space
from distbp.learn.objective import InferenceOptions, Objective, Value, checked
from distbp.learn.result import Fit, Likelihood
from distbp.learn.samples import Models, independent, paired
from distbp.methods.em import DEFAULTS
from distbp.model.arrays import number
from distbp.options import SolveOptions
from distbp.runtime.checkpoints import Stateful, fingerprint
from distbp.runtime.run import Run

Weights = Mapping[str, ArrayLike]

_ERROR = 0.05  # of Bethe's log-likelihood: up to 3.7% on critical grids with 2 to 4 states
_SPREAD = 0.02  # by which the two best kinds of start may differ: what that error leaves of 5%
_ROUGH = _ERROR / 100  # the tolerance of a fit that only has to be judged to within that error


def fit(
    models: Models,
    states: Any,
    *,
    l2: float = 1.0,
    weights: Weights | None = None,
    **options: Unpack[SolveOptions],
) -> Fit:
    """Learn the weights that maximise log p(states) - l2 / 2 * |weights|^2, by L-BFGS.

    Where inference is not exact, a composite likelihood stands in for log p, unless Bethe's
    likelihood finds weights that are clearly more likely. Parts that share no weights are fitted
    apart.

    Parameters
    ----------
    models : LogLinear or list of LogLinear
    states : array of shape (samples, variables), table, or a list with one for each model
        The indices of the states. A table goes by its column names. A state of -1, None, NaN, a
        null or a masked one is missing.
    l2 : float
        The precision of the Gaussian prior on each weight.
    weights : mapping from names to arrays, optional
        The start. The default is zeros.
    **options
        The fields of `Options`. `tolerance` (1e-9) bounds the relative gain of the last steps and
        `max_iterations` (500) their number. `method` and its options are those of the inference.

    Returns
    -------
    Fit
        The weights by name as `model`, their `log_likelihood`, and the `objective` that was used.

    Raises
    ------
    InputError
        For states that do not fit their model or have probability zero, an invalid option, or a
        checkpoint of another fit.
    """
    run = Run(checked(DEFAULTS | {"tolerance": 1e-9} | options, SolveOptions))
    if not 0 <= number(l2, "l2") < math.inf:
        raise InputError(f"l2 must be 0 or more; got {l2}")
    space = Space(sampled := paired(models, states))
    if not space.size:
        raise InputError("the models have no weights to learn; see add_features")
    found = space.unpack(start := np.zeros(space.size) if weights is None else space.pack(weights))
    parts = list(map(Data, independent(sampled)))
    state = _State([data.space.pack(found) for data in parts])
    problem = itertools.chain((start, float(l2)), *(model.content() for model in sampled))
    given = {"model, start or prior": problem, "data set": (model.states for model in sampled)}
    run.resume(lambda: {name: fingerprint(items) for name, items in given.items()}, state)
    with run:
        fits = [_fit(run, data, l2, *own) for data, own in zip(parts, state.weights, strict=True)]
        ascents = [part.ascent for part in fits]
        report = run.report(
            "L-BFGS",
            all(part.objective == "likelihood" for part in fits),
            residual=max(ascent.residual for ascent in ascents),
            reason=next((a.reason for a in ascents if a.reason != "converged"), "converged"),
        )
    for data, part in zip(parts, fits, strict=True):
        found |= data.space.unpack(part.weights)
    steps = max(len(ascent.history) for ascent in ascents)
    history = np.sum([np.pad(a.history, (0, steps - len(a.history)), "edge") for a in ascents], 0)
    failure = next(filter(None, (part.failure for part in fits)), None)
    value = None if failure else sum(min(part.log_likelihood, 0.0) for part in fits)
    objective = max((part.objective for part in fits), key=len)  # the furthest from exact
    return Fit(found, value, history.tolist(), report, objective, failure)


def log_likelihood(
    models: Models, states: Any, weights: Weights, **options: Unpack[InferenceOptions]
) -> Likelihood:
    """Compute log p(states) and its gradient; Bethe's estimates, where inference is not exact.

    Parameters
    ----------
    models, states
        As for `fit`.
    weights : mapping from names to arrays
        Such as a fit's `model`.
    **options
        The fields of `Options` that choose, tune and place the inference.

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
    run, sampled = Run(checked(options, InferenceOptions)), paired(models, states)
    space = Space(sampled)
    total, gradient = 0.0, space.unpack(space.pack(weights))
    with run:
        for data in map(Data, independent(sampled)):
            parameters = data.space.pack(weights)
            value = _likelihood(run, data)(parameters)
            try:
                value = value if value.exact else _estimate(run, data, parameters)
            except NoEstimateError as error:
                failed = Likelihood((None, None))
                failed.reason = str(error)
                return failed
            total += min(value.log_z, 0.0)  # above 0 only by rounding
            gradient |= data.space.unpack(value.gradient)
    return Likelihood((total, gradient))


class _State(Stateful):
    """For each part, the weights by the likelihood and by the composite one (NaN until begun)."""

    def __init__(self, starts: list[np.ndarray]) -> None:
        self.weights = [np.stack((start, np.full(len(start), np.nan))) for start in starts]

    def state(self) -> list[np.ndarray]:
        return self.weights


class _Part(NamedTuple):
    objective: str
    weights: np.ndarray
    ascent: Ascent
    log_likelihood: float
    failure: str | None  # why that is not to be reported


def _fit(run: Run, data: Data, l2: float, weights: np.ndarray, rival: np.ndarray) -> _Part:
    """Fit one part: `weights` by its likelihood and, unless that is exact, `rival` too."""
    optimiser, likelihood = Optimiser(run, l2, data.variances), _likelihood(run, data)
    value = likelihood(weights)

    def result(objective: str, at: np.ndarray, ascent: Ascent) -> _Part:
        try:
            return _Part(objective, at, ascent, _estimate(run, data, at).log_z, None)
        except NoEstimateError as error:
            return _Part(objective, at, ascent, error.rough, str(error))

    if value.exact or not (data.has_small_tables and len(weights)):
        ascent = optimiser.ascend(likelihood, weights, value)
        if ascent.value.exact:
            return _Part("likelihood", weights, ascent, ascent.value.log_z, None)
        return result("Bethe likelihood", weights, ascent)
    if np.isnan(rival[0]):
        ascent = optimiser.ascend(likelihood, weights, value, _ROUGH, impatient=True)
        if limit := optimiser.exhausted:
            ascent = ascent._replace(residual=math.inf, reason=limit)
            return result("Bethe likelihood", weights, ascent)
        value, rival[:] = ascent.value, weights
    ascent = optimiser.ascend(composite.objective(run, data, weights), rival)
    best = result("composite likelihood", rival, ascent)
    # A composite likelihood is consistent only if the model could have made the data. Otherwise
    # its maximum can be far from the most likely weights. Overfitting gains about 1 a weight.
    # Hard constraints can freeze a variable given the rest, so that its conditional tells nothing.
    margin = 0 if any(stack.factors.has_constraints for stack in data.stacks) else _ERROR
    needed = (1 - margin) * best.log_likelihood + len(weights)
    if value.log_z > needed and not optimiser.exhausted:
        ascent = optimiser.ascend(_likelihood(run, data), weights, impatient=True)
        bethe = result("Bethe likelihood", weights, ascent)
        if not bethe.failure and bethe.log_likelihood > needed:
            return bethe
    return best


def _likelihood(run: Run, data: Data) -> Callable[[np.ndarray], Value]:
    """Return the log-likelihood as a function of the weights, with the log Z of one solve."""
    log_z = Objective(run, batches(data.free + data.observed))
    return lambda parameters: data.likelihood(parameters, log_z(parameters))


def _estimate(run: Run, data: Data, parameters: np.ndarray) -> Value:
    """Return the log-likelihood by BP's fixed points, or raise `NoEstimateError`."""
    if not data.has_small_tables:
        raise NoEstimateError("the fixed factors are too large to search for BP's fixed points")
    parts, spread = [Objective(run, batches(data.observed))(parameters)], 0.0
    if not parts[0].converged:
        raise NoEstimateError("loopy BP does not converge on the missing states at these weights")
    for factors, _, samples, _ in data.stacks:
        (found, short), count = Propagation(factors, parameters).estimate(samples), len(samples)
        parts.append(Value(-count * found.log_z, -count * found.gradient, False, True))
        spread += count * short
    value = data.likelihood(parameters, Value.total(parts, len(parameters)))
    rounding = 1e-12 * sum(abs(part.log_z) for part in parts)  # of sums of many float64 terms
    if not value.log_z <= composite.upper_bound(data, parameters) + rounding:
        raise NoEstimateError("Bethe's estimate is above a proved bound on the log-likelihood")
    if spread > _SPREAD * -value.log_z + rounding:
        reason = "loopy BP has many fixed points at these weights, which disagree on log Z"
        raise NoEstimateError(reason, value.log_z)
    return value
