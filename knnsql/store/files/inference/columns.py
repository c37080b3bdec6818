"""The type of a text column: the one that every cell has as it is written, or else text. See also `kinds`."""

from contextlib import suppress
from string.templatelib import Template
from typing import NamedTuple

from duckdb import DuckDBPyConnection

from knnsql.errors import Error
from knnsql.names import folded
from knnsql.store.files.inference.conventions import Conventions
from knnsql.store.files.inference.dates import read_dates
from knnsql.store.files.inference.shapes import (
    DATES,
    INTEGERS,
    MISSING,
    NUMBERS,
    PLAIN,
    SHORT_DATES,
    THOUSANDS_MARK,
    matches,
    overflow,
    trimmed,
)
from knnsql.store.files.kinds import PASSED_THROUGH
from knnsql.store.files.scan import cell_at, try_cast
from knnsql.store.quoting import Sql, literal, sql

# For each kind that is enforced: the shapes that serve, and the way out for a cell of another.
_REQUIRED = {
    "number": (NUMBERS | {"code"}, "Write it as a plain number"),
    "date": (DATES, "Write it as 2024-01-31, or give its pattern with --date-format"),
    "list": ({"list"}, "Write all of its numbers, as in [1.5, 2]"),
}
_MERGES = t"count(DISTINCT spelling) > count(DISTINCT number)"
# For each kind, when its numbers would lose too much of their spelling, so that the column stays text.
_RESPELLS = {
    "id": t"bool_or(number::VARCHAR <> spelling)",
    "category": t"{_MERGES} OR bool_or(regexp_matches(spelling, '[.,][0-9]+0$') AND typeof(number) = 'DOUBLE')",
    "unused": _MERGES,
    "copied": t"count(DISTINCT length(regexp_extract(spelling, '[.,]([0-9]+)$', 1))) > 1",
}


class Column(NamedTuple):
    """`sql` gives the values, and `text` the cells as text. A column with no value at all has no type."""

    type: str | None
    sql: Sql
    text: Sql
    fits_double: bool = False


def text_column(text: Sql) -> Column:
    return Column("VARCHAR", text, text)


