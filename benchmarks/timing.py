"""The timing loop that the benchmarks share."""

import time
from collections.abc import Callable
from typing import Any


def timings(work: Callable[[], Any], repeats: int) -> list[float]:
    """The seconds that each of `repeats` calls takes."""
    taken = []
    for _ in range(repeats):
        began = time.perf_counter()
        work()
        taken.append(time.perf_counter() - began)
    return taken
