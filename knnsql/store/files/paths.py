"""From a file, glob or folder to the list of files that it stands for."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import PurePath
from urllib.parse import unquote

lazy import duckdb
lazy from duckdb import DuckDBPyConnection

from knnsql.errors import Error, counted, listed
from knnsql.notices import warn
from knnsql.store.files import objects
from knnsql.store.files.urls import IN_SQL, absolute, check_url, fixed_part, in_sql, is_url, lineage
from knnsql.store.quoting import Sql, literal, sql
lazy from knnsql.store.files.mount import mount

type Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

_FORMATS = {
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
    **dict.fromkeys([".csv", ".tsv"], "csv"),
    **dict.fromkeys([".json", ".jsonl", ".ndjson"], "json"),
    **dict.fromkeys([".xlsx", ".xlsm", ".xls"], "workbook"),
}
_COMPRESSIONS = {".gz": "gzip", ".zst": "zstd"}
# Such a table keeps the files of removed rows, and only its log tells which are current.
_TABLE_LOGS = {"_delta_log": "Delta", ".hoodie": "Hudi", "metadata/snap-*.avro": "Iceberg"}


@dataclass(frozen=True)
class File:
    """One input: its `name` as the user would write it, its absolute `path`, and the folder that it was found from."""

    name: str
    path: str
    root: str
    known_format: str | None = None

    @property
    def format(self) -> str:
        return self.known_format or _FORMATS.get(split_extension(self.name)[1], "csv")

    @property
    def compression(self) -> str | None:
        return _COMPRESSIONS.get(os.path.splitext(self.name)[1].lower())


def split_extension(name: str) -> tuple[str, str]:
    """A name's stem and its extension in lower case, looking past .gz and .zst."""
    stem, extension = os.path.splitext(name)
    if extension.lower() in _COMPRESSIONS:
        stem, extension = os.path.splitext(stem)
    return stem, extension.lower()


def partitions(name: str) -> dict[str, str | None]:
    """The Hive partitions on the way to a file: day=1/a.parquet has the day '1'."""
    pairs = (part.split("=") for part in PurePath(name).parent.parts if re.fullmatch("[^=]+=[^=]*", part))
    return {unquote(key): None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value) for key, value in pairs}


def has_data_extension(name: str) -> bool:
    return split_extension(name)[1] in (*_FORMATS, ".txt")


def is_path(text: str) -> bool:
    """Whether a source is an existing file with an extension, or is written like a file, glob or folder."""
    is_written_so = has_data_extension(text) or any(mark in text for mark in ("/", os.sep, "*"))
    return '"' not in text and (is_written_so or ("." in text and os.path.isfile(text)))


def names_of(paths: Paths) -> list[str]:
    return [os.fspath(paths)] if isinstance(paths, str | os.PathLike) else [os.fspath(path) for path in paths]


def sql_paths(paths: Sequence[str]) -> Sql:
    """Paths as a SQL list in which DuckDB finds no wildcard."""
    return literal([glob.escape(in_sql(path) if is_url(path) else path) for path in paths])


def prepare(con: DuckDBPyConnection, paths: Paths) -> None:
    """Let a database run SQL that reads these paths."""
    if any(map(is_url, names_of(paths))):
        mount(con)


def is_sandboxed(con: DuckDBPyConnection) -> bool:
    return not con.sql("SELECT current_setting('enable_external_access')").fetchall()[0][0]


def expand(con: DuckDBPyConnection, paths: Paths, unread: list[str] | None = None) -> list[File]:
    """The files that the paths stand for, each once and in order. Those that are no data files go into `unread`."""
    files: dict[str, File] = {}
    for given in names_of(paths):
        check_url(given)
        name = os.path.expanduser(given)
        _ask_permission(con, given, [f"{name.removesuffix('/')}/_"])
        found, others = list_files(name)
        if not found:
            if is_url(name):
                objects.check_bucket(name)
            raise Error(f"There is no Parquet, CSV, JSON or xlsx file at {given}. Check the path.")
        _ask_permission(con, given, [file.path for file in found])
        if found[0].name != name:
            _refuse_logged_table(con, given, found)
        if others:
            count = f"{counted(len(others), 'file')} without the extension of a format that knnsql reads"
            warn(
                f"{given}: left out {count}: {listed(others, 3)}. To read a text file, rename it or give its own path."
            )
            (unread if unread is not None else []).extend(others)
        files |= {file.path: file for file in found if file.path not in files}
    if not files:
        raise Error("No input was given. Name a file, a glob or a folder.")
    return list(files.values())


