"""The Python interface."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import duckdb
import pyarrow as pa
from duckdb import DuckDBPyConnection

from knnsql.errors import Error, words_of
from knnsql.functions import fit as fit_functions
from knnsql.functions import registration
from knnsql.functions.session import Session
from knnsql.functions.udfs import template
from knnsql.model.model import Model
from knnsql.options import METRICS
from knnsql.names import find
from knnsql.search.space import Metric
from knnsql.store import files, fitting, sources
from knnsql.store.catalog import Catalog
from knnsql.store.files import ReadOptions


@contextlib.contextmanager
def _our_errors() -> Iterator[None]:
    try:
        yield
    except duckdb.InterruptException:
        raise
    except duckdb.Error as error:
        raise Error(words_of(error)) from error


def connect(database: str | os.PathLike[str] | None = None, read_only: bool = False) -> DuckDBPyConnection:
    """A plain DuckDB connection with the knn functions in it. With no path, the database is in memory."""
    path = ":memory:" if database is None else os.fspath(database)
    if files.has_data_extension(path):
        # Or DuckDB would open a CSV or Parquet file as a database in memory, and lose what is written to it.
        path = f"duckdb:{path}"
    with _our_errors():
        con = duckdb.connect(path, read_only=read_only)
    register(con)
    return con


def register(con: DuckDBPyConnection) -> None:
    """Add the knn functions to a connection or cursor of your own. It is safe to repeat."""
    with _our_errors():
        registration.register(con)


def session_of(con: DuckDBPyConnection) -> Session:
    with _our_errors():
        return registration.session_of(con) or registration.register(con)


def register_metric(con: DuckDBPyConnection, name: str, function: Metric) -> None:
    """Name a function from two matrices, (m, d) and (n, d), to (m, n) distances, for this database's connections."""
    if not isinstance(name, str) or not name or name.lower() in METRICS:
        raise Error(f"A metric cannot be called {name!r}. Choose a name other than {', '.join(METRICS)}.")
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
    reading: ReadOptions | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Store a model, and return what was found.

    The source is the name of a table or view, which the model then follows, or a path, or a pandas, Polars or
    Arrow table, which is copied. The options are those of knn_fit.
    """
    session = session_of(con)
    with _our_errors():
        [(_, database, schemas)] = con.execute(
            "SELECT knn__now(), current_database(), current_schemas(false)"
        ).fetchall()
        request = fitting.Request(database, name, options, replace)
        checked = request.options()
        if not isinstance(source, str | os.PathLike):
            return fit_functions.fit_rows(session, request, _frame(source))
        if isinstance(source, str) and (found := fit_functions.followed(session, request, source, schemas)):
            table, is_view, checksum = found
            return fit_functions.fit(
                session, request, fitting.Followed(table, is_view, con.execute(checksum).fetchall()[0][0])
            )
        if not isinstance(source, str) or files.is_path(source):
            return fit_functions.fit_files(session, request, source, reading or session.reading)
        given = {option: getattr(checked, option) for option, value in options.items() if value is not None}
        try:
            result = con.execute(
                fit_functions.fit_sql(session.number, 0, database, schemas, name, source, given, replace)
            )
        except duckdb.CatalogException as error:
            raise Error(
                f"{str(error).split(chr(10) * 2)[0]}\nFor a folder write '{source}/'; for a data frame, pass it."
            ) from None
        return dict(zip(fitting.FINDINGS, result.fetchall()[0], strict=True))


def _frame(source: Any) -> Any:
    """A table that DuckDB can read more than once."""
    if isinstance(source, duckdb.DuckDBPyRelation):
        return source.to_arrow_table()
    if isinstance(source, pa.RecordBatchReader):
        return source.read_all()
    if not any(hasattr(type(source), mark) for mark in ("columns", "schema")):
        raise Error(
            f"The source is a {type(source).__name__}, but it must be a name, a path, "
            "or a pandas, Polars or Arrow table."
        )
    sources.check_frame(source)
    return source


def snapshot(con: DuckDBPyConnection, model: str | None = None) -> Model:
    """A model as it is now. It needs the database no more."""
    session = session_of(con)
    with _our_errors():
        transaction, database = con.execute("SELECT knn__now(), current_database()").fetchall()[0]
        return session.pin(transaction, database, model).model


def models(con: DuckDBPyConnection) -> pa.Table:
    """A row for each stored model."""
    session = session_of(con)
    with _our_errors(), session.lock:
        catalog = Catalog(session.side, con.execute("SELECT current_database()").fetchall()[0][0])
        rows = catalog.table if catalog.rows else catalog.no_rows()
        return session.side.sql(template("models").substitute(models=rows)).to_arrow_table()


def interrupt(con: DuckDBPyConnection) -> None:
    """From another thread, stop the connection's statement and any search that it has under way."""
    with contextlib.suppress(duckdb.ConnectionException):
        con.interrupt()
        if session := registration.session_of(con):
            session.interrupt()
