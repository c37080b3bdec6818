"""The type of a text column: the one that every cell has as it is written, or else text."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from knnsql.errors import Error
from knnsql.names import folded
from knnsql.store.files.cells import THREE_PLACES, Cells
from knnsql.store.files.dates import read_dates
from knnsql.store.files.digits import EXACT_UP_TO, decimal_for, overflow
from knnsql.store.files.options import AmbiguousFormat, ReadOptions
from knnsql.store.files.shapes import ABSENT, DATES, GAPS, NUMBERS, PLAIN, WHOLE, Shapes, trimmed
from knnsql.store.quoting import literal

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

_BOOLEANS = {"boolean", "cased_boolean"}
# For each kind that a model can need: the shapes that serve, and the way out for a cell of another.
_NEEDS = {
    "number": (NUMBERS | {"code"}, "Write it as a plain number"),
    "date": (DATES, "Write it as 2024-01-31, or give its pattern with --date-format"),
    "boolean": (_BOOLEANS, "Write it as true or false"),
    "list": ({"list"}, "Write all of its numbers, as in [1.5, 2]"),
}
PASSED_ON = ("unused", "carried", "verbatim")  # The kinds of column that are never a reason to stop.
_EVIDENCE = {"point": ".", "grouped_point": ".", "comma_groups": ".", "comma": ",", "point_groups": ","}


class Column(NamedTuple):
    """`sql` gives the values, and `text` the cells as text. A column with no value at all has no type.

    `is_short` is whether its numbers are known to fit a DOUBLE.
    """

    type: str | None
    sql: str
    text: str
    is_short: bool = False


def kinds_of(wanted: Mapping[str, str] | None) -> dict[str, str]:
    return {folded(name): kind for name, kind in (wanted or {}).items()}


class Typing:
    """Types the text columns of one file, and keeps what they tell of how it was written."""

    def __init__(self, con: "DuckDBPyConnection", cells: Cells, shapes: dict[int, Shapes], options: ReadOptions):
        self.con, self.cells, self.shapes, self.options = con, cells, shapes, options
        numeric = [seen for seen in shapes.values() if seen.keys() <= NUMBERS | ABSENT]
        self.marks = _marks(shape for seen in numeric for shape in seen)
        self.shown_marks: set[str] = set()
        self.shown_orders: dict[str, str] = {}  # By the folded name of a column of dates.
        self.assumed: dict[int, str] = {}  # A cell such as 1.234, where only the format makes its point decimal.

    def column(self, i: int, wanted: str | None) -> Column:
        """`wanted` is what the caller knows: a kind that a model needs, None for nothing, or one of these.

        "exact" is a number with all its digits. "unused" is typed where nothing is in doubt, "carried" only where it
        would also be written out as it was read, and "verbatim" never. "category" and "class" are numbers only where
        that keeps their spellings apart, and "id" only where it keeps every spelling. A column called id is taken for
        one, unless it is wanted as "any" type.
        """
        is_id = wanted == "id" or (wanted in (None, "unused") and folded(self.cells.names[i].strip()) == "id")
        wanted = None if wanted in ("id", "any") else wanted
        found = self.shapes[i].keys() - ABSENT
        if is_id and found <= NUMBERS and not found <= {"whole"}:
            return self._id(i, wanted)
        return self._column(i, wanted)

    def _id(self, i: int, wanted: str | None) -> Column:
        """Numbers if each prints as it was written, and else text."""
        with suppress(Error):
            number = self._column(i, wanted)
            is_bent = f"({number.sql})::VARCHAR <> {trimmed(number.text)}"
            if not self.con.sql(f"SELECT 1 FROM {self.cells.source} WHERE {is_bent} LIMIT 1").fetchall():
                return number
        return self._column(i, "text")

    def _column(self, i: int, wanted: str | None) -> Column:
        seen, raw = self.shapes[i], f"c{i}"
        if wanted == "exact":
            return self._exact(self._column(i, "number"))
        if wanted == "carried":
            return self._carried(i, self._column(i, "unused"))
        if wanted in ("category", "class"):
            return self._spelled(self._column(i, None), keeps_missing=wanted == "class")
        if wanted == "verbatim":
            return Column("VARCHAR", raw, raw)
        cell = trimmed(raw) if any(each.padded for each in seen.values()) else raw
        text = raw if wanted == "unused" else cell
        if self.cells.is_grid and "blank" in seen:
            text = f"nullif({text}, '')"
        if self.cells.file.format == "workbook" and "point" in seen:
            text = f"regexp_replace({text}, '^({THREE_PLACES})e0$', '\\1')"
        found = seen.keys() - ABSENT
        if self.cells.pads_quotes or not seen.keys() <= PLAIN | {"blank"}:
            # DuckDB moves the try_cast of a bare column into its CSV reader, where a failure is an error.
            cell = f"nullif({cell}, '')"
        if not found:
            is_text = "missing" in seen and wanted not in _NEEDS
            return Column("VARCHAR", text, text) if is_text or wanted == "text" else Column(None, "NULL", text)

        typed = None
        if wanted == "unused":
            with suppress(Error):
                typed = self._typed(i, cell, found, None) if self.cells.is_grid and not _in_doubt(seen) else None
        elif wanted != "text":
            typed = self._typed(i, cell, found, wanted)
        if typed is None and wanted in _NEEDS:
            serving, way_out = _NEEDS[wanted]
            strays = found - serving
            value = seen[min(strays or found, key=lambda shape: seen[shape].cells)].example
            raise Error(f"{self.cells.place(i, value)} has {value!r}, but the model needs a {wanted}. {way_out}.")
        column = Column(*(typed or ("VARCHAR", text)), text, is_short=not _is_long(seen))
        return self._unrounded(column) if wanted is None and _is_long(seen) else column

    def _unrounded(self, number: Column) -> Column:
        """Fractions beside a whole number that DOUBLE would round: as DECIMAL, or as text if that cannot hold them."""
        if number.type != "DOUBLE":
            return number
        rounded = f"regexp_full_match({_uncast(number)}, '[-+]?[0-9]{{15,}}[1-9]0*')"
        if not self.con.sql(f"SELECT 1 FROM {self.cells.source} WHERE {rounded} LIMIT 1").fetchall():
            return number
        exact = self._exact(number)
        return Column("VARCHAR", number.text, number.text) if exact.type == "DOUBLE" else exact

    def _spelled(self, column: Column, keeps_missing: bool) -> Column:
        """Text where a number would lose a code's spelling, as with 3.10, or would make one code of two."""
        if column.type not in ("BIGINT", "DOUBLE"):
            return column
        [(is_bent,)] = self.con.sql(f"""
            SELECT count(DISTINCT spelling) > count(DISTINCT number)
                OR bool_or(regexp_matches(spelling, '[.,][0-9]+0$') AND {column.type == "DOUBLE"})
            FROM (SELECT {column.text} AS spelling, {column.sql} AS number FROM {self.cells.source})
            WHERE number IS NOT NULL
        """).fetchall()
        text = f"CASE WHEN {column.sql} IS NOT NULL THEN {column.text} END" if keeps_missing else column.text
        return Column("VARCHAR", text, text) if is_bent else column._replace(text=text)

    def _exact(self, number: Column) -> Column:
        """Fractions as DECIMAL, unless they have exponents or more digits than it holds."""
        if number.type != "DOUBLE":
            return number
        type_ = decimal_for(self.con, f"SELECT {_uncast(number)} FROM {self.cells.source}")
        return Column(type_, f"try_cast({_uncast(number)} AS {type_})", number.text) if type_ else number

    def _carried(self, i: int, column: Column) -> Column:
        """NA stays NA, and 1.10 stays 1.10: as DECIMAL if every cell has as many places, and else as text."""
        as_text = Column("VARCHAR", column.text, column.text)
        if "missing" in self.shapes[i]:
            return as_text
        if column.type != "DOUBLE":
            return column
        [(ends_in_zero, spellings)] = self.con.sql(f"""
            SELECT bool_or(regexp_full_match(places, '.+0')), count(DISTINCT length(places))
            FROM (
                SELECT regexp_extract({trimmed(column.text)}, '[.,]([0-9]+)$', 1) AS places
                FROM {self.cells.source} WHERE {column.sql} IS NOT NULL
            )
        """).fetchall()
        if not ends_in_zero:
            return column
        exact = self._exact(column)
        return exact if spellings == 1 and exact.type != "DOUBLE" else as_text

    def _typed(self, i: int, cell: str, found: set[str], wanted: str | None) -> tuple[str, str] | None:
        values = sum(self.shapes[i][shape].cells for shape in found)
        has_pattern = "%" in (self.options.date_format or "")
        may_be_dates = wanted in (None, "date") and (found <= DATES or has_pattern)
        if may_be_dates and (dates := read_dates(self.con, self.cells, i, cell, found, values, self.options)):
            if dates.order:
                self.shown_orders[folded(self.cells.names[i].strip())] = dates.order
            return dates.type, dates.sql
        if wanted in (None, "number") and found <= NUMBERS | ({"code"} if wanted == "number" else set()):
            if number := self._number(i, cell, found, wanted):
                self._refuse_overflow(i)
                self.shown_marks |= self._telling(_marks(found))
            return number
        if wanted in (None, "list") and found == {"list"}:
            self._refuse_overflow(i)
            return "DOUBLE[]", _list(cell)
        if found <= {None: {"boolean"}, "boolean": _BOOLEANS}.get(wanted, set()):
            return "BOOLEAN", f"try_cast({cell} AS BOOLEAN)"
        return None

    def _refuse_overflow(self, i: int) -> None:
        for value in filter(None, (each.overflowing for each in self.shapes[i].values())):
            raise overflow(self.cells.place(i, value), value)

    def _number(self, i: int, cell: str, found: set[str], wanted: str | None) -> tuple[str, str] | None:
        if wanted != "number" and found - WHOLE == {"float_or_code"}:
            return None  # 12E3 is a part number, unless a fraction or another exponent stands beside it.
        if self.cells.delimiter != ";" and self.options.decimal != "," and wanted != "number":
            if "comma" in found and "." in self.marks - _marks(found) and self.cells.file.format != "workbook":
                return None  # "1,2" beside a column of 2.5 is a list.
            if found == {"point_groups"} and not any("comma" in seen for seen in self.shapes.values()):
                return None  # 192.168.100.200 is an address.

        unsure = found & {"point_or_group", "comma_or_group"}
        mark = self._mark(i, found, min(unsure)) if unsure else "."
        is_whole = found <= WHOLE | {"point_or_group" if mark == "," else "comma_or_group"}
        cell = f"replace({cell}, '−', '-')" if found & {"point_or_group", "float"} else cell
        if not (found <= PLAIN and mark == "."):
            cell = _plain(cell, mark)
        if is_whole and "long" in found:
            too_long = f"SELECT count_if(try_cast({cell} AS BIGINT) IS NULL AND length({cell}) > 18)"
            if self.con.sql(f"{too_long} FROM {self.cells.source}").fetchall()[0][0]:
                if wanted != "number":
                    return None
                is_whole = False
        type_ = "BIGINT" if is_whole else "DOUBLE"
        return type_, f"try_cast({cell} AS {type_})"

    def _mark(self, i: int, found: set[str], unsure: str) -> str:
        """The decimal mark for cells such as 34.500: as given, or as other cells show, or as the format has it."""
        if i in self.cells.beyond_double:
            return "."
        if self.options.decimal:
            return self.options.decimal
        for marks in (_marks(found), self._telling(self.marks)):
            if len(marks) == 1:
                return min(marks)
        value = self.shapes[i][unsure].example
        if (self.cells.delimiter == "," or not self.cells.is_grid) and "comma_or_group" not in found:
            self.assumed[i] = value
            return "."
        raise either_mark(self.cells.place(i, value), value)

    def _telling(self, marks: set[str]) -> set[str]:
        """A sheet's number cells say nothing of how its text was typed."""
        return marks - {"."} if self.cells.file.format == "workbook" else marks


