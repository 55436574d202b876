"""The size and structure of a model, and the cost of exact inference on it."""

import collections
from typing import Any

import numpy as np

from distbp.errors import show_bytes
from distbp.methods.exact.layout import Layout
from distbp.methods.exact.method import is_huge
from distbp.model import components
from distbp.model.evidence import Evidence, Observations
from distbp.model.expansion import expand
from distbp.model.graph import FactorGraph
from distbp.options import Options


def describe(graph: FactorGraph, evidence: Evidence = None) -> dict[str, Any]:
    """Return what `distbp info` prints. Evidence can lower the width and the memory."""
    joining = [group for group in graph.groups if group.arity > 1]
    scopes, states = [group.scopes for group in joining], graph.states
    degrees = np.diff(components.rings(graph.num_variables, scopes)[0])
    arities: dict[int, int] = collections.Counter()
    for group in graph.groups:
        arities[group.arity] += len(group)
    solved, memory = expand(graph), "not estimated: the graph is huge"
    layout = Layout(solved, Observations(solved, evidence).log_unary())
    if not is_huge(graph):
        layout.triangulate(Options.memory_limit)
        memory = "more than " * (layout.tree is None) + show_bytes(layout.needed)
    return {
        "variables": graph.num_variables,
        "factors": graph.num_factors,
        "factors_by_arity": dict(sorted(arities.items())),
        "fewest_states": int(states.min()) if len(states) else 0,
        "most_states": int(states.max(initial=0)),
        "largest_degree": int(degrees.max(initial=0)),
        "components": components.label(graph.num_variables, scopes)[1],
        "forest": components.is_forest(graph.num_variables, joining),
        "width": layout.width,
        "exact_bytes": None if layout.tree is None else round(layout.needed),
        "exact_memory": memory,
    }
