"""Inference on factor graphs by sharded belief propagation."""

from distbp.errors import ClusterError, ContradictionError, DistbpError, InputError
from distbp.inference import Solver, map_assignment, marginals
from distbp.model.graph import FactorGraph
from distbp.model.grids import grid_edges
from distbp.model.potentials import LogTable, Potts, Table
from distbp.options import Options
from distbp.results import Assignment, Marginals, Report
from distbp.inference import shutdown
