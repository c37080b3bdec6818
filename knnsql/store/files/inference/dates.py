"""Dates and times in the spellings that people use."""

from duckdb import DuckDBPyConnection

from knnsql.store.files.inference.conventions import Conventions
from knnsql.store.files.inference.shapes import ISO_DATES
from knnsql.store.files.options import ask
from knnsql.store.files.scan import cast, try_cast
from knnsql.store.quoting import Sql, sql

# A short year comes before a long one, which would read 24 as the year 24.
_CLEAR = ["%d %b %y", "%d %b %Y", "%d %B %y", "%d %B %Y", "%d-%b-%y", "%d-%b-%Y", "%d-%B-%Y"]
_CLEAR += ["%b %d, %Y", "%B %d, %Y", "%b %d %Y", "%B %d %Y"]
_ORDERS = {"dmy": "%d{0}%m{0}", "mdy": "%m{0}%d{0}"}
_YEAR_FIRST = ["%Y/%m/%d", "%Y.%m.%d", "%Y-%m-%d", "%Y年%m月%d日", "%Y년 %m월 %d일"]
_TIMES = ["", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p"]


def read_dates(con: DuckDBPyConnection, conventions: Conventions, i: int, cell: Sql) -> tuple[str, Sql] | None:
    """The type and the SQL of column i, if all of its values are dates."""
    cells, found, given = conventions.cells, conventions.found(i), conventions.options.date_format or ""
    type_ = "TIMESTAMPTZ" if "zoned" in found else "TIMESTAMP"
    iso = try_cast(cell, type_)
    if "%" in given:
        parsed = [sql(t"coalesce(try_strptime({cell}, {given}), {iso if found <= ISO_DATES else None})")]
    elif found <= ISO_DATES:
        parsed = [iso]
    else:
        parsed = [_spelled(cell, iso, order, given) for order in conventions.date_orders(i)]
    # A spreadsheet takes the years 30 to 68 for 1930 to 1968, and strptime for 2030 to 2068.
    date = parsed[0]
    is_short_year = t"year({date}) BETWEEN 2030 AND 2068 AND NOT contains({cell}, year({date})::VARCHAR)"
    is_short_year = t"false" if found <= ISO_DATES else is_short_year
    query = t"""
        SELECT count(a), bool_or(a <> a::DATE), min(cell) FILTER (a <> b), min(cell) FILTER (short)
        FROM (SELECT {cell} AS cell, {date} AS a, {parsed[-1]} AS b, {is_short_year} AS short FROM {cells.source})
    """
    [(count, has_time, either_order, either_century)] = con.sql(sql(query)).fetchall()
    if count != sum(cells.shapes[i][shape].cells for shape in found):
        return None
    if either_order:
        raise ask(
            f"{cells.locate(i, either_order)} has {either_order!r}, and no date in the column shows whether the day or "
            "the month comes first. Give --date-format dmy or --date-format mdy.",
            date_format="dmy",
        )
    if either_century and conventions.options.century is None:
        cause = f"{cells.locate(i, either_century)} has {either_century!r}, whose year could be in either century"
        raise ask(f"{cause}. Give --century 1900 or --century 2000.", century="1900")
    if either_century and conventions.options.century == "1900":
        date = sql(t"{date} - to_years(CASE WHEN {is_short_year} THEN 100 ELSE 0 END)")
    type_ = type_ if has_time or found & {"timestamp", "zoned"} else "DATE"
    return type_, cast(date, type_)


def _spelled(cell: Sql, iso: Sql, order: str, given: str) -> Sql:
    """Dates with points have the day first, unless the user says otherwise."""
    starts = [_ORDERS[order].format("/"), _ORDERS[order].format("-"), _ORDERS[given or "dmy"].format(".")]
    dates = [start + year for start in starts for year in ("%y", "%Y")] + _CLEAR

    def parsed(patterns: list[str]) -> Sql:
        return sql(t"try_strptime({cell}, {[date + time for date in patterns for time in _TIMES]})")

    year_first = t"coalesce({parsed(_YEAR_FIRST)}, {iso})"
    return sql(t"(CASE WHEN regexp_matches({cell}, '^[0-9]{{4}}') THEN {year_first} ELSE {parsed(dates)} END)")
