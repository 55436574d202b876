"""Denoising: the levels that stay near the noisy ones, with few and small steps between them."""

import dataclasses
import functools
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from distbp.model.arrays import integers
from distbp.model.potentials import TruncatedLinear
from distbp.vision import labelling
from distbp.vision.labelling import Labelling

_OUTLIER = 8.0  # the most that one pixel costs: four deviations
_EDGE = 6.0  # in deviations: larger steps cost no more
_LEVELS_PER_DEVIATION = 3


def denoise(
    image: ArrayLike,
    noise: float | None = None,
    *,
    levels: int | None = None,
    smoothness: float = 0.55,
    confidence: bool = False,
    **options: Any,
) -> Labelling:
    """Smooth each channel and keep its edges. The picture has the image's shape and type.

    `noise` is the deviation in the image's own units, estimated if not given. The labels number
    `levels` evenly spaced values over the image's range; by default they are finer than the noise.
    """
    levels = None if levels is None else int(integers(levels, "levels"))
    labelling.positive(noise=noise, levels=levels, smoothness=smoothness)
    colours, alpha = labelling.split_alpha(image)
    values = colours.astype(np.float32)
    low, span = float(values.min()), float(np.ptp(values)) or 1.0
    deviation = noise or max(_estimate_noise(values), span / 400)
    levels = levels or int(np.clip(_LEVELS_PER_DEVIATION * span / deviation, 16, 256))
    if colours.dtype.kind != "f":
        levels = min(levels, int(span) + 1)
    shades, step = np.linspace(low, low + span, levels), span / max(levels - 1, 1) / deviation
    prior = TruncatedLinear(smoothness * step, max(_EDGE / step, 1))
    palette = (shades if colours.dtype.kind == "f" else np.rint(shades)).astype(colours.dtype)

    def channel(number: int) -> Labelling:
        def costs(rows: slice) -> np.ndarray:
            errors = (values[rows, :, number, None] - shades) / deviation
            return np.minimum(errors**2 / 2, max(_OUTLIER, step**2))

        graph = labelling.grid_model(values.shape, levels, costs, lambda _: prior)
        reach = int(1 / step) if confidence else None
        return labelling.solve(graph, values.shape, palette.take, reach, options)

    result = functools.reduce(_stack, map(channel, range(values.shape[2])))
    picture = np.dstack((result.picture, alpha)).reshape(np.shape(image))
    return dataclasses.replace(result, picture=picture)


def _estimate_noise(values: np.ndarray) -> float:
    """From the median diagonal detail, which edges hardly move."""
    detail = np.abs(np.diff(np.diff(values, axis=0), axis=1)) / 2
    return float(np.median(detail)) / 0.6745 if detail.size else 0.0


def _stack(first: Labelling, second: Labelling) -> Labelling:
    """Two channels as one result, with the report of the one that did worse."""
    worse = max(first.report, second.report, key=lambda r: (not r.converged, r.residual))
    seconds = {p: s + first.report.seconds.get(p, 0) for p, s in second.report.seconds.items()}
    bounds, sure = (first.lower_bound, second.lower_bound), (first.confidence, second.confidence)
    return Labelling(
        np.dstack((first.labels, second.labels)),
        np.dstack((first.picture, second.picture)),
        first.energy + second.energy,
        None if bounds[0] is None or bounds[1] is None else bounds[0] + bounds[1],
        None if sure[0] is None or sure[1] is None else np.minimum(sure[0], sure[1]),
        dataclasses.replace(worse, seconds=seconds),
    )
