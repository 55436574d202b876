"""A Bayesian network as its tables, and back."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from distbp.model.bayesian import BayesianNetwork


def named_tables(network: BayesianNetwork) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each variable's name and table, in the order of the ids."""
    for variable in range(network.num_variables):
        yield network.title(variable), network.table(network.node(variable))


def assembled(
    tables: dict[str, np.ndarray], parents: Iterable[Sequence[Any]], labels: list[Any], nodes: Any
) -> BayesianNetwork:
    """Return the network with these tables. `parents` (ids or names) and `labels` follow them."""
    network = BayesianNetwork()
    network.add_variables(len(tables), names=list(tables), labels=labels)
    for variable, (table, above) in enumerate(zip(tables.values(), parents, strict=True)):
        network.set_table(variable, table, above)
    network.use_nodes(nodes)
    return network
