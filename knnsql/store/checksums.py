"""SQL that sums a hash over a table's rows, by which a change to them shows."""

from collections.abc import Mapping
from typing import Any

from knnsql.store.quoting import identifier
from knnsql.store.sources import NUMBERS

NUMBER = identifier("knn number")


def numbered(source: str) -> str:
    return f"(SELECT row_number() OVER () AS {NUMBER}, * FROM {source})"


def _hashable(name: str, kind: Any) -> str:
    """DuckDB's hash follows collations, and confuses some intervals and 128-bit numbers, so those go as bytes.

    A NULL list adds nothing to a hash, so a list's length goes too.
    """
    column, is_list = identifier(name), kind.id in ("list", "array")
    while kind.id in ("list", "array"):
        kind = dict(kind.children)["child"]
    small_decimal = kind.id == "decimal" and dict(kind.children)["precision"] <= 18
    plain = kind.id in (NUMBERS - {"hugeint", "uhugeint", "decimal"}) | {"boolean", "enum", "date"}
    if plain or small_decimal or kind.id.startswith("timestamp"):
        return f"len({column}), {column}" if is_list else column
    return f"encode({column}::VARCHAR)"


def row_hash(kinds: Mapping[str, Any]) -> str:
    """Of a numbered row's columns, in this order. DuckDB only XORs in the last one, so the hash is hashed again."""
    return f"hash(hash({NUMBER}, {', '.join(_hashable(name, kind) for name, kind in kinds.items())}))"


def total(value: str) -> str:
    """SQL for a sum, modulo 2^64, as text."""
    return f"(coalesce(sum({value}), 0) % {1 << 64})::VARCHAR"


def summed(value: str, rows: str, *more: str) -> str:
    """A query for the `total` of a value over the rows, and for any more aggregates."""
    return f"SELECT {', '.join([total(value), *more])} FROM {rows}"


def of_all_columns(source: str) -> str:
    """SQL for a checksum that the order of the rows does not change."""
    return summed("hash(hash(*COLUMNS(*)))", source)
