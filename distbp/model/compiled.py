"""Running the functions of a user's potential: compiled by Numba, checked, and named in errors."""

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numba
import numpy as np

from distbp.errors import InputError
from distbp.kernels.callbacks import COUNT, FAILED, HEADER, SIGNATURE
from distbp.kernels.factors import ARITY

Function = Callable[..., Any]
_INTERPRETED = 100_000  # calls that Python makes, at a few microseconds each, while Numba compiles
_CHECKED = 256  # combinations of the other variables' states that a check enumerates
_PLUS = {
    False: numba.njit(lambda a, b: np.logaddexp(a, b)),
    True: numba.njit(lambda a, b: np.maximum(a, b)),
}
_lock = threading.Lock()  # so that threads share one C function, which the cache keeps alive
_checked: set[tuple[type, int, int]] = set()


@functools.cache
def _compiled(function: Function) -> Function:
    function = getattr(function, "py_func", function)
    return numba.njit(error_model="numpy", boundscheck=True, nogil=True)(function)


@contextlib.contextmanager
def _named(kind: type, function: str) -> Iterator[None]:
    """Turn whatever the user's function raises into an InputError."""
    try:
        with np.errstate(divide="ignore", invalid="ignore"):
            yield
    except Exception as error:
        fault = "does not compile" if isinstance(error, numba.errors.NumbaError) else "failed"
        raise InputError(
            f"the static method {kind.__name__}.{function} {fault}: {type(error).__name__}: {error}"
        ) from error


def _evaluate(function: Function, rows: np.ndarray, states: np.ndarray, out: np.ndarray) -> None:
    for factor in range(len(out)):
        parameters, cases = rows[factor % len(rows)], states[factor % len(states)]
        for case in range(len(cases)):
            out[factor, case] = function(parameters, cases[case])


def _tabulate(
    function: Function, rows: np.ndarray, shape: np.ndarray, states: np.ndarray, out: np.ndarray
) -> None:
    """`states` has two rows: one that counts, and a copy of it for the function."""
    counter, given = states[0], states[1]
    for entry in range(out.shape[1]):
        for row in range(len(rows)):
            for axis in range(len(shape)):
                given[axis] = counter[axis]
            out[row, entry] = function(rows[row], given)
        for axis in range(len(shape) - 1, -1, -1):
            counter[axis] = (counter[axis] + 1) % shape[axis]
            if counter[axis]:
                break


def _run(kind: Any, loop: Function, parameters: np.ndarray, *arrays: np.ndarray) -> np.ndarray:
    """Run a loop over `kind.log_value`, compiled if that pays, and return its last array."""
    with _named(kind, "log_value(parameters, states)"):
        if arrays[-1].size > _INTERPRETED:
            with contextlib.suppress(numba.errors.NumbaError):  # it may be any Python code
                _compiled(loop)(_compiled(kind.log_value), _flat(parameters), *arrays)
                return arrays[-1]
        loop(kind.log_value, _flat(parameters), *arrays)
    return arrays[-1]


def log_values(kind: type, parameters: np.ndarray, states: np.ndarray) -> np.ndarray:
    """Return `kind.log_value` at `states`, (1 or factors, ..., arity), without the last axis."""
    shape = states.shape[1:-1]
    cases = states.reshape(len(states), math.prod(shape), states.shape[-1]).astype(np.int64)
    out = np.empty(np.broadcast_shapes((len(parameters), 1), cases.shape[:2]))
    return _run(kind, _evaluate, parameters, cases, out).reshape(len(out), *shape)


