"""The two forms of a shard's messages: a ratio each if binary, otherwise a vector each."""

import abc
import math
from typing import Any

import numpy as np

from distbp.kernels import binary, factors, vector
from distbp.kernels.layout import padded
from distbp.kernels.simd import MAX_LANES
from distbp.loopy.arithmetic import Arithmetic
from distbp.loopy.structure import Factors, Structure, check_size
from distbp.model.potentials import LogTable


class Form(abc.ABC):
    """The arrays that kernels work on, filled from a shard's factors."""

    state: Any
    message_start: np.ndarray  # (chunks + 1,)
    log_scale: float  # this shard's share of what normalising the factors removed

    def __init__(self, structure: Structure, arithmetic: Arithmetic) -> None:
        self.structure, self.layout = structure, structure.layout
        self.arithmetic, self.algebra = arithmetic, arithmetic.algebra

    @abc.abstractmethod
    def set_unary(self, unary: np.ndarray) -> tuple[float, int]:
        """Returns the log of what normalising removed, and an impossible variable or -1."""

    @abc.abstractmethod
    def start_messages(self) -> None:
        """Let each variable send its unary potential."""

    @abc.abstractmethod
    def beliefs(self) -> np.ndarray:
        """The per-state column of probabilities, as of the last check."""

    @abc.abstractmethod
    def log_messages(self, group: Factors) -> list[np.ndarray]:
        """For each axis, (factors, states): what the variables send to the original factors."""

    def logarithms(self, values: np.ndarray) -> np.ndarray:
        values = values.astype(np.float64)
        return values if self.algebra.logarithmic else np.log(values)

    def locate(self, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each slot: where its message starts, its length there, and its chunk."""
        first = self.layout.chunk_slot
        chunks = np.searchsorted(first, slots, side="right") - 1
        starts = self.message_start[chunks]
        widths = (self.message_start[chunks + 1] - starts) // (first[chunks + 1] - first[chunks])
        return starts + (slots - first[chunks]) * widths, widths, chunks

    def _array(self, size: int) -> np.ndarray:
        check_size(size)
        return padded(size, self.algebra.dtype)

    def _uniform_messages(self) -> np.ndarray:
        messages = self._array(self.message_start[-1])
        if not self.algebra.logarithmic:
            messages[self.message_start[self.structure.chunks] :] = 1
        return messages


class BinaryForm(Form):
    def __init__(self, structure: Structure, arithmetic: Arithmetic) -> None:
        super().__init__(structure, arithmetic)
        self.message_start = self.layout.chunk_slot.astype(np.int64)
        groups = structure.factors
        splits = [_split_binary(group) for group in groups]
        equal = len(groups) <= 1 and all(group.shared for group in groups)
        coupling = self._array(MAX_LANES if equal else self.message_start[-1])
        self.log_scale, absorbed = 0.0, []
        for group, (weight, constant, fields) in zip(groups, splits, strict=True):
            coupling[slice(None) if equal else structure.slots_of(group)] = -weight
            self.log_scale += structure.own_share(group, constant)
            if fields.any():
                absorbed.append((structure.slots_of(group), fields))
        factors.leave_logarithms(self.algebra, coupling)
        self._absorbed = structure.sum_by_variable(absorbed) if absorbed else np.empty(0)
        messages = self._uniform_messages()
        self.state = binary.BinaryState(
            messages=messages,
            previous=messages,
            unary=self._array(structure.variables),
            beliefs=self._array(structure.variables),
            coupling=coupling,
            coupling_mask=0 if equal else -1,
            scratch=self._array(MAX_LANES * int(self.layout.chunk_degree.max(initial=0))),
            floor=arithmetic.floor,
        )

    def set_unary(self, unary: np.ndarray) -> tuple[float, int]:
        return binary.set_unary(self.layout, unary.reshape(-1, 2), self._absorbed, self.state)

    def start_messages(self) -> None:
        binary.start_messages(self.algebra, self.layout, self.state, self.structure.chunks)

    def beliefs(self) -> np.ndarray:
        out = np.empty((self.structure.variables, 2))
        binary.read_beliefs(self.algebra, self.layout, self.state, out)
        return out.ravel()

    def log_messages(self, group: Factors) -> list[np.ndarray]:
        ratios = self.logarithms(self.state.messages[self.structure.slots_of(group)])
        ratios -= _split_binary(group)[2]
        return list(np.stack((np.zeros_like(ratios), ratios), axis=-1))


def _split_binary(group: Factors) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """log psi(a, b) = constant + fields[0] a + fields[1] b - weight [a != b]"""
    parameters = group.parameters[group.rows]
    if group.kind is not LogTable:
        return parameters, np.zeros(1), np.zeros((2, 1))
    (t00, t01), (t10, t11) = parameters.transpose(1, 2, 0)
    weight = (t00 + t11 - t01 - t10) / 2
    return weight, t00, np.stack((t10, t01)) - t00 + weight


class VectorForm(Form):
    def __init__(self, structure: Structure, arithmetic: Arithmetic) -> None:
        super().__init__(structure, arithmetic)
        layout, lanes = self.layout, self.algebra.lanes
        widths = -(-layout.chunk_states.astype(np.int64) // lanes) * lanes
        rows = np.diff(layout.chunk_position) * widths
        self.message_start = _starts(rows * layout.chunk_degree)
        unary_start = _starts(rows[: structure.chunks])
        self._offsets = _starts(structure.states)
        self.log_scale = sum(structure.own_share(f, f.ranges[0]) for f in structure.factors)

        messages = self._uniform_messages()
        terms = np.empty((layout.chunk_slot[-1], 4), np.uint32)
        factors.describe_slots(layout, self.message_start, terms)
        products = [math.prod(f.parameters.shape[1:]) for f in structure.factors if f.arity > 2]
        self.state = vector.VectorState(
            messages=messages,
            previous=messages,
            unary=self._array(unary_start[-1]),
            beliefs=self._array(unary_start[-1]),
            message_start=self.message_start,
            unary_start=unary_start,
            terms=terms,
            tables=self._place_tables(terms),
            scratch=self._array((rows * (2 * layout.chunk_degree + 2)).max(initial=0)),
            workspace=self._array(2 * max([*products, widths.max(initial=0)]) + MAX_LANES),
            floor=arithmetic.floor,
        )

    def _place_tables(self, terms: np.ndarray) -> np.ndarray:
        """Tables of single factors stand in the order of their slots, so sweeps stream them."""
        partner, own = self.layout.partner, self.structure.slots
        groups = self.structure.factors
        sizes = [group.parameters[0].size if group.kind is LogTable else 2 for group in groups]
        for group, size in zip(groups, sizes, strict=True):
            space = 0 if group.shared else size
            factors.link_terms(group.first_slots, partner, group.arity, space, terms)
        starts = _starts(terms[:own, factors.TABLE])
        shared = [size * f.arity * f.shared for f, size in zip(groups, sizes, strict=True)]
        shared_starts = starts[-1] + _starts(np.array(shared, np.int64))
        tables = self._array(shared_starts[-1] + MAX_LANES)
        terms[:own, factors.TABLE] = starts[:-1]

        for group, shared_start in zip(groups, shared_starts, strict=False):
            if group.kind is LogTable:
                parameters = group.parameters.reshape(len(group.parameters), -1)
                rows, top, shape = group.rows, group.ranges[0], group.parameters.shape[1:]
            else:
                parameters = self._potts_parameters(group, terms)
                rows, top = np.arange(len(parameters), dtype=np.uint32), np.zeros(len(parameters))
                shape = (2, 1)  # rotating such a table changes nothing
            placing = (
                parameters,
                rows,
                top,
                _rotations(shape),
                shared_start if group.shared else -1,
            )
            factors.place_tables(group.first_slots, partner, *placing, own, terms, tables)
        factors.leave_logarithms(self.algebra, tables)
        return tables

    def _potts_parameters(self, group: Factors, terms: np.ndarray) -> np.ndarray:
        """Set the kinds, and return rows of the logarithms (low, gain)."""
        weights = group.parameters[group.rows]
        kinds = np.where(weights < 0, factors.REPULSIVE, factors.ATTRACTIVE)
        terms[self.structure.slots_of(group), factors.KIND] = kinds
        low = -np.abs(weights)
        with np.errstate(divide="ignore"):
            gain = np.zeros_like(low) if self.algebra.maximising else np.log(-np.expm1(low))
        return np.stack((low, gain), axis=-1)

    def set_unary(self, unary: np.ndarray) -> tuple[float, int]:
        return vector.set_unary(self.algebra, self.layout, unary, self._offsets, self.state)

    def start_messages(self) -> None:
        vector.start_messages(self.algebra, self.layout, self.state, self.structure.chunks)

    def beliefs(self) -> np.ndarray:
        out = np.empty(self._offsets[-1])
        vector.read_beliefs(self.algebra, self.layout, self.state, self._offsets, out)
        return out

    def log_messages(self, group: Factors) -> list[np.ndarray]:
        axes = []
        for slots in self.structure.slots_of(group):
            starts, _, chunks = self.locate(slots)
            counts = self.layout.chunk_states[chunks, None]
            states = np.arange(counts.max())
            values = self.state.messages[starts[:, None] + np.minimum(states, counts - 1)]
            axes.append(np.where(states < counts, self.logarithms(values), -np.inf))
        return axes


def _rotations(shape: tuple[int, ...]) -> np.ndarray:
    """(axes, entries): the order of a table's entries once that axis has been rotated to the end."""
    entries = np.arange(math.prod(shape), dtype=np.uint32)
    return np.stack([entries.reshape(leading, -1).T.ravel() for leading in np.cumprod(shape)])


def _starts(sizes: np.ndarray) -> np.ndarray:
    starts = np.zeros(len(sizes) + 1, np.int64)
    starts[1:] = sizes
    return np.cumsum(starts, out=starts)
