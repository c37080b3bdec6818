"""Loops that are written once, and run by the interpreter for small jobs and as machine code for large ones.

A kernel takes arrays, numbers and NamedTuples of those, and returns nothing, an integer or a boolean. It neither
allocates nor raises: without numba's reference counts, slicing an array is free and the code needs no runtime.
"""

import os
import sys
import threading
from collections.abc import Callable
from typing import Any

from knnsql.native.forms import Form, type_of
lazy from knnsql.native import cache
lazy from knnsql.native.compiler import compiled
lazy from knnsql.native.linker import linked

# Seconds of work without machine code after which it is worth: loading the linker; linking stored code; loading the
# compiler; compiling one more kernel. Compiling takes longer than that, but later runs find its code stored.
PATIENCE = {"linker": 0.1, "stored": 0.002, "compiler": 1.0, "compiling": 0.3}
INTERPRETED_STEP_SECONDS = 2.5e-6

KERNELS: dict[str, Kernel] = {}
_loaded: dict[str, Callable[..., Any]] = {}  # by form
_linked: set[str] = set()  # the kernels that have one
_lock = threading.RLock()


def _unlock() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock)


def is_linker_loaded() -> bool:
    return "knnsql.native.linker" in sys.modules


def loading_seconds() -> float:
    """What it costs to start using a kernel whose code is stored."""
    return PATIENCE["stored" if is_linker_loaded() else "linker"]


def compiling_seconds() -> float:
    return PATIENCE["compiling" if "knnsql.native.compiler" in sys.modules else "compiler"]


class Kernel:
    """A loop that is interpreted until that has cost more than its machine code would. Both give the same bits.

    Only a very short one should hold the GIL.
    """

    def __init__(self, function: Callable[..., Any], holds_gil: bool = False, fixed: list[int] | None = None) -> None:
        self.function, self.holds_gil, self.fixed = function, holds_gil, fixed
        self.name = f"{function.__module__}:{function.__name__}"
        self.spent = 0.0
        self._entries: list[Callable[..., Any]] = []  # one for each form; it gives NotImplemented for other types
        self._missing: set[str] = set()
        self._specialised: dict[tuple[int, ...], Kernel] = {}
        KERNELS.setdefault(self.name, self)

    def fixing(self, last: tuple[int, ...]) -> Kernel:
        """This kernel for calls with just this last argument, whose fields the compiler may take as constants."""
        if last not in self._specialised:
            self._specialised[last] = Kernel(self.function, self.holds_gil, list(map(int, last)))
        return self._specialised[last]

    def __call__(self, steps: int, *arguments: Any) -> Any:
        """In the cheaper way, given that the interpreter would take about this many steps."""
        if (result := self._call_loaded(arguments)) is not NotImplemented:
            return result
        self.spent += steps * INTERPRETED_STEP_SECONDS
        if self.spent >= loading_seconds() and self.load(arguments, self.spent >= compiling_seconds()):
            return self.native(*arguments)
        return self.function(*arguments)

    def native(self, *arguments: Any) -> Any:
        """As machine code, whatever that costs."""
        if (result := self._call_loaded(arguments)) is NotImplemented:
            entry = self.load(arguments)
            assert entry
            result = entry(*arguments)
            assert result is not NotImplemented, f"{self.name} refused the types that it was compiled for"
        return result

    def _call_loaded(self, arguments: tuple[Any, ...]) -> Any:
        for entry in self._entries:
            if (result := entry(*arguments)) is not NotImplemented:
                return result
        return NotImplemented

    def repays(self, seconds: float) -> bool:
        """Whether to use machine code, for work that would take this long without."""
        if seconds < loading_seconds():
            return False
        return self.name in _linked or seconds >= compiling_seconds() or cache.has_any(self.name)

    def load(self, arguments: tuple[Any, ...], may_compile: bool = True) -> Callable[..., Any] | None:
        """The entry point for arguments of these types. None if it is not stored and may not be compiled."""
        form = Form(self.name, self.fixed, list(map(type_of, arguments)))
        if (key := form.text) in _loaded or (key in self._missing and not may_compile):
            return _loaded.get(key)
        with _lock:
            if key not in _loaded:
                if not (entry := _entry_for(form, may_compile)):
                    self._missing.add(key)
                    return None
                self._entries = [*self._entries, entry]
                _loaded[key] = entry
                _linked.add(self.name)
        return _loaded[key]


def _entry_for(form: Form, may_compile: bool) -> Callable[..., Any] | None:
    for stored in (form, form.general):
        if code := cache.read(stored):
            return linked(cache.name_of(stored), code)
    if not may_compile:
        return None
    cache.write(form, code := code_of(form))
    return linked(cache.name_of(form), code)


def code_of(form: Form) -> bytes:
    """Compile a form of a kernel whose module has been imported."""
    kernel = KERNELS[form.kernel]
    return compiled(kernel.function, form, cache.name_of(form), kernel.holds_gil)
