"""The timing loops that the benchmarks share."""

import importlib.metadata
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


def timed(function, *arguments):
    """The seconds that one call takes, and its result."""
    # Some peers' threads spin for a while after their work, which would be charged to the next runner.
    time.sleep(0.2)
    began = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - began, result


def versions(*packages):
    return ", ".join(f"{package} {importlib.metadata.version(package)}" for package in packages)
