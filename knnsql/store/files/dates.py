"""Dates and times in the spellings that people use."""

from typing import TYPE_CHECKING, NamedTuple

from knnsql.errors import Error
from knnsql.store.files.cells import Cells
from knnsql.store.files.options import AmbiguousFormat, ReadOptions
from knnsql.store.quoting import literal

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

# A short year comes before a long one, which would read 24 as the year 24.
_CLEAR = ["%d.%m.%Y", "%d %b %y", "%d %b %Y", "%d %B %y", "%d %B %Y", "%d-%b-%y", "%d-%b-%Y", "%d-%B-%Y"]
_CLEAR += ["%b %d, %Y", "%B %d, %Y", "%b %d %Y", "%B %d %Y"]
_ORDERS = {"dmy": ["%d/%m/%y", "%d/%m/%Y", "%d-%m-%Y"], "mdy": ["%m/%d/%y", "%m/%d/%Y", "%m-%d-%Y"]}
_TIMES = ["", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p"]


class Dates(NamedTuple):
    """`order` is dmy or mdy, if the column can be read in that order alone."""

    type: str
    sql: str
    order: str | None


def read_dates(
    con: "DuckDBPyConnection", cells: Cells, i: int, cell: str, found: set[str], values: int, options: ReadOptions
) -> Dates | None:
    """Column i as dates, if one reading makes a date of all of its `values`."""
    type_ = "TIMESTAMPTZ" if "zoned" in found else "TIMESTAMP"
    iso = f"try_cast({cell} AS {type_})"
    if "%" in (options.date_format or ""):
        readings = [f"try_strptime({cell}, {literal(options.date_format)})"]
        readings += [iso] if found <= {"date", "timestamp", "zoned"} else []
    elif "spelled_date" in found:
        readings = [_spelled(cell, iso, order, options) for order in _ORDERS if options.date_format in (None, order)]
    else:
        readings = [iso]

    first, last = readings[0], readings[-1]
    [(first_count, last_count, has_time, differing)] = con.sql(f"""
        SELECT count(a), count(b), bool_or(coalesce(a, b) <> coalesce(a, b)::DATE), min(cell) FILTER (a <> b)
        FROM (SELECT {cell} AS cell, {first} AS a, {last} AS b FROM {cells.source})
    """).fetchall()
    if first_count == last_count == values and differing and "spelled_date" in found:
        raise AmbiguousFormat(
            f"{cells.place(i, differing)} has {differing!r}, and no date in the column shows whether the day or the "
            "month comes first. Give --date-format dmy or --date-format mdy.",
            "date_format",
        )
    if values not in (first_count, last_count):
        return None
    sql = first if first_count == values else last
    if "spelled_date" in found or "%y" in (options.date_format or ""):
        sql = _in_century(con, cells, i, cell, sql, options)
    if not (has_time or found & {"timestamp", "zoned"}):
        type_ = "DATE"
    order = None if first_count == last_count else "dmy" if first_count == values else "mdy"
    return Dates(type_, f"{sql}::{type_}", order)


def _in_century(con: "DuckDBPyConnection", cells: Cells, i: int, cell: str, date: str, options: ReadOptions) -> str:
    """A spreadsheet takes the years 30 to 68 for 1930 to 1968, and strptime for 2030 to 2068."""
    is_unsure = f"year({date}) BETWEEN 2030 AND 2068 AND NOT contains({cell}, year({date})::VARCHAR)"
    if options.century == "1900":
        return f"({date} - to_years(CASE WHEN {is_unsure} THEN 100 ELSE 0 END))"
    if options.century is None:
        for (value,) in con.sql(f"SELECT {cell} FROM {cells.source} WHERE {is_unsure} LIMIT 1").fetchall():
            raise Error(
                f"{cells.place(i, value)} has {value!r}, whose year could be in either century. "
                "Give --century 1900 or --century 2000."
            )
    return date


def _spelled(cell: str, iso: str, order: str, options: ReadOptions) -> str:
    """Dates with points have the day first, unless the user says otherwise."""
    dates = ["%m.%d.%Y"] * (options.date_format == "mdy") + _ORDERS[order] + _CLEAR

    def parsed(patterns: list[str]) -> str:
        return f"try_strptime({cell}, {literal([date + time for date in patterns for time in _TIMES])})"

    year_first = f"coalesce({parsed(['%Y/%m/%d', '%Y.%m.%d', '%Y-%m-%d'])}, {iso})"
    return f"(CASE WHEN regexp_matches({cell}, '^[0-9]{{4}}') THEN {year_first} ELSE {parsed(dates)} END)"
