"""Codes from alist files and from quasi-cyclic base matrices."""

import numpy as np

from distbp.errors import InputError
from distbp.io.files import PathLike, ending
from distbp.io.tokens import Tokens
from distbp.ldpc.code import Code


def read(path: PathLike) -> Code:
    if ending(path) not in (".alist", ".qc"):
        raise InputError(f"{path}: a code's name must end in .alist or .qc")
    tokens = Tokens(path, decimals=False)
    tokens.require_count(4, "the matrix")
    numbers = tokens.numbers(0, np.int64)
    tokens.require(
        (numbers[:2] > 0) & (numbers[:2] < len(numbers)), 0, "the size must fit the file"
    )
    return (_alist if ending(path) == ".alist" else _base)(
        tokens, numbers, int(numbers[0]), int(numbers[1])
    )


def _alist(tokens: Tokens, numbers: np.ndarray, bits: int, checks: int) -> Code:
    """The lists by column and by row must agree. Zeros pad them in some files."""
    from scipy import sparse

    body = 4 + bits + checks
    tokens.require_count(body, "the degrees")
    degrees, places = numbers[4:body], body + np.flatnonzero(numbers[body:])
    tokens.require((degrees >= 0) & (degrees <= len(places)), 4, "a degree must fit the file")
    if degrees.sum() != len(places):
        raise tokens.error(
            len(tokens),
            f"the degrees add up to {degrees.sum()}, but {len(places)} entries are listed",
        )
    owners, others = np.arange(bits + checks).repeat(degrees), numbers[places] - 1
    by_bit = owners < bits
    tokens.require(
        (others >= 0) & (others < np.where(by_bit, checks, bits)),
        places,
        "an index is out of range",
    )
    keys = np.where(by_bit, others * bits + owners, (owners - bits) * bits + others)
    _, kinds, counts = np.unique(keys, return_inverse=True, return_counts=True)
    paired = (counts == 2) & (np.bincount(kinds, by_bit) == 1)
    tokens.require(
        paired[kinds],
        places,
        "each entry must stand once in its column's list and once in its row's",
    )
    return Code(
        sparse.csr_array((np.ones(by_bit.sum()), (others[by_bit], owners[by_bit])), (checks, bits))
    )


def _base(tokens: Tokens, numbers: np.ndarray, columns: int, rows: int) -> Code:
    """Columns, rows, the lifting size, the shifts; then perhaps a 0 or 1 for each column sent."""
    end = 3 + rows * columns
    tokens.require_count(end, "the last shift")
    if len(numbers) not in (end, end + columns):
        raise tokens.error(end, f"after the shifts, expected nothing or {columns} flags")
    tokens.require(numbers[3:end] >= -1, 3, "a shift is -1 or more")
    tokens.require(np.isin(numbers[end:], (0, 1)), end, "a flag is 0 or 1")
    try:
        return Code.quasi_cyclic(
            numbers[3:end].reshape(rows, columns),
            int(numbers[2]),
            np.flatnonzero(numbers[end:] == 0),
        )
    except InputError as error:
        raise tokens.error(0, str(error)) from None
