"""The model, and the checks and choices around its passes."""

import functools
import math
import os
from collections.abc import Callable
from typing import Any, Self, TypedDict, Unpack

import numpy as np
from numpy.typing import ArrayLike

from distbp.errors import InputError
from distbp.hmm import passes
from distbp.hmm.sequences import Sequences
from distbp.kernels.algebra import Algebra
from distbp.kernels.layout import padded
from distbp.kernels.simd import MAX_LANES
from distbp.methods import em
from distbp.model.alignment import axes_of, row_order, state_order
from distbp.model.arrays import real
from distbp.model.bayesian import distributions
from distbp.options import Options, Progress
from distbp.runtime.cpus import cores, in_parallel
from distbp.runtime.report import Report
from distbp.runtime.run import Run

_SAFE = 1e-60  # with no smaller transition, an underflow cannot matter
_SMALLEST = 1e-80  # parameter with which probabilities are used at all
_THREAD_WORK = 1_000_000  # transitions


class FitOptions(TypedDict, total=False):
    """The keyword arguments of `HMM.fit`. `Options` describes each."""

    tolerance: float
    max_iterations: int
    time_limit: float | None
    checkpoint: str | os.PathLike[str] | None
    checkpoint_interval: float
    progress: Callable[[Progress], object] | None


