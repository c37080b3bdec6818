"""Warnings about what knnsql leaves out, fills in or cannot match. They go to the logger `knnsql`."""

import logging
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

log = logging.getLogger("knnsql")


class Notices:
    """The warnings of one statement or job. Each is logged once, however often it comes up."""

    def __init__(self) -> None:
        self._by_topic: dict[Hashable, str] = {}

    @property
    def messages(self) -> list[str]:
        return list(self._by_topic.values())

    def add(self, message: str, topic: Hashable = None) -> None:
        topic = message if topic is None else topic
        if topic not in self._by_topic and self._by_topic.setdefault(topic, message) is message:
            log.warning("%s", message)

    @contextmanager
    def collecting(self) -> Iterator[Notices]:
        """Within the block, this thread's warnings come here. Another thread must enter a block of its own."""
        with _current.set(self):
            yield self

    def during[Result](self, function: Callable[..., Result], *arguments: object) -> Result:
        """Call a function while collecting. It is cheap enough for every batch of rows."""
        with _current.set(self):
            return function(*arguments)


_current: ContextVar[Notices | None] = ContextVar("notices", default=None)


def current_notices() -> Notices | None:
    return _current.get()


def warn(message: str, topic: Hashable = None) -> None:
    """Give the column, the count and the way out. Of messages with one `topic`, a statement logs only the first."""
    (_current.get() or Notices()).add(message, topic)