class ColumnReader:
    """Builds the SQL for text column `i` of a file."""

    def __init__(self, con: DuckDBPyConnection, conventions: Conventions, i: int) -> None:
        self.con, self.conventions, self.cells, self.i = con, conventions, conventions.cells, i
        self.shapes, self.found, self.kind = self.cells.shapes[i], conventions.found(i), conventions.kinds[i]
        self.is_long = any(each.is_long for each in self.shapes.values())
        self.cell = trimmed(cell_at(i)) if any(each.padded for each in self.shapes.values()) else cell_at(i)
        text = cell_at(i) if self.kind in PASSED_THROUGH else self.cell
        if self.cells.is_grid and "blank" in self.shapes and self.kind != "verbatim":
            text = sql(t"nullif({text}, '')")
        if self.cells.file.format == "workbook" and "point" in self.shapes:
            text = sql(t"regexp_replace({text}, '^([-0-9.]+)e0$', '\\1')")
        self.text = text_column(text)
        if self.cells.pads_quotes or not self.shapes.keys() <= PLAIN | {"blank"}:
            # DuckDB moves the try_cast of a bare column into its CSV reader, where a failure is an error.
            self.cell = sql(t"nullif({self.cell}, '')")

    def column(self) -> Column:
        kind = "number" if self.kind == "exact" else self.kind
        if kind in ("text", "verbatim") or (kind == "copied" and "missing" in self.shapes):
            return self.text
        if not self.found:
            is_text = "missing" in self.shapes and kind not in (*_REQUIRED, "boolean")
            return self.text if is_text else Column(None, literal(None), self.text.sql)
        is_id = kind == "id" or (kind in (None, "unused") and folded(self.cells.names[self.i]) == "id")
        if is_id and self.found <= NUMBERS and self.found != {"integer"}:
            with suppress(Error):
                return self._unless_respelled(self._typed(None), "id")
            return self.text
        if kind in ("unused", "copied"):
            return self._passed_through(kind)
        column = self._typed(kind if kind in (*_REQUIRED, "boolean") else None)
        if kind in ("category", "class"):
            return self._unless_respelled(column, "category")
        if "comma" in self.found and self.conventions.expects_point and kind is None:
            return self._unless_respelled(column, "unused")
        return self._exact(column) if self.kind == "exact" else column

    def _passed_through(self, kind: str) -> Column:
        """1.10 stays 1.10: in a copied column as DECIMAL, if every cell has as many places."""
        if not self.cells.is_grid or self.found & {"list", "float_or_code"} or (self.is_long and self.found - INTEGERS):
            return self.text
        try:
            column = self._typed(None)
        except Error:
            return self.text
        if column.type != "DOUBLE" or not any(each.ends_in_zero for each in self.shapes.values()):
            return column
        column = self._unless_respelled(column, kind)
        return self._exact(column, otherwise=self.text) if kind == "copied" else column

    def _unless_respelled(self, column: Column, rule: str) -> Column:
        if column.type not in ("BIGINT", "DOUBLE"):
            return column
        query = t"""
            SELECT {_RESPELLS[rule]}
            FROM (SELECT {trimmed(column.text)} AS spelling, {column.sql} AS number FROM {self.cells.source})
            WHERE number IS NOT NULL
        """
        [(is_respelled,)] = self.con.sql(sql(query)).fetchall()
        if self.kind == "class":  # NA is no class.
            column = column._replace(text=sql(t"CASE WHEN {column.sql} IS NOT NULL THEN {column.text} END"))
        return text_column(column.text) if is_respelled else column

    def _exact(self, number: Column, otherwise: Column | None = None) -> Column:
        """DOUBLE as DECIMAL, unless it has exponents or more digits than that holds."""
        if number.type != "DOUBLE":
            return number
        type_ = decimal_for(self.con, sql(t"SELECT {self._digits()} FROM {self.cells.source}"))
        return Column(type_, try_cast(self._digits(), type_), number.text) if type_ else otherwise or number

    def _typed(self, kind: str | None) -> Column:
        """The column as `kind`, or as whichever type all of its cells have."""
        found, text = self.found, self.text.sql
        given = self.conventions.options.date_format or ""
        may_be_dates = kind in (None, "date") and (found <= (DATES | SHORT_DATES if given else DATES) or "%" in given)
        if may_be_dates and (dates := read_dates(self.con, self.conventions, self.i, self.cell)):
            return Column(*dates, text)
        is_number = kind in (None, "number", "boolean") and self.conventions.is_numeric(self.i)
        if is_number or (kind in (None, "list") and found == {"list"}):
            for value in filter(None, (each.overflowing for each in self.shapes.values())):
                raise overflow(self.cells.locate(self.i, value), value)
            return self._number(kind == "number") if is_number else Column("DOUBLE[]", _list(self.cell), text)
        if (kind is None and found == {"boolean"}) or (kind == "boolean" and found <= {"boolean", "cased_boolean"}):
            return Column("BOOLEAN", try_cast(self.cell, "BOOLEAN"), text)
        if kind == "boolean":
            return text_column(sql(t"CASE WHEN NOT {matches(self.cell, MISSING)} THEN {text} END"))
        if kind in _REQUIRED:
            serving, way_out = _REQUIRED[kind]
            value = min(self.shapes[shape] for shape in found - serving or found).example  # Of the rarest shape.
            raise Error(f"{self.cells.locate(self.i, value)} has {value!r}, but the model needs a {kind}. {way_out}.")
        return self.text

    def _number(self, may_round: bool) -> Column:
        """BIGINT or DOUBLE. Unless `may_round`, an integer that these would change makes it DECIMAL or text."""

        def has(condition: Template) -> bool:
            query = sql(t"FROM {self.cells.source} WHERE {condition} LIMIT 1")
            return self.is_long and bool(self.con.sql(query).fetchall())

        digits, mark = self._digits(), self.conventions.decimal_mark(self.i)
        if self.found <= INTEGERS | {"point_or_group" if mark == "," else "comma_or_group"}:
            integer = try_cast(digits, "BIGINT")
            if "long" not in self.found or not has(t"{integer} IS NULL AND length({digits}) > 18"):
                return Column("BIGINT", integer, self.text.sql, not self.is_long)
            if not may_round:
                return self.text
        number = Column("DOUBLE", try_cast(digits, "DOUBLE"), self.text.sql)
        is_rounded = not may_round and has(t"regexp_full_match({digits}, '[-+]?[0-9]{{15,}}[1-9]0*')")
        return self._exact(number, otherwise=self.text) if is_rounded else number

    def _digits(self) -> Sql:
        """A number's text with a decimal point and no thousands marks."""
        mark, cell = self.conventions.decimal_mark(self.i), self.cell
        signed = sql(t"replace({cell}, '−', '-')")
        if self.found <= PLAIN and mark == ".":
            return signed if self.found & {"point_or_group", "float"} else cell
        bare = t"regexp_replace({signed}, {THOUSANDS_MARK}, '', 'g')"
        one_group = "[^0-9]?[1-9][0-9]{0,2}" + ("\\." if mark == "," else ",") + "[0-9]{3}"
        only_groups = f"[^,]*\\.[^,]*\\.[^,]*|[^.]*,[^.]*,[^.]*|{one_group}"
        return sql(
            t"CASE WHEN regexp_full_match({cell}, {only_groups}) THEN translate({bare}, '.,', '') "
            t"WHEN regexp_matches({cell}, ',[^.]*$') THEN translate({bare}, ',.', '.') "
            t"ELSE replace({bare}, ',', '') END"
        )


def decimal_for(con: DuckDBPyConnection, numbers: Sql) -> str | None:
    """The DECIMAL type for a query's numbers, which are text. None if they have exponents or too many digits."""
    query = t"""
        SELECT max(length(regexp_extract(n, '[0-9]+'))), max(length(regexp_extract(n, '\\.([0-9]*)', 1))),
            bool_or(NOT regexp_full_match(n, '[-+0-9.]+(e0)?'))
        FROM ({numbers}) AS numbers(n) WHERE try_cast(n AS DOUBLE) IS NOT NULL
    """
    [(digits, places, has_exponent)] = con.sql(sql(query)).fetchall()
    fits = digits is not None and not has_exponent and digits + places <= 38
    return sql(t"DECIMAL({18 if digits + places <= 18 else 38},{places})") if fits else None


def _list(cell: Sql) -> Sql:
    """A list of numbers as DuckDB, JSON, Python or NumPy prints it."""
    bare = t"regexp_replace(lower({cell}), 'np\\.\\w+\\(', '', 'g')"
    items = t"regexp_extract_all({bare}, '[^][,)\\s]+')"
    return sql(t"CASE WHEN starts_with({cell}, '[') THEN try_cast({items} AS DOUBLE[]) END")
