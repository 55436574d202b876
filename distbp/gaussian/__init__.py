"""Linear-Gaussian models: p(x) is proportional to exp(-x' precision x / 2 + information' x)."""

from distbp.gaussian.graph import GaussianGraph
from distbp.gaussian.kalman import StateSpace
from distbp.gaussian.solving import Solution, Solver, solve
from distbp.io.matrix_market import read

__all__ = ["GaussianGraph", "Solution", "Solver", "StateSpace", "read", "solve"]
