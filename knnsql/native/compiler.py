"""From a kernel's Python to an object file. numba writes LLVM IR, and LLVM optimises the whole kernel once."""

import functools
import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import llvmlite.binding as llvm
import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.extending import lower_builtin, overload, register_jitable, type_callable

from knnsql.native import helpers, targets
from knnsql.native.entry import add_entry, numba_type
from knnsql.native.forms import Form

# Serial and without fastmath: numba's own threads abort after a fork, and fastmath would change the last bits.
FLAGS: dict[str, Any] = {"_nrt": False, "error_model": "numpy", "forceinline": True, "no_cfunc_wrapper": True}
# numba's wrappers of these only mend old C libraries.
IN_LIBC = {"numba_frexp": "frexp", "numba_ldexp": "ldexp"}


def _element(context: Any, b: Any, signature: Any, values: Any) -> Any:
    return b.gep(context.make_array(signature.args[0])(context, b, values[0]).data, [values[1]])


@lower_builtin(helpers.prefetch, types.Array, types.Integer)
def _prefetch(context: Any, b: Any, signature: Any, values: Any) -> Any:
    place = b.bitcast(_element(context, b, signature, values), cgutils.voidptr_t)
    arguments = [place, *map(cgutils.int32_t, (0, 3, 1))]  # to read, keep, data
    kind = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
    b.call(cgutils.get_or_insert_function(b.module, kind, "llvm.prefetch.p0"), arguments)
    return context.get_dummy_value()


@lower_builtin(helpers.fetch_add, types.Array, types.Integer, types.Integer)
def _fetch_add(context: Any, b: Any, signature: Any, values: Any) -> Any:
    amount = context.cast(b, values[2], signature.args[2], types.int64)
    return b.atomic_rmw("add", _element(context, b, signature, values), amount, "acq_rel")


type_callable(helpers.prefetch)(lambda _: lambda array, at: types.void)
type_callable(helpers.fetch_add)(lambda _: lambda counters, at, amount: types.int64)
overload(helpers.smaller)(lambda x, y: lambda x, y: x if x < y else y)
overload(helpers.larger)(lambda x, y: lambda x, y: x if x > y else y)


class _Library(JITCodeLibrary):
    """One function's IR. numba would link, optimise and emit code for every helper, though each is only inlined."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def finalize(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        return 0

    def _get_module_for_linking(self) -> Any:
        """With all that it calls."""
        module, seen, waiting = self._final_module.clone(), {self}, list(self._linking_libraries)
        while waiting:
            if (library := waiting.pop()) not in seen:
                seen.add(library)
                is_ours = isinstance(library, _Library)
                module.link_in(library._final_module if is_ours else library._get_module_for_linking(), preserve=True)
                waiting += library._linking_libraries if is_ours else []
        for function in module.functions:
            if not function.is_declaration and function.linkage == llvm.Linkage.external:
                function.linkage = "linkonce_odr"
        return module


@contextmanager
def _writing_ir_only() -> Iterator[Any]:
    """The lock keeps any other use of numba in this process from seeing the change."""
    with global_compiler_lock:
        codegen = cpu_target.target_context.codegen()
        codegen._library_class, codegen.set_env = _Library, lambda *_: None
        try:
            yield codegen
        finally:
            del codegen._library_class, codegen.set_env


def _with_globals[Function: Callable[..., Any]](function: Function) -> Function:
    """numba cannot read a lazy import, which is how kernels name the vector operations without loading numba."""
    for name in function.__code__.co_names:
        getattr(sys.modules[function.__module__], name, None)
    return function


@functools.cache
def _dispatcher(function: Callable[..., Any]) -> Any:
    flags: dict[str, Any] = FLAGS | {"no_cpython_wrapper": True}
    return numba.njit(**flags)(_with_globals(function))


@functools.cache
def _announce() -> None:
    logging.getLogger("knnsql").info("Compiling the search for this processor. This takes some seconds, once.")


def _module(function: Callable[..., Any], form: Form, name: str, holds_gil: bool) -> Any:
    with _writing_ir_only() as codegen:
        dispatcher, kinds = _dispatcher(function), tuple(map(numba_type, form.arguments))
        while helpers.pending:
            register_jitable(**FLAGS)(_with_globals(helpers.pending.pop()))
        dispatcher.compile(kinds)
        kernel, library = dispatcher.overloads[kinds], codegen.create_library(name)
        add_entry(entry := library.create_ir_module(name), name, kernel, form, holds_gil)
        library.add_ir_module(entry)
        library.add_linking_library(kernel.library)
        return library._get_module_for_linking()


def compiled(function: Callable[..., Any], form: Form, name: str, holds_gil: bool) -> bytes:
    """An object file for this processor, whose only public symbol is the entry point of that name."""
    _announce()
    module, machine = _module(function, form, name, holds_gil), targets.host().machine()
    for symbol in (*module.functions, *module.global_variables):
        if symbol.is_declaration:
            symbol.name = IN_LIBC.get(symbol.name, symbol.name)
        else:
            symbol.linkage = "external" if symbol.name == name else "internal"
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=3))
    passes.getModulePassManager().run(module, passes)
    outside = [symbol.name for symbol in module.functions if symbol.name.lower().startswith(("numba", "nrt", "_zn"))]
    assert not outside, f"{form.kernel} needs numba's runtime: {outside}"
    return bytes(machine.emit_object(module))
