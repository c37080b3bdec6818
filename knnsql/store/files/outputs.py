"""Writing results to files, atomically."""

import errno
import os
import re
import shutil
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

lazy import duckdb
lazy from duckdb import DuckDBPyRelation

from knnsql.errors import Error, unknown
from knnsql.store.files import objects
from knnsql.store.files.urls import check_url, is_url, resolved
from knnsql.store.quoting import Sql, joined, sql
lazy from knnsql.store.files.xlsx_output import write_sheet

_COPY = {
    ".parquet": t"FORMAT parquet",
    ".csv": t"FORMAT csv",
    ".tsv": t"FORMAT csv, DELIMITER '\t'",
    ".json": t"FORMAT json, ARRAY",
    ".jsonl": t"FORMAT json",
}
EXTENSIONS = (*_COPY, ".xlsx")
PARTIAL = re.compile(r"(\..*)\.[0-9a-f]{16}\.partial")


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
    name = os.path.basename(whole := resolved(path))
    return f"{whole.removesuffix(name)}{partial_stem(name)}.{os.urandom(8).hex()}.partial"


@contextmanager
def writing(name: object) -> Iterator[None]:
    """Turn a failure to write, such as a full disk, into an error that names the output."""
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
    way_out = " Free some space, or write to another disk." if is_full else ""
    return Error(f"Cannot write {name}: {cause}.{way_out}")


@contextmanager
def local_file(path: str, name: str, check: Callable[[], None] = lambda: None) -> Iterator[str]:
    """A local path to write to: `path` itself or, for a URL, a temporary file that is uploaded when the block ends.

    On Linux that file is in no folder, so that the system frees it however the process ends. Elsewhere /dev/fd is
    missing, or shares one offset among all who open it. `check` raises to stop an upload.
    """
    if not is_url(path):
        with writing(name):
            yield path
        return
    objects.check_bucket(path)
    with writing(f"a temporary copy of {name} in {tempfile.gettempdir()}"), ExitStack() as stack:
        if sys.platform == "linux":
            file = stack.enter_context(tempfile.TemporaryFile())
            yield (local := f"/dev/fd/{file.fileno()}")
            os.lseek(file.fileno(), 0, os.SEEK_SET)
        else:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="knnsql-"))
            yield (local := partial_beside(os.path.join(folder, "output")))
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
    if extension == ".xlsx":
        with tempfile.TemporaryDirectory(prefix="knnsql-", ignore_cleanup_errors=True) as scratch:
            return write_sheet(relation, partial, scratch)
    stored = [sql(t"#{i + 1}") for i in range(len(relation.types))]
    columns = [_for_format(value, type_, extension) for value, type_ in zip(stored, relation.types, strict=True)]
    if columns != stored:
        named = (t"{column} AS {name:id}" for column, name in zip(columns, relation.columns, strict=True))
        relation = relation.project(str(joined(named)))  # DuckDB takes a subclass of str for one column's name.
    described = t", KV_METADATA {metadata}" if metadata and extension == ".parquet" else t""
    copy = sql(t"COPY knnsql_output TO {partial} ({_COPY[extension]}{described}, USE_TMP_FILE false)")
    try:
        counted = relation.query("knnsql_output", copy)
        assert counted is not None
        return int(counted.fetchall()[0][0])
    finally:
        # In an aborted transaction this fails, and the view goes with the rollback.
        with suppress(duckdb.Error):
            relation.query("knnsql_output", "DROP VIEW temp.main.knnsql_output")


def _for_format(value: Sql, type_: Any, extension: str, depth: int = 0) -> Sql:
    """Parquet would make a DOUBLE of a HUGEINT, which is the type of a sum. JSON has no NaN and no infinity."""
    if type_.id in ("list", "array"):
        item = sql(t"item{depth}")
        changed = _for_format(item, type_.children[0][1], extension, depth + 1)
        return value if changed == item else sql(t"list_transform({value}, lambda {item}: {changed})")
    if type_.id == "struct" and all(name for name, _ in type_.children):
        changes = [
            t"{name:id} := {changed}"
            for name, child in type_.children
            if (changed := _for_format(field := sql(t"({value})[{name}]"), child, extension, depth)) != field
        ]
        if changes:
            return sql(t"CASE WHEN {value} IS NOT NULL THEN struct_update({value}, {changes:list}) END")
    if extension == ".parquet" and type_.id.endswith("hugeint"):
        return sql(t"{value}::DECIMAL(38, 0)")
    if extension.startswith(".json") and type_.id in ("float", "double"):
        return sql(t"CASE WHEN isfinite({value}) THEN {value} END")
    return value
