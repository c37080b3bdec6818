"""Puts the UDFs in a database, once, and the macros in each connection."""

import itertools
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

import duckdb
from duckdb import DuckDBPyConnection

from knnsql.functions import arguments
from knnsql.functions.binding import struct_of, template
from knnsql.functions.declarations import SCALAR_FUNCTIONS, TABLE_FUNCTIONS, TableFunction
from knnsql.functions.scalars import ScalarFunction
from knnsql.functions.session import SHARED_SETTINGS, Database, Session
from knnsql.functions.udfs import UDFS, Udf
from knnsql.store.quoting import identifier, literal

_lock = threading.Lock()
_numbers = itertools.count()
_sessions: weakref.WeakKeyDictionary[DuckDBPyConnection, weakref.ref[Session]] = weakref.WeakKeyDictionary()
_databases: weakref.WeakValueDictionary[int, Database] = weakref.WeakValueDictionary()
# DuckDB holds a UDF only while the connection that made it is open, but calls it for as long as the database is.
_immortal: list[Callable[..., int]] = []


def _unlock() -> None:
    global _lock
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock)


def _create(con: DuckDBPyConnection, name: str, udf: Udf) -> None:
    settings: dict[str, Any] = {"type": "arrow" if udf.takes_arrow else "native", "null_handling": "special"}
    con.create_function(
        f"knn__{name}", udf.function, None, con.sqltype(udf.returns), side_effects=udf.side_effects, **settings
    )


def _database(side: DuckDBPyConnection) -> Database:
    try:
        number = side.execute("SELECT knn__database(0)").fetchall()[0][0]
    except duckdb.CatalogException:
        number = next(_numbers)
        _immortal.append(lambda *_: number)
        Database.start_clock(side)
        for name, udf in {**UDFS, "database": Udf(_immortal[-1], "BIGINT")}.items():
            _create(side, name, udf)
    return _databases.setdefault(number, Database())


def _hold(con: DuckDBPyConnection, session: Session) -> None:
    """A connection holds its UDFs until it closes, so one that is never called owns the session."""
    first, second = (con.execute("SELECT current_transaction_id()").fetchall()[0][0] for _ in range(2))
    if first == second:
        session.registered_in = first
    else:  # no transaction is open, so one of ours can keep the function out of the catalog
        con.execute("BEGIN")
    _create(con, f"keep_{next(_numbers)}", Udf(lambda *_: session, "BIGINT", side_effects=True))
    if first != second:
        con.execute("ROLLBACK")


def _table_macro(name: str, function: TableFunction) -> str:
    values = {parameter: identifier(parameter) for parameter in function.required + function.optional}
    if "missing_values" in values:  # a list of numbers and text is an error, which TRY makes a NULL of a list's type
        values |= {"missing_values": "TRY(missing_values)", "missing_values_type": "typeof(missing_values)"}
    parameters = [*map(identifier, function.required), *(f"{identifier(one)} := NULL" for one in function.optional)]
    return template("table").substitute(function=name, parameters=", ".join(parameters), given=struct_of(values))


def _scalar_macro(name: str, function: ScalarFunction, session: int) -> str:
    later = [f"f{i + 1}" for i in range(1, arguments.MOST)]
    return template("scalar").substitute(
        function=name,
        returns=function.returns,
        session=session,
        field=f"[knn__map_key({session}, txid_current(), model)]" if function.returns == "probabilities" else "",
        absent=f"NULL::{arguments.ABSENT}",
        separator=literal(arguments.SEPARATOR),
        later_parameters=", ".join(f"{name} := NULL::{arguments.ABSENT}" for name in [*later, "k"]),
        later_names=", ".join(f"alias({name})" for name in later),
        arguments=", ".join(f"{name} := {name}" for name in ["f1", *later, "k"]),
    )


def macros(session: int) -> str:
    settings = ", ".join(f"current_setting('{name}')" for name in SHARED_SETTINGS)
    return "".join(
        [
            template("connection").substitute(session=session, settings=settings),
            *itertools.starmap(_table_macro, TABLE_FUNCTIONS.items()),
            *(_scalar_macro(name, function, session) for name, function in SCALAR_FUNCTIONS.items()),
        ]
    )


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
    con.execute(macros(session.handle))
    return session
