"""Telling true loop closures from false ones."""

import math
from typing import NamedTuple

import numpy as np

from distbp.slam import residuals, starts
from distbp.slam.candidates import Candidates
from distbp.slam.newton import Descent, Newton
from distbp.slam.residuals import LOSSES, SCALES, SQUARED, Loss

_CHI_SQUARE = {2: 16.27, 3: 22.46}  # its 99.9% points for 3 and 6 degrees of freedom
_TURNS = {2: 2 * math.pi, 3: 8 * math.pi**2}  # the volume of all rotations
_READMISSIONS, _SINGLES = 4, 3  # rounds, and the edges that are tried alone in each
_BENDING = 3  # allows for the error of the first order, after much drift
_PRIOR_COUNT = 10  # the stated noise counts as this many true closures, and degrees of freedom


class Consensus(NamedTuple):
    found: Descent
    active: np.ndarray  # by factor


def robust_starts(newton: Newton, chordal: np.ndarray, guess: np.ndarray) -> list[np.ndarray]:
    """No one start suits all: growth copes with drift, but is strict with noisy true closures."""
    grown = starts.grown(newton, guess, (LOSSES.index("rejecting"), 1.0))
    gentle = (LOSSES.index("cauchy"), SCALES["cauchy"])
    eased = [newton.descend(s, gentle, limit=20, tolerance=1e-3).states for s in (grown, guess)]
    return [grown, *eased, newton.descend(chordal, limit=5).states]


def best(newton: Newton, candidates: Candidates, loss: Loss) -> Consensus:
    """Return the best consensus. Later candidates must win by one edge each."""
    outcomes = []
    for number, states in enumerate(candidates.states):
        with candidates.descending(number, newton):
            outcomes.append(_reject(newton, states, loss))
        if not newton.out_of_time and outcomes[-1].found.reason == "converged":
            candidates.states[number] = outcomes[-1].found.states
    scores = [_score(newton, outcome, number) for number, outcome in enumerate(outcomes)]
    chosen = outcomes[int(np.argmin(scores))]
    for _ in range(_READMISSIONS):
        if (better := _readmit(newton, chosen, loss)) is None:
            break
        chosen = better
    if newton.out_of_time:
        return chosen._replace(found=chosen.found._replace(residual=math.inf, reason="time limit"))
    return chosen


def _score(newton: Newton, outcome: Consensus, handicap: int = 0) -> float:
    """Return the cost if each rejected edge costs as much as the worst one kept."""
    penalty = _CHI_SQUARE[newton.problem.dimensions] / 2
    return float(outcome.found.cost + penalty * ((~outcome.active).sum() + handicap))


def _reject(newton: Newton, states: np.ndarray, loss: Loss) -> Consensus:
    """Drop the loop closures that disagree, and solve; repeat until the same ones disagree."""
    f, limit = newton.problem.factors, _CHI_SQUARE[newton.problem.dimensions]
    active = np.empty(0, bool)
    for _ in range(6):  # a bound on the work, since an edge at the limit may come and go for ever
        agreeing = ~f.robust | (residuals.evaluate(f, states, SQUARED, None)[1] <= limit)
        if np.array_equal(agreeing, active):
            break
        found, active = newton.descend(states, loss, agreeing), agreeing
        states = found.states
    return Consensus(found, active)


def _readmit(newton: Newton, outcome: Consensus, loss: Loss) -> Consensus | None:
    """Try the rejected edges that drift could explain: together, then singly. None if no gain."""
    rejected = np.flatnonzero(~outcome.active)
    if not len(rejected) or newton.out_of_time or outcome.found.reason != "converged":
        return None
    expected, allowed = _added_costs(newton, outcome, loss, rejected)
    ranked = np.argsort(expected - allowed)
    likely, possible = (ranked[(expected < slack * allowed)[ranked]] for slack in (1, _BENDING))
    for tried in [likely] * (len(likely) > 1) + list(possible[:_SINGLES, None]):
        active = outcome.active.copy()
        active[rejected[tried]] = True
        states = newton.descend(outcome.found.states, SQUARED, active, limit=20).states
        trial = _reject(newton, states, loss)
        admitted, paid = trial.active[rejected], trial.found.cost - outcome.found.cost
        if _score(newton, trial) < _score(newton, outcome) and paid < allowed[admitted].sum():
            return trial
    return None


def _added_costs(
    newton: Newton, outcome: Consensus, loss: Loss, edges: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return what each edge would add to the cost, and the most at which it is likelier true.

    The whitened residual of a true edge has the covariance I + J C J'; that of a false one lies
    anywhere on the map. The prior odds are those of the closures so far.
    """
    problem, states, active = newton.problem, outcome.found.states, outcome.active
    rows, d = residuals.blocks(problem.factors.take(edges), states), problem.dimensions
    jacobians, errors = rows[..., :-1], rows[..., -1:]
    joint = newton.run.recovering(lambda _: newton.joint_covariances(states, loss, active, edges))
    variances, axes = np.linalg.eigh(jacobians @ joint @ jacobians.swapaxes(1, 2))
    variances = 1 + np.maximum(variances, 0)
    expected = ((axes.swapaxes(1, 2) @ errors)[..., 0] ** 2 / variances).sum(axis=1) / 2
    # Files often overstate their noise, which the closures that were kept give away.
    kept = (problem.factors.robust & active).sum()
    level = min(
        (2 * outcome.found.cost + _PRIOR_COUNT) / (kept * problem.tangent + _PRIOR_COUNT), 1
    )
    peak = np.linalg.slogdet(problem.factors.root[edges])[1]
    peak -= np.log(2 * math.pi * level * variances).sum(axis=1) / 2
    room = (np.ptp(states[:-1, :d], axis=0).max() or 1.0) ** d * _TURNS[d]
    return expected, level * (peak + math.log(room * (kept + _PRIOR_COUNT) / (len(edges) + 1)))
