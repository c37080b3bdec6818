"""The SQLAlchemy dialect behind knnsql:// URLs: duckdb-sqlalchemy's, with the knn functions in each connection.

SQLAlchemy runs every statement in a transaction, but knn_fit, knn_use and knn_drop commit at once, and will not replace
or drop a model inside one. So a transaction that has only read is ended before such a call, and begun again after it.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import duckdb
from duckdb import DuckDBPyConnection
lazy import duckdb_sqlalchemy
lazy from sqlalchemy import event
lazy from sqlalchemy.engine import Engine, ExceptionContext

from knnsql import api
from knnsql.errors import require, words_of
from knnsql.store import statements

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

    @contextlib.contextmanager
    def running(self, sql: str) -> Iterator[None]:
        script = []
        if self.has_only_read:
            with contextlib.suppress(duckdb.ParserException):  # the base dialect takes some statements of its own
                script = self._con.extract_statements(sql)
        if not statements.changes_only_models(script):
            self.has_only_read = bool(script) and statements.is_plain_query(script)
            yield
            return
        self.commit()
        try:
            yield
        finally:
            self.begin()


class Cursor(duckdb_sqlalchemy.CursorWrapper):
    def execute(self, statement: str, parameters: Any = None, context: Any = None) -> None:
        with self.connection.running(statement):
            super().execute(statement, parameters, context)

    def executemany(self, statement: str, parameters: Any = None, context: Any = None) -> None:
        with self.connection.running(statement):
            super().executemany(statement, parameters, context)


class Dialect(duckdb_sqlalchemy.Dialect):
    """Its name stays "duckdb", by which pandas, JupySQL and Alembic know how to write SQL for it."""

    driver = "knnsql"
    supports_statement_cache = True

    def connect(
        self, database: str, url_config: dict[str, Any], read_only: bool = False, config: dict[str, Any] | None = None
    ) -> Connection:
        # The base dialect would add a setting of its own, and DuckDB would then refuse knnsql.connect on the same file.
        con = duckdb.connect(api.database_path(database), read_only, (config or {}) | url_config)
        api.register(con)  # before any BEGIN, or a ROLLBACK would remove the functions
        return Connection(con)

    @classmethod
    def engine_created(cls, engine: Engine) -> None:
        event.listen(engine, "handle_error", _reword)


def _reword(context: ExceptionContext) -> None:
    """Give an error knnsql's own words. It keeps its class, so code that catches SQLAlchemy's errors still does."""
    cause, error = context.original_exception, context.sqlalchemy_exception
    if error and isinstance(cause, duckdb.Error) and (words := words_of(cause)) != str(cause):
        cause.args = error.args = (words,)
