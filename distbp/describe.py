"""Facts about a model."""

import collections
from typing import Any

import numpy as np

from distbp.loopy import splitting
from distbp.model.graph import FactorGraph
from partitioner.traversal import breadth_first


def describe(graph: FactorGraph) -> dict[str, Any]:
    joining = [group for group in graph.groups if group.arity > 1]
    starts, neighbours = splitting.rings(graph.num_variables, [g.scopes for g in joining])
    arities: dict[int, int] = collections.Counter()
    for group in graph.groups:
        arities[group.arity] += len(group)
    states = graph.states
    return {
        "variables": graph.num_variables,
        "factors": graph.num_factors,
        "factors_by_arity": dict(sorted(arities.items())),
        "fewest_states": int(states.min()) if len(states) else 0,
        "most_states": int(states.max(initial=0)),
        "largest_degree": int(np.diff(starts).max(initial=0)),
        "components": len(np.unique(breadth_first(starts, neighbours).component)),
        "forest": splitting.is_forest(graph.num_variables, joining),
    }
