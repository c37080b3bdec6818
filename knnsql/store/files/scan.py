"""The SQL that scans a file, or a temporary copy of it where DuckDB cannot read the file itself."""

import json
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import batched, chain, islice
from typing import IO

import pyarrow as pa
from duckdb import DuckDBPyConnection
lazy import pyarrow.parquet as pq

from knnsql.errors import Error
from knnsql.store.files.paths import is_sandboxed, sql_paths
from knnsql.store.quoting import Sql, sql

_INLINE_CELLS = 500_000


def cell_at(i: int) -> Sql:
    """A scan's columns are called c0, c1 and so on."""
    return sql(t"c{i}")


def cast(value: Sql, type_: str) -> Sql:
    return sql(t"({value})::{Sql(type_)}")


def try_cast(value: Sql, type_: str) -> Sql:
    return sql(t"try_cast({value} AS {Sql(type_)})")


@dataclass
class Scan:
    """A call of one of DuckDB's readers or, with no paths, a subquery. A temporary `copy` lives as long as its scan."""

    call: Sql
    width: int  # 0 until the reader has been asked for its columns.
    paths: tuple[str, ...] = ()
    arguments: Mapping[str, object] = field(default_factory=dict)
    copy: IO[bytes] | None = field(default=None, compare=False)

    @property
    def named(self) -> Sql:
        """What follows FROM, with the columns as the reader names them."""
        if not self.paths:
            return self.call
        arguments = (t"{name:id} = {value}" for name, value in {"hive_partitioning": False, **self.arguments}.items())
        return sql(t"{self.call}({sql_paths(self.paths)}, {arguments:list})")

    @property
    def source(self) -> Sql:
        """What follows FROM, with the columns as `cell_at` names them."""
        return sql(t"{self.named} AS cells({map(cell_at, range(self.width)):list})")


class Select(Sql):
    """A SELECT that reads files. It can run for as long as this object lives, since it holds their temporary copies."""

    copies: list[IO[bytes]]


def temporary_copy(call: Sql, width: int, write: Callable[[IO[bytes]], object]) -> Scan:
    """A scan of a new file. On Linux it is in no folder, so that the system frees it however the process ends.

    Elsewhere it needs a name: /dev/fd is missing, or shares one offset among all who open it.
    """
    try:
        if sys.platform == "linux":
            copy: IO[bytes] = tempfile.TemporaryFile()  # noqa: SIM115
            path = f"/dev/fd/{copy.fileno()}"
        else:
            copy = tempfile.NamedTemporaryFile(prefix="knnsql-", delete_on_close=False)  # noqa: SIM115
            path = copy.name
        write(copy)
        copy.flush()
    except OSError as error:
        if not error.errno or error.filename:
            raise
        cause = f"Cannot write a temporary copy of an input in {tempfile.gettempdir()}: {os.strerror(error.errno)}."
        raise Error(f"{cause} Make room there, or set TMPDIR to another folder.") from error
    return Scan(call, width, (path,), copy=copy)


def scan_rows(con: DuckDBPyConnection, rows: Iterator[list[str]], width: int) -> Scan:
    """Pass rows that Python has read to DuckDB: as constants or, when there are many, in a temporary copy."""
    most = _INLINE_CELLS // width
    first = list(islice(rows, most))
    if len(first) < most or is_sandboxed(con):
        columns = list(zip(*first, *rows, strict=True)) or [()] * width
        lists = (t"""unnest(from_json({json.dumps(column)}, '["VARCHAR"]'))""" for column in columns)
        return Scan(sql(t"(SELECT {lists:list})"), width)

    def write(copy: IO[bytes]) -> None:
        with pq.ParquetWriter(copy, schema := pa.schema([(f"c{i}", pa.string()) for i in range(width)])) as writer:
            for chunk in batched(chain(first, rows), most, strict=False):
                writer.write(pa.table(list(zip(*chunk, strict=True)), schema=schema))

    return temporary_copy(Sql("read_parquet"), width, write)
