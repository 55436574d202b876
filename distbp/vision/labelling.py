"""What the three problems share: a grid model from costs, its solution, and how sure that is."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from distbp.api import map_assignment, marginals
from distbp.errors import InputError
from distbp.model.arrays import number, rectangular
from distbp.model.graph import FactorGraph
from distbp.model.grids import grid_edges
from distbp.model.potentials import LogTable, Potential
from distbp.options import Options, SolveOptions
from distbp.runtime.report import Report

MAX_COSTS = 2**30  # pixels times labels: 8.6 GB as float64
TOLERANCE = 1e-4  # the default here: the last digits of the energy do not show in a picture
_STRAY = 1e-3  # the share of pixels at each end of the range that may be dead or hot
_CHECKPOINTS = {"checkpoint", "checkpoint_interval"}
_SLAB = 1 << 20  # costs made at a time, so that temporary arrays stay at 8 MB

Costs = Callable[[slice], np.ndarray]  # for some rows of the picture: (rows, width, labels)


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Labelling:
    """A label for each pixel.

    Attributes
    ----------
    labels : ndarray of int32, shape (height, width)
        A denoised colour image has a third axis of channels.
    picture : ndarray
        The labels as an image.
    energy : float
        The sum of all costs.
    lower_bound : float or None
        A bound on the energy of any labelling, if the method gives one.
    confidence : ndarray of shape (height, width), or None
        From 0 to 1, if it was asked for.
    report : Report
        How the solve ended. TRW-S usually ends `finished` because it has stopped improving.
    """

    labels: np.ndarray
    picture: np.ndarray
    energy: float
    lower_bound: float | None
    confidence: np.ndarray | None
    report: Report

    def summary(self) -> dict[str, Any]:
        """Return the energy, its bound, the number of labels and the report, as a dict for JSON."""
        gap = None if self.lower_bound is None else self.energy - self.lower_bound
        values = {"energy": self.energy, "lower_bound": self.lower_bound, "gap": gap}
        return self.report.summary(**values, labels=int(self.labels.max()) + 1)

    def __repr__(self) -> str:
        return f"Labelling({self.labels.shape}, energy={self.energy:.8g}; {self.report})"


def split_alpha(image: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Return the colours (height, width, 1 or 3) and the alpha (height, width, 0 or 1)."""
    pixels = rectangular(image, "a picture")
    if pixels.ndim not in (2, 3) or not pixels.size or np.atleast_3d(pixels).shape[2] > 4:
        raise InputError(f"a picture is (height, width) or has 1 to 4 channels, not {pixels.shape}")
    if pixels.dtype.kind not in "buif" or not np.isfinite(pixels).all():
        raise InputError("a picture must hold finite numbers")
    pixels = np.atleast_3d(pixels)
    count = 3 if pixels.shape[2] > 2 else 1
    return pixels[..., :count], pixels[..., count:]


def grey_levels(*images: ArrayLike) -> list[np.ndarray]:
    """Return float32 colours from 0 to 255. Unless all are 8-bit, their range is stretched."""
    colours = [split_alpha(image)[0] for image in images]
    if any(image.shape[:2] != colours[0].shape[:2] for image in colours):
        sizes = " and ".join(f"{image.shape[1]} x {image.shape[0]}" for image in colours)
        raise InputError(f"the pictures differ in size: {sizes}")
    if len({image.shape for image in colours}) > 1:
        weights = np.array([[0.299], [0.587], [0.114]])  # the luma of ITU-R BT.601
        colours = [(c @ weights).astype(c.dtype) if c.shape[2] == 3 else c for c in colours]
    if all(image.dtype == np.uint8 for image in colours):
        return [image.astype(np.float32) for image in colours]
    shallow = [image.dtype == np.uint8 for image in colours]
    colours = [image.astype(np.result_type(image, np.float32)) for image in colours]
    brightness = colours[shallow.index(False)].mean()  # an 8-bit picture takes that of the other
    for at in np.flatnonzero(shallow):
        colours[at] = colours[at] * (brightness / (colours[at].mean() or 1))
    joint = np.concatenate(colours, axis=None)
    low, high = np.quantile(joint, [_STRAY, 1 - _STRAY])
    if low == high:
        low, high = joint.min(), joint.max()
    scale = 255 / (high - low or 1)
    return [np.clip((image - low) * scale, 0, 255).astype(np.float32) for image in colours]


def contrasts(image: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Return the squared colour distance across each edge."""
    pixels = image.reshape(-1, image.shape[2])
    steps = pixels.take(edges[:, 0], axis=0) - pixels.take(edges[:, 1], axis=0)
    return np.einsum("ec,ec->e", steps, steps)


def grid_model(
    shape: tuple[int, ...],
    labels: int,
    costs: Costs,
    smoothness: Callable[[np.ndarray], Potential],
    neighbours: int = 4,
) -> FactorGraph:
    """`smoothness` gives the potential for an array of edges."""
    if shape[0] * shape[1] * labels > MAX_COSTS:
        raise InputError(
            f"{shape[1]} x {shape[0]} pixels with {labels} labels are more than 2^30 costs; "
            "shrink the picture or use fewer labels"
        )
    graph = FactorGraph()
    x = graph.add_variables(shape[:2], labels)
    edges = grid_edges(x, neighbours)
    graph.add_factors(edges, smoothness(edges))
    step = max(1, _SLAB // (shape[1] * labels))
    for top in range(0, shape[0], step):
        rows = slice(top, top + step)
        graph.add_unary(x[rows], LogTable(-costs(rows)))
    return graph


def solve(
    graph: FactorGraph,
    shape: tuple[int, ...],
    paint: Callable[[np.ndarray], np.ndarray],
    reach: int | None,
    options: dict[str, Any],
) -> Labelling:
    """Costs are negative log probabilities, so the marginals give a confidence: the probability
    of the labels within `reach` of the chosen one. None asks for no confidence.
    """
    best = map_assignment(graph, **options)
    labels, confidence = best.states.reshape(shape[:2]).astype(np.int32), None
    if reach is not None:
        # On a generated scene these beliefs are within 1e-5 of converged ones, on average.
        rough: dict[str, Any] = {"method": "auto", "tolerance": 1e-2, "max_iterations": 30}
        rough |= {name: getattr(Options, name) for name in _CHECKPOINTS}
        beliefs = marginals(graph, **options | rough).beliefs.values.reshape(*shape[:2], -1)
        near = np.abs(np.arange(beliefs.shape[2], dtype=np.int32) - labels[..., None]) <= reach
        confidence = np.minimum(beliefs.sum(axis=2, where=near), 1)
    bound = None if best.bound is None else -best.bound
    return Labelling(labels, paint(labels), -best.log_value, bound, confidence, best.report)


def for_each_solve(
    options: Mapping[str, Any], what: str, solves: int, checkpoints: bool = True
) -> dict[str, Any]:
    """Check the options of the call `what`, and divide its time limit among its solves."""
    takes = SolveOptions.__annotations__.keys()
    limit = Options.of(options, what, takes if checkpoints else takes - _CHECKPOINTS).time_limit
    return {"tolerance": TOLERANCE, **options, "time_limit": limit and limit / solves}


def positive(**values: float | None) -> None:
    for name, value in values.items():
        if value is not None and not 0 < number(value, name) < np.inf:
            raise InputError(f"{name} must be a positive number; got {value}")
