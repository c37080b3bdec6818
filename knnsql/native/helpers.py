"""What kernels call, written so that the interpreter can run it too. The compiler gives each its native form."""

from collections.abc import Callable
from typing import Any

import numpy as np

# Helpers that the compiler has yet to register with numba.
pending: list[Callable[..., Any]] = []


def helper[Function: Callable[..., Any]](function: Function) -> Function:
    """Mark a plain function that kernels call. It is compiled into each of them."""
    pending.append(function)
    return function


def prefetch(array: Any, at: int) -> None:
    """In compiled code, ask for the cache line of flat element `at`, which need not exist."""


def fetch_add(counters: np.ndarray, at: int, amount: int) -> int:
    """Add to an int64 and return what it was.

    In compiled code that is atomic, and what a thread wrote before it, the next one to add sees.
    """
    counters[at] += amount
    return int(counters[at]) - amount


def smaller(x: Any, y: Any) -> Any:
    """Of numbers or arrays with no NaN. Compiled, it is one instruction, where np.minimum is three."""
    return np.minimum(x, y)


def larger(x: Any, y: Any) -> Any:
    return np.maximum(x, y)
