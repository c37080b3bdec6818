"""Files, from their paths to named and typed columns."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import duckdb

from knnsql.errors import Error
from knnsql.names import folded
from knnsql.store.files.cells import Cells, Scan, check_columns, note
from knnsql.store.files.columns import PASSED_ON, Column, Typing, kinds_of
from knnsql.store.files.delimited import open_delimited, through_python
from knnsql.store.files.digits import overflow
from knnsql.store.files.naming import column_names
from knnsql.store.files.notes import find_notes
from knnsql.store.files.options import AmbiguousFormat, ReadOptions
from knnsql.store.files.paths import File
from knnsql.store.files.records import open_json, open_parquet
from knnsql.store.files.shapes import Shapes, count_shapes, trimmed
from knnsql.store.files.totals import find_totals
from knnsql.store.files.workbook import open_workbook

_OPENERS = {"parquet": open_parquet, "json": open_json, "csv": open_delimited, "workbook": open_workbook}
_ARCHIVES = (".zip", ".bz2", ".xz", ".7z", ".tar", ".tar.gz", ".tgz")


@dataclass(frozen=True)
class Reading:
    """How to read one file: its `columns` by name, from the rows of `scan` that meet `condition`.

    `marks` are the decimal marks that its numbers show. `assumed` has a cell such as 1.234 for each column in which
    nothing but the file's format makes the point decimal. `passed_on` are the columns that are never a reason to stop,
    and `helped` those that only other files could settle.
    """

    file: File
    columns: dict[str, Column]
    scan: Scan
    width: int
    condition: str = ""
    empty_rows: int = 0
    marks: set[str] = field(default_factory=set)
    assumed: dict[str, str] = field(default_factory=dict)
    passed_on: set[str] = field(default_factory=set)
    helped: set[str] = field(default_factory=set)

    @property
    def rows(self) -> str:
        """What follows FROM."""
        return self.scan.sql(self.width) + self.condition


class _Unsettled(NamedTuple):
    """A column that its own file leaves in doubt."""

    doubt: AmbiguousFormat
    typing: Typing
    position: int
    name: str
    kind: str | None


@contextmanager
def file_errors(file: File) -> Iterator[None]:
    """Turn a library's failure to read a file into an error that names it."""
    try:
        yield
    except duckdb.InterruptException:
        raise
    except (duckdb.Error, OSError) as error:
        cause = getattr(error, "strerror", None) or re.sub(r"^[\w ]+ Error: ", "", str(error).strip().split("\n")[0])
        advice = "It may be cut short or damaged."
        if isinstance(error, duckdb.OutOfMemoryException):
            advice = "There is not enough memory. Give it more, or save the file as Parquet or with fewer columns."
        elif "utf-8" in cause.lower() and file.format != "parquet":
            advice = "Name its encoding with --encoding."
        elif getattr(error, "errno", None):
            advice = ""
        raise Error(
            f"Cannot read {file.name}: {cause.replace(file.path, file.name).rstrip('. ')}. {advice}".strip()
        ) from error


def read_together(
    con: duckdb.DuckDBPyConnection,
    files: Iterable[File],
    options: ReadOptions,
    wanted: Mapping[str, str] | None,
    others: str | None,
) -> list[Reading]:
    """Look at every cell of the files and settle their columns. `wanted` is as for `select`.

    `others` is the kind of the columns that are not wanted. Only a comma-separated file's can be "verbatim".
    A file that shows no date order or decimal mark gets the one that the files saved like it show.
    """
    readings, waiting = [], []
    shown: dict[tuple[object, ...], set[str]] = defaultdict(set)
    for file in files:
        with file_errors(file):
            reading, typing, unsettled = _read_alone(con, file, options, kinds_of(wanted), others if wanted else None)
        readings.append(reading)
        waiting += [(reading, column) for column in unsettled]
        shown[_topic(typing.cells, "decimal")] |= typing.shown_marks
        for name, order in typing.shown_orders.items():
            shown[_topic(typing.cells, "date_format", name)].add(order)

    for reading, (doubt, typing, i, name, kind) in waiting:
        answers = shown[_topic(typing.cells, doubt.option, name)]
        if len(answers) != 1:
            raise Error(str(doubt))
        told = Typing(con, typing.cells, typing.shapes, replace(options, **{doubt.option: min(answers)}))
        with file_errors(reading.file):
            reading.columns[name] = told.column(i, kind)
        reading.helped.add(name)
    return readings


