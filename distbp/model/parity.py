"""Parity checks as trees of checks on three bits, which every engine can solve in linear time.

A check of degree d gets d - 3 hidden bits, each the sum of two earlier bits. Summing them out gives
the check back, so marginals, Z and the fixed points of belief propagation stay what they were.
"""

import numpy as np

from distbp.errors import ContradictionError
from distbp.model.graph import FactorGraph
from distbp.model.groups import FactorGroup
from distbp.model.potentials import LogTable, Parity

MOST_TABULATED = 16  # the highest degree of a check that is given factor beliefs


def tables(odd: np.ndarray, degree: int) -> np.ndarray:
    """(checks, 2, ..., 2) log potentials."""
    return Parity.log_values(odd, *np.indices((2,) * degree)[:, None])


def split(checks: FactorGroup, first: int) -> tuple[list[FactorGroup], np.ndarray]:
    """The inner and the root checks, with hidden bits numbered from `first`.

    Also returns, for each hidden bit, a variable of its check.
    """
    count, inner = len(checks), max(checks.arity - 3, 0)
    hidden = np.arange(first, first + count * inner, dtype=np.uint32).reshape(count, inner)
    bits = np.hstack((checks.scopes, hidden))  # hidden bit j is the sum of bits 2j and 2j + 1
    sums = np.column_stack((bits[:, : 2 * inner].reshape(-1, 2), hidden.ravel()))
    roots = bits[:, 2 * inner :].copy()
    return [
        FactorGroup(sums, LogTable, tables(np.zeros(1), 3)),
        FactorGroup(roots, LogTable, tables(checks.parameters, roots.shape[1])),
    ], checks.scopes[:, :inner].ravel()


class Expanded(FactorGraph):
    """A graph with its checks split. Hidden bits and inner checks come after all that it had.

    Checks up to the degree `whole` become tables instead.
    """

    def __init__(self, graph: FactorGraph, whole: int = 3) -> None:
        vars(self).update(vars(graph.snapshot()))
        self._original, self._whole, origins = graph, whole, [np.arange(graph.num_variables)]
        for number, group in enumerate(graph.groups):
            if group.kind is Parity and group.arity <= whole:
                logs = tables(group.parameters, group.arity)
                self.groups[number] = FactorGroup(group.scopes, LogTable, logs)
            elif group.kind is Parity:
                (sums, self.groups[number]), origin = split(group, self.num_variables)
                self.add_variables(len(origin), 2)
                self.groups.append(sums)
                origins.append(origin)
        self._origins = np.concatenate(origins)

    @property
    def original(self) -> FactorGraph:
        return self._original

    @property
    def rebuilt_entries(self) -> int:
        """How many entries of factor beliefs would be pieced together from split checks."""
        return sum(
            len(group) << group.arity
            for group in self._original.groups
            if group.kind is Parity and self._whole < group.arity <= MOST_TABULATED
        )

    def refresh(self) -> None:
        """Take over the original's unaries."""
        self.log_constant = self._original.log_constant
        self.log_unary[: len(self._original.log_unary)] = self._original.log_unary

    def contradiction(self, variable: int) -> ContradictionError:
        return super().contradiction(self._origins[variable])

    def original_beliefs(self, joints: list[np.ndarray]) -> list[np.ndarray | None]:
        """The factor beliefs of the original's groups, from those of this graph's."""
        groups = self._original.groups
        inner = iter(joints[len(groups) :])
        return [
            _joined(group, next(inner), joint)
            if group.kind is Parity and group.arity > self._whole
            else joint
            for group, joint in zip(groups, joints, strict=False)
        ]


def has_checks(graph: FactorGraph) -> bool:
    return any(group.kind is Parity for group in graph.groups)


def expand(graph: FactorGraph) -> FactorGraph:
    """The graph itself, unless it has parity checks."""
    return Expanded(graph) if has_checks(graph) else graph


def _joined(checks: FactorGroup, sums: np.ndarray, roots: np.ndarray) -> np.ndarray | None:
    """b(x) = b(root) times each inner check's b(a, b | a + b).

    This holds for loopy beliefs, but not for exact marginals if the bits are linked elsewhere too.
    """
    if checks.arity > MOST_TABULATED:
        return None
    if not len(checks):
        return np.empty((0, *(2,) * checks.arity))
    sums = sums.reshape(len(checks), checks.arity - 3, 2, 2, 2)
    given = sums / np.maximum(sums.sum(axis=(2, 3), keepdims=True), np.finfo(float).tiny)
    bits, joint = list(np.indices((2,) * checks.arity)), np.ones(1)
    for j in range(checks.arity - 3):
        bits.append(bits[2 * j] ^ bits[2 * j + 1])
        joint = joint * given[:, j, bits[2 * j], bits[2 * j + 1], bits[-1]]
    return joint * roots[:, bits[-3], bits[-2], bits[-1]]
