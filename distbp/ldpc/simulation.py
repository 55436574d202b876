"""Error rates by Monte Carlo, with random codewords. A seed gives the same counts anywhere."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from distbp.errors import InputError
from distbp.io.files import PathLike, ending, writing
from distbp.ldpc.code import Code
from distbp.options import Options
from distbp.runtime.team import cores

CHANNELS = {"awgn": "Eb/N0 (dB)", "bsc": "flip probability"}
_BATCH_BITS = 1 << 20


@dataclasses.dataclass(frozen=True)
class Point:
    """Errors count the information bits. `fer_low` and `fer_high` are the exact 95% interval."""

    level: float
    frames: int
    frame_errors: int
    bit_errors: int
    ber: float
    fer: float
    fer_low: float
    fer_high: float


def simulate(
    code: Code,
    levels: Sequence[float],
    channel: str = "awgn",
    *,
    errors: int = 100,
    max_frames: int = 1_000_000,
    seed: int = 0,
    ray: bool = False,
    workers: int | None = None,
    address: str | None = None,
    **decoding: Any,
) -> Iterator[Point]:
    """For each level, send frames until `errors` have failed. `decoding` goes to `Code.decode`."""
    from scipy.special import betaincinv

    Options(seed=seed, workers=workers)
    valid = all(0 <= level <= 0.5 if channel == "bsc" else abs(level) <= 100 for level in levels)
    if channel not in CHANNELS or not valid or min(errors, max_frames, code.k) < 1:
        raise InputError(
            "need Eb/N0 in dB for awgn or probabilities up to 0.5 for bsc, and positive counts"
        )
    size, width = max(64, _BATCH_BITS // code.n), workers or cores()
    with ThreadPoolExecutor(width) as pool:
        run: Any = lambda function, jobs: pool.map(function, *zip(*jobs, strict=True))  # noqa: E731
        if ray or address:
            from distbp.runtime.tasks import Tasks

            run, width = Tasks(address, workers).map, 4 * width
        for level in levels:
            batch, counts = (
                functools.partial(_batch, code, channel, level, seed, decoding),
                np.zeros(3, int),
            )
            while counts[0] < max_frames and counts[1] < errors:
                firsts = range(counts[0], min(counts[0] + width * size, max_frames), size)
                for found in run(
                    batch, [(first, min(size, max_frames - first)) for first in firsts]
                ):
                    counts += found * (counts[1] < errors)  # batches past the goal do not count
            frames, failed, wrong = counts.tolist()
            low = betaincinv(failed, frames - failed + 1, 0.025) if failed else 0.0
            high = betaincinv(failed + 1, frames - failed, 0.975) if failed < frames else 1.0
            yield Point(
                level,
                frames,
                failed,
                wrong,
                wrong / frames / code.k,
                failed / frames,
                float(low),
                float(high),
            )


def _batch(
    code: Code,
    channel: str,
    level: float,
    seed: int,
    decoding: dict[str, Any],
    first: int,
    count: int,
) -> np.ndarray:
    random = np.random.default_rng([seed, first, int(np.float64(level).view(np.uint64))])
    messages = random.integers(2, size=(count, code.k), dtype=np.uint8)
    sent = 1 - 2 * code.encode(messages).astype(np.float32)
    if channel == "awgn":
        variance = (code.n - len(code.punctured)) / (2 * code.k * 10 ** (level / 10))
        llr = (sent + math.sqrt(variance) * random.standard_normal(sent.shape, np.float32)) * (
            2 / variance
        )
    else:
        llr = np.where(random.random(sent.shape) < level, -sent, sent) * (
            math.log(1 / level - 1) if level else math.inf
        )
    llr[:, code.punctured] = 0
    wrong = (code.decode(llr, workers=1, **decoding).bits[:, code.information] != messages).sum(
        axis=1
    )
    return np.array([count, np.count_nonzero(wrong), wrong.sum()])


def plot(points: Sequence[Point], channel: str, path: PathLike) -> None:
    from matplotlib.figure import Figure

    figure, seen = (
        Figure(layout="constrained"),
        sorted((p for p in points if p.frame_errors), key=lambda p: p.level),
    )
    axes, levels = figure.subplots(), [point.level for point in seen]
    axes.fill_between(levels, [p.fer_low for p in seen], [p.fer_high for p in seen], alpha=0.2)
    axes.plot(levels, [point.fer for point in seen], "o-", label="frames")
    axes.plot(levels, [point.ber for point in seen], "s--", label="information bits")
    axes.set(xlabel=CHANNELS[channel], ylabel="error rate", yscale="log" if seen else "linear")
    axes.legend()
    with writing(path) as file:
        figure.savefig(file, format=ending(path)[1:])
