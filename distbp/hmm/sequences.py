"""One sequence or a ragged batch, checked and laid end to end."""

import functools
import itertools
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from distbp.errors import InputError
from distbp.model import flat
from distbp.model.arrays import integers, real, states_or_missing, unpacked, with_mask
from distbp.model.potentials import LogTable

_GAP = -(2**63)  # a missing symbol, until the others are checked


class Sequences:
    """A missing symbol becomes one past the last, and missing log-likelihoods become zeros."""

    def __init__(
        self,
        states: int,
        symbols: int | None,
        obs: Any,
        *,
        log_likelihoods: Any = None,
        lengths: ArrayLike | None = None,
        **other: Any,
    ) -> None:
        if other:
            raise InputError(f"there is no argument {min(other)}; give log_likelihoods or lengths")
        if (obs is None) == (log_likelihoods is None):
            raise InputError("give either symbols or log_likelihoods")
        given, axes = (log_likelihoods, 2) if obs is None else (obs, 1)
        what, given = "log-likelihoods" if obs is None else "symbols", unpacked(given)
        parts = _batch(given, axes, what)
        self._listed, self.batch = parts is not None, parts is not None or lengths is not None
        if parts is not None:
            own = list(map(len, parts))
            if lengths is not None and integers(lengths, "lengths").tolist() != own:
                raise InputError("lengths split one long sequence; a list of them has its own")
            given, lengths = _joined(parts, what), np.array(own)
        self.has_gaps = False
        self.logs: np.ndarray | None = None
        self.symbols = np.empty(0, np.int64)
        if obs is None:
            self.logs = self._logs(given)
            if self.logs.shape[1:] != (states,):
                raise InputError(
                    f"log-likelihoods need the shape (steps, {states}), not {self.logs.shape}"
                )
        else:
            self.symbols = self._symbols(given, symbols)
        self.steps = len(self.symbols if self.logs is None else self.logs)
        sizes = integers([self.steps] if lengths is None else lengths, "lengths").ravel()
        if sizes.min(initial=0) < 0 or sizes.sum() != self.steps:
            raise InputError(f"the lengths must not be negative, and must add up to {self.steps}")
        self.bounds = flat.starts(sizes)

    @staticmethod
    def _logs(given: Any) -> np.ndarray:
        logs, mask = with_mask(given, "log-likelihoods")
        if mask is not None:
            if mask.ndim == 2 and (partial := mask.any(axis=1) != mask.all(axis=1)).any():
                raise InputError(
                    f"step {partial.argmax()} lacks some of its log-likelihoods; give all or none"
                )
            logs = real(np.ma.array(logs, mask=mask), "log-likelihoods", missing=0)
        return LogTable(logs).parameters

    def _symbols(self, given: Any, count: int | None) -> np.ndarray:
        symbols = states_or_missing(given, "symbols", _GAP)
        if count is None:
            raise InputError("a model without emission probabilities needs log_likelihoods")
        if symbols.ndim == 0 or symbols.shape[1:] not in ((), (1,)):
            raise InputError(
                f"symbols need the shape (steps,), not {symbols.shape}; give a batch as a list"
            )
        if symbols.size and symbols.view(np.uint64).max() >= count:
            gaps = symbols == _GAP
            if (wrong := (symbols.view(np.uint64) >= count) & ~gaps).any():
                step = wrong.argmax()
                raise InputError(
                    f"symbols run from 0 to {count - 1}; step {step} has {symbols.flat[step]}. "
                    "Mask a missing one, or write None"
                )
            symbols, self.has_gaps = np.where(gaps, count, symbols), True
        return np.require(symbols.ravel(), requirements="W")

    @functools.cached_property
    def scaled(self) -> tuple[np.ndarray, np.ndarray]:
        """The log-likelihoods with each step's largest at 0, and by sequence what that removed."""
        assert self.logs is not None
        few = self.logs.shape[1] < 16  # NumPy reduces short rows more slowly than whole columns
        tops = functools.reduce(np.maximum, self.logs.T) if few else self.logs.max(axis=1)
        tops = np.where(tops > -np.inf, tops, 0)
        owners = np.arange(len(self.bounds) - 1).repeat(np.diff(self.bounds))
        return self.logs - tops[:, None], np.bincount(owners, tops, len(self.bounds) - 1)

    def split(self, values: np.ndarray) -> Any:
        """Return `values` by sequence, if a list was given. `np.split` is slower on short ones."""
        if not self._listed:
            return values
        return [values[start:stop] for start, stop in itertools.pairwise(self.bounds.tolist())]

    def refuse_impossible(self, ends: list[int]) -> None:
        if (step := next((end for end in ends if end >= 0), None)) is not None:
            sequence = np.searchsorted(self.bounds, step, "right") - 1
            place = f"step {step - self.bounds[sequence]}" + f" of sequence {sequence}" * self.batch
            raise InputError(f"the observations have probability zero from {place} on")


def _batch(given: Any, axes: int, what: str) -> list[np.ndarray] | None:
    """The sequences of a batch, or None if `given` is one sequence with this many axes."""
    if not isinstance(given, list | tuple):
        return None
    if set(map(type, given)) == {np.ndarray} and given[0].ndim >= axes and given[0].size > 1:
        return list(given) if all(part.ndim for part in given) else None
    firsts = (with_mask(item, what) for item in given)
    first = next((item for item, mask in firsts if item.ndim or mask is None), None)
    if first is None or (first.ndim < axes and first.size):
        return None
    parts = [with_mask(item, what) for item in given]
    if axes == 1 and all(part.shape in ((1,), ()) for part, _ in parts):
        return None  # a column, (steps, 1)
    if not all(part.ndim for part, _ in parts):
        raise InputError(f"a batch of {what} must hold sequences only")
    return [part if mask is None else np.ma.array(part, mask=mask) for part, mask in parts]


def _joined(parts: list[np.ndarray], what: str) -> np.ndarray:
    filled = list(filter(len, parts)) or [np.empty(0)]
    try:
        return (np.ma if np.ma.MaskedArray in set(map(type, filled)) else np).concatenate(filled)
    except (TypeError, ValueError):
        raise InputError(f"the {what} of a batch must agree in all but length") from None
