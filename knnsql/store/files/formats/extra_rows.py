"""Rows that hold no data: dashes, a repeated header, units, a footnote or totals.

The shapes of the cells tell whether a file can have any, so that most files are not read again.
"""

import math
import re
from collections import Counter

from duckdb import DuckDBPyConnection

from knnsql.store.files.cells import Cells, Row, filled
from knnsql.store.files.inference.shapes import (
    DATES,
    MISSING,
    NUMBERS,
    SUMMED,
    Shapes,
    matches,
    numbers_in,
    shape_of,
    trimmed,
)
from knnsql.store.files.options import ReadOptions, ask
from knnsql.store.files.scan import cell_at
from knnsql.store.quoting import sql

_LABELS = {"total", "mean"}
_VALUES = NUMBERS | DATES | {"code", "list"}
_NO_WORDS = _VALUES | MISSING | _LABELS
_MAX_WORDS = 1000  # A column with more words than this is a column of words.
_NOTE_START = r"[*†‡©¹²³]+ ?\w|[^\W\d][\w ]*: |(\(\w\)|\[\w\]|\w\)) "  # As in * a, Source: a, and (1) a.


def find_notes(con: DuckDBPyConnection, cells: Cells, options: ReadOptions, texts: list[int]) -> set[int]:
    """The lines to leave out. Dashes and repeated headers always are; other rows of words are asked about.

    Words in the columns `texts` are expected, and so are no sign of a note.
    """
    if options.notes == "keep" or len(cells.names) < 2:
        return set()
    names = _bare(cells.names)
    repeats = any(each.named for each in cells.shapes[len(names) - 1].values()) and not numbers_in(names)
    word_rows = _word_rows(con, cells, texts)
    has_signs = all(seen.keys() & {"blank", "missing", "text"} for seen in cells.shapes.values())
    lines = set()
    if has_signs and _starts_with_dashes(con, cells):
        lines.add(next(line for line, row in cells.rows() if filled(row)))
    below = dict(_footnotes(cells)) if _ends_in_lone_cell(con, cells) else {}
    doubtful: list[Row] = []
    footnotes: list[Row] = []
    is_top = True
    for line, cells_of_line in cells.rows() if repeats or word_rows else ():
        row = _bare(cells_of_line)
        if line in lines or line in below or not filled(row):
            continue
        columns = word_rows.get(tuple(row), 0)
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
        raise ask(
            f"{cells.file.name}, {cells.unit} {line} has only words {cause}: "
            f"{', '.join(filled(row)[:6])[:80]}. Give --notes drop to leave out such rows, as with units or a "
            f"footnote, --notes keep if it is a row like the others, or --header-line {line} if these are the names.",
            notes="drop",
        )
    return lines | {line for line, _ in doubtful}


def _starts_with_dashes(con: DuckDBPyConnection, cells: Cells) -> bool:
    head = con.sql(sql(t"SELECT coalesce(COLUMNS(*), '') FROM {cells.source} LIMIT 5")).fetchall()
    first = next(filter(None, (filled(list(row)) for row in head)), [])
    return len(first) > 1 and all(re.fullmatch(r":?[-–—=]+:?", cell) for cell in first)


def _ends_in_lone_cell(con: DuckDBPyConnection, cells: Cells) -> bool:
    """Whether the last row has one cell. The file is scanned only if that could be a cell of words."""
    full = [seen for seen in cells.shapes.values() if "blank" not in seen]
    if len(full) > 1 or not any(seen.keys() - _NO_WORDS for seen in full or cells.shapes.values()):
        return False
    values = (t"nullif({trimmed(cell_at(i))}, '')" for i in range(len(cells.names)))
    counts = t"SELECT list_count([{values:list}]) AS filled, row_number() OVER () AS position FROM {cells.source}"
    return con.sql(sql(t"SELECT arg_max(filled, position) FROM ({counts}) WHERE filled > 0")).fetchall() == [(1,)]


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
            lone, end = [], line + ("".join(row).count("\n") if cells.unit == "line" else 0)
            spaces = [max(most, cell.strip().count(" ")) for most, cell in zip(spaces, row, strict=True)]
        elif filled(row):
            lone.append((line, row))
    for at, (line, row) in enumerate(lone if end else []):
        [(i, cell)] = [(i, cell.strip()) for i, cell in enumerate(row) if cell.strip()]
        if not re.search(r"[^\W\d]{2}", cell) or shape_of(cell) in _LABELS:
            continue
        is_apart = is_unbroken and line > end + at + 1
        if is_apart or re.match(_NOTE_START, cell) or cell.count(" ") > max(spaces[i], 2):
            return lone[at:]
    return []


