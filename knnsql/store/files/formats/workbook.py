"""Sheets of a workbook, read by calamine."""

import datetime
import re
import zipfile
from functools import partial
from types import ModuleType
from typing import Any
from xml.etree import ElementTree

from duckdb import DuckDBPyConnection

from knnsql.errors import Error, listed, require
from knnsql.names import find, resolve
from knnsql.store.files.cells import Cells
from knnsql.store.files.formats.header import HEAD, find_header
from knnsql.store.files.inference.shapes import unambiguous
from knnsql.store.files.objects import open_binary
from knnsql.store.files.options import ReadOptions, ask
from knnsql.store.files.paths import File
from knnsql.store.files.scan import scan_rows


def open_workbook(con: DuckDBPyConnection, file: File, options: ReadOptions) -> Cells:
    calamine = require("python_calamine", "excel")
    try:
        with open_binary(file.path) as stream:
            book = calamine.CalamineWorkbook.from_filelike(stream)
        sheet = _sheet(calamine, book, file.name, options)
    except calamine.CalamineError as error:
        raise Error(f"Cannot read {file.name} as a workbook: {error}. It may be empty, cut short or locked.") from None

    grid = [[_text(value) for value in row] for row in sheet.to_python(skip_empty_area=False)]
    if any("" in row for row in grid) and (cell := _unsaved_formula(file.path, sheet.name)):
        raise Error(
            f"{file.name}, cell {cell} has a formula with no saved value, as when a program wrote the workbook. "
            "Open it in a spreadsheet and save it again."
        )
    head = list(enumerate(grid[: HEAD + int(options.header_line or 0)], 1))
    header_line, names = find_header(head, file.name, "row", options)
    # A cell merged downwards holds its value for each of its rows.
    for (top, left), (bottom, _) in sheet.merged_cell_ranges:
        if top >= header_line and left < len(names):
            for row in grid[top + 1 : bottom + 1]:
                row[left] = grid[top][left]
    scan = scan_rows(con, iter(rows := grid[header_line:]), len(names))
    return Cells(file, names, [None] * len(names), scan, lambda: enumerate(rows, header_line + 1), unit="row")


def _sheet(calamine: ModuleType, book: Any, name: str, options: ReadOptions) -> Any:
    """The sheet that was asked for, or else the only visible one that holds a table."""
    load = partial(book.get_sheet_by_name, load_merged_cells=True)
    if options.sheet is not None:
        wanted = str(options.sheet)
        if not find(wanted, book.sheet_names) and wanted.isdecimal() and 1 <= int(wanted) <= len(book.sheet_names):
            return load(book.sheet_names[int(wanted) - 1])
        return load(resolve("sheet", wanted, book.sheet_names, name))
    shown = (calamine.SheetVisibleEnum.Visible, calamine.SheetTypeEnum.WorkSheet)
    sheets = [load(each.name) for each in book.sheets_metadata if (each.visible, each.typ) == shown]
    used = [sheet for sheet in sheets if sheet.height]
    tables = [sheet for sheet in used if sheet.height > 1 and sheet.width > 1] or used
    if len(tables) > 1:
        names = [sheet.name for sheet in tables]
        raise ask(f"{name} has tables on the sheets {listed(names)}. Choose with --sheet.", sheet=names[0])
    return tables[0] if tables else load(book.sheet_names[0])


def _unsaved_formula(path: str, sheet: str) -> str | None:
    """The first cell with a formula that was never calculated. calamine gives it as an empty cell."""
    try:
        with open_binary(path) as stream, zipfile.ZipFile(stream) as book:
            sheets = ElementTree.fromstring(book.read("xl/workbook.xml")).iterfind(".//{*}sheet")
            links = ElementTree.fromstring(book.read("xl/_rels/workbook.xml.rels"))
            keys = next(each.attrib for each in sheets if each.get("name") == sheet)
            link = next(value for key, value in keys.items() if key.endswith("}id"))
            target = next(each.attrib["Target"] for each in links if each.get("Id") == link)
            xml = book.read(target[1:] if target.startswith("/") else f"xl/{target}")
    except zipfile.BadZipFile, KeyError, StopIteration, ElementTree.ParseError:
        return None  # Not xlsx. Only spreadsheets write the older formats.
    for found in re.finditer(rb"<c ([^>]*)><f\b[^>]*(/>|>[^<]*</f>)(<v ?/>|<v></v>)?</c>", xml):
        # An empty text is a value.
        if b't="str"' not in found[1] and (place := re.search(rb'\br="(\w+)"', found[1])):
            return place[1].decode()
    return None


def _text(value: object) -> str:
    """A cell's value as text that can be read in one way only."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return str(int(value)) if value.is_integer() and abs(value) < 1e15 else unambiguous(value)
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    return str(value)
