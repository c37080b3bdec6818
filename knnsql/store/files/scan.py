"""The SQL that scans a file, or a temporary copy of it where DuckDB cannot read the file itself."""

import filecmp
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import IO

import pyarrow as pa
from duckdb import DuckDBPyConnection

from knnsql.errors import Error
from knnsql.store.files.paths import is_sandboxed, sql_paths
from knnsql.store.quoting import literal

_INLINE_CELLS = 500_000
_kept: dict[Hashable, Scan] = {}


@dataclass
class Scan:
    """A call of one of DuckDB's readers or, with no paths, a subquery. A temporary `copy` lives as long as its scan."""

    call: str
    paths: tuple[str, ...] = ()
    arguments: str = ""
    copy: IO[bytes] | None = field(default=None, compare=False)

    def sql(self, width: int) -> str:
        """What follows FROM. The columns are called c0, c1 and so on."""
        arguments = f"({sql_paths(self.paths)}, hive_partitioning = false{self.arguments})" if self.paths else ""
        return f"{self.call}{arguments} AS cells({', '.join(f'c{i}' for i in range(width))})"

    def keep(self, key: Hashable) -> None:
        """Keep the copy for SQL that runs later, as a view's does. Scans with one key share the latest contents."""
        if self.copy and (kept := _kept.setdefault(key, self)) is not self:
            if not filecmp.cmp(self.paths[0], kept.paths[0], shallow=False):
                with open(self.paths[0], "rb") as new, open(kept.paths[0], "wb") as old:
                    shutil.copyfileobj(new, old)
            self.paths, self.copy = kept.paths, kept.copy


def temporary_copy(call: str, write: Callable[[IO[bytes]], object]) -> Scan:
    """A scan of a new file that is in no folder, so that the system frees it however the process ends."""
    try:
        copy = tempfile.TemporaryFile()  # noqa: SIM115
        write(copy)
        copy.flush()
    except OSError as error:
        if not error.errno or error.filename:
            raise
        cause = f"Cannot write a temporary copy of an input in {tempfile.gettempdir()}: {os.strerror(error.errno)}."
        raise Error(f"{cause} Make room there, or set TMPDIR to another folder.") from error
    return Scan(call, (f"/dev/fd/{copy.name}" if os.name == "posix" else copy.name,), copy=copy)


def scan_rows(con: DuckDBPyConnection, rows: Iterator[list[str]], width: int) -> Scan:
    """Pass rows that Python has read to DuckDB: as constants or, when there are many, in a temporary copy."""
    most = _INLINE_CELLS // width
    first = list(islice(rows, most))
    if len(first) < most or is_sandboxed(con):
        columns = list(zip(*first, *rows, strict=True)) or [()] * width
        lists = (f"unnest(from_json({literal(json.dumps(column))}, '[\"VARCHAR\"]'))" for column in columns)
        return Scan(f"(SELECT {', '.join(lists)})")

    def write(copy: IO[bytes]) -> None:
        import pyarrow.parquet as pq

        with pq.ParquetWriter(copy, schema := pa.schema([(f"c{i}", pa.string()) for i in range(width)])) as writer:
            for chunk in chain([first], iter(lambda: list(islice(rows, most)), [])):
                writer.write(pa.table(list(zip(*chunk, strict=True)), schema=schema))

    return temporary_copy("read_parquet", write)
