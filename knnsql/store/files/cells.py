"""A file's cells as DuckDB can scan them, before text is given a type."""

import io
import json
import logging
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from itertools import chain, islice
from typing import TYPE_CHECKING, Any, TextIO

from knnsql.errors import Error
from knnsql.store.files.options import ReadOptions
from knnsql.store.files.paths import File, exact, is_confined
from knnsql.store.quoting import literal

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

Row = tuple[int, list[str]]  # The number of a line, and its cells.

# As text, 34.125 could be 34125. A sheet's number of this form is passed on as 34.125e0.
THREE_PLACES = r"-?[1-9]\d{0,2}\.\d{3}"

MOST_COLUMNS = 10_000
_INLINE_CELLS = 500_000

note = logging.getLogger("knnsql").info


@dataclass(frozen=True)
class Scan:
    """A call of one of DuckDB's readers or, with no paths, a subquery."""

    call: str
    paths: tuple[str, ...] = ()
    arguments: str = ""

    def sql(self, width: int) -> str:
        """What follows FROM. The columns are called c0, c1 and so on."""
        call = (
            f"{self.call}({exact(self.paths)}, hive_partitioning = false{self.arguments})" if self.paths else self.call
        )
        return f"{call} AS cells({', '.join(f'c{i}' for i in range(width))})"


@dataclass(frozen=True)
class Cells:
    """`types` has None for a column of text that is yet to be typed. `rows` reads the file again, to name a line."""

    file: File
    names: list[str]
    types: list[Any]
    scan: Scan
    rows: Callable[[], Iterator[Row]] = lambda: iter(())
    unit: str = "line"
    delimiter: str | None = None
    pads_quotes: bool = False  # Whether spaces follow quoted cells, as in "1" , "2".
    # The JSON columns whose numbers are scanned as text, each with a number that DOUBLE would change.
    beyond_double: dict[int, str] = field(default_factory=dict)

    @property
    def source(self) -> str:
        return self.scan.sql(len(self.names))

    @property
    def is_grid(self) -> bool:
        """Whether people lay such a file out by hand, with empty rows and totals."""
        return self.file.format in ("csv", "workbook")

    def place(self, column: int, value: str) -> str:
        """Where a value first stands, for a message."""
        line = next((line for line, row in self.rows() if row[column].strip() == value.strip()), None)
        return f"{self.file.name}{f', {self.unit} {line}' if line else ''}, column {self.names[column]!r}"


def union(selects: list[str]) -> str:
    """The rows of each in turn. Nested by halves, since DuckDB limits the depth of a statement."""
    if len(selects) == 1:
        return selects[0]
    half = len(selects) // 2
    return f"({union(selects[:half])}) UNION ALL ({union(selects[half:])})"


def check_columns(file: File, count: int) -> None:
    """The time and memory that it takes to type columns of text grow faster than their number."""
    if count > MOST_COLUMNS:
        raise Error(
            f"{file.name} has {count:,} columns, but the limit is {MOST_COLUMNS:,} unless the file is Parquet. "
            "Save it with fewer columns, or as Parquet."
        )


def exact_number(value: float) -> str:
    """A number as text that can be read in one way only."""
    return repr(value) + "e0" * bool(re.fullmatch(THREE_PLACES, repr(value)))


@contextmanager
def text_of(file: File, options: ReadOptions) -> Iterator[TextIO]:
    """A file as text, with its line ends as they are."""
    import pyarrow as pa

    encoding = options.encoding or "UTF-8"
    with open(file.path, "rb") as raw:
        stream = pa.CompressedInputStream(raw, file.compression) if file.compression else raw
        try:
            yield io.TextIOWrapper(stream, "utf-8-sig" if is_utf8(options) else encoding, newline="")
        except UnicodeError as error:
            raise Error(
                f"{file.name} is not {encoding} text ({getattr(error, 'reason', error)}). "
                "Name its encoding, as in --encoding cp1252 or --encoding utf-16."
            ) from None


def is_utf8(options: ReadOptions) -> bool:
    return (options.encoding or "utf-8").lower() in ("utf-8", "utf8", "utf-8-sig")


@cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="knnsql-")


def scratch_file() -> str:
    """A path in a private folder that goes when the process ends."""
    return os.path.join(_scratch().name, os.urandom(8).hex())


def held(con: "DuckDBPyConnection", rows: Iterator[Row], width: int) -> Scan:
    """Hand DuckDB rows that Python has read: inside the statement or, when there are many, in a scratch file."""
    most = _INLINE_CELLS // width
    values = (row for _, row in rows)
    first = list(islice(values, most))
    if len(first) < most or is_confined(con):
        columns = list(zip(*first, *values, strict=True)) or [()] * width
        lists = (f"unnest(from_json({literal(json.dumps(column))}, '[\"VARCHAR\"]'))" for column in columns)
        return Scan(f"(SELECT {', '.join(lists)})")

    import pyarrow as pa
    import pyarrow.parquet as pq

    path, schema = scratch_file(), pa.schema([(f"c{i}", pa.string()) for i in range(width)])
    with pq.ParquetWriter(path, schema) as writer:
        for chunk in chain([first], iter(lambda: list(islice(values, most)), [])):
            writer.write(pa.table(list(zip(*chunk, strict=True)), schema=schema))
    return Scan("read_parquet", (path,))
