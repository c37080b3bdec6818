"""Running work ahead of the thread that needs its results."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from typing import Any


def prefetch[Item](submit: Callable[[Item], Any], items: Iterable[Item], most: int) -> Generator[Any]:
    """The results of the futures that `submit` gives, in order, with up to `most` of them under way."""
    pending: deque[Any] = deque()
    try:
        for item in items:
            pending.append(submit(item))
            if len(pending) >= most:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()
