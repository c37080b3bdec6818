"""A running request, and the cursor that it runs on."""

import threading
import time
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

import pyarrow as pa
from duckdb import DuckDBPyConnection

from knnsql.notices import Notices
from knnsql.service.config import ServerConfig
from knnsql.service.status import StatusError, status_of

BUFFER_BYTES = 64 * 2**20
"""The most memory for one result that is not streamed."""
REQUEST_BYTES = 2 * 2**20
"""A statement with its parameters. In Flight it travels back in tickets, which must fit in a client's 4 MiB."""


class Channel(Protocol):
    """What a protocol gives of a request's way to its client: who that is, whether it still waits, and a hang-up."""

    def peer(self) -> str: ...
    def is_active(self) -> bool: ...
    def cancel(self) -> object: ...


@dataclass(eq=False)
class Lease:
    """A cursor that is lent to one request, or to all the requests of a transaction in turn."""

    cursor: DuckDBPyConnection
    is_transaction: bool
    lock: threading.Lock = field(default_factory=threading.Lock)
    owner: Call | None = None
    last_used: float = field(default_factory=time.monotonic)
    reusable: bool = True
    """False once the cursor may hold state that the next client should not inherit."""
    failed: bool = False
    """Whether a write stopped partway, so that the transaction must not commit."""


class Call:
    """One request. The pool's watchdog sets `stopped` when it should end."""

    def __init__(self, lease: Lease, channel: Channel, config: ServerConfig) -> None:
        self.lease, self.cursor, self.config = lease, lease.cursor, config
        self.channel, self.peer = channel, channel.peer()
        self.began = self.stopped_at = time.monotonic()
        self.stopped: StatusError | None = None
        self.notices = Notices()
        self.rows = 0
        self.writes = False
        self._locked = False
        self._fetching = threading.Lock()
        self._reader: pa.RecordBatchReader | None = None
        self._unread: Iterator[pa.RecordBatch] | None = None

    def check(self) -> None:
        """Raise if the call should end. DuckDB forgets an interrupt that comes between two statements."""
        if self.stopped:
            raise self.stopped
        if not self.channel.is_active():
            raise cancelled()

    def failure(self, error: Exception, statement: str = "") -> StatusError:
        """What to report for an error, which may be only the consequence of an interrupt or a lost client."""
        return self.stopped or (status_of(error, statement) if self.channel.is_active() else cancelled())

    def acquire(self) -> None:
        """Wait for the cursor. A new statement would close the result that it is streaming, so that is buffered."""
        while not self.lease.lock.acquire(timeout=0.05):
            self.check()
        self._locked = True
        previous, self.lease.owner = self.lease.owner, self
        if previous:
            previous._buffer()

    def release(self) -> None:
        if self._locked:
            self._locked = False
            self.lease.lock.release()

    @contextmanager
    def atomic(self) -> Iterator[None]:
        """Keep all of the block's writes or none. After a failure the pool closes the cursor, which rolls back."""
        self.lease.failed = True
        if not self.lease.is_transaction:
            self.cursor.begin()
        yield
        self.check()
        if not self.lease.is_transaction:
            self.cursor.commit()
        self.lease.failed = False

    def stream(self, reader: pa.RecordBatchReader) -> Generator[Any]:
        """A result's schema and then its batches. Meanwhile the transaction's next request may take the cursor."""
        self._reader, self._unread = reader, self._read(reader)
        self.release()
        try:
            yield reader.schema
            while True:
                with self._fetching:
                    batch = next(self._unread, None)
                if batch is None:
                    return self.check()
                self.rows += len(batch)
                yield batch
        finally:
            with self._fetching:
                reader.close()

    def _read(self, reader: pa.RecordBatchReader) -> Generator[pa.RecordBatch]:
        for batch in reader:
            self.check()
            yield batch

    def _buffer(self) -> None:
        with self._fetching:
            try:
                self._unread = iter(buffered(self._unread or (), "Read it before the transaction's next statement."))
            except Exception as error:
                self._unread, self.stopped = iter(()), self.failure(error)
            if self._reader:
                self._reader.close()


def cancelled() -> StatusError:
    return StatusError("CANCELLED", "The client cancelled the request or went away.")


def buffered[Rows: (pa.Table, pa.RecordBatch)](results: Iterable[Rows], advice: str) -> list[Rows]:
    """Arrow tables or batches as a list, within BUFFER_BYTES."""
    kept, size = [], 0
    for result in results:
        kept.append(result)
        size += result.nbytes
        if size > BUFFER_BYTES:
            problem = f"The request ran, but its result is over {BUFFER_BYTES >> 20} MiB and could not be streamed."
            raise StatusError("RESOURCE_EXHAUSTED", f"{problem} {advice}")
    return kept