def either_mark(place: str, value: str, reason: str = "") -> AmbiguousFormat:
    written, other = (".", ",") if "." in value else (",", ".")
    return AmbiguousFormat(
        f"{place} has {value!r}, which could be {float(_digits(value, '.')):g} or {_digits(value, '')}{reason}. "
        f"Give --decimal '{written}' for the first, or --decimal '{other}' for the second.",
        "decimal",
    )


def _uncast(number: Column) -> str:
    """SQL for the text that a column of DOUBLE is cast from."""
    return number.sql.removeprefix("try_cast(").removesuffix(" AS DOUBLE)")


def _in_doubt(seen: Shapes) -> bool:
    """Whether a type could change what cells mean: the part number 12E3, or 17 digits in a column of fractions."""
    return bool(seen.keys() & {"list", "float_or_code"}) or (_is_long(seen) and not seen.keys() <= WHOLE | ABSENT)


def _is_long(seen: Shapes) -> bool:
    return any((each.size or 0) >= EXACT_UP_TO for each in seen.values())


def _marks(shapes: Iterable[str]) -> set[str]:
    return {_EVIDENCE[shape] for shape in shapes if shape in _EVIDENCE}


def _list(cell: str) -> str:
    """SQL for a list of numbers as DuckDB, JSON, Python or NumPy prints it."""
    bare = f"regexp_replace(lower({cell}), 'np\\.\\w+\\(', '', 'g')"
    items = f"regexp_extract_all({bare}, '[^][,)\\s]+')"
    return f"CASE WHEN starts_with({cell}, '[') THEN try_cast({items} AS DOUBLE[]) END"


def _digits(value: str, mark: str) -> str:
    return value.replace("−", "-").replace(",", ".").replace(".", mark)


def _plain(cell: str, mark: str) -> str:
    """SQL for a number with a decimal point and no thousands marks. `mark` decides only where a cell does not."""
    bare = f"regexp_replace(replace({cell}, '−', '-'), {literal(GAPS)}, '', 'g')"
    three = "|[^0-9]?[1-9][0-9]{0,2}" + ("\\." if mark == "," else ",") + "[0-9]{3}"
    only_groups = literal("[^,]*\\.[^,]*\\.[^,]*|[^.]*,[^.]*,[^.]*" + three)
    return (
        f"CASE WHEN regexp_full_match({cell}, {only_groups}) THEN translate({bare}, '.,', '') "
        f"WHEN regexp_matches({cell}, ',[^.]*$') THEN translate({bare}, ',.', '.') ELSE replace({bare}, ',', '') END"
    )
