"""Short vectors for Numba kernels, as portable LLVM vector types.

Numba does not vectorise short loops. A `Vector` supports + - * / with vectors and numbers;
comparisons give masks for `where`. Functions that make a vector take a `Format`, a compile-time
argument that fixes the element type and the number of lanes. Nothing here checks bounds.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import from_dtype, types
from numba.extending import intrinsic, models, register_model

from distbp.jit import call_llvm, define_constants, define_operator, ir

Vector = Any  # exists only in compiled code
# 512 bits of float32, the widest register. Arrays read by vectors end in this much padding.
MAX_LANES = 16

_I32 = ir.IntType(32)


@dataclasses.dataclass(frozen=True)
class Format:
    """A vector's precision and length. Kernels are compiled once for each value, and see its
    integer fields, and those of a subclass, as constants.
    """

    bits: int
    lanes: int

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(f"float{self.bits}")

    @functools.cached_property
    def _numba_type_(self) -> types.Type:
        return _type_of(self)


@functools.cache
def _type_of(fmt: Format) -> types.Type:
    return _FormatType(dataclasses.asdict(fmt))


class _FormatType(types.Type):
    def __init__(self, constants: dict[str, int]) -> None:
        self.constants = constants
        super().__init__("Format_" + "_".join(str(int(value)) for value in constants.values()))

    @property
    def vector(self) -> "_VectorType":
        element = from_dtype(np.dtype(f"float{self.constants['bits']}"))
        return _VectorType(element, self.constants["lanes"])


class _VectorType(types.Type):
    def __init__(self, element: types.Type, lanes: int) -> None:
        self.element, self.lanes = element, lanes
        super().__init__(f"Vector_{element}_{lanes}")

    @property
    def mask(self) -> "_VectorType":
        return _VectorType(types.boolean, self.lanes)


define_constants(_FormatType)


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _VectorType) -> None:
        element = manager.lookup(kind.element).get_value_type()
        super().__init__(manager, kind, ir.VectorType(element, kind.lanes))


class _Emitter:
    """Writes the LLVM instructions of one call, whose arguments it knows by position."""

    def __init__(self, context: Any, builder: Any, signature: Any, values: Any) -> None:
        self.context, self.ir, self.values = context, builder, values
        self.kinds, self.result = signature.args, signature.return_type

    def scalar(self, position: int, kind: Any) -> Any:
        return self.context.cast(self.ir, self.values[position], self.kinds[position], kind)

    def broadcast(self, value: Any, lanes: int) -> Any:
        blank = ir.VectorType(value.type, lanes)(ir.Undefined)
        single = self.ir.insert_element(blank, value, _I32(0))
        return self.ir.shuffle_vector(single, blank, ir.VectorType(_I32, lanes)(None))

    def vector(self, position: int, kind: _VectorType) -> Any:
        """Return the argument as a vector; a number fills all lanes."""
        if isinstance(self.kinds[position], _VectorType):
            return self.values[position]
        return self.broadcast(self.scalar(position, kind.element), kind.lanes)

    def address(self, array: int, index: int | None, lanes: int = 0) -> Any:
        data = self.context.make_array(self.kinds[array])(self.context, self.ir, self.values[array])
        if index is None:
            return data.data
        pointer = self.ir.gep(data.data, [self.scalar(index, types.int64)])
        element = self.context.get_data_type(self.kinds[array].dtype)
        return self.ir.bitcast(pointer, ir.VectorType(element, lanes).as_pointer())


def _codegen(body: Callable[[_Emitter], Any]) -> Callable[..., Any]:
    return lambda *call: body(_Emitter(*call))


def _suffix(kind: _VectorType) -> str:
    return f"v{kind.lanes}f{kind.element.bitwidth}"


def _vector_among(*kinds: Any) -> Any:
    """Return the first of these types that is a vector, or None."""
    return next((kind for kind in kinds if isinstance(kind, _VectorType)), None)


def _define(symbol: Any, emit: Callable[..., Any], compares: bool = False) -> None:
    def result_type(*operands: Any) -> Any:
        kind = _vector_among(*operands)
        return kind.mask if kind and compares else kind

    def body(e: _Emitter) -> Any:
        kind = _vector_among(*e.kinds)
        return emit(e.ir, e.vector(0, kind), e.vector(1, kind))

    number, vector = types.Number, _VectorType
    pairs = (vector, vector), (vector, number), (number, vector)
    define_operator(symbol, result_type, pairs, _codegen(body))


# "contract" allows fused multiply-adds and nothing else: infinities keep their meaning.
_define(operator.add, lambda b, x, y: b.fadd(x, y, flags=["contract"]))
_define(operator.sub, lambda b, x, y: b.fsub(x, y, flags=["contract"]))
_define(operator.mul, lambda b, x, y: b.fmul(x, y, flags=["contract"]))
_define(operator.truediv, lambda b, x, y: b.fdiv(x, y))
_define(operator.lt, lambda b, x, y: b.fcmp_ordered("<", x, y), compares=True)
_define(operator.ge, lambda b, x, y: b.fcmp_ordered(">=", x, y), compares=True)
_define(operator.gt, lambda b, x, y: b.fcmp_ordered(">", x, y), compares=True)


@intrinsic
def splat(typing: Any, fmt: Any, number: Any) -> Any:
    """Return a vector with `number` in every lane."""
    return fmt.vector(fmt, number), _codegen(lambda e: e.vector(1, e.result))


@intrinsic
def first_lanes(typing: Any, fmt: Any, count: Any) -> Any:
    """Return the mask of the lanes below `count`."""

    def body(e: _Emitter) -> Any:
        lanes = e.result.lanes
        numbers = ir.VectorType(_I32, lanes)(list(range(lanes)))
        return e.ir.icmp_signed("<", numbers, e.broadcast(e.scalar(1, types.int32), lanes))

    return fmt.vector.mask(fmt, count), _codegen(body)


@intrinsic
def lane_numbers(typing: Any, fmt: Any) -> Any:
    """Return the vector 0, 1, 2, ..."""

    def body(e: _Emitter) -> Any:
        return e.context.get_value_type(e.result)([float(n) for n in range(e.result.lanes)])

    return fmt.vector(fmt), _codegen(body)


@intrinsic
def lane(typing: Any, vector: Any, number: Any) -> Any:
    """Return vector[number]."""
    return vector.element(vector, number), _codegen(lambda e: e.ir.extract_element(*e.values))


def _slide(upwards: bool) -> Callable[..., Vector]:
    def slide(typing: Any, low: Any, high: Any, count: Any) -> Any:
        if not isinstance(count, types.IntegerLiteral):
            return None
        steps = min(count.literal_value, low.lanes)
        first = low.lanes - steps if upwards else steps
        order = ir.VectorType(_I32, low.lanes)(list(range(first, first + low.lanes)))
        return low(low, high, count), _codegen(lambda e: e.ir.shuffle_vector(*e.values[:2], order))

    return intrinsic(prefer_literal=True)(slide)


# (low, high, a constant count): `high` moved up with lanes of `low` following it, and the reverse.
slide_up = _slide(True)
slide_down = _slide(False)


@intrinsic
def where(typing: Any, mask: Any, chosen: Any, other: Any) -> Any:
    """Return, lane by lane, `chosen` if `mask` else `other`. One of the two may be a number."""

    def body(e: _Emitter) -> Any:
        return e.ir.select(e.values[0], e.vector(1, e.result), e.vector(2, e.result))

    return _vector_among(chosen, other)(mask, chosen, other), _codegen(body)


def _extremum(comparison: str) -> Callable[..., Vector]:
    def pick(typing: Any, a: Any, b: Any) -> Any:
        def body(e: _Emitter) -> Any:
            x, y = e.vector(0, e.result), e.vector(1, e.result)
            return e.ir.select(e.ir.fcmp_ordered(comparison, x, y), x, y)

        return _vector_among(a, b)(a, b), _codegen(body)

    return intrinsic(pick)


# Where a lane of the first argument is NaN, both give the second.
maximum = _extremum(">")
minimum = _extremum("<")


@intrinsic
def load(typing: Any, fmt: Any, array: Any, start: Any) -> Any:
    """Return array[start : start + lanes], converted to the format's precision."""

    def body(e: _Emitter) -> Any:
        loaded = e.ir.load(e.address(1, 2, e.result.lanes), align=4)
        return _convert(e, loaded, e.kinds[1].dtype, e.result.element)

    return fmt.vector(fmt, array, start), _codegen(body)


