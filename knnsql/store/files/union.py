"""Several files as one SELECT: columns united by name, each in a type that holds every file's values."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from difflib import get_close_matches
from itertools import groupby

from duckdb import DuckDBPyConnection

from knnsql.errors import Error, listed
from knnsql.names import folded
from knnsql.notices import warn
from knnsql.store.files.inference.columns import Column, decimal_for, text_column
from knnsql.store.files.inference.shapes import shape_of
from knnsql.store.files.kinds import NUMBER_TYPE, Wanted, by_folded_name
from knnsql.store.files.paths import partitions
from knnsql.store.files.reading import TypedFile, file_errors
from knnsql.store.files.scan import cast, try_cast
from knnsql.store.quoting import Sql, joined, literal, sql

type Schema = dict[str, str]  # The SQL type of each column.

_AS_DOUBLE = ("number", "list")  # A model takes these kinds as DOUBLE, so they may be rounded.
_HIVE_TYPES = {"integer": "BIGINT", "point": "DOUBLE", "point_or_group": "DOUBLE", "date": "DATE", "boolean": "BOOLEAN"}


def _partition_column(value: str | None, kind: str | None) -> Column:
    """month=01 stays 01, unless a number is wanted."""
    text, shape = sql(t"{value}::VARCHAR"), shape_of(value or "")
    if value is None:
        return Column(None, literal(None), text)
    type_ = "BIGINT" if kind == "number" and re.fullmatch("-?[0-9]{1,18}", value) else _HIVE_TYPES.get(shape)
    is_code = kind == "text" or (kind in ("category", "class", "id") and re.search(r"\.[0-9]+0$", value))
    return Column(type_, cast(text, type_), text) if type_ and not is_code else text_column(text)


def columns_of(file: TypedFile, wanted: Wanted = None) -> dict[str, tuple[str, Column]]:
    """A file's own columns and then those of its Hive folders, by their folded names."""
    columns = {folded(name): (name, column) for name, column in file.columns.items()}
    for name, value in partitions(file.file.name).items():
        columns.setdefault(folded(name), (name, _partition_column(value, by_folded_name(wanted).get(folded(name)))))
    return columns


def check_names(files: list[TypedFile], required: Iterable[str] = ()) -> None:
    """A file gets NULL, with a warning, for a column that it lacks. One that is required or misspelled is an error."""
    headers: dict[frozenset[str], list[str]] = defaultdict(list)
    for each in files:
        headers[frozenset(columns_of(each))].append(each.file.name)
    every, needed = frozenset().union(*headers), set(map(folded, required))
    for own, (file, *more) in headers.items():
        for lacked in sorted(every - own):
            other = next(names[0] for header, names in headers.items() if lacked in header)
            beside = frozenset().union(*(header for header in headers if lacked in header))
            # sales_2023 and sales_2024 are two columns.
            strays = [name for name in own - beside if re.findall(r"\d+", name) == re.findall(r"\d+", lacked)]
            for stray in get_close_matches(lacked, strays, 1, 0.8):
                raise Error(
                    f"{file} has a column {stray!r} where {other} has {lacked!r}. "
                    "Spell them alike or, if they are two columns, read the files one by one."
                )
            if lacked in needed:
                raise Error(f"There is no column {lacked!r} in {file}. The model needs it: add it, or omit that file.")
        if every - own:
            subject = f"{file} and {len(more):,} more have" if more else f"{file} has"
            warn(f"{subject} no {listed(sorted(every - own))}, so the rows get NULL there. Add what is missing.")


def schema_of(con: DuckDBPyConnection, files: list[TypedFile], wanted: Wanted) -> Schema:
    """The columns of all the files together. Numbers that a shared DOUBLE would round become DECIMAL, or text."""
    names: dict[str, str] = {}
    parts: dict[str, list[tuple[TypedFile, Column]]] = defaultdict(list)
    for each in files:
        for key, (name, column) in columns_of(each, wanted).items():
            names.setdefault(key, name)
            if column.type:
                parts[key].append((each, column))

    schema, kinds = {}, by_folded_name(wanted)
    for key, name in names.items():
        type_ = common_type(con, {column.type for _, column in parts[key]})
        from_text = {column.type for each, column in parts[key] if each.file.format != "parquet"}
        if kinds.get(key, key) == "id" and from_text >= {"BIGINT", "DOUBLE"}:
            type_ = "VARCHAR"  # The id 1 would become 1.0.
        if kinds.get(key) not in _AS_DOUBLE and any(_first_rounded(con, *part, type_) for part in parts[key]):
            numbers = _union_all(
                [sql(t"SELECT ({column.sql})::VARCHAR FROM {each.rows}") for each, column in parts[key]]
            )
            type_ = (decimal_for(con, numbers) if type_ == "DOUBLE" else None) or "VARCHAR"
        schema[name] = type_
    return schema


