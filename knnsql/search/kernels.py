"""Loops that are written once, and run by the interpreter for small jobs and by numba for large ones.

Loading numba takes about half a second, and the first compilation some seconds, so small jobs never import it.
No kernel allocates: without numba's reference counts, slicing an array is free.
"""

import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any, TypeVar

import numpy as np

Function = TypeVar("Function", bound=Callable[..., Any])

# Seconds of slow work to put up with before turning to numba: when it has yet to be imported, and when it has been.
JIT_THRESHOLD = {"cold": 0.4, "loaded": 0.003}
INTERPRETED_STEP_SECONDS = 2.5e-6

helpers: list[Callable[..., Any]] = []


def jit_threshold() -> float:
    return JIT_THRESHOLD["loaded" if "knnsql.search.compiler" in sys.modules else "cold"]


def preload_jit(steps: int) -> None:
    """Load numba now, if many small calls to come would lead to that anyway."""
    if steps * INTERPRETED_STEP_SECONDS >= jit_threshold():
        import_module("knnsql.search.compiler")


def helper(function: Function) -> Function:
    """Mark a plain function that kernels call."""
    helpers.append(function)
    return function


def prefetch(array: Any, at: int) -> None:
    """In compiled code, ask for the cache line of flat element `at`, which need not exist."""


def smaller(x: Any, y: Any) -> Any:
    """Of numbers or arrays with no NaN. Compiled, it is one instruction, where np.minimum is three."""
    return np.minimum(x, y)


def larger(x: Any, y: Any) -> Any:
    return np.maximum(x, y)


class Kernel:
    """A loop that is interpreted until that has cost more than compiling it would. Both give the same bits."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.compiled: Callable[..., Any] | None = None
        self.spent = 0.0

    def __call__(self, steps: int, *arguments: Any) -> Any:
        if self.compiled is None:
            self.spent += steps * INTERPRETED_STEP_SECONDS
            if self.spent < jit_threshold():
                return self.function(*arguments)
        return self.fast(*arguments)

    def fast(self, *arguments: Any) -> Any:
        if self.compiled is None:
            from knnsql.search.compiler import compiled

            self.compiled = compiled(self.function)
        return self.compiled(*arguments)
