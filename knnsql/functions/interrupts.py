"""Ctrl-C for work that DuckDB runs on one of its own threads.

Python raises KeyboardInterrupt only in the main thread, and DuckDB then waits for its other threads to return. So while
a statement of the main thread may be at work, Python's default handler is replaced by one that stops that work first.
A program's own handler is left alone; it can call `knnsql.api.interrupt`.
"""

import signal
import threading
import weakref
from contextlib import suppress
from typing import Any

import duckdb

from knnsql.functions.session import Session

_watched: weakref.WeakSet[Session] = weakref.WeakSet()


def _on_ctrl_c(*arguments: Any) -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    while _watched:
        with suppress(duckdb.ConnectionException):
            _watched.pop().interrupt()
    signal.default_int_handler(*arguments)


def watch(session: Session, may_work_long: bool) -> None:
    """Call it as each statement is bound, on the thread that runs that statement."""
    is_main = threading.current_thread() is threading.main_thread()
    if is_main and may_work_long:
        _watched.add(session)
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, _on_ctrl_c)
    elif not is_main:
        _watched.discard(session)
