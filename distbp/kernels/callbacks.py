"""Calling the `message` of a user's potential by its address, so that one kernel serves all.

A factor's *record* is a run of float64: a header, and then its parameters. Addresses have fewer
than 53 bits, so a float64 holds them exactly.
"""

from typing import Any

import numba
import numpy as np

from distbp.jit import inline, int64, ir

ADDRESS, FAILED, COUNT, HEADER = range(4)  # the function, whether it went wrong, its parameters
_DOUBLES = numba.types.CPointer(numba.float64)
# The record, incoming and out; the arity, the width of incoming, the target and its states.
SIGNATURE = numba.void(*[_DOUBLES] * 3, *[numba.int64] * 4)


@numba.extending.intrinsic
def _call(typing: Any, address: Any, arguments: Any) -> Any:
    """Call a C function with a tuple of int64, in which addresses stand for pointers."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        kinds = [context.get_value_type(kind) for kind in SIGNATURE.args]
        words = [builder.extract_value(values[1], at) for at in range(len(kinds))]
        words[:3] = map(builder.inttoptr, words[:3], kinds)
        function = ir.FunctionType(ir.VoidType(), kinds).as_pointer()
        builder.call(builder.inttoptr(values[0], function), words)

    return numba.void(address, arguments), emit


@inline
def message(
    record: np.ndarray,
    incoming: np.ndarray,
    arity: int,
    width: int,
    target: int,
    out: np.ndarray,
    states: int,
) -> None:
    """Write out[:states], given `incoming` as flat rows (arity, width). Each array is a tail."""
    pointers = int64(record.ctypes.data), int64(incoming.ctypes.data), int64(out.ctypes.data)
    sizes = int64(arity), int64(width), int64(target), int64(states)
    _call(int64(record[ADDRESS]), pointers + sizes)