def _bare(row: list[str]) -> list[str]:
    """Files that were joined end to end have a byte-order mark, and so stray quotes, in each header."""
    return [cell.strip().lstrip("\ufeff").strip('"') for cell in row]


def _word_rows(con: DuckDBPyConnection, cells: Cells, texts: list[int]) -> dict[tuple[str, ...], int]:
    """The rows that have no number and hold the only words of otherwise numeric columns, with how many columns."""
    tests = []
    for i, seen in cells.shapes.items():
        values = sum(each.cells for shape, each in seen.items() if shape in _VALUES)
        words = sum(each.cells for shape, each in seen.items() if shape not in _NO_WORDS)
        if i not in texts and values > 1 and 0 < words <= min(values, _MAX_WORDS):
            tests.append(t"NOT {matches(trimmed(cell_at(i)), _NO_WORDS)}")
    if not tests:
        return {}
    whole_row = (t"coalesce({cell_at(i)}, '')" for i in range(len(cells.names)))
    tested = t"SELECT [{whole_row:list}], [{tests:list}] AS are_words FROM {cells.source}"
    found = con.sql(sql(t"SELECT DISTINCT * FROM ({tested}) WHERE list_contains(are_words, true)")).fetchall()
    mixed = {i for row, are_words in found if numbers_in(row) for i, is_word in enumerate(are_words) if is_word}
    kept = {
        tuple(_bare(row)): sum(bool(is_word) for i, is_word in enumerate(are_words) if i not in mixed)
        for row, are_words in found
    }
    return {row: columns for row, columns in kept.items() if columns}


def find_totals(cells: Cells, options: ReadOptions) -> set[int]:
    """The lines to leave out: a last row of totals or means, which is asked about, and any subtotals."""
    columns = cells.shapes.values()
    has_blanks = any("blank" in seen and len(seen) > 1 for seen in columns)
    has_labels = any(seen.keys() & _LABELS for seen in columns)
    if options.totals == "keep" or not (has_labels or (has_blanks and any(map(_holds_its_sum, columns)))):
        return set()
    rows: dict[int, list[str]] = {}  # The labelled rows, and the last one.
    blanks: Counter[int] = Counter()
    for last in (each for each in cells.rows() if filled(each[1])):
        blanks.update(i for i, cell in enumerate(last[1]) if not cell.strip())
        rows |= [last] if has_labels and shape_of(filled(last[1])[0]) in _LABELS else []
    line, row = last
    labels = Counter(filled(each)[0] for each in rows.values())
    has_own_blank = any(blanks[i] == 1 for i, cell in enumerate(row) if not cell.strip())
    # A label that recurs in full rows is a category. Unlabelled, it has a column's only blank and the sums.
    is_labelled = line in rows and (labels[filled(row)[0]] == 1 or len(filled(row)) < len(row))
    numbers = {i: float(cell.replace("−", "-")) for i, cell in enumerate(row) if shape_of(cell) in SUMMED}
    holds_sums = bool(numbers) and all(_is_half_sum(numbers[i], cells.shapes[i]) for i in numbers)
    if not (is_labelled or (has_own_blank and holds_sums)):
        return set()
    if options.totals != "drop":
        raise ask(
            f"{cells.file.name}, {cells.unit} {line} looks like a row of totals: {', '.join(filled(row)[:6])}. "
            "Give --totals drop to leave it out, or --totals keep if it is a row like the others.",
            totals="drop",
        )
    above = {line - 1} & {at for at, each in rows.items() if labels[filled(each)[0]] == 1}
    return {line} | above | {at for at, each in rows.items() if filled(each)[0].lower().startswith("sub")}


def _is_half_sum(value: float, seen: Shapes) -> bool:
    return math.isclose(2 * value, sum(each.total or 0 for each in seen.values()))


def _holds_its_sum(seen: Shapes) -> bool:
    """Whether the largest of four numbers or more is the sum of the others."""
    most = max((each.most or 0 for each in seen.values()), default=0)
    return most > 0 and sum(seen[shape].cells for shape in seen.keys() & SUMMED) > 3 and _is_half_sum(most, seen)
