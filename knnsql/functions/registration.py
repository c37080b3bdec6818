"""Puts the UDFs in a database, once, and the macros in each connection."""

import functools
import itertools
import os
import string
import threading
import weakref
from importlib import resources
from typing import Any

from duckdb import DuckDBPyConnection

from knnsql.functions import arguments
from knnsql.functions.declarations import SCALAR_FUNCTIONS, TABLE_FUNCTIONS, TableFunction
from knnsql.functions.scalars import ScalarFunction
from knnsql.functions.session import SETTINGS_SQL, Database, Session
from knnsql.functions.udfs import UDFS, Udf
from knnsql.store.quoting import Sql, identifier, joined, sql, struct_of
from knnsql.store.sources import value_of

_lock = threading.Lock()
_numbers = itertools.count()
_sessions: weakref.WeakKeyDictionary[DuckDBPyConnection, weakref.ref[Session]] = weakref.WeakKeyDictionary()
_databases: weakref.WeakValueDictionary[int, Database] = weakref.WeakValueDictionary()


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
    """The hidden database holds the number by which every connection finds what they share. The first one sets it."""
    proposed, stored = next(_numbers), t"knn__clock.main.knn__database()"
    side.execute("ATTACH IF NOT EXISTS ':memory:' AS knn__clock (HIDDEN, READ_WRITE)")
    # Trying a function that may be missing would be slow: DuckDB searches its catalog for a name to suggest.
    number = value_of(side, t"CREATE MACRO IF NOT EXISTS {stored} AS {proposed}; SELECT {stored}")
    if number == proposed:
        Database.start_clock(side)
        for name, udf in UDFS.items():
            _create(side, name, udf)
    return _databases.setdefault(number, Database())


def _hold(con: DuckDBPyConnection, session: Session) -> None:
    """A connection holds its UDFs until it closes, so one that is never called owns the session."""
    first, second = (value_of(con, t"SELECT current_transaction_id()") for _ in range(2))
    if first == second:
        session.registered_in = first
    else:  # no transaction is open, so one of ours can keep the function out of the catalog
        con.execute("BEGIN")
    _create(con, f"keep_{next(_numbers)}", Udf(lambda *_: session, "BIGINT", side_effects=True))
    if first != second:
        con.execute("ROLLBACK")


@functools.cache
def _file(name: str) -> string.Template:
    return string.Template((resources.files(__package__) / "macros" / f"{name}.sql").read_text("utf-8"))


def _filled(name: str, **values: object) -> Sql:
    """A file of the macros folder, with a value in each $place as `sql` would insert it."""
    return Sql(_file(name).substitute({place: sql(t"{value}") for place, value in values.items()}))


def _table_macro(name: str, function: TableFunction) -> Sql:
    values: dict[str, object] = {one: identifier(one) for one in function.required + function.optional}
    if "missing_values" in values:  # a list of numbers and text is an error, which TRY makes a NULL of a list's type
        values |= {"missing_values": t"TRY(missing_values)", "missing_values_type": t"typeof(missing_values)"}
        values["missing_values_name"] = t"alias(TRY(missing_values)) || ''"  # a bare alias() gives the field's name
    parameters = joined([*map(identifier, function.required), *(t"{one:id} := NULL" for one in function.optional)])
    return _filled(
        "table", macro=identifier(f"knn_{name}"), function=name, parameters=parameters, given=struct_of(values)
    )


def _scalar_macro(name: str, function: ScalarFunction, session: int) -> Sql:
    later, absent = [Sql(f"f{i + 1}") for i in range(1, arguments.MOST)], t"NULL::{arguments.ABSENT}"
    return _filled(
        "scalar",
        macro=identifier(f"knn_{name}"),
        function=name,
        udf=identifier(f"knn__{function.returns}"),
        session=session,
        field=t"[knn__map_key({session}, txid_current(), model)]" if function.returns == "probabilities" else t"",
        absent=absent,
        separator=arguments.SEPARATOR,
        later_parameters=joined(t"{one} := {absent}" for one in later),
        later_names=joined(t"alias({one})" for one in later),
        later_arguments=joined(t"{one} := {one}" for one in later),
    )


def macros(session: int) -> Sql:
    tables = itertools.starmap(_table_macro, TABLE_FUNCTIONS.items())
    scalars = (_scalar_macro(name, function, session) for name, function in SCALAR_FUNCTIONS.items())
    return joined([_filled("connection", session=session, settings=SETTINGS_SQL), *tables, *scalars], "")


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
