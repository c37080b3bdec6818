"""Which row of a text file or a sheet holds the column names, and what the columns are called."""

from itertools import pairwise

from knnsql.errors import Error, counted
from knnsql.names import find, folded
from knnsql.notices import warn
from knnsql.store.files.cells import Cells, Row, filled
from knnsql.store.files.inference.shapes import DATES, numbers_in, shape_of
from knnsql.store.files.options import ReadOptions, ask, with_option

HEAD = 60  # The rows that are looked at.
_MAX_PREAMBLE = 12  # More rows than this above the header are a table of their own.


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
    (first, top), (line, names), below = rows[0], rows[start], [row for _, row in rows[start + 1 :]]
    under, doubt = zip(names[1:], below[0][1:] if below else [], strict=False), None
    if _is_data(names, below):
        doubt = f"{line} looks like values, not column names: {', '.join(filled(names)[:6])}. Add a header, or give "
        doubt += f"--header-line 0 if there is none, or --header-line {line} if these are the names."
    elif start and line - first == start and len(rows[start - 1][1]) == 1 and not any(map(numbers_in, below)):
        doubt = f"{first} could be a title, or the name of one column whose values hold the separator. Give "
        doubt += f"--header-line {line} if the names are in {unit} {line}, or --delimiter tab for one column."
    elif start > _MAX_PREAMBLE or (start > 1 and any(find(cell, names) for cell in filled(top))):
        doubt = f"{line} starts a second table, below {start} rows. Save each table to a file of its own, or give "
        doubt += f"--header-line {line} to read only the second."
    elif below and not numbers_in(below[0]) and filled([cell for name, cell in under if not name]):
        doubt = f"{line} names only some columns, and the next could be the header too. Choose with "
        doubt += f"--header-line {line} or --header-line {rows[start + 1][0]}."
    if doubt:
        raise ask(f"{name}, {unit} {doubt}", header_line=line)
    if start:
        above = f"{counted(start, 'row')} above the column names in {unit} {line}"
        warn(with_option(f"{name}: left out {above}. If they are elsewhere, give --header-line.", header_line=first))
    return line, [cell.strip() for cell in names]


def _is_data(row: list[str], below: list[list[str]]) -> bool:
    """Whether a row has a number, a date above a date, or two cells that recur in their columns.

    Rising years, and numbers that count up as column positions do, are names.
    """
    if numbers := numbers_in(row):
        values = [int(number) for number in numbers if number.isdecimal()]
        steps = {after - before for before, after in pairwise(values)}
        are_years = steps and min(steps) > 0 and values[0] >= 1900 and values[-1] <= 2100
        return len(values) < len(numbers) or not (are_years or (steps == {1} and (values[0] == 0 or len(values) > 3)))
    columns = list(zip(row, *(each for each in below if len(each) == len(row) and each[1:] != row[1:]), strict=True))
    has_dates = any(len(column) > 1 and {shape_of(cell) for cell in column[:2]} <= DATES for column in columns)
    return has_dates or sum(bool(top.strip()) and top in rest for top, *rest in columns) > 1


def _after_titles(rows: list[Row]) -> int:
    """A title is a lone piece of text above a wider table. ',x' is no title: pandas leaves its index unnamed."""
    if len(rows[0][1]) == 2 and not rows[0][1][0]:
        return 0
    for i, (_, row) in enumerate(rows):
        if len(filled(row)) > 1 or numbers_in(row):
            is_values = _is_data(row, []) and 2 * len(numbers_in(row)) >= len(filled(row))
            return i if not is_values and any(len(row) > 1 for _, row in rows[i + 1 :]) else 0
    return 0


def _after_details(rows: list[Row], start: int) -> int:
    """Export details are a narrow block, then an empty row, then a wider row of names with rows below it."""
    widest = 0
    for i in range(start + 1, len(rows) - 1):
        (above, details), (line, row) = rows[i - 1], rows[i]
        widest = max(widest, len(filled(details)))
        if len(filled(row)) > widest:
            return i if line > above + 1 and not numbers_in(row) else start
    return start


def column_names(cells: Cells) -> dict[int, str]:
    """The columns that have a name or a value. One with no name is called by its position, as DuckDB calls it."""
    # pandas and R put row numbers in a first column with no name. Called row_id, they are not taken for a feature.
    is_index = not cells.names[0] and any(cells.names) and cells.shapes[0].keys() == {"integer"}
    first_name = "row_id" if is_index and not find("row_id", cells.names) else cells.names[0]
    names: dict[int, str] = {}
    positions: dict[str, int] = {}
    for i, name in enumerate([first_name, *cells.names[1:]]):
        if name or cells.shapes[i].keys() - {"blank"}:
            names[i] = (name.strip() if cells.is_grid else name) or f"column{i}"
            if (first := positions.setdefault(folded(names[i]), i)) != i:
                raise Error(f"{cells.file.name} calls columns {first + 1} and {i + 1} both {name!r}. Rename one.")
    return names