@intrinsic
def convert(typing: Any, fmt: Any, vector: Any) -> Any:
    """Return the vector in the format's precision."""

    def body(e: _Emitter) -> Any:
        return _convert(e, e.values[1], vector.element, e.result.element)

    return fmt.vector(fmt, vector), _codegen(body)


def _convert(e: _Emitter, value: Any, source: Any, target: Any) -> Any:
    if source == target:
        return value
    if isinstance(target, types.Integer):
        whole = e.ir.fptosi(value, ir.VectorType(_I32, value.type.count))
        narrow = ir.VectorType(ir.IntType(target.bitwidth), value.type.count)
        return whole if target.bitwidth == 32 else e.ir.trunc(whole, narrow)
    cast = e.ir.fpext if source.bitwidth < target.bitwidth else e.ir.fptrunc
    return cast(value, ir.VectorType(e.context.get_value_type(target), value.type.count))


@intrinsic
def store(typing: Any, array: Any, start: Any, vector: Any) -> Any:
    """Set array[start : start + lanes] = vector."""

    def body(e: _Emitter) -> None:
        value = _convert(e, e.values[2], vector.element, array.dtype)
        e.ir.store(value, e.address(0, 1, vector.lanes), align=1)

    return types.void(array, start, vector), _codegen(body)


