"""Hidden Markov models: exact inference on chains."""

from distbp.hmm.model import HMM

__all__ = ["HMM"]
