"""The Python interface."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import duckdb
import pyarrow as pa
from duckdb import DuckDBPyConnection

from knnsql.errors import Error, words_of
from knnsql.functions import fit as fit_function
from knnsql.functions import registration
from knnsql.functions.session import Session
from knnsql.functions.snapshot import snapshot_of
from knnsql.functions.statement import Statement
from knnsql.model.model import Model
from knnsql.names import find
from knnsql.notices import current_notices
from knnsql.options import FORMAT_1_METRICS
from knnsql.search.space import MetricFunction
from knnsql.store import files, frames, sources
from knnsql.store.files import ReadOptions


@contextlib.contextmanager
def _our_errors() -> Iterator[None]:
    try:
        yield
    except duckdb.InterruptException:
        raise
    except duckdb.Error as error:
        raise Error(words_of(error)) from error


def database_path(database: str | os.PathLike[str] | None) -> str:
    path = ":memory:" if database is None else os.fspath(database)
    # Or DuckDB would open a CSV or Parquet file as a database in memory, and lose what is written to it.
    return f"duckdb:{path}" if files.has_data_extension(path) else path


def connect(database: str | os.PathLike[str] | None = None, read_only: bool = False) -> DuckDBPyConnection:
    """A plain DuckDB connection with the knn functions in it. With no path, the database is in memory."""
    with _our_errors():
        con = duckdb.connect(database_path(database), read_only=read_only)
    register(con)
    return con


def register(con: DuckDBPyConnection) -> None:
    """Add the knn functions to a connection or cursor of your own. It is safe to repeat."""
    with _our_errors():
        registration.register(con)


def session_of(con: DuckDBPyConnection) -> Session:
    with _our_errors():
        return registration.session_of(con) or registration.register(con)


@contextlib.contextmanager
def statement_of(con: DuckDBPyConnection) -> Iterator[Statement]:
    """What a knn function has to work with, for work that Python does itself. An error leaves a transaction open."""
    session = session_of(con)
    with _our_errors():
        con.execute("SELECT knn__statement()").fetchall()
        if not session.statement.context.has_clock:  # then only a second statement shows an open transaction
            con.execute("SELECT knn__statement()").fetchall()
        statement: Statement = session.statement
        statement.is_run_by_python, statement.notices = True, current_notices() or statement.notices
        try:
            with statement.notices.collecting():
                yield statement
        finally:
            statement.release()


def register_metric(con: DuckDBPyConnection, name: str, function: MetricFunction) -> None:
    """Name a function from two matrices, (m, d) and (n, d), to (m, n) distances, for this database's connections."""
    if not isinstance(name, str) or not name or name.lower() in FORMAT_1_METRICS:
        raise Error(f"A metric cannot be called {name!r}. Choose a name other than {', '.join(FORMAT_1_METRICS)}.")
    if not callable(function):
        raise Error(f"The metric {name!r} is {function!r}, but it must be a function of two matrices.")
    metrics = session_of(con).database.metrics
    metrics[find(name, metrics) or name] = function


def fit(
    con: DuckDBPyConnection,
    name: str,
    source: Any,
    *,
    replace: bool = False,
    reading: ReadOptions | dict[str, object] | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Store a model, and return what was found.

    The source is the name of a table or view, which the model then follows, or a path, a SELECT, or a pandas, Polars
    or Arrow table, which is copied. The options are those of knn_fit.
    """
    with statement_of(con) as statement:
        if not isinstance(source, os.PathLike):
            source = sources.check_text(source) if isinstance(source, str) else frames.readable(source)
        try:
            return statement.ask(con, fit_function.plan(statement, name, source, options, replace, reading))
        except duckdb.CatalogException as error:
            cause = str(error).split("\n\n")[0]
            raise Error(f"{cause}\nFor a folder write '{source}/'; for a data frame, pass it.") from None


def snapshot(con: DuckDBPyConnection, model: str | None = None) -> Model:
    """A model as this connection sees it now. It needs the database no more."""
    with statement_of(con) as statement:
        return statement.ask(con, snapshot_of(statement, model).loading())


def models(con: DuckDBPyConnection) -> pa.Table:
    """A row for each stored model."""
    with statement_of(con) as statement, statement.lock:
        return statement.side.sql(statement.catalog().listing()).to_arrow_table()


def interrupt(con: DuckDBPyConnection) -> None:
    """From another thread, stop the connection's statement and any search that it has under way."""
    with contextlib.suppress(duckdb.ConnectionException):
        con.interrupt()
        if session := registration.session_of(con):
            session.interrupt()
