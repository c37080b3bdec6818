"""Warnings about what knnsql leaves out, fills in or cannot match. They go to the logger `knnsql`."""

import logging
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace

from knnsql.errors import counted, listed

log = logging.getLogger("knnsql")

_MOST_COLUMNS = 8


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


def by_column(counts: Counter[str]) -> str:
    """Columns with their counts, the largest first."""
    named = [f"{name!r} ({count:,})" for name, count in (+counts).most_common()]
    more = f" and {len(named) - _MOST_COLUMNS:,} more" if len(named) > _MOST_COLUMNS else ""
    return ", ".join(named[:_MOST_COLUMNS]) + more


@dataclass(frozen=True)
class RowWarning:
    """A warning about some rows of one batch, or of several: "`fact` in 3 rows, in `columns`. `advice`"."""

    fact: str
    rows: int
    advice: str
    columns: Counter[str] = field(default_factory=Counter)

    def worded(self, is_total: bool) -> str:
        rows = counted(self.rows, "row")
        if is_total:
            columns = f", in {by_column(self.columns)}" if self.columns else ""
            return f"{self.fact} in {rows}{columns}. {self.advice}"
        columns = f", as in {listed(+self.columns, _MOST_COLUMNS)}" if self.columns else ""
        return f"{self.fact} in at least {rows}{columns}. {self.advice}"


@dataclass
class RowWarnings:
    """Warnings about rows, held back by a job that adds up its batches and then gives the totals."""

    by_topic: dict[Hashable, RowWarning] = field(default_factory=dict)

    def __add__(self, other: RowWarnings) -> RowWarnings:
        total = RowWarnings(dict(self.by_topic))
        for topic, warning in other.by_topic.items():
            total.add(warning, topic)
        return total

    def add(self, warning: RowWarning, topic: Hashable) -> None:
        if first := self.by_topic.get(topic):
            warning = replace(first, rows=first.rows + warning.rows, columns=first.columns + warning.columns)
        self.by_topic[topic] = warning

    @contextmanager
    def collecting(self) -> Iterator[RowWarnings]:
        with _held_back.set(self):
            yield self

    def warn(self) -> None:
        for warning in self.by_topic.values():
            warn(warning.worded(is_total=True))


_held_back: ContextVar[RowWarnings | None] = ContextVar("row_warnings", default=None)


def warn_of_rows(warning: RowWarning, topic: Hashable) -> None:
    """DuckDB does not say when a statement's last batch has come, so there the first one's count is a lower bound."""
    if held := _held_back.get():
        held.add(warning, topic)
    else:
        warn(warning.worded(is_total=False), topic)
