"""Ctrl-C and SIGTERM.

Python runs a signal handler only when the main thread is next in Python code, and that thread may be deep inside
DuckDB or waiting for a compiler. So a second thread hears of the signal at once, through the wake-up socket.
"""

import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

GRACE_SECONDS = 1.3

interrupters: list[Callable[[], None]] = []
"""Called from another thread, over and over, once the process is asked to stop."""

_received: list[int] = []
_swallowed = threading.Event()


def asked() -> bool:
    """Whether the process has been asked to stop."""
    return bool(_received)


@contextmanager
def watching(handlers: dict[int, Any], react: Callable[[int], None]) -> Iterator[None]:
    """Within the block, the signals have these handlers, and `react` is called on another thread as each arrives."""

    def listen() -> None:
        with listening:
            while heard := listening.recv(1):
                if heard[0] in handlers:
                    react(heard[0])

    listening, waking = socket.socketpair()
    waking.setblocking(False)
    threading.Thread(target=listen, name="signals", daemon=True).start()
    # A signal that the parent set aside, as a shell does for a background job, stays so.
    handlers = {number: new for number, new in handlers.items() if signal.getsignal(number) != signal.SIG_IGN}
    earlier_socket = signal.set_wakeup_fd(waking.fileno(), warn_on_full_buffer=False)
    earlier = {number: signal.signal(number, new) for number, new in handlers.items()}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
        signal.set_wakeup_fd(earlier_socket, warn_on_full_buffer=False)
        waking.close()


@contextmanager
def ending_on_signals() -> Iterator[None]:
    """On a signal, let the block unwind and tidy up, but end the process within the grace period whatever it does."""
    sys.unraisablehook = _notice_swallowed
    try:
        with watching({signal.SIGINT: _unwind, signal.SIGTERM: _unwind}, _insist):
            yield
    finally:
        if asked():
            _end(_received[0])


def carry_on(number: int, frame: object) -> None:
    """The handler for a signal that is left to the watching thread."""


def _unwind(number: int, frame: object) -> None:
    _received.append(number)
    raise KeyboardInterrupt


def _notice_swallowed(unraisable: sys.UnraisableHookArgs) -> None:
    """A handler may run inside a finalizer or a weak reference's callback, from which no exception gets out."""
    if unraisable.exc_type is KeyboardInterrupt:
        _swallowed.set()
    else:
        sys.__unraisablehook__(unraisable)


def _insist(number: int) -> None:
    _received.append(number)
    deadline = time.monotonic() + GRACE_SECONDS
    # DuckDB forgets an interruption when the next statement starts. The pauses let a tidying statement through.
    while (left := deadline - time.monotonic()) > 0:
        for interrupt in list(interrupters):
            with suppress(Exception):
                interrupt()
        time.sleep(min(left, 0.4))
        if _swallowed.is_set():
            _swallowed.clear()
            signal.raise_signal(number)
    _end(number)


def _end(number: int) -> None:
    """Exit without waiting for other threads, one of which may be compiling."""
    with suppress(OSError):
        os.write(sys.stderr.fileno(), b"Stopped.\n")
    os._exit(128 + number)
