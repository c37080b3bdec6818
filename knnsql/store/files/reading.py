"""Files, from their paths to named and typed columns."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

import duckdb
from duckdb import DuckDBPyConnection

from knnsql.errors import Error, counted, words_of
from knnsql.names import folded
from knnsql.notices import warn
from knnsql.store.files.cells import Cells
from knnsql.store.files.formats.delimited import open_delimited, through_python
from knnsql.store.files.formats.extra_rows import find_notes, find_totals
from knnsql.store.files.formats.header import column_names
from knnsql.store.files.formats.json_records import geojson_refusal, open_json
from knnsql.store.files.formats.parquet import open_parquet
from knnsql.store.files.formats.workbook import open_workbook
from knnsql.store.files.inference.columns import Column, ColumnReader
from knnsql.store.files.inference.conventions import Conventions
from knnsql.store.files.inference.shapes import count_shapes, overflow, trimmed
from knnsql.store.files.kinds import PASSED_THROUGH, Wanted, by_folded_name
from knnsql.store.files.options import ReadOptions, with_option
from knnsql.store.files.paths import File, prepare, split_extension
from knnsql.store.files.scan import Scan, cast, cell_at
from knnsql.store.quoting import Sql, sql

_OPENERS = {"parquet": open_parquet, "json": open_json, "csv": open_delimited, "workbook": open_workbook}
_ARCHIVES = (".zip", ".bz2", ".xz", ".7z", ".tar", ".tar.gz", ".tgz")


@dataclass(frozen=True)
class TypedFile:
    """How to read one file: its `columns` by name, from the rows of `scan` that meet `condition`."""

    file: File
    columns: dict[str, Column]
    scan: Scan
    condition: Sql  # A WHERE clause with a space before it, or nothing.
    empty_rows: int
    ragged_rows: int
    needs_others: bool  # Whether other files gave it a decimal mark or a date order.

    @property
    def rows(self) -> Sql:
        """What follows FROM."""
        return sql(t"{self.scan.source}{self.condition}")


@contextmanager
def file_errors(file: File) -> Iterator[None]:
    """Turn a library's failure to read a file into an error that names it."""
    try:
        yield
    except duckdb.InterruptException:
        raise
    except (duckdb.Error, OSError) as error:
        # DuckDB gives what was raised while it read a bucket as text.
        if re.search(r"^KeyboardInterrupt\b", str(error), re.MULTILINE):
            raise KeyboardInterrupt from None
        if (words := words_of(error)).startswith(f"Cannot read {file.path}: "):
            raise Error(words) from None
        cause = getattr(error, "strerror", None) or re.sub(r"^[\w ]+ Error: ", "", str(error).strip().split("\n")[0])
        advice = "" if getattr(error, "errno", None) else " It may be cut short or damaged."
        if isinstance(error, duckdb.OutOfMemoryException):
            advice = " There is not enough memory. Give it more, or save the file as Parquet or with fewer columns."
        elif "utf-8" in cause.lower() and file.format != "parquet":
            advice = with_option(" Name its encoding with --encoding.", encoding="cp1252")
        raise Error(f"Cannot read {file.name}: {cause.replace(file.path, file.name).rstrip('. ')}.{advice}") from error


def read_files(
    con: DuckDBPyConnection,
    files: Iterable[File],
    options: ReadOptions,
    wanted: Wanted,
    others: str | None,
    comma_file: Callable[[], str | None] | None = None,
) -> list[TypedFile]:
    """Check every cell of the files, and type their columns. `wanted` and `others` are as for `select`.

    `comma_file` finds an input with decimal commas, for a caller that has more inputs than these.
    """
    inspected = [inspect_file(con, file, options, wanted, others) for file in files]
    with_commas = next((each.cells.file.name for each in inspected if each.marks == {","}), None)
    shared: dict[object, dict[str | None, set[str]]] = defaultdict(dict)
    for each in inspected:
        each.share(shared[each.cells.file.format, each.cells.delimiter], comma_file or (lambda: with_commas))
    return [_typed(con, each) for each in inspected]


