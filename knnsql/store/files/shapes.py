"""What the cells of each text column look like, counted in one pass over the whole file."""

from collections import defaultdict
from typing import TYPE_CHECKING, NamedTuple

from knnsql.store.files.cells import Cells
from knnsql.store.quoting import literal

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

_SIGN = "[-+−]?"
_WHOLE = "(0|[1-9][0-9]*)"
_LEAD = "[1-9][0-9]{0,2}"
_EXPONENT = "([eE][-+]?[0-9]{1,3})"
GAPS = "[\u00a0\u202f\u2009'’ ]"
_TIME = "[T ][0-9]{2}:[0-9]{2}(:[0-9]{2}(\\.[0-9]{1,6}0*)?)?"
_DATE = "[0-9]{4}-[0-9]{2}-[0-9]{2}"
TOTAL = "(?i)((grand |sub-?)?totals?|sum|summe|gesamt(summe|ergebnis)?|totale|totaal|total général|итого|合计|合計) ?:?"
MEAN = "(?i)(average|avg|mean|mittelwert|durchschnitt|moyenne) ?:?"

_ITEM = r"(np\.\w+\()?([-+]?(0|[1-9][0-9]{0,14})(\.[0-9]*)?([eE][-+]?[0-9]{1,3})?|-?inf|nan|null|none)\)?"

CODE_WITH_E = "[1-9][0-9]*E[0-9]{1,3}"  # A program that writes 1E5 for a number gives it a point or a sign.

ABSENT = {"blank", "missing"}
PLAIN = {"whole", "point", "point_or_group", "float", "float_or_code"}
WHOLE = {"whole", "signed", "comma_groups", "point_groups", "long"}
NUMBERS = PLAIN | WHOLE | {"grouped_point", "comma", "comma_or_group"}
DATES = {"date", "timestamp", "zoned", "spelled_date"}

# A cell has the first shape that it matches.
_PATTERNS = {
    "whole": "-?(0|[1-9][0-9]{0,17})",
    "point_or_group": f"{_SIGN}{_LEAD}\\.[0-9]{{3}}",
    "point": f"[-+]?{_WHOLE}?\\.[0-9]+{_EXPONENT}?",
    "blank": "",
    "missing": "(?i)na|n/a|n\\.a\\.|nan|<na>|null|none|\\\\N|[-–—?.]|#(n/a|nv|div/0!|value!|ref!|name\\?|num!|null!)",
    "boolean": "true|false",
    "cased_boolean": "(?i)true|false",
    "total": TOTAL,
    "mean": MEAN,
    "list": rf"(?i)\[\s*({_ITEM}((\s*,\s*|\s+){_ITEM})*\s*)?\]",
    "text": "(?i)[^0-9i]*",
    "comma_or_group": f"{_SIGN}{_LEAD},[0-9]{{3}}",
    "comma": f"{_SIGN}({_WHOLE}?,[0-9]+{_EXPONENT}?|{_LEAD}((\\.|{GAPS})[0-9]{{3}})+,[0-9]+)",
    "grouped_point": f"(−{_WHOLE}?|{_SIGN}{_LEAD}((,|{GAPS})[0-9]{{3}})+)\\.[0-9]+{_EXPONENT}?",
    "comma_groups": f"{_SIGN}{_LEAD}(,[0-9]{{3}})+|{_SIGN}[1-9][0-9]?(,[0-9]{{2}})+,[0-9]{{3}}",
    "point_groups": f"{_SIGN}{_LEAD}(\\.[0-9]{{3}})+",
    "signed": f"\\+(0|[1-9][0-9]{{0,6}})|−[0-9]{{1,18}}|{_SIGN}{_LEAD}([\u00a0\u202f\u2009'’][0-9]{{3}}){{1,5}}",
    "long": "-?[1-9][0-9]{18,}",
    "code": f"{_SIGN}([0-9]+(\\.[0-9]+)?|{_LEAD}( [0-9]{{3}})+)",
    "float_or_code": CODE_WITH_E,
    "float": f"(?i){_SIGN}({_WHOLE}(\\.|\\.?{_EXPONENT})|inf|infinity)",
    "date": _DATE,
    "timestamp": _DATE + _TIME,
    "zoned": f"{_DATE}{_TIME}(Z| UTC|[-+][0-9]{{2}}(:?[0-9]{{2}})?)",
    "spelled_date": (
        "([0-9]{1,2}/[0-9]{1,2}/[0-9]{2}|[0-9]{1,2}[-/.][0-9]{1,2}[-/.][0-9]{4}|[0-9]{4}[-/.][0-9]{1,2}[-/.][0-9]{1,2}"
        "|[0-9]{1,2}[- ][A-Za-z]{3,9}[- ]([0-9]{2}){1,2}|[A-Za-z]{3,9} [0-9]{1,2},? [0-9]{4})"
        "( [0-9:]{4,8}( [AaPp][Mm])?)?"
    ),
}