def tables(kind: type, parameters: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return `kind.log_value` at all states, (rows, *shape)."""
    states, out = np.zeros((2, len(shape)), np.int64), np.empty((len(parameters), math.prod(shape)))
    return _run(kind, _tabulate, parameters, np.array(shape), states, out).reshape(-1, *shape)


def _flat(parameters: np.ndarray) -> np.ndarray:
    return parameters.reshape(len(parameters), math.prod(parameters.shape[1:])).astype(float)


@functools.cache
def _callback(function: Function, maximising: bool) -> Any:
    message, plus = _compiled(function), _PLUS[maximising]

    def call(
        start: Any, inputs: Any, output: Any, arity: int, width: int, target: int, states: int
    ) -> None:
        record = numba.carray(start, HEADER + int(start[COUNT]))
        incoming, out = numba.carray(inputs, (arity, width)), numba.carray(output, states)
        out[:] = -np.inf
        try:
            message(record[HEADER:], incoming, target, plus, out)
        except Exception:  # none can cross a C call
            out[0] = np.nan
        for value in out:
            if not value < np.inf:
                record[FAILED], out[:] = 1, -np.inf  # as a contradiction, this ends the kernel

    return numba.cfunc(SIGNATURE)(call)


def records(kind: Any, parameters: np.ndarray, maximising: bool) -> np.ndarray:
    """Return a record of `kernels.callbacks` for each row of parameters, valid in this process."""
    with _lock, _named(kind, "message"):
        address = _callback(kind.message, maximising).address
    rows = _flat(parameters)
    return np.hstack((np.tile([address, 0, rows.shape[1]], (len(rows), 1)), rows))


def require_success(kind: type, used: np.ndarray) -> None:
    """Raise InputError if a call with one of these records has gone wrong."""
    if len(failed := used[used[:, FAILED] > 0]):
        raise InputError(
            f"{kind.__name__}.message gave NaN or +inf, or raised an error, for a factor with the "
            f"parameters {failed[0, HEADER:]}; its incoming messages may hold -inf"
        )


def check_message(kind: Any, parameters: np.ndarray, counts: np.ndarray) -> None:
    """Compare one factor's messages with sums over its states, once for each class and size.

    The incoming messages rule out all but a few combinations, so a factor may have any size.
    """
    if len(counts) > ARITY:
        raise InputError(f"a {kind.__name__} factor joins at most {ARITY:,} variables")
    if (key := (kind, len(counts), counts.max())) in _checked:
        return
    random, arity = np.random.default_rng(0), len(counts)
    for trial, target in enumerate([0, arity // 2, arity - 1] * 2):
        incoming, room = np.full((arity, counts.max()), -np.inf), _CHECKED
        cases = np.zeros((1, arity), np.int64)
        for axis in random.permutation(np.delete(np.arange(arity), target)):
            # The first trials prefer the lowest states, and the others leave random gaps.
            order = np.arange(counts[axis]) if trial < 3 else random.permutation(counts[axis])
            possible = order[: room if trial < 3 else min(room, random.integers(len(order)) + 1)]
            incoming[axis, possible] = np.append(0, -random.exponential(size=len(possible) - 1))
            cases, room = cases.repeat(len(possible), axis=0), room // len(possible)
            cases[:, axis] = np.resize(possible, len(cases))
        incoming[target, : counts[target]] = 0
        weights = incoming[np.arange(arity), cases].sum(axis=1)
        tried = np.sort(random.permutation(counts[target])[:16])  # as many states as errors show
        states = np.where(np.arange(arity) == target, tried[:, None, None], cases)
        terms = kind.log_values(parameters[None], *np.moveaxis(states, -1, 0)[:, None])[0] + weights
        for maximising in {False, kind.exact_maximum}:
            plus = np.maximum if maximising else np.logaddexp
            out, expected = np.full(counts[target], -np.inf), plus.reduce(terms, axis=1)
            with _named(kind, "message(parameters, incoming, target, plus, out)"):
                given = (_flat(parameters[None])[0], incoming.copy(), target, _PLUS[maximising])
                _compiled(kind.message)(*given, out)
            if not np.allclose(out[tried], expected, rtol=1e-6, atol=1e-6):  # float32 would pass
                raise InputError(
                    f"{kind.__name__}.message gives {out[tried]} where the potential's values give "
                    f"{expected}, in {'max' if maximising else 'sum'}-product for the target "
                    f"{target} and the incoming messages\n{incoming}"
                )
    _checked.add(key)
