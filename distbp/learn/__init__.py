"""Parameter learning, with inference as the inner loop."""

from distbp.learn.em import em
from distbp.learn.features import LogLinear
from distbp.learn.likelihood import fit, log_likelihood
from distbp.learn.result import Fit
from distbp.learn.storage import load, save

__all__ = ["Fit", "LogLinear", "em", "fit", "load", "log_likelihood", "save"]
