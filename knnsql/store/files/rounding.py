"""Whether the type that several files share would round a number of one of them."""

import re
from collections.abc import Sequence

from duckdb import DuckDBPyConnection

from knnsql.store.files.cells import union
from knnsql.store.files.columns import Column
from knnsql.store.files.digits import decimal_for
from knnsql.store.files.reading import Reading, file_errors


def is_at_risk(column: Column, shared: str | None) -> bool:
    """By types alone. `shared` is None where UNION chooses it."""
    may_be_long = not column.is_short and re.search("BIGINT|HUGEINT|DECIMAL", column.type or "")
    return bool(may_be_long) and shared != column.type and (shared is None or _has_floats(shared))


def first_rounded(con: DuckDBPyConnection, reading: Reading, column: Column, shared: str) -> str | None:
    """A value that does not come back from the shared type. A DOUBLE stands for the number that it prints as."""
    if not is_at_risk(column, shared):
        return None
    there = f"try_cast({column.sql} AS {shared})" + "::VARCHAR" * (shared == "DOUBLE")
    is_rounded = f"try_cast({there} AS {column.type}) IS DISTINCT FROM {column.sql}"
    with file_errors(reading.file):
        found = con.sql(f"""
            SELECT value::VARCHAR FROM (SELECT {column.sql} AS value, {is_rounded} AS is_rounded FROM {reading.rows})
            WHERE is_rounded LIMIT 1
        """).fetchall()
    return found[0][0] if found else None


def unrounded_type(con: DuckDBPyConnection, parts: Sequence[tuple[Reading, Column]], shared: str | None) -> str | None:
    """The shared type if it rounds nothing, or else DECIMAL, or text if that cannot hold the numbers."""
    types = sorted({str(column.type) for _, column in parts})
    united = shared or str(con.sql(" UNION ALL ".join(f"SELECT NULL::{type_}" for type_ in types)).types[0])
    if not any(first_rounded(con, reading, column, united) for reading, column in parts):
        return shared
    if united != "DOUBLE":
        return "VARCHAR"
    numbers = union([f"SELECT ({column.sql})::VARCHAR FROM {reading.rows}" for reading, column in parts])
    return decimal_for(con, numbers) or "VARCHAR"


def _has_floats(type_: str) -> bool:
    return "DOUBLE" in type_ or "FLOAT" in type_
