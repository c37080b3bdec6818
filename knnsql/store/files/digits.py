"""The numbers that DOUBLE would change, and the type that keeps them."""

from typing import TYPE_CHECKING

from knnsql.errors import Error

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

EXACT_UP_TO = 2**53
NUMBER_TYPE = r"(U?(TINY|SMALL|BIG|HUGE)INT|U?INTEGER|FLOAT|DOUBLE|DECIMAL\(.*\))"


def overflow(place: str, value: str) -> Error:
    """Read as infinity, 1e400 would pass for a missing number."""
    return Error(
        f"{place} has {value[:80]!r}, which is too large for a number. "
        "The limit for a feature is 1e100. Correct it, or rescale the column."
    )


def decimal_for(con: "DuckDBPyConnection", numbers: str) -> str | None:
    """The DECIMAL type for a query's numbers, which are text. None if they have exponents or too many digits."""
    [(whole, places, has_exponent)] = con.sql(f"""
        SELECT max(length(regexp_extract(n, '[0-9]+'))), max(length(regexp_extract(n, '\\.([0-9]*)', 1))),
            bool_or(NOT regexp_full_match(n, '[-+0-9.]+(e0)?'))
        FROM ({numbers}) AS numbers(n) WHERE try_cast(n AS DOUBLE) IS NOT NULL
    """).fetchall()
    if has_exponent or whole is None or whole + places > 38:
        return None
    return f"DECIMAL({18 if whole + places <= 18 else 38},{places})"
