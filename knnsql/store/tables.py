"""Loading rows into a table, all or none of them, with no value changed by a cast to the table's types."""

from string.templatelib import Template

from duckdb import DuckDBPyConnection
from duckdb.sqltypes import DuckDBPyType

from knnsql.errors import Error, listed
from knnsql.names import find, folded, resolve
from knnsql.notices import Notices, warn
from knnsql.store import files
from knnsql.store.files.inference.shapes import CODE_WITH_E
from knnsql.store.quoting import Sql, identifier, sql
from knnsql.store.sources import column_types, columns_of, value_of
from knnsql.store.transactions import transaction

_STAGED = identifier("temp", "main", "knn__incoming")
_IS_ROUNDED = t"""regexp_full_match(text, '-?[0-9]{{16,}}') AND try_cast(text AS HUGEINT) NOT IN (
    try_cast(try_cast(text AS DOUBLE) AS HUGEINT), try_cast(try_cast(text AS DOUBLE)::VARCHAR AS HUGEINT)
)"""


def load(con: DuckDBPyConnection, table: str, select: Sql, append: bool, schema: str | None = None) -> int:
    """Make a table from a SELECT, or with `append` add to one, in the caller's transaction. Returns the row count."""
    existing = stored_name(con, table, schema)
    if existing is None:
        return int(value_of(con, t"CREATE TABLE {identifier(schema, table)} AS {select}"))
    if not append:
        raise Error(f"There is already a table {existing!r}. Add to it with --append, or choose another name.")

    target = identifier(schema, existing)
    con.execute(sql(t"CREATE TEMP TABLE {_STAGED} AS {select}"))
    incoming, stored = columns_of(con, _STAGED), columns_of(con, target)
    columns = {name: resolve("column", name, stored, f"the table {existing!r}") for name in incoming}
    for name, column in columns.items():
        if incoming[name] != stored[column]:
            _check_or_widen(con, target, column, stored[column], name, incoming[name])
    if absent := [column for column in stored if column not in columns.values()]:
        warn(f"The new rows have no {listed(absent)}, so they get the default or NULL. Add the columns to the input.")
    rows = value_of(con, t"INSERT INTO {target} ({columns.values():ids}) FROM {_STAGED}")
    con.execute(sql(t"DROP TABLE {_STAGED}"))
    return int(rows)


def load_atomically(con: DuckDBPyConnection, table: str, select: Sql, append: bool) -> int:
    """Like `load`, in a transaction of its own. Appending to a table that is not there makes it, with a warning."""
    with transaction(con):
        is_new = stored_name(con, table) is None
        rows = load(con, table, select, append)
    if append and is_new:
        warn(f"There was no table {table} to append to, so it was made.")
    return rows


def stored_name(con: DuckDBPyConnection, table: str, schema: str | None = None) -> str | None:
    """The name under which the current database holds a table or view, if it does."""
    query = t"""SELECT table_name FROM information_schema.tables WHERE table_catalog = current_database()
        AND lower(table_schema) = lower(coalesce({schema}, current_schema()))"""
    return find(table, [name for (name,) in con.execute(sql(query)).fetchall()])


def select_to_append(con: DuckDBPyConnection, table: str, paths: list[str], reading: files.ReadOptions) -> Sql:
    """A SELECT that reads files as the table's columns ask: 1.50 bound for a text column stays 1.50."""
    with Notices().collecting():  # The files are read twice, but warned of once.
        return _select_to_append(con, table, paths, reading)


def _select_to_append(con: DuckDBPyConnection, table: str, paths: list[str], reading: files.ReadOptions) -> Sql:
    existing = stored_name(con, table)
    types = columns_of(con, identifier(existing)) if existing else {}
    wanted = {name: files.wanted_kind(str(kind)) for name, kind in types.items()}
    numbers = [name for name, kind in wanted.items() if kind == "number"]
    exact = {name: "exact" for name, kind in types.items() if kind.id in ("decimal", "hugeint", "uhugeint")}
    as_text = files.select(con, paths, reading, dict.fromkeys(wanted, "text"), others=None) if numbers else Sql()

    def refuse(name: str, column: str, condition: Template) -> None:
        """`condition` is on a number's text. Each call reads the files."""
        texts = t"SELECT {name:id}::VARCHAR AS text FROM ({as_text})"
        if (value := value_of(con, t"FROM ({texts}) WHERE {condition} LIMIT 1")) is not None:
            raise _type_error(identifier(existing), column, types[column], value, "VARCHAR")

    # Where a number is wanted, the reader takes 0042 and 1E5 for numbers, and rounds long ones beside fractions.
    for name in column_types(con, as_text) if numbers else ():
        if column := find(name, numbers):
            codes = ["(?s)0[0-9].*"]
            if "INT" in str(types[column]):
                codes.append(CODE_WITH_E)
            if folded(name) == "id" and column not in exact:
                codes.append("[0-9]+[.][0-9]+0")  # The id 1.10 is not the id 1.1.
            refuse(name, column, t"regexp_full_match(text, {'|'.join(codes)})")
    try:
        select = files.select(con, paths, reading, wanted | exact, others=None)
    except Error as error:
        raise Error(str(error).replace("the model needs", f"the table {table!r} needs")) from error
    for name, kind in column_types(con, select).items():
        if kind.id == "double" and (column := find(name, numbers)):
            refuse(name, column, _IS_ROUNDED)
    return select


def _type_error(table: str, column: str, kind: DuckDBPyType, value: str, new_kind: object) -> Error:
    return Error(
        f"The column {column!r} of {table} is {kind}, which would change or reject the new value {value!r}. "
        "Nothing was loaded. Correct the value, or change the column with "
        f"ALTER TABLE {table} ALTER {identifier(column)} TYPE {new_kind}."
    )


def _check_or_widen(
    con: DuckDBPyConnection, table: Sql, column: str, kind: DuckDBPyType, name: str, new_kind: DuckDBPyType
) -> None:
    """Check that the new values fit the column. One of integers or dates is widened if that changes no value."""
    changed = _first_changed(con, _STAGED, name, new_kind, kind)
    if changed is None:
        return
    widening = (str(kind), str(new_kind)) in {("BIGINT", "DOUBLE"), ("DATE", "TIMESTAMP")}
    if not widening or _first_changed(con, table, column, kind, new_kind) is not None:
        raise _type_error(table, column, kind, changed, new_kind)
    con.execute(sql(t"ALTER TABLE {table} ALTER {column:id} TYPE {new_kind}"))
    warn(f"The column {column!r} is now {new_kind}, to hold {changed}.")


def _first_changed(con: DuckDBPyConnection, table: Sql, name: str, old: DuckDBPyType, new: DuckDBPyType) -> str | None:
    """A value that does not come back the same from another type, either directly or as the text that it prints as."""
    converted = t"TRY_CAST({name:id} AS {new})"
    query = t"""SELECT {name:id}::VARCHAR FROM {table} WHERE TRY_CAST({converted} AS {old}) IS DISTINCT FROM {name:id}
        AND TRY_CAST({converted}::VARCHAR AS {old}) IS DISTINCT FROM {name:id} LIMIT 1"""
    return value_of(con, query)
