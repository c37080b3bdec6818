"""Writing a result as the one sheet of a workbook."""

import datetime
import math
import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from duckdb import DuckDBPyRelation

from knnsql.errors import Error, require
from knnsql.store.quoting import Sql, joined, sql

_SHEET_ROWS, _SHEET_COLUMNS, _CELL_CHARACTERS = 1_048_576, 16_384, 32_767


def write_sheet(relation: DuckDBPyRelation, path: str, scratch: str) -> int:
    xlsxwriter = require("xlsxwriter", "excel")
    names = relation.columns
    if len(names) > _SHEET_COLUMNS:
        raise Error(f"A sheet holds {_SHEET_COLUMNS:,} columns, but the result has {len(names):,}. Write .parquet.")
    cells = (t"{_for_sheet(sql(t'#{i}'), type_)} AS c{i}" for i, type_ in enumerate(relation.types, 1))
    result = relation.project(str(joined(cells)))  # DuckDB takes a subclass of str for one column's name.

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


def _for_sheet(column: Sql, type_: Any) -> Sql:
    """A sheet has numbers, booleans, dates and text. Lists and structs become JSON."""
    if type_.id in ("list", "array", "struct", "map"):
        return sql(t"to_json({column})::VARCHAR")
    if type_.id == "float":
        return sql(t"{column}::VARCHAR::DOUBLE")
    is_native = re.fullmatch(r"u?\w*int(eger)?|double|decimal|boolean|date|timestamp(_m?s)?", type_.id)
    return column if is_native else sql(t"{column}::VARCHAR")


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
