"""A kernel's entry point: a CPython function in LLVM IR that checks and unpacks the arguments, and calls the kernel.

numba's own entry points need numba at run time. This one needs only CPython's stable interface and the layout of a
NumPy 2 array. It gives NotImplemented for arguments of other types than its form's.
"""

import pkgutil
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from knnsql.native.forms import Form, Type
from knnsql.native.linker import KNOWN_TYPES

I8, I32, I64, DOUBLE = ir.IntType(8), ir.IntType(32), ir.IntType(64), ir.DoubleType()
POINTER = I8.as_pointer()
# Offsets after an object's header, in NumPy's PyArrayObject and PyArray_Descr. The type is the header's last field.
HEADER = object.__basicsize__
TYPE, DATA, NDIM, SHAPE, STRIDES, DTYPE, FLAGS = (HEADER + offset for offset in (-8, 0, 8, 16, 24, 40, 48))
KIND, BYTE_ORDER, ITEM_SIZE = (HEADER + offset for offset in (8, 10, 24))
C_CONTIGUOUS = 1


def numba_type(kind: Type) -> Any:
    if isinstance(kind, list):
        return types.BaseTuple.from_types(list(map(numba_type, kind[1:])), pkgutil.resolve_name(kind[0]))
    if " " not in kind:
        return {"bool": types.boolean, "int": types.int64, "float": types.float64}[kind]
    dtype, ndim, layout = kind.split()
    return types.Array(numba.from_dtype(np.dtype(dtype)), int(ndim), "C" if layout == "C" else "A")


class _Entry:
    def __init__(self, context: Any, module: ir.Module, name: str) -> None:
        self.context = context
        function = ir.Function(module, ir.FunctionType(POINTER, [POINTER, POINTER]), name)
        self.b, self.refusal = ir.IRBuilder(function.append_basic_block()), function.append_basic_block()
        with self.b.goto_block(self.refusal):
            self.b.ret(self.constant(4))
        known, self.given = function.args
        self.known = dict(zip(KNOWN_TYPES, self.items(known, len(KNOWN_TYPES)), strict=True))

    def call(self, name: str, result: Any, *arguments: Any) -> Any:
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.b.call(cgutils.get_or_insert_function(self.b.module, signature, name), arguments)

    def constant(self, number: int) -> Any:
        """None is 0, and NotImplemented 4."""
        return self.call("Py_GetConstant", POINTER, I32(number))

    def field(self, value: Any, offset: int, kind: Any) -> Any:
        return self.b.load(self.b.bitcast(self.b.gep(value, [I64(offset)]), kind.as_pointer()))

    def require(self, *comparisons: tuple[str, Any, Any]) -> None:
        holds = cgutils.true_bit
        for comparison in comparisons:
            holds = self.b.and_(holds, self.b.icmp_signed(*comparison))
        passed = self.b.append_basic_block()
        self.b.cbranch(holds, passed, self.refusal)
        self.b.position_at_end(passed)

    def items(self, value: Any, count: int) -> list[Any]:
        return [self.call("PyTuple_GetItem", POINTER, value, I64(i)) for i in range(count)]

    def is_a(self, value: Any, kind: type) -> Any:
        return self.call("PyType_IsSubtype", I32, self.field(value, TYPE, POINTER), self.known[kind])

    def fields(self, value: Any, kinds: list[Any]) -> list[Any]:
        self.require(("!=", self.is_a(value, tuple), I32(0)))
        self.require(("==", self.call("PyTuple_Size", I64, value), I64(len(kinds))))
        return [self.unpacked(item, kind) for item, kind in zip(self.items(value, len(kinds)), kinds, strict=True)]

    def unpacked(self, value: Any, kind: Any) -> Any:
        if isinstance(kind, types.NamedTuple | types.NamedUniTuple | types.Tuple | types.UniTuple):
            return self.context.make_tuple(self.b, kind, self.fields(value, list(kind.types)))
        if isinstance(kind, types.Array):
            return self.array(value, kind)
        if kind == types.boolean:
            self.require(("!=", self.b.or_(self.is_a(value, bool), self.is_a(value, np.bool_)), I32(0)))
            return self.b.trunc(self.call("PyObject_IsTrue", I32, value), ir.IntType(1))
        if kind == types.float64:
            self.require(("!=", self.is_a(value, float), I32(0)))
            return self.call("PyFloat_AsDouble", DOUBLE, value)
        self.require(("!=", self.b.or_(self.is_a(value, int), self.is_a(value, np.integer)), I32(0)))
        return self.call("PyLong_AsLongLong", I64, value)

    def array(self, value: Any, kind: Any) -> Any:
        self.require(("!=", self.is_a(value, np.ndarray), I32(0)))
        b, wanted, dtype = self.b, np.dtype(str(kind.dtype)), self.field(value, DTYPE, POINTER)
        is_contiguous = b.and_(self.field(value, FLAGS, I32), I32(C_CONTIGUOUS))
        self.require(
            ("==", self.field(value, NDIM, I32), I32(kind.ndim)),
            ("==", is_contiguous, I32(int(kind.layout == "C"))),
            ("==", self.field(dtype, KIND, I8), I8(ord(wanted.kind))),
            ("==", self.field(dtype, ITEM_SIZE, I64), I64(wanted.itemsize)),
            ("!=", self.field(dtype, BYTE_ORDER, I8), I8(ord(np.dtype("i2").newbyteorder().byteorder))),
        )
        shape, strides = (
            [self.field(self.field(value, offset, POINTER), 8 * axis, I64) for axis in range(kind.ndim)]
            for offset in (SHAPE, STRIDES)
        )
        array = self.context.make_array(kind)(self.context, b)
        data = self.field(value, DATA, array.data.type)
        self.context.populate_array(
            array, data=data, shape=shape, strides=strides, itemsize=wanted.itemsize, meminfo=None
        )
        return array._getvalue()

    def boxed(self, result: Any, kind: Any) -> Any:
        if kind == types.none:
            return self.constant(0)
        if types.unliteral(kind) == types.boolean:
            return self.call("PyBool_FromLong", POINTER, self.b.zext(result, I64))
        return self.call("PyLong_FromLongLong", POINTER, self.context.cast(self.b, result, kind, types.int64))


def add_entry(module: ir.Module, name: str, kernel: Any, form: Form, holds_gil: bool) -> None:
    """`kernel` is numba's compile result."""
    context, kinds, returns = kernel.target_context, list(kernel.signature.args), kernel.signature.return_type
    entry = _Entry(context, module, name)
    b, arguments = entry.b, entry.fields(entry.given, kinds)
    with b.if_then(cgutils.is_not_null(b, entry.call("PyErr_Occurred", POINTER)), likely=False):  # a huge integer
        b.ret(POINTER(None))
    if form.fixed is not None:
        constants = map(context.get_constant, kinds[-1], form.fixed, strict=True)
        arguments[-1] = context.make_tuple(b, kinds[-1], list(constants))
    state = None if holds_gil else entry.call("PyEval_SaveThread", POINTER)
    function = context.declare_function(module, kernel.fndesc)
    status, result = context.call_conv.call_function(b, function, returns, kinds, arguments)
    if state is not None:
        entry.call("PyEval_RestoreThread", ir.VoidType(), state)
    with b.if_then(status.is_error, likely=False):
        entry.call("PyErr_BadInternalCall", ir.VoidType())
        b.ret(POINTER(None))
    b.ret(entry.boxed(result, returns))
