"""Denoising: the levels that stay near the noisy ones, with few and small steps between them."""

import dataclasses
import functools
from collections.abc import Callable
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
_LEVELS, _MOST_LEVELS = 256, 2**20  # by default: in one model, and in windows
_WINDOW = 96  # levels; a quarter of it is 8 deviations, past which pixels hardly pull each other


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
    whole = colours.dtype.kind != "f"
    if not (deviation := noise):
        found = _estimate_noise(values)
        faint = found < (0.65 if whole else 1e-5 * span)  # no more than rounding
        deviation = max(found, min(span / 400, 0.65 if whole else np.inf)) if faint else found
    wanted = min(int(_LEVELS_PER_DEVIATION * span / deviation), _MOST_LEVELS)
    deep = levels is None and min(wanted, span if whole else np.inf) > 2 * _LEVELS
    levels = levels or (wanted if deep else int(np.clip(wanted, 16, _LEVELS)))
    levels = min(levels, int(span) + 1) if whole else levels
    shades, step = np.linspace(low, low + span, levels), span / max(levels - 1, 1) / deviation
    weight, cap = smoothness * step, max(_EDGE / step, 1)
    palette = (np.rint(shades) if whole else shades).astype(colours.dtype)

    def cost(errors: np.ndarray) -> np.ndarray:
        return np.minimum((errors / deviation) ** 2 / 2, max(_OUTLIER, step**2))

    def solve(seen: np.ndarray, count: int, prior: Callable[..., TruncatedLinear]) -> Labelling:
        def costs(rows: slice) -> np.ndarray:
            return cost(seen[rows, :, None] - shades[:count])

        graph = labelling.grid_model(values.shape, count, costs, prior)
        reach = int(1 / step) if confidence else None
        return labelling.solve(graph, values.shape, palette.take, reach, options)

    def in_windows(seen: np.ndarray) -> Labelling:
        """Each pixel chooses among the levels of its window, and is joined to others in it.

        Of two such tilings of the range, each pixel follows the one in which it is more central.
        """
        places, parts, labels = (seen - low) / (step * deviation), [], []
        for shift in (0, _WINDOW // 2):
            first = (places + shift) // _WINDOW * _WINDOW - shift

            def prior(edges: np.ndarray, first: np.ndarray = first) -> TruncatedLinear:
                return TruncatedLinear(weight * np.equal(*first.ravel()[edges.T]), cap)

            parts.append(solve(seen - first * step * deviation, _WINDOW, prior))
            labels.append(first + parts[-1].labels)
        central = np.abs(places % _WINDOW - _WINDOW / 2) <= _WINDOW / 4
        chosen = np.where(central, *labels).clip(0, levels - 1).astype(np.int32)
        steps = sum(np.minimum(np.abs(np.diff(chosen, axis=a)), cap).sum() for a in (0, 1))
        energy = float(cost(seen - shades[chosen]).sum() + weight * steps)
        sure = np.where(central, *(np.array(p.confidence) for p in parts)) if confidence else None
        return Labelling(chosen, palette[chosen], energy, None, sure, _stack(*parts).report)

    def channel(seen: np.ndarray) -> Labelling:
        return (
            in_windows(seen)
            if deep
            else solve(seen, levels, lambda _: TruncatedLinear(weight, cap))
        )

    result = functools.reduce(_stack, map(channel, values.transpose(2, 0, 1)))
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
