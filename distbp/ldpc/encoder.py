"""Systematic encoding for any parity-check matrix (after Richardson and Urbanke, 2001).

A check with one unknown bit solves it; when there is none, the lowest unknown bit is set free.
Checks that are left over tie some of the free bits, by dense elimination.
"""

import functools
import operator
from typing import Any

import numpy as np

from distbp.model import flat
from partitioner.jit import kernel


class Encoder:
    def __init__(self, matrix: Any) -> None:
        rows = [row.tolist() for row in np.split(matrix.indices, matrix.indptr[1:-1])]
        free, steps, spare = _peel(rows, matrix.tocsc())
        tied = _tie(free, steps, spare)
        self.length = matrix.shape[1]
        self.positions = np.setdiff1d(free, [target for target, _ in tied]).astype(np.int64)
        targets, sources = [t for t, _ in (*tied, *steps)], [s for _, s in (*tied, *steps)]
        joined = np.concatenate([np.empty(0), *sources]).astype(np.uint32)
        self._steps = (np.array(targets, np.uint32), flat.starts([*map(len, sources)]), joined)

    def encode(self, messages: np.ndarray) -> np.ndarray:
        """(frames, k) bits to (frames, n)."""
        packed = np.packbits(messages, axis=0)
        words = np.zeros((self.length, -(-len(packed) // 8) * 8), np.uint8)
        words[self.positions, : len(packed)] = packed.T
        _solve(*self._steps, words.view(np.uint64))
        return np.unpackbits(np.ascontiguousarray(words.T), axis=0, count=len(messages))


def _peel(rows: list[list[int]], columns: Any) -> tuple[list[int], list[Any], list[list[int]]]:
    """The free bits; (bit, the bits whose sum it is) in order; the checks that solved nothing."""
    checks_of = [part.tolist() for part in np.split(columns.indices, columns.indptr[1:-1])]
    unknown, known, used = list(map(len, rows)), [False] * columns.shape[1], set()
    free, steps, ready = [], [], [check for check, count in enumerate(unknown) if count == 1]

    def settle(bit: int) -> None:
        known[bit] = True
        for check in checks_of[bit]:
            unknown[check] -= 1
            if unknown[check] == 1:
                ready.append(check)

    for lowest in range(len(known)):
        while ready:
            if unknown[check := ready.pop()] == 1:
                bit = next(bit for bit in rows[check] if not known[bit])
                steps.append((bit, [other for other in rows[check] if other != bit]))
                used.add(check)
                settle(bit)
        if not known[lowest]:
            free.append(lowest)
            settle(lowest)
    return free, steps, [row for check, row in enumerate(rows) if check not in used]


def _tie(free: list[int], steps: list[Any], spare: list[list[int]]) -> list[Any]:
    """Steps for the free bits that the spare checks determine. Sets of free bits are integers."""
    if not spare:
        return []
    sums = {bit: 1 << number for number, bit in enumerate(free)}
    for bit, sources in steps:
        sums[bit] = functools.reduce(operator.xor, map(sums.__getitem__, sources), 0)
    pivots: dict[int, int] = {}
    for row in spare:
        equation = functools.reduce(operator.xor, map(sums.__getitem__, row), 0)
        while equation.bit_length() in pivots:
            equation ^= pivots[equation.bit_length()]
        if equation:  # otherwise the check depends on the others
            pivots[equation.bit_length()] = equation
    tied, bits = [], np.array(free)
    for length in sorted(pivots):
        data = np.frombuffer(pivots[length].to_bytes(length // 8 + 1, "little"), np.uint8)
        members = bits[np.flatnonzero(np.unpackbits(data, bitorder="little"))]
        tied.append((members[-1], members[:-1]))
    return tied


@kernel
def _solve(targets: np.ndarray, starts: np.ndarray, sources: np.ndarray, words: np.ndarray) -> None:
    for step in range(len(targets)):
        for column in range(words.shape[1]):
            word = np.uint64(0)
            for source in sources[starts[step] : starts[step + 1]]:
                word ^= words[source, column]
            words[targets[step], column] = word
