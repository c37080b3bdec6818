"""Links machine code into this process as a built-in function. It takes llvmlite, and not numba."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm
import numpy as np

from knnsql.native import targets

# An entry point gets these as its `self`, to tell its arguments' types by.
KNOWN_TYPES = (np.ndarray, tuple, bool, np.bool_, int, np.integer, float)
_METH_VARARGS = 1


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("entry", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


_new_function = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.POINTER(_MethodDef), ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)
_definitions: list[_MethodDef] = []  # A built-in function points to its definition, so none may be freed.


@functools.cache
def _engine() -> Any:
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), targets.host().machine())


def linked(name: str, code: bytes) -> Callable[..., Any]:
    """The entry point of an object file. Call it on one thread at a time."""
    engine = _engine()
    if not engine.get_function_address(name):
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
    _definitions.append(_MethodDef(name.encode(), engine.get_function_address(name), _METH_VARARGS, None))
    function: Callable[..., Any] = _new_function(_definitions[-1], KNOWN_TYPES, None)
    return function
