"""A binary linear code, given by its parity checks."""

import dataclasses
import functools
import itertools
import math
import numbers
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from distbp.errors import InputError
from distbp.kernels.algebra import Algebra
from distbp.kernels.layout import padded
from distbp.ldpc import decoder
from distbp.ldpc.decoder import Frames
from distbp.ldpc.encoder import Encoder
from distbp.model import flat
from distbp.model.arrays import integers, number, rectangular, sparse_matrix, with_mask, writeable
from distbp.options import Options, choose
from distbp.runtime.cpus import cores, in_parallel

RULES, SCHEDULES = ("sum-product", "min-sum"), ("layered", "flooding")
NORMALISATION = 0.8
MAX_EDGES = 2**27  # and as many bits and checks
_THREAD_WORK = 200_000  # edges times frames
_MOST_FRAMES = 2**23  # in one call of the kernel, which counts them in float32
_Settings = tuple[str, str, float | None, int]  # rule, schedule, normalisation, iterations


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Decoded:
    bits: np.ndarray  # (frames, n) uint8
    posterior: np.ndarray  # (frames, n) log-likelihood ratios
    success: np.ndarray  # (frames,) whether every check holds, with none of its bits undecided
    iterations: np.ndarray

    def __repr__(self) -> str:
        frames = f"{np.sum(self.success):,} of {np.size(self.success):,} frames"
        return f"Decoded({frames} of {self.bits.shape[-1]:,} bits pass their checks)"