def _refuse_logged_table(con: DuckDBPyConnection, given: str, files: list[File]) -> None:
    def has(folder: str, log: str) -> bool:
        if not is_url(folder):
            return bool(glob.glob(log, root_dir=folder))
        # Each look is a request, and a partition holds no log.
        if "=" not in os.path.basename(folder) and _are_allowed(con, [f"{folder}/{log}"]):
            with suppress(objects.Denied):
                inner, _, pattern = log.partition("/")
                return bool(objects.glob(f"{folder}/{inner}", pattern) if pattern else objects.info(f"{folder}/{log}"))
        return False

    above = (lineage(file.path)[:-1] if is_url(given) else PurePath(file.path).parents for file in files)
    for folder in {str(parent) for parents in above for parent in parents}:
        for kind in (kind for log, kind in _TABLE_LOGS.items() if has(folder, log)):
            raise Error(
                f"{given} holds files of the {kind} table {folder}, which may include removed rows. "
                "Export the table to Parquet, or make a view over it with DuckDB's extension and name that."
            )


def _ask_permission(con: DuckDBPyConnection, given: str, paths: list[str]) -> None:
    if not _are_allowed(con, paths):
        raise Error(f"Permission denied: {given} reaches outside the allowed folders. See --allow-dir.")


def _are_allowed(con: DuckDBPyConnection, paths: list[str]) -> bool:
    """Python opens these files too, so DuckDB is asked first whether it would. No request is sent for a URL."""
    if not is_sandboxed(con):
        return True
    if is_url(paths[0]):
        [(allowed,)] = con.sql("SELECT current_setting('allowed_directories')").fetchall()
        return all((IN_SQL + path).startswith(tuple(allowed)) for path in paths)
    try:
        con.sql(sql(t"SELECT count(size) FROM read_blob({sql_paths(paths)})")).fetchall()
    except duckdb.PermissionException:
        return False
    return True


def list_files(name: str) -> tuple[list[File], list[str]]:
    """The data files at a path, by name, and the names of the other files that are not hidden."""
    kind = _kind_of(name)
    if kind == "file":
        return [File(name, absolute(name), absolute(os.path.dirname(name)))], []
    if kind == "directory":
        root, matches = name, {name: True}
    elif is_url(name):
        root = fixed_part(name)
        # As below, the folders that exist as written are no pattern.
        root = next((each for each in lineage(name)[-2::-1] if len(each) > len(root) and objects.children(each)), root)
        matches = objects.glob(root, name[len(root) + 1 :]) if root != absolute(name) else {}
    else:
        # The folders at the start of a glob that exist as written are no pattern, even if they hold brackets.
        root = os.path.dirname(name)
        while root and not os.path.isdir(root):
            root = os.path.dirname(root)
        found = glob.glob(glob.escape(root) + name[len(root) :], recursive=True)
        matches = {match: os.path.isdir(match) for match in found}

    takes_all = root != name and not name.endswith("*")
    chosen, others = [], []
    for match, is_folder in matches.items():
        if _is_hidden_match(match[len(root) :], name[len(root) :]):
            continue
        for path in _walk(match) if is_folder else [match]:
            if (takes_all and not is_folder) or split_extension(path)[1] in _FORMATS:
                chosen.append(path)
            elif not _is_hidden(os.path.basename(path)):
                others.append(path)
    return [File(path, absolute(path), absolute(root)) for path in sorted(chosen)], sorted(others)


def _kind_of(name: str) -> str | None:
    if is_url(name):
        return objects.info(name).get("type")
    if os.path.exists(name) and not (os.path.isfile(name) or os.path.isdir(name)):
        raise Error(f"{name} is a pipe or a device, but knnsql reads an input more than once. Save it to a file.")
    return "file" if os.path.isfile(name) else "directory" if os.path.isdir(name) else None


def _is_hidden(name: str) -> bool:
    """Markers such as _SUCCESS, files that are still being written, and Excel's lock files."""
    return name.startswith((".", "_", "~$")) and "=" not in name


def _is_hidden_match(match: str, pattern: str) -> bool:
    """A wildcard finds no hidden name, unless the pattern spells how it starts."""
    spelled = [part for part in PurePath(pattern).parts if _is_hidden(part)]
    hidden = filter(_is_hidden, PurePath(match).parts)
    return any(not any(fnmatch(part, each) for each in spelled) for part in hidden)


def _walk(folder: str) -> Iterator[str]:
    def refuse(error: OSError) -> None:
        raise Error(f"Cannot list {error.filename}: {error.strerror}.")

    if is_url(folder):
        yield from (url for url in objects.find(folder) if not any(map(_is_hidden, url[len(folder) :].split("/"))))
        return
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        folders[:] = [name for name in folders if not _is_hidden(name)]
        yield from (os.path.join(parent, name) for name in names if not _is_hidden(name))
