"""The pool of cursors, the transactions that hold some of them, and the watchdog that enforces the time limits."""

import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import duckdb
from duckdb import DuckDBPyConnection

from knnsql import api
from knnsql.errors import Error
from knnsql.service.calls import Call, Channel, Lease, cancelled
from knnsql.service.config import ServerConfig
from knnsql.service.log import log, log_call
from knnsql.service.status import StatusError

IDLE_CURSORS = 64
UNUSED_TRANSACTIONS = 100_000
WATCH_SECONDS = 0.05
GRACE_SECONDS = 1


class CursorPool:
    """Lends each call a cursor that has the knn functions, and stops a call that is cancelled or runs too long."""

    def __init__(self, con: DuckDBPyConnection, config: ServerConfig) -> None:
        self._con, self._config = con, config
        self._idle: list[DuckDBPyConnection] = []
        self._running: set[Call] = set()
        self._transactions: dict[bytes, Lease] = {}
        # Drivers begin a transaction as they connect and after each commit. Until its first statement it is only an id.
        self._unused: dict[bytes, None] = {}
        self._lock = threading.RLock()
        self._closing = False
        self._writes = 0
        # Every write is the server's own, so a model need not hash a table to know that it has not changed.
        api.session_of(con).database.writes = self._finished_writes
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    @contextmanager
    def call(
        self, channel: Channel, what: str, transaction_id: bytes = b"", *, ends: bool = False, quiet: bool = False
    ) -> Iterator[Call]:
        """Run one request and log it, or if `quiet` only a failure or write. `ends` ends its transaction."""
        is_transaction = bool(transaction_id) and self._config.write  # A read-only database never changes.
        lease = self._transaction(transaction_id) if is_transaction else Lease(self._cursor(), False)
        call, failure, is_last = Call(lease, channel, self._config), None, not is_transaction
        with self._lock:
            self._running.add(call)
        try:
            call.acquire()
            api.session_of(call.cursor).notices = call.notices
            with self._lock:
                if is_transaction and transaction_id not in self._transactions:
                    raise self._ended()
                if ends:
                    is_last = bool(self._transactions.pop(transaction_id))
            if lease.failed and not ends:
                raise StatusError("ABORTED", "A statement of this transaction failed. Roll it back, and start again.")
            yield call
        except GeneratorExit:
            lease.reusable, failure = False, call.stopped or cancelled()
            raise
        except Exception as error:
            failure = call.failure(error, what)
            raise failure from None
        finally:
            with self._lock:
                self._writes += call.writes
                self._running.remove(call)
                lease.owner = None if lease.owner is call else lease.owner
                lease.last_used, lease.reusable = time.monotonic(), lease.reusable and not call.stopped
            call.release()
            if is_last:
                self._give_back(lease)
            if failure or call.writes or not quiet:
                log_call(call, what, failure)

    def begin(self) -> bytes:
        """Returns the new transaction's id."""
        transaction_id = secrets.token_hex(16).encode()
        with self._lock:
            self._unused[transaction_id] = None
            if len(self._unused) > UNUSED_TRANSACTIONS:
                del self._unused[next(iter(self._unused))]
        return transaction_id

    def is_open(self, transaction_id: bytes) -> bool:
        with self._lock:
            return transaction_id in self._transactions or transaction_id in self._unused

    def end(self, channel: Channel, transaction_id: bytes, commit: bool) -> None:
        """Commit or roll back. A failed commit rolls back, and rolling back an ended transaction is no error."""
        with self._lock:
            if self._unused.pop(transaction_id, True) is None or not self._config.write:
                return
        try:
            with self.call(channel, "COMMIT" if commit else "ROLLBACK", transaction_id, ends=True) as call:
                call.writes = True
                failed, call.lease.failed = call.lease.failed, True
                if commit and failed:
                    raise StatusError("ABORTED", "A statement of this transaction failed, so it was rolled back.")
                # On its own, COMMIT would roll back an aborted transaction without an error.
                call.cursor.execute("SELECT 1; COMMIT" if commit else "ROLLBACK")
                call.lease.failed = False
        except StatusError as error:
            if commit or error.code != "NOT_FOUND":
                raise

    def close(self, seconds: float) -> bool:
        """Stop every call and close the cursors. Returns whether all calls had ended in time."""
        self._closing = True
        deadline = time.monotonic() + seconds
        while self._running and time.monotonic() < deadline:
            time.sleep(WATCH_SECONDS)
        with self._lock:
            if not self._running:
                for cursor in self._idle + [lease.cursor for lease in self._transactions.values()]:
                    cursor.close()
            return not self._running

    def _finished_writes(self) -> int | None:
        """How many calls have written, or None while one may be writing. A call is counted before it is removed."""
        return None if any(call.writes for call in self._running.copy()) else self._writes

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

    def _give_back(self, lease: Lease) -> None:
        with self._lock:
            if lease.reusable and not lease.failed and not self._closing and len(self._idle) < IDLE_CURSORS:
                api.session_of(lease.cursor).release()  # An idle cursor should not keep an old version of a model.
                self._idle.append(lease.cursor)
                return
        lease.cursor.close()

    def _transaction(self, transaction_id: bytes) -> Lease:
        lease = Lease(self._cursor(), True) if transaction_id in self._unused else None
        with self._lock:
            if lease and transaction_id in self._unused and len(self._transactions) < self._config.max_transactions:
                del self._unused[transaction_id]
                lease.cursor.begin()
                self._transactions[transaction_id] = lease
            elif lease:
                self._give_back(lease)
            if lease := self._transactions.get(transaction_id):
                lease.last_used = time.monotonic()
                return lease
            if transaction_id not in self._unused:
                raise self._ended()
        raise StatusError(
            "RESOURCE_EXHAUSTED",
            f"The server's --max-transactions of {self._config.max_transactions} are all open. "
            "Try again later, or connect with autocommit on.",
        )

    def _ended(self) -> StatusError:
        return StatusError(
            "NOT_FOUND",
            "The transaction has ended. One that is idle for the server's --transaction-timeout of "
            f"{self._config.transaction_timeout:g} seconds is rolled back. Roll back, and start again.",
        )

    def _watch(self) -> None:
        while not self._closing or self._running:
            time.sleep(WATCH_SECONDS)
            with self._lock:
                now, busy = time.monotonic(), {call.lease for call in self._running}
                for call in self._running:
                    self._stop_if_due(call, now)
                for transaction_id, lease in list(self._transactions.items()):
                    if lease not in busy and 0 < self._config.transaction_timeout < now - lease.last_used:
                        self._transactions.pop(transaction_id).cursor.close()
                        log.warning("A transaction was idle past --transaction-timeout, and was rolled back.")

    def _stop_if_due(self, call: Call, now: float) -> None:
        if not call.stopped:
            call.stopped_at = now
            if self._closing:
                call.stopped = _stopping()
            elif 0 < self._config.timeout < now - call.began:
                problem = f"The query ran past the server's --timeout of {self._config.timeout:g} seconds."
                call.stopped = StatusError("DEADLINE_EXCEEDED", problem)
            elif not call.channel.is_active():
                call.stopped = cancelled()
            else:
                return
        # A driver cancels a result that it leaves unread. An interrupt would abort the transaction, so in one the call
        # first gets time to end by itself, between two batches.
        is_late = now - call.stopped_at > GRACE_SECONDS
        if call.lease.owner is call and (is_late or self._closing or not call.lease.is_transaction):
            with suppress(duckdb.Error, Error):
                api.interrupt(call.cursor)
        if now - call.stopped_at > 3 * GRACE_SECONDS:
            call.channel.cancel()  # The call is waiting for a client that neither reads nor writes.


def _stopping() -> StatusError:
    return StatusError("UNAVAILABLE", "The server is stopping.")
