"""Several files as one SELECT: columns united by name, each in a type that holds every file's values."""

import datetime
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import groupby

from knnsql.model.names import folded
from knnsql.store.files.columns import Column
from knnsql.store.files.paths import File, partitions
from knnsql.store.files.reading import Reading
from knnsql.store.quoting import identifier, literal


def partition_columns(file: File, wanted: Mapping[str, str] | None) -> dict[str, Column]:
    """The columns that a file's Hive folders give it. month=01 stays 01, unless a number is wanted."""
    kinds = {folded(name): kind for name, kind in (wanted or {}).items()}
    columns = {}
    for name, value in partitions(file.name).items():
        type_ = None if value is None else _partition_type(value, kinds.get(folded(name)))
        text = f"{literal(value)}::VARCHAR"
        columns[name] = Column(type_, f"{text}::{type_}" if type_ else "NULL", text)
    return columns


def _partition_type(value: str, kind: str | None) -> str:
    whole = "-?[0-9]{1,18}" if kind == "number" else "-?(0|[1-9][0-9]{0,17})"
    if kind == "text":
        return "VARCHAR"
    if re.fullmatch(whole + r"(\.[0-9]+)?", value):
        return "DOUBLE" if "." in value else "BIGINT"
    with suppress(ValueError):
        if datetime.date.fromisoformat(value).isoformat() == value:
            return "DATE"
    return "BOOLEAN" if value in ("true", "false") else "VARCHAR"


def unite(readings: list[Reading], wanted: Mapping[str, str] | None) -> str:
    """The rows of each file in turn. Neighbouring files that are read alike share one scan."""
    names: dict[str, str] = {}
    files: list[dict[str, Column]] = []
    for reading in readings:
        columns: dict[str, Column] = {}
        for name, column in (*reading.columns.items(), *partition_columns(reading.file, wanted).items()):
            names.setdefault(folded(name), name)
            columns.setdefault(folded(name), column)
        files.append(columns)
    types = {key: _common({columns[key].type for columns in files if key in columns}) for key in names}

    def manner(pair: tuple[Reading, dict[str, Column]]) -> tuple[object, ...]:
        reading, columns = pair
        paths = () if reading.scan.paths else reading.file
        return columns, replace(reading.scan, paths=()), paths, reading.width, reading.condition

    selects = []
    for _, group in groupby(zip(readings, files, strict=True), manner):
        alike = list(group)
        reading, columns = alike[0]
        scan = replace(reading.scan, paths=tuple(path for each, _ in alike for path in each.scan.paths))
        items = (f"{_as(columns.get(key), types[key])} AS {identifier(name)}" for key, name in names.items())
        selects.append(f"SELECT {', '.join(items)} FROM {scan.sql(reading.width)}{reading.condition}")
    return selects[0] if len(selects) == 1 else f"SELECT * FROM ({_union(selects)})"


def _common(types: set[str | None]) -> str | None:
    """The type for a column that has these types in its files. None leaves it to UNION, where that loses nothing."""
    known = {type_ for type_ in types if type_ not in (None, '"NULL"')}
    if len(known) < 2:
        return known.pop() if known else "VARCHAR"
    kinds = {_kind(str(type_)) for type_ in known}
    if len(kinds) > 1:
        return "VARCHAR"
    # UNION would put BIGINT and FLOAT together as FLOAT.
    floats = [type_ for type_ in known if str(type_).startswith(("FLOAT", "DOUBLE"))]
    return "DOUBLE" + "[]" * ("[" in str(floats[0])) if floats else None


def _kind(type_: str) -> str:
    """Types of one kind can be united as they are."""
    element, depth = re.sub(r"(\[\d*\])+$", "", type_), "[]" * type_.endswith("]")
    if re.fullmatch(r"U?(TINY|SMALL|BIG|HUGE)INT|U?INTEGER|FLOAT|DOUBLE|DECIMAL.*", element):
        return "number" + depth
    return ("date" if element.startswith(("DATE", "TIMESTAMP")) else element.split("(")[0]) + depth


def _as(column: Column | None, type_: str | None) -> str:
    if column is None or column.type is None:
        return f"NULL::{type_}" if type_ else "NULL"
    if type_ in (None, column.type):
        return column.sql
    return column.text if type_ == "VARCHAR" else f"({column.sql})::{type_}"


def _union(selects: list[str]) -> str:
    """Nested by halves, since DuckDB limits the depth of a statement."""
    if len(selects) == 1:
        return selects[0]
    half = len(selects) // 2
    return f"({_union(selects[:half])}) UNION ALL ({_union(selects[half:])})"
