"""Several files as one SELECT: columns united by name, each in a type that holds every file's values."""

import datetime
import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from dataclasses import replace
from difflib import get_close_matches
from itertools import groupby

import duckdb

from knnsql.errors import Error, listed
from knnsql.names import folded
from knnsql.store.files.cells import note, union
from knnsql.store.files.columns import Column, either_mark, kinds_of
from knnsql.store.files.digits import NUMBER_TYPE
from knnsql.store.files.paths import File, partitions
from knnsql.store.files.reading import Reading
from knnsql.store.files.rounding import first_rounded, is_at_risk, unrounded_type
from knnsql.store.quoting import identifier, literal

Layout = dict[str, str | None]  # Columns with their types. None leaves a type to UNION.


_MEASURED = ("number", "list")  # A model takes these as DOUBLE.


def partition_columns(file: File, wanted: Mapping[str, str] | None) -> dict[str, Column]:
    """The columns that a file's Hive folders give it. month=01 stays 01, unless a number is wanted."""
    kinds = kinds_of(wanted)
    columns = {}
    for name, value in partitions(file.name).items():
        type_ = None if value is None else _partition_type(value, kinds.get(folded(name)))
        text = f"{literal(value)}::VARCHAR"
        columns[name] = Column(type_, f"{text}::{type_}" if type_ else "NULL", text)
    return columns


def _partition_type(value: str, kind: str | None) -> str:
    whole = "-?[0-9]{1,18}" if kind == "number" else "-?(0|[1-9][0-9]{0,17})"
    if kind == "text" or (kind in ("category", "class", "id") and re.search(r"\.[0-9]+0$", value)):
        return "VARCHAR"
    if re.fullmatch(whole + r"(\.[0-9]+)?", value):
        return "DOUBLE" if "." in value else "BIGINT"
    with suppress(ValueError):
        if datetime.date.fromisoformat(value).isoformat() == value:
            return "DATE"
    return "BOOLEAN" if value in ("true", "false") else "VARCHAR"


def _columns(reading: Reading, wanted: Mapping[str, str] | None) -> dict[str, tuple[str, Column]]:
    """A file's own columns and then its folders', by their folded names."""
    columns: dict[str, tuple[str, Column]] = {}
    for name, column in (*reading.columns.items(), *partition_columns(reading.file, wanted).items()):
        columns.setdefault(folded(name), (name, column))
    return columns


def check_names(readings: list[Reading]) -> None:
    """A file gets NULL for a column that it lacks. That is noted, or refused if the name is only misspelled."""
    headers = {frozenset(_columns(reading, None)): reading.file.name for reading in reversed(readings)}
    every = frozenset().union(*headers)
    for own, file in headers.items():
        for lacked in sorted(every - own):
            beside = frozenset().union(*(header for header in headers if lacked in header))
            # sales_2023 and sales_2024 are two columns.
            strays = [name for name in own - beside if re.findall(r"\d+", name) == re.findall(r"\d+", lacked)]
            for stray in get_close_matches(lacked, strays, 1, 0.8):
                other = next(name for header, name in headers.items() if lacked in header)
                raise Error(
                    f"{file} has a column {stray!r} where {other} has {lacked!r}. "
                    "Spell them alike or, if they are two columns, read the files one by one."
                )
        if every - own:
            note("%s has no %s, so its rows get NULL there.", file, listed(sorted(every - own)))


def layout_of(
    readings: list[Reading], wanted: Mapping[str, str] | None, con: duckdb.DuckDBPyConnection | None = None
) -> Layout:
    """The columns of all the files together. Without `con`, any that must be scanned are on a new connection."""
    names: dict[str, str] = {}
    parts: dict[str, list[tuple[Reading, Column]]] = defaultdict(list)
    for reading in readings:
        for key, (name, column) in _columns(reading, wanted).items():
            names.setdefault(key, name)
            if column.type:
                parts[key].append((reading, column))

    layout: Layout = {}
    kinds, unsure = kinds_of(wanted), _of_unsure_mark(readings)
    for key, name in names.items():
        written = {column.type for reading, column in parts[key] if reading.file.format != "parquet"}
        bends_id = kinds.get(key, key) == "id" and written >= {"BIGINT", "DOUBLE"}
        type_ = "VARCHAR" if key in unsure or bends_id else common_type({column.type for _, column in parts[key]})
        if kinds.get(key) not in _MEASURED and any(is_at_risk(column, type_) for _, column in parts[key]):
            with nullcontext(con) if con else duckdb.connect() as scanning:
                type_ = unrounded_type(scanning, parts[key], type_)
        layout[name] = type_
    return layout


