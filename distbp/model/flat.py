"""All factors of a model in a few flat columns, for kernels that treat each one on its own."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from distbp.kernels import rows
from distbp.model.groups import FactorGroup


class Scopes(NamedTuple):
    """A *member* is one variable of one scope."""

    member_start: np.ndarray  # (factors + 1,)
    variable: np.ndarray  # (members,)
    stride: np.ndarray  # (members,) in a table of the factor


class Parameters(NamedTuple):
    values: np.ndarray
    row_start: np.ndarray  # (rows + 1,)
    row: np.ndarray  # (factors,) factors may share one


def starts(sizes: np.ndarray | Sequence[int]) -> np.ndarray:
    """Return where each of consecutive runs starts, and where the last one ends."""
    found = np.zeros(len(sizes) + 1, np.int64)
    found[1:] = sizes
    return np.cumsum(found, out=found)


def members(groups: Sequence[FactorGroup]) -> tuple[np.ndarray, np.ndarray]:
    """Return the first two columns of `Scopes`."""
    counts, arities = np.array([group.scopes.shape for group in groups], np.int64).reshape(-1, 2).T
    variable = np.concatenate([np.empty(0, np.uint32), *(g.scopes for g in groups)], axis=None)
    if len(arities) and not np.ptp(arities):
        return np.arange(0, len(variable) + 1, arities[0]), variable
    return starts(arities.repeat(counts)), variable


def scopes(groups: Sequence[FactorGroup], states: np.ndarray) -> Scopes:
    member_start, variable = members(groups)
    stride = states.take(variable)
    rows.suffix_products(stride, member_start)
    return Scopes(member_start, variable, stride)


def parameters(groups: Sequence[FactorGroup]) -> Parameters:
    shapes = [(len(g.scopes), len(g.parameters), g.parameters.size) for g in groups]
    counts, lengths, sizes = np.array(shapes, np.int64).reshape(-1, 3).T
    values = np.concatenate([np.empty(0), *(group.parameters for group in groups)], axis=None)
    within = np.arange(counts.sum()) - starts(counts)[:-1].repeat(counts)
    row = starts(lengths)[:-1].repeat(counts) + within * (lengths > 1).repeat(counts)
    return Parameters(values, starts((sizes // np.maximum(lengths, 1)).repeat(lengths)), row)


def runs(firsts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return the indices of runs, one after the other."""
    bounds = starts(lengths)
    return np.arange(bounds[-1]) + (firsts - bounds[:-1]).repeat(lengths)
