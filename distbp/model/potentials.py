"""Potentials. Each holds its own checked copy of its parameters, as natural logarithms."""

import abc
import math
from typing import ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from distbp.errors import InputError
from distbp.kernels.algebra import LOG_FLOOR
from distbp.model.alignment import Axes, axes_of
from distbp.model.arrays import real

MAX_ENTRIES = 2**29  # of one group, expanded into tables


class Potential(abc.ABC):
    """A function of a factor's states, shared by a group of factors or given per factor.

    The class methods take `parameters` with a leading axis: one row, or a row per factor.
    """

    arity: ClassVar[int | None] = None  # None: any
    parameters: np.ndarray

    @abc.abstractmethod
    def rows(self, factors: tuple[int, ...], arity: int) -> np.ndarray:
        """The parameters with that leading axis, for factors arranged in the shape `factors`."""

    @classmethod
    @abc.abstractmethod
    def log_values(cls, parameters: np.ndarray, *states: np.ndarray) -> np.ndarray:
        """The log potentials at `states`: an array per axis, with the factors along axis 0."""

    @classmethod
    def tables(cls, parameters: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """Return the log potentials of all states, (rows, *shape), checked like a `LogTable`'s."""
        if (entries := len(parameters) * math.prod(shape)) > MAX_ENTRIES:
            raise InputError(
                f"as tables, these {cls.__name__} factors have {entries:,} entries; limit 2^29"
            )
        with np.errstate(divide="ignore"):
            values = cls.log_values(parameters, *np.indices(shape)[:, None])
        try:
            values = np.broadcast_to(values, (len(parameters), *shape))
        except ValueError:
            raise InputError(
                f"{cls.__name__}.log_values must give the shape {(len(parameters), *shape)} here, "
                f"not {np.shape(values)}"
            ) from None
        return _logarithms(values, f"the log values of {cls.__name__}")

    @classmethod
    def from_row(cls, row: np.ndarray) -> Self:
        """The potential with one row of parameters."""
        potential = cls.__new__(cls)
        potential.parameters = np.asarray(row)
        return potential

    def __repr__(self) -> str:
        kind = "LogTable" if isinstance(self, LogTable) else type(self).__name__
        return f"{kind}({np.array2string(self.parameters, threshold=20, separator=', ')})"

    def _rows(self, factors: tuple[int, ...], own_axes: int) -> np.ndarray:
        shape = self.parameters.shape
        lead = len(shape) - own_axes
        if lead < 0 or shape[:lead] not in ((), (1,), factors, (math.prod(factors),)):
            each = f"{own_axes} axes of states" if isinstance(self, LogTable) else "the parameters"
            raise InputError(
                f"{type(self).__name__} of shape {shape} does not fit factors of shape {factors}: "
                f"give {each}, either once or for every factor"
            )
        return self.parameters.reshape(math.prod(shape[:lead]), *shape[lead:])


def _refuse(values: np.ndarray, valid: np.ndarray, rule: str) -> InputError:
    place = tuple(int(index) for index in np.argwhere(~valid)[0])
    return InputError(f"{rule}; found {values[place]}" + (f" at {place}" if place else ""))


def _logarithms(values: ArrayLike, what: str, sign: int = 1) -> np.ndarray:
    """A copy in which sign * value is a log potential: -inf is a zero, and +inf is refused."""
    array = real(values, what)
    low, high = sorted(
        (
            sign * np.minimum.reduce(array, None, initial=0),
            sign * np.maximum.reduce(array, None, initial=0),
        )
    )
    if not high <= -LOG_FLOOR:
        rule = f"{what} must not be NaN, {sign * np.inf:+} or past {-sign * LOG_FLOOR:+g}"
        raise _refuse(array, sign * array <= -LOG_FLOOR, rule)
    if low < LOG_FLOOR:
        array[np.isfinite(array) & (sign * array < LOG_FLOOR)] = sign * LOG_FLOOR
    return array


class LogTable(Potential):
    """Log potentials: shape (*states) if shared, (*factors, *states) if given per factor."""

    axes: Axes = ()  # the keys along each axis, if the values came with an index

    def __init__(self, values: ArrayLike) -> None:
        self.parameters, self.axes = _logarithms(values, "log potentials"), axes_of(values)

    def rows(self, factors: tuple[int, ...], arity: int) -> np.ndarray:
        rows = self._rows(factors, arity)
        # Everything else reads a table's parameters as its values, whatever a subclass computes.
        own = type(self).log_values.__func__ is not LogTable.log_values.__func__  # type: ignore[attr-defined]
        return self.tables(rows, rows.shape[1:]) if own else rows

    @classmethod
    def log_values(cls, parameters: np.ndarray, *states: np.ndarray) -> np.ndarray:
        rows = np.arange(len(parameters)).reshape(-1, *[1] * (states[0].ndim - 1))
        return parameters[(rows, *states)]


class Table(LogTable):
    """Non-negative potentials, shaped like a `LogTable`."""

    def __init__(self, values: ArrayLike) -> None:
        array = real(values, "potentials", copy=False)
        if not (array.min(initial=0) >= 0 and array.max(initial=0) < np.inf):
            rule = "potentials must be finite and not negative (LogTable takes logarithms)"
            raise _refuse(array, (array >= 0) & (array < np.inf), rule)
        with np.errstate(divide="ignore"):
            self.parameters, self.axes = np.asarray(np.log(array)), axes_of(values)


class Potts(Potential):
    """The log potential -weight * [a != b]. An infinite weight demands equality."""

    arity = 2

    def __init__(self, weight: ArrayLike) -> None:
        self.parameters = _logarithms(weight, "Potts weights", sign=-1)

    def rows(self, factors: tuple[int, ...], arity: int) -> np.ndarray:
        return self._rows(factors, 0)

    @classmethod
    def log_values(cls, parameters: np.ndarray, *states: np.ndarray) -> np.ndarray:
        a, b = states
        return np.where(a != b, -parameters.reshape(-1, *[1] * (a.ndim - 1)), 0.0)


class Truncated(Potential):
    """The log potential -weight * min(|a - b| ** power, cap). Parameters are rows (weight, cap)."""

    arity = 2
    power: ClassVar[int]

    def __init__(self, weight: ArrayLike, cap: ArrayLike = np.inf) -> None:
        weights, caps = real(weight, "weights"), real(cap, "caps")
        if not (valid := np.abs(weights) <= 1e200).all():
            raise _refuse(weights, valid, "weights must be finite (Potts takes an infinite one)")
        if not (caps >= 0).all():
            raise _refuse(caps, caps >= 0, "caps must not be negative")
        try:
            self.parameters = np.stack(np.broadcast_arrays(weights, caps), axis=-1)
        except ValueError:
            raise InputError(
                f"weights {weights.shape} and caps {caps.shape} differ in shape"
            ) from None

    def rows(self, factors: tuple[int, ...], arity: int) -> np.ndarray:
        return self._rows(factors, 1)

    @classmethod
    def log_values(cls, parameters: np.ndarray, *states: np.ndarray) -> np.ndarray:
        a, b = states
        weight, cap = parameters.T.reshape(2, -1, *[1] * (a.ndim - 1))
        return -weight * np.minimum(np.abs(a - b) ** cls.power, cap)

    @classmethod
    def within(cls, parameters: np.ndarray, states: int) -> np.ndarray:
        """The same potentials for up to `states` states, with no cap past the largest distance."""
        if cls not in (TruncatedLinear, TruncatedQuadratic):
            return parameters
        reach = (states - 1) ** cls.power
        return (
            np.minimum(parameters, [np.inf, reach])
            if parameters[:, 1].max(initial=0) > reach
            else parameters
        )


class TruncatedLinear(Truncated):
    """The log potential -weight * min(|a - b|, cap)."""

    power = 1


class TruncatedQuadratic(Truncated):
    """The log potential -weight * min((a - b)^2, cap)."""

    power = 2


class Parity(Potential):
    """Allows the states of binary variables whose sum is even, or odd where `odd` is true."""

    def __init__(self, odd: ArrayLike = False) -> None:
        self.parameters = real(odd, "odd")
        if not (valid := np.isin(self.parameters, (0, 1))).all():
            raise _refuse(self.parameters, valid, "a parity must be 0 or 1")

    def rows(self, factors: tuple[int, ...], arity: int) -> np.ndarray:
        return self._rows(factors, 0)

    @classmethod
    def log_values(cls, parameters: np.ndarray, *states: np.ndarray) -> np.ndarray:
        odd = parameters.reshape(-1, *[1] * (states[0].ndim - 1))
        return np.where(sum(states) % 2 == odd, 0.0, -np.inf)
