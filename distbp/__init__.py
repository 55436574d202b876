"""Inference on factor graphs by sharded belief propagation."""

import importlib
from types import ModuleType

from distbp.errors import (
    ClusterError,
    ContradictionError,
    DistbpError,
    DivergenceError,
    InputError,
    MemoryLimitError,
    NotPositiveDefiniteError,
    OutputError,
)
from distbp.exact.junction import JunctionTree
from distbp.inference import Solver, joint, map_assignment, marginal_map, marginals, read, shutdown
from distbp.io.answers import write_result
from distbp.io.models import write
from distbp.io.uai import read_evidence
from distbp.model import generate
from distbp.model.bayesian import BayesianNetwork
from distbp.model.graph import FactorGraph
from distbp.model.grids import grid_edges
from distbp.model.networks import from_networkx, moral_graph, to_networkx
from distbp.model.potentials import (
    LogTable,
    Parity,
    Potts,
    Table,
    TruncatedLinear,
    TruncatedQuadratic,
)
from distbp.options import Options
from distbp.results import Assignment, Marginals, Report

__all__ = [
    "Assignment",
    "BayesianNetwork",
    "ClusterError",
    "ContradictionError",
    "DistbpError",
    "DivergenceError",
    "FactorGraph",
    "InputError",
    "JunctionTree",
    "LogTable",
    "Marginals",
    "MemoryLimitError",
    "NotPositiveDefiniteError",
    "Options",
    "OutputError",
    "Parity",
    "Potts",
    "Report",
    "Solver",
    "Table",
    "TruncatedLinear",
    "TruncatedQuadratic",
    "from_networkx",
    "generate",
    "grid_edges",
    "joint",
    "map_assignment",
    "marginal_map",
    "marginals",
    "moral_graph",
    "read",
    "read_evidence",
    "shutdown",
    "to_networkx",
    "write",
    "write_result",
]

_APPLICATIONS = ("batch", "gaussian", "hmm", "ldpc", "learn", "slam", "store", "vision")


def __getattr__(name: str) -> ModuleType:
    """The applications load on first use."""
    if name not in _APPLICATIONS:
        raise AttributeError(f"module 'distbp' has no attribute {name!r}")
    return importlib.import_module(f"distbp.{name}")
