"""Conversions between DuckDB and Arrow for the types whose values would otherwise change on the way."""

from collections.abc import Sequence
from typing import Any

import duckdb
import pyarrow as pa
from duckdb import DuckDBPyConnection, DuckDBPyRelation
from duckdb.sqltypes import VARCHAR, DuckDBPyType

from knnsql.store.quoting import joined

# In Arrow a large UHUGEINT is negative, a TIMETZ loses its offset, BIT and BIGNUM are DuckDB's internal bytes, and an
# ENUM is a dictionary, whose indices the JDBC driver shows in place of the values.
_AS_TEXT = {"uhugeint", "time with time zone", "bit", "bignum", "enum"}


def parameter_values(con: DuckDBPyConnection, column: pa.Array) -> Sequence[Any]:
    """A column of parameters as Python values. Python's times have no nanoseconds, so those go as typed text."""
    if "[ns" not in str(column.type):
        return column.to_pylist()
    relation = con.from_arrow(pa.table({"value": column}))
    return [duckdb.Value(text, relation.types[0]) for (text,) in relation.project("value::VARCHAR").fetchall()]


def sendable(relation: DuckDBPyRelation) -> DuckDBPyRelation:
    """The same rows, with each type in _AS_TEXT cast to VARCHAR at any depth."""
    if all(_sent_as(kind) is kind for kind in relation.types):
        return relation
    columns = []
    for position, (name, kind) in enumerate(zip(relation.columns, relation.types, strict=True), 1):
        value = t"#{position}" if (sent := _sent_as(kind)) is kind else t"#{position}::{sent}"
        columns.append(t"{value} AS {name:id}")
    return relation.project(str(joined(columns)))  # DuckDB would take a subclass of str for a column's name.


def _sent_as(kind: DuckDBPyType) -> DuckDBPyType:
    """The type to cast to, which is `kind` itself if that will do."""
    if kind.id in _AS_TEXT:
        return VARCHAR
    if kind.id not in ("list", "array", "map", "struct", "tuple", "union"):
        return kind
    parts = [(name, part) for name, part in kind.children if isinstance(part, DuckDBPyType)]
    sent = [_sent_as(part) for _, part in parts]
    if all(new is part for new, (_, part) in zip(sent, parts, strict=True)):
        return kind
    if kind.id in ("list", "array"):
        return duckdb.list_type(*sent)
    if kind.id == "map":
        return duckdb.map_type(*sent)
    return duckdb.struct_type(dict(zip(dict(parts), sent, strict=True))) if kind.id == "struct" else VARCHAR
