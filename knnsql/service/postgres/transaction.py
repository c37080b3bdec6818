"""A connection's transaction, with PostgreSQL's rules on top of the pool's."""

from pygwire.constants import TransactionStatus

from knnsql.service.calls import Channel
from knnsql.service.pool import CursorPool
from knnsql.service.postgres.errors import SqlError, unsupported


class Transaction:
    """BEGIN opens a block. Outside one, statements that come together share an implicit transaction."""

    def __init__(self, pool: CursorPool, channel: Channel) -> None:
        self._pool, self._channel = pool, channel
        self.id = b""  # empty while each statement commits by itself
        self.is_block = self.is_read_only = self.is_read_only_by_default = False

    @property
    def status(self) -> TransactionStatus:
        if not self.is_block:
            return TransactionStatus.IDLE
        return TransactionStatus.IN_TRANSACTION if self.id else TransactionStatus.ERROR_TRANSACTION

    def check(self) -> None:
        if self.status == TransactionStatus.ERROR_TRANSACTION:
            raise SqlError("25P02", "A statement of this transaction failed. Roll it back, and start again.")

    def begin(self, is_block: bool = False) -> None:
        self.id, self.is_block = self.id or self._pool.begin(), self.is_block or is_block

    def set_modes(self, modes: tuple[str, ...], by_default: bool = False) -> None:
        if "serializable" in modes:
            raise unsupported("DuckDB's transactions are not serializable. Ask for REPEATABLE READ, which they are.")
        if "only" in modes or "write" in modes:
            self.is_read_only = "only" in modes
            self.is_read_only_by_default = self.is_read_only if by_default else self.is_read_only_by_default

    def end(self, commit: bool) -> bool:
        """Returns whether it committed, which one that has failed does not."""
        commit &= self.status != TransactionStatus.ERROR_TRANSACTION
        self.is_block, self.is_read_only = False, self.is_read_only_by_default
        self._finish(commit)
        return commit

    def fail(self) -> None:
        """Roll back at once. A block stays open, and refuses statements until the client ends it."""
        self._finish(commit=False)

    def _finish(self, commit: bool) -> None:
        ending, self.id = self.id, b""
        if ending:
            self._pool.end(self._channel, ending, commit)
