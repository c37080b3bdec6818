"""Writing results to files, atomically."""

import datetime
import errno
import math
import os
import re
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from decimal import Decimal
from typing import TYPE_CHECKING, Any

from knnsql.errors import Error, require, unknown
from knnsql.store.files import objects
from knnsql.store.files.urls import check_url, is_url, resolved
from knnsql.store.quoting import identifier, literal

if TYPE_CHECKING:
    from duckdb import DuckDBPyRelation

_COPY = {
    ".parquet": "FORMAT parquet",
    ".csv": "FORMAT csv",
    ".tsv": "FORMAT csv, DELIMITER '\t'",
    ".json": "FORMAT json, ARRAY",
    ".jsonl": "FORMAT json",
}
EXTENSIONS = (*_COPY, ".xlsx")
PARTIAL = re.compile(r"(\..*)\.[0-9a-f]{16}\.partial")

_SHEET_ROWS, _SHEET_COLUMNS, _CELL_CHARACTERS = 1_048_576, 16_384, 32_767


def extension_of(path: str | os.PathLike[str]) -> str:
    """The extension that names an output's format."""
    check_url(path)
    extension = os.path.splitext(path)[1].lower()
    if extension not in EXTENSIONS:
        raise unknown("output format", extension, EXTENSIONS, os.fspath(path))
    return extension


def partial_stem(name: str) -> str:
    """How the hidden files that belong to an output begin. A long name is shortened, to leave room for more."""
    return "." + (name if len(name) <= 50 else f"{name[:40]}~{zlib.crc32(os.fsencode(name)):08x}")


def partial_beside(path: str | os.PathLike[str]) -> str:
    """A new hidden name in the folder of an output."""
    folder, name = os.path.split(resolved(path))
    return os.path.join(folder, f"{partial_stem(name)}.{os.urandom(8).hex()}.partial")


@contextmanager
def writing(name: object) -> Iterator[None]:
    """Turn a failure to write, such as a full disk, into an error that names the output."""
    import duckdb

    try:
        yield
    except OSError as error:
        raise _write_error(name, os.strerror(error.errno) if error.errno else str(error)) from error
    except duckdb.Error as error:
        # DuckDB may wrap the system's words in JSON, or in an error of another type.
        ours = rf"(?:{PARTIAL.pattern}|/dev/fd/\d+)"
        failure = re.search(rf'(?:write|open|fsync)\w* file \\?"[^\n]*?{ours}\\?": ([^"\n]+)', str(error))
        if not failure:
            raise
        raise _write_error(name, failure[2]) from error


def _write_error(name: object, cause: str) -> Error:
    is_full = cause in map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG))
    return Error(f"Cannot write {name}: {cause}." + " Free some space, or write to another disk." * is_full)


@contextmanager
def local_file(path: str, name: str, check: Callable[[], None] = lambda: None) -> Iterator[str]:
    """A local path to write to: `path` itself or, for a URL, a temporary file that is uploaded when the block ends.

    That file is in no folder, so that the system frees it however the process ends. `check` raises to stop an upload.
    """
    if not is_url(path):
        with writing(name):
            yield path
        return
    objects.check_bucket(path)
    with writing(f"a temporary copy of {name} in {tempfile.gettempdir()}"), ExitStack() as stack:
        if os.name == "posix":
            local = f"/dev/fd/{stack.enter_context(tempfile.TemporaryFile()).fileno()}"
        else:
            local = os.path.join(stack.enter_context(tempfile.TemporaryDirectory(prefix="knnsql-")), "output")
        yield local
        objects.upload(local, path, check)


@contextmanager
def atomic_write(
    path: str | os.PathLike[str], name: str | None = None, check: Callable[[], None] = lambda: None
) -> Iterator[str]:
    """A hidden file to write to, which takes the place of `path` once the block has ended and it is stored."""
    check_url(path)
    if is_url(path):
        with local_file(os.fspath(path), name or os.fspath(path), check) as local:
            yield local
        return
    target, partial, name = os.path.realpath(path), partial_beside(path), name or os.fspath(path)
    if os.path.exists(target) and not os.path.isfile(target):
        raise Error(f"Cannot write {name}: it is a folder or a device. Name a file.")
    if os.path.exists(target) and not os.access(target, os.W_OK):
        raise Error(f"Cannot write {name}: it is read-only. Name another file.")
    try:
        with writing(name):
            os.makedirs(os.path.dirname(target), exist_ok=True)
            # It is not held open meanwhile, since Windows would then let no other writer open it.
            open(partial, "xb").close()
            with suppress(FileNotFoundError):
                shutil.copymode(target, partial)
            yield partial
            _flush(partial, os.O_RDWR)
            os.replace(partial, target)
            with suppress(OSError):  # Windows and some file systems cannot flush a folder.
                _flush(os.path.dirname(target), os.O_RDONLY)
    finally:
        with suppress(OSError):
            os.remove(partial)


def _flush(path: str, mode: int) -> None:
    descriptor = os.open(path, mode)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write(relation: DuckDBPyRelation, path: str | os.PathLike[str], metadata: Mapping[str, str] | None = None) -> int:
    """Write a relation in the format that the path's extension names, and return the number of rows.

    Only Parquet has a place for `metadata`.
    """
    with atomic_write(path) as partial:
        return write_into(relation, partial, extension_of(path), metadata)


