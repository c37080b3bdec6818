"""Vectors of 32 numbers for numba kernels.

Arithmetic and comparisons use Python's operators, and a plain number stands for 32 of itself. A comparison
gives a mask: an integer with a bit for each lane, false where either side is NaN. All of it is generic LLVM IR,
which becomes AVX-512, AVX2, SSE or NEON, except where a function names the instructions that it prefers.
Only the compiler needs this module, so kernels import it lazily.
"""

import itertools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from knnsql.native import targets
from knnsql.search.lanes import LANES

I1, I8, I16, I32, I64 = map(ir.IntType, (1, 8, 16, 32, 64))

FEATURES = targets.host().enabled

# Its declared types keep the typing context that numba passes first, which callers do not.
intrinsic: Callable[..., Any] = extending.intrinsic


class Vector(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Vector({dtype})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Vector) -> None:
        super().__init__(manager, kind, ir.VectorType(manager.lookup(kind.dtype).get_value_type(), LANES))


def lanes(b: Any, x: Any, picks: Any, y: Any = None) -> Any:
    """The picked lanes of x, or of x followed by y."""
    return b.shuffle_vector(x, x if y is None else y, ir.Constant(ir.VectorType(I32, len(picks)), list(picks)))


def spread(b: Any, value: Any, count: int = LANES) -> Any:
    return lanes(b, b.insert_element(ir.Constant(ir.VectorType(value.type, 1), None), value, I32(0)), [0] * count)


def call(b: Any, name: str, result: Any, *arguments: Any) -> Any:
    """Call an LLVM intrinsic. A * in its name stands for the result's type."""
    if "*" in name:
        name = name.replace("*", f"v{result.count}{result.element.intrinsic_name}")
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return b.call(cgutils.get_or_insert_function(b.module, signature, "llvm." + name), arguments)


def address(context: Any, b: Any, kind: Any, array: Any, at: Any, of: Any) -> Any:
    """A pointer to element `at` of a contiguous array, counted as if it were flat."""
    return b.bitcast(b.gep(context.make_array(kind)(context, b, array).data, [at]), of.as_pointer())


def _is_float(x: Any) -> bool:
    return not isinstance(x.type.element, ir.IntType)


def _flags(b: Any, mask: Any, count: int = LANES) -> Any:
    return b.bitcast(b.trunc(mask, ir.IntType(count)), ir.VectorType(I1, count))


def _compare(b: Any, symbol: str, x: Any, y: Any) -> Any:
    return (b.fcmp_ordered if _is_float(x) else b.icmp_signed)(symbol, x, y)


def _operation(function: Any, arity: int, emit: Callable[..., Any], result: Any = None) -> Any:
    """Teach numba `function` on vectors of one type, any of which but one may be a plain number."""

    def typer(_: Any) -> Any:
        def kind(*arguments: Any) -> Any:
            vectors = {argument for argument in arguments if isinstance(argument, Vector)}
            return (result or vectors.pop()) if len(vectors) == 1 else None

        return {1: lambda x: kind(x), 2: lambda x, y: kind(x, y), 3: lambda x, y, z: kind(x, y, z)}[arity]

    def lower(context: Any, b: Any, signature: Any, values: Any) -> Any:
        dtype = next(kind.dtype for kind in signature.args if isinstance(kind, Vector))
        operands = [
            value if isinstance(kind, Vector) else spread(b, context.cast(b, value, kind, dtype))
            for kind, value in zip(signature.args, values, strict=True)
        ]
        return emit(b, *operands)

    type_callable(function)(typer)
    for kinds in itertools.product((Vector, types.Number), repeat=arity):
        if Vector in kinds:
            lower_builtin(function, *kinds)(lower)
    return function


def _arithmetic(name: str) -> Callable[..., Any]:
    return lambda b, x, y: getattr(b, f"f{name}" if _is_float(x) else name)(x, y)


def _mask(symbol: str) -> Callable[..., Any]:
    return lambda b, x, y: b.zext(b.bitcast(_compare(b, symbol, x, y), I32), I64)


def _extreme(symbol: str) -> Callable[..., Any]:
    return lambda b, x, y: b.select(_compare(b, symbol, y, x), y, x)


def _unary(name: str) -> Callable[..., Any]:
    return lambda b, *operands: call(b, name + ".*", operands[0].type, *operands)


for _name in ("add", "sub", "mul"):
    _operation(getattr(operator, _name), 2, _arithmetic(_name))
for _name, _symbol in {"lt": "<", "le": "<=", "eq": "==", "ge": ">=", "gt": ">"}.items():
    _operation(getattr(operator, _name), 2, _mask(_symbol), types.int64)