def _topic(cells: Cells, option: str, column: str = "") -> tuple[object, ...]:
    """Files of one format and separator share their decimal mark, and the date order of each column."""
    return cells.file.format, cells.delimiter, option, folded(column.strip()) if option == "date_format" else None


def _read_alone(
    con: duckdb.DuckDBPyConnection, file: File, options: ReadOptions, kinds: dict[str, str], others: str | None
) -> tuple[Reading, Typing, list[_Unsettled]]:
    if file.name.lower().endswith(_ARCHIVES):
        raise Error(f"{file.name} is packed in a way that knnsql does not read. Unpack it, or pack it as .gz or .zst.")
    cells, shapes = _counted(con, _OPENERS[file.format](con, file, options))
    condition, empty = "", 0
    if cells.is_grid:
        if notes := find_notes(con, cells, shapes, options, kinds):
            cells, shapes = _without(con, cells, notes, "what is no data")
        if totals := find_totals(cells, shapes, options):
            cells, shapes = _without(con, cells, totals, "the totals")
        condition, empty = _without_empty_rows(con, cells, shapes)

    if others == "verbatim" and cells.delimiter != ",":
        others = "carried"
    typing, names = Typing(con, cells, shapes, options), column_names(cells, shapes)
    columns, unsettled = {}, []
    for i, name in names.items():
        kind = kinds.get(folded(name), others)
        if math.isinf(float(cells.beyond_double.get(i, 0))) and kind not in (*PASSED_ON, "text"):
            raise overflow(cells.place(i, cells.beyond_double[i]), cells.beyond_double[i])
        columns[name] = Column(cells.types[i], f"c{i}", f"c{i}::VARCHAR")
        if cells.types[i] is None:
            try:
                columns[name] = typing.column(i, kind)
            except AmbiguousFormat as doubt:
                unsettled.append(_Unsettled(doubt, typing, i, name, kind))
        elif kind == "list" and i in cells.beyond_double and cells.types[i] == "VARCHAR[]":
            columns[name] = columns[name]._replace(type="DOUBLE[]", sql=f"c{i}::DOUBLE[]")
    assumed = {names[i]: value for i, value in typing.assumed.items()}
    passed_on = {name for name in columns if kinds.get(folded(name), others) in PASSED_ON}
    reading = Reading(
        file, columns, cells.scan, len(cells.names), condition, empty, typing.shown_marks, assumed, passed_on
    )
    return reading, typing, unsettled


def _counted(con: duckdb.DuckDBPyConnection, cells: Cells) -> tuple[Cells, dict[int, Shapes]]:
    check_columns(cells.file, cells.types.count(None))
    if cells.scan.call != "read_csv":
        return cells, count_shapes(con, cells)
    try:
        # A query that fails would abort the caller's transaction, so the strict reading is tried on a cursor.
        with con.cursor() as cursor:
            shapes = count_shapes(cursor, cells)
        if len(cells.names) > 1 or "blank" not in shapes[0]:
            return cells, shapes
    except duckdb.InvalidInputException:
        pass
    cells = through_python(con, cells)
    return cells, count_shapes(con, cells)


def _without(
    con: duckdb.DuckDBPyConnection, cells: Cells, lines: set[int], what: str
) -> tuple[Cells, dict[int, Shapes]]:
    more = f" and {len(lines) - 1:,} more" * (len(lines) > 1)
    note("%s: left out %s in %s %d%s.", cells.file.name, what, cells.unit, min(lines), more)
    rest = through_python(con, replace(cells, rows=lambda: (row for row in cells.rows() if row[0] not in lines)))
    return rest, count_shapes(con, rest)


def _without_empty_rows(con: duckdb.DuckDBPyConnection, cells: Cells, shapes: dict[int, Shapes]) -> tuple[str, int]:
    """The WHERE clause that leaves out rows with no value at all, if there are any, and their number."""
    columns = range(len(cells.names))
    if len(columns) == 1 or not all("blank" in shapes[i] for i in columns):
        return "", 0
    joined = trimmed(f"concat({', '.join(f'c{i}' for i in columns)})")
    [(empty,)] = con.sql(f"SELECT count(*) FROM {cells.source} WHERE {joined} = ''").fetchall()
    if not empty:
        return "", 0
    note("%s: left out %d empty row%s.", cells.file.name, empty, "s" * (empty > 1))
    return f" WHERE {joined} <> ''", empty
