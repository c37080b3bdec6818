"""What a user may say about how files are read."""

import io
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from knnsql.errors import Error, unknown


def _option(meaning: str, *choices: str) -> Any:
    return field(default=None, metadata={"help": meaning, "choices": choices})


def with_option(message: str, **option: object) -> str:
    """A message that names a flag, and then the option as SQL and Python users give it."""
    return f"{message} In SQL, write such an option as reading := {option}; in Python, as reading={option}."


def ask(message: str, **option: object) -> Error:
    """The error for a file that cannot be read without an option."""
    return Error(with_option(message, **option))


@dataclass(frozen=True)
class ReadOptions:
    """How to read text files and workbooks. Every field is text, and None leaves the matter to the file."""

    encoding: str | None = _option("The encoding of text files, such as cp1252 or utf-16. UTF-8 unless given.")
    sheet: str | None = _option("The sheet of a workbook, by name or by its number from 1.")
    delimiter: str | None = _option("The character between the columns of a text file, or tab, or whitespace.")
    decimal: str | None = _option("The decimal mark in numbers such as 34.500: '.' or ','.", ".", ",")
    date_format: str | None = _option("How dates are written: dmy, mdy, or a pattern such as %d%m%Y.")
    century: str | None = _option("The century of two-digit years from 30 to 68: 1900 or 2000.", "1900", "2000")
    header_line: str | None = _option("The line or row, from 1, that holds the column names. 0 if there is none.")
    totals: str | None = _option("What to do with a last row of totals: drop or keep.", "drop", "keep")
    notes: str | None = _option("What to do with rows of units or footnotes: drop or keep.", "drop", "keep")
    ragged: str | None = _option("What to do with rows of another width: pad or skip.", "pad", "skip")

    @classmethod
    def of(cls, value: ReadOptions | Mapping[str, object] | None) -> ReadOptions:
        """The options from None, from ReadOptions, or from a dict such as {'decimal': ',', 'header_line': 2}."""
        if value is None or isinstance(value, ReadOptions):
            return value or cls()
        if not isinstance(value, Mapping):
            raise Error(f"reading is {value!r}, but it must be names with values, such as {{'decimal': ','}}.")
        for name in value.keys() - cls.__dataclass_fields__.keys():
            raise unknown("reading option", name, cls.__dataclass_fields__)
        return cls(**{name: None if each is None else str(each) for name, each in value.items()})

    def __post_init__(self) -> None:
        for name, option in self.__dataclass_fields__.items():
            value, choices = getattr(self, name), option.metadata["choices"]
            if choices and value is not None and value not in choices:
                raise unknown(f"--{name} value", value, choices)
        if self.separator is not None and (len(self.separator) != 1 or self.separator in '"\r\n'):
            raise Error(f"--delimiter is {self.delimiter!r}, but it must be one character, tab or whitespace.")
        if self.header_line is not None and not str(self.header_line).isdecimal():
            raise Error(f"--header-line is {self.header_line!r}, but it must be a line's number, or 0 for no header.")
        if self.date_format not in (None, "dmy", "mdy") and "%" not in str(self.date_format):
            raise Error(f"--date-format is {self.date_format!r}, but it must be dmy, mdy or a pattern such as %d%m%Y.")
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding or "utf-8")
        except LookupError:
            raise Error(f"--encoding is {self.encoding!r}, but it must be a name such as cp1252 or utf-16.") from None

    @property
    def separator(self) -> str | None:
        return {"tab": "\t", "\\t": "\t", "whitespace": " "}.get(self.delimiter or "", self.delimiter)

    @property
    def is_utf8(self) -> bool:
        return (self.encoding or "utf-8").lower() in ("utf-8", "utf8", "utf-8-sig")
