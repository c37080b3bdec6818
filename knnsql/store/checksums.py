"""SQL that sums a hash over a table's rows, by which a change to them shows."""

from collections.abc import Mapping
from typing import Any

from duckdb.sqltypes import DuckDBPyType

from knnsql.names import find
from knnsql.store.quoting import identifier, literal
from knnsql.store.sources import NUMBERS

NUMBER = identifier("knn number")


def numbered(source: str) -> str:
    return f"(SELECT row_number() OVER () AS {NUMBER}, * FROM {source})"


def hashable(name: str, kind: Any) -> str:
    """DuckDB's hash follows collations, and confuses some intervals and 128-bit numbers, so those go as bytes."""
    while kind.id in ("list", "array"):
        kind = dict(kind.children)["child"]
    small_decimal = kind.id == "decimal" and dict(kind.children)["precision"] <= 18
    plain = kind.id in (NUMBERS - {"hugeint", "uhugeint", "decimal"}) | {"boolean", "enum", "date"}
    exact = plain or small_decimal or kind.id.startswith("timestamp")
    return identifier(name) if exact else f"encode({identifier(name)}::VARCHAR)"


def summed(row_hash: str, rows: str) -> str:
    """SQL for the sum of the rows' hashes, modulo 2^64, as text."""
    return f"SELECT (coalesce(sum({row_hash}), 0) % {1 << 64})::VARCHAR FROM {rows}"


def checksum_query(source: str, is_view: bool, kinds: Mapping[str, DuckDBPyType]) -> str:
    """A checksum that differs between a transaction that has changed the source and one that has not."""
    if is_view:  # it may give its rows in another order each time
        return summed("hash(*COLUMNS(*))", source)
    lists = [name for name, kind in kinds.items() if kind.id in ("list", "array")]
    if lists and len(lists) < len(kinds) and not find("rowid", kinds):
        # Lists are slow to hash, and DuckDB changes one only by giving its row a new rowid.
        return summed(f"hash(rowid, *COLUMNS(lambda name: name NOT IN {literal(lists)}))", source)
    return summed("hash(*COLUMNS(*))", numbered(source))