def common_type(con: DuckDBPyConnection, types: set[str | None]) -> str:
    """The type for a column that has these types in its files."""
    known = sorted(type_ for type_ in types if type_ and type_ != '"NULL"')
    if len(known) == 1 or len(set(map(_family, known))) != 1:
        return known[0] if len(known) == 1 else "VARCHAR"
    if any(type_.startswith(("FLOAT", "DOUBLE")) for type_ in known):  # UNION would make FLOAT of BIGINT and FLOAT.
        return "DOUBLE[]" if "[" in known[0] else "DOUBLE"
    return str(con.sql(joined((t"SELECT {cast(literal(None), type_)}" for type_ in known), " UNION ALL ")).types[0])


def _family(type_: str) -> str:
    """Types of one family can be united as they are."""
    element, depth = re.sub(r"(\[\d*\])+$", "", type_), "[]" if type_.endswith("]") else ""
    if re.fullmatch(NUMBER_TYPE, element):
        return "number" + depth
    return ("date" if element.startswith(("DATE", "TIMESTAMP")) else element.split("(")[0]) + depth


def _first_rounded(con: DuckDBPyConnection, file: TypedFile, column: Column, shared: str) -> str | None:
    """A value that does not survive a cast to the shared type. A DOUBLE stands for the number that it prints as."""
    if column.type is None or column.fits_double or not re.search("BIGINT|HUGEINT|DECIMAL", column.type):
        return None
    if shared == column.type or not re.search("DOUBLE|FLOAT", shared):
        return None
    there = try_cast(column.sql, shared)
    back = try_cast(cast(there, "VARCHAR") if shared == "DOUBLE" else there, column.type)
    query = t"SELECT ({column.sql})::VARCHAR FROM {file.rows} WHERE {back} IS DISTINCT FROM ({column.sql}) LIMIT 1"
    with file_errors(file.file):
        found = con.sql(sql(query)).fetchall()
    return found[0][0] if found else None


def select_one(con: DuckDBPyConnection, file: TypedFile, wanted: Wanted, schema: Schema) -> Sql:
    """One file's rows in the schema of several, which may have been chosen from their types alone."""
    types = {folded(name): type_ for name, type_ in schema.items()}
    for key, (name, column) in columns_of(file, wanted).items():
        if (value := _first_rounded(con, file, column, types[key])) and by_folded_name(wanted).get(
            folded(name)
        ) not in _AS_DOUBLE:
            raise Error(
                f"{file.file.name}, column {name!r} has {value[:80]!r}, which would be rounded beside the fractions "
                "of other files. Write one output file for them all, or give this file its own."
            )
    return sql(t"SELECT {_select_list(file, wanted, schema)} FROM {file.rows}")


def union_by_name(con: DuckDBPyConnection, files: list[TypedFile], wanted: Wanted) -> Sql:
    """The rows of each file in turn. Consecutive files that are read alike share one scan."""
    schema = schema_of(con, files, wanted)

    def how_read(each: TypedFile) -> tuple[object, ...]:
        scan = replace(each.scan, paths=()) if each.scan.paths else each.file
        types = [(name, column.type) for name, column in each.columns.items()]
        return _select_list(each, wanted, schema), types, scan, each.condition

    selects = []
    for (items, *_), group in groupby(files, how_read):
        alike = list(group)
        scan = replace(alike[0].scan, paths=tuple(path for each in alike for path in each.scan.paths))
        selects.append(sql(t"SELECT {items} FROM {replace(alike[0], scan=scan).rows}"))
    return selects[0] if len(selects) == 1 else sql(t"SELECT * FROM ({_union_all(selects)})")


def _union_all(selects: list[Sql]) -> Sql:
    """Nested by halves, since DuckDB limits the depth of a statement."""
    half = len(selects) // 2
    return sql(t"({_union_all(selects[:half])}) UNION ALL ({_union_all(selects[half:])})") if half else selects[0]


def _select_list(file: TypedFile, wanted: Wanted, schema: Schema) -> Sql:
    columns = {key: column for key, (_, column) in columns_of(file, wanted).items()}
    return joined(t"{_as_type(columns.get(folded(name)), type_)} AS {name:id}" for name, type_ in schema.items())


def _as_type(column: Column | None, type_: str) -> Sql:
    if column is None or column.type is None:
        return cast(literal(None), type_)
    if type_ in (column.type, "VARCHAR"):
        return column.sql if type_ == column.type else column.text
    # Cast directly, the DOUBLE 0.1 would show its binary error in a DECIMAL of many places.
    as_printed = column.type in ("FLOAT", "DOUBLE") and type_.startswith("DECIMAL")
    return cast(cast(column.sql, "VARCHAR") if as_printed else column.sql, type_)
