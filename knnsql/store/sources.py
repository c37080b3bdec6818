"""What a source's name stands for: a table or view that every connection sees, files, or something of the caller's."""

import os
import re
from collections.abc import Sequence
from string.templatelib import Template
from typing import Any

import duckdb
from duckdb import DuckDBPyConnection
from duckdb.sqltypes import DuckDBPyType

from knnsql.errors import Error
from knnsql.model.definition import Table
from knnsql.names import same
from knnsql.store import statements
from knnsql.store.quoting import Sql, identifier, literal, sql

INTEGERS = {sign + size for sign in ("", "u") for size in ("tinyint", "smallint", "integer", "bigint", "hugeint")}
NUMBERS = INTEGERS | {"float", "double", "decimal"}
TEXTS = {"varchar", "uuid", "blob"}

_PART = r'"(?:[^"]|"")+"|[^."]+'
_LIKE_A_QUERY = re.compile(
    r"(?:[\s(]|--.*\n|/\*[^*]*\*/)*(select|from|with|values|table|pivot|unpivot)[\s(*'\"]", re.IGNORECASE
)


def is_list(kind: DuckDBPyType) -> bool:
    return kind.id in ("list", "array")


def is_date(kind: DuckDBPyType) -> bool:
    return kind.id == "date" or kind.id.startswith("timestamp")


def element_of(kind: DuckDBPyType) -> Any:
    return dict(kind.children)["child"] if is_list(kind) else kind


def is_query(source: str) -> bool:
    return bool(_LIKE_A_QUERY.match(source)) and not os.path.exists(source)


def query_sql(source: str) -> Sql:
    """A SELECT statement as it may follow FROM. A source only reads, so that a read-only service can take any."""
    try:
        script = duckdb.extract_statements(source)
    except duckdb.ParserException as error:
        raise Error(f"The source looks like a query, but it is not valid SQL. {error}") from None
    called = statements.called(source)
    indirect = any(
        name in statements.RUNNING_SQL_TEXT or "__" in name or statements.is_internal(name) for name in called
    )
    if indirect or not statements.is_plain_query(script):
        raise Error("A source that is SQL must be one SELECT that changes nothing and runs no other SQL text.")
    return sql(t"query({literal(source)})")


def name_parts(source: str) -> list[str]:
    """A dotted name's parts. Text that is no such name is one part."""
    if not re.fullmatch(rf"(?:{_PART})(?:\.(?:{_PART})){{0,2}}", source):
        return [source]
    return [part[1:-1].replace('""', '"') if part[0] == '"' else part for part in re.findall(_PART, source)]


def find_table(con: DuckDBPyConnection, source: str, database: str, schemas: Sequence[str]) -> Table | None:
    """The committed table or view that a connection with this database and search path means by `source`."""
    parts, schemas = name_parts(source), list(dict.fromkeys([*schemas, "main"]))
    candidates = [Table(database, schema, name) for name in {source: 0, ".".join(parts): 0} for schema in schemas]
    if len(parts) == 2:
        candidates += [Table(database, *parts), Table(parts[0], "main", parts[1])]
    elif len(parts) == 3:
        candidates.append(Table(*parts))
    return next((table for table in candidates if exists(con, table)), None)


def _describes(con: DuckDBPyConnection, pragma: str, table: Table) -> bool:
    """Unlike a query, a pragma never takes the name for a file's. It is only bound, which aborts no transaction."""
    try:
        con.sql(sql(t"FROM {pragma:id}({literal(identifier(*table))})"))
    except duckdb.CatalogException, duckdb.BinderException:
        return False
    return True


def exists(con: DuckDBPyConnection, table: Table) -> bool:
    return _describes(con, "pragma_table_info", table)


def is_base_table(con: DuckDBPyConnection, table: Table) -> bool:
    return _describes(con, "pragma_storage_info", table)


def value_of(con: DuckDBPyConnection, query: Template) -> Any:
    """The first value in a query's result, or None if that has no rows."""
    rows = con.execute(sql(query)).fetchall()
    return rows[0][0] if rows else None


def column_types(con: DuckDBPyConnection, query: str) -> dict[str, DuckDBPyType]:
    relation = con.sql(query)
    return dict(zip(relation.columns, relation.types, strict=True))


def columns_of(con: DuckDBPyConnection, source: Sql) -> dict[str, DuckDBPyType]:
    """The column types of what follows FROM."""
    return column_types(con, sql(t"FROM {source}"))


def comment_of(con: DuckDBPyConnection, table: Table) -> str | None:
    """A base table's comment, which may be empty, or None if there is no such base table."""
    query = t"""SELECT database_name, schema_name, table_name, coalesce(comment, '') FROM duckdb_tables()
        WHERE lower(table_name) = lower({table.name})"""
    rows = con.execute(sql(query)).fetchall()
    return next((comment for *names, comment in rows if all(map(same, names, table, strict=False))), None)


def check_text(source: object) -> str:
    if not isinstance(source, str) or not source:
        raise Error(
            f"The source is {source!r}, but it must be the name of a table, a view or a file, or a SELECT, in quotes."
        )
    return source
