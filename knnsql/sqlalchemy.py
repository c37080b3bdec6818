"""The SQLAlchemy dialect behind knnsql:// URLs: duckdb-sqlalchemy's, with the knn functions in each connection.

SQLAlchemy runs every statement in a transaction, but knn_fit, knn_use and knn_drop commit at once, and will not replace
or drop a model inside one. So a transaction that has only read is ended before such a call, and begun again after it.
"""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import duckdb
from duckdb import DuckDBPyConnection
lazy import duckdb_sqlalchemy
lazy from sqlalchemy import event
lazy from sqlalchemy.engine import URL, Engine, ExceptionContext
lazy from sqlalchemy.pool import Pool, SingletonThreadPool

from knnsql import api
from knnsql.errors import require, words_of
from knnsql.functions.session import CLOCK
from knnsql.store import statements
from knnsql.store.quoting import sql

require("duckdb_sqlalchemy", "sqlalchemy")


class Connection(duckdb_sqlalchemy.ConnectionWrapper):
    """A DBAPI connection that knows whether its transaction has anything to roll back."""

    def __init__(self, con: DuckDBPyConnection) -> None:
        super().__init__(con)
        self._con = con
        self.has_only_read = False  # true only inside a transaction that SQLAlchemy began

    def cursor(self) -> Cursor:
        return Cursor(self._con, self)

    def begin(self) -> None:
        super().begin()
        self.has_only_read = not self.autocommit

    def commit(self) -> None:
        self.has_only_read = False
        super().commit()

    def rollback(self) -> None:
        self.has_only_read = False
        super().rollback()

    def __getattr__(self, name: str) -> Any:
        self.has_only_read = False  # one of DuckDB's own methods, which may write
        return super().__getattr__(name)

    def _end_reading(self) -> None:
        """Commit, if DuckDB agrees that nothing was written: a relation from an earlier transaction writes unseen."""
        try:
            # This changes nothing, but counts as a write, and a transaction may write to only one database.
            self.execute(sql(t"CREATE MACRO IF NOT EXISTS {CLOCK} AS 0"))
        except duckdb.TransactionException as error:
            raise duckdb.TransactionException(
                "This transaction has written, and a change to a model would commit that. Roll back, and next time "
                "COMMIT first."
            ) from error
        self.commit()

    @contextlib.contextmanager
    def running(self, text: str) -> Iterator[None]:
        script = []
        if self.has_only_read:
            with contextlib.suppress(duckdb.ParserException):  # the base dialect takes some statements of its own
                script = self._con.extract_statements(text)
        if not statements.changes_only_models(script):
            self.has_only_read = bool(script) and statements.is_plain_query(script)
            yield
            return
        self._end_reading()
        try:
            yield
        finally:
            self.begin()


class Cursor(duckdb_sqlalchemy.CursorWrapper):
    def __getattr__(self, name: str) -> Any:
        found = super().__getattr__(name)
        if not name.startswith("fetch"):
            self.connection.has_only_read = False  # one of DuckDB's own methods, which may write
        return found

    def close(self) -> None:
        """DuckDB refuses a bulk insert while a result is partly read, as scalar() leaves one. A statement ends it."""
        pending = self.connection._pending_cursor
        super().close()
        if pending and pending() is self:
            self._clear_result()

    def execute(self, statement: str, parameters: Any = None, context: Any = None) -> None:
        with self.connection.running(statement):
            super().execute(statement, parameters, context)

    def executemany(self, statement: str, parameters: Any = None, context: Any = None) -> None:
        with self.connection.running(statement):
            super().executemany(statement, parameters, context)


class PerThreadPool(SingletonThreadPool):
    """A connection for each thread, until the thread ends. The base class closes some past five, even in use."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._all_conns = weakref.WeakSet()  # type: ignore[assignment]

    def _do_get(self) -> Any:
        self._conn.owned = super()._do_get()  # `_conn` is local to the thread
        return self._conn.owned

    def _cleanup(self) -> None:
        pass


class Dialect(duckdb_sqlalchemy.Dialect):
    """Its name stays "duckdb", by which pandas, JupySQL and Alembic know how to write SQL for it."""

    driver = "knnsql"
    supports_statement_cache = True

    def connect(
        self,
        database: str,
        url_config: dict[str, Any],
        read_only: bool = False,
        config: dict[str, Any] | None = None,
        preload_extensions: Sequence[str] = (),
        register_filesystems: Sequence[Any] = (),
    ) -> Connection:
        # The base dialect would add a setting of its own, and DuckDB would then refuse knnsql.connect on the same file.
        con = duckdb.connect(api.database_path(database), read_only, (config or {}) | url_config)
        try:
            for extension in preload_extensions:
                con.load_extension(extension)
            for filesystem in register_filesystems:
                con.register_filesystem(filesystem)
            api.register(con)  # before any BEGIN, or a ROLLBACK would remove the functions
        except BaseException:
            con.close()  # or the traceback would hold the file's lock
            raise
        return Connection(con)

    @classmethod
    def get_pool_class(cls, url: URL) -> type[Pool]:
        chosen = super().get_pool_class(url)
        return PerThreadPool if chosen is SingletonThreadPool else chosen

    @classmethod
    def engine_created(cls, engine: Engine) -> None:
        event.listen(engine, "handle_error", _reword)


def _reword(context: ExceptionContext) -> None:
    """Give an error knnsql's own words. It keeps its class, so code that catches SQLAlchemy's errors still does."""
    cause, error = context.original_exception, context.sqlalchemy_exception
    if error and isinstance(cause, duckdb.Error) and (words := words_of(cause)) != str(cause):
        cause.args = error.args = (words,)
