"""The PostgreSQL type that stands for each of DuckDB's."""

from typing import NamedTuple

from duckdb.sqltypes import DuckDBPyType


class PgType(NamedTuple):
    name: str
    oid: int
    array_oid: int
    size: int  # in bytes, or -1 if it varies
    duckdb_ids: str  # of the types that are sent as this one. A parameter becomes the first.


TYPES = [
    PgType("bool", 16, 1000, 1, "boolean"),
    PgType("bytea", 17, 1001, -1, "blob"),
    PgType("int2", 21, 1005, 2, "smallint,tinyint,utinyint"),
    PgType("int4", 23, 1007, 4, "integer,usmallint"),
    PgType("int8", 20, 1016, 8, "bigint,uinteger"),
    PgType("float4", 700, 1021, 4, "float"),
    PgType("float8", 701, 1022, 8, "double"),
    PgType("numeric", 1700, 1231, -1, "decimal,ubigint,hugeint,uhugeint,bignum"),
    PgType("text", 25, 1009, -1, "varchar"),
    PgType("json", 114, 199, -1, "json,struct,tuple,map,union,variant,list,array"),
    PgType("date", 1082, 1182, 4, "date"),
    PgType("time", 1083, 1183, 8, "time,time_ns"),
    PgType("timetz", 1266, 1270, 12, "time with time zone"),
    PgType("timestamp", 1114, 1115, 8, "timestamp,timestamp_s,timestamp_ms,timestamp_ns"),
    PgType("timestamptz", 1184, 1185, 8, "timestamp with time zone,timestamptz_ns"),
    PgType("interval", 1186, 1187, 16, "interval"),
    PgType("uuid", 2950, 2951, 16, "uuid"),
]
BY_NAME = {one.name: one for one in TYPES}
_BY_ID = {name: one for one in TYPES for name in one.duckdb_ids.split(",")}
TEXT = BY_NAME["text"]

# PostgreSQL counts days and microseconds from the year 2000.
EPOCH_DAYS = 10_957
EPOCH_MICROSECONDS = EPOCH_DAYS * 86_400 * 10**6


def element_of(kind: DuckDBPyType) -> DuckDBPyType | None:
    """The type of a list's or an array's elements."""
    return kind.children[0][1] if kind.id in ("list", "array") else None  # type: ignore[return-value]


def scalar_type(kind: DuckDBPyType) -> PgType:
    """Any type that PostgreSQL lacks, such as an ENUM, is text. A list in a list is JSON, since it may be ragged."""
    return _BY_ID.get("json" if str(kind) == "JSON" else kind.id, TEXT)


def oid_of(kind: DuckDBPyType) -> int:
    element = element_of(kind)
    return scalar_type(kind).oid if element is None else scalar_type(element).array_oid


def modifier_of(kind: DuckDBPyType) -> int:
    """PostgreSQL's packed precision and scale of a DECIMAL, or -1."""
    if kind.id != "decimal":
        return -1
    (_, precision), (_, scale) = kind.children
    return (precision << 16 | scale) + 4  # type: ignore[operator]
