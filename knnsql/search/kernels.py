"""Loops that are written once, and run by the interpreter for small jobs and by numba for large ones.

Loading numba takes about half a second, and the first compilation some seconds, so small jobs never import it.
No kernel allocates: without numba's reference counts, slicing an array is free.
"""

import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

lazy from knnsql.search.compiler import compiled

# Seconds of interpreted work after which numba takes over: when it has yet to be imported, and when it has been.
JIT_THRESHOLD = {"cold": 0.4, "loaded": 0.003}
INTERPRETED_STEP_SECONDS = 2.5e-6


def is_jit_loaded() -> bool:
    return "knnsql.search.compiler" in sys.modules


def jit_threshold() -> float:
    return JIT_THRESHOLD["loaded" if is_jit_loaded() else "cold"]


def preload_jit(steps: int) -> None:
    """Load numba now, if many small calls to come would lead to that anyway."""
    if steps * INTERPRETED_STEP_SECONDS >= jit_threshold():
        import_module("knnsql.search.compiler")


class Kernel:
    """A loop that is interpreted until that has cost more than compiling it would. Both give the same bits."""

    def __init__(self, function: Callable[..., Any], holds_gil: bool = False) -> None:
        self.function, self.holds_gil = function, holds_gil
        self.compiled: Callable[..., Any] | None = None
        self.spent = 0.0

    def __call__(self, steps: int, *arguments: Any) -> Any:
        if self.compiled is None and not self.pays(steps * INTERPRETED_STEP_SECONDS):
            return self.function(*arguments)
        return self.fast(*arguments)

    def pays(self, seconds: float) -> bool:
        """Whether to use the compiled loop, given that doing without it would now cost this much more."""
        self.spent += seconds
        return self.compiled is not None or self.spent >= jit_threshold()

    def fast(self, *arguments: Any) -> Any:
        if self.compiled is None:
            self.compiled = compiled(self.function, self.holds_gil)
        return self.compiled(*arguments)
