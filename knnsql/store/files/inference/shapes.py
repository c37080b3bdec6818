"""What the text of a cell looks like: the one rule for what is a number, a date or a missing value."""

import re
import unicodedata
from collections import defaultdict
from typing import NamedTuple

lazy from duckdb import DuckDBPyConnection

from knnsql.errors import Error
from knnsql.store.quoting import Sql, joined, sql
lazy from knnsql.store.files.cells import Cells
lazy from knnsql.store.files.scan import cell_at

_SIGN = "[-+−]?"
_INTEGER = "(0|[1-9][0-9]*)"
_LEAD = "[1-9][0-9]{0,2}"
_EXPONENT = "([eE][-+]?[0-9]{1,3})"
THOUSANDS_MARK = "[\u00a0\u202f\u2009'’ ]"  # One that cannot be a decimal mark.
_TIME = "[T ][0-9]{2}:[0-9]{2}(:[0-9]{2}(\\.[0-9]{1,6}0*)?)?"
_DATE = "[0-9]{4}-[0-9]{2}-[0-9]{2}"
_TOTAL = "(grand |sub-?)?totals?|sum|summe|gesamt(summe|ergebnis)?|totale|totaal|total général|итого|合计|合計"
_CLOCK = "( [0-9:]{4,8}( [AaPp][Mm])?)?"
_PAST_12 = "(1[3-9]|2[0-9]|3[01])"
_YEAR = "(/[0-9]{2}|[-/][0-9]{4})"

_ITEM = r"(np\.\w+\()?([-+]?(0|[1-9][0-9]{0,14})(\.[0-9]*)?([eE][-+]?[0-9]{1,3})?|-?inf|nan|null|none)\)?"

CODE_WITH_E = "[1-9][0-9]*E[0-9]{1,3}"  # A program that writes 1E5 for a number gives it a point or a sign.

MISSING = {"blank", "missing"}
SUMMED = {"integer", "point", "point_or_group"}
PLAIN = SUMMED | {"float", "float_or_code"}  # DuckDB casts these as they are.
INTEGERS = {"integer", "signed", "comma_groups", "point_groups", "address", "long"}
NUMBERS = PLAIN | INTEGERS | {"grouped_point", "comma", "grouped_comma", "comma_or_group"}
ISO_DATES = {"date", "timestamp", "zoned"}
DATES = ISO_DATES | {"dmy", "mdy", "spelled_date"}
SHORT_DATES = {"short_date"}  # 23.04.21 may have the year first, or be a version, so it needs a date format.
# The decimal mark that a shape shows.
MARKS = dict.fromkeys(["point", "grouped_point", "comma_groups"], ".")
MARKS |= dict.fromkeys(["comma", "grouped_comma", "point_groups", "address"], ",")

# A cell has the first shape that it matches.
_PATTERNS = {
    "integer": "-?(0|[1-9][0-9]{0,17})",
    "point_or_group": f"{_SIGN}{_LEAD}\\.[0-9]{{3}}",
    "point": f"[-+]?{_INTEGER}?\\.[0-9]+{_EXPONENT}?",
    "blank": "",
    "date": _DATE,
    "missing": "(?i)na|n/a|n\\.a\\.|nan|<na>|null|none|\\\\N|[-–—?.]|#(n/a|nv|div/0!|value!|ref!|name\\?|num!|null!)",
    "boolean": "true|false",
    "cased_boolean": "(?i)true|false",
    "total": f"(?i)({_TOTAL}) ?:?",
    "mean": "(?i)(average|avg|mean|mittelwert|durchschnitt|moyenne) ?:?",
    "list": rf"(?i)\[\s*({_ITEM}((\s*,\s*|\s+){_ITEM})*\s*)?\]",
    "text": "(?i)[^0-9i]*",
    "comma_or_group": f"{_SIGN}{_LEAD},[0-9]{{3}}",
    "comma": f"{_SIGN}{_INTEGER}?,[0-9]+{_EXPONENT}?",
    "grouped_comma": f"{_SIGN}{_LEAD}((\\.|{THOUSANDS_MARK})[0-9]{{3}})+,[0-9]+",
    "grouped_point": f"(−{_INTEGER}?|{_SIGN}{_LEAD}((,|{THOUSANDS_MARK})[0-9]{{3}})+)\\.[0-9]+{_EXPONENT}?",
    "comma_groups": f"{_SIGN}{_LEAD}(,[0-9]{{3}})+|{_SIGN}[1-9][0-9]?(,[0-9]{{2}})+,[0-9]{{3}}",
    "address": f"{_LEAD}(\\.(1[0-9][0-9]|2[0-4][0-9]|25[0-5])){{3}}",
    "point_groups": f"{_SIGN}{_LEAD}(\\.[0-9]{{3}})+",
    "signed": f"\\+(0|[1-9][0-9]{{0,6}})|−[0-9]{{1,18}}|{_SIGN}{_LEAD}([\u00a0\u202f\u2009'’][0-9]{{3}}){{1,5}}",
    "long": "-?[1-9][0-9]{18,}",
    "code": f"{_SIGN}([0-9]+(\\.[0-9]+)?|{_LEAD}( [0-9]{{3}})+)",
    "float_or_code": CODE_WITH_E,
    "float": f"(?i){_SIGN}({_INTEGER}(\\.|\\.?{_EXPONENT})|inf|infinity)",
    "timestamp": _DATE + _TIME,
    "zoned": f"{_DATE}{_TIME}(Z| UTC|[-+][0-9]{{2}}(:?[0-9]{{2}})?)",
    "dmy": f"{_PAST_12}[-/][0-9]{{1,2}}{_YEAR}{_CLOCK}",
    "mdy": f"[0-9]{{1,2}}[-/]{_PAST_12}{_YEAR}{_CLOCK}",
    "spelled_date": (
        "([0-9]{1,2}/[0-9]{1,2}/[0-9]{2}|[0-9]{1,2}[-/.][0-9]{1,2}[-/.][0-9]{4}|[0-9]{4}[-/.][0-9]{1,2}[-/.][0-9]{1,2}"
        "|[0-9]{1,2}[- ][A-Za-z]{3,9}[- ]([0-9]{2}){1,2}|[A-Za-z]{3,9} [0-9]{1,2},? [0-9]{4}"
        "|[0-9]{4}年[0-9]{1,2}月[0-9]{1,2}日|[0-9]{4}년 [0-9]{1,2}월 [0-9]{1,2}일)"
        f"{_CLOCK}"
    ),
    "short_date": f"[0-9]{{1,2}}[-.][0-9]{{1,2}}[-.][0-9]{{2}}{_CLOCK}",
}


