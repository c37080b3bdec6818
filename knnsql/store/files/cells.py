"""A file's cells, before those that are text are given a type."""

import codecs
import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, TextIO

import pyarrow as pa

from knnsql.errors import Error
from knnsql.store.files.inference.shapes import Shapes
from knnsql.store.files.objects import open_binary
from knnsql.store.files.options import ReadOptions, ask
from knnsql.store.files.paths import File
from knnsql.store.files.scan import Scan
from knnsql.store.quoting import Sql

type Row = tuple[int, list[str]]  # The number of a line, and its cells.

MAX_TEXT_COLUMNS = 10_000
# Most of these take any bytes, so the wrong one garbles the text with no error.
_ON_WINDOWS = (
    "Windows saves Unicode Text as utf-16, Western European languages as cp1252, Central European as cp1250, "
    "Cyrillic as cp1251, Japanese as cp932, Korean as cp949 and Simplified Chinese as gb18030."
)


@dataclass(frozen=True)
class Cells:
    """`types` has None for a column of text that is yet to be typed. `rows` reads the file again, with line numbers."""

    file: File
    names: list[str]
    types: list[Any]
    scan: Scan
    rows: Callable[[], Iterator[Row]] = lambda: iter(())
    shapes: dict[int, Shapes] = field(default_factory=dict)  # Of each column of text, once they are counted.
    unit: str = "line"
    delimiter: str | None = None
    pads_quotes: bool = False  # Whether spaces follow quoted cells, as in "1" , "2".
    ragged_lines: set[int] = field(default_factory=set)  # Those that --ragged skip has left out.
    # The JSON columns whose numbers are scanned as text, each with a number that DOUBLE would change.
    beyond_double: dict[int, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # The time and memory that it takes to type columns of text grow faster than their number.
        if (count := self.types.count(None)) > MAX_TEXT_COLUMNS:
            raise Error(
                f"{self.file.name} has {count:,} columns, but the limit is {MAX_TEXT_COLUMNS:,} unless the file is "
                "Parquet. Save it with fewer columns, or as Parquet."
            )

    @property
    def source(self) -> Sql:
        return self.scan.source

    @property
    def is_grid(self) -> bool:
        """Whether people lay such a file out by hand, with titles, empty rows and totals."""
        return self.file.format in ("csv", "workbook")

    def locate(self, column: int, value: str) -> str:
        """Where a value first occurs, for a message."""
        line = next((line for line, row in self.rows() if row[column].strip() == value.strip()), None)
        return f"{self.file.name}{f', {self.unit} {line}' if line else ''}, column {self.names[column]!r}"


def filled(row: list[str]) -> list[str]:
    return [cell.strip() for cell in row if cell.strip()]


def _check_not_utf8(file: File, encoding: str | None) -> None:
    """Most encodings take any bytes, and would garble UTF-8. Other text is hardly ever valid UTF-8 beyond ASCII."""
    with open_binary(file.path) as raw, suppress(UnicodeError):
        stream = pa.CompressedInputStream(raw, file.compression) if file.compression else raw
        start = codecs.getincrementaldecoder("utf-8")().decode(stream.read(1 << 16))
        if len(start) - len(start.encode("ascii", "ignore")) >= 3:
            raise Error(
                f"{file.name} is UTF-8 text, which the encoding {encoding} would garble. Read it without an encoding. "
                "In a join, give the examples their own with --examples-encoding, or in SQL with examples_reading."
            )


@contextmanager
def open_text(file: File, options: ReadOptions) -> Iterator[TextIO]:
    """A file as text, with its line ends as they are."""
    if not options.is_utf8:
        _check_not_utf8(file, options.encoding)
    with open_binary(file.path) as raw:
        stream = pa.CompressedInputStream(raw, file.compression) if file.compression else raw
        try:
            yield io.TextIOWrapper(stream, "utf-8-sig" if options.is_utf8 else options.encoding, newline="")
        except UnicodeError as error:
            cause = f"{file.name} is not {options.encoding or 'UTF-8'} text ({getattr(error, 'reason', error)})"
            raise ask(f"{cause}. Give --encoding with the one that it has. {_ON_WINDOWS}", encoding="cp1252") from None