class Code:
    """`matrix` is (checks, bits) of zeros and ones. `punctured` bits are not transmitted."""

    def __init__(self, matrix: Any, punctured: ArrayLike = ()) -> None:
        given = sparse_matrix(matrix, "a parity-check matrix", MAX_EDGES).copy()
        if not min(given.shape):
            raise InputError("a parity-check matrix must not be empty")
        given.sum_duplicates()
        given.eliminate_zeros()
        if (given.data != 1).any() or given.nnz > MAX_EDGES:
            raise InputError(f"a parity-check matrix holds zeros, and up to {MAX_EDGES:,} ones")
        self.matrix, (self.checks, self.n) = given.astype(np.uint8), given.shape
        self.punctured = np.unique(integers(punctured, "punctured bits"))
        if (self.punctured.view(np.uint64) >= self.n).any() or len(self.punctured) == self.n:
            raise InputError(f"punctured bits must be some of 0 to {self.n - 1}")
        self._edges = (given.indptr.astype(np.uint32), given.indices.astype(np.uint32))
        degree = np.diff(given.indptr).max()
        sizes = [1, 1, self.n, self.n, self.n, self.checks, given.nnz, 3 * degree]
        self._bounds = flat.starts(sizes).tolist()  # of the fields of `Lanes`, in vectors

    @classmethod
    def quasi_cyclic(cls, base: ArrayLike, lifting: int, punctured: ArrayLike = ()) -> Self:
        """Entries shift an identity right; -1 is zeros. `punctured` lists block columns."""
        from scipy import sparse

        if not isinstance(lifting, numbers.Integral):
            raise InputError(f"the lifting size must be an integer; got {lifting!r}")
        shifts, lifting = integers(base, "shifts"), int(lifting)
        if (
            shifts.ndim != 2
            or shifts.min(initial=0) < -1
            or not 0 < lifting * max(int((shifts >= 0).sum()), *shifts.shape) <= MAX_EDGES
        ):
            raise InputError(
                f"need a matrix of shifts from -1 up, lifted to at most {MAX_EDGES:,} ones and bits"
            )
        (rows, columns), steps = np.nonzero(shifts >= 0), np.arange(lifting)
        turned = (shifts[rows, columns, None] % lifting + steps) % lifting
        places = (
            (rows[:, None] * lifting + steps).ravel(),
            (columns[:, None] * lifting + turned).ravel(),
        )
        matrix = sparse.csr_array(
            (np.ones(turned.size, np.uint8), places), np.multiply(shifts.shape, lifting)
        )
        blocks = integers(punctured, "block columns").reshape(-1, 1).clip(-1, shifts.shape[1])
        return cls(matrix, blocks * lifting + steps)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(writeable(state))
        self.matrix = self.matrix.copy()  # SciPy sorts its indices in place

    def __repr__(self) -> str:
        return f"Code({self.n:,} bits, {self.checks:,} checks)"

    @functools.cached_property
    def _encoder(self) -> Encoder:
        return Encoder(self.matrix)

    @property
    def information(self) -> np.ndarray:
        """Where a codeword carries its message: as a rule, in the first k bits."""
        return self._encoder.positions

    @property
    def k(self) -> int:
        return len(self.information)

    def encode(self, messages: ArrayLike) -> np.ndarray:
        messages = rectangular(messages, "messages")
        words = self._encoder.encode(_bits(messages, self.k, "messages"))
        return words[0] if np.ndim(messages) == 1 else words

    def syndrome(self, words: ArrayLike) -> np.ndarray:
        words = rectangular(words, "words")
        found = (self.matrix @ _bits(words, self.n, "words").T).T & 1
        return found[0] if np.ndim(words) == 1 else found

    def decode(
        self,
        llr: ArrayLike,
        rule: str = "sum-product",
        max_iterations: int = 50,
        *,
        schedule: str = "layered",
        normalisation: float | None = None,
        syndrome: ArrayLike | None = None,
        workers: int | None = None,
    ) -> Decoded:
        """`llr` is (frames, n) or (n,): positive for a zero, 0 for an erasure, infinite if certain.

        A masked or null ratio is an erasure too. The punctured bits may be left out. With
        `syndrome`, the checks must sum to that, not to zero; one `llr` then serves all frames.
        `normalisation` scales min-sum's messages.
        """
        llr, erased = with_mask(llr, "llr")
        if erased is not None:
            llr = (
                np.zeros(llr.shape)
                if erased.all()
                else np.where(erased, np.zeros((), llr.dtype), llr)
            )
        syndrome = None if syndrome is None else rectangular(syndrome, "syndromes")
        ratios = self._ratios(llr)
        wanted = (
            np.empty((len(ratios), 0), np.uint8)
            if syndrome is None
            else _bits(syndrome, self.checks, "syndromes")
        )
        if len(wanted) != len(ratios):
            if 1 not in (len(ratios), len(wanted)):
                raise InputError(f"there are {len(ratios)} frames but {len(wanted)} syndromes")
            ratios, wanted = (
                a.repeat(len(b), axis=0) if len(a) == 1 else a
                for a, b in ((ratios, wanted), (wanted, ratios))
            )
        settings = (rule, schedule, normalisation, max_iterations)
        frames = self._run(ratios, wanted, settings, workers)
        if np.count_nonzero(frames.success) < len(ratios):
            run = functools.partial(self._run, settings=settings, workers=workers)
            _retry_saturated(frames, rule, run)
        bits = (frames.posterior < 0).view(np.uint8)
        found = (bits, frames.posterior, frames.success, frames.iterations)
        single = np.ndim(llr) == 1 and (syndrome is None or np.ndim(syndrome) == 1)
        return Decoded(*[array[0] if single else array for array in found])

    def _run(
        self, ratios: np.ndarray, wanted: np.ndarray, settings: _Settings, workers: int | None
    ) -> Frames:
        count = len(ratios)
        try:
            algebra, *how = _settings(*settings, workers, count > 4)
        except TypeError:  # the cache cannot hash a list or an array
            raise InputError(
                "rule and schedule are strings, and the other settings are numbers; "
                f"got {(*settings, workers)}"
            ) from None
        results = (np.empty_like(ratios), np.empty(count, bool), np.empty(count, np.int64))
        frames = Frames(ratios, wanted, *results)
        worthwhile = min(count // 16, count * len(self._edges[1]) // _THREAD_WORK)
        threads = min(workers or cores(), worthwhile) if worthwhile else 1
        parts = threads + count // _MOST_FRAMES

        def run(share: Frames) -> None:
            decoder.decode(algebra, *self._edges, share, self._lanes(algebra.lanes), *how)

        if parts == 1:  # a short frame would feel the splitting
            run(frames)
        else:
            pieces = [np.array_split(array, parts) for array in frames]
            in_parallel(run, list(map(Frames, *pieces)), threads)
        return frames

    def _ratios(self, llr: np.ndarray) -> np.ndarray:
        given = np.array(llr, copy=None, ndmin=2)
        if given.dtype.kind not in "fi":
            raise InputError(f"llr must be signed log-likelihood ratios, not {given.dtype.name}")
        if given.shape[1:] not in ((self.n,), (self.n - len(self.punctured),)):
            raise InputError(f"llr needs the shape (frames, {self.n}), not {np.shape(llr)}")
        ratios = given
        if not (given.dtype == np.float32 and given.flags.carray):
            with np.errstate(over="ignore"):
                ratios = given.astype(np.float32, order="C")
        if math.isnan(np.minimum.reduce(ratios, None, initial=0)):
            raise InputError("llr must not be NaN; an erased bit has 0")
        if ratios.shape[1] == self.n:
            return ratios
        whole = np.zeros((len(ratios), self.n), np.float32)
        whole[:, np.delete(np.arange(self.n), self.punctured)] = ratios
        return whole

    def _lanes(self, width: int) -> decoder.Lanes:
        zeros = padded if width > 4 else np.zeros  # which aligns four lanes already, and sooner
        pool, spans = zeros(self._bounds[-1] * width, np.float32), itertools.pairwise(self._bounds)
        lanes = decoder.Lanes(*[pool[start * width : stop * width] for start, stop in spans])
        lanes.frame.fill(-1)
        lanes.signs.fill(1)
        return lanes


def _retry_saturated(frames: Frames, rule: str, run: Callable[..., Frames]) -> None:
    """Saturated messages cannot overturn large ratios, so scale such failed frames down.

    Min-sum is the same at any scale, and on large ratios sum-product nearly is.
    """
    usual = (decoder.MIN_SUM_LIMIT if rule == "min-sum" else decoder.LIMIT) / 4
    (failed,) = (~frames.success).nonzero()
    if (sizes := np.abs(frames.llr.take(failed, axis=0))).max() <= usual:
        return
    sizes[sizes == np.inf] = 0
    large = 2 * (sizes > usual).sum(axis=1) > (sizes > 0).sum(axis=1)
    if not len(failed := failed[large]):
        return
    factors = np.array([[usual / np.median(row[row > 0])] for row in sizes[large]], np.float32)
    again = run(frames.llr[failed] * factors, frames.syndromes[failed])
    mended = failed[again.success]
    with np.errstate(over="ignore"):
        frames.posterior[mended] = (again.posterior / factors)[again.success]
    frames.success[mended], frames.iterations[mended] = True, again.iterations[again.success]


@functools.lru_cache(typed=True)  # for a short frame, the checks cost as much as decoding it
def _settings(
    rule: str, schedule: str, scale: float | None, limit: int, workers: int | None, many: bool
) -> tuple[Algebra, float, bool, int]:
    """The algebra, and the last arguments of the kernel."""
    Options(max_iterations=limit, workers=workers)
    choose("rule", rule, RULES)
    choose("schedule", schedule, SCHEDULES)
    maximising = rule == "min-sum"
    if scale is not None and not (maximising and 0 < number(scale, "the normalisation") <= 1):
        raise InputError("the normalisation is for min-sum, and lies above 0 and up to 1")
    algebra = Algebra(32, 16 if many else 4, maximising, maximising)
    scale = float(scale or NORMALISATION) if maximising else 1.0
    return algebra, scale, schedule == "layered", min(int(limit), 2**24)


def _bits(given: np.ndarray, width: int, what: str) -> np.ndarray:
    bits = np.atleast_2d(given)
    if (
        bits.shape[1:] != (width,)
        or bits.dtype.kind not in "biuf"
        or ((bits != 0) & (bits != 1)).any()
    ):
        raise InputError(f"{what} must be zeros and ones of the shape (frames, {width})")
    return bits.astype(np.uint8, order="C")