class ShapeStats(NamedTuple):
    """The cells of one shape in one column."""

    cells: int
    example: str
    padded: bool
    total: float | None  # The sum and the maximum, of plain numbers only.
    most: float | None
    named: bool  # Whether one of them is the column's own name.
    ends_in_zero: bool | None  # As 1.10 does.
    is_long: bool  # Whether one is an integer with as many digits as DOUBLE may round.
    overflowing: str | None  # A cell with a number beyond any DOUBLE.


type Shapes = dict[str, ShapeStats]


def shape_of(cell: str) -> str:
    return next((shape for shape, pattern in _PATTERNS.items() if re.fullmatch(pattern, cell.strip())), "other")


def looks_like_number(text: str) -> bool:
    """Whether text is a number in any spelling that the reader knows, or an amount such as $900.00, 12% or (5)."""
    bare = re.sub(r"^\(?([-+−]?)[$€£¥₹]?\s*(.*?)\s*[%$€£¥₹]?\)?$", r"\1\2", unicodedata.normalize("NFKC", text).strip())
    return any(map(str.isdigit, bare)) and shape_of(bare) in (NUMBERS | {"code"}) - {"address"}


def numbers_in(row: list[str]) -> list[str]:
    return [cell.strip() for cell in row if looks_like_number(cell)]


def unambiguous(value: float) -> str:
    """A number as text that has one meaning. 34.125 could be 34125, so it becomes 34.125e0."""
    return f"{value!r}e0" if re.fullmatch(_PATTERNS["point_or_group"], repr(value)) else repr(value)


def overflow(location: str, value: str) -> Error:
    """Read as infinity, 1e400 would pass for a missing number."""
    cause = f"{location} has {value[:80]!r}, which is too large for a number"
    return Error(f"{cause}. The limit for a feature is 1e100. Correct it, or rescale the column.")


def matches(cell: Sql, shapes: set[str]) -> Sql:
    """Whether a cell matches the pattern of any of these shapes."""
    pattern = "|".join(f"(?:{_PATTERNS[shape]})" for shape in sorted(shapes))
    return sql(t"regexp_full_match({cell}, {pattern})")


def trimmed(cell: Sql) -> Sql:
    """A cell without the white space around it."""
    return sql(t"trim({cell}, ' \t\r\n\u00a0')")


def count_shapes(con: DuckDBPyConnection, cells: Cells) -> dict[int, Shapes]:
    """The shapes in each text column, by the column's position."""
    columns = [i for i, type_ in enumerate(cells.types) if type_ is None]
    shapes: dict[int, Shapes] = defaultdict(dict)
    if not columns:
        return shapes
    cases = (t"WHEN regexp_full_match(cell, {pattern}) THEN {i}" for i, pattern in enumerate(_PATTERNS.values()))
    names = list(_PATTERNS)

    def among(*some: str) -> Sql:
        return sql(t"shape IN ({sorted(map(names.index, some)):list})")

    query = t"""
        WITH written AS (
            SELECT unnest({columns}) AS position, unnest([{map(cell_at, columns):list}]) AS raw,
                unnest({[cells.names[i] for i in columns]}) AS name
            FROM {cells.source}
        ), bare AS (
            SELECT position, raw, name, CASE
                WHEN raw IS NULL THEN ''
                WHEN ascii(raw) BETWEEN 33 AND 126 AND ascii(right(raw, 1)) BETWEEN 33 AND 126 THEN raw
                ELSE {trimmed(sql(t"raw"))} END AS cell
            FROM written
        ), shaped AS (
            SELECT *, CASE {joined(cases, " ")} END AS shape FROM bare
        ), valued AS (
            SELECT *, CASE WHEN {among(*SUMMED)} THEN try_cast(cell AS DOUBLE) END AS value FROM shaped
        )
        SELECT position, shape, count(*), any_value(cell), count_if(raw <> cell) > 0, sum(value), max(value),
            bool_or(cell = name AND name <> ''),
            bool_or(CASE WHEN {among(*NUMBERS - INTEGERS)} AND ends_with(cell, '0') THEN cell ~ '.*[.,][0-9]+0' END),
            bool_or({among(*INTEGERS)} AND strlen(cell) > 15),
            any_value(CASE WHEN CASE
                WHEN {among(*SUMMED)} THEN isinf(value)
                WHEN {among("list")} THEN regexp_matches(cell, '[eE][+]?(309|3[1-9][0-9]|[4-9][0-9][0-9])')
                WHEN {among(*NUMBERS)} THEN regexp_matches(cell, '[0-9]')
                    AND isinf(try_cast(translate(cell, ',−', '.-') AS DOUBLE))
            END THEN cell END)
        FROM valued GROUP BY ALL
    """
    for position, shape, *stats in con.sql(sql(query)).fetchall():
        shapes[position]["other" if shape is None else names[shape]] = ShapeStats(*stats)
    return shapes