def inspect_file(
    con: DuckDBPyConnection, file: File, options: ReadOptions, wanted: Wanted, others: str | None
) -> Conventions:
    """Open a file, leave out its notes and totals, and count the shapes of its cells."""
    if file.name.lower().endswith(_ARCHIVES):
        raise Error(f"{file.name} is packed in a way that knnsql does not read. Unpack it, or pack it as .gz or .zst.")
    if split_extension(file.name)[1].startswith(".geojson"):
        raise geojson_refusal(file)
    kinds = by_folded_name(wanted)
    prepare(con, file.path)
    with file_errors(file):
        cells = _with_shapes(con, _OPENERS[file.format](con, file, options))
        texts = [i for i, name in enumerate(cells.names) if kinds.get(folded(name)) == "text"]
        if cells.is_grid and (lines := find_notes(con, cells, options, texts)):
            cells = _without(con, cells, lines, "with no data", "notes")
        if cells.is_grid and (lines := find_totals(cells, options)):
            cells = _without(con, cells, lines, "of totals", "totals")
    if cells.ragged_lines:
        _warn_of_lines(cells, cells.ragged_lines, "of another width", "ragged", "pad")
    if others == "verbatim" and cells.delimiter != ",":
        others = "copied"
    by_position = {i: kinds.get(folded(name), others if wanted else None) for i, name in enumerate(cells.names)}
    return Conventions(cells, by_position, options)


def _typed(con: DuckDBPyConnection, conventions: Conventions) -> TypedFile:
    cells, columns = conventions.cells, {}
    with file_errors(cells.file):
        for i, name in column_names(cells).items():
            kind, large = conventions.kinds[i], cells.beyond_double.get(i)
            if large and math.isinf(float(large)) and kind not in (*PASSED_THROUGH, "text"):
                raise overflow(cells.locate(i, large), large)
            cell, type_ = cell_at(i), cells.types[i]
            if type_ is None:
                columns[name] = ColumnReader(con, conventions, i).column()
            elif large and kind == "list" and type_ == "VARCHAR[]":
                columns[name] = Column("DOUBLE[]", cast(cell, "DOUBLE[]"), cast(cell, "VARCHAR"))
            else:
                columns[name] = Column(type_, cell, cast(cell, "VARCHAR"))
        condition, empty = _without_empty_rows(con, cells)
    ragged = len(cells.ragged_lines)
    return TypedFile(cells.file, columns, cells.scan, condition, empty, ragged, conventions.used_shared)


def _with_shapes(con: DuckDBPyConnection, cells: Cells) -> Cells:
    if cells.scan.call == "read_csv":
        # A query that fails would abort the caller's transaction, so DuckDB's strict reader is tried on a cursor.
        with suppress(duckdb.InvalidInputException), con.cursor() as cursor:
            shapes = count_shapes(cursor, cells)
            if len(cells.names) > 1 or "blank" not in shapes[0]:
                return replace(cells, shapes=shapes)
        cells = through_python(con, cells)
    return replace(cells, shapes=count_shapes(con, cells))


def _warn_of_lines(cells: Cells, lines: set[int], what: str, option: str, value: str = "keep") -> None:
    rows = f"{counted(len(lines), 'row')} {what}, from {cells.unit} {min(lines)}"
    warn(with_option(f"{cells.file.name}: left out {rows}. To read them, give --{option} {value}.", **{option: value}))


def _without(con: DuckDBPyConnection, cells: Cells, lines: set[int], what: str, option: str) -> Cells:
    _warn_of_lines(cells, lines, what, option)
    rest = replace(cells, rows=lambda: (row for row in cells.rows() if row[0] not in lines))
    return _with_shapes(con, through_python(con, rest))


def _without_empty_rows(con: DuckDBPyConnection, cells: Cells) -> tuple[Sql, int]:
    """The WHERE clause that leaves out rows with no value at all, if there are any, and their number."""
    columns = range(len(cells.names))
    if not cells.is_grid or len(columns) == 1 or not all("blank" in cells.shapes[i] for i in columns):
        return sql(t""), 0
    values = trimmed(sql(t"concat({map(cell_at, columns):list})"))
    [(empty,)] = con.sql(sql(t"SELECT count(*) FROM {cells.source} WHERE {values} = ''")).fetchall()
    if empty:
        warn(f"{cells.file.name}: left out {counted(empty, 'empty row')}. To keep one, write NA in a cell.")
    return sql(t" WHERE {values} <> ''" if empty else t""), empty
