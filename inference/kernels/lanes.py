"""A row of K floats held in the processor's vector registers, for use inside compiled loops.

Numba's own vectoriser leaves a row of 50 in memory and finishes it one entry at a time. These functions write LLVM's
vector instructions, which it lowers for any processor. K is the length of the tuple `width`, and so a constant to the
compiler.
"""

import math
from collections.abc import Callable
from functools import partial, reduce
from itertools import accumulate
from typing import Any, cast

from llvmlite import ir
from numba import from_dtype, types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

Width = tuple[int, ...]
Code = tuple[Any, Callable[..., Any]]  # a signature, and what writes the instructions
_LOOSE = ("reassoc", "contract", "nsz")
REGISTER_BYTES, CACHE_LINE_BYTES = 32, 64
_INT = ir.IntType(32)
_ENTRIES = {types.float32: ir.FloatType(), types.float64: ir.DoubleType(), types.int32: _INT}


class Lanes(types.Type):  # type: ignore[misc]
    """The registers begin at the entries `firsts`. The last ends with the row, and so may overlap the one before."""

    def __init__(self, dtype: Any, size: int) -> None:
        self.dtype, self.size, self.entry_bytes = dtype, size, dtype.bitwidth // 8
        self.step = min(REGISTER_BYTES // self.entry_bytes, 1 << (size.bit_length() - 1))
        self.firsts = [min(first, size - self.step) for first in range(0, size, self.step)]
        self.register = ir.VectorType(_ENTRIES[dtype], self.step)
        super().__init__(f"Lanes({dtype}, {size})")


@register_model(Lanes)
class _Model(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        super().__init__(manager, lanes, ir.ArrayType(lanes.register, len(lanes.firsts)))


def _primitive(function: Callable[..., Code]) -> Callable[..., Any]:
    """`function` is given numba's context and the arguments' types. Compiled loops call the result with values."""
    return cast(Callable[..., Any], intrinsic(function))


def _addresses(context: Any, builder: Any, signature: Any, arguments: Any, lanes: Lanes) -> list[Any]:
    """Of each register's part of a row. The first two arguments are a contiguous array with K columns, and the row."""
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    row = context.cast(builder, arguments[1], signature.args[1], types.intp)
    stride = _stride(signature.args[0], lanes)
    start = builder.gep(array.data, [builder.mul(row, row.type(stride))])
    firsts = [min(first, stride - lanes.step) for first in range(0, stride, lanes.step)]
    return [builder.bitcast(builder.gep(start, [_INT(first)]), lanes.register.as_pointer()) for first in firsts]


def _shuffled(builder: Any, one: Any, other: Any, places: Any) -> Any:
    return builder.shuffle_vector(one, other, ir.Constant(ir.VectorType(_INT, len(places)), list(places)))


def _spread(builder: Any, lanes: Lanes, number: Any) -> Any:
    blank = lanes.register(ir.Undefined)
    return _shuffled(builder, builder.insert_element(blank, number, _INT(0)), blank, [0] * lanes.step)


def _each(builder: Any, work: Callable[..., Any], *rows: Any) -> list[Any]:
    return [
        work(*registers)
        for registers in zip(*(cgutils.unpack_tuple(builder, row, row.type.count) for row in rows), strict=True)
    ]


def aligned_shape(array: Any) -> tuple[int, int, int]:
    """Of a copy, made by `load` and `store`, with each register apart. Then none straddles two cache lines."""
    lanes = Lanes(from_dtype(array.dtype), array.shape[1])
    return len(array), len(lanes.firsts), lanes.step


def _stride(array: Any, lanes: Lanes) -> int:
    """Entries from one row to the next."""
    return len(lanes.firsts) * lanes.step if array.ndim == 3 else lanes.size


@_primitive
def load(typing: Any, array: Any, row: Any, width: Any) -> Code:
    lanes = Lanes(array.dtype, len(width))

    def code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        addresses = _addresses(context, builder, signature, arguments, lanes)
        return cgutils.pack_array(builder, [builder.load(address, align=lanes.entry_bytes) for address in addresses])

    return lanes(array, row, width), code


@_primitive
def store(typing: Any, array: Any, row: Any, lanes: Any) -> Code:
    def code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        for at, address in enumerate(_addresses(context, builder, signature, arguments, lanes)):
            builder.store(builder.extract_value(arguments[2], at), address, lanes.entry_bytes)

    return types.void(array, row, lanes), code


@_primitive
def prefetch(typing: Any, array: Any, row: Any, width: Any) -> Code:
    """Start bringing a row into the cache: all of it, if the array begins with a cache line."""
    lanes, byte = Lanes(array.dtype, len(width)), ir.IntType(8).as_pointer()
    length = _stride(array, lanes) * lanes.entry_bytes
    reach = length + CACHE_LINE_BYTES - math.gcd(length, CACHE_LINE_BYTES)  # from the start of the row's first line

    def code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        start = builder.bitcast(_addresses(context, builder, signature, arguments, lanes)[0], byte)
        kind = ir.FunctionType(ir.VoidType(), [byte, _INT, _INT, _INT])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        for offset in range(0, reach, CACHE_LINE_BYTES):
            builder.call(function, [builder.gep(start, [_INT(min(offset, length - 1))]), _INT(0), _INT(3), _INT(1)])

    return types.void(array, row, width), code


@_primitive
def zeros(typing: Any, array: Any, width: Any) -> Code:
    lanes = Lanes(array.dtype, len(width))
    return lanes(array, width), lambda context, *_: context.get_value_type(lanes)(None)


@_primitive
def times(typing: Any, one: Any, other: Any) -> Code:
    return one(one, other), lambda _, builder, __, both: cgutils.pack_array(
        builder, _each(builder, builder.fmul, *both)
    )


@_primitive
def plus_scaled(typing: Any, sums: Any, weight: Any, row: Any) -> Code:
    """sums + weight × row."""

    def code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        weights = _spread(builder, sums, context.cast(builder, arguments[1], weight, sums.dtype))

        def fused(total: Any, part: Any) -> Any:
            return builder.fadd(total, builder.fmul(weights, part, flags=_LOOSE), flags=_LOOSE)

        return cgutils.pack_array(builder, _each(builder, fused, arguments[0], arguments[2]))

    return sums(sums, weight, row), code


def _products(builder: Any, lanes: Lanes, one: Any, other: Any) -> list[Any]:
    """Register by register, with 0 where the last one repeats an entry. That is free if `one` changes seldom."""
    last, repeated = len(lanes.firsts) - 1, -lanes.size % lanes.step
    places = [lanes.step if lane < repeated else lane for lane in range(lanes.step)]
    tail = _shuffled(builder, builder.extract_value(one, last), lanes.register(None), places)
    return _each(builder, partial(builder.fmul, flags=_LOOSE), builder.insert_value(one, tail, last), other)


def _halved(builder: Any, add: Callable[[Any, Any], Any], register: Any, lanes: int) -> Any:
    """Add one half to the other until so many lanes are left."""
    while (half := register.type.count // 2) >= lanes:
        register = add(*(_shuffled(builder, register, register, range(first, first + half)) for first in (0, half)))
    return register


@_primitive
def dot(typing: Any, one: Any, other: Any) -> Code:
    def code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        sums = reduce(partial(builder.fadd, flags=_LOOSE), _products(builder, one, *arguments))
        return builder.extract_element(_halved(builder, builder.fadd, sums, 1), _INT(0))

    return one.dtype(one, other), code


@_primitive
def four_dots(typing: Any, one: Any, others: Any) -> Code:
    """With each of a tuple of four rows. Their sums across a register share most of the work."""

    def code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        add, width = partial(builder.fadd, flags=_LOOSE), max(one.step, 4)
        rows = cgutils.unpack_tuple(builder, arguments[1])
        sums = [reduce(add, _products(builder, one, arguments[0], row)) for row in rows]
        padded = [min(lane, one.step) for lane in range(width)]
        a, b, c, d = (_shuffled(builder, register, one.register(None), padded) for register in sums)

        def folded(left: Any, right: Any, places: list[int]) -> Any:
            """In each group of four lanes, those at `places` plus those two further on."""
            lanes = [first + place for first in range(0, width, 4) for place in places]
            return add(*(_shuffled(builder, left, right, [lane + step for lane in lanes]) for step in (0, 2)))

        interleaved = [0, width, 1, width + 1]
        register = folded(folded(a, b, interleaved), folded(c, d, interleaved), [0, 1, width, width + 1])
        return cgutils.pack_array(builder, [_halved(builder, add, register, 4)])

    return Lanes(one.dtype, 4)(one, others), code


@_primitive
def sums_down(typing: Any, one: Any, other: Any) -> Code:
    """Running sums of one ∘ other in each lane, from register to register."""

    def code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        add = partial(builder.fadd, flags=("contract",))
        return cgutils.pack_array(builder, list(accumulate(_products(builder, one, *arguments), add)))

    return one(one, other), code


@_primitive
def sums_across(typing: Any, register: Any) -> Code:
    """Running sums along one register."""
    step = register.step

    def code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        sums, span = builder.extract_value(arguments[0], 0), 1
        while span < step:  # in each group of twice the span, the second half gains the sum of the first
            places = [lane // span * span - 1 if lane & span else step for lane in range(step)]
            sums, span = builder.fadd(sums, _shuffled(builder, sums, register.register(None), places)), 2 * span
        return cgutils.pack_array(builder, [sums])

    return register(register), code


@_primitive
def plus_below(typing: Any, counts: Any, marks: Any, ends: Any, share: Any, total: Any) -> Code:
    """counts + (ends − share × total < marks), with one register of ends. A count has as many bits as a mark."""

    def code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        point = builder.fmul(*(_spread(builder, marks, number) for number in arguments[3:]), flags=_LOOSE)
        rest = builder.fsub(builder.extract_value(arguments[2], 0), point, flags=_LOOSE)

        def counted(count: Any, mark: Any) -> Any:
            return builder.sub(count, builder.sext(builder.fcmp_ordered("<", rest, mark), counts.register))

        return cgutils.pack_array(builder, _each(builder, counted, *arguments[:2]))

    return counts(counts, marks, ends, marks.dtype, marks.dtype), code
