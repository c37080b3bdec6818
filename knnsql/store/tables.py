"""Putting rows into a table, all or none of them, with no value bent to the table's types."""

import logging
import re

from duckdb import DuckDBPyConnection

from knnsql.errors import Error, listed
from knnsql.model.names import find, resolve
from knnsql.store.quoting import identifier, literal

NUMBER_TYPES = r"U?(TINYINT|SMALLINT|INTEGER|BIGINT|HUGEINT)|FLOAT|DOUBLE|DECIMAL\(.*\)"

_KINDS = {"number": NUMBER_TYPES, "date": r"DATE|TIMESTAMP\w*", "boolean": "BOOLEAN", "text": r"VARCHAR|ENUM\(.*\)"}
_STAGED = "temp.main.knn__incoming"


def load(con: DuckDBPyConnection, table: str, select: str, append: bool, schema: str | None = None) -> int:
    """Make a table from a SELECT statement, or with `append` add to one that exists. Returns the number of rows."""
    con.begin()
    try:
        rows = load_in_transaction(con, table, select, append, schema)
    except BaseException:
        con.rollback()
        raise
    con.commit()
    return rows


def load_in_transaction(con: DuckDBPyConnection, table: str, select: str, append: bool, schema: str | None) -> int:
    """`load`, for a caller that has begun a transaction."""
    existing = stored_name(con, table, schema)
    if existing is None:
        return int(con.execute(f"CREATE TABLE {identifier(schema, table)} AS {select}").fetchall()[0][0])
    if not append:
        raise Error(f"There is already a table {existing!r}. Add to it with --append, or choose another name.")

    target = identifier(schema, existing)
    con.execute(f"CREATE TEMP TABLE {_STAGED} AS {select}")
    incoming, stored = _types(con, _STAGED), _types(con, target)
    columns = {name: resolve("column", name, stored, f"the table {existing!r}") for name in incoming}
    for name, column in columns.items():
        if incoming[name] != stored[column]:
            _make_room(con, target, column, stored[column], name, incoming[name])
    if absent := [column for column in stored if column not in columns.values()]:
        logging.getLogger("knnsql").warning("The new rows have no %s, so they get the default or NULL.", listed(absent))
    names = ", ".join(map(identifier, columns.values()))
    [(rows,)] = con.execute(f"INSERT INTO {target} ({names}) FROM {_STAGED}").fetchall()
    con.execute(f"DROP TABLE {_STAGED}")
    return int(rows)


def stored_name(con: DuckDBPyConnection, table: str, schema: str | None = None) -> str | None:
    """The name under which the current database holds a table or view, if it does."""
    names = con.execute(
        "SELECT table_name FROM information_schema.tables WHERE table_catalog = current_database() "
        f"AND lower(table_schema) = lower(coalesce({literal(schema)}, current_schema()))"
    ).fetchall()
    return find(table, [name for (name,) in names])


def kinds(con: DuckDBPyConnection, table: str) -> dict[str, str] | None:
    """The columns of a table, if it exists, as the file reader's `wanted`: 1.50 bound for a text column stays text."""
    existing = stored_name(con, table)
    if existing is None:
        return None
    types = _types(con, identifier(existing)).items()
    return {name: kind for name, type_ in types for kind, pattern in _KINDS.items() if re.fullmatch(pattern, type_)}


def _types(con: DuckDBPyConnection, table: str) -> dict[str, str]:
    return {name: kind for name, kind, *_ in con.execute(f"DESCRIBE {table}").fetchall()}


def _make_room(con: DuckDBPyConnection, table: str, column: str, kind: str, name: str, new_kind: str) -> None:
    """Check that the new values fit the column. One of whole numbers or dates is widened if that changes no value."""
    bent = _first_bent(con, _STAGED, name, new_kind, kind)
    if bent is None:
        return
    widening = (kind, new_kind) in {("BIGINT", "DOUBLE"), ("DATE", "TIMESTAMP")}
    if not widening or _first_bent(con, table, column, kind, new_kind) is not None:
        raise Error(
            f"The column {column!r} of {table} is {kind}, which would change or reject the new value {bent!r}. "
            "Nothing was loaded. Correct the value, or change the column with "
            f"ALTER TABLE {table} ALTER {identifier(column)} TYPE {new_kind}."
        )
    con.execute(f"ALTER TABLE {table} ALTER {identifier(column)} TYPE {new_kind}")
    logging.getLogger("knnsql").warning("The column %r is now %s, to hold %s.", column, new_kind, bent)


def _first_bent(con: DuckDBPyConnection, table: str, name: str, kind: str, new_kind: str) -> str | None:
    """A value that does not come back the same from another type, either directly or as the text that it prints as."""
    value = identifier(name)
    converted = f"TRY_CAST({value} AS {new_kind})"
    found = con.execute(
        f"SELECT {value}::VARCHAR FROM {table} WHERE TRY_CAST({converted} AS {kind}) IS DISTINCT FROM {value} "
        f"AND TRY_CAST({converted}::VARCHAR AS {kind}) IS DISTINCT FROM {value} LIMIT 1"
    ).fetchall()
    return found[0][0] if found else None
