"""How kernels are compiled and cached. A damaged or unwritable cache costs a recompile, never an error."""

import contextlib
import functools
import hashlib
import logging
import os
import pickle
import re
import sys
import tempfile
import threading
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.caching import FunctionCache
from numba.core.serialize import dumps
from numba.extending import lower_builtin, overload, register_jitable, type_callable

from knnsql.search import helpers

# Serial and without fastmath: numba's own threads abort after a fork, and fastmath would change the last bits.
FLAGS: dict[str, Any] = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}

_IMPORT = re.compile(r"from (knnsql[\w.]*) import (\([^)]*\)|.*)")

_lock = threading.Lock()
_entry_points: dict[Hashable, Callable[..., Any]] = {}


@functools.cache
def _source_digest(module: str) -> bytes:
    """A kernel takes in helpers and constants from all that its module imports, so a change to any outdates it."""
    root, sources, waiting = Path(__file__).parents[2], {}, [module]
    while waiting:
        path = root / f"{waiting.pop().replace('.', '/')}.py"
        if path not in sources and path.exists():
            sources[path] = path.read_bytes()
            for package, names in _IMPORT.findall(sources[path].decode()):
                waiting += [package, *(f"{package}.{name}" for name in re.findall(r"\w+", names))]
    return hashlib.sha256(b"".join(sources[path] for path in sorted(sources))).digest()


@functools.cache
def _announce() -> None:
    logging.getLogger("knnsql").info("Compiling the search for this processor. This takes some seconds, once.")


class _CheckedFiles:
    """One file a kernel, with a checksum, renamed into place.

    numba's own store shares an index file between signatures, which racing processes can mix up,
    and it runs whatever machine code it reads back.
    """

    def __init__(self, folder: str, function: Callable[..., Any]) -> None:
        self.folder, self.name, self.module = Path(folder), function.__name__, function.__module__

    def _path(self, key: Any) -> Path:
        digest = hashlib.sha256(repr((key, numba.__version__, sys.version)).encode()).hexdigest()
        return self.folder / f"{self.name}-{digest[:24]}.nbc"

    def _checksum(self, payload: bytes) -> bytes:
        return hashlib.sha256(_source_digest(self.module) + payload).digest()

    def load(self, key: Any) -> Any:
        with contextlib.suppress(OSError):
            stored = self._path(key).read_bytes()
            if stored[:32] == self._checksum(stored[32:]):
                return pickle.loads(stored[32:])
        _announce()
        return None

    def save(self, key: Any, data: Any) -> None:
        payload = dumps(data)
        with tempfile.TemporaryDirectory(dir=self.folder) as scratch:
            draft = Path(scratch, "draft")
            draft.write_bytes(self._checksum(payload) + payload)
            os.replace(draft, self._path(key))


class _Cache(FunctionCache):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._cache_file = _CheckedFiles(self.cache_path, function)

    def save_overload(self, sig: Any, data: Any) -> None:
        with contextlib.suppress(OSError):
            super().save_overload(sig, data)


@type_callable(helpers.prefetch)
def _prefetch_type(_: Any) -> Any:
    return lambda array, at: types.void


@lower_builtin(helpers.prefetch, types.Array, types.Integer)
def _prefetch(context: Any, b: Any, signature: Any, values: Any) -> Any:
    place = b.gep(context.make_array(signature.args[0])(context, b, values[0]).data, [values[1]])
    arguments = [b.bitcast(place, cgutils.voidptr_t), *map(cgutils.int32_t, (0, 3, 1))]  # to read, keep, data
    kind = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
    b.call(cgutils.get_or_insert_function(b.module, kind, "llvm.prefetch.p0"), arguments)
    return context.get_dummy_value()


@numba.extending.intrinsic
def _fetch_add(_: Any, counters: Any, at: Any, amount: Any) -> Any:
    def emit(context: Any, b: Any, signature: Any, values: Any) -> Any:
        place = b.gep(context.make_array(counters)(context, b, values[0]).data, [values[1]])
        return b.atomic_rmw("add", place, values[2], "acq_rel")

    return types.int64(counters, types.intp, types.int64), emit


# Add to an int64 that threads share, and return what it was. What a thread wrote before that, the next one to add sees.
fetch_add: Callable[[Any, int, int], int] = _fetch_add  # type: ignore[assignment]

overload(helpers.smaller)(lambda x, y: lambda x, y: x if x < y else y)
overload(helpers.larger)(lambda x, y: lambda x, y: x if x > y else y)


def inlined[Function: Callable[..., Any]](function: Function) -> Function:
    """A piece of a kernel, which only compiled code calls."""
    return register_jitable(forceinline=True, **FLAGS)(function)


def compiled(function: Callable[..., Any], holds_gil: bool = False) -> Any:
    """A kernel that is compiled, or loaded from the cache, when first called. Only a very short one holds the GIL."""
    with _lock:
        while helpers.pending:
            inlined(helpers.pending.pop())
    dispatcher: Any = numba.njit(nogil=not holds_gil, **FLAGS)(function)
    try:
        dispatcher._cache = _Cache(function)
    except RuntimeError:  # numba found no folder that it can write to
        _announce()
    return dispatcher


def _type_key(value: Any) -> Any:
    """All that numba's type for an array, a number or a tuple of such depends on."""
    if isinstance(value, tuple):
        return type(value), *map(_type_key, value)
    if isinstance(value, np.ndarray):
        return value.dtype, value.ndim, value.flags.c_contiguous, value.flags.f_contiguous, value.flags.writeable
    return type(value)


def entry_point(kernel: Any, arguments: tuple[Any, ...]) -> Callable[..., Any]:
    """A kernel's code for arguments of just these types. It checks no type, which for many arguments takes long."""
    if (key := (kernel, _type_key(arguments))) not in _entry_points:
        _entry_points[key] = kernel.compile(tuple(map(kernel.typeof_pyval, arguments)))
    return _entry_points[key]
