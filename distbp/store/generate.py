"""A random grid of any size, written a slab at a time."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from distbp.errors import InputError
from distbp.model.grids import grid_edges
from distbp.model.potentials import LogTable, Potts
from distbp.store.model import MAX_VARIABLES, ModelWriter

_SLAB = 1 << 21  # states in memory at a time: 16 MB of unaries


def write_grid(
    out: Any,
    shape: Sequence[int],
    states: int = 2,
    coupling: float = 0.4,
    field: float = 0.5,
    seed: int = 0,
) -> None:
    """Write as a model folder the model of `generate.grid` with the same arguments."""
    if not (0 < math.prod(shape) <= MAX_VARIABLES and states > 0):
        raise InputError(f"a grid on disk has 1 to {MAX_VARIABLES:,} variables of 1 state or more")
    random, layer = np.random.default_rng(seed), math.prod(shape[1:])
    step = max(1, _SLAB // (layer * states))
    with ModelWriter(out) as writer:
        for top in range(0, shape[0], step):
            size = (min(step, shape[0] - top), *shape[1:])
            unary = LogTable(field * random.standard_normal((*size, states)))
            x = writer.add_variables(size, states, unary)
            seam = np.stack((x[0] - layer, x[0]), axis=-1).reshape(-1, 2)[: layer * (top > 0)]
            writer.add_factors(np.concatenate((seam, grid_edges(x))), Potts(coupling))