def write_into(relation: DuckDBPyRelation, partial: str, extension: str, metadata: Mapping[str, str] | None) -> int:
    """Like `write`, into a file that `atomic_write` gave."""
    import duckdb

    if extension == ".xlsx":
        with tempfile.TemporaryDirectory(prefix="knnsql-", ignore_cleanup_errors=True) as scratch:
            return _write_sheet(relation, partial, scratch)
    columns = [_for_format(f"#{i}", type_, extension) for i, type_ in enumerate(relation.types, 1)]
    if any(column != f"#{i}" for i, column in enumerate(columns, 1)):
        named = (f"{column} AS {identifier(name)}" for column, name in zip(columns, relation.columns, strict=True))
        relation = relation.project(", ".join(named))
    options = _COPY[extension] + (f", KV_METADATA {literal(metadata)}" if metadata and extension == ".parquet" else "")
    copy = f"COPY knnsql_output TO {literal(partial)} ({options}, USE_TMP_FILE false)"
    try:
        counted = relation.query("knnsql_output", copy)
        assert counted is not None
        return int(counted.fetchall()[0][0])
    finally:
        # In an aborted transaction this fails, and the view goes with the rollback.
        with suppress(duckdb.Error):
            relation.query("knnsql_output", "DROP VIEW temp.main.knnsql_output")


def _for_format(value: str, type_: Any, extension: str, depth: int = 0) -> str:
    """Parquet would make a DOUBLE of a HUGEINT, which is the type of a sum. JSON has no NaN and no infinity."""
    if type_.id in ("list", "array"):
        item = f"item{depth}"
        changed = _for_format(item, type_.children[0][1], extension, depth + 1)
        return value if changed == item else f"list_transform({value}, lambda {item}: {changed})"
    if type_.id == "struct" and all(name for name, _ in type_.children):
        changes = [
            f"{identifier(name)} := {changed}"
            for name, child in type_.children
            if (changed := _for_format(field := f"({value})[{literal(name)}]", child, extension, depth)) != field
        ]
        return (
            f"CASE WHEN {value} IS NOT NULL THEN struct_update({value}, {', '.join(changes)}) END" if changes else value
        )
    if extension == ".parquet" and type_.id.endswith("hugeint"):
        return f"{value}::DECIMAL(38, 0)"
    if extension.startswith(".json") and type_.id in ("float", "double"):
        return f"CASE WHEN isfinite({value}) THEN {value} END"
    return value


def _write_sheet(relation: DuckDBPyRelation, path: str, scratch: str) -> int:
    xlsxwriter = require("xlsxwriter", "excel")
    names = relation.columns
    if len(names) > _SHEET_COLUMNS:
        raise Error(f"A sheet holds {_SHEET_COLUMNS:,} columns, but the result has {len(names):,}. Write .parquet.")
    cells = (f"{_for_sheet(f'#{i}', type_)} AS c{i}" for i, type_ in enumerate(relation.types, 1))
    result = relation.project(", ".join(cells))

    book = xlsxwriter.Workbook(path, {"constant_memory": True, "use_zip64": True, "tmpdir": scratch})
    sheet = book.add_worksheet()
    sheet.freeze_panes(1, 0)
    styles = {
        datetime.date: book.add_format({"num_format": "yyyy-mm-dd"}),
        datetime.datetime: book.add_format({"num_format": "yyyy-mm-dd hh:mm:ss"}),
    }
    for column, name in enumerate(names):
        sheet.set_column(column, column, max(len(name) + 2, 19 if "timestamp" in relation.types[column].id else 11))
        _put(sheet, 0, column, name, styles)
    rows = 0
    for chunk in result.to_arrow_reader(2048):
        if rows + len(chunk) >= _SHEET_ROWS:
            raise Error(f"A sheet holds {_SHEET_ROWS - 1:,} rows, but the result has more. Write .parquet or .csv.")
        for row in chunk.to_pylist():
            rows += 1
            for column, value in enumerate(row.values()):
                if value is not None:
                    _put(sheet, rows, column, value, styles)
    try:
        book.close()
    except xlsxwriter.exceptions.FileCreateError as error:
        raise error.args[0] from None
    return rows


def _for_sheet(column: str, type_: Any) -> str:
    """A sheet has numbers, booleans, dates and text. Lists and structs become JSON."""
    if type_.id in ("list", "array", "struct", "map"):
        return f"to_json({column})::VARCHAR"
    is_native = re.fullmatch(r"u?\w*int(eger)?|double|decimal|boolean|date|timestamp(_m?s)?", type_.id)
    return column if is_native else f"{column}::VARCHAR" + "::DOUBLE" * (type_.id == "float")


def _put(sheet: Any, row: int, column: int, value: Any, styles: Mapping[Any, Any]) -> None:
    """Text is written as text, never as a formula or a link, and so is a value that a sheet would change."""
    if isinstance(value, bool):
        sheet.write_boolean(row, column, value)
    elif isinstance(value, datetime.date) and value.year > 1900:
        sheet.write_datetime(row, column, value, styles[type(value)])
    elif (isinstance(value, float) and math.isfinite(value)) or (
        isinstance(value, int | Decimal) and len(Decimal(value).normalize().as_tuple().digits) <= 15
    ):
        sheet.write_number(row, column, float(value))
    elif len(text := str(value)) > _CELL_CHARACTERS:
        raise Error(f"A cell holds {_CELL_CHARACTERS:,} characters, but row {row:,} has {len(text):,}. Write .parquet.")
    elif text.startswith("<r>") and text.endswith("</r>"):
        # XlsxWriter would take such text for its own markup.
        sheet.write_rich_string(row, column, text[:1], text[1:2], text[2:])
    else:
        sheet.write_string(row, column, text)
