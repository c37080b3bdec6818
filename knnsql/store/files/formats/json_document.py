"""A table that was saved as one JSON object, as pandas, R and web services save it."""

import json
import math
from typing import Any

from duckdb import DuckDBPyConnection

from knnsql.store.files.cells import Cells, open_text
from knnsql.store.files.inference.shapes import overflow, unambiguous
from knnsql.store.files.options import ReadOptions
from knnsql.store.files.paths import File
from knnsql.store.files.scan import scan_rows

type Records = list[dict[str, Any]]

_WRAPPERS = ("data", "records", "rows", "results", "items", "value")


def open_document(con: DuckDBPyConnection, file: File, options: ReadOptions) -> Cells | None:
    """None if the file is one record, or several in a row."""
    overflowing = []

    def number(written: str) -> float:
        if math.isinf(value := float(written)):
            overflowing.append(written)
        return value

    with open_text(file, options) as text:
        try:
            first = text.readline()
            if first.rstrip().endswith("}") and (after := text.readline()):
                first += after
                if after.lstrip().startswith("{"):
                    return None
            document = json.loads(first + text.read(), parse_float=number)
        except json.JSONDecodeError, RecursionError:
            return None
    records = _records(document)
    names = list(dict.fromkeys(name for record in records for name in record))
    if not names:
        return None
    if overflowing:
        raise overflow(file.name, overflowing[0])
    columns = [_texts([record.get(name) for record in records]) for name in names]
    rows = list(map(list, zip(*columns, strict=True)))
    scan, blanked = scan_rows(con, iter(rows), len(names)), [[cell or "" for cell in row] for row in rows]
    return Cells(file, names, [None] * len(names), scan, lambda: enumerate(blanked, 1), unit="record")


def _records(document: dict[str, Any]) -> Records:
    values = list(document.values())
    if _are(document.get("columns"), str | int) and _are(document.get("data"), list):
        names, rows = list(map(str, document["columns"])), document["data"]
        fits = all(len(row) == len(set(names)) == len(names) for row in rows)
        return [dict(zip(names, row, strict=True)) for row in rows] if fits else []
    wrapped = [key for key, value in document.items() if _are(value, dict) and (key in _WRAPPERS or len(values) == 1)]
    if len(wrapped) == 1:
        return list(document[wrapped[0]])
    if _are(values, dict):
        if all(value.keys() == values[0].keys() for value in values) and all(map(str.isdecimal, values[0])):
            return [{name: column[row] for name, column in document.items()} for row in values[0]]
        return values if all(map(str.isdecimal, document)) else []
    if len(values) > 1 and _are(values, list) and len(set(map(len, values))) == 1:
        return [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]
    return []


def _are(values: Any, kind: Any) -> bool:
    return isinstance(values, list) and bool(values) and all(isinstance(value, kind) for value in values)


def _texts(values: list[Any]) -> list[Any]:
    """A column's values as cells."""
    has_text = any(isinstance(value, str) for value in values)

    def text(value: Any) -> str | None:
        if value is None or isinstance(value, str):
            return value
        is_number = isinstance(value, float) and not has_text
        return unambiguous(value) if is_number else json.dumps(value, ensure_ascii=False)

    return list(map(text, values))
