"""Pose graphs in two and three dimensions, optimised by exact Gaussian messages."""

from distbp.slam.city import city
from distbp.slam.graph import PoseGraph
from distbp.slam.optimizer import optimize
from distbp.slam.reading import read
from distbp.slam.result import Estimate
from distbp.slam.writing import write

__all__ = ["Estimate", "PoseGraph", "city", "optimize", "read", "write"]
