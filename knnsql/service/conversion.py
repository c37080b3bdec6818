"""Conversions between DuckDB and Arrow for the types whose values would otherwise change on the way."""

from collections.abc import Sequence
from typing import Any

import duckdb
import pyarrow as pa
from duckdb import DuckDBPyConnection, DuckDBPyRelation
from duckdb.sqltypes import VARCHAR, DuckDBPyType

from knnsql.store.quoting import identifier

# In Arrow a large UHUGEINT is negative, a TIMETZ loses its offset, BIT and BIGNUM are DuckDB's internal bytes, and an
# ENUM is a dictionary, whose indices the JDBC driver shows in index of the values.
_AS_TEXT = {"uhugeint", "time with time zone", "bit", "bignum", "enum"}


def parameter_values(con: DuckDBPyConnection, column: pa.Array) -> Sequence[Any]:
    """A column of parameters as Python values. Python's times have no nanoseconds, so those go as typed text."""
    if "[ns" not in str(column.type):
        return column.to_pylist()
    relation = con.from_arrow(pa.table({"value": column}))
    return [duckdb.Value(text, relation.types[0]) for (text,) in relation.project("value::VARCHAR").fetchall()]


def sendable(relation: DuckDBPyRelation) -> DuckDBPyRelation:
    """The same rows, with each type in _AS_TEXT cast to VARCHAR at any depth."""
    wanted = [_sent_as(kind) for kind in relation.types]
    if not any(new is not None for new in wanted):
        return relation
    return relation.project(
        ", ".join(
            f"#{index}{'' if kind is None else f'::{kind}'} AS {identifier(name)}"
            for index, (name, kind) in enumerate(zip(relation.columns, wanted, strict=True), 1)
        )
    )


def _sent_as(kind: DuckDBPyType) -> DuckDBPyType | None:
    """The type to cast to, or None if this one will do."""
    if kind.id in _AS_TEXT:
        return VARCHAR
    if kind.id not in ("list", "array", "map", "struct", "tuple", "union"):
        return None
    parts = {index: part for index, (_, part) in enumerate(kind.children) if isinstance(part, DuckDBPyType)}
    changed = {index: new for index, part in parts.items() if (new := _sent_as(part)) is not None}
    if not changed:
        return None
    parts |= changed
    if kind.id in ("list", "array"):
        return duckdb.list_type(parts[0])
    if kind.id == "map":
        return duckdb.map_type(parts[0], parts[1])
    if kind.id == "struct":
        return duckdb.struct_type({name: parts[index] for index, (name, _) in enumerate(kind.children)})
    return VARCHAR