def _of_unsure_mark(readings: list[Reading]) -> set[str]:
    """The columns that stay text, for a cell such as 1.234 beside a file with decimal commas. None may be needed."""
    unsure = set()
    with_commas = [reading.file.name for reading in readings if reading.marks == {","}]
    for reading in readings if with_commas else []:
        for name, value in reading.assumed.items():
            if name not in reading.passed_on:
                place = f"{reading.file.name}, column {name!r}"
                raise either_mark(place, value, f", since {with_commas[0]} has decimal commas")
            unsure.add(folded(name))
    return unsure


def _items(reading: Reading, wanted: Mapping[str, str] | None, layout: Layout) -> str:
    columns = {key: column for key, (_, column) in _columns(reading, wanted).items()}
    return ", ".join(f"{_as(columns.get(folded(name)), type_)} AS {identifier(name)}" for name, type_ in layout.items())


def select_one(reading: Reading, wanted: Mapping[str, str] | None, layout: Layout) -> str:
    """One file's rows in the columns of several, which may have been chosen from their types alone."""
    kinds, types = kinds_of(wanted), {folded(name): type_ for name, type_ in layout.items()}
    for key, (name, column) in _columns(reading, wanted).items():
        if (type_ := types.get(key)) and kinds.get(key) not in _MEASURED and is_at_risk(column, type_):
            with duckdb.connect() as con:
                if value := first_rounded(con, reading, column, type_):
                    raise Error(
                        f"{reading.file.name}, column {name!r} has {value[:80]!r}, which would be rounded beside the "
                        "fractions of other files. Write one output file for them all, or give this file its own."
                    )
    return _select(reading, wanted, layout)


def _select(reading: Reading, wanted: Mapping[str, str] | None, layout: Layout) -> str:
    return f"SELECT {_items(reading, wanted, layout)} FROM {reading.rows}"


def unite(
    readings: list[Reading], wanted: Mapping[str, str] | None, con: duckdb.DuckDBPyConnection | None = None
) -> str:
    """The rows of each file in turn. Neighbouring files that are read alike share one scan."""
    layout = layout_of(readings, wanted, con)

    def manner(reading: Reading) -> tuple[object, ...]:
        scan = replace(reading.scan, paths=()) if reading.scan.paths else reading.file
        types = [(name, column.type) for name, column in reading.columns.items()]
        return _items(reading, wanted, layout), types, scan, reading.width, reading.condition

    selects = []
    for _, group in groupby(readings, manner):
        alike = list(group)
        scan = replace(alike[0].scan, paths=tuple(path for reading in alike for path in reading.scan.paths))
        selects.append(_select(replace(alike[0], scan=scan), wanted, layout))
    return selects[0] if len(selects) == 1 else f"SELECT * FROM ({union(selects)})"


def common_type(types: set[str | None]) -> str | None:
    """The type for a column that has these types in its files. None leaves it to UNION, where that loses nothing."""
    known = {type_ for type_ in types if type_ and type_ != '"NULL"'}
    if len(known) < 2:
        return known.pop() if known else "VARCHAR"
    kinds = {_kind(type_) for type_ in known}
    if len(kinds) > 1:
        return "VARCHAR"
    # UNION would put BIGINT and FLOAT together as FLOAT.
    floats = [type_ for type_ in known if type_.startswith(("FLOAT", "DOUBLE"))]
    return "DOUBLE" + "[]" * ("[" in floats[0]) if floats else None


def _kind(type_: str) -> str:
    """Types of one kind can be united as they are."""
    element, depth = re.sub(r"(\[\d*\])+$", "", type_), "[]" * type_.endswith("]")
    if re.fullmatch(NUMBER_TYPE, element):
        return "number" + depth
    return ("date" if element.startswith(("DATE", "TIMESTAMP")) else element.split("(")[0]) + depth


def _as(column: Column | None, type_: str | None) -> str:
    if column is None or column.type is None:
        return f"NULL::{type_}" if type_ else "NULL"
    if type_ in (None, column.type):
        return column.sql
    if type_ == "VARCHAR":
        return column.text
    # Cast directly, the DOUBLE 0.1 would show its binary error in a DECIMAL of many places.
    as_printed = "::VARCHAR" * (column.type in ("FLOAT", "DOUBLE") and str(type_).startswith("DECIMAL"))
    return f"({column.sql}){as_printed}::{type_}"