_operation(operator.and_, 2, lambda b, x, y: b.and_(x, y))
_operation(abs, 1, _unary("fabs"))

# Each lambda is only a name for numba to know the operation by. A NaN in x passes through vmin and vmax.
vmin = _operation(lambda x, y: None, 2, _extreme("<"))
vmax = _operation(lambda x, y: None, 2, _extreme(">"))
root = _operation(lambda x: None, 1, _unary("sqrt"))
rounded = _operation(lambda x: None, 1, _unary("rint"))
fma = _operation(lambda x, y, z: None, 3, _unary("fmuladd"))


def _on_halves(emit: Callable[..., Any]) -> Callable[..., Any]:
    halves = ir.VectorType(I16, 2 * LANES)
    return lambda b, *words: b.bitcast(emit(b, *(b.bitcast(x, halves) for x in words)), words[0].type)


def dot_of_halves(b: Any, x: Any, y: Any) -> Any:
    """The products of two vectors of int16, added in pairs as int32."""
    count = x.type.count
    both = b.mul(*(b.sext(halves, ir.VectorType(I32, count)) for halves in (x, y)))
    return b.add(lanes(b, both, range(0, count, 2)), lanes(b, both, range(1, count, 2)))


# On int32 words that each hold a pair of int16. Only the dot product gives an int32.
pair_sub = _operation(lambda x, y: None, 2, _on_halves(_arithmetic("sub")))
pair_min = _operation(lambda x, y: None, 2, _on_halves(_extreme("<")))
pair_max = _operation(lambda x, y: None, 2, _on_halves(_extreme(">")))
pair_abs = _operation(lambda x: None, 1, _on_halves(lambda b, x: call(b, "abs.*", x.type, x, I1(0))))
pair_dot = _operation(lambda x, y: None, 2, _on_halves(dot_of_halves))


