"""A read-only file system through which DuckDB's readers reach objects, with no extension and no local copy."""

import datetime
import glob
import re
import threading
from typing import Any, BinaryIO, NoReturn

lazy from duckdb import DuckDBPyConnection

from knnsql.errors import Error, require
from knnsql.store.files import objects
from knnsql.store.files.urls import EMPTY_NAME, IN_SQL, PACKAGES, check_url, fixed_part, in_sql

fsspec = require("fsspec", "storage")

_mounting = threading.Lock()


def mount(con: DuckDBPyConnection, prefix: str = IN_SQL) -> None:
    """Let every connection to this database read URLs whose scheme follows `prefix`. It is safe to repeat."""
    with _mounting:
        if not con.filesystem_is_registered(f"{prefix}s3"):
            con.register_filesystem(_Objects(tuple(prefix + scheme for scheme in PACKAGES)))


def _url(path: str) -> str:
    check_url(url := path.removeprefix(IN_SQL))
    return url.replace(EMPTY_NAME, "")


class _SharedStream:
    """DuckDB's threads each seek and then read, on one stream and with no lock, so each read goes to its own seek.

    A compressed file starts with a read that has no seek. It is read in order, by whichever thread comes next.
    """

    def __init__(self, stream: BinaryIO) -> None:
        self.stream, self.tell, self.close = stream, stream.tell, stream.close
        self.lock, self.is_in_order = threading.Lock(), False
        self.sought: dict[int, int] = {}

    def seek(self, offset: int) -> None:
        with self.lock:
            self.sought[threading.get_ident()] = self.stream.seek(offset)

    def read(self, size: int) -> bytes:
        with self.lock:
            offset = self.sought.pop(threading.get_ident(), None)
            if offset is None:
                self.is_in_order = True
            elif not self.is_in_order:
                self.stream.seek(offset)
            return self.stream.read(size)


class _Objects(fsspec.AbstractFileSystem):  # type: ignore[name-defined]
    """The methods that DuckDB calls to read."""

    def __init__(self, protocol: tuple[str, ...]) -> None:
        super().__init__()
        self.protocol = protocol

    def unstrip_protocol(self, name: str) -> str:
        return name

    def glob(self, path: str, **options: Any) -> list[str]:
        plain = re.sub(r"\[([*?[])\]", r"\1", path)
        if glob.escape(plain) == path:
            return [plain]
        folder = fixed_part(url := _url(path))
        found = (match for match, is_folder in objects.glob(folder, url[len(folder) + 1 :]).items() if not is_folder)
        return sorted(map(in_sql, found) if path.startswith(IN_SQL) else found)

    def info(self, path: str, **options: Any) -> dict[str, Any]:
        if found := objects.info(_url(path)):
            return found
        raise FileNotFoundError(path)

    def modified(self, path: str) -> datetime.datetime:
        """DuckDB's cache trusts this time, which a store rounds to seconds. The present makes it read again."""
        return datetime.datetime.now(datetime.UTC)

    def open(self, path: str, mode: str = "rb", **options: Any) -> _SharedStream:
        if mode != "rb":
            self._refuse_writing(path)
        return _SharedStream(objects.open_binary(_url(path)))

    def _refuse_writing(self, path: str, *arguments: Any, **options: Any) -> NoReturn:
        raise Error(f"SQL cannot write to {_url(path)} here. Fetch the rows, or use knnsql query with -o.")

    ls = mkdir = rm = _refuse_writing  # DuckDB lists a folder only before it writes into it.
