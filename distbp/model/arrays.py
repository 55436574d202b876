"""Arrays and matrices as users give them, checked on the way in."""

from typing import Any

import numpy as np

from distbp.errors import InputError
from partitioner.graph import compressed


def rectangular(values: Any, what: str) -> np.ndarray:
    try:
        return np.asarray(values)
    except ValueError:
        raise InputError(f"{what} must form a rectangular array") from None


def integers(values: Any, what: str) -> np.ndarray:
    """`values` as int64, refusing whatever would have to be rounded."""
    array = rectangular(values, what)
    if array.size and array.dtype.kind not in "iu":
        raise InputError(f"{what} must be integers, not {array.dtype.name}")
    return array.astype(np.int64, order="C", copy=False)


def real(values: Any, what: str, copy: bool = True) -> np.ndarray:
    """`values` as float64."""
    try:
        if (array := np.asarray(values)).dtype.kind == "c":
            raise TypeError("they are complex")
        return array.astype(np.float64, order="C", copy=copy)
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"{what} must be an array of real numbers: {error}") from None


def finite(values: Any, what: str, shape: tuple[int, ...] | None = None) -> np.ndarray:
    """A float64 copy, broadcast to `shape` along leading axes only."""
    array = real(values, what)
    if not np.isfinite(array).all():
        raise InputError(f"{what} must be finite; found {array[~np.isfinite(array)][0]}")
    if shape is not None and array.shape not in (shape, shape[1:], (1, *shape[1:])):
        raise InputError(f"{what} must have the shape {shape[1:]} or {shape}, not {array.shape}")
    return array if shape is None else np.broadcast_to(array, shape)


def sparse_matrix(given: Any, what: str, most: int = 2**31 - 1) -> Any:
    """A dense or sparse matrix as a valid CSR array, which may share its arrays with `given`."""
    from scipy import sparse

    matrix = given if sparse.issparse(given) else real(given, what, copy=False)
    if matrix.ndim != 2 or max(matrix.shape) > most or matrix.dtype.kind not in "biuf":
        raise InputError(f"{what} must be a matrix of real numbers, up to {most:,} on a side")
    try:
        return compressed(matrix)
    except ValueError as error:
        raise InputError(f"{what} is not a valid sparse matrix: {error}") from None
