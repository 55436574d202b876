"""Kernels that visit each variable's factors: conditional likelihoods, and BP from a given start.

A *member* is one variable of one scope. Negative states are skipped.
"""

import math
from typing import NamedTuple

import numpy as np

from distbp.jit import inline, kernel

_FLOOR = 1e-100  # of a message's entry, so that it can be divided out again
_UNDAMPED = 100  # sweeps; most runs that converge without damping have done so by then


class Incidence(NamedTuple):
    offsets: np.ndarray  # (variables + 1,) in per-state columns
    component: np.ndarray  # (variables,)
    period: np.ndarray  # (components,) the largest number of states
    around: np.ndarray  # (variables + 1,) in `incident`
    incident: np.ndarray  # (members,) the members, sorted by variable
    factor: np.ndarray  # (members,)
    variable: np.ndarray  # (members,)
    stride: np.ndarray  # (members,) in the factor's table
    message_start: np.ndarray  # (members + 1,)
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


@inline
def _size(graph: Incidence, factor: int) -> int:
    first = graph.member_start[factor]
    return graph.stride[first] * _width(graph, graph.variable[first])


@inline
def _product(graph: Incidence, sent: np.ndarray, factor: int, entry: int, without: int) -> float:
    """Of what the factor's members but one send, at an entry of its table."""
    product = 1.0
    for member in range(graph.member_start[factor], graph.member_start[factor + 1]):
        state = entry // graph.stride[member]
        entry -= state * graph.stride[member]
        if member != without:
            product *= sent[graph.message_start[member] + state]
    return product


@inline
def _receive(
    graph: Incidence, tables: np.ndarray, sent: np.ndarray, member: int, out: np.ndarray
) -> None:
    """The message from a factor to one of its members."""
    factor, width, stride = graph.factor[member], len(out), graph.stride[member]
    first, table = graph.member_start[factor], graph.table_start[factor]
    arity = graph.member_start[factor + 1] - first
    for state in range(width):
        out[state] = _FLOOR + (tables[table + state] if arity == 1 else 0.0)
    if arity == 2:
        other = 2 * first + 1 - member
        theirs = sent[graph.message_start[other] : graph.message_start[other + 1]]
        for state in range(width):
            for k in range(len(theirs)):
                out[state] += theirs[k] * tables[table + state * stride + k * graph.stride[other]]
    elif arity > 2:
        for entry in range(_size(graph, factor)):
            weight = tables[table + entry] * _product(graph, sent, factor, entry, member)
            out[entry // stride % width] += weight


@inline
def _normalise(values: np.ndarray) -> float:
    total = 0.0
    for state in range(len(values)):
        total += values[state]
    for state in range(len(values)):
        values[state] /= total
    return total


@kernel
def propagate(
    graph: Incidence,
    tables: np.ndarray,
    clamped: np.ndarray,
    sweeps: int,
    tolerance: float,
    sent: np.ndarray,
    received: np.ndarray,
    beliefs: np.ndarray,
    residuals: np.ndarray,
) -> None:
    """Sum-product from the messages `sent` by the variables, until each component has settled.

    `tables` are not logarithms. `residuals` (2, components) ends with the last changes in row 0.
    """
    for sweep in range(sweeps):
        busy = False
        for part in range(residuals.shape[1]):
            residuals[1, part] = residuals[0, part] if sweep else math.inf
            if residuals[1, part] > tolerance:
                residuals[0, part], busy = 0.0, True
        if not busy:
            return
        for step in range(len(clamped)):
            variable = len(clamped) - 1 - step if sweep % 2 else step
            part = graph.component[variable]
            if residuals[1, part] <= tolerance:
                continue
            belief = beliefs[graph.offsets[variable] : graph.offsets[variable + 1]]
            for state in range(len(belief)):
                belief[state] = clamped[variable] < 0 or clamped[variable] == state
            members = graph.incident[graph.around[variable] : graph.around[variable + 1]]
            for k in range(len(members)):
                start = graph.message_start[members[k]]
                _receive(graph, tables, sent, members[k], received[start : start + len(belief)])
                for state in range(len(belief)):
                    belief[state] *= received[start + state]
                _normalise(belief)
            for k in range(len(members)):
                start, total = graph.message_start[members[k]], 0.0
                for state in range(len(belief)):
                    total += belief[state] / received[start + state]
                for state in range(len(belief)):
                    change = belief[state] / received[start + state] / total - sent[start + state]
                    residuals[0, part] = max(residuals[0, part], abs(change))
                    if sweep < _UNDAMPED:
                        sent[start + state] = belief[state] / received[start + state] / total
                    else:
                        sent[start + state] += change / 2


@kernel
def factor_beliefs(
    graph: Incidence,
    tables: np.ndarray,
    sent: np.ndarray,
    weights: np.ndarray,
    sums: np.ndarray,
    out: np.ndarray,
) -> None:
    """Add each factor's belief times its component's weight to `out`; `sums` get the norms."""
    for factor in range(len(sums)):
        table, total = graph.table_start[factor], 0.0
        for entry in range(_size(graph, factor)):
            total += tables[table + entry] * _product(graph, sent, factor, entry, -1)
        sums[factor] = total
        weight = weights[graph.component[graph.variable[graph.member_start[factor]]]]
        for entry in range(_size(graph, factor) if weight else 0):
            belief = tables[table + entry] * _product(graph, sent, factor, entry, -1) / total
            out[table + entry] += weight * belief


@kernel
def correlations(
    graph: Incidence, tables: np.ndarray, sent: np.ndarray, beliefs: np.ndarray, out: np.ndarray
) -> None:
    """For each member: Cramer's V between its variable and the rest of its factor's belief."""
    for member in range(len(out)):
        factor, stride = graph.factor[member], graph.stride[member]
        table, own = graph.table_start[factor], graph.offsets[graph.variable[member]]
        width, total, squares = _width(graph, graph.variable[member]), 0.0, 0.0
        for rest in range(_size(graph, factor) // width):
            first, mass, square = rest // stride * stride * width + rest % stride, 0.0, 0.0
            for state in range(width):
                entry = first + state * stride
                joint = tables[table + entry] * _product(graph, sent, factor, entry, -1)
                mass += joint
                square += joint * joint / (beliefs[own + state] + _FLOOR)
            total += mass
            squares += square / mass if mass else 0.0
        out[member] = math.sqrt(min(max(squares / total - 1, 0.0) / max(width - 1, 1), 1.0))
