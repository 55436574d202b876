"""Views between NumPy and Arrow. Arrow's own conversions import pandas, where it is installed."""

import numpy as np
import pyarrow as pa


def to_arrow(array: np.ndarray) -> pa.Array:
    """A one-dimensional array of numbers."""
    buffer = pa.py_buffer(np.ascontiguousarray(array))
    return pa.Array.from_buffers(pa.from_numpy_dtype(array.dtype), len(array), [None, buffer])


def to_numpy(column: pa.Array) -> np.ndarray:
    """A read-only view of numbers without nulls."""
    return np.from_dlpack(column)
