"""Telling the pixels of thin lines from specks, by how far they continue in one direction."""

import numpy as np

from distbp.jit import kernel

_GAP = 1.0  # what a path loses for an unlike pixel; a like one gains 1, so most must be alike
_CHANCE = 1e-4  # that specks line up well enough, roughly
# Bounds on the score that makes a line, 1 + log(_CHANCE) / log(onward): those of 2% and of 17% of
# like pixels. Shorter runs are clumps, and more specks leave too little of a line to follow.
_SHORTEST, _LONGEST = 4, 12
_REACH = _LONGEST  # steps each way, so that a line's end can reach any score
# A digital straight line takes two kinds of step: (dy, dx) along an axis, and along a diagonal.
_OCTANTS = np.array([[0, 1, 1, 1], [0, 1, -1, 1], [1, 0, 1, 1], [1, 0, 1, -1]])


def middle_neighbours(seen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The second lowest and the second highest of each pixel's four neighbours."""
    around = np.pad(seen, 1, "reflect")
    pairs = (around[:-2, 1:-1], around[2:, 1:-1]), (around[1:-1, :-2], around[1:-1, 2:])
    one = np.maximum(*(np.minimum(*pair) for pair in pairs))
    other = np.minimum(*(np.maximum(*pair) for pair in pairs))
    return np.minimum(one, other), np.maximum(one, other)


def on_lines(seen: np.ndarray, least: float, wanted: np.ndarray) -> np.ndarray:
    """Which `wanted` pixels lie on a line that is brighter or darker than its sides by `least`."""
    found, (low, high) = np.zeros(seen.shape, bool), middle_neighbours(seen)
    for sign, beside in ((1, low), (-1, high)):
        contrast = sign * (seen - beside)
        thin = contrast > least
        values = np.pad(np.where(thin, seen, np.nan).astype(float), _REACH, constant_values=np.nan)
        steps, ranked = _OCTANTS.reshape(4, 2, 2) @ (values.shape[1], 1), np.sort(seen[thin])
        for even in (True, False):  # a line's value stays within the noise, or half its contrast
            rows, columns = np.nonzero(thin & wanted & ~found)
            own, long = seen[rows, columns], np.zeros(len(rows), bool)
            half = contrast[rows, columns] / np.float64(2)
            # Two pixels differ by sqrt(2) times the noise, and `least` is the bound for one.
            slack = np.full(len(own), 1.5 * least) if even else half
            alike = np.searchsorted(ranked, own + slack) - np.searchsorted(ranked, own - slack)
            # A path of specks goes on with the chance 2 * share at each step, or more through gaps.
            # With 20% specks, denoising's error is 12.7 at 2.5 or 5 times the share, 15.2 at 1.25.
            onward = np.clip(2.5 * alike / seen.size, 1e-9, 0.9)
            scores = np.clip(1 + np.log(_CHANCE) / np.log(onward), _SHORTEST, _LONGEST)
            starts = (rows + _REACH) * values.shape[1] + columns + _REACH
            _follow(values.ravel(), starts, slack, steps, scores, np.empty(_REACH + 1), long)
            found[rows[long], columns[long]] = True
    return found


@kernel
def _follow(
    values: np.ndarray,
    starts: np.ndarray,
    slack: np.ndarray,
    steps: np.ndarray,
    scores: np.ndarray,
    paths: np.ndarray,
    long: np.ndarray,
) -> None:
    """`paths[k]` is the best score of a path from the start with k diagonal steps.

    A speck beside a line also starts a long path. So the path must go on both ways, unless the
    start is at a line's end: three like pixels follow it, and no others touch it.
    """
    for pixel in range(len(starts)):
        start, score, touching = starts[pixel], scores[pixel], -1
        for y in range(-1, 2):
            for x in range(-1, 2):
                touching += abs(values[start + y * steps[2, 0] + x] - values[start]) < slack[pixel]
        for octant in range(len(steps)):
            total, shorter, run = 1.0, np.inf, False
            for way in (1, -1):
                paths[0] = best = 0.0
                for length in range(1, _REACH + 1):
                    paths[length] = leading = -np.inf
                    for k in range(length, -1, -1):
                        at = start + way * ((length - k) * steps[octant, 0] + k * steps[octant, 1])
                        like = abs(values[at] - values[start]) < slack[pixel]
                        paths[k] = max(paths[k], paths[max(k - 1, 0)]) + (1.0 if like else -_GAP)
                        leading = max(leading, paths[k])
                    best = max(best, leading)
                    run |= length == 3 and leading == 3
                    if leading < best - 3 * _GAP or best >= score:
                        break
                total, shorter = total + best, min(shorter, best)
            if total >= score and (shorter >= 2 or (run and touching <= 1 + shorter)):
                long[pixel] = True
                break
