"""The one table operation of exact inference: multiply tables, and sum the product into others.

The product over a clique is never stored. It is formed a block at a time, the block being the
trailing axes. All tables lie in one pool; an *operand* is a place in it and a stride for each axis.
"""

import math
from typing import NamedTuple

import numpy as np

from distbp.jit import inline, kernel, uint64

PROBABILITIES, LOG_SUM, LOG_MAX = range(3)
# Entries of a block. 1024 doubles are 8 kB, so the two working blocks and one operand's offsets fit
# a first-level cache of 32 kB. A block below two vectors of 8 takes another axis even if it then
# passes BLOCK, since stepping from block to block would cost more than the arithmetic.
BLOCK, SMALL_BLOCK = 1024, 16
_RUN = 8  # a shorter run does not fill one vector of doubles, so its entries are looked up singly


class Work(NamedTuple):
    """One thread's description of one contraction. Inputs come first, then outputs."""

    sizes: np.ndarray  # (axes,) how many states of each take part
    counter: np.ndarray  # (axes,)
    strides: np.ndarray  # (operands, axes)
    base: np.ndarray  # (operands,) where each one's present block starts
    run: np.ndarray  # (operands,) its runs' length in a block: contiguous, or constant if negative
    moving: np.ndarray  # (operands,) whether it differs between blocks
    offsets: np.ndarray  # for each operand, the offset of each entry of a block
    blocks: np.ndarray


@inline
def _times(mode: int, a: float, b: float) -> float:
    return a * b if mode == PROBABILITIES else a + b


@inline
def plus(mode: int, a: float, b: float) -> float:
    if mode == PROBABILITIES:
        return a + b
    high, low = (a, b) if a > b else (b, a)
    if mode == LOG_SUM and low > high - 40:  # e^-40 is 4e-18, below the precision of float64
        return high + math.log1p(math.exp(low - high))
    return high


@inline
def zero(mode: int) -> float:
    return 0.0 if mode == PROBABILITIES else -math.inf


@inline
def _multiply(mode: int, work: Work, pool: np.ndarray, k: int, block: np.ndarray) -> None:
    size, run, table = len(block), work.run[k], pool[work.base[k] :]
    index = work.offsets[k * size :]
    if run >= _RUN:
        for start in range(0, size, run):
            source, target = table[index[start] :], block[start:]
            for i in range(run):
                target[i] = _times(mode, target[i], source[i])
    elif run <= -_RUN:
        for start in range(0, size, -run):
            value, target = table[index[start]], block[start:]
            for i in range(-run):
                target[i] = _times(mode, target[i], value)
    else:
        for i in range(size):
            block[i] = _times(mode, block[i], table[index[i]])


@inline
def _add(mode: int, work: Work, pool: np.ndarray, k: int, block: np.ndarray) -> None:
    size, run, table = len(block), work.run[k], pool[work.base[k] :]
    index = work.offsets[k * size :]
    if run >= _RUN:
        for start in range(0, size, run):
            source, target = block[start:], table[index[start] :]
            for i in range(run):
                target[i] = plus(mode, target[i], source[i])
    elif run <= -3:  # with two entries, the two partial sums would save no addition
        for start in range(0, size, -run):
            source, even, odd = block[start:], zero(mode), zero(mode)
            for i in range(-run >> 1):
                even, odd = plus(mode, even, source[2 * i]), plus(mode, odd, source[2 * i + 1])
            if run & 1:
                odd = plus(mode, odd, source[uint64(-run - 1)])
            table[index[start]] = plus(mode, table[index[start]], plus(mode, even, odd))
    else:
        for i in range(size):
            table[index[i]] = plus(mode, table[index[i]], block[i])


@inline
def _describe(work: Work, k: int, inner: int, axes: int, size: int) -> None:
    index, filled = work.offsets[k * size :], 1
    index[0], contiguous, constant = 0, 1, 1
    for axis in range(axes - 1, inner - 1, -1):
        stride, states = work.strides[k, axis], work.sizes[axis]
        for state in range(1, states):
            for i in range(filled):
                index[uint64(state * filled + i)] = index[i] + state * stride
        contiguous *= states if contiguous == filled and stride == filled else 1
        constant *= states if constant == filled and stride == 0 else 1
        filled *= states
    work.run[k], work.moving[k] = contiguous if contiguous > constant else -constant, False
    for axis in range(inner):
        work.moving[k] |= work.strides[k, axis] != 0


@inline
def _contract(
    mode: int, work: Work, pool: np.ndarray, axes: int, inputs: int, outputs: int, paired: int
) -> None:
    inner, size = axes, 1
    while inner > 0 and (size * work.sizes[inner - 1] <= BLOCK or size < SMALL_BLOCK):
        inner -= 1
        size *= work.sizes[inner]
    for k in range(inputs + outputs):
        _describe(work, k, inner, axes, size)
    one, plain = 1.0 if mode == PROBABILITIES else 0.0, inputs - paired
    steady, block = work.blocks[:size], work.blocks[size : 2 * size]
    steady[:] = one
    for k in range(plain):
        if not work.moving[k]:
            _multiply(mode, work, pool, k, steady)
    work.counter[:inner] = 0
    while True:
        scale = one
        for k in range(plain):
            if work.moving[k] and work.run[k] == -size:
                scale = _times(mode, scale, pool[work.base[k]])
        if scale != zero(mode):
            for i in range(size):
                block[i] = _times(mode, steady[i], scale)
            for k in range(inputs):
                if k >= plain:  # keep the product of all before it
                    prefix = work.blocks[(2 + k - plain) * size :]
                    for i in range(size):
                        prefix[i] = block[i]
                if k >= plain or (work.moving[k] and work.run[k] != -size):
                    _multiply(mode, work, pool, k, block)
            for k in range(inputs + outputs - 1, inputs - 1, -1):
                source, pair = block, k - inputs
                if pair < paired:  # from here on, `block` is the product of those after it
                    if pair == paired - 1:
                        block[:] = one
                    else:
                        _multiply(mode, work, pool, plain + pair + 1, block)
                    source = work.blocks[(2 + pair) * size : (3 + pair) * size]
                    for i in range(size):
                        source[i] = _times(mode, source[i], block[i])
                _add(mode, work, pool, k, source)
        axis = inner - 1
        while axis >= 0:
            work.counter[axis] += 1
            more = work.counter[axis] < work.sizes[axis]
            for k in range(inputs + outputs):
                work.base[k] += work.strides[k, axis] * (1 if more else 1 - work.sizes[axis])
            if more:
                break
            work.counter[axis] = 0
            axis -= 1
        if axis < 0:
            return


@kernel
def contract(
    mode: int, work: Work, pool: np.ndarray, axes: int, inputs: int, outputs: int, paired: int
) -> None:
    """Add the product of the inputs to each output, summed over the axes that it lacks.

    The first `paired` outputs each leave out one of the last `paired` inputs, without dividing.
    """
    if mode == PROBABILITIES:  # as a constant, the mode leaves the inner loops
        _contract(PROBABILITIES, work, pool, axes, inputs, outputs, paired)
    else:
        _contract(
            LOG_SUM if mode == LOG_SUM else LOG_MAX, work, pool, axes, inputs, outputs, paired
        )
