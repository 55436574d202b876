"""Inference on factor graphs by sharded belief propagation.

Each name loads on first use, so importing the package costs next to nothing. Type checkers read
the same names from `__init__.pyi`.
"""

import importlib
from typing import Any

_MODULES = {
    "api": "Solver joint map_assignment marginal_map marginals read shutdown",
    "errors": "ClusterError ContradictionError DistbpError DivergenceError InputError "
    "MemoryLimitError NotPositiveDefiniteError OutputError TimeLimitError",
    "io.answers": "write_result",
    "io.models": "write",
    "io.uai": "read_evidence",
    "methods.exact.junction": "JunctionTree",
    "model.bayesian": "BayesianNetwork",
    "model.graph": "FactorGraph",
    "model.grids": "grid_edges",
    "model.networks": "from_networkx moral_graph to_networkx",
    "model.potentials": "LogTable Parity Potential Potts Table TruncatedLinear TruncatedQuadratic",
    "options": "Options Progress",
    "results": "Assignment Marginals",
    "runtime.report": "Report",
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names.split()}
_PACKAGES = {
    name: name for name in ("batch", "gaussian", "hmm", "ldpc", "learn", "slam", "store", "vision")
}
_PACKAGES["generate"] = "model.generate"

__all__ = sorted([*_HOMES, "generate"])


def __getattr__(name: str) -> Any:
    if name not in _HOMES and name not in _PACKAGES:
        raise AttributeError(f"module 'distbp' has no attribute {name!r}")
    module = importlib.import_module(f"distbp.{_HOMES.get(name) or _PACKAGES[name]}")
    return globals().setdefault(name, getattr(module, name) if name in _HOMES else module)


def __dir__() -> list[str]:
    return sorted([*_HOMES, *_PACKAGES])
