"""One sequence or a ragged batch, checked and laid end to end."""

import functools
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from distbp.errors import InputError
from distbp.model import flat
from distbp.model.arrays import integers
from distbp.model.potentials import LogTable


class Sequences:
    def __init__(
        self,
        states: int,
        symbols: int | None,
        obs: Any,
        *,
        log_likelihoods: Any = None,
        lengths: ArrayLike | None = None,
    ) -> None:
        if (obs is None) == (log_likelihoods is None):
            raise InputError("give either symbols or log_likelihoods")
        given, axes = (log_likelihoods, 2) if obs is None else (obs, 1)
        listed = isinstance(given, list | tuple) and len(given) > 0 and np.ndim(given[0]) >= axes
        self._listed, self.batch = listed, listed or lengths is not None
        if listed:
            lengths = list(map(len, given))
            try:
                given = np.concatenate([one for one in given if len(one)] or [[]])
            except ValueError:
                raise InputError("the sequences of a batch must agree in all but length") from None
        self.logs: np.ndarray | None = None
        self.symbols = np.empty(0, np.int64)
        if obs is None:
            self.logs = LogTable(given).parameters
            if self.logs.shape[1:] != (states,):
                raise InputError(
                    f"log-likelihoods need the shape (steps, {states}), not {self.logs.shape}"
                )
        else:
            self.symbols = self._symbols(given, symbols)
        self.steps = len(given)
        sizes = integers([self.steps] if lengths is None else lengths, "lengths").ravel()
        if sizes.min(initial=0) < 0 or sizes.sum() != self.steps:
            raise InputError(f"the lengths must not be negative, and must add up to {self.steps}")
        self.bounds = flat.starts(sizes)

    @staticmethod
    def _symbols(given: Any, count: int | None) -> np.ndarray:
        symbols = integers(given, "symbols")
        if count is None:
            raise InputError("a model without emission probabilities needs log_likelihoods")
        if symbols.ndim == 0 or symbols.shape[1:] not in ((), (1,)):
            raise InputError(
                f"symbols need the shape (steps,), not {symbols.shape}; give a batch as a list"
            )
        if symbols.size and symbols.view(np.uint64).max() >= count:
            step = np.argmax(symbols.view(np.uint64) >= count)
            raise InputError(
                f"symbols run from 0 to {count - 1}; step {step} has {symbols.flat[step]}"
            )
        return np.require(symbols.ravel(), requirements="W")

    @functools.cached_property
    def scaled(self) -> tuple[np.ndarray, np.ndarray]:
        """The log-likelihoods with each step's largest at 0, and by sequence what that removed."""
        assert self.logs is not None
        tops = (
            functools.reduce(np.maximum, self.logs.T)
            if self.logs.shape[1] < 16
            else self.logs.max(axis=1)
        )
        tops = np.where(tops > -np.inf, tops, 0)
        owners = np.arange(len(self.bounds) - 1).repeat(np.diff(self.bounds))
        return self.logs - tops[:, None], np.bincount(owners, tops, len(self.bounds) - 1)

    def split(self, values: np.ndarray) -> Any:
        return np.split(values, self.bounds[1:-1]) if self._listed else values

    def refuse_impossible(self, ends: list[int]) -> None:
        for step in [end for end in ends if end >= 0][:1]:
            sequence = np.searchsorted(self.bounds, step, "right") - 1
            place = f"step {step - self.bounds[sequence]}" + f" of sequence {sequence}" * self.batch
            raise InputError(f"the observations have probability zero from {place} on")
