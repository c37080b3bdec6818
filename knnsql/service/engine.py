"""The database behind the server: a pool of cursors, and a watch on every running call."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import duckdb
from duckdb import DuckDBPyConnection
from pyarrow import flight

from knnsql import api
from knnsql.errors import Error
from knnsql.service.access import Settings
from knnsql.service.sandbox import for_client, lock_down

IDLE_CURSORS = 64
WATCH_SECONDS = 0.05

log = logging.getLogger("knnsql.service")


@dataclass(eq=False)
class Call:
    """One client request while it has a cursor."""

    cursor: DuckDBPyConnection
    context: Any
    began: float
    rows: int = 0
    logged: bool = True
    reusable: bool = True
    """False once the cursor may hold something that the next client should not inherit."""
    stopped: flight.FlightError | None = None

    def check(self) -> None:
        """Raise if the call should not go on. An interruption alone is lost between two statements."""
        if self.stopped:
            raise self.stopped
        if self.context.is_cancelled():
            raise _cancelled()


def _cancelled() -> flight.FlightError:
    return flight.FlightCancelledError("The client cancelled the request or went away")


class Engine:
    """Lends a registered cursor to each call, and stops a call that is cancelled or runs too long."""

    def __init__(self, con: DuckDBPyConnection, settings: Settings) -> None:
        lock_down(con, settings)
        self.settings = settings
        self._con = con
        self._idle: list[DuckDBPyConnection] = []
        self._running: set[Call] = set()
        self._lock = threading.Lock()
        self._closing = False
        threading.Thread(target=self._watch, name="calls", daemon=True).start()

    @contextmanager
    def call(self, context: Any, what: str) -> Iterator[Call]:
        """Run one request, and log it as one line."""
        call = Call(self._cursor(), context, time.monotonic())
        peer, outcome = context.peer(), "ok"
        with self._lock:
            self._running.add(call)
        try:
            yield call
        except GeneratorExit:
            call.reusable, outcome = False, "cancelled"
            raise
        except Exception as error:
            failure = call.stopped or for_client(error)
            outcome = _OUTCOMES.get(type(failure), "failed")
            raise failure from None
        finally:
            with self._lock:
                self._running.remove(call)
                kept = call.reusable and not call.stopped and not self._closing and len(self._idle) < IDLE_CURSORS
                if kept:
                    api.session_of(call.cursor).release()  # or an idle cursor would keep an old version
                    self._idle.append(call.cursor)
            if not kept:
                call.cursor.close()
            if call.logged or outcome != "ok":
                self._log(peer, outcome, call, what)

    def close(self, patience: float) -> bool:
        """Stop every call and close the cursors. Returns whether all had ended within `patience` seconds."""
        self._closing = True
        deadline = time.monotonic() + patience
        while self._running and time.monotonic() < deadline:
            time.sleep(WATCH_SECONDS)
        with self._lock:
            while self._idle:
                self._idle.pop().close()
            return not self._running

    def _cursor(self) -> DuckDBPyConnection:
        with self._lock:
            if self._closing:
                raise _stopping()
            if self._idle:
                return self._idle.pop()
            cursor = self._con.cursor()
        api.register(cursor)
        api.session_of(cursor).reading = api.session_of(self._con).reading
        return cursor

    def _watch(self) -> None:
        while not self._closing or self._running:
            time.sleep(WATCH_SECONDS)
            # Under the lock, because a call's context is freed as soon as the call ends.
            with self._lock:
                for call in self._running:
                    call.stopped = call.stopped or self._reason_to_stop(call)
                    if call.stopped:
                        with suppress(duckdb.Error, Error):
                            api.interrupt(call.cursor)

    def _reason_to_stop(self, call: Call) -> flight.FlightError | None:
        if self._closing:
            return _stopping()
        if 0 < self.settings.timeout < time.monotonic() - call.began:
            return flight.FlightTimedOutError(
                f"The query ran past the server's --timeout of {self.settings.timeout:g} seconds and was stopped"
            )
        return _cancelled() if call.context.is_cancelled() else None

    def _log(self, peer: str, outcome: str, call: Call, what: str) -> None:
        text = " ".join(what.replace(self.settings.token, "[token]")[:1000].split())[:300]
        stamp = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        log.info(
            "%s %s %s rows=%d seconds=%.3f %s", stamp, peer, outcome, call.rows, time.monotonic() - call.began, text
        )


_OUTCOMES = {
    flight.FlightCancelledError: "cancelled",
    flight.FlightTimedOutError: "timeout",
    flight.FlightUnauthorizedError: "refused",
    flight.FlightUnavailableError: "stopped",
}


def _stopping() -> flight.FlightError:
    return flight.FlightUnavailableError("The server is stopping")
