"""JSON records, read by DuckDB with none of its guesses."""

import codecs
import shutil
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from string.templatelib import Template
from typing import Any

from duckdb import DuckDBPyConnection

from knnsql.errors import Error
from knnsql.store.files.cells import Cells, Row, open_text
from knnsql.store.files.formats.json_document import open_document
from knnsql.store.files.options import ReadOptions
from knnsql.store.files.paths import File, split_extension
from knnsql.store.files.scan import Scan, temporary_copy
from knnsql.store.quoting import Sql, sql

# The path to a value in a JSON record: its key, and then more keys, with None for the items of a list.
type KeyPath = tuple[str | None, ...]

_EXACT_UP_TO = 2**53  # DOUBLE holds every integer below this.
_EVERY_KEY = {"sample_size": -1, "map_inference_threshold": -1, "field_appearance_threshold": 0}
_JSON_OWN_TYPES = ("boolean", "bigint", "ubigint", "hugeint", "double")


def geojson_refusal(file: File) -> Error:
    return Error(
        f"{file.name} is GeoJSON, which knnsql does not read. Save it as GeoParquet or, under the extension .geojson, "
        "let DuckDB read it: SELECT * REPLACE (ST_SetCRS(geometry, 'OGC:CRS84') AS geometry) FROM 'places.geojson'."
    )


def open_json(con: DuckDBPyConnection, file: File, options: ReadOptions) -> Cells:
    """An array of objects, or objects one after another. Strings are typed as the cells of a CSV file are."""
    with open_text(file, options) as text:
        start = text.read(4096)
    opening = "".join(start.split())[:2]
    if opening in ("", "[]"):
        raise Error(f"{file.name} is empty. It needs at least one JSON object.")
    if not opening.startswith(("{", "[{")):
        raise Error(
            f"{file.name} starts with {start.strip()[:20]!r}, but it must hold a JSON array of objects, or one object "
            "a line. Remove what comes before them or, if the text is not UTF-8, give --encoding."
        )

    if opening[0] == "{" and '"type":"FeatureCollection"' in "".join(start.split()):
        raise geojson_refusal(file)
    if opening == "[{" and _last_character(file, options) != "]":
        raise Error(f"{file.name} opens a JSON array but does not end with ]. It may be cut short.")

    is_document = opening[0] == "{" and split_extension(file.name)[1] == ".json"
    if is_document and (table := open_document(con, file, options)):
        return table

    reader, compression = Sql("read_json"), file.compression
    whole = Scan(reader, 0, (file.path,))
    if not options.is_utf8:
        with open_text(file, options) as text:
            whole = temporary_copy(reader, 0, lambda copy: shutil.copyfileobj(text, codecs.getwriter("utf-8")(copy)))
        compression = None
    layout = "array" if opening == "[{" else "auto"
    arguments = {"format": layout, "records": True, "case_insensitive_keys": True, "compression": compression or "none"}
    found = con.sql(sql(t"FROM {replace(whole, arguments=arguments | _EVERY_KEY).named}"))
    guessed = dict(zip(found.columns, found.types, strict=True))

    def types_with(as_text: Collection[KeyPath]) -> dict[str, Sql]:
        return {name: _without_guesses(type_, (name,), as_text) for name, type_ in guessed.items()}

    def scan_with(as_text: Collection[KeyPath]) -> Scan:
        return replace(whole, width=len(guessed), arguments={**arguments, "columns": types_with(as_text)})

    changed = _beyond_double(con, [*_doubles(type_, (name,)) for name, type_ in guessed.items()], scan_with)
    types, scan = types_with(changed).values(), scan_with(changed)

    def rows() -> Iterator[Row]:
        result = con.sql(sql(t"SELECT coalesce(COLUMNS(*)::VARCHAR, '') FROM {scan.source}"))
        return enumerate((list(row.values()) for batch in result.to_arrow_reader(2048) for row in batch.to_pylist()), 1)

    largest_last = sorted(changed.items(), key=lambda item: abs(float(item[1])))
    return Cells(
        file,
        found.columns,
        [None if type_ == "VARCHAR" else type_ for type_ in types],
        scan,
        rows,
        unit="record",
        beyond_double={found.columns.index(str(path[0])): number for path, number in largest_last},
    )


def _last_character(file: File, options: ReadOptions) -> str:
    last = ""
    with open_text(file, options) as text:
        while chunk := text.read(1 << 20):
            last = chunk.rstrip()[-1:] or last
    return last


def _doubles(type_: Any, path: KeyPath) -> list[KeyPath]:
    """The paths to the values that DuckDB takes for DOUBLE, at any depth."""
    if type_.id in ("list", "struct"):
        steps = [(None if type_.id == "list" else name, child) for name, child in type_.children]
        return [found for step, child in steps for found in _doubles(child, (*path, step))]
    return [path] if type_.id == "double" else []


def _beyond_double(
    con: DuckDBPyConnection, paths: list[KeyPath], scan_with: Callable[[Collection[KeyPath]], Scan]
) -> dict[KeyPath, str]:
    """The paths that lead to a number beyond any DOUBLE, or else to an integer that it would round, with the number."""

    def search(among: list[KeyPath], as_text: list[KeyPath], test: Callable[[Sql], Template]) -> dict[KeyPath, str]:
        if not among:
            return {}
        values = (t"max({_find(sql(t'records.{path[0]:id}'), path[1:], test)})" for path in among)
        [row] = con.sql(sql(t"SELECT {values:list} FROM {scan_with(as_text).named} AS records")).fetchall()
        return {path: value for path, value in zip(among, row, strict=True) if value is not None}

    def is_large(number: Sql) -> Template:
        return t"abs({number}::DOUBLE) >= {_EXACT_UP_TO}"

    # Most files hold no large number, and are not read as text.
    large = list(search(paths, [], lambda x: t"{is_large(x)} AND NOT isnan({x})"))
    rounded = search(large, large, lambda x: t"regexp_full_match({x}, '-?[0-9]+') AND {is_large(x)}")
    return rounded | search(large, large, lambda x: t"regexp_matches({x}, '[0-9]') AND isinf({x}::DOUBLE)")


def _find(value: Sql, path: KeyPath, test: Callable[[Sql], Template]) -> Sql:
    """A value at the end of a path that passes a test."""
    if not path:
        return sql(t"CASE WHEN {test(value)} THEN {value} END")
    if path[0] is None:
        item = sql(t"item{len(path)}")
        return sql(t"list_max(list_transform({value}, lambda {item}: {_find(item, path[1:], test)}))")
    return _find(sql(t"({value})[{path[0]}]"), path[1:], test)


def _without_guesses(type_: Any, path: KeyPath, as_text: Collection[KeyPath]) -> Sql:
    """DuckDB takes the string "01-02-03" for a date in the year 1. Here every string is text, at any depth."""
    if type_.id == "list":
        return sql(t"{_without_guesses(type_.children[0][1], (*path, None), as_text)}[]")
    if type_.id == "struct" and type_.children:
        fields = (t"{key:id} {_without_guesses(child, (*path, key), as_text)}" for key, child in type_.children)
        return sql(t"STRUCT({fields:list})")
    return sql(t"{type_}" if type_.id in _JSON_OWN_TYPES and path not in as_text else t"VARCHAR")
