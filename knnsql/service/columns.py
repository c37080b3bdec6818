"""Results whose types Arrow cannot hold: such a column is sent as text, never as a different value."""

import duckdb
from duckdb import DuckDBPyRelation
from duckdb.sqltypes import VARCHAR, DuckDBPyType

from knnsql.store.quoting import identifier

# Left alone, a large UHUGEINT arrives negative, a TIMETZ loses its offset, and the others arrive as DuckDB's own bytes.
_AS_TEXT = {"uhugeint", "time with time zone", "bit", "bignum"}


def sendable(relation: DuckDBPyRelation) -> DuckDBPyRelation:
    """The same rows, with text in place of each type that Arrow would bend."""
    wanted = [_sent_as(kind) for kind in relation.types]
    if not any(new is not None for new in wanted):
        return relation
    return relation.project(
        ", ".join(
            f"#{place}{'' if kind is None else f'::{kind}'} AS {identifier(name)}"
            for place, (name, kind) in enumerate(zip(relation.columns, wanted, strict=True), 1)
        )
    )


def _sent_as(kind: DuckDBPyType) -> DuckDBPyType | None:
    """The type to cast to, or None if this one will do."""
    if kind.id in _AS_TEXT:
        return VARCHAR
    if kind.id not in ("list", "array", "map", "struct", "tuple", "union"):
        return None
    parts = {place: part for place, (_, part) in enumerate(kind.children) if isinstance(part, DuckDBPyType)}
    changed = {place: new for place, part in parts.items() if (new := _sent_as(part)) is not None}
    if not changed:
        return None
    parts |= changed
    if kind.id in ("list", "array"):
        return duckdb.list_type(parts[0])
    if kind.id == "map":
        return duckdb.map_type(parts[0], parts[1])
    if kind.id == "struct":
        return duckdb.struct_type({name: parts[place] for place, (name, _) in enumerate(kind.children)})
    return VARCHAR
