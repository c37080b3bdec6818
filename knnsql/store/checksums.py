"""SQL that sums a hash over a table's rows, by which a change to them shows."""

import itertools
from collections.abc import Mapping
from string.templatelib import Template
from typing import Any

from knnsql.store.quoting import Sql, identifier, sql
from knnsql.store.sources import NUMBERS

NUMBER = identifier("knn number")


def numbered(source: Sql) -> Sql:
    return sql(t"(SELECT row_number() OVER () AS {NUMBER}, * FROM {source})")


def _hashable(name: str, kind: Any) -> Sql:
    """DuckDB's hash follows collations, and confuses some intervals and 128-bit numbers, so those go as bytes.

    A NULL list adds nothing to a hash, so a list's length goes too.
    """
    column, is_list = identifier(name), kind.id in ("list", "array")
    while kind.id in ("list", "array"):
        kind = dict(kind.children)["child"]
    small_decimal = kind.id == "decimal" and dict(kind.children)["precision"] <= 18
    plain = kind.id in (NUMBERS - {"hugeint", "uhugeint", "decimal"}) | {"boolean", "enum", "date"}
    if plain or small_decimal or kind.id.startswith("timestamp"):
        return sql(t"len({column}), {column}") if is_list else column
    return sql(t"encode({column}::VARCHAR)")


def row_hash(kinds: Mapping[str, Any]) -> Sql:
    """Of a numbered row's columns, in this order. DuckDB only XORs in the last one, so the hash is hashed again."""
    return sql(t"hash(hash({NUMBER}, {itertools.starmap(_hashable, kinds.items()):list}))")


def total(value: Sql | Template) -> Sql:
    """SQL for a sum, modulo 2^64, as text."""
    return sql(t"(coalesce(sum({value}), 0) % {1 << 64})::VARCHAR")


def of_all_columns(source: Sql, row_hash: Template = t"hash(hash(*COLUMNS(*)))") -> Sql:
    """A scalar subquery for a checksum that the order of the rows does not change."""
    return sql(t"(SELECT {total(row_hash)} FROM {source})")
