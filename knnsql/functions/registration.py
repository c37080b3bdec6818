"""Puts the UDFs in a database, once, and the macros in each connection."""

import itertools
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa
from duckdb import DuckDBPyConnection

from knnsql.functions import evaluate, explaining, fit, scalars, tables  # noqa: F401 (importing them adds their UDFs)
from knnsql.functions.session import SHARED_SETTINGS, Database, Session
from knnsql.functions.udfs import UDFS, Udf, template
from knnsql.neighbors.arrays import from_numpy

_lock = threading.Lock()
_numbers = itertools.count()
_sessions: weakref.WeakKeyDictionary[DuckDBPyConnection, weakref.ref[Session]] = weakref.WeakKeyDictionary()
_databases: weakref.WeakValueDictionary[int, Database] = weakref.WeakValueDictionary()
# DuckDB holds a UDF only while the connection that made it is open, but calls it for as long as the database is.
_immortal: list[Callable[..., pa.Array]] = []


def _unlock() -> None:
    global _lock
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock)


def _create(con: DuckDBPyConnection, name: str, udf: Udf) -> None:
    settings: dict[str, Any] = {"type": "arrow", "null_handling": "special", "side_effects": udf.side_effects}
    con.create_function(name, udf.function, None, con.sqltype(udf.returns), **settings)


def _database(con: DuckDBPyConnection) -> Database:
    try:
        number = con.execute("SELECT knn__database(0)").fetchall()[0][0]
    except duckdb.CatalogException:
        number = next(_numbers)
        _immortal.append(lambda *columns: from_numpy(np.full(len(columns[0]), number)))
        for name, udf in {**UDFS, "knn__database": Udf(_immortal[-1], "BIGINT", False)}.items():
            _create(con, name, udf)
    return _databases.setdefault(number, Database())


def _hold(con: DuckDBPyConnection, session: Session) -> None:
    """A connection holds its UDFs until it closes, so one that is never called owns the session."""
    first, second = (con.execute("SELECT txid_current()").fetchall() for _ in range(2))
    if first != second:  # no transaction is open, so one of ours can keep the function out of the catalog
        con.execute("BEGIN")
    _create(con, f"knn__keep_{next(_numbers)}", Udf(lambda *_: session, "BIGINT", True))
    if first != second:
        con.execute("ROLLBACK")


def macros(session: int) -> str:
    settings = ", ".join(f"current_setting('{name}')" for name in SHARED_SETTINGS)
    common = template("connection").substitute(session=session, settings=settings, **fit.fit_parameters())
    return common + evaluate.macros(session) + "".join(map(scalars.macro, scalars.RESULT_TYPES))


def session_of(con: DuckDBPyConnection) -> Session | None:
    reference = _sessions.get(con)
    return reference() if reference else None


def register(con: DuckDBPyConnection) -> Session:
    with _lock:
        if (session := session_of(con)) is None:
            # The side cursor makes the UDFs, so that no ROLLBACK of the caller's takes them from other connections.
            side = con.cursor()
            session = Session(side, _database(side))
            _hold(con, session)
            _sessions[con] = weakref.ref(session)
    con.execute(macros(session.number))
    return session