def _reduction(combine: Callable[..., Any]) -> Any:
    def typer(_: Any, x: Any) -> Any:
        def emit(context: Any, b: Any, signature: Any, values: Any) -> Any:
            value = values[0]
            while (count := value.type.count) > 1:
                value = combine(b, lanes(b, value, range(count // 2)), lanes(b, value, range(count // 2, count)))
            return b.extract_element(value, I32(0))

        return x.dtype(x), emit

    return intrinsic(typer)


# Across the lanes, none of which may be NaN.
lowest = _reduction(_extreme("<"))
highest = _reduction(_extreme(">"))
summed = _reduction(_arithmetic("add"))


@intrinsic
def choose(_: Any, mask: Any, x: Any, y: Any) -> Any:
    """x in the mask's lanes and y, a vector or a number, in the others."""

    def emit(context: Any, b: Any, signature: Any, values: Any) -> Any:
        other = values[2] if isinstance(y, Vector) else spread(b, context.cast(b, values[2], y, x.dtype))
        return b.select(_flags(b, values[0]), values[1], other)

    return x(types.int64, x, y), emit


@intrinsic
def splat(_: Any, value: Any, like: Any) -> Any:
    """A vector full of one value, of the type of an array, a vector or a NumPy class."""
    dtype = like.dtype
    return Vector(dtype)(dtype, like), lambda context, b, signature, values: spread(b, values[0])


def _converted(b: Any, x: Any, to: Any) -> Any:
    if x.type == to:
        return x
    if isinstance(to.element, ir.IntType):
        return b.fptosi(x, to) if _is_float(x) else b.trunc(x, to)
    if not _is_float(x):
        return b.sitofp(x, to)
    return b.fptrunc(x, to) if to.element == ir.FloatType() else b.fpext(x, to)


@intrinsic
def convert(_: Any, x: Any, like: Any) -> Any:
    """x as the type of an array or a NumPy class. Integers may only narrow."""
    to = Vector(like.dtype)
    return to(x, like), lambda context, b, signature, values: _converted(b, values[0], context.get_value_type(to))


@intrinsic
def load(_: Any, array: Any, at: Any) -> Any:
    def emit(context: Any, b: Any, signature: Any, values: Any) -> Any:
        return b.load(
            address(context, b, array, values[0], values[1], context.get_value_type(signature.return_type)), align=1
        )

    return Vector(array.dtype)(array, types.intp), emit


@intrinsic
def load_lanes(_: Any, array: Any, at: Any, mask: Any) -> Any:
    """Reads the mask's lanes only, and gives 0 in the others."""

    def emit(context: Any, b: Any, signature: Any, values: Any) -> Any:
        kind = context.get_value_type(signature.return_type)
        source = address(context, b, array, values[0], values[1], kind)
        return call(b, "masked.load.*.p0", kind, source, I32(1), _flags(b, values[2]), ir.Constant(kind, None))

    return Vector(array.dtype)(array, types.intp, types.int64), emit


@intrinsic
def sample(_: Any, array: Any, at: Any, count: Any) -> Any:
    """32 evenly spaced values of array[at : at + count]."""

    def emit(context: Any, b: Any, signature: Any, values: Any) -> Any:
        vector = ir.Constant(context.get_value_type(signature.return_type), None)
        for lane in range(LANES):
            place = b.add(values[1], b.udiv(b.mul(values[2], I64(lane)), I64(LANES)))
            value = b.load(address(context, b, array, values[0], place, vector.type.element))
            vector = b.insert_element(vector, value, I32(lane))
        return vector

    return Vector(array.dtype)(array, types.intp, types.intp), emit


@intrinsic
def store(_: Any, array: Any, at: Any, x: Any) -> Any:
    def emit(context: Any, b: Any, signature: Any, values: Any) -> None:
        b.store(values[2], address(context, b, array, values[0], values[1], values[2].type), align=1)

    return types.void(array, types.intp, Vector(array.dtype)), emit


def _packed_by_table(context: Any, b: Any, x: Any, mask: Any) -> Any:
    """AVX2 has no compress instruction, so look up the order of eight lanes."""
    orders = np.argsort(~np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little"), stable=True)
    table = context.insert_unique_const(b.module, "orders", cgutils.make_bytearray(orders.astype(np.uint8).tobytes()))
    row = b.gep(b.bitcast(table, ir.VectorType(I8, 8).as_pointer()), [mask])
    words = ir.VectorType(I32, 8)
    order = b.zext(b.load(row, align=1), words)
    return b.bitcast(call(b, "x86.avx2.permd", words, b.bitcast(x, words), order), x.type)


@intrinsic
def compress_store(_: Any, array: Any, at: Any, x: Any, mask: Any) -> Any:
    """Store the mask's lanes side by side. The rest of array[at : at + 32] may be overwritten."""
    by_table = "avx2" in FEATURES and "avx512f" not in FEATURES and array.dtype.bitwidth == 32
    width = 8 if by_table else 512 // array.dtype.bitwidth

    def emit(context: Any, b: Any, signature: Any, values: Any) -> None:
        place = values[1]
        for first in range(0, LANES, width):
            part = lanes(b, values[2], range(first, first + width))
            bits = b.and_(b.lshr(values[3], I64(first)), I64((1 << width) - 1))
            if by_table:
                part = _packed_by_table(context, b, part, bits)
            else:
                rest = ir.Constant(part.type, ir.Undefined)
                part = call(b, "experimental.vector.compress.*", part.type, part, _flags(b, bits, width), rest)
            b.store(part, address(context, b, array, values[0], place, part.type), align=1)
            place = b.add(place, b.ctpop(bits))

    return types.void(array, types.intp, Vector(array.dtype), types.int64), emit


def _counting(b: Any, first: Any) -> Any:
    return b.add(spread(b, first), ir.Constant(ir.VectorType(I32, LANES), list(range(LANES))))


@intrinsic
def counting(_: Any, first: Any) -> Any:
    """first + lane, as int32."""
    return Vector(types.int32)(types.int32), lambda context, b, signature, values: _counting(b, values[0])


@intrinsic
def tagged(_: Any, x: Any, first: Any) -> Any:
    """Distinct int32 keys that sort nearly as x >= 0 does: its float32 bits, with first + lane in the lowest eight."""

    def emit(context: Any, b: Any, signature: Any, values: Any) -> Any:
        words = ir.VectorType(I32, LANES)
        bits = b.bitcast(_converted(b, values[0], ir.VectorType(ir.FloatType(), LANES)), words)
        return b.or_(b.and_(bits, spread(b, I32(0x7FFFFF00))), _counting(b, values[1]))

    return Vector(types.int32)(x, types.int32), emit


@intrinsic
def bit_count(_: Any, mask: Any) -> Any:
    return types.int64(types.int64), lambda context, b, signature, values: b.ctpop(values[0])


@intrinsic
def first_lane(_: Any, mask: Any) -> Any:
    """The lowest lane of a mask that has one."""
    return types.int64(types.int64), lambda context, b, signature, values: b.cttz(values[0], I1(1))


@intrinsic
def first_lanes(_: Any, count: Any) -> Any:
    """The mask of the first `count` lanes, or of all when there are more than 32."""

    def emit(context: Any, b: Any, signature: Any, values: Any) -> Any:
        return b.sub(b.shl(I64(1), call(b, "smin.i64", I64, values[0], I64(LANES))), I64(1))

    return types.int64(types.int64), emit
