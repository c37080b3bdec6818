"""Rows that stand among the values but are none: a rule, the header again, units, a footnote."""

import re
from typing import TYPE_CHECKING

from knnsql.errors import Error
from knnsql.names import folded
from knnsql.store.files.cells import Cells, Row
from knnsql.store.files.header import HEAD, filled, numbers
from knnsql.store.files.options import ReadOptions
from knnsql.store.files.shapes import ABSENT, DATES, MEAN, NUMBERS, TOTAL, Shapes, pattern_of, trimmed
from knnsql.store.quoting import literal

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

_VALUES = NUMBERS | DATES | {"code", "list"}
_NO_WORDS = _VALUES | ABSENT | {"total", "mean"}
_MOST = 1000  # A column with more words than this is a column of words.
_NOTE_START = r"[*†‡©¹²³]+ ?\w|[^\W\d][\w ]*: |(\(\w\)|\[\w\]|\w\)) "  # As in * a, Source: a, and (1) a.


def find_notes(
    con: "DuckDBPyConnection", cells: Cells, shapes: dict[int, Shapes], options: ReadOptions, kinds: dict[str, str]
) -> set[int]:
    """The lines to leave out. A rule or a repeated header plainly is no data; other words are asked about."""
    if options.notes == "keep" or len(cells.names) < 2:
        return set()
    names = _bare(cells.names)
    repeats = any(each.named for each in shapes[len(names) - 1].values()) and not numbers(names)
    worded = _worded(con, cells, {i: seen for i, seen in shapes.items() if kinds.get(folded(cells.names[i])) != "text"})
    lines = _rule(con, cells, shapes)
    below = dict(_footnotes(cells)) if _ends_in_lone_cell(con, cells, shapes) else {}
    doubtful: list[Row] = []
    footnotes: list[Row] = []
    is_top = True
    for line, cells_of_line in cells.rows() if repeats or worded else ():
        row = _bare(cells_of_line)
        if line in lines or line in below or not filled(row):
            continue
        columns = worded.get(tuple(row), 0)
        if repeats and row == names:
            lines.add(line)
        elif columns > 1 or (columns and is_top):
            doubtful.append((line, row))
        elif columns and len(filled(row)) == 1:
            footnotes.append((line, row))
        else:
            is_top, footnotes = False, []
    doubtful += [*footnotes, *below.items()]
    if doubtful and options.notes != "drop":
        line, row = min(doubtful)
        cause = "and may be a footnote" if line in below else "where other rows have numbers or dates"
        raise Error(
            f"{cells.file.name}, {cells.unit} {line} has only words {cause}: "
            f"{', '.join(filled(row)[:6])[:80]}. Give --notes drop to leave out such rows, as with units or a "
            f"footnote, --notes keep if it is a row like the others, or --header-line {line} if these are the names."
        )
    return lines | {line for line, _ in doubtful}


def _ends_in_lone_cell(con: "DuckDBPyConnection", cells: Cells, shapes: dict[int, Shapes]) -> bool:
    """Whether the last row has one cell. The file is scanned only if that could be a cell of words."""
    full = [seen for seen in shapes.values() if "blank" not in seen]
    if len(full) > 1 or not any(seen.keys() - _NO_WORDS for seen in full or shapes.values()):
        return False
    are_filled = ", ".join(f"{trimmed(f'c{i}')} <> ''" for i in range(len(cells.names)))
    [(last,)] = con.sql(f"""
        SELECT arg_max(filled, position)
        FROM (
            SELECT len(list_filter([{are_filled}], lambda it: it)) AS filled, row_number() OVER () AS position
            FROM {cells.source}
        )
        WHERE filled > 0
    """).fetchall()
    return bool(last == 1)


def _footnotes(cells: Cells) -> list[Row]:
    """The lone cells that end a table, from the first that is unlike a value of its column.

    Such a cell follows the table's only empty row, starts as a note does, or is a sentence longer than any above it.
    """
    lone: list[Row] = []
    spaces = [0] * len(cells.names)
    end, is_unbroken = 0, True
    for line, row in cells.rows():
        if len(filled(row)) > 1:
            is_unbroken = is_unbroken and (not end or line == end + len(lone) + 1)
            lone, end = [], line + "".join(row).count("\n") * (cells.unit == "line")
            spaces = [max(most, cell.strip().count(" ")) for most, cell in zip(spaces, row, strict=True)]
        elif filled(row):
            lone.append((line, row))
    for at, (line, row) in enumerate(lone if end else []):
        [(i, cell)] = [(i, cell.strip()) for i, cell in enumerate(row) if cell.strip()]
        if not re.search(r"[^\W\d]{2}", cell) or any(re.fullmatch(label, cell) for label in (TOTAL, MEAN)):
            continue
        is_apart = is_unbroken and line > end + at + 1
        if is_apart or re.match(_NOTE_START, cell) or cell.count(" ") > max(spaces[i], 2):
            return lone[at:]
    return []


def _rule(con: "DuckDBPyConnection", cells: Cells, shapes: dict[int, Shapes]) -> set[int]:
    """The line below the header, if it holds only dashes."""
    if all(seen.keys() & {"blank", "missing", "text"} for seen in shapes.values()):
        head = con.sql(f"SELECT coalesce(COLUMNS(*), '') FROM {cells.source} LIMIT {HEAD}").fetchall()
        first = next(filter(None, (filled(list(row)) for row in head)), [])
        if len(first) > 1 and all(re.fullmatch(r":?[-–—=]+:?", cell) for cell in first):
            return {next(line for line, row in cells.rows() if filled(row))}
    return set()


def _bare(row: list[str]) -> list[str]:
    """Files that were joined end to end have a byte-order mark, and so stray quotes, in each header."""
    return [cell.strip().lstrip("\ufeff").strip('"') for cell in row]


def _worded(con: "DuckDBPyConnection", cells: Cells, shapes: dict[int, Shapes]) -> dict[tuple[str, ...], int]:
    """The rows without a number that alone keep columns from being numbers or dates, each with how many it keeps."""
    tests = []
    for i, seen in shapes.items():
        values = sum(each.cells for shape, each in seen.items() if shape in _VALUES)
        words = sum(each.cells for shape, each in seen.items() if shape not in _NO_WORDS)
        if values > 1 and 0 < words <= min(values, _MOST):
            tests.append(f"NOT regexp_full_match({trimmed(f'c{i}')}, {literal(pattern_of(_NO_WORDS))})")
    if not tests:
        return {}
    row = ", ".join(f"coalesce(c{i}, '')" for i in range(len(cells.names)))
    found = con.sql(f"""
        SELECT DISTINCT * FROM (SELECT [{row}], [{", ".join(tests)}] AS are_words FROM {cells.source})
        WHERE list_contains(are_words, true)
    """).fetchall()
    mixed = {i for row, are_words in found if numbers(row) for i, is_word in enumerate(are_words) if is_word}
    kept = {
        tuple(_bare(row)): sum(bool(is_word) for i, is_word in enumerate(are_words) if i not in mixed)
        for row, are_words in found
    }
    return {row: columns for row, columns in kept.items() if columns}
