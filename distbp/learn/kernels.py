"""Kernels of the conditional likelihoods of whole samples.

A *member* is one variable of one scope. Negative states are skipped.
"""

import math
from typing import NamedTuple

import numpy as np

from distbp.jit import inline, kernel


class Incidence(NamedTuple):
    offsets: np.ndarray  # (variables + 1,) in per-state columns
    component: np.ndarray  # (variables,)
    period: np.ndarray  # (components,) the largest number of states
    around: np.ndarray  # (variables + 1,) in `incident`
    incident: np.ndarray  # (members,) the members, sorted by variable
    factor: np.ndarray  # (members,)
    variable: np.ndarray  # (members,)
    stride: np.ndarray  # (members,) in the factor's table
    member_start: np.ndarray  # (factors + 1,)
    table_start: np.ndarray  # (factors,) factors may share a table


@inline
def _width(graph: Incidence, variable: int) -> int:
    return graph.offsets[variable + 1] - graph.offsets[variable]


@inline
def _entry(graph: Incidence, factor: int, states: np.ndarray, shift: int) -> int:
    """The factor's table entry, after the cyclic shift of the variables with the most states."""
    entry = graph.table_start[factor]
    for member in range(graph.member_start[factor], graph.member_start[factor + 1]):
        variable = graph.variable[member]
        state = states[variable]
        if shift:
            period = graph.period[graph.component[variable]]
            if _width(graph, variable) == period:
                state += shift - period * (state + shift >= period)
        entry += state * graph.stride[member]
    return entry


@inline
def _residuals(scores: np.ndarray, count: int, seen: int) -> float:
    """Return log softmax(scores)[seen], and turn the scores into its gradient."""
    top, own, total = -math.inf, scores[seen], 0.0
    for state in range(count):
        top = max(top, scores[state])
    for state in range(count):
        scores[state] = 1.0 if scores[state] == top else math.exp(scores[state] - top)
        total += scores[state]
    for state in range(count):
        scores[state] = (state == seen) - scores[state] / total
    return own - top - math.log(total)


@kernel
def conditionals(
    graph: Incidence,
    tables: np.ndarray,
    samples: np.ndarray,
    entries: np.ndarray,
    scores: np.ndarray,
    gradient: np.ndarray,
) -> float:
    """The sum of log p(x_v | all others); adds its gradient by the log tables.

    `entries` (factors,) and `scores` (states,) are scratch space.
    """
    total = 0.0
    for sample in range(len(samples)):
        states = samples[sample]
        for factor in range(len(entries)):
            entries[factor] = _entry(graph, factor, states, 0)
        for variable in range(len(states)):
            seen, width = states[variable], _width(graph, variable)
            if seen < 0:
                continue
            for state in range(width):
                scores[state] = 0.0
            for adding in range(2):
                if adding:
                    total += _residuals(scores, width, seen)
                for at in range(graph.around[variable], graph.around[variable + 1]):
                    member = graph.incident[at]
                    stride = graph.stride[member]
                    first = entries[graph.factor[member]] - seen * stride
                    for state in range(width):
                        if adding:
                            gradient[first + state * stride] += scores[state]
                        else:
                            scores[state] += tables[first + state * stride]
    return total


@kernel
def shifts(
    graph: Incidence,
    tables: np.ndarray,
    samples: np.ndarray,
    scores: np.ndarray,
    gradient: np.ndarray,
) -> float:
    """The sum over components of log p(x | x is one of its cyclic shifts); adds its gradient.

    `scores` (components, states) is scratch space.
    """
    total = 0.0
    for sample in range(len(samples)):
        states = samples[sample]
        for part in range(len(scores)):
            for shift in range(graph.period[part]):
                scores[part, shift] = -math.inf if shift else 0.0
        for variable in range(len(states)):
            part = graph.component[variable]
            if states[variable] >= 0 and scores[part, graph.period[part] - 1]:
                for shift in range(graph.period[part]):
                    scores[part, shift] = 0.0
        for adding in range(2):
            for part in range(len(scores) * adding):
                total += _residuals(scores[part], graph.period[part], 0)
            for factor in range(len(graph.table_start)):
                variable = graph.variable[graph.member_start[factor]]
                part = graph.component[variable]
                for shift in range(graph.period[part] if states[variable] >= 0 else 0):
                    if not adding:
                        scores[part, shift] += tables[_entry(graph, factor, states, shift)]
                    elif scores[part, shift]:
                        gradient[_entry(graph, factor, states, shift)] += scores[part, shift]
    return total
