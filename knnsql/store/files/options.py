"""What a user may say about how files are read."""

from dataclasses import dataclass, field
from typing import Any

from knnsql.errors import Error


def _option(meaning: str) -> Any:
    return field(default=None, metadata={"help": meaning})


@dataclass(frozen=True)
class ReadOptions:
    """How to read text files and workbooks. Every field is text, and None leaves the matter to the file."""

    encoding: str | None = _option("The encoding of text files, such as cp1252 or utf-16. UTF-8 unless given.")
    sheet: str | None = _option("The sheet of a workbook, by name or by its number from 1.")
    delimiter: str | None = _option("The character between the columns of a text file, or tab.")
    decimal: str | None = _option("The decimal mark of numbers written as text: . or ,")
    date_format: str | None = _option("How dates are written: dmy, mdy, or a pattern such as %d/%m/%Y.")
    header_line: str | None = _option("The line or row, from 1, that holds the column names.")
    totals: str | None = _option("What to do with a last row that looks like totals: drop or keep.")
    ragged: str | None = _option("What to do with rows that have too few cells: pad them with missing values.")

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise Error(f"--decimal is {self.decimal!r}, but it must be '.' or ','.")
