"""Answers to Flight SQL's catalog commands, which list schemas, tables and keys."""

from typing import Any

import duckdb
import pyarrow as pa
from duckdb import DuckDBPyConnection

from knnsql.service.conversion import sendable
from knnsql.store.quoting import Sql, joined, sql

_TYPES = {"text": pa.string(), "int": pa.int32(), "byte": pa.uint8(), "bool": pa.bool_(), "bytes": pa.binary()}
_TYPES["texts"] = pa.list_(pa.field("item", pa.string(), nullable=False))

# The column that each field of a request filters on.
_FILTERED = {
    **dict.fromkeys(["catalog", "pk_catalog", "fk_catalog"], "database_name"),
    **dict.fromkeys(["db_schema", "db_schema_pattern", "pk_db_schema", "fk_db_schema"], "schema_name"),
    **dict.fromkeys(["table", "table_pattern", "fk_table"], "table_name"),
    "pk_table": "referenced_table",
}
_RESTRICT = 1


def schema(columns: str) -> pa.Schema:
    """A schema from names such as `table_name!` or `key_sequence:int!`. The default type is text; ! is NOT NULL."""
    parts = ((*column.rstrip("!").partition(":"), column.endswith("!")) for column in columns.split())
    return pa.schema([pa.field(name, _TYPES[kind or "text"], not required) for name, _, kind, required in parts])


_FOREIGN_KEYS = (
    "pk_catalog_name pk_db_schema_name pk_table_name! pk_column_name! "
    "fk_catalog_name fk_db_schema_name fk_table_name! fk_column_name! "
    "key_sequence:int! fk_key_name pk_key_name update_rule:byte! delete_rule:byte!"
)
COLUMNS = {
    "CommandGetCatalogs": "catalog_name!",
    "CommandGetDbSchemas": "catalog_name db_schema_name!",
    "CommandGetTables": "catalog_name db_schema_name table_name! table_type!",
    "CommandGetTableTypes": "table_type!",
    "CommandGetPrimaryKeys": "catalog_name db_schema_name table_name! column_name! key_name key_sequence:int!",
    **dict.fromkeys(["CommandGetExportedKeys", "CommandGetImportedKeys", "CommandGetCrossReference"], _FOREIGN_KEYS),
}


def answer(con: DuckDBPyConnection, kind: str, request: Any) -> pa.Table:
    """The answer to one of the commands in COLUMNS."""
    columns, rows = COLUMNS[kind], con.execute(_query(kind, request)).fetchall()
    if getattr(request, "include_schema", False):
        columns += " table_schema:bytes!"
        rows = [(*row, _table_schema(con, row[:3])) for row in rows]
    fields = schema(columns)
    return pa.Table.from_pylist([dict(zip(fields.names, row, strict=True)) for row in rows], fields)


def _query(kind: str, request: Any) -> Sql:
    # A table's exported keys are those that refer to it.
    wanted = _where(request, _FILTERED | {"table": "referenced_table"} if "Exported" in kind else _FILTERED)
    match kind:
        case "CommandGetCatalogs":
            return sql(t"SELECT database_name FROM duckdb_databases() WHERE NOT internal ORDER BY ALL")
        case "CommandGetTableTypes":
            return sql(t"VALUES ('TABLE'), ('VIEW')")
        case "CommandGetDbSchemas":
            return sql(t"""
                SELECT database_name, schema_name FROM duckdb_schemas()
                WHERE database_name NOT IN ('system', 'temp') AND {wanted} ORDER BY ALL
            """)
        case "CommandGetTables":
            types = [name.upper().removeprefix("BASE ") for name in request.table_types] or ["TABLE", "VIEW"]
            return sql(t"""
                SELECT table_catalog AS database_name, table_schema AS schema_name, table_name,
                    if(table_type = 'VIEW', 'VIEW', 'TABLE') AS kind
                FROM information_schema.tables
                WHERE database_name NOT IN ('system', 'temp') AND kind IN ({types:list}) AND {wanted} ORDER BY ALL
            """)
        case "CommandGetPrimaryKeys":
            return sql(t"""
                SELECT database_name, schema_name, table_name, unnest(constraint_column_names), constraint_name,
                    generate_subscripts(constraint_column_names, 1)
                FROM duckdb_constraints() WHERE constraint_type = 'PRIMARY KEY' AND {wanted} ORDER BY 1, 2, 3, 6
            """)
    return sql(t"""
        SELECT database_name, schema_name, referenced_table, unnest(referenced_column_names),
            database_name, schema_name, table_name, unnest(constraint_column_names),
            generate_subscripts(constraint_column_names, 1), constraint_name, NULL, {_RESTRICT}, {_RESTRICT}
        FROM duckdb_constraints() WHERE constraint_type = 'FOREIGN KEY' AND {wanted} ORDER BY 1, 2, 3, 7, 10, 9
    """)


def _where(request: Any, columns: dict[str, str]) -> Sql:
    """The conditions for each field of the request that is set: LIKE for a pattern, and equality for a name."""
    conditions = [t"true"]
    for field, value in request.ListFields():
        if column := columns.get(field.name):
            is_pattern = field.name.endswith("_pattern")
            conditions.append(t"{column:id} LIKE {value} ESCAPE '\\'" if is_pattern else t"{column:id} = {value}")
    return joined(conditions, " AND ")


def _table_schema(con: DuckDBPyConnection, name: tuple[str, ...]) -> bytes:
    try:
        relation = con.sql(sql(t"FROM {name:id} LIMIT 0"))
        nullable = [row[2] == "YES" for row in con.execute(sql(t"DESCRIBE {name:id}")).fetchall()]
        fields = [
            field.with_nullable(null).with_metadata({"ARROW:FLIGHT:SQL:TYPE_NAME": str(kind)})
            for field, kind, null in zip(
                sendable(relation).to_arrow_table().schema, relation.types, nullable, strict=True
            )
        ]
    except duckdb.Error:
        fields = []  # A view over a file that is out of reach should not hide every other table.
    return pa.schema(fields).serialize().to_pybytes()
