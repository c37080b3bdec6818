"""Opening a database for a command: waiting for its lock, and telling whether it is empty."""

import logging
import os
import time
from collections.abc import Callable

import duckdb
from duckdb import DuckDBPyConnection

from knnsql import api
from knnsql.errors import Error
from knnsql.store import sources
from knnsql.store.quoting import identifier, sql


def opened(path: str, wait: float, write: bool, create: bool) -> DuckDBPyConnection:
    """A connection to a database file, once no other process holds it."""
    if path == ":memory:":
        return api.connect()
    if not create:
        _must_exist(path)
    return _when_unlocked(path, wait, lambda: api.connect(path, read_only=not write))


def attach(con: DuckDBPyConnection, path: str, wait: float, source: str) -> str:
    """Let an in-memory connection read a file's tables by their names. Returns the source as fit should get it."""
    _must_exist(path)
    _when_unlocked(path, wait, lambda: con.execute(sql(t"ATTACH {path} AS db (TYPE duckdb, READ_ONLY)")))
    con.execute("SET search_path = 'memory.main,db.main'")
    table = sources.find_table(con, source, "db", [])
    return identifier(*table) if table else source


def is_empty(con: DuckDBPyConnection) -> bool:
    catalogs = ["duckdb_tables", "duckdb_views", "duckdb_schemas", "duckdb_types", "duckdb_functions"]
    contents = [*(t"FROM {name:id}() WHERE NOT internal" for name in catalogs), t"FROM duckdb_sequences()"]
    queries = (sql(t"SELECT 1 FROM ({rows}) WHERE database_name = current_database() LIMIT 1") for rows in contents)
    return not any(con.execute(query).fetchall() for query in queries)


def _must_exist(path: str) -> None:
    if not os.path.exists(os.path.expanduser(path)):
        raise Error(
            f"There is no database {path}. Check --db and KNNSQL_DB, or make it with knnsql load or knnsql fit."
        )


def _when_unlocked[Result](path: str, wait: float, attempt: Callable[[], Result]) -> Result:
    deadline = time.monotonic() + wait
    told = False
    while True:
        try:
            return attempt()
        except (duckdb.Error, Error) as error:
            if "Could not set lock" not in f"{error} {error.__cause__}":
                raise
            if time.monotonic() >= deadline:
                raise Error(
                    f"{path} is still locked by another process after {wait:g} seconds. Close that process, raise "
                    f"--wait, or share the file through knnsql serve --write. DuckDB says: {error.__cause__ or error}"
                ) from error
        if not told:
            logging.getLogger("knnsql").info("%s is locked by another process. Waiting up to %g seconds.", path, wait)
            told = True
        time.sleep(0.05)
