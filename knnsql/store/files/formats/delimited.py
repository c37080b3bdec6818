"""CSV and TSV files.

DuckDB reads a plain file, strictly and with nothing guessed. Python's csv module reads one that DuckDB would refuse,
such as one with a title or mixed line ends, and names the line that is at fault.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice

from duckdb import DuckDBPyConnection

from knnsql.errors import Error, counted
from knnsql.store.files.cells import Cells, Row, filled, open_text
from knnsql.store.files.formats.header import HEAD, find_header
from knnsql.store.files.inference.shapes import numbers_in
from knnsql.store.files.options import ReadOptions, ask
from knnsql.store.files.paths import File
from knnsql.store.files.scan import Scan, scan_rows
from knnsql.store.quoting import Sql

_ARFF = re.compile(r"(?i)@attribute\s")

csv.field_size_limit(max(csv.field_size_limit(), 1 << 26))


def open_delimited(con: DuckDBPyConnection, file: File, options: ReadOptions) -> Cells:
    def all_lines() -> Iterator[str]:
        with open_text(file, options) as text:
            yield from map(_spaced, text) if options.delimiter == "whitespace" else text

    given_line = int(options.header_line or 0)
    lines = list(islice(all_lines(), HEAD + given_line))
    if lines and "\0" in lines[0]:
        raise ask(f"{file.name} is not UTF-8 text. If it is text, give --encoding, such as utf-16.", encoding="utf-16")
    if options.header_line is None and (file.name.lower().endswith(".arff") or any(map(_ARFF.match, lines))):
        raise Error(
            f"{file.name} is an ARFF file, which knnsql does not read. Convert it to CSV: replace all lines up to and "
            "including @data by one line of column names, and any single quotes around values by double ones."
        )
    declared = re.fullmatch(r'"?sep=([^"\r\n])"?[,;\t]*\s*', lines[0], re.IGNORECASE) if lines else None
    if declared:
        lines[0] = "\n"
    delimiter = options.separator or (declared[1] if declared else _delimiter(lines[max(given_line - 1, 0) :], file))
    head = _head(lines, delimiter)
    header_line, names = find_header(head, file.name, "line", options)

    if header_line and not options.ragged:
        _refuse_row_names([row for line, row in head if line > header_line and filled(row)], len(names), file.name)

    def records() -> Iterator[Row]:
        skipped = max(header_line - 1, bool(declared))
        rows = _records(islice(all_lines(), skipped, None), delimiter, file.name, skipped)
        return islice(rows, bool(header_line), None)

    if options.ragged == "pad":
        names += [""] * (max((len(row) for _, row in records()), default=0) - len(names))
    width = len(names)
    # A header may end in a separator that its rows lack.
    least = max((i for i, name in enumerate(names, 1) if name), default=width)
    strict = {"auto_detect": False, "header": True, "strict_mode": True, "quote": '"', "escape": '"'}
    columns = {f"c{i}": "VARCHAR" for i in range(width)}
    arguments = {**strict, "delim": delimiter, "compression": file.compression or "none", "columns": columns}
    cells: Cells = Cells(
        file,
        names,
        [None] * width,
        Scan(Sql("read_csv"), width, (file.path,), arguments),
        rows=lambda: _of_width(records(), cells, least, options),
        delimiter=delimiter,
        pads_quotes=any(re.search(f'" +({re.escape(delimiter)}|\r?$)', line) for line in lines),
    )
    # DuckDB takes the first line break for the file's line end, even one inside a quoted name, and then finds no rows.
    is_plain = header_line == 1 and lines[0].count('"') % 2 == 0 and options.is_utf8 and not options.ragged
    return cells if is_plain and options.delimiter != "whitespace" else through_python(con, cells)


def through_python(con: DuckDBPyConnection, cells: Cells) -> Cells:
    return replace(cells, scan=scan_rows(con, (row for _, row in cells.rows()), len(cells.names)))


def _records(lines: Iterable[str], delimiter: str, name: str, skipped: int = 0, strict: bool = True) -> Iterator[Row]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    line = skipped + 1
    try:
        for row in reader:
            yield line, row
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise Error(
            f"{name}, line {line} has a quote that is not closed where its cell ends ({error}). "
            'The file may be cut short. Inside a quoted cell, a quote is written twice: "5"" disk".'
        ) from None


def _head(lines: list[str], delimiter: str) -> list[Row]:
    """The first rows. The last may stop inside a quoted cell, so they are not read strictly."""
    head: list[Row] = []
    with suppress(Error):
        head.extend(_records(lines, delimiter, "", strict=False))
    return head


def _spaced(line: str) -> str:
    return line.strip().replace("\t", " ") + "\n"


def _delimiter(lines: list[str], file: File) -> str:
    """The character that best gives the rows one width. Commas also stand in numbers and prose, so they lose a draw."""

    def agreement(delimiter: str) -> float:
        widths = Counter(len(row) for _, row in _head(lines, delimiter) if row)
        return max((count / widths.total() for width, count in widths.items() if width > 1), default=0)

    if lines and re.fullmatch(r'"[^"]*"( "[^"]*")+\s*', lines[0]):
        return " "  # As R's write.table has it.
    best = max("\t;,|", key=agreement)
    if best == "\t" or not agreement(best):
        _refuse_aligned(lines, file.name)
    return best if agreement(best) else ","


def _refuse_aligned(lines: list[str], name: str) -> None:
    """Runs of white space may part the columns if they give the rows one width, and tabs do not or hide numbers."""
    spaced = [row for _, row in _head(list(map(_spaced, lines)), " ") if row]
    tabbed = [row for _, row in _head(lines, "\t") if filled(row)]
    hides_numbers = len(numbers_in([*row for row in spaced])) > len(numbers_in([*row for row in tabbed]))
    if len(set(map(len, spaced))) == 1 and len(spaced[0]) > 1 and (hides_numbers or len(set(map(len, tabbed))) > 1):
        cause = f"{name} seems to have {len(spaced[0])} columns parted by runs of spaces or tabs"
        raise ask(f"{cause}. Give --delimiter whitespace if so, or else --delimiter tab.", delimiter="whitespace")


def _refuse_row_names(rows: list[list[str]], width: int, name: str) -> None:
    """Padding such a header at its end would give every column the name of the next."""
    are_wider = all(len(row) == width + 1 for row in rows) and any(row[-1].strip() for row in rows)
    if are_wider and len({row[0] for row in rows}) == len(rows):
        raise ask(
            f"{name} has {width + 1} cells in its rows, but {counted(width, 'name')} in its header, as when R's "
            "write.table puts row names first. Save it with row.names = FALSE or col.names = NA, or add a name at the "
            "start of the header. If it is the last column that has no name, give --ragged pad; if the header or the "
            "separator was mistaken, --header-line or --delimiter.",
            ragged="pad",
        )


def _of_width(records: Iterator[Row], cells: Cells, least: int, options: ReadOptions) -> Iterator[Row]:
    """Rows with one cell for each column. With one column, an empty line between values is a missing value."""
    empty_lines: list[Row] = []
    width = len(cells.names)
    for line, row in records:
        if len(row) < 2 and not filled(row):
            if width == 1:
                empty_lines.append((line, [""]))
            continue
        if len(row) != width:
            if (len(row) < least and filled(row) and options.ragged != "pad") or filled(row[width:]):
                if options.ragged != "skip":
                    raise _other_width(cells.file.name, line, row, width)
                cells.ragged_lines.add(line)
                continue
            row = (row + [""] * width)[:width]
        if empty_lines:
            yield from empty_lines
            empty_lines = []
        yield line, row


def _other_width(name: str, line: int, row: list[str], width: int) -> Error:
    return ask(
        f"{name}, line {line} has {counted(len(row), 'cell')}, but the header has {width}: "
        f"{repr(row)[1:-1][:80]}. Mend the line, or give --ragged pad to keep such rows or --ragged skip to leave them "
        "out. If the header or the separator was mistaken, give --header-line or --delimiter.",
        ragged="pad",
    )