class HMM:
    """`start` is (states,), `transition` (from, to) and `emission` (states, symbols).

    Each query takes `obs`, a sequence of symbols or a list of sequences; or `log_likelihoods`, an
    array (steps, states) or a list of them. `lengths` splits one long array into a batch instead.
    A list gives a list. Without `emission`, only log-likelihoods work. A step that is masked, null
    or None was not observed. Series and DataFrames are ordered by the first index of states.
    """

    def __init__(
        self, start: ArrayLike, transition: ArrayLike, emission: ArrayLike | None = None
    ) -> None:
        given = (start, transition, emission)
        self._keys = next((axes[0] for axes in map(axes_of, given) if axes and axes[0]), None)
        if self._keys and set(self._keys) == set(range(len(self._keys))):
            self._keys = sorted(self._keys)
        self.start = _distributions(self._ordered(start, 0), "start", 1)
        self.transition = _distributions(self._ordered(transition, 0, 1), "transition", 2)
        self.emission = None
        if emission is not None:
            self.emission = _distributions(self._ordered(emission, 0), "emission", 2)
            symbols = (axes_of(emission) or [None])[-1]
            self.emission = self.emission[:, state_order(symbols, None, "emission")]
        self.report: Report | None = None
        count = len(self.start)
        if self.transition.shape != (count, count) or (
            self.emission is not None and len(self.emission) != count
        ):
            raise InputError(
                f"transition must be ({count}, {count}) and emission ({count}, symbols)"
            )

    def __repr__(self) -> str:
        return f"HMM({len(self.start)} states)"

    def log_likelihood(self, obs: Any = None, **given: Any) -> Any:
        """A number, or for a batch an array. An impossible sequence has -inf."""
        data = self._sequences(obs, **given)
        logs = self._forward(data, np.empty(0), strict=False)[0]
        return logs if data.batch else float(logs[0])

    def filter(self, obs: Any = None, **given: Any) -> Any:
        """(steps, states): each state's probability given the observations up to then."""
        data = self._sequences(obs, **given)
        out = self._output(data)
        algebra = self._forward(data, out)[1]
        return self._shaped(data, np.exp(out[:-MAX_LANES]) if algebra.logarithmic else out)

    def smooth(self, obs: Any = None, **given: Any) -> Any:
        """(steps, states): each state's probability given the whole sequence."""
        data = self._sequences(obs, **given)
        out, none = self._output(data), np.empty(0)
        _, algebra, chain = self._forward(data, out)
        self._share(
            data,
            chain,
            lambda bounds, work, _: passes.backward(algebra, chain, bounds, work, out, none, none),
        )
        return self._shaped(data, out)

    def viterbi(self, obs: Any = None, **given: Any) -> Any:
        """(steps,): the most probable sequence of states."""
        data, algebra = self._sequences(obs, **given), self._algebra(True, True)
        chain, _ = self._chain(data, algebra)
        origins = np.empty(
            data.steps * len(chain.start), np.uint8 if chain.states <= 256 else np.uint32
        )
        path = np.empty(data.steps, np.int64)
        ends = self._share(
            data,
            chain,
            lambda bounds, work, _: passes.viterbi(algebra, chain, bounds, work, origins, path),
        )
        data.refuse_impossible(ends)
        return data.split(path)

    def fit(
        self,
        obs: Any,
        *,
        lengths: ArrayLike | None = None,
        pseudo_count: float = 0.0,
        **options: Unpack[FitOptions],
    ) -> Self:
        """Run Baum-Welch in place, from the present parameters.

        Parameters
        ----------
        obs, lengths
            As for `log_likelihood`.
        pseudo_count : float
            What is added to the count of each entry.
        **options
            `tolerance` (1e-6) bounds the relative gain of the last steps and `max_iterations` (500)
            their number. `time_limit`, `progress`, `checkpoint` and `checkpoint_interval` are as in
            `Options`.

        Returns
        -------
        HMM
            This model. Its `log_likelihoods` and `report` describe the fit.

        Raises
        ------
        InputError
            As for `filter`, and for an invalid option or a checkpoint of another fit.
        """
        run = Run(Options.of(em.DEFAULTS | options, "Baum-Welch", FitOptions.__annotations__))
        data, count = self._sequences(obs, lengths=lengths), len(self.start)
        assert self.emission is not None
        out, firsts = self._output(data), data.bounds[:-1][np.diff(data.bounds) > 0]
        symbols, tables = self.emission.shape[1], (self.start, self.transition, self.emission)
        widths = np.repeat([count, symbols], [count + 1, count])
        loop = em.EM(np.concatenate(tables, axis=None), widths, pseudo_count)

        def adopt(parameters: np.ndarray) -> None:
            self.start, *rows = np.split(parameters, [count, count + count * count])
            self.transition, self.emission = (table.reshape(count, -1) for table in rows)

        def expect(parameters: np.ndarray) -> tuple[float, np.ndarray, bool]:
            adopt(parameters)
            logs, algebra, chain = self._forward(data, out)
            counts = self._share(data, chain, functools.partial(_count, algebra, chain, out))
            moves, emitted = (
                np.sum(parts, axis=0).reshape(-1, len(chain.start))[:, :count]
                for parts in zip(*counts, strict=True)
            )
            starts = out[: data.steps * count].reshape(-1, count)[firsts].sum(axis=0)
            expected = np.concatenate((starts, moves, emitted[:symbols].T), axis=None)
            return float(logs.sum()), expected, True

        loop.resume(run, (), (data.symbols, data.bounds))
        self.log_likelihoods = loop.history
        loop.solve(run, expect)
        adopt(loop.parameters)
        self.report = run.report("Baum-Welch", exact=True)
        return self

    def _ordered(self, table: Any, *state_axes: int) -> Any:
        """`table` with these axes in the order of the states, where they have the states' keys."""
        for axis, keys in enumerate(axes_of(table)):
            wanted = self._keys or range(len(keys or ()))
            if axis in state_axes and keys and set(keys) == set(wanted):
                values = real(table, "a table of an HMM", missing=np.nan)
                table = np.ma.masked_array(values, np.isnan(values))
                table = table.take(row_order(keys, wanted), axis)
        return table

    def _sequences(self, obs: Any, **given: Any) -> Sequences:
        logs = given.get("log_likelihoods")
        if isinstance(logs, list) and logs and axes_of(logs[0]):
            given["log_likelihoods"] = [self._ordered(one, 1) for one in logs]
        elif logs is not None:
            given["log_likelihoods"] = self._ordered(logs, 1)
        symbols = None if self.emission is None else self.emission.shape[1]
        return Sequences(len(self.start), symbols, obs, **given)

    def _output(self, data: Sequences) -> np.ndarray:
        return np.empty(data.steps * len(self.start) + MAX_LANES)

    def _shaped(self, data: Sequences, out: np.ndarray) -> Any:
        return data.split(out[: data.steps * len(self.start)].reshape(-1, len(self.start)))

    def _algebra(self, logarithmic: bool, maximising: bool = False) -> Algebra:
        # Viterbi holds four vectors at once, which must fit the registers.
        lanes = 4 if len(self.start) <= 4 else 8 if len(self.start) <= 8 or maximising else 16
        return Algebra(64, lanes, logarithmic, maximising, vectors=int(len(self.start) <= lanes))

    def _chain(self, data: Sequences, algebra: Algebra) -> tuple[passes.Chain, np.ndarray]:
        """Also, for each sequence, the log of what scaling the likelihoods removed."""
        count, removed = len(self.start), np.zeros(len(data.bounds) - 1)
        width = -(-count // algebra.lanes) * algebra.lanes

        def widened(rows: np.ndarray, in_logs: bool = False) -> np.ndarray:
            out = padded(len(rows) * width, float)[: len(rows) * width].reshape(-1, width)
            out[:, count:] = -np.inf if algebra.logarithmic else 0.0
            with np.errstate(divide="ignore"):
                convert = (
                    np.positive if in_logs == algebra.logarithmic else np.exp if in_logs else np.log
                )
                convert(rows, out=out[:, :count])
            return out.ravel()

        if data.logs is None:
            assert self.emission is not None
            table = self.emission.T
            # A missing symbol has the likelihood 1 in every state.
            emission = widened(np.vstack((table, np.ones(count))) if data.has_gaps else table)
        else:
            logs, removed = data.scaled
            emission = widened(logs, in_logs=True)
        start, onward, back = map(widened, (self.start[None], self.transition, self.transition.T))
        watchful = bool(min(self.transition.min(), self.start.min()) < _SAFE)
        return passes.Chain(count, start, onward, back, emission, data.symbols, watchful), removed

    def _forward(
        self, data: Sequences, out: np.ndarray, strict: bool = True
    ) -> tuple[np.ndarray, Algebra, passes.Chain]:
        """In probabilities, unless a state that matters would underflow; then in logarithms."""
        tables = [
            self.start,
            self.transition,
        ]
        tables += [self.emission] if data.logs is None and self.emission is not None else []
        smallest = min(table.min(where=table > 0, initial=1) for table in tables)
        if data.logs is not None and min(self.transition.min(), self.start.min()) < _SAFE:
            smallest = min(
                smallest, math.exp(data.scaled[0].min(where=data.logs > -np.inf, initial=0))
            )
        logs = np.full(len(data.bounds) - 1, -np.inf)
        for logarithmic in (False, True) if smallest >= _SMALLEST else (True,):
            algebra = self._algebra(logarithmic)
            chain, removed = self._chain(data, algebra)

            def run(bounds: np.ndarray, work: np.ndarray, first: int) -> int:
                while True:
                    end = passes.forward(algebra, chain, bounds, work, out, logs[first:])  # noqa: B023
                    if strict or end < 0:
                        return end
                    passed = int(np.searchsorted(bounds, end, "right"))  # go on after that sequence
                    bounds, first = bounds[passed:], first + passed

            ends = self._share(data, chain, run)
            if passes.UNDERFLOW not in ends:
                break
        data.refuse_impossible(ends)
        return logs + removed, algebra, chain

    def _share(
        self,
        data: Sequences,
        chain: passes.Chain,
        run: Callable[[np.ndarray, np.ndarray, int], Any],
    ) -> list[Any]:
        """run(bounds, work, first sequence) on threads, each with a run of the sequences."""
        bounds = data.bounds
        threads = max(
            1, min(cores(), len(bounds) - 1, data.steps * (chain.states + 4) ** 2 // _THREAD_WORK)
        )
        cuts = [
            0,
            *np.searchsorted(bounds, np.arange(1, threads) * data.steps / threads).tolist(),
            len(bounds) - 1,
        ]

        def part(k: int) -> Any:
            return run(
                bounds[cuts[k] : cuts[k + 1] + 1], padded(2 * len(chain.start), float), cuts[k]
            )

        return in_parallel(part, range(threads))


def _count(
    algebra: Algebra,
    chain: passes.Chain,
    out: np.ndarray,
    bounds: np.ndarray,
    work: np.ndarray,
    _: int,
) -> tuple[np.ndarray, np.ndarray]:
    moves, emitted = np.zeros_like(chain.onward), np.zeros_like(chain.emission)
    passes.backward(algebra, chain, bounds, work, out, moves, emitted)
    return moves, emitted


def _distributions(values: ArrayLike, name: str, axes: int) -> np.ndarray:
    rows = real(values, name)
    if rows.ndim != axes or not rows.size:
        raise InputError(
            f"{name} must have {axes} axes and not be empty; got the shape {rows.shape}"
        )
    return distributions(rows, name)