class Seen(NamedTuple):
    """The cells of one shape in one column. `total` and `most` are of those that are plain numbers.

    `named` is whether one of them is the column's own name. `size` is the largest magnitude of a whole number, and
    `overflowing` a cell with a number beyond any DOUBLE.
    """

    cells: int
    example: str
    padded: bool
    total: float | None
    most: float | None
    named: bool
    size: float | None
    overflowing: str | None


Shapes = dict[str, Seen]


def pattern_of(shapes: set[str]) -> str:
    """A regular expression for the cells of any of these shapes."""
    return "|".join(f"(?:{pattern})" for shape, pattern in _PATTERNS.items() if shape in shapes)


def trimmed(cell: str) -> str:
    """SQL for a cell without the white space around it."""
    return f"trim({cell}, ' \t\r\n\u00a0')"


def count_shapes(con: "DuckDBPyConnection", cells: Cells) -> dict[int, Shapes]:
    """The shapes in each text column, by the column's position."""
    columns = [i for i, type_ in enumerate(cells.types) if type_ is None]
    shapes: dict[int, Shapes] = defaultdict(dict)
    if not columns:
        return shapes
    cases = " ".join(
        f"WHEN regexp_full_match(cell, {literal(pattern)}) THEN {i}" for i, pattern in enumerate(_PATTERNS.values())
    )
    names = list(_PATTERNS)

    def among(*some: str) -> str:
        return f"shape IN ({', '.join(str(names.index(name)) for name in sorted(some))})"

    is_plain = among("whole", "point_or_group", "point")
    counted = con.sql(f"""
        WITH written AS (
            SELECT unnest({columns}) AS position, unnest([{", ".join(f"c{i}" for i in columns)}]) AS raw,
                unnest({literal([cells.names[i] for i in columns])}) AS name
            FROM {cells.source}
        ), bare AS (
            SELECT position, raw, name, CASE
                WHEN raw IS NULL THEN ''
                WHEN ascii(raw) BETWEEN 33 AND 126 AND ascii(right(raw, 1)) BETWEEN 33 AND 126 THEN raw
                ELSE {trimmed("raw")} END AS cell
            FROM written
        ), shaped AS (
            SELECT *, CASE {cases} END AS shape FROM bare
        ), valued AS (
            SELECT *, CASE WHEN {is_plain} THEN try_cast(cell AS DOUBLE) END AS value FROM shaped
        )
        SELECT position, shape, count(*), any_value(cell), count_if(raw <> cell) > 0, sum(value), max(value),
            bool_or(cell = name AND name <> ''), max(CASE
                WHEN {among("whole")} THEN abs(value)
                WHEN {among(*WHOLE)}
                    THEN try_cast(regexp_replace(cell, '[^0-9]', '', 'g') AS DOUBLE)
            END), any_value(CASE WHEN CASE
                WHEN {is_plain} THEN isinf(value)
                WHEN {among("list")}
                    THEN regexp_matches(cell, '[eE][+]?(309|3[1-9][0-9]|[4-9][0-9][0-9])')
                WHEN {among(*NUMBERS)} THEN regexp_matches(cell, '[0-9]')
                    AND isinf(try_cast(translate(cell, ',−', '.-') AS DOUBLE))
            END THEN cell END)
        FROM valued GROUP BY ALL
    """).fetchall()
    for position, shape, *seen in counted:
        shapes[position]["other" if shape is None else names[shape]] = Seen(*seen)
    return shapes
