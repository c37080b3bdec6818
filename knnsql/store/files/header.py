"""Which row of a text file or a sheet holds the column names."""

import re

from knnsql.errors import Error
from knnsql.store.files.cells import Row, note
from knnsql.store.files.options import ReadOptions

HEAD = 60  # The rows that are looked at.


def filled(row: list[str]) -> list[str]:
    return [cell.strip() for cell in row if cell.strip()]


def find_header(head: list[Row], name: str, unit: str, options: ReadOptions) -> Row:
    """The line of the column names, and the names. Line 0 and empty names stand for a file that has none."""
    rows = [(line, row) for line, row in head if filled(row)]
    if not rows:
        raise Error(f"{name} is empty. It needs a row of column names, and rows of values below it.")
    if options.header_line is not None:
        line = int(options.header_line)
        names = dict(rows).get(line) if line else [""] * len(rows[0][1])
        if names is None:
            raise Error(f"--header-line is {line}, but {unit} {line} of {name} holds no column names.")
        return line, names

    start = _after_details(rows, _after_titles(rows))
    line, names = rows[start]
    if _is_data(names):
        raise Error(
            f"{name}, {unit} {line} looks like values, not column names: {', '.join(filled(names)[:6])}. "
            f"Add a header, or give --header-line 0 if there is none, or --header-line {line} if these are the names."
        )
    if start and _could_be_one_column(rows, start):
        raise Error(
            f"{name}, {unit} {rows[0][0]} could be a title, or the name of one column whose values hold the separator. "
            f"Give --header-line {line} if the names are in {unit} {line}, or --delimiter tab for one column."
        )
    for next_line, row in rows[start + 1 : start + 2]:
        unnamed = [i for i, (above, cell) in enumerate(zip(names, row, strict=False)) if filled([cell]) and not above]
        if any(unnamed) and not numbers(row):
            raise Error(
                f"{name}, {unit} {line} names only some columns, and {unit} {next_line} could be the header too. "
                f"Choose with --header-line {line} or --header-line {next_line}."
            )
    if start:
        note("%s: the column names are in %s %d; what is above them is not read.", name, unit, line)
    return line, [cell.strip() for cell in names]


def numbers(row: list[str]) -> list[str]:
    return [cell for cell in filled(row) if re.fullmatch(r"[-+]?[0-9]*[.,]?[0-9]+([eE][-+]?[0-9]+)?", cell)]


def _is_data(row: list[str]) -> bool:
    """Numbers pass for names when they are few and whole, or count up as column positions and years do."""
    found = numbers(row)
    if not all(number.isdecimal() for number in found):
        return True
    whole = [int(number) for number in found]
    counts_up = whole and whole == list(range(whole[0], whole[0] + len(whole)))
    if counts_up and len(whole) > 1 and (whole[0] == 0 or whole[0] >= 1900 or len(whole) > 3):
        return False
    return 2 * len(whole) >= len(filled(row))


def _could_be_one_column(rows: list[Row], start: int) -> bool:
    """Whether nothing sets a table apart from the lone cells above it: no empty row, no padding and no number."""
    is_unbroken = rows[start][0] - rows[0][0] == start and all(len(row) == 1 for _, row in rows[:start])
    return is_unbroken and not any(numbers(row) for _, row in rows[start:])


def _after_titles(rows: list[Row]) -> int:
    """A title is a lone piece of text above a wider table. ',x' is no title: pandas leaves its index unnamed."""
    if len(rows[0][1]) == 2 and not rows[0][1][0]:
        return 0
    for i, (_, row) in enumerate(rows):
        if len(filled(row)) > 1 or numbers(row):
            is_table = len(filled(row)) > 1 and not _is_data(row) and any(len(row) > 1 for _, row in rows[i + 1 :])
            return i if is_table else 0
    return 0


def _after_details(rows: list[Row], start: int) -> int:
    """Export details are a narrow block, then an empty row, then a wider row of names with rows below it."""
    widest = 0
    for i in range(start + 1, len(rows) - 1):
        (above, details), (line, row) = rows[i - 1], rows[i]
        widest = max(widest, len(filled(details)))
        if len(filled(row)) > widest:
            return i if line > above + 1 and not numbers(row) else start
    return start
