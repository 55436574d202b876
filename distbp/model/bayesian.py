"""Bayesian networks: factor graphs with one conditional table for each variable."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from distbp.errors import InputError
from distbp.model.alignment import axes_of, state_order
from distbp.model.arrays import real, rectangular
from distbp.model.graph import FactorGraph
from distbp.model.groups import FactorGroup
from distbp.model.potentials import LogTable, Table

Node = Hashable
ROUNDING = 1e-4  # rows that miss a sum of one by more than this are not probabilities


class BayesianNetwork(FactorGraph):
    """A table has an axis for each parent, and a last one for the variable itself."""

    def __init__(self) -> None:
        super().__init__()
        self._tables: dict[int, tuple[tuple[int, ...], np.ndarray]] = {}  # parents, probabilities
        self._children: dict[int, Any] = {}  # linked lists, which snapshots can share

    def __getstate__(self) -> dict[str, Any]:
        """Without the linked lists, which are too deep for pickle if a node has many children."""
        return vars(self) | {"_children": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for child, (parents, probabilities) in self._tables.items():
            self._link(child, parents, probabilities)

    def __repr__(self) -> str:
        arcs = sum(len(parents) for parents, _ in self._tables.values())
        return f"BayesianNetwork({self.num_variables:,} variables, {arcs:,} arcs)"

    @property
    def is_plain(self) -> bool:
        """Whether the model is a table for each variable, and nothing else."""
        complete = len(self._tables) == len(self.groups) == self.num_variables
        return complete and not self.log_unary.any() and not self.log_constant

    def add_node(
        self, name: str, states: Sequence[str], table: ArrayLike, parents: Sequence[Node] = ()
    ) -> int:
        """Add a variable with these states, whose parents exist already. Returns its id."""
        if rectangular(states, "states").ndim != 1:
            raise InputError(f"the states of {name} are a list of labels, not {states!r}")
        ids = self._ids_of(parents)
        _require_distinct(ids, name)
        labels = rectangular(states, "states").tolist()
        probabilities = self._checked(name, ids, labels, len(labels), table)
        variable = int(self.add_variables((), names=name, labels=labels))
        self._attach(self._count - 1, ids, probabilities)
        return variable

    def set_table(self, variable: Node, table: ArrayLike, parents: Sequence[Node] = ()) -> None:
        """Give a variable from `add_variables` its parents and table, once."""
        *ids, child = *self._ids_of(parents), *self._ids_of([variable])
        title = self.title(child)
        if child in self._tables:
            raise InputError(f"{title} has two tables")
        _require_distinct(ids, title)
        if self._leads_to(child, ids):
            raise InputError(f"the parents of {title} would make it its own ancestor")
        labels, count = self.labels_at(child), self._count_of(child)
        self._attach(child, ids, self._checked(title, ids, labels, count, table))

    def _attach(self, child: int, parents: list[int], probabilities: np.ndarray) -> None:
        with np.errstate(divide="ignore"):
            logs = np.log(probabilities[None])
        self.groups.append(FactorGroup(np.array([[*parents, child]], np.uint32), LogTable, logs))
        self._link(child, parents, probabilities)

    def _link(self, child: int, parents: Sequence[int], probabilities: np.ndarray) -> None:
        probabilities.flags.writeable = False
        self._tables[child] = (tuple(parents), probabilities)
        for parent in parents:
            self._children[parent] = (child, self._children.get(parent))

    def set_factors(self, group: int, potential: Any) -> None:
        raise InputError("the tables of a Bayesian network are set once; build another network")

    def parents(self, variable: Node) -> list[Any]:
        """The names of a variable's parents, or their nodes if it has those."""
        return list(map(self._key, self.family(self._ids_of([variable])[0])[:-1]))

    def _key(self, variable: int) -> Any:
        return self.title(variable) if self.nodes is None else self.node(variable)

    def family(self, variable: Node) -> tuple[int, ...]:
        """The ids along the axes of a variable's table. A number is always an id here."""
        if isinstance(variable, int | np.integer) and 0 <= variable < self._count:
            child = int(variable)
        else:
            (child,) = self._ids_of([variable])
        if child not in self._tables:
            raise InputError(f"{self.title(child)} has no table")
        return (*self._tables[child][0], child)

    def table(self, variable: Node) -> np.ndarray:
        return self._tables[self.family(self._ids_of([variable])[0])[-1]][1]

    def dag(self) -> Any:
        """A networkx DiGraph of the names, or of the nodes if the variables have those."""
        import networkx

        titles = list(map(self._key, range(self.num_variables)))
        graph = networkx.empty_graph(titles, networkx.DiGraph)
        for child, (parents, _) in self._tables.items():
            graph.add_edges_from((titles[parent], titles[child]) for parent in parents)
        return graph

    def d_separated(
        self, a: Node | Iterable[Node], b: Node | Iterable[Node], given: Node | Iterable[Node] = ()
    ) -> bool:
        """Whether the structure alone makes `a` independent of `b` once `given` is observed."""
        import networkx

        sets = [set(map(self._key, self._ids_of(nodes))) for nodes in (a, b, given)]
        if len(set.union(*sets)) < sum(map(len, sets)):
            raise InputError("the three sets of a d-separation query must not overlap")
        return bool(networkx.is_d_separator(self.dag(), *sets))

    @classmethod
    def of(cls, graph: FactorGraph) -> Self:
        """The same model as a network. Each factor must be its last variable's table."""
        if isinstance(graph, cls) and graph.is_plain:
            return graph
        network, count = cls(), graph.num_variables
        titles = [graph.name(v) or f"x{v}" for v in range(count)]
        network.add_variables(
            count,
            names=titles,
            labels=[
                graph.labels(v) or [f"s{s}" for s in graph.state_titles(v)] for v in range(count)
            ],
        )
        try:
            for scopes, logs in graph.dense_blocks(2**28):
                if not scopes.shape[1]:
                    raise InputError("it has a constant factor")
                tables = np.broadcast_to(
                    np.exp(np.minimum(logs, 1)), (len(scopes), *logs.shape[1:])
                )
                for (*parents, child), table in zip(scopes.tolist(), tables, strict=True):
                    network.set_table(child, table, parents)
            for variable in range(count):
                network.family(variable)
        except InputError as error:
            raise InputError(f"the model is not a Bayesian network: {error}") from None
        network.use_nodes(graph.nodes)
        return network

    def _ids_of(self, given: Any) -> list[int]:
        """Of one variable, or of any collection of them."""
        single = isinstance(given, str) or not isinstance(given, Iterable)
        nodes = [given] if single or (self.nodes and self.nodes.is_key(given)) else list(given)
        if self.nodes is None:
            ids = [self._ids.get(node) if isinstance(node, str) else node for node in nodes]
            if all(isinstance(found, int) and 0 <= found < self._count for found in ids):
                return ids  # type: ignore[return-value]
        if (found := self.ids(nodes)).ndim != 1:
            raise InputError(f"expected a variable or a list of them, not {given!r}")
        return found.tolist()

    def _count_of(self, variable: int) -> int:
        return int(self._offsets[variable + 1] - self._offsets[variable])

    def _leads_to(self, variable: int, targets: list[int]) -> bool:
        """Searches from both ends in turn, so that the smaller side bounds the time."""
        above, below = set(targets), {variable}
        up, down = list(above), [variable]
        while up and down and variable not in above:
            parents = set(self._tables.get(up.pop(), ((),))[0]) - above
            above |= parents
            up += parents
            link = self._children.get(down.pop())
            while link:
                child, link = link
                if child in above:
                    return True
                down += {child} - below
                below.add(child)
        return variable in above

    def _checked(
        self, title: str, parents: list[int], labels: Any, count: int, table: ArrayLike
    ) -> np.ndarray:
        """The table of a variable with these `count` labels, in the order of the states."""
        shape = [*map(self._count_of, parents), count]
        probabilities = real(table, "potentials")
        if probabilities.shape != tuple(shape) or not probabilities.size:
            raise InputError(
                f"the table of {title} needs the shape {tuple(shape)}, parents first; "
                f"got {probabilities.shape}"
            )
        for axis, keys in enumerate(axes_of(table)):
            own = axis == len(parents)
            known = (
                (labels, title) if own else (self.labels(parents[axis]), self.title(parents[axis]))
            )
            probabilities = probabilities[
                (slice(None),) * axis + (state_order(keys, *known),)
            ].copy()
        return distributions(probabilities, f"the table of {title}")


def _require_distinct(parents: list[int], title: str) -> None:
    if len(set(parents)) < len(parents):
        raise InputError(f"the parents of {title} repeat a variable")


def distributions(values: np.ndarray, what: str) -> np.ndarray:
    """Check that the last axis holds probabilities, and remove the rounding from their sums."""
    if not 0 <= np.minimum.reduce(values, None) <= np.maximum.reduce(values, None) < 1e300:
        Table(values)  # says which entry is wrong
    sums = np.add.reduce(values, -1, keepdims=True)
    if (wrong := np.abs(sums - 1) > ROUNDING).any():
        raise InputError(f"a row of {what} sums to {sums[wrong][0]:.6g}, not to 1")
    return values / sums
