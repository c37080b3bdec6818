"""Answers to Flight SQL's catalog commands, which list schemas, tables and keys."""

from collections.abc import Callable
from typing import Any

import duckdb
import pyarrow as pa
from duckdb import DuckDBPyConnection

from knnsql.service.conversion import sendable
from knnsql.store.quoting import identifier, literal

_TYPES = {"text": pa.string(), "int": pa.int32(), "byte": pa.uint8(), "bool": pa.bool_(), "bytes": pa.binary()}
_TYPES["texts"] = pa.list_(pa.field("item", pa.string(), nullable=False))

_NOT_INTERNAL = "NOT IN ('system', 'temp')"
_RESTRICT = 1


def schema(columns: str) -> pa.Schema:
    """A schema from names such as `table_name!` or `key_sequence:int!`. The default type is text; ! is NOT NULL."""
    parts = ((*column.rstrip("!").partition(":"), column.endswith("!")) for column in columns.split())
    return pa.schema([pa.field(name, _TYPES[kind or "text"], not required) for name, _, kind, required in parts])


def _where(request: Any, **columns: str) -> str:
    """The conditions for each field of the request that is set: LIKE for a pattern, and equality for a name."""
    conditions = ["true"]
    for field, column in columns.items():
        if request.HasField(field):
            value = literal(getattr(request, field))
            conditions.append(f"{column} LIKE {value} ESCAPE '\\'" if "pattern" in field else f"{column} = {value}")
    return " AND ".join(conditions)


def _catalogs(con: DuckDBPyConnection, request: Any) -> list[Any]:
    return con.execute("SELECT database_name FROM duckdb_databases() WHERE NOT internal ORDER BY ALL").fetchall()


def _schemas(con: DuckDBPyConnection, request: Any) -> list[Any]:
    wanted = _where(request, catalog="database_name", db_schema_pattern="schema_name")
    return con.execute(
        "SELECT database_name, schema_name FROM duckdb_schemas() "
        f"WHERE database_name {_NOT_INTERNAL} AND {wanted} ORDER BY ALL"
    ).fetchall()


def _tables(con: DuckDBPyConnection, request: Any) -> list[Any]:
    wanted = _where(request, catalog="table_catalog", db_schema_pattern="table_schema", table_pattern="table_name")
    found = con.execute(
        "SELECT table_catalog, table_schema, table_name, if(table_type = 'VIEW', 'VIEW', 'TABLE') "
        f"FROM information_schema.tables WHERE table_catalog {_NOT_INTERNAL} AND {wanted} ORDER BY ALL"
    ).fetchall()
    kinds = {kind.upper().removeprefix("BASE ") for kind in request.table_types}
    found = [row for row in found if not kinds or row[3] in kinds]
    return [(*row, _columns(con, identifier(*row[:3]))) for row in found] if request.include_schema else found


def _columns(con: DuckDBPyConnection, name: str) -> bytes:
    try:
        relation = con.sql(f"FROM {name} LIMIT 0")
        nullable = [row[2] == "YES" for row in con.execute(f"DESCRIBE {name}").fetchall()]
        fields = [
            field.with_nullable(null).with_metadata({"ARROW:FLIGHT:SQL:TYPE_NAME": str(kind)})
            for field, kind, null in zip(
                sendable(relation).to_arrow_table().schema, relation.types, nullable, strict=True
            )
        ]
    except duckdb.Error:
        fields = []  # A view over a file that is out of reach should not hide every other table.
    return pa.schema(fields).serialize().to_pybytes()


def _primary_keys(con: DuckDBPyConnection, request: Any) -> list[Any]:
    wanted = _where(request, catalog="database_name", db_schema="schema_name", table="table_name")
    return con.execute(f"""
        SELECT database_name, schema_name, table_name, unnest(constraint_column_names), constraint_name,
            generate_subscripts(constraint_column_names, 1)
        FROM duckdb_constraints() WHERE constraint_type = 'PRIMARY KEY' AND {wanted} ORDER BY 1, 2, 3, 6
    """).fetchall()


def _foreign_keys(**tables: str) -> Callable[[DuckDBPyConnection, Any], list[Any]]:
    """`tables` says, by the prefix of the request's fields, which column names the table on that side."""

    def answer(con: DuckDBPyConnection, request: Any) -> list[Any]:
        columns: dict[str, str] = {}
        for side, column in tables.items():
            prefix = "" if side == "only" else f"{side}_"
            columns |= {f"{prefix}catalog": "database_name", f"{prefix}db_schema": "schema_name"}
            columns[f"{prefix}table"] = column
        return con.execute(f"""
            SELECT database_name, schema_name, referenced_table, unnest(referenced_column_names),
                database_name, schema_name, table_name, unnest(constraint_column_names),
                generate_subscripts(constraint_column_names, 1), constraint_name, NULL, {_RESTRICT}, {_RESTRICT}
            FROM duckdb_constraints() WHERE constraint_type = 'FOREIGN KEY' AND {_where(request, **columns)}
            ORDER BY 1, 2, 3, 7, 10, 9
        """).fetchall()

    return answer


_TABLES = "catalog_name db_schema_name table_name! table_type!"
_PRIMARY_KEYS = "catalog_name db_schema_name table_name! column_name! key_name key_sequence:int!"
_FOREIGN_KEYS = (
    "pk_catalog_name pk_db_schema_name pk_table_name! pk_column_name! "
    "fk_catalog_name fk_db_schema_name fk_table_name! fk_column_name! "
    "key_sequence:int! fk_key_name pk_key_name update_rule:byte! delete_rule:byte!"
)
ANSWERS: dict[str, tuple[str, Callable[[DuckDBPyConnection, Any], list[Any]]]] = {
    "CommandGetCatalogs": ("catalog_name!", _catalogs),
    "CommandGetDbSchemas": ("catalog_name db_schema_name!", _schemas),
    "CommandGetTables": (_TABLES, _tables),
    "CommandGetTableTypes": ("table_type!", lambda con, request: [("TABLE",), ("VIEW",)]),
    "CommandGetPrimaryKeys": (_PRIMARY_KEYS, _primary_keys),
    "CommandGetExportedKeys": (_FOREIGN_KEYS, _foreign_keys(only="referenced_table")),
    "CommandGetImportedKeys": (_FOREIGN_KEYS, _foreign_keys(only="table_name")),
    "CommandGetCrossReference": (_FOREIGN_KEYS, _foreign_keys(pk="referenced_table", fk="table_name")),
}


def answer(con: DuckDBPyConnection, kind: str, request: Any) -> pa.Table:
    """The answer to one of the commands in ANSWERS."""
    columns, rows = ANSWERS[kind]
    if getattr(request, "include_schema", False):
        columns += " table_schema:bytes!"
    fields = schema(columns)
    return pa.Table.from_pylist([dict(zip(fields.names, row, strict=True)) for row in rows(con, request)], fields)