@intrinsic
def store_where(typing: Any, mask: Any, array: Any, start: Any, vector: Any) -> Any:
    """Like `store`, leaving the entries outside `mask` untouched."""

    def body(e: _Emitter) -> None:
        name = f"llvm.masked.store.{_suffix(vector)}.p0"
        address, alignment = e.address(1, 2, vector.lanes), _I32(4)
        call_llvm(e.ir, name, ir.VoidType(), e.values[3], address, alignment, e.values[0])

    assert array.dtype == vector.element
    return types.void(mask, array, start, vector), _codegen(body)


@intrinsic
def gather(typing: Any, fmt: Any, array: Any, indices: Any, start: Any) -> Any:
    """Return array[indices[start : start + lanes]]."""

    def body(e: _Emitter) -> Any:
        # Plain loads, since the gather instructions of most processors are no faster.
        base, first = e.address(1, None), e.scalar(3, types.int64)
        listed = e.ir.gep(e.address(2, None), [first])
        result = e.context.get_value_type(e.result)(ir.Undefined)
        for lane in range(e.result.lanes):
            index = e.ir.zext(e.ir.load(e.ir.gep(listed, [_I32(lane)])), first.type)
            result = e.ir.insert_element(result, e.ir.load(e.ir.gep(base, [index])), _I32(lane))
        return result

    assert indices.dtype == types.uint32
    return fmt.vector(fmt, array, indices, start), _codegen(body)


def _reduction(combine: Callable[..., Any]) -> Callable[..., Any]:
    def reduce(typing: Any, vector: Any) -> Any:
        def body(e: _Emitter) -> Any:
            value = e.values[0]
            while (count := value.type.count // 2) > 0:
                halves = (range(count), range(count, 2 * count))
                orders = (ir.VectorType(_I32, count)(list(half)) for half in halves)
                value = combine(e.ir, *(e.ir.shuffle_vector(value, value, o) for o in orders))
            return e.ir.extract_element(value, _I32(0))

        return vector.element(vector), _codegen(body)

    return intrinsic(reduce)


# The maximum and the sum of all lanes.
largest = _reduction(lambda b, x, y: b.select(b.fcmp_ordered(">", x, y), x, y))
total = _reduction(lambda b, x, y: b.fadd(x, y))


@intrinsic
def first_true(typing: Any, mask: Any) -> Any:
    """Return the lowest lane of a mask that is set, or the number of lanes."""

    def body(e: _Emitter) -> Any:
        bits = e.ir.bitcast(e.values[0], ir.IntType(mask.lanes))
        return e.ir.zext(e.ir.cttz(bits, ir.IntType(1)(0)), ir.IntType(64))

    return types.int64(mask), _codegen(body)


def _bit_fields(kind: _VectorType) -> tuple[Any, int, int]:
    """Return the integer vector type of equal size, the mantissa's bits and the exponent's bias."""
    info = np.finfo(str(kind.element))
    return ir.VectorType(ir.IntType(info.bits), kind.lanes), info.nmant, info.maxexp - 1


@intrinsic
def nearest_integer(typing: Any, vector: Any) -> Any:
    def body(e: _Emitter) -> Any:
        return call_llvm(e.ir, f"llvm.rint.{_suffix(vector)}", e.values[0].type, e.values[0])

    return vector(vector), _codegen(body)


@intrinsic
def power_of_two(typing: Any, vector: Any) -> Any:
    """Return 2 ** vector for whole numbers; 0 and inf one step outside the normal exponents."""

    def body(e: _Emitter) -> Any:
        integers, mantissa, bias = _bit_fields(vector)
        # Adding 2 ** mantissa moves a whole number into the low bits.
        low = e.ir.fadd(e.values[0], e.values[0].type(float(2**mantissa + bias)))
        return e.ir.bitcast(e.ir.shl(e.ir.bitcast(low, integers), integers(mantissa)), low.type)

    return vector(vector), _codegen(body)


@intrinsic
def exponent(typing: Any, vector: Any) -> Any:
    """Return floor(log2(vector)) for positive normal numbers."""

    def body(e: _Emitter) -> Any:
        integers, mantissa, bias = _bit_fields(vector)
        floats = e.values[0].type
        field = e.ir.lshr(e.ir.bitcast(e.values[0], integers), integers(mantissa))
        magic = e.ir.bitcast(floats(float(2**mantissa)), integers)
        low = e.ir.bitcast(e.ir.or_(field, magic), floats)
        return e.ir.fsub(low, floats(float(2**mantissa + bias)))

    return vector(vector), _codegen(body)
