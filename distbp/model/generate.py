"""Random models, for trials and benchmarks."""

import math
from collections.abc import Sequence

import numpy as np

from distbp.errors import InputError
from distbp.model.arrays import integers, number, real
from distbp.model.graph import FactorGraph
from distbp.model.grids import grid_edges
from distbp.model.potentials import LogTable, Potts

_MAX_NUMBERS = 2**32  # in all tables together


def grid(
    shape: Sequence[int], states: int = 2, coupling: float = 0.4, field: float = 0.5, seed: int = 0
) -> FactorGraph:
    """Return a Potts model on a grid, with random unaries.

    Parameters
    ----------
    shape : tuple of int
    states : int
    coupling : float
        The weight of the Potts potential.
    field : float
        The standard deviation of the normal log unaries.
    seed : int

    Raises
    ------
    InputError
        If an argument is not valid, or the model would hold more than 2^32 numbers.
    """
    shape, states = integers(shape, "the shape").ravel().tolist(), _whole(states, "states")
    _check_size(math.prod(shape) * (states + 2 * len(shape)))
    graph = FactorGraph()
    x = graph.add_variables(shape, states)
    graph.add_unary(x, _normal(_generator(seed), field, (*x.shape, states)))
    graph.add_factors(grid_edges(x), Potts(coupling))
    return graph


def random_graph(
    variables: int,
    degree: float = 4.0,
    states: tuple[int, int] = (2, 2),
    arity: int = 2,
    coupling: float = 0.4,
    field: float = 0.5,
    seed: int = 0,
) -> FactorGraph:
    """Return a model of factors on random scopes, each with its own random table.

    Parameters
    ----------
    variables : int
    degree : float
        The mean number of factors that a variable is in.
    states : pair of int
        The lowest and the highest state count. Each variable draws its own.
    arity : int
        The variables of each factor.
    coupling, field : float
        The standard deviations of the normal log tables and log unaries.
    seed : int

    Raises
    ------
    InputError
        If an argument is not valid, or the model would hold more than 2^32 numbers.
    """
    variables, arity = _whole(variables, "variables"), _whole(arity, "the arity")
    degree = number(degree, "the degree")
    if integers(states, "states").shape != (2,):
        raise InputError(f"states must be the lowest and the highest count, not {states!r}")
    if not (1 <= arity <= min(variables, 32) and 0 <= degree < math.inf):
        raise InputError("need a finite degree of 0 or more, and an arity from 1 to the variables")
    if not 1 <= states[0] <= states[1]:
        raise InputError(f"state counts must rise from 1 or more, not {states[0]} to {states[1]}")
    factors = round(variables * degree / arity)
    _check_size(variables * states[1] + factors * (arity + states[1] ** arity))
    random = _generator(seed)
    graph = FactorGraph()
    counts = random.integers(states[0], states[1] + 1, variables)
    x = graph.add_variables(variables, counts)
    for count in np.unique(counts):
        members = x[counts == count]
        graph.add_unary(members, _normal(random, field, (len(members), count)))

    scopes = np.empty((factors, arity), np.int64)
    for axis in range(arity):  # draw among the variables left, then step over those taken
        scopes[:, axis] = random.integers(variables - axis, size=factors)
        for taken in np.sort(scopes[:, :axis], axis=1).T:
            scopes[:, axis] += scopes[:, axis] >= taken
    shapes, kinds = np.unique(counts[scopes], axis=0, return_inverse=True)
    for kind, shape in enumerate(shapes):
        alike = scopes[kinds == kind]
        graph.add_factors(alike, _normal(random, coupling, (len(alike), *shape)))
    return graph


def _whole(value: int, what: str) -> int:
    if not isinstance(value, int | np.integer):
        raise InputError(f"{what} must be an integer, not {value!r}")
    return int(value)


def _generator(seed: int) -> np.random.Generator:
    try:
        return np.random.default_rng(seed)
    except (TypeError, ValueError):
        raise InputError(f"the seed must be an integer of 0 or more, not {seed!r}") from None


def _normal(random: np.random.Generator, deviation: float, shape: tuple[int, ...]) -> LogTable:
    return LogTable(real(deviation, "a deviation") * random.standard_normal(shape))


def _check_size(numbers: int) -> None:
    if numbers > _MAX_NUMBERS:
        raise InputError(f"this model would hold {numbers:,} numbers; the limit is 2^32")
