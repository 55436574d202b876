"""The nodes of a networkx graph as keys of variables."""

from collections.abc import Hashable, Sequence
from numbers import Real
from typing import Any

import numpy as np

from distbp.errors import InputError
from distbp.model.arrays import rectangular


class Nodes:
    """The node of each variable. It never changes, so that copies of a graph can share it.

    If any node is a number other than its variable's id, every number means a node.
    """

    def __init__(self, nodes: Sequence[Hashable]) -> None:
        self.nodes = list(nodes)
        self._ids = {node: variable for variable, node in enumerate(nodes)}
        numbers: list[Any] = [node for node in nodes if isinstance(node, Real)]
        self.numbered = any(node != self._ids[node] for node in numbers)
        self._has_tuples = any(isinstance(node, tuple) for node in nodes)
        whole = (int(node) for node in numbers if abs(node) < 2**62)
        # A later variable with the id v goes by the number v + shift, which no node has.
        self.shift = max(max(whole, default=0) + 1 - len(nodes), 0) if self.numbered else 0

    def is_key(self, given: Any) -> bool:
        """Whether `given` is one node, even if it is a tuple."""
        try:
            return given in self._ids
        except TypeError:
            return False

    def ids(self, given: Any, count: int, in_tuple: bool = False) -> Any:
        """Replace each node by its id among `count` variables. Names and nesting stay."""
        if self.is_key(given):
            return self._ids[given]
        if isinstance(given, str):
            return given
        if isinstance(given, list | tuple):
            # (5, 7) may be a mistyped node, so it must not pass for two ids.
            inside = self._has_tuples and isinstance(given, tuple)
            return [self.ids(item, count, inside) for item in given]
        if isinstance(given, Real):
            if not (self.numbered or in_tuple):
                return given
            later: Any = given - self.shift
            if not in_tuple and len(self.nodes) <= later < count:
                return later
            raise InputError(
                f"the graph has no such {'tuple' if in_tuple else 'node'}: {given} is not a node. "
                f"Its variables go by node; the one at position {given} is graph.node({given})"
            )
        if type(given) is np.ndarray and given.dtype.kind in "iu" and not self.numbered:
            return given
        listed = (given if hasattr(given, "tolist") else rectangular(given, "nodes")).tolist()
        if type(listed) is type(given):
            raise InputError(f"the graph has no node {given!r}")
        return self.ids(listed, count)


def node_names(nodes: Sequence[Hashable]) -> list[str]:
    """Return str(node) for each, with primes added where 1 and "1" would get the same name."""
    taken, names = {node for node in nodes if isinstance(node, str)}, []
    for node in nodes:
        name = str(_plain(node))
        while not isinstance(node, str) and name in taken:
            name += "'"
        taken.add(name)
        names.append(name)
    return names


def _plain(node: Any) -> Any:
    """NumPy's scalars as Python's, which print without their type inside a tuple."""
    if type(node) is tuple:
        return tuple(map(_plain, node))
    return node.item() if isinstance(node, np.integer | np.str_ | np.float64) else node
